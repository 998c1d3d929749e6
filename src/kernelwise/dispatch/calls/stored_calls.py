"""Finds a call's program in the cache on disk, and stores one that has just been chosen.

A folder holds the programs of one computation and kind of call, on this software and CPU. A file's
name starts with a digest of the settings, and ends with one of its sizes or of its guards.
"""

from __future__ import annotations

import marshal
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.arrays.devices import HOST, device_of
from kernelwise.core.kernels.registry import default_registry
from kernelwise.dispatch.calls import plugins
from kernelwise.dispatch.calls.size_history import SECONDS_PER_STEP, BandReview, SizeHistory, Sizes
from kernelwise.runtime import counters, environment, program_cache, stored_program
from kernelwise.runtime.program_cache import Entry, digest

if TYPE_CHECKING:
    from kernelwise.runtime.cache_writer import Arrays

_IMPORT_SECONDS = 0.2  # a warm process must import the planning code before it can choose again
_LAYOUTS = "kernelwise.core.arrays.layouts"
_TUNING_PAYBACK = 25  # adaptive tuning may take a few percent of a call's run time


class Identity:
    """A digest of what a call computes. `wrap` turns its native program into the call's target."""

    def __init__(self, *parts: Any, wrap: Callable[[Any], Any] = lambda program: program) -> None:
        self.digest, self.wrap = digest(*parts), wrap


def is_literal(value: Any) -> bool:
    """Whether its `repr` says all about it, and is the same in every process."""
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    if isinstance(value, np.dtype):
        return value.kind in "biufc" or value.name == "bfloat16"
    if isinstance(value, type):
        return value.__module__ in ("builtins", "numpy", "ml_dtypes")
    plain = type(value) in (str, int, bytes, float, bool, type(None))
    return plain or isinstance(value, np.integer) or type(value).__module__ == _LAYOUTS


def may_use_cache(values: Sequence[Any]) -> bool:
    """Only the built-in kernels are data, and only some settings leave a program as plain data."""
    current = settings.current()
    watched = current.validate or current.profiling or current.strategy != "adaptive"
    steered = current.layout_hints or current.offload or not isinstance(current.kernel, str | None)
    if watched or steered or program_cache.bypassed or current.registry is not default_registry:
        return False
    if device_of(values) is not HOST or not program_cache.is_usable():
        return False
    if default_registry.on_first_use and plugins.may_exist():
        len(default_registry)  # which loads them
    return not default_registry.has_changed


def history_name(label: str, kind: bytes) -> str:
    return f"sizes/{digest(label, kind, environment.software())}"


def read_history(name: str | None) -> SizeHistory | None:
    if not (entry := name and program_cache.read(name)):
        return None
    history = SizeHistory(*entry.record)
    history.stored_as = set(history.has_varied)
    return history


def write_history(name: str | None, history: SizeHistory) -> None:
    history.stored_as = varied = set(history.has_varied)
    if name:
        from kernelwise.runtime.cache_writer import write_later

        write_later(name, "", lambda _: (history.first, varied))


def discard_history(name: str | None) -> None:
    if name:
        from kernelwise.runtime.cache_writer import discard

        discard(name)


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return type(value).__name__


class StoredPrograms:
    """A record is a program's formulas, its picks, what reviews it, and then the rest as bytes."""

    def __init__(self, function: str, identity: Identity, kind: bytes, sizes: bytes) -> None:
        current = settings.current()
        self._function, self._wrap = function, identity.wrap
        self._folder = digest(identity.digest, kind, environment.software(), environment.machine())
        # A frozen choice depends on the store alone, so any change to that makes it stale.
        store = current.frozen and environment.tuning_store()
        options = current.threads, current.kernel, current.auto_layout, current.data_hints
        self._prefix = digest(options, current.flush_subnormals, store)[:16]
        self.exact_name = f"{self._folder}/{self._prefix}-exact-{digest(sizes)}"

    def _target(self, entry: Entry) -> Any:
        """None if one of its arrays is missing or damaged."""
        formulas, *_, program = entry.record
        if (files := entry.map_files()) is None:
            return None
        entry.note_use()
        counters.programs["loaded"] += 1
        return self._wrap(stored_program.decode(marshal.loads(program), formulas, files))

    def exact_entry(self, chosen_here: set[str]) -> _kwnative.Entry | None:
        entry = None if self.exact_name in chosen_here else program_cache.read(self.exact_name)
        if not entry or (target := self._target(entry)) is None:
            return None
        (_, picks, tallies, _), current = entry.record, settings.current()

        def choose_again(*_: Any) -> None:
            """Adaptive tuning needs the steps, which only planning gives."""
            chosen_here.add(self.exact_name)

        cost = _IMPORT_SECONDS + SECONDS_PER_STEP * len(tallies)
        after = _TUNING_PAYBACK * cost if current.budget and not current.frozen else 0
        counts = stored_program.decode_tallies(tallies)
        return _kwnative.Entry(target, picks, (), counts, choose_again, after)

    def general_entry(
        self, values: Sequence[Any], sizes: Sizes, history: SizeHistory
    ) -> _kwnative.Entry | None:
        """A band's program goes before one for all sizes."""
        for kind in ("band",) if history.wants_band(sizes) else ("band", "general"):
            for entry in program_cache.entries_in(self._folder, f"{self._prefix}-{kind}-"):
                formulas, picks, (example, cost, notes), _ = entry.record
                cost += _IMPORT_SECONDS
                review = BandReview(history, example, picks, cost, formulas, partial(tuple, notes))
                if review.accepts(values) and (target := self._target(entry)) is not None:
                    return review.entry(target)
        return None

    def _write(
        self,
        name: str,
        label: str,
        entry: _kwnative.Entry,
        formulas: bytes,
        review: Callable[[], Any],
    ) -> None:
        from kernelwise.runtime.cache_writer import write_later

        target, picks, *_ = entry.description
        program = getattr(target, "program", target)

        def record(arrays: Arrays) -> tuple[Any, ...]:
            encoded = stored_program.encode(program, arrays)
            return formulas, picks, review(), marshal.dumps(encoded)

        if isinstance(program, _kwnative.Program):
            write_later(name, label, record)

    def _call_text(self, values: Sequence[Any]) -> str:
        return f"{self._function}({', '.join(map(_described, values))})"

    def write_exact(self, entry: _kwnative.Entry, values: Sequence[Any]) -> None:
        tallies = partial(stored_program.encode_tallies, entry.description[3], int)
        self._write(self.exact_name, self._call_text(values), entry, b"", tallies)

    def write_general(self, entry: _kwnative.Entry, values: Sequence[Any], is_band: bool) -> None:
        review: BandReview = entry.description[4]
        kind, reach = ("band", "nearby") if is_band else ("general", "other")
        name = f"{self._folder}/{self._prefix}-{kind}-{digest(review.formulas)}"
        label = f"{self._call_text(values)} and {reach} sizes"
        self._write(
            name,
            label,
            entry,
            review.formulas,
            lambda: (review.example, review.cost, review.notes()),
        )

    def discard(self) -> None:
        from kernelwise.runtime.cache_writer import discard

        discard(self._folder)
