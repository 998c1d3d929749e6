"""Chooses a task's candidate, and when to tune: on first use, on request, gradually, or never."""

import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from kernelwise.core.kernels.problem import UNKNOWN
from kernelwise.core.settings import Settings
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.ops.definition import Op
from kernelwise.tuning.measure import runners
from kernelwise.tuning.select import candidates
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.select.tuner import Progress, Tuner
from kernelwise.tuning.store import record_files
from kernelwise.tuning.task import Candidate, Task

# The first call also validates the kernels that will not serve it, so that later calls need not.
_FIRST_CALL_CHECKS_SECONDS = 0.25
# A smaller share would all go on compiling, so a short budget goes to the longest tasks alone.
_MIN_SHARE_SECONDS = 0.2


class _CachedChoice(NamedTuple):
    candidate: Candidate
    generation: int


_choices: BoundedCache[Hashable, _CachedChoice] = BoundedCache(4096)
# This stops a candidate that is too slow for the budget from restarting tuning at each new size.
_attempted: BoundedCache[Hashable, bool] = BoundedCache(65536)
_benchmark_lock = threading.RLock()


def _renew_benchmark_lock() -> None:
    global _benchmark_lock
    _benchmark_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_benchmark_lock)


@contextmanager
def benchmark_lock(timeout: float) -> Iterator[bool]:
    """Yields whether it got the benchmark lock. Concurrent benchmarks would slow each other."""
    lock = _benchmark_lock
    held = lock.acquire(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX))
    try:
        yield held
    finally:
        if held:
            lock.release()


def is_adaptive(settings: Settings) -> bool:
    return settings.strategy == "adaptive" and not settings.frozen


def _has_user_code(op: Op, settings: Settings) -> bool:
    return not op.builtin or op.has_user_kernels(settings.registry)


def _attempt_key(table: CandidateTable, candidate: Candidate) -> Hashable:
    return table.record, table.metric, table.settings.budget, table.version(candidate)


def unmeasured(table: CandidateTable) -> list[Candidate]:
    """The candidates that could win and have no measurement yet, best first."""
    plausible = table.plausible(table.ranked())
    missing = [c for c in plausible if not table.measurement(c)] if len(plausible) > 1 else []
    return [c for c in missing if not _attempted.get(_attempt_key(table, c))]


def _tune_what_is_missing(tuner: Tuner, deadline: float) -> None:
    table = tuner.table
    with benchmark_lock(deadline - perf_counter()) as held:
        record_files.load(table.record.key, reread=True)
        if not held or not (to_measure := unmeasured(table)):
            return
        incumbent = tuner.choice()
        known = table.measurement(incumbent)
        # Only a kernel that a user has added or edited is compared with a stored time.
        if not known or known.work != table.work or any(c.skips_validation for c in to_measure):
            to_measure = list(dict.fromkeys([incumbent, *to_measure]))
        tuner.race(to_measure, deadline)
        for candidate in to_measure:
            _attempted.put(_attempt_key(table, candidate), True)


def _tune(
    task: Task,
    settings: Settings,
    values: Sequence[Any] | None,
    deadline: float,
    progress: Progress,
) -> None:
    """Validates the failed candidates again, then benchmarks every eligible one."""
    table = CandidateTable(task, settings)
    record_files.load(table.record.key, reread=True)
    tuner = Tuner(table, values)
    for candidate in table.failed():
        tuner.validate(candidate)
    incumbent = tuner.choice()
    with benchmark_lock(deadline - perf_counter()):
        ranked = table.ranked()
        to_measure = dict.fromkeys([incumbent, *table.plausible(ranked), *ranked])
        tuner.race(list(to_measure), deadline, progress=progress)
    record_files.invalidate_choices()


def _report_part(progress: Progress, start: float, length: float, done: float) -> None:
    progress(start + length * done)


def tune_all(
    tasks: Sequence[tuple[Task, Sequence[Any] | None]],
    settings: Settings,
    deadline: float,
    progress: Progress,
) -> None:
    """Tunes each kind of task once, the longest first, with time in proportion to its run time."""

    def wanted(task: Task) -> bool:
        """Users' kernels are checked even when no time is left to measure them."""
        return perf_counter() < deadline or _has_user_code(task.op, settings)

    weighed: dict[Hashable, tuple[float, Task, Sequence[Any] | None]] = {}
    for task, values in tasks:
        if not wanted(task):
            continue
        table = CandidateTable(task, settings)
        seconds = (best.expected if (best := table.best()) else 0) + 1e-9
        key = table.record.key
        weighed[key] = seconds + weighed.get(key, (0,))[0], task, values
    total = remaining = sum(weight for weight, _, _ in weighed.values())
    for weight, task, values in sorted(weighed.values(), key=lambda item: -item[0]):
        if not wanted(task):
            continue
        now, done = perf_counter(), total - remaining
        fair = (deadline - now) * min(1, weight / remaining)
        share = max(fair, min(_MIN_SHARE_SECONDS, deadline - now))
        report = partial(_report_part, progress, done / total, weight / total)
        _tune(task, settings, values, now + share, report)
        remaining = max(remaining - weight, 1e-12)


def choose(
    task: Task, settings: Settings, values: Sequence[Any] | None, deadline: float | None = None
) -> Candidate:
    """The candidate that is to serve. A graph's steps share one `deadline`."""
    op, problem, _ = task
    kernels, profile = op.kernels(settings.registry), op.profile(problem)
    key = (settings, kernels, profile.pattern, profile.bucket, problem.in_place, problem.site)
    known = _choices.get(key)
    if known is not None and known.generation == record_files.generation:
        kernel = known.candidate.kernel
        if kernel is not None and candidates.rejection(op, kernel, problem) is None:
            return known.candidate

    table = CandidateTable(task, settings, profile)
    tuner = Tuner(table, values)
    chosen = tuner.choice()
    users = _has_user_code(op, settings)
    if problem.site.capturing():
        if not settings.frozen and settings.strategy != "adaptive" and unmeasured(table):
            # A call after the capture then comes here again, and measures.
            record_files.invalidate_choices()
    elif not settings.frozen and not runners.in_tuning_run(op.name):
        start = perf_counter()
        if settings.strategy != "adaptive" and unmeasured(table):
            _tune_what_is_missing(tuner, deadline or start + settings.budget)
            chosen = tuner.choice()
        elif settings.strategy == "adaptive" and users:
            tuner.validate_unchecked(start + min(_FIRST_CALL_CHECKS_SECONDS, settings.budget))
            chosen = tuner.choice()
    if problem.output is UNKNOWN and runners.needs_output(task, chosen):
        tuner.learn_output()
    # Users' kernels are asked about every problem, and frozen bits may not depend on which size
    # came first.
    if not users and (op.same_bits or not settings.frozen) and not problem.site.capturing():
        _choices.put(key, _CachedChoice(chosen, record_files.generation))
    return chosen
