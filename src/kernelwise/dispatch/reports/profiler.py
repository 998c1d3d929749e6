"""Times every kernel that runs within a block."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from kernelwise.core import settings
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.problem import UNKNOWN
from kernelwise.core.system.files import atomic_replace, replaceable
from kernelwise.dispatch.reports.tables import Table, Tabular, duration
from kernelwise.ops.definition import Work
from kernelwise.tuning.measure import energy, machine_limits
from kernelwise.tuning.measure.runners import Runner
from kernelwise.tuning.task import Candidate, Task

MAX_EVENTS = 1_000_000  # the most that a trace keeps; the totals go on counting

_active: ContextVar[tuple[Profile, ...]] = ContextVar("kernelwise.profiles", default=())


class _Event(NamedTuple):
    op: str
    kernel: KernelKey
    problem: str
    start: float
    seconds: float
    thread: int


@dataclass
class Row:
    """Totals for one op's calls on one kernel. Rates are based on the least work the op needs."""

    op: str
    kernel: KernelKey
    calls: int = 0
    seconds: float = 0.0
    bytes: float = 0.0
    flops: float | None = None  # unknown for a user's op
    joules: float | None = None  # where a sensor can be read

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes / self.seconds / 1e9

    @property
    def gigaflops_per_second(self) -> float | None:
        return None if self.flops is None else self.flops / self.seconds / 1e9


class Profile(Tabular):
    def __init__(self) -> None:
        self._rows: dict[tuple[str, KernelKey], Row] = {}
        self._work: dict[tuple[str, KernelKey], dict[tuple[Work, int], int]] = {}
        self._events: list[_Event] = []

    @property
    def rows(self) -> list[Row]:
        """A row for each op and kernel, the slowest first."""
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def share_of_limit(self, row: Row) -> float | None:
        """The roofline time, from memory bandwidth and peak FMA rate, divided by the time taken.

        It is None for work on a GPU, because only the host's limits are measured.
        """
        if (row.op, row.kernel) not in self._work:
            return None
        least = sum(
            calls
            * max(
                work.bytes / machine_limits.bandwidth(work.bytes, threads),
                work.flops / machine_limits.peak_flops(threads),
            )
            for (work, threads), calls in self._work[row.op, row.kernel].items()
        )
        return least / row.seconds

    def record(self, event: _Event, work: Work, threads: int, joules: float | None) -> None:
        """Add one call to the totals. `threads` is 0 for work that did not run on the host."""
        key = (event.op, event.kernel)
        row = self._rows.setdefault(key, Row(*key))
        row.calls += 1
        row.seconds += event.seconds
        row.bytes += work.bytes
        if work.flops:
            row.flops = (row.flops or 0) + work.flops
        if joules is not None:
            row.joules = (row.joules or 0) + joules
        if threads:
            counts = self._work.setdefault(key, {})
            counts[work, threads] = counts.get((work, threads), 0) + 1
        if len(self._events) < MAX_EVENTS:
            self._events.append(event)

    def _tables(self) -> list[Table]:
        def cells(row: Row) -> list[str]:
            flops, share = row.gigaflops_per_second, self.share_of_limit(row)
            return [
                row.op,
                row.kernel.label,
                str(row.calls),
                duration(row.seconds),
                f"{row.gigabytes_per_second:.3g}",
                "unavailable" if flops is None else f"{flops:.3g}",
                "unavailable" if share is None else f"{share:.0%}",
                "unavailable" if row.joules is None else f"{row.joules:.3g} J",
            ]

        title = f"{duration(sum(row.seconds for row in self.rows))} in kernels, measured"
        headers = ["op", "kernel", "calls", "time", "GB/s", "GFLOP/s", "of limit", "energy"]
        return [Table(title, headers, [cells(row) for row in self.rows])]

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write every call as a Chrome trace event, which Perfetto opens."""
        origin = min((event.start for event in self._events), default=0)
        events = [
            {
                "name": event.op,
                "cat": "kernelwise",
                "ph": "X",
                "ts": (event.start - origin) * 1e6,
                "dur": event.seconds * 1e6,
                "pid": os.getpid(),
                "tid": event.thread,
                "args": {"kernel": event.kernel.identifier, "problem": event.problem},
            }
            for event in self._events
        ]
        with atomic_replace(replaceable(Path(path))) as temporary:
            temporary.write_text(json.dumps({"traceEvents": events}))


@contextmanager
def profile() -> Iterator[Profile]:
    """Time the kernels that this thread or task runs. It adds some microseconds to each call."""
    result = Profile()
    token = _active.set((*_active.get(), result))
    try:
        with settings.scoped({"profiling": True}):
            yield result
    finally:
        _active.reset(token)


def profiled(run: Runner, name: str, task: Task, candidate: Candidate) -> Runner:
    """Wraps `run` to time each call and add it to the active profiles."""
    op, problem, _ = task
    sensor, described = energy.sensor(problem.site), repr(problem)
    threads = settings.current().threads if problem.site is HOST and not candidate.offloads else 0
    sensed, known = sensor.unit == energy.JOULES, op.work(problem)

    def timed(*operands: Any) -> Any:
        if problem.site.capturing():  # the kernel does not run now, so there is nothing to time
            return run(*operands)
        before = sensor.read() if sensed else 0
        start, mark = perf_counter(), problem.site.mark()
        result = run(*operands)
        seconds = problem.site.seconds_since(mark)
        event = _Event(name, candidate.key, described, start, seconds, threading.get_native_id())
        joules = sensor.read() - before if sensed else None
        work = known
        if problem.output is UNKNOWN:
            work = Work(0, op.effort(problem) + getattr(result, "nbytes", 0))
        for active in _active.get():
            active.record(event, work, threads, joules)
        return result

    return timed
