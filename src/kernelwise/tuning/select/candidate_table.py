"""Ranks a task's candidates by prediction, measurement and validation. It runs no kernel."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from kernelwise.backends.cpu.common.machine_model import machine
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.settings import Settings
from kernelwise.core.system import digests
from kernelwise.core.system.locks import cached_property
from kernelwise.ops.definition import ProblemKey
from kernelwise.tuning.measure import validation
from kernelwise.tuning.measure.race import MARGIN, metric_of, unit_of
from kernelwise.tuning.select import candidates, kernel_status
from kernelwise.tuning.store import record_files, records
from kernelwise.tuning.store.records import Measurement, Name, Record, RecordKey, ValidationResult
from kernelwise.tuning.task import Candidate, Task

_PLAUSIBLE_WITHIN = 6  # times the best prediction; the rest are not worth compiling
# If the model expects a kernel to be much faster on more threads, fewer must win by this factor.
_FEWER_THREADS = 1.25
_NEAR = 8  # a measurement is scaled to sizes with up to this many times more or less work
# Validation times one cold run, so it ranks users' kernels only where the gap far exceeds noise.
_SLOW_FACTOR, _SLOW_SECONDS = 4, 2e-3

_race_generations = 0  # how much of the store's generation counter is due to races


def generation_without_races() -> int:
    """Rises with a tuning, an import or a validation, but not with adaptive tuning's races."""
    return record_files.generation - _race_generations


class ReportedTime(NamedTuple):
    seconds: float | None
    measurement: Measurement | None = None  # if it was measured at this size, not predicted


class Best(NamedTuple):
    """The time of the candidate that would serve."""

    reported: ReportedTime  # as reports show it
    expected: float  # at exactly this size, and a guess where nothing is known
    predicted: float | None  # by the cost model alone
    least_predicted: float | None  # the lowest of any eligible candidate, even if it lost a race


@lru_cache(maxsize=4096)
def _kind(*traits: Hashable) -> str:
    return digests.of_text(repr(traits))


