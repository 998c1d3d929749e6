"""`jit`. A function that is one pure formula becomes a graph, and any other runs as routines."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import count
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, overload

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays import devices
from kernelwise.core.errors import (
    ArgumentTypeError,
    Error,
    GradientError,
    TraceError,
    UnforeseenResult,
    refuse_torch_module,
)
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.core.system.locks import cached_property
from kernelwise.dispatch.calls.base import split_call
from kernelwise.frontends.numpy import error_state
from kernelwise.frontends.numpy.traced_function import MAX_TRACES, TracedFunction, kind_of
from kernelwise.runtime.reads import CONTEXT, IDENTICAL, Read

if TYPE_CHECKING:
    from kernelwise.dispatch.calls.call_steps import CallSteps
    from kernelwise.frontends.numpy.parts.script import Scripts
    from kernelwise.graph.ir.graph import Graph
    from kernelwise.tuning.select.tuner import Progress

P = ParamSpec("P")
Bound = ParamSpec("Bound")
R = TypeVar("R")

_MOST_CHANGES = 8  # of what a trace has read; a routine takes such values at run time
_MOST_TRACES = 12  # for arguments of the same types
_NUMPY_ERRORS = (ValueError, TypeError, IndexError, OverflowError)


class Untraceable(Exception):
    """The function is no graph, for calls like this one. Its cause says why."""


class _Watch:
    """What the traces of one kind of call have read."""

    def __init__(self, changes: int, copies: dict[int, Any]) -> None:
        self.changes, self.copies = changes, copies
        self.guards: dict[Hashable, _kwnative.Reads] = {}


def _types(values: Sequence[Any], names: tuple[str, ...]) -> Any:
    return names, *[(x.dtype, x.ndim) if type(x) is np.ndarray else type(x) for x in values]


def _is_number_list(value: Any) -> bool:
    """A list of numbers may stand for an array. Its first item says, as the others may be many."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | complex | np.generic | list)


