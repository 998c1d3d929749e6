"""`stats`: what has run, summed by op and by kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from kernelwise import _kwnative
from kernelwise.codegen.llvm import compiler
from kernelwise.core import settings
from kernelwise.core.arrays import devices
from kernelwise.dispatch.reports import tables
from kernelwise.runtime import counters
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Record

T = TypeVar("T")

_cache_counts_at_reset, _compiled_at_reset = (0, 0), 0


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
    seconds: float | None = None  # the latest measured time, on whichever problem that was


def _unused_op(name: str) -> OpStats:
    return OpStats()


def _unused_kernel(measured: dict[str, float], name: str) -> KernelStats:
    return KernelStats(seconds=measured.get(name))


class _ByName(dict[str, T]):
    """A dict in which an op or kernel that has never run has counts of zero."""

    def __init__(self, blank: Callable[[str], T]) -> None:
        self._blank = blank

    def __reduce__(self) -> tuple[Any, ...]:
        return _ByName, (self._blank,), None, None, iter(self.items())

    def __missing__(self, name: str) -> T:
        return self._blank(name)


@dataclass
class Stats:
    ops: dict[str, OpStats]
    kernels: dict[str, KernelStats]
    registered_kernels: int
    registered_ops: int
    stored_records: int
    strategy: str
    cache_hit_rate: float  # of the native call cache; 0.0 before any call
    programs_chosen: int = 0  # a general program counts once, however many sizes it serves
    kernels_compiled: int = 0  # without those that were read from the disk cache
    programs_loaded: int = 0  # from the disk cache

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
            f"call cache hit rate {self.cache_hit_rate:.1%}; "
            f"{self.programs_chosen} programs chosen and {self.programs_loaded} loaded; "
            f"{self.kernels_compiled} kernels compiled"
        )
        headers = ["op", "calls", "elements", "failures", "threaded", "vectorised"]
        return tables.Table(summary, headers, rows).text()


def _last_measured(records: list[Record]) -> dict[str, float]:
    """Each kernel's latest time, at its best thread count."""
    machines = {device.fingerprint for device in devices.in_use}
    ours = [record for record in records if record.key.machine in machines]
    here = [measurement for record in ours for measurement in record.measurements.values()]
    return {m.kernel: m.seconds for m in sorted(here, key=lambda m: (m.time, -m.seconds))}


def stats() -> Stats:
    """What has run in this process since it began, or since `reset_stats`."""
    records = record_files.all_records()
    measured = _last_measured(records)
    ops = _ByName(_unused_op)
    kernels = _ByName(partial(_unused_kernel, measured))
    for (name, kernel, threaded, vectorised), totals in list(counters.tallies.items()):
        calls, elements = totals.tolist()
        if calls:
            op = ops.setdefault(name, ops[name])
            op.calls += calls
            op.elements += elements
            op.threaded_share += calls * threaded
            op.vectorised_share += calls * vectorised
            kernels.setdefault(kernel, kernels[kernel]).calls += calls
    for op in ops.values():
        op.threaded_share /= op.calls
        op.vectorised_share /= op.calls
    for name, count in list(counters.op_failures.items()):
        ops.setdefault(name, ops[name]).failures = count
    for name, count in list(counters.kernel_failures.items()):
        kernels.setdefault(name, kernels[name]).failures = count

    current = settings.current()
    hits, misses = map(operator.sub, _kwnative.cache_counts(), _cache_counts_at_reset)
    registered = list(current.registry)
    return Stats(
        ops,
        kernels,
        len(registered),
        len({kernel.key.op for kernel in registered}),
        len(records),
        current.strategy,
        hits / (hits + misses or 1),
        counters.programs["chosen"],
        compiler.counts["compiled"] - _compiled_at_reset,
        counters.programs["loaded"],
    )


def reset_stats() -> None:
    """Set every count to zero. Tuning results stay."""
    global _cache_counts_at_reset, _compiled_at_reset
    for totals in list(counters.tallies.values()):
        totals[...] = 0
    _compiled_at_reset = compiler.counts["compiled"]
    counters.programs.clear()
    counters.op_failures.clear()
    counters.kernel_failures.clear()
    _cache_counts_at_reset = _kwnative.cache_counts()
