"""Benchmarks a task's candidates against the incumbent, and stores the results."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from kernelwise.core.errors import Error
from kernelwise.ops.definition import NoReference
from kernelwise.tuning.measure import race, runners
from kernelwise.tuning.measure.race import MARGIN, MAX_ROUNDS, Race, Sample
from kernelwise.tuning.measure.runners import tuning_runs
from kernelwise.tuning.measure.tuning_arrays import OperandCopies
from kernelwise.tuning.select.validator import Validator
from kernelwise.tuning.store.records import Measurement
from kernelwise.tuning.task import Candidate

_LIBRARY_SHARE = 0.2  # of a race's time

Progress = Callable[[float], None]
Results = dict[Candidate, Sample]


class Tuner(Validator):
    """The tuner of one task. It validates each candidate before it benchmarks it."""

    def race(
        self,
        to_measure: Sequence[Candidate],
        deadline: float,
        rounds: int = MAX_ROUNDS,
        progress: Progress | None = None,
    ) -> None:
        """Measures as many candidates as time allows, in this order, and stores the results."""
        task, incumbent = self.task, self.choice()
        if time.perf_counter() >= deadline:  # even copying large arrays takes long
            return
        if not task.allocates or any(runners.needs_output(task, c) for c in to_measure):
            self.learn_output()
        # A library's spinning threads would slow the other candidates, so it runs alone after them.
        others = [c for c in to_measure if not c.spin_seconds]
        libraries = [c for c in to_measure if c.spin_seconds]
        allowance = deadline - time.perf_counter()
        if others and allowance < 2 * max((c.spin_seconds for c in libraries), default=0):
            others, libraries = ([], libraries) if incumbent.spin_seconds else (others, [])
        copies = self._fresh_copies()
        results: Results = {}
        leads: dict[Candidate, float] = {}
        if others:
            race.note_spinning_threads(incumbent.spin_seconds)
            race.wait_for_idle_threads(allowance / 2)
            ends = deadline - (_LIBRARY_SHARE * allowance if libraries else 0)
            main = self._run_race(others, copies, ends, rounds, progress, incumbent)
            results, leads = dict(main.results()), main.required_leads(incumbent)
            results |= self._confirm_wins(results, incumbent, ends, rounds)
        for library in libraries:
            results |= self._run_race([library], copies, deadline, rounds).results()
        if incumbent in results and (apart := results.keys() - {incumbent, *leads}):
            best = min(results[candidate].score for candidate in apart)
            slowed = self._slowdown(incumbent, results[incumbent].score, best, copies, deadline)
            if slowed is None:
                leads |= dict.fromkeys(apart, race.SLOW_SPELL_FACTOR)
            else:
                for candidate in results.keys() - apart:
                    results[candidate] = Sample(*(each / slowed for each in results[candidate]))
        if incumbent not in results:
            results = self._ahead_of_untimed(incumbent, results)
        if results:
            self.table.store_results(self._measurements(results), incumbent, leads)

    def _fresh_copies(self) -> OperandCopies:
        return OperandCopies(self.task, self.inputs.full, with_output=not self.task.allocates)

    def _ahead_of_untimed(self, incumbent: Candidate, results: Results) -> Results:
        """Any stored result outranks an untimed incumbent, so only clear wins over it are kept."""
        if self.table.measurement(incumbent) or incumbent not in self.table.ranked():
            return results
        bar = (self.table.known_seconds(incumbent) or math.inf) / race.SLOW_SPELL_FACTOR
        return {c: sample for c, sample in results.items() if sample.seconds < bar}

    def _slowdown(
        self,
        incumbent: Candidate,
        score: float,
        rival: float,
        copies: OperandCopies,
        deadline: float,
    ) -> float | None:
        """How much a slow spell slowed the incumbent, found by waiting and timing it again.

        None unless `rival`, a score measured apart from it, is a little ahead, and time remains.
        """
        close = rival / incumbent.handicap < score < race.DECISIVE_LEAD * rival
        if not close or deadline - time.perf_counter() < race.SLOW_SPELL_SECONDS:
            return None
        time.sleep(race.SLOW_SPELL_SECONDS)
        again = self._run_race([incumbent], copies, deadline).results().get(incumbent)
        return max(1, score / again.score) if again and again.score else None

    def _confirm_wins(
        self, first: Results, incumbent: Candidate, deadline: float, rounds: int
    ) -> Results:
        """A candidate that lost earlier must win again on fresh arrays, as placement matters."""
        if incumbent not in first:
            return {}
        bar = first[incumbent].score * (1 - MARGIN)
        winners = [c for c in first if first[c].score < bar and self.table.measurement(c)]
        if not winners or time.perf_counter() > deadline:
            return {}
        copies = self._fresh_copies()
        second = self._run_race([incumbent, *winners], copies, deadline, rounds).results()
        if incumbent not in second or not second[incumbent].score:
            return {}
        scale = np.divide(first[incumbent], second[incumbent])
        scaled = {c: Sample(*(scale * second[c]).tolist()) for c in winners if c in second}
        return {c: sample for c, sample in scaled.items() if sample.score > first[c].score}

    def _run_race(
        self,
        to_measure: Sequence[Candidate],
        copies: OperandCopies,
        deadline: float,
        rounds: int = MAX_ROUNDS,
        progress: Progress | None = None,
        incumbent: Candidate | None = None,
    ) -> Race[Candidate]:
        table, task = self.table, self.task
        show = progress or (lambda done: None)
        # Half the time is left for the rounds, without which the first samples mean little.
        entry_deadline = (time.perf_counter() + deadline) / 2
        current: Race[Candidate] = Race(copies, table.metric, task.problem.site, deadline)
        with np.errstate(all="ignore"):
            for number, candidate in enumerate(to_measure):
                if number > 1 and time.perf_counter() > entry_deadline:
                    break
                if current.has_time_for(0) and self.may_run(candidate):
                    if not current.has_time_for(2 * (table.known_seconds(candidate) or 0)):
                        continue
                    with tuning_runs(task.op.name):
                        current.enter(candidate, partial(runners.runner, task, candidate))
                show((number + 1) / len(to_measure) / 2)
            with tuning_runs(task.op.name):
                current.run(rounds, lambda done: show(0.5 + done / 2), incumbent)
        race.note_spinning_threads(max(candidate.spin_seconds for candidate in to_measure))
        for candidate, error in current.failures.items():
            # Built-in kernels raise an `Error` for values that the op itself refuses.
            refused = candidate.skips_validation and isinstance(error, Error)
            if isinstance(error, NoReference):
                table.refresh_candidates()
            elif candidate.kernel is not None and not (refused or isinstance(error, MemoryError)):
                table.ban(candidate, f"it raised {error!r} while it was measured")
        return current

    def _measurements(self, results: Mapping[Candidate, Sample]) -> list[Measurement]:
        table, problem = self.table, self.task.problem
        unit = race.unit_of(table.metric, problem.site)
        shared = (unit, table.work, repr(problem), table.record.now())
        return [
            Measurement(table.metric, *c.name, table.code_of(c), *sample, *shared)
            for c, sample in results.items()
        ]