class JitFunction(TracedFunction[P, R]):
    """Called like the function that it was made from, with `out=` as one more keyword."""

    def __init__(self, function: Callable[P, R], strict: bool = False) -> None:
        super().__init__(function)
        self.plain_function, self._is_strict = function, strict
        self._watches: BoundedCache[Hashable, _Watch] = BoundedCache(MAX_TRACES)
        # By `_types`: whether calls are graphs. For calls with lists, whether those are arrays.
        self._is_graph: BoundedCache[Hashable, bool] = BoundedCache(MAX_TRACES)
        self._traces: BoundedCache[Hashable, Iterator[int]] = BoundedCache(MAX_TRACES)
        code = getattr(function, "__code__", None)
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
        self._has_own_out = "out" in parameters
        self._guards = (
            _kwnative.Reads((Read(CONTEXT, 0, error_state.VARIABLE, IDENTICAL, None),)),
        )

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: JitFunction[Concatenate[Any, Bound], R], instance: object, owner: type | None = None
    ) -> JitFunction[Bound, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _parts(self) -> tuple[Any, ...]:
        return self._function, self._is_strict

    def _assemble(self, *parts: Any) -> None:
        JitFunction.__init__(self, *parts)

    @cached_property
    def _scripts(self) -> Scripts:
        from kernelwise.frontends.numpy.parts.script import Scripts

        return Scripts(self._is_strict)

    # As a graph

    def _scope(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _Watch:
        try:
            old = self._watches.get(kind := kind_of(values, names))
        except TypeError as error:
            raise Untraceable from error
        if old and all(reads() is not None for reads in [*old.guards.values()]):
            return old
        if old and old.changes >= _MOST_CHANGES and devices.device_of(values) is devices.HOST:
            raise Untraceable
        self._watches.discard(kind)
        return self._watches.put(kind, _Watch(old.changes + 1, {}) if old else _Watch(0, {}))

    def _traced(
        self, watch: Any, values: tuple[Any, ...], unrolls: bool = False
    ) -> Callable[..., Any]:
        from kernelwise.frontends.numpy.watched_trace import ConstantReader, Watcher

        needs_graph = unrolls or devices.device_of(values) is not devices.HOST

        def run(*args: Any, **kwargs: Any) -> Any:
            watcher = Watcher(ConstantReader(watch.copies), needs_graph)
            result = watcher.run(self._function, *args, **kwargs)
            is_complex = any(getattr(getattr(x, "dtype", None), "kind", "") == "c" for x in values)
            if is_complex and not watcher.needs_graph:
                raise Untraceable
            if not watcher.needs_graph and self._keeps_being_traced(_types(values, ())):
                raise Untraceable
            reads = tuple(watcher.reader.reads)
            name = tuple((*x[:2], id(x.key) if not x.source else x.key) for x in reads)
            watch.guards.setdefault(name, _kwnative.Reads(reads))
            return result

        return run

    def _keeps_being_traced(self, types: Hashable) -> bool:
        """A graph has a tuple's numbers and some sizes compiled in. A routine does not."""
        counter = self._traces.get(types) or self._traces.put(types, count(1))
        return next(counter) > _MOST_TRACES

    def _graph(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
        try:
            return super()._graph(values, names)
        except Untraceable:
            raise
        except Exception as error:
            raise Untraceable from error

    def _load_or_plan(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
        from kernelwise.graph.graph_function import without_out

        types, cause, picks = _types(values, names), None, tuple(range(len(values)))
        if self._is_graph.get(types) is not False and not (self._has_own_out and "out" in names):
            try:
                entry = super()._load_or_plan(values, names)
                entry.guards = (*self._scope(*without_out(values, names)[:2]).guards.values(),)
                return entry
            except Untraceable as untraceable:
                cause = self._checked_cause(untraceable, values)
        if isinstance(cause, Error) and not isinstance(cause, TraceError):
            return _kwnative.Entry(
                partial(self._run_or_raise, cause, names), picks, (), (), None, 0
            )
        self._set_route(types, False)
        quick = None if names else self._scripts.positional(self._function, values)
        return _kwnative.Entry(quick or partial(self._run, names), picks, (), (), None, 0, True)

    def _run_or_raise(self, refusal: Error, names: tuple[str, ...], *values: Any) -> Any:
        """If the plain function fails too, the graph's error is raised. It is of both classes."""
        try:
            result = self._run(names, *values)
        except _NUMPY_ERRORS as error:
            if any(isinstance(error, kind) and isinstance(refusal, kind) for kind in _NUMPY_ERRORS):
                raise copy(refusal).with_traceback(error.__traceback__) from None
            raise
        self._set_route(_types(values, names), False)
        return result

    def _set_route(self, types: Hashable, is_graph: bool) -> None:
        if self._is_graph.get(types) is not is_graph:
            self._is_graph.discard(types)
            self._is_graph.put(types, is_graph)

    def _checked_cause(
        self, untraceable: Untraceable, values: tuple[Any, ...]
    ) -> BaseException | None:
        """Routines run only on the host, and nothing is copied there unasked."""
        cause = untraceable.__cause__
        if devices.device_of(values) is devices.HOST and not isinstance(cause, GradientError):
            return cause
        if isinstance(cause, Error):
            raise cause from None
        raise TraceError(f"{self.__name__}: on a GPU it must be one graph, but {cause}") from cause

    # As routines

    def _split_out(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The plain function's arguments and keywords, and the `out` that `jit` has added."""
        args, kwargs = split_call(values, names) if names else (values, {})
        return args, kwargs, None if self._has_own_out else kwargs.pop("out", None)

    def _run(self, names: tuple[str, ...], *values: Any, as_written: bool = False) -> Any:
        args, kwargs, out = self._split_out(values, names)
        if as_written:
            result = self._function(*args, **kwargs)
        else:
            result = self._scripts.call(self._function, args, kwargs)
        if out is None:
            return result
        from kernelwise.ops.definition import store_in_out

        return store_in_out(result, out)

    def _call_failed(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        """In a graph, a user's op must give the shape that it gave for synthetic data."""
        types, on_host = _types(values, names), devices.device_of(values) is devices.HOST
        was_graph = self._is_graph.get(types) is not False and not self._is_strict
        if not (isinstance(sys.exception(), UnforeseenResult) and was_graph and on_host):
            raise
        self._set_route(types, False)
        _kwnative.invalidate()
        return self._call_with(values, names)

    def _call_unguarded(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        """NumPy's state for floating-point errors has changed."""
        if error_state.is_quiet() or devices.device_of(values) is not devices.HOST:
            state = error_state.VARIABLE
            before, read = self._guards, Read(CONTEXT, 0, state, IDENTICAL, state.get())
            self._guards = (_kwnative.Reads((read,)),)
            try:
                return self._call_with(values, names)
            finally:
                self._guards = self._guards if error_state.is_quiet() else before
        if self._is_strict:
            raise TraceError(
                f"{self.__name__}: np.errstate asks for errors that only NumPy notices"
            )
        return self._run(names, *self._with_lists_converted(values, names), as_written=True)

    def _with_lists_converted(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[Any, ...]:
        """Lists of numbers are arrays, if the function fails on lists and is then a graph."""
        from kernelwise.frontends.numpy import trace_function
        from kernelwise.graph.graph_function import without_out

        lists = [x for x in values if isinstance(x, list)]
        types = _types(values, names)
        if not lists or self._is_graph.get(types) is False or not all(map(_is_number_list, lists)):
            return values
        try:
            converted = tuple(np.asarray(x) if isinstance(x, list) else x for x in values)
            plain = super().to_plain_arrays(converted, names)
            if plain is not None and self._is_graph.get(types) is None:
                given, keywords, _ = without_out(plain, names)
                trace_function.trace(
                    self._traced(_Watch(0, {}), given, unrolls=True), given, keywords
                )
                if self._takes_lists(values, names):
                    raise Untraceable
        except Exception as error:
            if not isinstance(error, Error) or isinstance(error, TraceError):
                self._set_route(types, False)
                return values
        self._set_route(types, True)
        return converted

    def _takes_lists(self, values: tuple[Any, ...], names: tuple[str, ...]) -> bool:
        """Its trace has shown that it has no effects, so it can simply be tried."""
        args, kwargs, _ = self._split_out(values, names)
        try:
            with np.errstate(all="ignore"):
                self._function(*args, **kwargs)
        except Exception:
            return False
        return True

    def _call_foreign(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        from kernelwise.frontends.numpy.tracer import Trace

        if not Trace.of(values):
            values = self._with_lists_converted(values, names)
            if any(isinstance(x, list) for x in values):
                return self._run(names, *values)
        return super()._call_foreign(values, names)

    def to_plain_arrays(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[Any, ...] | None:
        values = self._with_lists_converted(values, names)
        return (
            values
            if any(isinstance(x, list) for x in values)
            else super().to_plain_arrays(values, names)
        )

    def _in_numpy(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        if self._is_strict:
            raise TraceError(f"{self.__name__}: only NumPy takes this input")
        return super()._in_numpy(values, names)

    # Reports

    def _report(
        self, values: tuple[Any, ...], names: tuple[str, ...], as_graph: Callable[[], CallSteps]
    ) -> CallSteps:
        from kernelwise.dispatch.calls.call_steps import CallSteps
        from kernelwise.frontends.numpy.parts.notes import notes

        if self._is_graph.get(_types(values, names)) is not False and not any(
            isinstance(x, list) for x in values
        ):
            try:
                return as_graph()
            except Untraceable as untraceable:
                cause = self._checked_cause(untraceable, values)
                if isinstance(cause, Error) and not isinstance(
                    cause, TraceError | ArgumentTypeError
                ):
                    raise cause from None
        args, kwargs, _ = self._split_out(values, names)
        return CallSteps((), None, notes(self._scripts, self._function, args, kwargs))

    def outline(self, values: tuple[Any, ...], names: tuple[str, ...]) -> CallSteps:
        return self._report(values, names, partial(super().outline, values, names))

    def tune_call(
        self, values: tuple[Any, ...], names: tuple[str, ...], deadline: float, progress: Progress
    ) -> CallSteps:
        return self._report(
            values, names, partial(super().tune_call, values, names, deadline, progress)
        )


@overload
def jit(function: Callable[P, R], *, strict: bool = False) -> JitFunction[P, R]: ...
@overload
def jit(*, strict: bool = False) -> Callable[[Callable[P, R]], JitFunction[P, R]]: ...
def jit(function: Any = ..., *, strict: bool = False) -> Any:
    """Compile a NumPy function: its formulas are fused, and its loops become native ones.

    It gives the plain function's results and has its effects. What cannot be compiled runs in
    Python between the compiled parts, or with `strict` raises `TraceError`. The result also takes
    `out=`.
    """
    if not isinstance(strict, bool):
        raise ArgumentTypeError(f"jit: strict must be True or False, not {strict!r}")
    if function is ...:
        return partial(jit, strict=strict)
    refuse_torch_module("jit", function)
    if not callable(function):
        raise ArgumentTypeError(f"jit takes a function, not {function!r}")
    return JitFunction(function, strict)
