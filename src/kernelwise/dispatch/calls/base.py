"""The base class of ops' functions and jit functions, and the helpers that both use."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.devices import HOST, SAME_START, device_of
from kernelwise.core.arrays.sizes import NeedsExactSizes
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.settings import Settings
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.core.system.locks import cached_property
from kernelwise.dispatch.calls.call_symbols import CallSymbols, SizeName, sizes_of
from kernelwise.dispatch.calls.general_program import BandReview, GeneralProgram
from kernelwise.dispatch.calls.prepared_kernel import PreparedKernel
from kernelwise.dispatch.calls.size_history import SizeHistory
from kernelwise.dispatch.reports import statistics
from kernelwise.tuning.measure.runners import Runner
from kernelwise.tuning.select import adaptive, strategies
from kernelwise.tuning.select.tuner import Progress
from kernelwise.tuning.task import Task

_MAX_KINDS = 256
_log = logging.getLogger("kernelwise")


class CallStep(NamedTuple):
    """One step of a call, with what a report shows about it."""

    task: Task
    values: Sequence[Any] | None  # its inputs' values, if they exist before the call
    name: str
    fused: tuple[str, ...] = ()
    input_layouts: tuple[str | None, ...] = ()
    layout: str | None = None
    converts: bool = False  # it only changes a layout
    sources: tuple[int, ...] = ()  # the steps whose results it reads


class CallSteps(NamedTuple):
    """The steps of a call, from which `explain` and `tune` make a report."""

    steps: Sequence[CallStep]
    as_written: Sequence[Task] | None = None  # the tasks without layout planning, if it ran
    notes: tuple[str, ...] = ()


class Function(_kwnative.Dispatcher):
    """A callable with a native call cache.

    Its methods take a call as `values`, which are all the arguments, and `names`, which are the
    keywords of the last ones.
    """

    __name__: str
    __qualname__: str
    _takes_sizes = False  # whether an int argument may be symbolic

    @cached_property
    def _histories(self) -> BoundedCache[int, SizeHistory]:
        return BoundedCache(_MAX_KINDS)

    def _history(self, values: tuple[Any, ...], names: tuple[str, ...]) -> SizeHistory | None:
        """None if the call's program must be exact, because each size is measured or checked."""
        current = settings.current()
        exact = current.strategy != "adaptive" or current.validate or current.profiling
        if exact or (kind := self._kind(values, names)) is None:
            return None
        return self._histories.get(kind) or self._histories.put(
            kind, SizeHistory(sizes_of(values, self._takes_sizes), self._declared_sizes(values))
        )

    @in_standard_float_mode
    def _resolve(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
        """The call cache's entry for a call that none of its entries serves."""
        history = self._history(values, names)
        entry = history and self._general_entry(values, names, history)
        entry = entry or self._exact_entry(values, names)
        statistics.count_program()
        return entry

    def _general_entry(
        self, values: tuple[Any, ...], names: tuple[str, ...], history: SizeHistory
    ) -> _kwnative.Entry | None:
        """None if the call should have an exact program."""
        sizes = sizes_of(values, self._takes_sizes)
        if not (varying := history.varying(sizes)):
            return None
        symbols = CallSymbols(values, self._labels(values, names), varying, self._takes_sizes)
        if not symbols.sizes:
            return None
        history.guard_band(sizes, symbols)
        program, entry = GeneralProgram(symbols, history, settings.current()), None
        try:
            target, picks = self._general_target(values, names, program)
        except Exception as error:
            # The exact program raises the error again if it is the call's, and names the sizes.
            _log.debug("%s gets no general program", self.__name__, exc_info=error)
        else:
            if program.formulas and program.formulas.accepts(values):
                history.programs.appendleft(program)
                review = BandReview(history, sizes, picks, program.choosing_seconds)
                entry = _kwnative.Entry(target, picks, (), (), review, review.interval, True)
        history.note_attempt(pinned=not entry or symbols.has_pins)
        return entry

    def _exact_entry(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
        raise NotImplementedError

    def _general_target(
        self, values: tuple[Any, ...], names: tuple[str, ...], program: GeneralProgram
    ) -> tuple[Runner, tuple[int, ...]]:
        """The callable for `program.symbols`, and where its operands are among the values."""
        raise NeedsExactSizes

    def _declared_sizes(self, values: tuple[Any, ...]) -> Collection[SizeName]:
        """The sizes that are known to vary before they are seen to."""
        return ()

    def _labels(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[str]:
        """What reports call each argument."""
        count, parameters = len(values) - len(names), list[str]()
        with suppress(TypeError, ValueError):
            listed = inspect.signature(self).parameters.values()
            parameters = [p.name for p in listed if p.kind < p.VAR_POSITIONAL]
        return [*parameters[:count], *(f"args[{n}]" for n in range(len(parameters), count)), *names]

    def keep_exact(self, values: tuple[Any, ...], names: tuple[str, ...]) -> None:
        """Give the call a program of its own from now on, as it has been tuned."""
        if history := self._history(values, names):
            history.keep_exact(sizes_of(values, self._takes_sizes))

    def size_notes(self, values: tuple[Any, ...], names: tuple[str, ...]) -> tuple[str, ...]:
        """The symbols and guards of the general program that takes the call, if one does."""
        history = self._histories.get(self._kind(values, names) or 0)
        for program in list(history.programs) if history else ():
            if program.formulas.accepts(values):
                return program.notes()  # type: ignore[no-any-return]
        return ()

    def steps(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[CallStep]:
        """The steps that the call would run. Raises `NeedsNumPy` if it would fall back to NumPy."""
        raise NotImplementedError

    def outline(self, values: tuple[Any, ...], names: tuple[str, ...]) -> CallSteps:
        return CallSteps(self.steps(values, names))

    def tune_call(
        self, values: tuple[Any, ...], names: tuple[str, ...], deadline: float, progress: Progress
    ) -> CallSteps:
        outline = self.outline(values, names)
        tasks = [(step.task, step.values) for step in outline.steps]
        strategies.tune_all(tasks, settings.current(), deadline, progress)
        return outline

    def normalise_call(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Put a user's arguments in the form that the call cache and the other methods get."""
        return args, kwargs

    def to_plain_arrays(
        self, values: tuple[Any, ...], names: tuple[str, ...]
    ) -> tuple[Any, ...] | None:
        """The values with their arrays converted for kernels; None if only NumPy takes them."""
        raise NotImplementedError

    def _in_numpy(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Any:
        raise NotImplementedError

    def _call_with(self, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        if not names:
            return self(*values)
        args, kwargs = split_call(tuple(values), names)
        return self(*args, **kwargs)

    def _numpy_entry(self, count: int, names: tuple[str, ...]) -> _kwnative.Entry:
        return _kwnative.Entry(
            lambda *values: self._in_numpy(values, names), tuple(range(count)), (), (), None, 0
        )


def cache_entry(
    target: Runner,
    values: Sequence[Any],
    picks: tuple[int, ...],
    kernels: Sequence[PreparedKernel],
    current: Settings,
    eager: bool,
) -> _kwnative.Entry:
    """The call cache's entry for `target`, supervised by adaptive tuning if the settings allow.

    `picks` are the positions of the `values` that `target` takes. `eager` is False for a graph.
    """
    alignments: tuple[int, ...] = ()
    if any(current.registry.has_user_kernels(prepared.task.op.name) for prepared in kernels):
        # A user's `supports` may depend on the alignment, so the entry matches only this one.
        alignments = tuple(
            _kwnative.alignment(values[at]) if isinstance(values[at], np.ndarray) else 0
            for at in picks
        )
    tallies = tuple([prepared.tally for prepared in kernels])
    if (
        not strategies.is_adaptive(current)
        or current.validate
        or current.profiling
        or not current.budget
        or device_of(values) is not HOST  # timing a rival would wait for the caller's stream
    ):
        return _kwnative.Entry(target, picks, alignments, tallies, None, 0)
    adaptive_tuner = adaptive.AdaptiveTuner([prepared[:2] for prepared in kernels], current, eager)
    review_after = adaptive.FIRST_REVIEW_SECONDS * len(kernels)
    return _kwnative.Entry(target, picks, alignments, tallies, adaptive_tuner, review_after)


def split_call(
    values: tuple[Any, ...], names: tuple[str, ...]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = len(values) - len(names)
    return values[:positional], dict(zip(names, values[positional:], strict=True))


def require_no_forced_kernel(op: str) -> None:
    """Refuse to fall back to NumPy if the `kernel` option excludes the reference."""
    wanted = settings.current().kernel
    glob = wanted.variant if isinstance(wanted, KernelKey) else wanted
    if glob is not None and not fnmatchcase("reference", glob):
        raise NoKernelError(
            f"{op}: the kernel option asks for {wanted}, but only NumPy takes this input"
        )


def mark_in_place(task: Task, overlaps: list[int]) -> bool:
    """Record which inputs alias the output exactly, given `devices.overlap` for each input.

    Returns True, and records nothing, if another kind of overlap means that a temporary is needed.
    """
    op, problem, _ = task
    shared = tuple([index for index, how in enumerate(overlaps) if how])
    if all(overlaps[index] == SAME_START and op.same_elements(problem, index) for index in shared):
        problem.in_place = shared
        return False
    return True


def temporary_like(out: Operand) -> Operand:
    order = shapes.order_by_stride(out.shape, out.strides, out.dtype.itemsize)
    return Operand(out.dtype, out.shape, shapes.dense_strides(out.shape, out.dtype.itemsize, order))


def with_hints(task: Task, current: Settings) -> Task:
    if current.data_hints:
        task.problem.data_hints = dict(current.data_hints)
    return task
