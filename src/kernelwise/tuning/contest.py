"""One problem's contenders, and all that is known of them. Nothing here runs a kernel."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

from kernelwise.core import identity
from kernelwise.core.cache import BoundedCache
from kernelwise.core.settings import Settings
from kernelwise.ops.definition import Profile
from kernelwise.tuning import candidates, measuring, store, validation
from kernelwise.tuning.records import Measurement, Name, RecordKey, Verdict, fingerprint
from kernelwise.tuning.task import Contender, Task

_PLAUSIBLE_WITHIN = 6  # times the best prediction; the rest are not worth compiling
_NEIGHBOURS_ASKED = 8

_failures: BoundedCache[Hashable, str] = BoundedCache(65536)


class Figure(NamedTuple):
    seconds: float | None
    measurement: Measurement | None = None  # if it was measured at this size, not predicted


class Contest:
    def __init__(self, task: Task, settings: Settings, profile: Profile | None = None) -> None:
        self.task, self.settings = task, settings
        op, problem, _ = task
        self.profile = profile or op.profile(problem)
        self.metric = measuring.metric_of(settings.strategy)
        self.work = max(1.0, op.effort(problem))
        kind = identity.of_text(
            repr((self.profile.pattern, problem.in_place, problem.device, settings.data_hints))
        )
        self.record = store.load(
            RecordKey(fingerprint(), op.name, kind, settings.threads, self.profile.bucket)
        )
        self._listed = candidates.contenders(op, problem, settings)

    def relist(self) -> None:
        """After learning more of the problem: its output, or that it has no reference."""
        self._listed = candidates.contenders(self.task.op, self.task.problem, self.settings)

    @cached_property
    def case(self) -> str:
        return validation.case_of(self.task, self.profile)

    def code_of(self, contender: Contender) -> str:
        return contender.kernel.code if contender.kernel else self.task.op.code

    # Who may run

    def verdict(self, contender: Contender) -> Verdict | None:
        if contender.trusted:
            return None
        verdict = self.record.verdicts.get((*contender.name, self.case))
        return verdict if verdict and verdict.code == self.code_of(contender) else None

    def cleared(self, contender: Contender) -> bool:
        verdict = self.verdict(contender)
        return contender.trusted or (verdict is not None and verdict.fault is None)

    def ban(self, contender: Contender, reason: str) -> None:
        """For this problem, in this process."""
        _failures.put((self.record.key, contender.kernel or self.task.op), reason)
        store.reconsider()

    def _objection(self, contender: Contender) -> str | None:
        if contender.rejected:
            return contender.rejected
        if failure := _failures.get((self.record.key, contender.kernel or self.task.op)):
            return failure
        # Wrong on any number of threads is wrong.
        twins = (
            [] if contender.trusted else [c for c in self._listed if c.kernel is contender.kernel]
        )
        return next(
            (f"failed validation: {v.fault}" for v in map(self.verdict, twins) if v and v.fault),
            None,
        )

    def field(self) -> list[Contender]:
        """Everyone, with the reason of each that may not run."""
        return [
            c._replace(rejected=reason) if (reason := self._objection(c)) else c
            for c in self._listed
        ]

    # Who is best

    def measurement(self, contender: Contender) -> Measurement | None:
        return self._valid(self.record.measurements.get((self.metric, *contender.name)), contender)

    def _valid(self, found: Measurement | None, contender: Contender) -> Measurement | None:
        if found is None or found.code != self.code_of(contender):
            return None
        return (
            found
            if found.unit == measuring.unit_of(self.metric, self.task.problem.device)
            else None
        )

    @cached_property
    def _guide(self) -> store.Record:
        """This size's record if it has a winner, else that of the nearest size that has one."""
        if not self.record.order(self.metric):
            for _, record in zip(
                range(_NEIGHBOURS_ASKED), store.neighbours(self.record.key), strict=False
            ):
                if record.order(self.metric):
                    return record
        return self.record

    def _guiding(self, contender: Contender) -> Measurement | None:
        record = self.record if self.record.order(self.metric) else self._guide
        return self._valid(record.measurements.get((self.metric, *contender.name)), contender)

    def expected_seconds(self, contender: Contender) -> float:
        """A user's kernel with no `cost` is taken to be a little faster than the reference."""
        if found := self._guiding(contender):
            return found.seconds * self.work / found.work
        return self._predicted(contender)

    def _predicted(self, contender: Contender) -> float:
        if contender.predicted is not None:
            return contender.predicted
        seconds = candidates.reference_seconds(self.task.op, self.task.problem)
        return (
            seconds
            if contender.kernel is None
            else 0.99 * candidates.threaded_seconds(seconds / 10, contender.threads) * 10
        )

    def figure(self, contender: Contender) -> Figure:
        if found := self.measurement(contender):
            return Figure(found.seconds, found)
        return Figure(
            self.expected_seconds(contender) if self._guiding(contender) else contender.predicted
        )

    def ranked(self) -> list[Contender]:
        """Those who may run, best first: by measurement where there is any, else by prediction."""
        eligible = [contender for contender in self.field() if not contender.rejected]
        own = bool(self.record.order(self.metric))
        places: dict[Name, int] = {
            name: n
            for n, name in enumerate((self.record if own else self._guide).order(self.metric))
        }
        op = self.task.op

        def standing(contender: Contender) -> tuple[int, float]:
            if contender.name in places and self._guiding(contender):
                return 0, places[contender.name]
            unpriced = not op.builtin and contender.predicted is None
            return 1 + unpriced + (unpriced and contender.kernel is None), self._predicted(
                contender
            )

        ranked = sorted(eligible, key=standing)
        # Another size's winner says little once the model expects it to be far behind at this one.
        if not own and ranked and ranked[0] not in (plausible := self.plausible(ranked)):
            return plausible + [contender for contender in ranked if contender not in plausible]
        return ranked

    def plausible(self, contenders: list[Contender]) -> list[Contender]:
        """The cost model knows only the built-in kernels well enough to rule any out."""
        modelled = {c: c.predicted for c in contenders if c.trusted and c.predicted is not None}
        bound = _PLAUSIBLE_WITHIN * min(modelled.values(), default=0)
        return [c for c in contenders if modelled.get(c, 0) <= bound]
