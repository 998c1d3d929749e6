"""The default strategy: tuning paid for out of a small share of the time that calls have run.

The call cache times a cached call now and then, and asks its `Supervisor` for a review when the
call has run for long enough. A review holds at most one short duel, and only once it is paid for.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from kernelwise.core.settings import Settings
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.tuning.measure import runners
from kernelwise.tuning.measure.race import SAMPLE_SECONDS, note_lingering
from kernelwise.tuning.select import strategies
from kernelwise.tuning.select.contest import Contest
from kernelwise.tuning.select.referee import COMPILE_SECONDS, Referee, on_trial
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Name, Record
from kernelwise.tuning.task import Contender, Task

SHARE = 0.04  # the promise is 5%, and estimates of what a duel will cost can be low
FIRST_REVIEW_SECONDS = 0.02  # for each step, to pay for listing its contenders
_WATCH_SECONDS = 0.1
_DRIFT = 1.5  # times slower, for two reviews in a row
_DUEL_ROUNDS = 5
_FIXED_SECONDS = 2e-3  # of a duel: ranking the contenders and writing the record


@dataclass
class _Account:
    """Shared by all cached calls of one kind and size, and kept when the call cache is emptied."""

    credit: float = 0
    tried: set[Hashable] = field(default_factory=set)
    stale: set[Name] = field(default_factory=set)  # measured before the timings drifted


_accounts: BoundedCache[Record, _Account] = BoundedCache(record_files.MAX_FILES)


class _Watch:
    """One task under review."""

    def __init__(self, task: Task, settings: Settings, serving: Contender) -> None:
        self.contest = contest = Contest(task, settings)
        self.serving = serving
        self.account = _accounts.get(contest.record) or _accounts.put(contest.record, _Account())
        self.seconds = contest.expected_seconds(serving)
        self.settled = False

    def challenger(self) -> Contender | None:
        contest, account = self.contest, self.account
        for contender in [] if self.settled else contest.plausible(contest.ranked()):
            wanted = contender.name in account.stale or not (
                contest.measurement(contender) or contest.version(contender) in account.tried
            )
            if wanted and contender.name != self.serving.name:
                return contender
        self.settled = True
        return None

    def price(self, challenger: Contender, lingers: float) -> float:
        """What a duel should cost at most, copies of the inputs included."""
        contest = self.contest
        theirs = contest.known_seconds(challenger) or 0
        if not contest.measurement(challenger):
            theirs = max(theirs, 2 * self.seconds)
        turns = [2 * max(seconds, SAMPLE_SECONDS) for seconds in (self.seconds, theirs)]
        compiles = challenger.compiles and challenger.key != self.serving.key
        copies = contest.task.op.work(contest.task.problem).bytes / 1e9
        return (
            _FIXED_SECONDS
            + copies
            + (_DUEL_ROUNDS + 2) * sum(turns)
            + COMPILE_SECONDS * compiles
            + 2.1 * max(lingers, challenger.lingers)  # a race may spend half its time settling
        )

    def duel(self, challenger: Contender, values: Sequence[Any] | None, allowance: float) -> None:
        referee, account = Referee(self.contest, values), self.account
        account.tried.add(self.contest.version(challenger))
        account.stale.discard(challenger.name)
        if not self.contest.cleared(challenger) and not referee.validate(challenger):
            return
        if challenger.offloads:  # a context and a compile are paid for once, as a check is
            runners.native_plan(self.contest.task, challenger)
        start = perf_counter()  # the one check of a kernel is not part of the share
        try:
            pair = list(dict.fromkeys([referee.choice(), challenger]))
            referee.race(pair, start + allowance, _DUEL_ROUNDS)
        finally:
            account.credit -= perf_counter() - start


class Supervisor:
    """Reviews one cached call: of an op, whose values it is then given, or of a whole graph."""

    __slots__ = ("_eager", "_served", "_settings", "_slow_reviews", "_usual", "_watches")

    def __init__(
        self, served: Sequence[tuple[Task, Contender]], settings: Settings, eager: bool
    ) -> None:
        self._served, self._settings, self._eager = served, settings, eager
        self._watches: list[_Watch] | None = None
        self._usual: float | None = None
        self._slow_reviews = 0

    def __call__(self, elapsed: float, fastest: float, *operands: Any) -> float:
        """Seconds of run time until the next review. The call has succeeded, so none may raise."""
        if not on_trial():
            with suppress(Exception), strategies.stopwatch(0) as held:
                if held:
                    return self._review(elapsed, fastest, operands)
        return _WATCH_SECONDS

    @in_standard_float_mode
    def _review(self, elapsed: float, fastest: float, operands: Sequence[Any]) -> float:
        start = perf_counter()
        if self._watches is None:
            self._watches = [
                _Watch(task, self._settings, serving) for task, serving in self._served
            ]
            if self._eager and (
                stored := self._watches[0].contest.measurement(self._watches[0].serving)
            ):
                self._usual = stored.seconds * max(1, self._watches[0].contest.work / stored.work)
        total = sum(watch.seconds for watch in self._watches) or 1
        for watch in self._watches:
            watch.seconds *= fastest / total
        self._watch_for_drift(fastest)

        # The steps pool their earnings for the slowest one that still has a challenger.
        for watch in sorted(self._watches, key=lambda watch: -watch.seconds):
            if (challenger := watch.challenger()) is None:
                continue
            lingers = max(serving.lingers for _, serving in self._served)
            account = watch.account
            price = min(watch.price(challenger, lingers), self._settings.budget)
            account.credit += SHARE * elapsed - (perf_counter() - start)
            if account.credit >= price:
                values = operands[: len(watch.contest.task.problem.inputs)] if self._eager else None
                note_lingering(lingers)
                watch.duel(challenger, values, min(account.credit, self._settings.budget))
            return max(
                FIRST_REVIEW_SECONDS, min((price - account.credit) / SHARE, 10 * _WATCH_SECONDS)
            )
        return _WATCH_SECONDS

    def _watch_for_drift(self, fastest: float) -> None:
        usual = self._usual = min(self._usual or fastest, fastest)
        self._slow_reviews = self._slow_reviews + 1 if fastest > _DRIFT * usual else 0
        if self._slow_reviews == 2:
            self._usual, self._slow_reviews = fastest, 0
            for watch in self._watches or ():
                watch.account.stale = {contender.name for contender in watch.contest.ranked()}
                watch.settled = False
