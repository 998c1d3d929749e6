"""Runs a contest's kernels on stand-ins for its arrays, and records what they show."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from kernelwise.core import dtypes, identity, settings
from kernelwise.core.errors import DTypeError
from kernelwise.core.problem import UNKNOWN, Operand
from kernelwise.ops.definition import NoReference
from kernelwise.tuning import candidates, measuring, runners, store, trials, validation
from kernelwise.tuning.contest import Contest
from kernelwise.tuning.measuring import MARGIN, Race
from kernelwise.tuning.records import Measurement, Output, Ranking, Verdict
from kernelwise.tuning.task import Contender
from kernelwise.tuning.trials import Trial

COMPILE_SECONDS = 0.05  # allowed for a generated kernel that may not have been compiled yet

Progress = Callable[[float], None]


class _Activity(threading.local):
    ops: tuple[str, ...] = ()


_activity = _Activity()


def on_trial(op: str | None = None) -> bool:
    """Whether this thread is inside a trial: of this op, or of any."""
    return op in _activity.ops if op else bool(_activity.ops)


class Referee:
    def __init__(self, contest: Contest, values: Sequence[Any] | None) -> None:
        """Without `values`, as for a step of a graph, it makes some up."""
        self.contest, self._task = contest, contest.task
        self._given = values
        self._examiner: validation.Examiner | None = None
        self._baseline: Contender | None = None  # stands in for a reference that the op lacks

    @property
    def values(self) -> Sequence[Any]:
        if self._given is None:
            self._given = trials.made_up_inputs(self._task)
        return self._given

    @contextmanager
    def _trials(self) -> Iterator[None]:
        """Ops that a kernel calls on trial are not the user's to profile."""
        before = _activity.ops
        _activity.ops = (*before, self._task.op.name)
        try:
            with settings.scoped({"profiling": False}):
                yield
        finally:
            _activity.ops = before

    # Right answers

    def _oracle(self, values: Sequence[Any]) -> np.ndarray | None:
        op, problem, _ = self._task
        if op.has_reference(problem):
            with suppress(NoReference):
                return validation.by_reference(self._task, values)
            self.contest.relist()
        if self._baseline is None:
            return None
        trial = Trial(self._task, values, runners.needs_output(self._task, self._baseline))
        run = runners.runner(self._task._replace(allocates=trial.output is None), self._baseline)
        return validation.as_result(op.name, run(*trial.operands))

    def _examine(self) -> validation.Examiner:
        if self._examiner is None:
            unknown = self._task.problem.output is UNKNOWN
            examiner = validation.Examiner(self._task, self.values, self._oracle)
            examiner.cases()
            self._examiner = examiner
            if unknown:
                self._note_output()
        return self._examiner

    def _exact_problem(self) -> str:
        problem = self._task.problem
        return identity.digest(
            ([a.shape for a in problem.inputs], dict(problem.options), self._task.op.code)
        )

    def _note_output(self) -> None:
        problem = self._task.problem
        if problem.output is not UNKNOWN:
            name = dtypes.dtype_name(problem.output.dtype)
            self.contest.record.add(
                [Output(self._exact_problem(), name, problem.output.shape, time.time())]
            )

    def learn_output(self) -> None:
        """A user's op must run once to show its result's shape, unless that is on record."""
        problem = self._task.problem
        if problem.output is not UNKNOWN:
            return
        if known := self.contest.record.outputs.get((self._exact_problem(),)):
            with suppress(DTypeError):
                problem.output = Operand(dtypes.as_dtype(known.dtype), known.shape)
                return
        with self._trials():
            result = self._oracle(self.values)
            if result is None:
                self._baseline = next(
                    (c for c in self._in_order() if not runners.needs_output(self._task, c)), None
                )
                result, self._baseline = self._oracle(self.values), None
        like = (
            problem.inputs[0] if result is None else result
        )  # all that a kernel with `out` can mean
        problem.output = Operand(like.dtype, like.shape)
        self._note_output()

    def _in_order(self) -> list[Contender]:
        return [c for c in self.contest.field() if not c.rejected and c.kernel]

    def validate(self, contender: Contender) -> bool:
        """Check a user's kernel, and store the verdict."""
        contest, (op, problem, _) = self.contest, self._task
        with self._trials():
            examiner = self._examine()
            if not op.has_reference(problem) and self._baseline is None:
                self.learn_output()
                for first in self._in_order():
                    if contest.cleared(first) or self._pronounce(first, examiner, trusted=True):
                        self._baseline, self._examiner = first, None
                        break
            if contest.verdict(contender) is not None and not op.has_reference(problem):
                return contest.cleared(contender)
            return self._pronounce(contender, self._examine(), trusted=False)

    def _pronounce(
        self, contender: Contender, examiner: validation.Examiner, trusted: bool
    ) -> bool:
        contest = self.contest
        fault = examiner.fault(contender)
        trusted = trusted and not (contender.kernel and contender.kernel.check)
        verdict = Verdict(
            *contender.name, contest.case, contest.code_of(contender), fault, trusted, time.time()
        )
        store.save(contest.record, [verdict])
        return fault is None

    def choice(self) -> Contender:
        """The best contender that is known to be right, validating as far as that takes."""
        contest = self.contest
        while ranked := contest.ranked():
            if on_trial(self._task.op.name):  # the kernel on trial is calling its own op
                ranked = [contender for contender in ranked if contender.trusted] or ranked
                return ranked[0]
            if contest.cleared(ranked[0]):
                return ranked[0]
            self.validate(ranked[0])
        raise candidates.no_kernel_error(self._task.problem, contest.field())

    def validate_others(self, deadline: float) -> None:
        for contender in self.contest.ranked():
            if (
                time.perf_counter() < deadline
                and self.contest.verdict(contender) is None
                and not contender.trusted
            ):
                self.validate(contender)

    # Speed

    def race(
        self,
        entrants: Sequence[Contender],
        deadline: float,
        rounds: int = measuring.MAX_ROUNDS,
        progress: Progress | None = None,
    ) -> None:
        """Measure as many of them as time allows, in this order, and store the results."""
        contest, task = self.contest, self._task
        incumbent = self.choice()
        if not task.allocates or any(
            runners.needs_output(task, contender) for contender in entrants
        ):
            self.learn_output()
        # Leave half the time for the rounds, without which the first samples mean little.
        entries_close = (time.perf_counter() + deadline) / 2
        trial = Trial(task, self.values, with_output=not task.allocates)
        race: Race[Contender] = Race(trial, contest.metric, task.problem.device, deadline)
        with np.errstate(all="ignore"):
            for number, contender in enumerate(entrants):
                known = contender.trusted and (
                    contender.predicted or contest.figure(contender).seconds
                )
                if not race.has_time_for(2 * contest.expected_seconds(contender) if known else 0):
                    continue
                if number > 1 and time.perf_counter() > entries_close:
                    break
                if contest.cleared(contender) or (
                    contest.verdict(contender) is None and self.validate(contender)
                ):
                    with self._trials():
                        race.enter(contender, partial(runners.runner, task, contender))
                if progress:
                    progress((number + 1) / len(entrants) / 2)
            with self._trials():
                race.run(rounds, progress and (lambda done: progress(0.5 + done / 2)))
        for contender, error in race.failures.items():
            if isinstance(error, NoReference):
                contest.relist()
            elif not isinstance(error, MemoryError) and contender.kernel is not None:
                contest.ban(contender, f"it raised {error!r} while it was measured")
        self._store(race, incumbent)

    def _store(self, race: Race[Contender], incumbent: Contender) -> None:
        contest, now = self.contest, time.time()
        problem, metric = self._task.problem, contest.metric
        unit = measuring.unit_of(metric, problem.device)
        fresh = {
            c.name: Measurement(
                metric, *c.name, contest.code_of(c), *sample, unit, contest.work, repr(problem), now
            )
            for c, sample in race.results().items()
        }
        if not fresh:
            return
        contest.record.add(fresh.values())
        rates = {
            (m.kernel, m.threads): m.rate
            for m in list(contest.record.measurements.values())
            if m.metric == metric
        }
        winner = min(fresh, key=rates.__getitem__)
        if contest.measurement(incumbent) and rates[winner] > rates[incumbent.name] * (1 - MARGIN):
            winner = incumbent.name
        # Whoever was ahead of the incumbent may not run this problem, and keeps its place for others.
        before = contest.record.order(metric)
        if incumbent.name in before and contest.measurement(incumbent):
            ahead = [name for name in before[: before.index(incumbent.name)] if name not in fresh]
        else:
            absent = {c.name for c in contest.field() if c.rejected}
            ahead = [
                name
                for name in before
                if name in absent and rates.get(name, np.inf) < rates[winner]
            ]
        rest = sorted(rates.keys() - {*ahead, winner}, key=lambda name: (rates[name], name))
        store.save(contest.record, [Ranking(metric, (*ahead, winner, *rest), now)])
        if winner != incumbent.name:
            store.reconsider()
