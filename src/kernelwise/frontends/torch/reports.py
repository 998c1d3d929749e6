"""What the log, `explain` and `tune` say of a compiled module. The last two run it to find out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from kernelwise.core import settings
from kernelwise.core.errors import ArgumentTypeError
from kernelwise.dispatch.calls.base import Function, split_call
from kernelwise.dispatch.calls.call_steps import CallSteps
from kernelwise.graph.graph_function import GraphFunction
from kernelwise.graph.part_calls import PartCalls
from kernelwise.tuning.select.tuner import Progress


class _Recording:
    def __init__(self) -> None:
        self.calls: dict[GraphFunction, tuple[Any, ...]] = {}
        self.notes: dict[str, None] = {}
        self.options: dict[str, Any] = {}


_recording: ContextVar[_Recording | None] = ContextVar("kernelwise.torch", default=None)


def note_call(function: GraphFunction, values: tuple[Any, ...], options: dict[str, Any]) -> None:
    if recording := _recording.get():
        recording.calls[function], recording.options = values, options


def note(lines: Sequence[str]) -> None:
    if recording := _recording.get():
        recording.notes |= dict.fromkeys(lines)


def left_to_pytorch(line: str) -> None:
    logging.getLogger("kernelwise").info("%s", line)
    note([line])


class CompiledCallable(Function):
    """Stands for the result of `torch.compile` in `explain` and `tune`."""

    def __init__(self, compiled: Callable[..., Any]) -> None:
        super().__init__(-1, (), -1, 0)
        inner = getattr(compiled, "_orig_mod", compiled)
        self.__name__ = self.__qualname__ = getattr(inner, "__name__", type(inner).__name__)
        self._compiled = compiled

    def to_plain_arrays(self, values: tuple[Any, ...], names: tuple[str, ...]) -> tuple[Any, ...]:
        return values

    def _report(
        self,
        values: tuple[Any, ...],
        names: tuple[str, ...],
        make: Callable[[PartCalls], CallSteps],
    ) -> CallSteps:
        (args, kwargs), token = split_call(values, names), _recording.set(found := _Recording())
        try:
            self._compiled(*args, **kwargs)
        finally:
            _recording.reset(token)
        if not (found.calls or found.notes):
            raise ArgumentTypeError(f'{self.__name__} ran no graph of the backend "kernelwise"')
        with settings.scoped(found.options):
            steps = make(PartCalls(found.calls, [*found.notes]))
        return steps._replace(options=(*found.options.items(),))

    def outline(self, values: tuple[Any, ...], names: tuple[str, ...]) -> CallSteps:
        return self._report(values, names, PartCalls.outline)

    def tune_call(
        self, values: tuple[Any, ...], names: tuple[str, ...], deadline: float, progress: Progress
    ) -> CallSteps:
        return self._report(values, names, lambda parts: parts.tune(deadline, progress))

    def size_notes(self, values: tuple[Any, ...], names: tuple[str, ...]) -> tuple[str, ...]:
        return ()

    def discard_stored(self, values: tuple[Any, ...], names: tuple[str, ...]) -> None:
        """Its parts have done that."""

    def keep_exact(self, values: tuple[Any, ...], names: tuple[str, ...]) -> None:
        """Its parts have done that."""


def as_function(value: Any) -> Function | None:
    inner = getattr(value, "_compiled_call_impl", None) or value
    is_compiled = hasattr(inner, "_torchdynamo_orig_callable") or hasattr(inner, "_orig_mod")
    return CompiledCallable(value) if is_compiled else None
