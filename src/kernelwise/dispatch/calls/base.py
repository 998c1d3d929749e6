"""The base class of ops' functions, jit functions and models.

A warm start needs no planning code, so the modules that it runs import that only where they use it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.arrays.devices import HOST, device_of
from kernelwise.core.errors import NoKernelError
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.core.system.locks import cached_property
from kernelwise.dispatch.calls import steady_calls, stored_calls
from kernelwise.dispatch.calls.size_history import SizeHistory, SizeName, sizes_of
from kernelwise.dispatch.calls.stored_calls import Identity, StoredPrograms
from kernelwise.runtime import counters, program_cache

if TYPE_CHECKING:
    from kernelwise.dispatch.calls.call_steps import CallStep, CallSteps
    from kernelwise.dispatch.calls.call_symbols import CallSymbols
    from kernelwise.dispatch.calls.general_program import GeneralProgram
    from kernelwise.dispatch.interchange.arrays import Redirected
    from kernelwise.tuning.measure.runners import Runner
    from kernelwise.tuning.select.tuner import Progress

_MAX_KINDS = 256
_MAX_STORED = 64  # exact programs of one function in one process, as every size may have one


class Function(_kwnative.Dispatcher):
    """A callable with a native call cache.

    Its methods take a call as `values`, which are all the arguments, and `names`, which are the
    keywords of the last ones.
    """

    __name__: str
    __qualname__: str
    _takes_sizes = False  # whether an int argument may be symbolic
    _history_label = ""  # names the function's histories of sizes on disk, if it has any

    @cached_property
    def _histories(self) -> BoundedCache[int, SizeHistory]:
        return BoundedCache(_MAX_KINDS)

    @cached_property
    def _chosen_here(self) -> set[str]:
        """Names of stored programs that are not loaded again, as tuning may have bettered them."""
        return set()

    def _history(self, values: tuple[Any, ...], names: tuple[str, ...]) -> SizeHistory | None:
        """None if the call's program must be exact, because each size is measured or checked."""
        current = settings.current()
        exact = current.strategy != "adaptive" or current.validate or current.profiling
        if exact or (kind := self._kind(values, names)) is None:
            return None
        if not (history := self._histories.get(kind)):
            known = stored_calls.read_history(self._history_name(values, names))
            first = sizes_of(values, self._takes_sizes), self._declared_sizes(values)
            history = self._histories.put(kind, known or SizeHistory(*first))
        return history

    def _history_name(self, values: tuple[Any, ...], names: tuple[str, ...]) -> str | None:
        """A stored history gives a general program to a script that runs one size each time."""
        if not self._history_label or not stored_calls.may_use_cache(values):
            return None
        key = self._portable_key(values, names)
        return key and stored_calls.history_name(self._history_label, key[0])

    def _stored(
        self,
        values: tuple[Any, ...],
        names: tuple[str, ...],
        symbols: Callable[[], CallSymbols] | None = None,
    ) -> StoredPrograms | None:
        key = self._portable_key(values, names)
        identity = key and self._identity(values, names, key[2], symbols)
        return StoredPrograms(self.__name__, identity, *key[:2]) if key and identity else None

    @in_standard_float_mode
    def _resolve(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
        """The call cache's entry for a call that none of its entries serves."""
        current = settings.current()
        if not current.steady or not (key := self._portable_key(values, names)):
            return self._load_or_plan(values, names)
        words, sizes, objects = key
        plan = partial(self._load_or_plan, values, names)
        return steady_calls.entry_for((id(self), current, words, objects), values, sizes, plan)

    def _load_or_plan(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
        history, uses_cache = self._history(values, names), stored_calls.may_use_cache(values)
        if history:
            varying = history.varying(sizes_of(values, self._takes_sizes))
            if uses_cache and history.stored_as != history.has_varied:
                stored_calls.write_history(self._history_name(values, names), history)
            if varying and (entry := self._general_entry(values, names, history, uses_cache)):
                return entry
        try:
            stored = self._stored(values, names) if uses_cache else None
        except Exception as error:
            from kernelwise.ops.terms import NeedsNumPy

            if not isinstance(error, NeedsNumPy):
                raise
            return self._numpy_entry(len(values), names)  # planning would only trace it again
        if stored and (entry := stored.exact_entry(self._chosen_here)):
            return entry
        entry = self._exact_entry(values, names)
        counters.programs["chosen"] += 1
        if stored and (
            len(self._chosen_here) < _MAX_STORED or stored.exact_name in self._chosen_here
        ):
            self._chosen_here.add(stored.exact_name)
            stored.write_exact(entry, values)
        return entry

    def _general_entry(
        self,
        values: tuple[Any, ...],
        names: tuple[str, ...],
        history: SizeHistory,
        uses_cache: bool,
    ) -> _kwnative.Entry | None:
        """None if the call should have an exact program."""
        sizes = sizes_of(values, self._takes_sizes)

        @cache
        def symbols() -> CallSymbols:
            from kernelwise.dispatch.calls.call_symbols import CallSymbols

            labels, varying = self._labels(values, names), history.varying(sizes)
            return CallSymbols(values, labels, varying, self._takes_sizes)

        try:
            stored = self._stored(values, names, symbols) if uses_cache else None
            if stored and (found := stored.exact_entry(self._chosen_here)):
                history.keep_exact(sizes)  # so that choosing again leads to tuning it
                return found
            if stored and (found := stored.general_entry(values, sizes, history)):
                return found
            entry = self._choose_general(values, names, history, symbols())
        except Exception as error:
            # The exact program raises the error again if it is the call's, and names the sizes.
            _log_failure(self.__name__, error)
            history.note_attempt(pinned=True)
            return None
        counters.programs["chosen"] += 1
        if stored:
            stored.write_general(entry, values, history.wants_band(sizes))
        return entry

    def _choose_general(
        self,
        values: tuple[Any, ...],
        names: tuple[str, ...],
        history: SizeHistory,
        symbols: CallSymbols,
    ) -> _kwnative.Entry:
        from kernelwise.core.arrays.sizes import NeedsExactSizes
        from kernelwise.dispatch.calls.general_program import GeneralProgram

        sizes = sizes_of(values, self._takes_sizes)
        history.guard_band(sizes, symbols, symbols.sizes)
        program = GeneralProgram(symbols, settings.current())
        target, picks = self._general_target(values, names, program)
        if not (review := program.review(history, sizes, picks)).accepts(values):
            raise NeedsExactSizes  # a formula overflows
        history.note_attempt(symbols.has_pins)
        return review.entry(target)

    def _identity(
        self,
        values: tuple[Any, ...],
        names: tuple[str, ...],
        objects: tuple[Any, ...],
        symbols: Callable[[], CallSymbols] | None,
    ) -> Identity | None:
        """What the call computes, as any process would say it. None if that cannot be said.

        `objects` are the parts of the call's key that are not numbers. `symbols` is given for a
        general program.
        """
        return None

    def _exact_entry(self, values: tuple[Any, ...], names: tuple[str, ...]) -> _kwnative.Entry:
        raise NotImplementedError

    def _general_target(
        self, values: tuple[Any, ...], names: tuple[str, ...], program: GeneralProgram
    ) -> tuple[Runner, tuple[int, ...]]:
        """The callable for `program.symbols`, and where its operands are among the values."""
        from kernelwise.core.arrays.sizes import NeedsExactSizes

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

    def discard_stored(self, values: tuple[Any, ...], names: tuple[str, ...]) -> None:
        """Drop the programs on disk for calls of this kind, as tuning has outdated them."""
        on_disk = device_of(values) is HOST and program_cache.is_usable()
        if on_disk and (stored := self._stored(values, names)):
            stored.discard()
            # Otherwise the next process could start with a general program, which is not tuned.
            stored_calls.discard_history(self._history_name(values, names))

    def keep_exact(self, values: tuple[Any, ...], names: tuple[str, ...]) -> None:
        """Give the call a program of its own from now on."""
        if history := self._history(values, names):
            history.keep_exact(sizes_of(values, self._takes_sizes))

    def size_notes(self, values: tuple[Any, ...], names: tuple[str, ...]) -> tuple[str, ...]:
        """The symbols and guards of the general program that takes the call, if one does."""
        history = self._histories.get(self._kind(values, names) or 0)
        for program in list(history.programs) if history else ():
            if program.accepts(values):
                return program.notes()
        return ()

    def steps(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[CallStep]:
        """The steps that the call would run. Raises `NeedsNumPy` if it would fall back to NumPy."""
        raise NotImplementedError

    def outline(self, values: tuple[Any, ...], names: tuple[str, ...]) -> CallSteps:
        from kernelwise.dispatch.calls.call_steps import CallSteps

        return CallSteps(self.steps(values, names))

    def tune_call(
        self, values: tuple[Any, ...], names: tuple[str, ...], deadline: float, progress: Progress
    ) -> CallSteps:
        from kernelwise.tuning.select import strategies

        outline = self.outline(values, names)
        tasks = [(step.task, step.values) for step in outline.steps]
        strategies.tune_all(tasks, settings.current(), deadline, progress)
        return outline

    def normalise_call(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Put a user's arguments in the form that the call cache and the other methods get."""
        return args, kwargs

    def redirected(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Redirected | None:
        """The call that stands for this one, if an operand is `Packed`."""
        return None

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


def _log_failure(function: str, error: Exception) -> None:
    import logging

    logging.getLogger("kernelwise").debug("%s gets no general program", function, exc_info=error)


def split_call(
    values: tuple[Any, ...], names: tuple[str, ...]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = len(values) - len(names)
    return values[:positional], dict(zip(names, values[positional:], strict=True))


def require_no_forced_kernel(op: str) -> None:
    """Refuse to fall back to NumPy if the `kernel` option excludes the reference."""
    from fnmatch import fnmatchcase

    from kernelwise.core.kernels.keys import KernelKey

    wanted = settings.current().kernel
    glob = wanted.variant if isinstance(wanted, KernelKey) else wanted
    if glob is not None and not fnmatchcase("reference", glob):
        raise NoKernelError(
            f"{op}: the kernel option asks for {wanted}, but only NumPy takes this input"
        )
