"""Runs a contest's kernels on stand-ins for its arrays, and records what they show."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from kernelwise.core import settings
from kernelwise.core.arrays.devices import HOST, device_of, on_host
from kernelwise.core.errors import Error
from kernelwise.core.kernels.problem import UNKNOWN, Operand
from kernelwise.core.system import digests
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.ops.definition import NoReference
from kernelwise.tuning.measure import race, runners, spot_checks, trials, validation
from kernelwise.tuning.measure.race import (
    BEYOND_DOUBT,
    MARGIN,
    MAX_ROUNDS,
    SPELL_SECONDS,
    Race,
    Sample,
    let_settle,
    note_lingering,
    unit_of,
)
from kernelwise.tuning.measure.runners import WrongResult
from kernelwise.tuning.measure.trials import Trial
from kernelwise.tuning.select import candidates, trust
from kernelwise.tuning.select.contest import Contest
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Measurement, Verdict
from kernelwise.tuning.task import Contender, Task

COMPILE_SECONDS = 0.05  # allowed for a generated kernel that may not have been compiled yet
_LIBRARY_SHARE = 0.2  # of a race's time

Progress = Callable[[float], None]


class _Activity(threading.local):
    ops: tuple[str, ...] = ()


_activity = _Activity()
# What users' ops have returned. It is never stored: a file could size a kernel's output wrongly.
_outputs: BoundedCache[Hashable, Operand] = BoundedCache(4096)


def on_trial(op: str | None = None) -> bool:
    """Whether this thread is inside a trial: of this op, or of any."""
    return op in _activity.ops if op else bool(_activity.ops)


@contextmanager
def trials_of(op: str) -> Iterator[None]:
    """Ops that a kernel calls on trial are not the user's to profile."""
    before = _activity.ops
    _activity.ops = (*before, op)
    try:
        with settings.scoped({"profiling": False}):
            yield
    finally:
        _activity.ops = before


