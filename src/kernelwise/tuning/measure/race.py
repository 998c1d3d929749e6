"""Races contenders against each other in interleaved rounds."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain, repeat
from statistics import median
from time import perf_counter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays.devices import Device
from kernelwise.tuning.measure import energy, mirrors
from kernelwise.tuning.measure.runners import Runner
from kernelwise.tuning.measure.trials import Trial

MARGIN = 0.03  # by which a challenger must beat the incumbent
MAX_ROUNDS = 1000
_LEAST_ROUNDS = 3
_ENOUGH_ROUNDS = 24
# On a shared machine who is fastest changes for tens of milliseconds at a time, so a race that is
# not clear lasts longer than that.
_ENOUGH_SECONDS = 0.12
# Now and then it runs up to 1.5 times slower for up to half a second, and not all kernels alike.
SPELL_SECONDS, SPELL_SLOWDOWN = 0.6, 1.5
BEYOND_DOUBT = 2  # a lead that no spell explains
_BRIEF_DOUBT = 1.07  # of rounds that may all lie within one spell; with the margin, 10%
SAMPLE_SECONDS = 3e-4
_LONG_CALL_SECONDS = 5e-3  # for which warm caches and waking threads no longer matter
_DOZE_SECONDS = 3e-4  # lets the cores of sleeping threads go idle

K = TypeVar("K", bound=Hashable)


class Sample(NamedTuple):
    """Per call. The lowest `score` wins."""

    seconds: float
    score: float


def metric_of(strategy: str) -> str:
    return "throughput" if strategy == "adaptive" else strategy


def unit_of(metric: str, device: Device) -> str:
    if metric in ("throughput", "latency"):
        return "s"
    return energy.sensor(device).unit + (" * s" if metric == "balanced" else "")


_quiet_at = 0.0


def note_lingering(seconds: float) -> None:
    """Another library has just run, and its threads will spin for so long."""
    global _quiet_at
    _quiet_at = max(_quiet_at, perf_counter() + seconds)


def let_settle(patience: float) -> None:
    if (wait := min(_quiet_at - perf_counter(), patience)) > 0:
        time.sleep(wait)


def _timed(run: Runner, operands: Sequence[Any], calls: int, device: Device) -> float:
    start = device.mark()
    for _ in repeat(None, calls):
        run(*operands)
    return device.seconds_since(start) / calls


def _back_to_back(run: Runner, operands: Sequence[Any], last: float, device: Device) -> Sample:
    if last < _LONG_CALL_SECONDS:
        _timed(run, operands, math.ceil(SAMPLE_SECONDS / 3 / last), device)
    seconds = _timed(run, operands, math.ceil(SAMPLE_SECONDS / last), device)
    return Sample(seconds, seconds)


def _from_rest(run: Runner, operands: Sequence[Any], last: float, device: Device) -> Sample:
    _kwnative.rest_workers()
    time.sleep(_DOZE_SECONDS)
    seconds = _timed(run, operands, 1, device)
    return Sample(seconds, seconds)


def _by_energy(run: Runner, operands: Sequence[Any], last: float, device: Device) -> Sample:
    sensor = energy.sensor(device)
    calls = math.ceil(sensor.resolution / last)
    _kwnative.rest_workers()  # or they would spin at this contender's expense
    before = sensor.read()
    seconds = _timed(run, operands, calls, device)
    _kwnative.rest_workers()  # a thread's CPU time is booked when it stops
    return Sample(seconds, (sensor.read() - before) / calls)


def _by_energy_and_time(
    run: Runner, operands: Sequence[Any], last: float, device: Device
) -> Sample:
    seconds, spent = _by_energy(run, operands, last, device)
    return Sample(seconds, spent * seconds)


_SAMPLERS = {
    "throughput": _back_to_back,
    "latency": _from_rest,
    "energy": _by_energy,
    "balanced": _by_energy_and_time,
}


def _pace(series: list[list[float]]) -> list[float]:
    """By round, the slowdown that all of them shared. In a typical round it is 1."""
    relative = [np.divide(each, median(each)) for each in series if min(each) > 0]
    shared = [float(min(each)) for each in zip(*relative, strict=False)]
    usual = median(shared or [1])
    return [level / usual for level in shared]


def _calm(scores: list[float]) -> float:
    """A spell only ever slows, so the best tenth shows the machine without one."""
    return sorted(scores)[len(scores) // 10]


class Race(Generic[K]):
    """Contenders join one at a time, because making one ready may mean compiling it."""

    def __init__(self, trial: Trial, metric: str, device: Device, deadline: float) -> None:
        self._trial, self._device, self._deadline = trial, device, deadline
        self._operands = mirrors.placed_on(device, trial.operands)
        self._sampler = _SAMPLERS[metric]
        self._runners: dict[K, Runner] = {}
        self._samples: dict[K, list[Sample]] = {}
        self._last: dict[K, float] = {}  # seconds of one call
        self._turn: dict[K, float] = {}  # seconds of one sample
        self._lasted: dict[K, tuple[int, float]] = {}  # the rounds it ran in, and their seconds
        self.failures: dict[K, Exception] = {}

    def has_time_for(self, seconds: float) -> bool:
        return perf_counter() + seconds <= self._deadline

    def enter(self, name: K, make: Callable[[], Runner]) -> None:
        """The first call pays for page faults and cold code, so it only sizes the samples."""
        try:
            self._runners[name] = run = make()
            self._last[name] = max(_timed(run, self._operands, 1, self._device), 1e-7)
        except Exception as error:
            self._fail(name, error)
            return
        self._turn[name], self._samples[name] = self._last[name], []
        if self.has_time_for(self._last[name]):
            self._sample(name)

    def _fail(self, name: K, error: Exception) -> None:
        self.failures[name] = error
        self._runners.pop(name, None)
        self._samples.pop(name, None)

    def _sample(self, name: K) -> None:
        start = perf_counter()
        self._trial.refresh()
        try:
            sample = self._sampler(
                self._runners[name], self._operands, self._last[name], self._device
            )
        except Exception as error:
            self._fail(name, error)
            return
        self._samples[name].append(sample)
        self._last[name], self._turn[name] = max(sample.seconds, 1e-7), perf_counter() - start

    def run(
        self,
        rounds: int = MAX_ROUNDS,
        on_round: Callable[[float], None] | None = None,
        incumbent: K | None = None,
    ) -> None:
        """Each one's first sample was taken apart from the others', so the rounds replace it."""
        alone, start = len(self._runners) < 2, perf_counter()
        self._thin_out(incumbent)
        for number in range(1, (min(rounds, _LEAST_ROUNDS) if alone else rounds) + 1):
            if not self._has_time_for_rounds(1):
                return
            names = list(self._runners)
            # Nobody always follows the same rival.
            for name in names[::-1] if number % 2 else names:
                if number == 1:
                    self._samples[name].clear()
                self._sample(name)
            age = perf_counter() - start
            self._lasted |= dict.fromkeys(names, (number, age))
            if on_round:
                on_round(min(1, number / _ENOUGH_ROUNDS))
            if not alone and number > 1 and self._is_decided(number, age, incumbent):
                return

    def _has_time_for_rounds(self, rounds: int) -> bool:
        return self.has_time_for(rounds * sum(self._turn[name] for name in self._runners))

    def _thin_out(self, incumbent: K | None) -> None:
        """The slowest leave with their first sample, if the others could not be compared else."""
        while len(self._runners) > 2 and not self._has_time_for_rounds(_LEAST_ROUNDS):
            challengers = (name for name in self._runners if name != incumbent)
            del self._runners[max(challengers, key=self._last.__getitem__)]

    def _scores(self, name: K) -> list[float]:
        return [sample.score for sample in self._samples[name]]

    def _is_decided(self, rounds: int, age: float, incumbent: K | None) -> bool:
        """Drops those whose best sample is far behind the leader's typical one.

        An incumbent that is behind keeps the race going until a spell would be over.
        """
        scores = {name: self._scores(name) for name in self._runners}
        leader, young = min(map(median, scores.values()), default=0), age < _ENOUGH_SECONDS
        contested = False
        if incumbent in scores and median(own := scores[incumbent]) * (1 - MARGIN) > leader:
            close = min(own) < BEYOND_DOUBT * leader
            contested = rounds < _LEAST_ROUNDS or (close and age < SPELL_SECONDS)
        behind = 1 / 2 if young else 1 / min(rounds, _ENOUGH_ROUNDS)
        for name, each in scores.items():
            if min(each) > leader * (1 + behind) and not (contested and name == incumbent):
                del self._runners[name]
        return len(self._runners) < 2 or (rounds >= _ENOUGH_ROUNDS and not young and not contested)

    def doubts(self, incumbent: K) -> dict[K, float]:
        """For each one, the factor by which a spell may have flattered it against the incumbent."""
        results = self.results()

        def slowed(name: K) -> float:
            return results[name].score / calm if (calm := _calm(self._scores(name))) else 1

        def doubt(name: K) -> float:
            rounds, age = min(self._lasted.get(each, (0, 0.0)) for each in (name, incumbent))
            if rounds < _LEAST_ROUNDS:
                return SPELL_SLOWDOWN
            uneven = max(1, slowed(incumbent) / slowed(name))
            return uneven * (_BRIEF_DOUBT if age < SPELL_SECONDS else 1)

        return {name: doubt(name) for name in results} if incumbent in results else {}

    def results(self) -> Mapping[K, Sample]:
        """Medians, with each round's samples corrected for how slow the machine was in it.

        Else one that left the race early would be compared with rivals in other conditions.
        """
        taken = {name: each for name, each in self._samples.items() if each}
        finalists = [taken[name] for name in self._runners if name in taken]

        def typical(field: int) -> list[float]:
            pace = _pace([[sample[field] for sample in each] for each in finalists])
            return [
                median(
                    sample[field] / level
                    for sample, level in zip(each, chain(pace, repeat(1)), strict=False)
                )
                for each in taken.values()
            ]

        return dict(zip(taken, map(Sample, typical(0), typical(1)), strict=True))
