"""A function that is traced, and then runs as one native program."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.errors import NoKernelError
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.dispatch.calls.base import require_no_forced_kernel, split_call
from kernelwise.dispatch.calls.pickling import PicklableFunction
from kernelwise.dispatch.calls.stored_calls import Identity, is_literal
from kernelwise.graph.graph_function import GraphFunction, is_input, structured, without_out

if TYPE_CHECKING:
    from kernelwise.dispatch.calls.call_symbols import CallSymbols
    from kernelwise.frontends.numpy.general_traces import GeneralTraces
    from kernelwise.frontends.numpy.tracer import Trace
    from kernelwise.graph.ir.graph import Graph

MAX_TRACES = 256

P = ParamSpec("P")
Bound = ParamSpec("Bound")
R = TypeVar("R")


def _signature_of(value: Any) -> Any:
    from kernelwise.core.kernels.problem import Operand

    if is_input(value):
        operand = Operand.of(value)
        return operand.kind, operand.shape
    return _static(value)


def kind_of(values: tuple[Any, ...], names: tuple[str, ...]) -> Hashable:
    """A call's signature without its sizes."""
    from kernelwise.core.kernels.problem import Operand
    from kernelwise.frontends.numpy.general_traces import is_size

    def own_kind(value: Any) -> Any:
        if is_input(value):
            operand = Operand.of(value)
            return operand.kind, operand.ndim
        return int if is_size(value) else _static(value)

    return names, *map(own_kind, values)


def _has_calls(graph: Graph) -> bool:
    from kernelwise.core.traversal import topological_order
    from kernelwise.graph.ir.nodes import Call

    return any(isinstance(node, Call) for node in topological_order(graph.results))


def _static(value: Any) -> Any:
    """1 equals 1.0 and True, and 0.0 equals -0.0, but each traces differently."""
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return type(value), *map(_static, value)
    return type(value), repr(value) if isinstance(value, float | complex | np.generic) else value