class Referee:
    def __init__(self, contest: Contest, values: Sequence[Any] | None) -> None:
        """Without `values`, as for a step of a graph, it makes some up."""
        self.contest, self._task = contest, contest.task
        self._given = values
        self._examiner: validation.Examiner | None = None
        self._spot_checker: validation.SpotChecker | None = None
        self._baseline: Contender | None = None  # stands in for a reference that the op lacks

    @property
    def values(self) -> Sequence[Any]:
        if self._given is None:
            self._given = self._made_up()
        elif device_of(self._given) is not HOST:
            self._given = [*map(on_host, self._given)]
        return self._given

    def _made_up(self) -> Sequence[Any]:
        """Only a user's op can tell what data it takes, by refusing the rest."""
        task = self._task
        ordinary = trials.made_up_inputs(task)
        if task.op.builtin or not task.op.has_reference(task.problem):
            return ordinary
        for bound in (None, 2, 1):
            values = [trials.tamed(value, bound) for value in ordinary] if bound else ordinary
            try:
                with trials_of(task.op.name), suppress(NoReference):
                    validation.by_reference(task, values)
            except Exception as error:
                refusal = error
            else:
                return values
        refusal.add_note(f"Within jit, {task.op.name} is first run on made-up data.")
        raise refusal

    # Right answers

    def _oracle(self, task: Task, values: Sequence[Any]) -> np.ndarray | None:
        op, problem, _ = task
        if op.has_reference(self._task.problem):
            with suppress(NoReference):
                return validation.by_reference(task, values)
            self.contest.relist()
        baseline = self._baseline
        if baseline is None or not self._takes(baseline, task):
            return None
        if (fills := runners.needs_output(task, baseline)) and problem.output is UNKNOWN:
            if self._task.problem.output.shape != self._task.problem.inputs[0].shape:
                return None
            problem.output = Operand(self._task.problem.output.dtype, problem.inputs[0].shape)
        trial = Trial(task, values, fills)
        run = runners.trial_runner(task._replace(allocates=trial.output is None), baseline)
        return validation.as_result(op.name, run(*trial.operands))

    def _takes(self, contender: Contender, task: Task) -> bool:
        assert contender.kernel is not None
        own = task.problem is self._task.problem  # for which it has been listed
        return own or not candidates.rejection(task.op, contender.kernel, task.problem)

    def _examine(self) -> validation.Examiner:
        if self._examiner is None:
            unknown = self._task.problem.output is UNKNOWN
            examiner = validation.Examiner(self._task, self.values, self._oracle)
            examiner.cases()
            self._examiner = examiner
            if unknown and self._task.problem.output is not UNKNOWN:
                _outputs.put(self._exact_problem(), self._task.problem.output)
        return self._examiner

    def _exact_problem(self) -> Hashable:
        op, problem, _ = self._task
        shapes = tuple([operand.shape for operand in problem.inputs])
        return op.code, self.contest.record.key, shapes, digests.digest(dict(problem.options))

    def learn_output(self) -> None:
        """A user's op must run once in each process to show its result's shape."""
        problem = self._task.problem
        if problem.output is not UNKNOWN:
            return
        if known := _outputs.get(exact := self._exact_problem()):
            problem.output = known
            return
        with trials_of(self._task.op.name):
            result = self._oracle(self._task, self.values)
            if result is None:
                self._baseline = next(
                    (c for c in self._in_order() if not runners.needs_output(self._task, c)), None
                )
                result, self._baseline = self._oracle(self._task, self.values), None
        # With nothing to go by, a kernel that takes `out` gets one like its first input.
        like = problem.inputs[0] if result is None else result
        problem.output = _outputs.put(exact, Operand(like.dtype, like.shape))

    def _in_order(self) -> list[Contender]:
        return [c for c in self.contest.field() if not c.rejected and c.kernel]

    def validate(self, contender: Contender) -> bool:
        """Check a user's kernel on this call and on small ones like it, also if it has failed."""
        contest = self.contest
        site = self._task.problem.site
        site.require_no_capture(f"validate {contender.key}; call it before the capture")
        trust.faults.discard(contest.for_kind(contender))
        with trials_of(self._task.op.name):
            if self._passed_elsewhere(contender) and self._spot_check(contender):
                trust.passed.put(contest.for_case(contender), True)
            elif not trust.faults.get(contest.for_kind(contender)):
                self._check_in_full(contender)
        self._warn_of_failures()
        return contest.cleared(contender)

    def _passed_elsewhere(self, contender: Contender) -> bool:
        """Whether the call is too large to check again, and a stored verdict spares that."""
        verdict = self.contest.verdict(contender)
        size = sum(array.size for array in self._task.problem.arrays)
        return verdict is not None and verdict.fault is None and size > spot_checks.SMALL_ELEMENTS

    def _spot_check(self, contender: Contender) -> bool:
        """Whether it was right on small inputs. If there are none that it takes, it was not."""
        kind, takes = self.contest.for_kind(contender), partial(self._takes, contender)
        for group in spot_checks.small_tasks(self._task, self.values, takes):
            if trust.passed.get(key := (kind, *map(spot_checks.shapes_of, group))):
                return True
            checker = self._spot_checker = self._spot_checker or validation.SpotChecker(
                self._task, self.values, self._oracle
            )
            try:
                if sum(checker.run(contender, small, takes) for small in group):
                    return trust.passed.put(key, True)
            except WrongResult as fault:
                trust.faults.put(kind, str(fault))
                record_files.reconsider()  # it may be serving other sizes
                break
        return False

    def _check_in_full(self, contender: Contender) -> None:
        """Where the op has no reference, its first kernel that runs is trusted to be right."""
        contest, (op, problem, _) = self.contest, self._task
        examiner = self._examine()
        if not op.has_reference(problem) and self._baseline is None:
            self.learn_output()
            for first in self._in_order():
                if contest.cleared(first) or self._pronounce(first, examiner, trusted=True):
                    self._baseline, self._examiner, self._spot_checker = first, None, None
                    break
                if first == contender:
                    return
            if self._baseline == contender:
                return
        self._pronounce(contender, self._examine(), trusted=False)

    def _pronounce(
        self, contender: Contender, examiner: validation.Examiner, trusted: bool
    ) -> bool:
        contest, kind = self.contest, self.contest.for_kind(contender)
        fault, seconds = examiner.examine(contender)
        if not trusted:
            self._spot_check(contender)
        # Each process finds such a fault for itself. Stored, it would outlast a cure that no
        # digest sees.
        if spotted := trust.faults.get(kind):
            trust.faults.put(kind, f"{fault}, on {self._task.problem}" if fault else spotted)
            return False
        trusted = trusted and not (contender.kernel and contender.kernel.check)
        stored = contest.verdict(contender)
        if stored is None or (stored.fault, stored.trusted) != (fault, trusted):
            subject = (*contender.name, contest.case, contest.code_of(contender))
            timings = (seconds, examiner.oracle_seconds, contest.record.now())
            record_files.save(contest.record, [Verdict(*subject, fault, trusted, *timings)])
        return trust.passed.put(contest.for_case(contender), fault is None)

    def _warn_of_failures(self) -> None:
        for contender in self.contest.failed():
            assert contender.kernel is not None
            trust.warn_of(contender.kernel, self.contest.fault(contender) or "")

    def choice(self) -> Contender:
        """The best contender that is known to be right, validating as far as that takes."""
        contest = self.contest
        self._warn_of_failures()
        while ranked := contest.ranked():
            if on_trial(self._task.op.name):  # the kernel on trial is calling its own op
                ranked = [contender for contender in ranked if contender.trusted] or ranked
                return ranked[0]
            if contest.cleared(ranked[0]):
                return ranked[0]
            self.validate(ranked[0])
        raise candidates.no_kernel_error(self._task.problem, contest.field())

    def validate_others(self, deadline: float) -> None:
        """One that another process has checked waits until it is wanted, to spare start-up."""
        for contender in self.contest.ranked():
            if time.perf_counter() < deadline and not self.contest.verdict(contender):
                self._may_run(contender)

    # Speed

    def race(
        self,
        entrants: Sequence[Contender],
        deadline: float,
        rounds: int = MAX_ROUNDS,
        progress: Progress | None = None,
    ) -> None:
        """Measure as many of them as time allows, in this order, and store the results."""
        task, incumbent = self._task, self.choice()
        if time.perf_counter() >= deadline:  # even the copies of large arrays take long
            return
        if not task.allocates or any(runners.needs_output(task, c) for c in entrants):
            self.learn_output()
        # A library's threads would slow its rivals, so it runs after them, and not among them.
        rivals, libraries = (
            [c for c in entrants if not c.lingers],
            [c for c in entrants if c.lingers],
        )
        allowance = deadline - time.perf_counter()
        if rivals and allowance < 2 * max((c.lingers for c in libraries), default=0):
            rivals, libraries = ([], libraries) if incumbent.lingers else (rivals, [])
        trial = Trial(task, self.values, with_output=not task.allocates)
        results: dict[Contender, Sample] = {}
        doubts: dict[Contender, float] = {}
        if rivals:
            note_lingering(incumbent.lingers)
            let_settle(allowance / 2)
            ends = deadline - (_LIBRARY_SHARE * allowance if libraries else 0)
            heat = self._heat(rivals, trial, ends, rounds, progress, incumbent)
            results, doubts = dict(heat.results()), heat.doubts(incumbent)
            results |= self._rematch(results, incumbent, ends, rounds)
        for library in libraries:
            results |= self._heat([library], trial, deadline, rounds).results()
        if incumbent in results and (apart := results.keys() - {incumbent, *doubts}):
            best = min(results[contender].score for contender in apart)
            slowed = self._slowdown(incumbent, results[incumbent].score, best, trial, deadline)
            if slowed is None:
                doubts |= dict.fromkeys(apart, race.SPELL_SLOWDOWN)
            else:
                for contender in results.keys() - apart:
                    results[contender] = Sample(*(each / slowed for each in results[contender]))
        if incumbent not in results:
            results = self._ahead_of_absent(incumbent, results)
        if results:
            self.contest.enter_results(self._measurements(results), incumbent, doubts)

    def _ahead_of_absent(
        self, incumbent: Contender, results: dict[Contender, Sample]
    ) -> dict[Contender, Sample]:
        """The measured outrank the rest, so they must not if there was only no time for it."""
        contest = self.contest
        if contest.measurement(incumbent) or incumbent not in contest.ranked():
            return results
        bar = (contest.known_seconds(incumbent) or math.inf) / race.SPELL_SLOWDOWN
        return {c: sample for c, sample in results.items() if sample.seconds < bar}

    def _slowdown(
        self, incumbent: Contender, score: float, rival: float, trial: Trial, deadline: float
    ) -> float | None:
        """By timing it again after a spell, if a rival that ran apart is a little ahead."""
        close = rival / incumbent.handicap < score < BEYOND_DOUBT * rival
        if not close or deadline - time.perf_counter() < SPELL_SECONDS:
            return None
        time.sleep(SPELL_SECONDS)
        again = self._heat([incumbent], trial, deadline).results().get(incumbent)
        return max(1, score / again.score) if again and again.score else None

    def _rematch(
        self, first: Mapping[Contender, Sample], incumbent: Contender, deadline: float, rounds: int
    ) -> Mapping[Contender, Sample]:
        """One that lost before must win twice, because where arrays happen to lie favours some."""
        if incumbent not in first:
            return {}
        bar, task = first[incumbent].score * (1 - MARGIN), self._task
        upsets = [c for c in first if first[c].score < bar and self.contest.measurement(c)]
        if not upsets or time.perf_counter() > deadline:
            return {}
        trial = Trial(task, self.values, with_output=not task.allocates)
        second = self._heat([incumbent, *upsets], trial, deadline, rounds).results()
        if incumbent not in second or not second[incumbent].score:
            return {}
        scale = np.divide(first[incumbent], second[incumbent])
        scaled = {c: Sample(*(scale * second[c]).tolist()) for c in upsets if c in second}
        return {c: sample for c, sample in scaled.items() if sample.score > first[c].score}

    def _heat(
        self,
        entrants: Sequence[Contender],
        trial: Trial,
        deadline: float,
        rounds: int = MAX_ROUNDS,
        progress: Progress | None = None,
        incumbent: Contender | None = None,
    ) -> Race[Contender]:
        contest, task = self.contest, self._task
        show = progress or (lambda done: None)
        # Leave half the time for the rounds, without which the first samples mean little.
        entries_close = (time.perf_counter() + deadline) / 2
        race: Race[Contender] = Race(trial, contest.metric, task.problem.site, deadline)
        with np.errstate(all="ignore"):
            for number, contender in enumerate(entrants):
                if number > 1 and time.perf_counter() > entries_close:
                    break
                if race.has_time_for(0) and self._may_run(contender):
                    if not race.has_time_for(2 * (contest.known_seconds(contender) or 0)):
                        continue
                    with trials_of(self._task.op.name):
                        race.enter(contender, partial(runners.runner, task, contender))
                show((number + 1) / len(entrants) / 2)
            with trials_of(self._task.op.name):
                race.run(rounds, lambda done: show(0.5 + done / 2), incumbent)
        note_lingering(max(contender.lingers for contender in entrants))
        for contender, error in race.failures.items():
            # Built-in kernels raise an `Error` for values that the op itself refuses.
            blameless = isinstance(error, MemoryError) or (
                contender.trusted and isinstance(error, Error)
            )
            if isinstance(error, NoReference):
                contest.relist()
            elif contender.kernel is not None and not blameless:
                contest.ban(contender, f"it raised {error!r} while it was measured")
        return race

    def _may_run(self, contender: Contender) -> bool:
        contest = self.contest
        return contest.cleared(contender) or (
            not contest.fault(contender) and self.validate(contender)
        )

    def _measurements(self, results: Mapping[Contender, Sample]) -> list[Measurement]:
        contest, problem = self.contest, self._task.problem
        unit = unit_of(contest.metric, problem.site)
        shared = (unit, contest.work, repr(problem), contest.record.now())
        return [
            Measurement(contest.metric, *c.name, contest.code_of(c), *sample, *shared)
            for c, sample in results.items()
        ]
