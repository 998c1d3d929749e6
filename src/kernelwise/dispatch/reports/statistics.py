"""Counts of what has run. The call cache adds to the tallies without any Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.arrays import devices
from kernelwise.dispatch.reports import tables
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Record

CALLS, ELEMENTS = 0, 1
T = TypeVar("T")


class _Source(NamedTuple):
    op: str
    kernel: str
    threaded: bool
    vectorised: bool


_tallies: dict[tuple[str, str, bool, bool], np.ndarray] = {}
_op_failures: Counter[str] = Counter()
_kernel_failures: Counter[str] = Counter()
_cache_counts_at_reset = (0, 0)


def tally(op: str, kernel: str, threaded: bool, vectorised: bool) -> np.ndarray:
    source = (op, kernel, threaded, vectorised)
    found = _tallies.get(source)
    return _tallies.setdefault(source, np.zeros(2, np.int64)) if found is None else found


def count_failure(op: str, kernel: str | None = None) -> None:
    _op_failures[op] += 1
    if kernel:
        _kernel_failures[kernel] += 1


@dataclass
class OpStats:
    """`calls` are those that returned, and `failures` those that raised. Shares are of calls."""

    calls: int = 0
    elements: int = 0
    failures: int = 0
    threaded_share: float = 0.0
    vectorised_share: float = 0.0


@dataclass
class KernelStats:
    calls: int = 0
    failures: int = 0
    seconds: float | None = None  # as last measured, on whichever problem that was


def _unused_op(name: str) -> OpStats:
    return OpStats()


def _unused_kernel(measured: dict[str, float], name: str) -> KernelStats:
    return KernelStats(seconds=measured.get(name))


class _ByName(dict[str, T]):
    """What has never run reads as zeros."""

    def __init__(self, blank: Callable[[str], T]) -> None:
        self._blank = blank

    def __reduce__(self) -> tuple[Any, ...]:
        return _ByName, (self._blank,), None, None, iter(self.items())

    def __missing__(self, name: str) -> T:
        return self._blank(name)

    def _entry(self, name: str) -> T:
        return self.setdefault(name, self[name])


@dataclass
class Stats:
    ops: dict[str, OpStats]
    kernels: dict[str, KernelStats]
    registered_kernels: int
    registered_ops: int
    stored_records: int
    strategy: str
    cache_hit_rate: float  # of the native call cache; 0.0 before any call

    def __str__(self) -> str:
        rows = [
            [
                name,
                f"{s.calls:,}",
                f"{s.elements:,}",
                str(s.failures),
                f"{s.threaded_share:.0%}",
                f"{s.vectorised_share:.0%}",
            ]
            for name, s in sorted(self.ops.items())
        ]
        summary = (
            f"{self.registered_kernels} kernels for {self.registered_ops} ops; "
            f"{self.stored_records} stored records; strategy {self.strategy}; "
            f"call cache hit rate {self.cache_hit_rate:.1%}"
        )
        return tables.Table(
            summary, ["op", "calls", "elements", "failures", "threaded", "vectorised"], rows
        ).text()


def _last_measured(records: list[Record]) -> dict[str, float]:
    """Each kernel's latest time, at its best thread count."""
    machines = {device.fingerprint for device in devices.in_use}
    here = [
        m
        for record in records
        if record.key.machine in machines
        for m in record.measurements.values()
    ]
    return {m.kernel: m.seconds for m in sorted(here, key=lambda m: (m.time, -m.seconds))}


def stats() -> Stats:
    """What has run in this process since it began, or since `reset_stats`."""
    records = record_files.everything()
    measured = _last_measured(records)
    ops = _ByName(_unused_op)
    kernels = _ByName(partial(_unused_kernel, measured))
    for source, totals in [
        (_Source(*source), totals.tolist()) for source, totals in list(_tallies.items())
    ]:
        if calls := totals[CALLS]:
            op = ops._entry(source.op)
            op.calls += calls
            op.elements += totals[ELEMENTS]
            op.threaded_share += calls * source.threaded
            op.vectorised_share += calls * source.vectorised
            kernels._entry(source.kernel).calls += calls
    for op in ops.values():
        op.threaded_share /= op.calls
        op.vectorised_share /= op.calls
    for name, count in list(_op_failures.items()):
        ops._entry(name).failures = count
    for name, count in list(_kernel_failures.items()):
        kernels._entry(name).failures = count

    current = settings.current()
    hits, misses = (
        now - then
        for now, then in zip(_kwnative.cache_counts(), _cache_counts_at_reset, strict=True)
    )
    registered = list(current.registry)
    return Stats(
        ops,
        kernels,
        len(registered),
        len({kernel.key.op for kernel in registered}),
        len(records),
        current.strategy,
        hits / (hits + misses or 1),
    )


def reset_stats() -> None:
    """Set every count to zero. Tuning results stay."""
    global _cache_counts_at_reset
    for totals in list(_tallies.values()):
        totals[...] = 0
    _op_failures.clear()
    _kernel_failures.clear()
    _cache_counts_at_reset = _kwnative.cache_counts()
