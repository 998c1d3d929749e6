"""When measuring happens: on first use, on request, a little at a time, or never."""

from __future__ import annotations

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
from kernelwise.tuning.select.contest import Contest
from kernelwise.tuning.select.referee import Progress, Referee, on_trial
from kernelwise.tuning.store import record_files
from kernelwise.tuning.task import Contender, Task

# The first call checks the kernels that will not serve it too, so that later calls need not.
_FIRST_CALL_CHECKS_SECONDS = 0.25
# Less goes on compiling, so a short budget is better spent on the longest tasks alone.
_LEAST_SHARE_SECONDS = 0.2


class _Shortcut(NamedTuple):
    contender: Contender
    generation: int


_shortcuts: BoundedCache[Hashable, _Shortcut] = BoundedCache(4096)
# So that a contender for which the budget is too small does not start a tuning at each new size.
_attempted: BoundedCache[Hashable, bool] = BoundedCache(65536)
_stopwatch = threading.RLock()


def _renew_stopwatch() -> None:
    global _stopwatch
    _stopwatch = threading.RLock()


os.register_at_fork(after_in_child=_renew_stopwatch)


@contextmanager
def stopwatch(patience: float) -> Iterator[bool]:
    """One thread measures at a time, or each would slow the other's kernels."""
    lock = _stopwatch
    held = lock.acquire(timeout=min(max(patience, 0), threading.TIMEOUT_MAX))
    try:
        yield held
    finally:
        if held:
            lock.release()


def is_adaptive(settings: Settings) -> bool:
    return settings.strategy == "adaptive" and not settings.frozen


def _is_users(op: Op, settings: Settings) -> bool:
    return not op.builtin or settings.registry.has_user_kernels(op.name)


def _attempt(contest: Contest, contender: Contender) -> Hashable:
    return contest.record, contest.metric, contest.settings.budget, contest.version(contender)


def unmeasured(contest: Contest) -> list[Contender]:
    """The contenders that could win and have no figure yet, best first."""
    plausible = contest.plausible(contest.ranked())
    missing = [c for c in plausible if not contest.measurement(c)] if len(plausible) > 1 else []
    return [c for c in missing if not _attempted.get(_attempt(contest, c))]


def _tune_what_is_missing(referee: Referee, deadline: float) -> None:
    contest = referee.contest
    with stopwatch(deadline - perf_counter()) as held:
        record_files.load(contest.record.key, reread=True)
        if not held or not (entrants := unmeasured(contest)):
            return
        incumbent = referee.choice()
        known = contest.measurement(incumbent)
        # Only a kernel that a user has added or edited is set against a figure from another time.
        if not known or known.work != contest.work or any(c.trusted for c in entrants):
            entrants = list(dict.fromkeys([incumbent, *entrants]))
        referee.race(entrants, deadline)
        for contender in entrants:
            _attempted.put(_attempt(contest, contender), True)


def _tune(
    task: Task,
    settings: Settings,
    values: Sequence[Any] | None,
    deadline: float,
    progress: Progress,
) -> None:
    """Measure every contender that may run, and give those that once failed a new check."""
    contest = Contest(task, settings)
    record_files.load(contest.record.key, reread=True)
    referee = Referee(contest, values)
    for contender in contest.failed():
        referee.validate(contender)
    incumbent = referee.choice()
    with stopwatch(deadline - perf_counter()):
        ranked = contest.ranked()
        entrants = dict.fromkeys([incumbent, *contest.plausible(ranked), *ranked])
        referee.race(list(entrants), deadline, progress=progress)
    record_files.reconsider()


def _report_part(progress: Progress, start: float, length: float, done: float) -> None:
    progress(start + length * done)


def tune_all(
    tasks: Sequence[tuple[Task, Sequence[Any] | None]],
    settings: Settings,
    deadline: float,
    progress: Progress,
) -> None:
    """Share the time out by how long each task takes, the longest first and each kind only once."""

    def wanted(task: Task) -> bool:
        """Users' kernels are checked even when no time is left to measure them."""
        return perf_counter() < deadline or _is_users(task.op, settings)

    weighed: dict[Hashable, tuple[float, Task, Sequence[Any] | None]] = {}
    for task, values in tasks:
        if not wanted(task):
            continue
        contest = Contest(task, settings)
        seconds = (best.expected if (best := contest.best()) else 0) + 1e-9
        weighed[contest.record.key] = (
            seconds + weighed.get(contest.record.key, (0,))[0],
            task,
            values,
        )
    total = remaining = sum(weight for weight, _, _ in weighed.values())
    for weight, task, values in sorted(weighed.values(), key=lambda item: -item[0]):
        if not wanted(task):
            continue
        now, done = perf_counter(), total - remaining
        fair = (deadline - now) * min(1, weight / remaining)
        share = max(fair, min(_LEAST_SHARE_SECONDS, deadline - now))
        report = partial(_report_part, progress, done / total, weight / total)
        _tune(task, settings, values, now + share, report)
        remaining = max(remaining - weight, 1e-12)


def choose(
    task: Task, settings: Settings, values: Sequence[Any] | None, deadline: float | None = None
) -> Contender:
    """The contender that is to serve. A graph's steps share one `deadline`."""
    op, problem, _ = task
    kernels, profile = settings.registry.kernels_for(op.name), op.profile(problem)
    key = (settings, kernels, profile.pattern, profile.bucket, problem.in_place, problem.site)
    known = _shortcuts.get(key)
    if known is not None and known.generation == record_files.generation:
        kernel = known.contender.kernel
        if kernel is not None and candidates.rejection(op, kernel, problem) is None:
            return known.contender

    contest = Contest(task, settings, profile)
    referee = Referee(contest, values)
    chosen = referee.choice()
    users = _is_users(op, settings)
    if problem.site.capturing():
        if not settings.frozen and settings.strategy != "adaptive" and unmeasured(contest):
            # A call after the capture then comes here again, and measures.
            record_files.reconsider()
    elif not settings.frozen and not on_trial(op.name):
        start = perf_counter()
        if settings.strategy != "adaptive" and unmeasured(contest):
            _tune_what_is_missing(referee, deadline or start + settings.budget)
            chosen = referee.choice()
        elif settings.strategy == "adaptive" and users:
            referee.validate_others(start + min(_FIRST_CALL_CHECKS_SECONDS, settings.budget))
            chosen = referee.choice()
    if problem.output is UNKNOWN and runners.needs_output(task, chosen):
        referee.learn_output()
    # Users' kernels are asked about every problem, and frozen bits may not depend on which size
    # came first.
    if not users and (op.same_bits or not settings.frozen) and not problem.site.capturing():
        _shortcuts.put(key, _Shortcut(chosen, record_files.generation))
    return chosen
