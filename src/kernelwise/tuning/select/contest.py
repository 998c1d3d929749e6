"""One problem's contenders, and all that is known of them. Nothing here runs a kernel."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from kernelwise.core.arrays.devices import HOST
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.settings import Settings
from kernelwise.core.system import digests
from kernelwise.core.system.locks import cached_property
from kernelwise.ops.definition import Profile
from kernelwise.tuning.measure import validation
from kernelwise.tuning.measure.race import MARGIN, metric_of, unit_of
from kernelwise.tuning.select import candidates, trust
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Measurement, Name, Ranking, Record, RecordKey, Verdict
from kernelwise.tuning.task import Contender, Task

_PLAUSIBLE_WITHIN = 6  # times the best prediction; the rest are not worth compiling
_FEWER_THREADS = 1.25  # the lead that they need, where the model expects threads to pay well
_NEAR = 8  # times the work
# A check is one cold run, so it ranks users' kernels only where the gap is far beyond its noise.
_LAGS_BY_FACTOR, _LAGS_BY_SECONDS = 4, 2e-3

_raced = 0  # of the store's generations


def deliberate_generation() -> int:
    """Rises with a tuning, an import or a verdict, but not with the duels of adaptive tuning."""
    return record_files.generation - _raced


class Figure(NamedTuple):
    seconds: float | None
    measurement: Measurement | None = None  # if it was measured at this size, not predicted


class Best(NamedTuple):
    """The time of the contender that would serve."""

    figure: Figure  # as reports show it
    expected: float  # at exactly this size, and a guess where nothing is known
    predicted: float | None  # by the cost model alone
    least_predicted: float | None  # of any that may run, for when measurement chose another


@lru_cache(maxsize=4096)
def _kind(*traits: Hashable) -> str:
    return digests.of_text(repr(traits))


class Contest:
    def __init__(self, task: Task, settings: Settings, profile: Profile | None = None) -> None:
        self.task, self.settings = task, settings
        op, problem, _ = task
        self.profile = profile or op.profile(problem)
        self.metric = metric_of(settings.strategy)
        self.work = max(1.0, op.effort(problem))
        hints = repr(settings.data_hints)
        kind = _kind(self.profile.pattern, problem.in_place, problem.device, hints)
        threads = problem.site.threads(settings.threads)
        self.record = record_files.load(
            RecordKey(problem.site.fingerprint, op.name, kind, threads, self.profile.bucket)
        )
        self._listed = candidates.contenders(op, problem, settings)

    def relist(self) -> None:
        """After learning that the op has no reference for this problem."""
        vars(self).pop("_twins", None)
        self._listed = candidates.contenders(self.task.op, self.task.problem, self.settings)

    @cached_property
    def case(self) -> str:
        return validation.case_of(self.task, self.profile)

    def code_of(self, contender: Contender) -> str:
        return contender.kernel.code if contender.kernel else self.task.op.code

    def version(self, contender: Contender) -> Hashable:
        """Its name, which an edited kernel does not share."""
        return contender.name, self.code_of(contender)

    # Who may run

    def verdict(self, contender: Contender) -> Verdict | None:
        if contender.trusted:
            return None
        verdict = self.record.verdicts.get((*contender.name, self.case))
        return verdict if verdict and verdict.code == self.code_of(contender) else None

    def for_kind(self, contender: Contender) -> Hashable:
        """Keys what this process knows of the kernel on problems of this kind, at any size."""
        op, problem, _ = self.task
        return contender.kernel, op, self.record.key.kind, problem.site, op.variation(problem)

    def for_case(self, contender: Contender) -> Hashable:
        return self.for_kind(contender), self.record.key, self.case, contender.threads

    def cleared(self, contender: Contender) -> bool:
        """A stored verdict alone never clears a kernel."""
        return contender.trusted or (
            bool(trust.passed.get(self.for_case(contender))) and not self.fault(contender)
        )

    def fault(self, contender: Contender) -> str | None:
        """Why it failed validation, if it has. Wrong on any number of threads is wrong."""
        if contender.trusted:
            return None
        verdicts = filter(None, map(self.verdict, self._twins[contender.kernel]))
        stored = next((verdict.fault for verdict in verdicts if verdict.fault), None)
        return trust.faults.get(self.for_kind(contender)) or stored

    def failed(self) -> list[Contender]:
        """Those that nothing but their validation keeps out."""
        return [c for c in self._listed if not c.rejected and not self._ban(c) and self.fault(c)]

    def ban(self, contender: Contender, reason: str) -> None:
        """For this problem, in this process."""
        trust.faults.put((self.record.key, contender.kernel), reason)
        record_files.reconsider()

    def _ban(self, contender: Contender) -> str | None:
        kernel = contender.kernel
        if kernel is None or not (trust.faults or trust.withdrawn):
            return None
        return trust.withdrawn.get(kernel) or trust.faults.get((self.record.key, kernel))

    @cached_property
    def _twins(self) -> dict[Kernel | None, list[Contender]]:
        """Each kernel at all its thread counts."""
        twins = defaultdict(list)
        for contender in self._listed:
            twins[contender.kernel].append(contender)
        return twins

    def _objection(self, contender: Contender) -> str | None:
        fault = self.fault(contender)
        return self._ban(contender) or (fault and f"failed validation: {fault}")

    def field(self) -> list[Contender]:
        """Everyone, with the reason of each that may not run."""
        return [
            c if c.rejected or not (reason := self._objection(c)) else c._replace(rejected=reason)
            for c in self._listed
        ]

    # Who is best

    def measurement(self, contender: Contender) -> Measurement | None:
        return self._valid(self.record.measurements.get((self.metric, *contender.name)), contender)

    def _valid(self, found: Measurement | None, contender: Contender) -> Measurement | None:
        if found is None or found.code != self.code_of(contender):
            return None
        return found if found.unit == unit_of(self.metric, self.task.problem.site) else None

    @cached_property
    def _nearest(self) -> Record:
        measured = (r for r in record_files.neighbours(self.record.key) if r.order(self.metric))
        return next(measured, self.record)

    @property
    def _guide(self) -> Record:
        """This size's record if it has a winner, else that of the nearest size that has one."""
        return self.record if self.record.order(self.metric) else self._nearest

    def _guiding(self, contender: Contender) -> Measurement | None:
        return self._valid(self._guide.measurements.get((self.metric, *contender.name)), contender)

    def _checked_seconds(self, contender: Contender) -> float | None:
        """How long it took while users' kernels were validated."""
        if contender.kernel is not None:
            verdict = self.verdict(contender)
            return verdict.seconds if verdict and not verdict.fault else None
        if self.task.problem.site is not HOST:  # the reference was checked on other arrays
            return None
        verdicts = filter(None, map(self.verdict, self._listed))
        return min((v.reference_seconds for v in verdicts if v.reference_seconds), default=None)

    def known_seconds(self, contender: Contender) -> float | None:
        """From the best evidence that there is, if there is any."""
        return self._scaled(contender) or self._checked_seconds(contender) or contender.predicted

    def _scaled(self, contender: Contender) -> float | None:
        """Time is in proportion to work only nearby: calls have a fixed cost, and caches end."""
        found = self._guiding(contender)
        near = found and (self._guide is self.record or 1 / _NEAR < self.work / found.work < _NEAR)
        return found.seconds * self.work / found.work if found and near else None

    def expected_seconds(self, contender: Contender) -> float:
        return self.known_seconds(contender) or self._predicted(contender)

    def _predicted(self, contender: Contender) -> float:
        """A user's kernel with no `cost` is taken to be a little faster than the reference."""
        if contender.predicted is not None:
            return contender.predicted
        seconds = candidates.reference_seconds(self.task.op, self.task.problem)
        if contender.kernel is None:
            return seconds
        # Native code does the work of NumPy's several passes in one, so threads pay off later.
        return 0.99 * 10 * candidates.threaded_seconds(seconds / 10, contender.threads)

    def _laggards(self, unpriced: list[Contender]) -> set[Name]:
        if self.settings.frozen:  # whose choice may not depend on a clock
            return set()
        times = {c.name: seconds for c in unpriced if (seconds := self._checked_seconds(c))}
        bound = _LAGS_BY_FACTOR * min(times.values(), default=0) + _LAGS_BY_SECONDS
        return {name for name, seconds in times.items() if seconds > bound}

    def figure(self, contender: Contender) -> Figure:
        if found := self.measurement(contender):
            return Figure(found.seconds, found)
        return Figure(self._scaled(contender) or contender.predicted)

    def _compared(self, contender: Contender) -> bool:
        """Whether it and a rival have both been measured at this size."""
        measured = [c for c in self._listed if not c.rejected and self.measurement(c)]
        return contender in measured and len(measured) > 1

    def ranked(self) -> list[Contender]:
        """Those who may run, best first: by measurement where there is any, else by prediction."""
        eligible = [contender for contender in self.field() if not contender.rejected]
        own = self._guide is self.record
        places = {name: n for n, name in enumerate(self._guide.order(self.metric))}
        # The reference of a built-in op has a price, against which a guess can be set.
        unpriced = [] if self.task.op.builtin else [c for c in eligible if c.predicted is None]
        laggards = self._laggards(unpriced) if unpriced else ()

        def standing(contender: Contender) -> tuple[float, ...]:
            if contender.offloads and not self._compared(contender):
                return (3,)
            if places and contender.name in places and self._guiding(contender):
                return 0, places[contender.name]
            seconds = self._predicted(contender) * contender.handicap
            if not self.task.op.builtin and contender.predicted is None:
                return 2, contender.name in laggards, contender.kernel is None, seconds
            return 1, seconds

        ranked = sorted(eligible, key=standing)
        # Another size's winner says little once the model expects it to be far behind at this one.
        if not own and ranked and ranked[0] not in (plausible := self.plausible(ranked)):
            return plausible + [contender for contender in ranked if contender not in plausible]
        return ranked

    def best(self) -> Best | None:
        """None if nobody may run."""
        if not (ranked := self.ranked()):
            return None
        first, known = ranked[0], [c.predicted for c in ranked if c.predicted is not None]
        least = min(known, default=None)
        return Best(self.figure(first), self.expected_seconds(first), first.predicted, least)

    def plausible(self, contenders: list[Contender]) -> list[Contender]:
        """The cost model knows only the built-in kernels well enough to rule any out."""
        modelled = {c: c.predicted for c in contenders if c.trusted and c.predicted is not None}
        sure = [seconds for c, seconds in modelled.items() if not c.offloads]
        bound = _PLAUSIBLE_WITHIN * min(sure, default=math.inf)
        return [c for c in contenders if modelled.get(c, 0) <= bound]

    # Who won

    def _handicap(self, contender: Contender) -> float:
        """Fewer threads look as good while another process holds a core, but cost dearly after."""
        twins = [c.predicted for c in self._listed if c.kernel is contender.kernel and c.predicted]
        doubtful = contender.compiles and min(twins, default=0) < 0.6 * (contender.predicted or 0)
        return _FEWER_THREADS if doubtful and self.metric == "throughput" else contender.handicap

    def enter_results(
        self,
        fresh: list[Measurement],
        incumbent: Contender,
        doubts: Mapping[Contender, float] | None = None,
    ) -> None:
        """Store a race's results. The incumbent stays unless beaten by the margin and the doubt."""
        record, raced = self.record, {(m.kernel, m.threads) for m in fresh}
        record.add(fresh)
        handicaps = {contender.name: self._handicap(contender) for contender in self._listed}
        rates = {
            (m.kernel, m.threads): m.rate * handicaps.get((m.kernel, m.threads), 1)
            for m in list(record.measurements.values())
            if m.metric == self.metric
        }
        order = sorted(rates, key=lambda name: (rates[name], name))
        before, winners = record.order(self.metric), [name for name in order if name in raced]
        if self.measurement(incumbent):
            bar = rates[incumbent.name] * (1 - MARGIN)
            doubted = {contender.name: doubt for contender, doubt in (doubts or {}).items()}
            winners = [name for name in winners if rates[name] * doubted.get(name, 1) < bar]
        winner = winners[0] if winners else incumbent.name

        # A leader that may not run this problem keeps its place, for the others of this size.
        running = {contender.name for contender in self.field() if not contender.rejected}
        leaders = takewhile(lambda name: name not in running, before)
        ahead = [name for name in leaders if rates.get(name, math.inf) < rates[winner]]
        order = list(dict.fromkeys([*ahead, winner, *order]))
        global _raced
        record_files.save(record, [Ranking(self.metric, tuple(order), record.now())])
        _raced += 1 + (winner != incumbent.name)
        if winner != incumbent.name:
            record_files.reconsider()
