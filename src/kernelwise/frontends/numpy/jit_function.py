"""`jit`: a function that is traced once per signature and then runs as one native program."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, update_wrapper, wraps
from time import perf_counter
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.arrays import devices
from kernelwise.core.errors import ArgumentError, ArgumentTypeError, NoKernelError, warn
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.dispatch.calls.base import (
    Function,
    Outline,
    Stage,
    entry,
    mark_in_place,
    require_no_forced_kernel,
    split_call,
    temporary_like,
)
from kernelwise.dispatch.calls.portable import Portable
from kernelwise.dispatch.interchange import arrays, foreign_arrays
from kernelwise.frontends.numpy import trace_function
from kernelwise.frontends.numpy.trace_function import Graph, is_input
from kernelwise.frontends.numpy.tracer import Tracer
from kernelwise.graph.ir import builder
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lowered import Lowered
from kernelwise.graph.report_steps import stages_of
from kernelwise.ops.definition import deliver
from kernelwise.ops.terms import Opaque, Uncovered, negative_exponents
from kernelwise.tuning.measure.runners import through_temporary
from kernelwise.tuning.select.referee import Progress

MAX_TRACES = 256

P = ParamSpec("P")
Bound = ParamSpec("Bound")
R = TypeVar("R")
Method = TypeVar("Method", bound=Callable[..., Any])


def _on_their_device(method: Method) -> Method:
    """Runs a method that is given a call's values with the `site` option set by them."""

    @wraps(method)
    def placed(self: Any, values: tuple[Any, ...], *others: Any) -> Any:
        site = devices.device_of(values)
        if site is settings.current().site:
            return method(self, values, *others)
        with settings.scoped({"site": site}):
            return method(self, values, *others)

    return placed  # type: ignore[return-value]


def _signature_of(value: Any) -> Any:
    if is_input(value):
        operand = Operand.of(value)
        return operand.kind, operand.shape
    return _static(value)


def _static(value: Any) -> Any:
    """1 equals 1.0 and True, and 0.0 equals -0.0, but each traces differently."""
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return type(value), *map(_static, value)
    return type(value), repr(value) if isinstance(value, float | complex | np.generic) else value


def _without_out(
    values: tuple[Any, ...], names: tuple[str, ...]
) -> tuple[tuple[Any, ...], tuple[str, ...], int | None]:
    if "out" not in names:
        return values, names, None
    at = len(values) - len(names) + names.index("out")
    return values[:at] + values[at + 1 :], tuple(name for name in names if name != "out"), at