class CandidateTable:
    """The table of a task's candidates, with the record that holds their results."""

    def __init__(self, task: Task, settings: Settings, profile: ProblemKey | None = None) -> None:
        self.task, self.settings = task, settings
        op, problem, _ = task
        self.profile = profile or op.profile(problem)
        self.metric = metric_of(settings.strategy)
        self.work = max(1.0, op.effort(problem))
        hints = repr(settings.data_hints)
        kind = _kind(self.profile.pattern, problem.in_place, problem.device, hints)
        threads = problem.site.threads(settings.threads)
        key = RecordKey(problem.site.fingerprint, op.name, kind, threads, self.profile.bucket)
        self.record = record_files.load(key)
        self._listed = candidates.list_candidates(op, problem, settings)

    def refresh_candidates(self) -> None:
        """Lists the candidates again, once the op has proved to have no reference here."""
        vars(self).pop("_by_kernel", None)
        self._listed = candidates.list_candidates(self.task.op, self.task.problem, self.settings)

    @cached_property
    def case(self) -> str:
        return validation.case_of(self.task)

    def code_of(self, candidate: Candidate) -> str:
        return candidate.kernel.code if candidate.kernel else self.task.op.code

    def version(self, candidate: Candidate) -> Hashable:
        """A key for the candidate that changes when its kernel is edited."""
        return candidate.name, self.code_of(candidate)

    # Eligibility

    def validation_result(self, candidate: Candidate) -> ValidationResult | None:
        if candidate.skips_validation:
            return None
        stored = self.record.verdicts.get((*candidate.name, self.case))
        return stored if stored and stored.code == self.code_of(candidate) else None

    def kind_key(self, candidate: Candidate) -> Hashable:
        """The key for the kernel's status in this process, on this kind of problem at any size."""
        op, problem, _ = self.task
        return candidate.kernel, op, self.record.key.kind, problem.site, op.variation(problem)

    def case_key(self, candidate: Candidate) -> Hashable:
        return self.kind_key(candidate), self.record.key, self.case, candidate.threads

    def is_validated(self, candidate: Candidate) -> bool:
        """Whether it needs no validation or has passed here. A stored pass is not enough."""
        return candidate.skips_validation or (
            bool(kernel_status.passed.get(self.case_key(candidate))) and not self.fault(candidate)
        )

    def fault(self, candidate: Candidate) -> str | None:
        """Why it failed validation, if it has. A fault at one thread count holds for all."""
        if candidate.skips_validation:
            return None
        results = filter(None, map(self.validation_result, self._by_kernel[candidate.kernel]))
        stored = next((result.fault for result in results if result.fault), None)
        return kernel_status.faults.get(self.kind_key(candidate)) or stored

    def failed(self) -> list[Candidate]:
        """The candidates that are ineligible only because they failed validation."""
        allowed = (c for c in self._listed if not c.rejected and not self._ban_reason(c))
        return [candidate for candidate in allowed if self.fault(candidate)]

    def ban(self, candidate: Candidate, reason: str) -> None:
        """Excludes the kernel from this kind and size of problem, in this process."""
        kernel_status.faults.put((self.record.key, candidate.kernel), reason)
        record_files.invalidate_choices()

    def _ban_reason(self, candidate: Candidate) -> str | None:
        kernel = candidate.kernel
        if kernel is None or not (kernel_status.faults or kernel_status.withdrawn):
            return None
        return kernel_status.withdrawn.get(kernel) or kernel_status.faults.get(
            (self.record.key, kernel)
        )

    @cached_property
    def _by_kernel(self) -> dict[Kernel | None, list[Candidate]]:
        """Each kernel at all its thread counts."""
        groups = defaultdict(list)
        for candidate in self._listed:
            groups[candidate.kernel].append(candidate)
        return groups

    def _rejection(self, candidate: Candidate) -> str | None:
        fault = self.fault(candidate)
        return self._ban_reason(candidate) or (fault and f"failed validation: {fault}")

    def all_candidates(self) -> list[Candidate]:
        """All candidates, with `rejected` set on each that may not run."""
        return [
            c if c.rejected or not (reason := self._rejection(c)) else c._replace(rejected=reason)
            for c in self._listed
        ]

    # Ranking

    def measurement(self, candidate: Candidate) -> Measurement | None:
        return self._measurement_in(self.record, candidate)

    def _measurement_in(self, record: Record, candidate: Candidate) -> Measurement | None:
        """None also if it was measured with other code or in another unit."""
        found = record.measurements.get((self.metric, *candidate.name))
        if found is None or found.code != self.code_of(candidate):
            return None
        return found if found.unit == unit_of(self.metric, self.task.problem.site) else None

    @cached_property
    def _nearest(self) -> Record:
        measured = (r for r in record_files.neighbours(self.record.key) if r.order(self.metric))
        return next(measured, self.record)

    @property
    def _ranking_record(self) -> Record:
        """This size's record if it has a winner, else that of the nearest size that has one."""
        return self.record if self.record.order(self.metric) else self._nearest

    def _validation_seconds(self, candidate: Candidate) -> float | None:
        """How long it took while users' kernels were validated."""
        if candidate.kernel is not None:
            stored = self.validation_result(candidate)
            return stored.seconds if stored and not stored.fault else None
        if self.task.problem.site is not HOST:  # the reference was checked on other arrays
            return None
        results = filter(None, map(self.validation_result, self._listed))
        return min((r.reference_seconds for r in results if r.reference_seconds), default=None)

    def known_seconds(self, candidate: Candidate) -> float | None:
        """Its time by a measurement, else by its validation run, else by the cost model."""
        return self._scaled(candidate) or self._validation_seconds(candidate) or candidate.predicted

    def _scaled(self, candidate: Candidate) -> float | None:
        """Scales a time from nearby sizes only: calls have a fixed cost, and caches overflow."""
        found = self._measurement_in(record := self._ranking_record, candidate)
        near = found and (record is self.record or 1 / _NEAR < self.work / found.work < _NEAR)
        return found.seconds * self.work / found.work if found and near else None

    def expected_seconds(self, candidate: Candidate) -> float:
        return self.known_seconds(candidate) or self._predicted(candidate)

    def _predicted(self, candidate: Candidate) -> float:
        """A user's kernel with no `cost` is taken to be a little faster than the reference."""
        if candidate.predicted is not None:
            return candidate.predicted
        seconds = candidates.reference_seconds(self.task.op, self.task.problem)
        if candidate.kernel is None:
            return seconds
        # Native code does the work of NumPy's several passes in one, so threads pay off later.
        return (
            0.99 * 10 * machine(self.settings).threaded_seconds(seconds / 10, 0, candidate.threads)
        )

    def _slow_in_validation(self, without_cost: list[Candidate]) -> set[Name]:
        if self.settings.frozen:  # a frozen choice may not depend on a clock
            return set()
        times = {c.name: seconds for c in without_cost if (seconds := self._validation_seconds(c))}
        bound = _SLOW_FACTOR * min(times.values(), default=0) + _SLOW_SECONDS
        return {name for name, seconds in times.items() if seconds > bound}

    def reported_time(self, candidate: Candidate) -> ReportedTime:
        if found := self.measurement(candidate):
            return ReportedTime(found.seconds, found)
        return ReportedTime(self._scaled(candidate) or candidate.predicted)

    def _compared(self, candidate: Candidate) -> bool:
        """Whether it and another candidate have both been measured at this size."""
        measured = [c for c in self._listed if not c.rejected and self.measurement(c)]
        return candidate in measured and len(measured) > 1

    def ranked(self) -> list[Candidate]:
        """The eligible candidates, best first: by measurement if any, else by prediction."""
        eligible = [candidate for candidate in self.all_candidates() if not candidate.rejected]
        record = self._ranking_record
        places = {name: n for n, name in enumerate(record.order(self.metric))}
        # For a built-in op, a kernel with no `cost` is ranked by the guess of `_predicted` instead.
        without_cost = [] if self.task.op.builtin else [c for c in eligible if c.predicted is None]
        slow = self._slow_in_validation(without_cost) if without_cost else ()

        def sort_key(candidate: Candidate) -> tuple[float, ...]:
            """Tiers: 0 measured, 1 predicted, 2 without a cost, 3 GPU offloads not yet raced."""
            if candidate.offloads and not self._compared(candidate):
                return (3,)
            if places and candidate.name in places and self._measurement_in(record, candidate):
                return 0, places[candidate.name]
            seconds = self._predicted(candidate) * candidate.handicap
            if not self.task.op.builtin and candidate.predicted is None:
                return 2, candidate.name in slow, candidate.kernel is None, seconds
            return 1, seconds

        ranked = sorted(eligible, key=sort_key)
        # Another size's winner says little once the model expects it to be far behind at this one.
        other_size = record is not self.record
        if other_size and ranked and ranked[0] not in (plausible := self.plausible(ranked)):
            return plausible + [candidate for candidate in ranked if candidate not in plausible]
        return ranked

    def best(self) -> Best | None:
        """None if no candidate is eligible."""
        if not (ranked := self.ranked()):
            return None
        first, known = ranked[0], [c.predicted for c in ranked if c.predicted is not None]
        least = min(known, default=None)
        return Best(self.reported_time(first), self.expected_seconds(first), first.predicted, least)

    def plausible(self, among: list[Candidate]) -> list[Candidate]:
        """Drops those predicted to be far too slow. The model is trusted only for built-in ones."""
        modelled = {c: c.predicted for c in among if c.skips_validation and c.predicted is not None}
        sure = [seconds for c, seconds in modelled.items() if not c.offloads]
        bound = _PLAUSIBLE_WITHIN * min(sure, default=math.inf)
        return [c for c in among if modelled.get(c, 0) <= bound]

    # Storing results

    def _handicap(self, candidate: Candidate) -> float:
        """A factor on its time. Fewer threads can seem best just because a core was busy."""
        times = [c.predicted for c in self._by_kernel[candidate.kernel] if c.predicted]
        doubtful = candidate.compiles and min(times, default=0) < 0.6 * (candidate.predicted or 0)
        return _FEWER_THREADS if doubtful and self.metric == "throughput" else candidate.handicap

    def store_results(
        self,
        fresh: list[Measurement],
        incumbent: Candidate,
        required_leads: Mapping[Candidate, float] | None = None,
    ) -> None:
        """Stores a race's results. A challenger must win by `MARGIN` and by its required lead."""
        record, raced = self.record, {(m.kernel, m.threads) for m in fresh}
        record.add(fresh)
        handicaps = {candidate.name: self._handicap(candidate) for candidate in self._listed}
        rates = {
            (m.kernel, m.threads): m.rate * handicaps.get((m.kernel, m.threads), 1)
            for m in list(record.measurements.values())
            if m.metric == self.metric
        }
        order = sorted(rates, key=lambda name: (rates[name], name))
        before, winners = record.order(self.metric), [name for name in order if name in raced]
        if self.measurement(incumbent):
            bar = rates[incumbent.name] * (1 - MARGIN)
            leads = {c.name: lead for c, lead in (required_leads or {}).items()}
            winners = [name for name in winners if rates[name] * leads.get(name, 1) < bar]
        winner = winners[0] if winners else incumbent.name

        # A leader that may not run this problem keeps its rank for other problems of this size.
        running = {candidate.name for candidate in self.all_candidates() if not candidate.rejected}
        leaders = takewhile(lambda name: name not in running, before)
        ahead = [name for name in leaders if rates.get(name, math.inf) < rates[winner]]
        order = list(dict.fromkeys([*ahead, winner, *order]))
        global _race_generations
        record_files.save(record, [records.Ranking(self.metric, tuple(order), record.now())])
        _race_generations += 1 + (winner != incumbent.name)
        if winner != incumbent.name:
            # A race at one size is no reason to stall the calls that general programs serve.
            record_files.invalidate_choices(keep_general=True)