class TracedFunction(PicklableFunction, GraphFunction, Generic[P, R]):
    """Its function is called on tracers directly, and so must be pure."""

    def __init__(self, function: Callable[P, R]) -> None:
        super().__init__(-1, (), -1, _kwnative.VARY_FLOATS)
        self.__name__ = self.__qualname__ = type(function).__name__
        update_wrapper(self, function, updated=())
        self._function = function
        line = getattr(getattr(function, "__code__", None), "co_firstlineno", 0)
        self._history_label = f"{self.__module__}.{self.__qualname__}:{line}"
        self._graphs: BoundedCache[Hashable, Graph] = BoundedCache(MAX_TRACES)
        self._general: BoundedCache[Hashable, GeneralTraces] = BoundedCache(MAX_TRACES)

    if TYPE_CHECKING:

        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload  # a keyword cannot be added to P
        def __call__(self, *args: Any, out: Any, **kwargs: Any) -> R: ...
        def __call__(self, *args: Any, **kwargs: Any) -> R: ...

    def __repr__(self) -> str:
        return f"<kernelwise jit function {self.__qualname__}>"

    def _parts(self) -> tuple[Any, ...]:
        return (self._function,)

    def _assemble(self, *parts: Any) -> None:
        TracedFunction.__init__(self, *parts)

    def _scope(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        """Traces are kept under this, which is another object once they are out of date."""
        return None

    def _traced(self, scope: Any, values: tuple[Any, ...]) -> Callable[..., Any]:
        return self._function

    def _graph(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
        from kernelwise.frontends.numpy import trace_function
        from kernelwise.ops.terms import NeedsNumPy, UndecodableDType

        scope = self._scope(values, names)
        key = (scope, names, *map(_signature_of, values))
        if (graph := self._graphs.get(key)) is not None:
            return graph
        traces = self._general.get((scope, kind_of(values, names))) if len(self._general) else None
        graph = traces.find(values) if traces else None
        # Under `frozen`, what is fused into a call must not depend on which sizes came before.
        if graph and not (settings.current().frozen and _has_calls(graph)):
            return graph
        if any(isinstance(value, np.ndarray) and value.dtype.hasobject for value in values):
            raise NeedsNumPy
        try:
            graph = trace_function.trace(self._traced(scope, values), values, names)
        except UndecodableDType as opaque:
            raise NoKernelError(
                f"{self.__name__}: this operator needs a dtype with decode and encode, not "
                f"{opaque.dtype}"
            ) from None
        return self._graphs.put(key, graph)

    def _general_graph(
        self, values: tuple[Any, ...], names: tuple[str, ...], symbolic: tuple[Any, ...]
    ) -> Graph:
        from kernelwise.core.arrays.sizes import NeedsExactSizes
        from kernelwise.frontends.numpy.general_traces import GeneralTraces

        if any(isinstance(value, np.ndarray) and value.dtype.hasobject for value in values):
            raise NeedsExactSizes
        kind = (scope := self._scope(values, names)), kind_of(values, names)
        traces = self._general.get(kind) or self._general.put(kind, GeneralTraces(names))
        return traces.find(symbolic) or traces.add(self._traced(scope, values), symbolic)

    def _identity(
        self,
        values: tuple[Any, ...],
        names: tuple[str, ...],
        objects: tuple[Any, ...],
        symbols: Callable[[], CallSymbols] | None,
    ) -> Identity | None:
        """Only a trace shows what the function computes, as it may read anything."""
        from kernelwise.graph.ir.graph_digest import describe_graph

        arguments, keywords, _ = without_out(values, names)
        if symbols:
            symbolic = without_out(symbols().values, names)[0]
            graph = self._general_graph(arguments, keywords, symbolic)
        else:
            graph = self._graph(arguments, keywords)
        described = describe_graph(graph, symbols() if symbols else None)
        # An array's dtype is among the objects if it is not one of NumPy's numbers.
        dtypes = tuple(
            value.dtype for value in values if isinstance(value, np.ndarray | np.generic)
        )
        if not described or not is_literal(dtypes):
            return None
        return Identity(described, names, dtypes, wrap=partial(structured, graph))

    def _in_numpy(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        """For input that only NumPy takes, the function runs as it is written."""
        from kernelwise.dispatch.interchange import arrays
        from kernelwise.ops.definition import store_in_out

        arrays.require_host(self.__name__, values)
        require_no_forced_kernel(self.__name__)
        args, kwargs = split_call(values, names)
        out = kwargs.pop("out", None)
        with np.errstate(all="ignore"):
            return store_in_out(self._function(*args, **kwargs), out)

    def to_plain_arrays(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[Any, ...] | None:
        from kernelwise.dispatch.interchange import arrays, foreign_arrays

        positions = [at for at, value in enumerate(values) if arrays.is_array_like(value)]
        out = without_out(values, names)[2]
        if placed := foreign_arrays.on_accelerator(self.__name__, values, positions, out):
            return placed
        if any(arrays.is_array_like(value) and arrays.belongs_to_numpy(value) for value in values):
            return None
        return tuple(
            arrays.to_host_array(self.__name__, value) if arrays.is_array_like(value) else value
            for value in values
        )

    def inlined(
        self,
        trace: Trace,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        out: Any,
        function: Callable[..., Any],
    ) -> Any:
        """Called from another jit function, it still gives new arrays. A model takes lists too."""
        from kernelwise.dispatch.interchange import arrays
        from kernelwise.frontends.numpy.tracer import Tracer
        from kernelwise.graph.ir.graph import map_leaves

        def taken(value: Any) -> Any:
            is_numbers = isinstance(value, list) and not any(isinstance(x, Tracer) for x in value)
            is_numbers &= function is self._function
            return arrays.to_host_array(self.__name__, value) if is_numbers else value

        def given(leaf: Any) -> Any:
            if isinstance(leaf, Tracer):
                return trace.new_array(trace.node(leaf), scalar=True)
            return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf

        result = function(*map(taken, args), **{n: taken(v) for n, v in kwargs.items()})
        if out is None:
            return map_leaves(given, result)
        return trace.result(self.__name__, trace.node(result), out)

    def _call_foreign(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        from kernelwise.dispatch.interchange import arrays, foreign_arrays
        from kernelwise.frontends.numpy.traced_numbers import is_stand_in, plain
        from kernelwise.frontends.numpy.tracer import Trace
        from kernelwise.graph.ir.graph import map_leaves

        args, kwargs = split_call(values, names)
        out = arrays.unwrapped_out(self.__name__, kwargs.pop("out", None))
        if trace := Trace.of((*values, out)):
            return self.inlined(trace, args, kwargs, out, self._function)
        kwargs |= {} if out is None else {"out": out}
        values, names = (*args, *kwargs.values()), (*kwargs,)
        written = None if out is None else len(values) - 1
        if loan := foreign_arrays.as_numpy_views(
            self.__name__, values, range(len(values)), written
        ):
            result = self._call_with(loan.views, names)
            return map_leaves(loan.returned, result) if out is None else out
        values = tuple(plain(value) if is_stand_in(value) else value for value in values)
        converted = self.to_plain_arrays(values, names)
        if converted is None or (out is not None and arrays.belongs_to_numpy(out)):
            return self._in_numpy(values, names)
        result = self._call_with(converted, names)
        return result if out is None else out