class JitFunction(Portable, Function, Generic[P, R]):
    """Called like the function that it was made from, with `out=` as one more keyword."""

    def __init__(self, function: Callable[P, R]) -> None:
        super().__init__(-1, (), -1, _kwnative.VARY_FLOATS)
        self.__name__ = self.__qualname__ = type(function).__name__
        update_wrapper(self, function, updated=())
        self._function = function
        self._graphs: BoundedCache[Hashable, Graph] = BoundedCache(MAX_TRACES)
        self._latest: object = None  # keeps packed weights while kernels are chosen again

    if TYPE_CHECKING:

        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload  # a keyword cannot be added to P
        def __call__(self, *args: Any, out: Any, **kwargs: Any) -> R: ...
        def __call__(self, *args: Any, **kwargs: Any) -> R: ...

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: JitFunction[Concatenate[Any, Bound], R], instance: object, owner: type | None = None
    ) -> JitFunction[Bound, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<kernelwise jit function {self.__qualname__}>"

    def _parts(self) -> tuple[Any, ...]:
        return (self._function,)

    def _assemble(self, *parts: Any) -> None:
        JitFunction.__init__(self, *parts)

    def _graph(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
        key = (names, *map(_signature_of, values))
        try:
            hash(key)
        except TypeError as error:
            raise ArgumentTypeError(
                f"{self.__name__}: an argument that is not an array or a float must be "
                f"hashable: {error}"
            ) from None
        if (graph := self._graphs.get(key)) is not None:
            return graph
        if any(isinstance(value, np.ndarray) and value.dtype.hasobject for value in values):
            raise Uncovered
        try:
            return self._graphs.put(key, trace_function.trace(self._function, values, names))
        except Opaque as opaque:
            raise NoKernelError(
                f"{self.__name__}: this operator needs a dtype with decode and encode, not "
                f"{opaque.dtype}"
            ) from None

    def _require_storable(self, step: Step) -> None:
        """A model limits the size of what a step writes."""

    def _lowered(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Lowered:
        arguments, keywords, at = _without_out(values, names)
        graph = self._graph(arguments, keywords)
        picks = tuple(
            index for index, value in enumerate(values) if index != at and is_input(value)
        )
        inputs = [Operand.of(values[index]) for index in picks]
        lower = partial(Lowered.of, graph, vet=self._require_storable)
        if at is None or values[at] is None:
            return lower(graph.results, inputs, None)._replace(picks=picks)

        if not graph.single:
            raise ArgumentError(
                f"{self.__name__}: out= takes one array, but the function does not return "
                "exactly one"
            )
        out = arrays.describe_out(self.__name__, values[at])
        results = [builder.stored_in(self.__name__, graph.results[0], out.shape, out.dtype)]
        lowered = lower(results, inputs, out)
        overlaps = [devices.overlap(values[index], values[at]) for index in picks]
        indirect = _overlaps_badly(lowered, overlaps)
        # A step that may raise must do so before anything is written.
        indirect |= any(step.expr and negative_exponents(step.expr) for step in lowered.steps[1:])
        if indirect:
            lowered = lower(results, inputs, temporary_like(out))
        return lowered._replace(picks=(*picks, at), has_out=True, indirect=indirect)

    @in_standard_float_mode
    @_on_their_device
    def _resolve(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
        current = settings.current()
        deadline = perf_counter() + current.budget
        try:
            lowered = self._lowered(values, names)
        except Uncovered:
            return self._numpy_entry(len(values), names)
        if lowered.planner.wants_tuning():
            lowered.tune(values, deadline, lambda done: None)
            lowered = self._lowered(values, names)
        for message in lowered.planner.unfollowed if current.auto_layout else ():
            warn(f"{self.__name__}: {message}")
        program, services = lowered.program(lowered.steps, lowered.tasks, deadline)
        graph, self._latest = lowered.graph, program
        target: Callable[..., Any] = program
        if lowered.indirect:
            target = through_temporary(program, lowered.lowering.results[0].operand, current.site)
        elif not graph.single and not graph.plain_tuple:
            target = lambda *operands: graph.restructured(program(*operands))  # noqa: E731
        return entry(target, values, lowered.picks, services, current, eager=False)

    @_on_their_device
    def stages(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[Stage]:
        lowered = self._lowered(values, names)
        return stages_of(lowered.placed, lowered.tasks)

    @_on_their_device
    def outline(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Outline:
        lowered, written = self._lowered(values, names), None
        notes = [f"{message}." for message in lowered.planner.unfollowed]
        if lowered.method:
            notes.insert(0, f"Layouts: {lowered.method}.")
            with settings.scoped({"auto_layout": False}):
                written = self._lowered(values, names).tasks
        return Outline(stages_of(lowered.placed, lowered.tasks), written, tuple(notes))

    @_on_their_device
    def tune_call(
        self, values: tuple[Any, ...], names: tuple[str, ...], deadline: float, progress: Progress
    ) -> Outline:
        lowered = self._lowered(values, names)
        if not lowered.planner.has_choices:
            return super().tune_call(values, names, deadline, progress)
        lowered.tune(values, deadline, progress)
        return self.outline(values, names)

    def _in_numpy(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        """For input that only NumPy takes, the function runs as it is written."""
        arrays.require_host(self.__name__, values)
        require_no_forced_kernel(self.__name__)
        args, kwargs = split_call(values, names)
        out = kwargs.pop("out", None)
        with np.errstate(all="ignore"):
            return deliver(self._function(*args, **kwargs), out)

    def to_plain_arrays(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[Any, ...] | None:
        positions = [at for at, value in enumerate(values) if arrays.is_array_like(value)]
        out = _without_out(values, names)[2]
        if placed := foreign_arrays.on_accelerator(self.__name__, values, positions, out):
            return placed
        if any(arrays.is_array_like(value) and arrays.belongs_to_numpy(value) for value in values):
            return None
        return tuple(
            arrays.plain(self.__name__, value) if arrays.is_array_like(value) else value
            for value in values
        )

    def _inlined(
        self, tracer: Tracer, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any
    ) -> Any:
        """Called from another jit function, it still takes lists as arrays and gives new ones."""

        def taken(value: Any) -> Any:
            return arrays.plain(self.__name__, value) if isinstance(value, list) else value

        def given(leaf: Any) -> Any:
            if isinstance(leaf, Tracer):
                return tracer._new(tracer._trace.node(leaf), scalar=True)
            return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf

        result = self._function(*map(taken, args), **{n: taken(v) for n, v in kwargs.items()})
        if out is None:
            return trace_function.map_leaves(given, result)
        return tracer._result(self.__name__, tracer._trace.node(result), out)

    def _call_foreign(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        args, kwargs = split_call(values, names)
        out = arrays.unwrapped_out(self.__name__, kwargs.pop("out", None))
        for value in (*values, out):
            if isinstance(value, Tracer):
                return self._inlined(value, args, kwargs, out)
        values, names = (*args, *kwargs.values(), out), (*kwargs, "out")
        if loan := foreign_arrays.borrowed(
            self.__name__, values, range(len(values)), len(values) - 1
        ):
            result = self._call_with(loan.views, names)
            return trace_function.map_leaves(loan.returned, result) if out is None else out
        converted = self.to_plain_arrays(values, names)
        if converted is None:
            return self._in_numpy(values, names)
        result = self._call_with(converted, names)
        return result if out is None else out


def _overlaps_badly(lowered: Lowered, overlaps: list[int]) -> bool:
    """`out` may be an input only if one step does it all, element for element."""
    if not any(overlaps):
        return False
    steps = lowered.steps
    if len(steps) != 1 or steps[0].output != lowered.lowering.results[0].whole:
        return True
    views = steps[0].inputs
    shared = [overlaps[view.buffer.index] if view.buffer.role == "input" else 0 for view in views]
    return any(
        how and view.offset for how, view in zip(shared, views, strict=True)
    ) or mark_in_place(lowered.tasks[0], shared)


def jit(function: Callable[P, R]) -> JitFunction[P, R]:
    """Compile a function of arrays, fusing its ops into as few passes over memory as possible.

    It is traced once for each set of dtypes and shapes. Python floats are run-time values; other
    arguments must be hashable, and each value is traced apart. Arrays that the function closes
    over are constants, copied when it is traced. The result also takes `out=`.
    """
    if not callable(function):
        raise ArgumentTypeError(f"jit takes a function, not {function!r}")
    return JitFunction(function)
