"""The default strategy, which spends a small share of a call's run time on tuning it.

The call cache times a cached call now and then, and asks for a review once it has run for long
enough. A review races at most one challenger against the incumbent, and only if it can afford to.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from kernelwise.core.settings import Settings
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.tuning.measure import runners
from kernelwise.tuning.measure.race import SAMPLE_SECONDS, note_spinning_threads
from kernelwise.tuning.select import strategies
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.select.tuner import Tuner
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Name, Record
from kernelwise.tuning.task import Candidate, Task

SHARE = 0.04  # the promise is 5%, and estimates of what a race will cost can be low
FIRST_REVIEW_SECONDS = 0.02  # for each step, to pay for listing its candidates
_REVIEW_SECONDS = 0.1
_DRIFT = 1.5  # calls this many times slower, for two reviews in a row, restart the tuning
_RACE_ROUNDS = 5
_COMPILE_SECONDS = 0.05  # allowed for a generated kernel that may not have been compiled yet
_FIXED_SECONDS = 2e-3  # of a race: ranking the candidates and writing the record


@dataclass
class _Account:
    """The tuning time that all calls of one kind and size have earned. It outlives their cache."""

    credit: float = 0
    tried: set[Hashable] = field(default_factory=set)
    stale: set[Name] = field(default_factory=set)  # measured before the timings drifted


_accounts: BoundedCache[Record, _Account] = BoundedCache(record_files.MAX_FILES)


class _TaskState:
    """One task under review."""

    def __init__(self, task: Task, settings: Settings, serving: Candidate) -> None:
        self.table = table = CandidateTable(task, settings)
        self.serving = serving
        self.account = _accounts.get(table.record) or _accounts.put(table.record, _Account())
        self.seconds = table.expected_seconds(serving)
        self.settled = False

    def challenger(self) -> Candidate | None:
        table, account = self.table, self.account
        for candidate in [] if self.settled else table.plausible(table.ranked()):
            wanted = candidate.name in account.stale or not (
                table.measurement(candidate) or table.version(candidate) in account.tried
            )
            if wanted and candidate.name != self.serving.name:
                return candidate
        self.settled = True
        return None

    def race_seconds(self, challenger: Candidate, spin_seconds: float) -> float:
        """The most seconds that a race should take, copies of the inputs included."""
        table = self.table
        theirs = table.known_seconds(challenger) or 0
        if not table.measurement(challenger):
            theirs = max(theirs, 2 * self.seconds)
        samples = [2 * max(seconds, SAMPLE_SECONDS) for seconds in (self.seconds, theirs)]
        compiles = challenger.compiles and challenger.key != self.serving.key
        copies = table.task.op.work(table.task.problem).bytes / 1e9
        return (
            _FIXED_SECONDS
            + copies
            + (_RACE_ROUNDS + 2) * sum(samples)
            + _COMPILE_SECONDS * compiles
            + 2.1 * max(spin_seconds, challenger.spin_seconds)  # a race may wait for half its time
        )

    def race(self, challenger: Candidate, values: Sequence[Any] | None, allowance: float) -> None:
        tuner, account = Tuner(self.table, values), self.account
        account.tried.add(self.table.version(challenger))
        account.stale.discard(challenger.name)
        if not self.table.is_validated(challenger) and not tuner.validate(challenger):
            return
        if challenger.offloads:  # like validation, the GPU's context and compile are not charged
            runners.native_plan(self.table.task, challenger)
        start = perf_counter()  # validation happens once, so it is not charged
        try:
            pair = list(dict.fromkeys([tuner.choice(), challenger]))
            tuner.race(pair, start + allowance, _RACE_ROUNDS)
        finally:
            account.credit -= perf_counter() - start


class AdaptiveTuner:
    """Tunes one cached call: an eager op, whose operands each review gets, or a whole graph."""

    __slots__ = ("_eager", "_served", "_settings", "_slow_reviews", "_states", "_usual")

    def __init__(
        self, served: Sequence[tuple[Task, Candidate]], settings: Settings, eager: bool
    ) -> None:
        self._served, self._settings, self._eager = served, settings, eager
        self._states: list[_TaskState] | None = None
        self._usual: float | None = None
        self._slow_reviews = 0

    def __call__(self, elapsed: float, fastest: float, *operands: Any) -> float:
        """The run time until the next review. The call has succeeded, so this never raises."""
        if not runners.in_tuning_run():
            with suppress(Exception), strategies.benchmark_lock(0) as held:
                if held:
                    return self._review(elapsed, fastest, operands)
        return _REVIEW_SECONDS

    @in_standard_float_mode
    def _review(self, elapsed: float, fastest: float, operands: Sequence[Any]) -> float:
        start = perf_counter()
        if self._states is None:
            self._states = [_TaskState(task, self._settings, c) for task, c in self._served]
            first = self._states[0] if self._eager else None
            if first and (stored := first.table.measurement(first.serving)):
                self._usual = stored.seconds * max(1, first.table.work / stored.work)
        total = sum(state.seconds for state in self._states) or 1
        for state in self._states:
            state.seconds *= fastest / total
        self._detect_drift(fastest)

        # The whole call's share goes to the slowest step that still has a challenger.
        for state in sorted(self._states, key=lambda state: -state.seconds):
            if (challenger := state.challenger()) is None:
                continue
            spin_seconds = max(serving.spin_seconds for _, serving in self._served)
            account = state.account
            cost = min(state.race_seconds(challenger, spin_seconds), self._settings.budget)
            account.credit += SHARE * elapsed - (perf_counter() - start)
            if account.credit >= cost:
                values = operands[: len(state.table.task.problem.inputs)] if self._eager else None
                note_spinning_threads(spin_seconds)
                state.race(challenger, values, min(account.credit, self._settings.budget))
            until_affordable = (cost - account.credit) / SHARE
            return max(FIRST_REVIEW_SECONDS, min(until_affordable, 10 * _REVIEW_SECONDS))
        return _REVIEW_SECONDS

    def _detect_drift(self, fastest: float) -> None:
        usual = self._usual = min(self._usual or fastest, fastest)
        self._slow_reviews = self._slow_reviews + 1 if fastest > _DRIFT * usual else 0
        if self._slow_reviews == 2:
            self._usual, self._slow_reviews = fastest, 0
            for state in self._states or ():
                state.account.stale = {candidate.name for candidate in state.table.ranked()}
                state.settled = False
