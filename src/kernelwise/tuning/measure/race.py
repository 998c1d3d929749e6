"""Benchmarks candidates in a race: interleaved rounds, from which clear losers drop out early.

The incumbent is the candidate that would serve without the race, and the others are challengers.
"""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain, repeat
from statistics import median
from time import perf_counter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays.devices import Accelerator, Device
from kernelwise.tuning.measure import energy
from kernelwise.tuning.measure.device_copies import DeviceCopies
from kernelwise.tuning.measure.runners import Runner
from kernelwise.tuning.measure.tuning_arrays import OperandCopies

MARGIN = 0.03  # by which a challenger must beat the incumbent
MAX_ROUNDS = 1000
_MIN_ROUNDS = 3
_ENOUGH_ROUNDS = 24
# On a shared machine the fastest candidate changes for tens of milliseconds at a time, so a close
# race lasts longer than that.
_ENOUGH_SECONDS = 0.12
# In a slow spell such a machine slows kernels unequally, by up to 1.5 times for up to 0.5 s.
SLOW_SPELL_SECONDS, SLOW_SPELL_FACTOR = 0.6, 1.5
DECISIVE_LEAD = 2  # no slow spell explains a lead of this factor
_SHORT_RACE_LEAD = 1.07  # needed in a race that one slow spell could cover; 10% with the margin
SAMPLE_SECONDS = 3e-4
_LONG_CALL_SECONDS = 5e-3  # for which warm caches and waking threads no longer matter
_IDLE_SECONDS = 3e-4  # lets the cores of sleeping threads go idle

K = TypeVar("K", bound=Hashable)


class Sample(NamedTuple):
    """The time and the strategy's score for one call. The lowest score wins."""

    seconds: float
    score: float


def metric_of(strategy: str) -> str:
    return "throughput" if strategy == "adaptive" else strategy


def unit_of(metric: str, device: Device) -> str:
    if metric in ("throughput", "latency"):
        return "s"
    return energy.sensor(device).unit + (" * s" if metric == "balanced" else "")


_threads_idle_at = 0.0


def note_spinning_threads(seconds: float) -> None:
    """Another library has just run, and its threads will spin for so long."""
    global _threads_idle_at
    _threads_idle_at = max(_threads_idle_at, perf_counter() + seconds)


def wait_for_idle_threads(timeout: float) -> None:
    if (wait := min(_threads_idle_at - perf_counter(), timeout)) > 0:
        time.sleep(wait)


def _seconds_per_call(run: Runner, operands: Sequence[Any], calls: int, device: Device) -> float:
    start = device.mark()
    for _ in repeat(None, calls):
        run(*operands)
    return device.seconds_since(start) / calls


def _sample_throughput(run: Runner, operands: Sequence[Any], last: float, device: Device) -> Sample:
    if last < _LONG_CALL_SECONDS:
        _seconds_per_call(run, operands, math.ceil(SAMPLE_SECONDS / 3 / last), device)
    seconds = _seconds_per_call(run, operands, math.ceil(SAMPLE_SECONDS / last), device)
    return Sample(seconds, seconds)


def _sample_latency(run: Runner, operands: Sequence[Any], last: float, device: Device) -> Sample:
    _kwnative.rest_workers()
    time.sleep(_IDLE_SECONDS)
    seconds = _seconds_per_call(run, operands, 1, device)
    return Sample(seconds, seconds)


def _sample_energy(run: Runner, operands: Sequence[Any], last: float, device: Device) -> Sample:
    sensor = energy.sensor(device)
    calls = math.ceil(sensor.resolution / last)
    _kwnative.rest_workers()  # or they would spin at this candidate's expense
    before = sensor.read()
    seconds = _seconds_per_call(run, operands, calls, device)
    _kwnative.rest_workers()  # a thread's CPU time is booked when it stops
    return Sample(seconds, (sensor.read() - before) / calls)


def _sample_balanced(run: Runner, operands: Sequence[Any], last: float, device: Device) -> Sample:
    seconds, spent = _sample_energy(run, operands, last, device)
    return Sample(seconds, spent * seconds)


_SAMPLERS = {
    "throughput": _sample_throughput,
    "latency": _sample_latency,
    "energy": _sample_energy,
    "balanced": _sample_balanced,
}


def _slowdown_by_round(series: list[list[float]]) -> list[float]:
    """The slowdown that all candidates shared in each round. In a typical round it is 1."""
    relative = [np.divide(each, median(each)) for each in series if min(each) > 0]
    shared = [float(min(each)) for each in zip(*relative, strict=False)]
    usual = median(shared or [1])
    return [level / usual for level in shared]


def _fastest_decile(scores: list[float]) -> float:
    """Noise only ever adds time, so this estimates the score outside a slow spell."""
    return sorted(scores)[len(scores) // 10]


class Race(Generic[K]):
    """Candidates enter one at a time, because preparing one may mean compiling it."""

    def __init__(self, copies: OperandCopies, metric: str, device: Device, deadline: float) -> None:
        self._copies, self._device, self._deadline = copies, device, deadline
        self._operands = copies.operands
        if isinstance(device, Accelerator):
            self._operands = DeviceCopies(device, copies.operands).operands
        self._sampler = _SAMPLERS[metric]
        self._runners: dict[K, Runner] = {}
        self._samples: dict[K, list[Sample]] = {}
        self._call_seconds: dict[K, float] = {}  # as last measured, like the next
        self._sample_seconds: dict[K, float] = {}
        self._duration: dict[K, tuple[int, float]] = {}  # the rounds it ran in, and their seconds
        self.failures: dict[K, Exception] = {}

    def has_time_for(self, seconds: float) -> bool:
        return perf_counter() + seconds <= self._deadline

    def enter(self, name: K, make: Callable[[], Runner]) -> None:
        """The first call pays for page faults and cold code, so it only sizes the samples."""
        try:
            self._runners[name] = run = make()
            seconds = max(_seconds_per_call(run, self._operands, 1, self._device), 1e-7)
        except Exception as error:
            self._fail(name, error)
            return
        self._call_seconds[name] = self._sample_seconds[name] = seconds
        self._samples[name] = []
        if self.has_time_for(seconds):
            self._sample(name)

    def _fail(self, name: K, error: Exception) -> None:
        self.failures[name] = error
        self._runners.pop(name, None)
        self._samples.pop(name, None)

    def _sample(self, name: K) -> None:
        start = perf_counter()
        self._copies.refresh()
        run, last = self._runners[name], self._call_seconds[name]
        try:
            sample = self._sampler(run, self._operands, last, self._device)
        except Exception as error:
            self._fail(name, error)
            return
        self._samples[name].append(sample)
        self._call_seconds[name] = max(sample.seconds, 1e-7)
        self._sample_seconds[name] = perf_counter() - start

    def run(
        self,
        rounds: int = MAX_ROUNDS,
        on_round: Callable[[float], None] | None = None,
        incumbent: K | None = None,
    ) -> None:
        """Runs the rounds. They replace the samples from `enter`, which were not interleaved."""
        alone, start = len(self._runners) < 2, perf_counter()
        self._drop_slowest(incumbent)
        for number in range(1, (min(rounds, _MIN_ROUNDS) if alone else rounds) + 1):
            if not self._has_time_for_rounds(1):
                return
            names = list(self._runners)
            # The order alternates, so that no candidate always runs after the same one.
            for name in names[::-1] if number % 2 else names:
                if number == 1:
                    self._samples[name].clear()
                self._sample(name)
            age = perf_counter() - start
            self._duration |= dict.fromkeys(names, (number, age))
            if on_round:
                on_round(min(1, number / _ENOUGH_ROUNDS))
            if not alone and number > 1 and self._is_decided(number, age, incumbent):
                return

    def _has_time_for_rounds(self, rounds: int) -> bool:
        return self.has_time_for(rounds * sum(self._sample_seconds[name] for name in self._runners))

    def _drop_slowest(self, incumbent: K | None) -> None:
        """Drops the slowest challengers until the rest have time for enough rounds."""
        while len(self._runners) > 2 and not self._has_time_for_rounds(_MIN_ROUNDS):
            challengers = (name for name in self._runners if name != incumbent)
            del self._runners[max(challengers, key=self._call_seconds.__getitem__)]

    def _scores(self, name: K) -> list[float]:
        return [sample.score for sample in self._samples[name]]

    def _is_decided(self, rounds: int, age: float, incumbent: K | None) -> bool:
        """Drops each candidate whose best sample is far behind the leader's median.

        An incumbent that is behind keeps the race going until a slow spell would be over.
        """
        scores = {name: self._scores(name) for name in self._runners}
        leader, young = min(map(median, scores.values()), default=0), age < _ENOUGH_SECONDS
        contested = False
        if incumbent in scores and median(own := scores[incumbent]) * (1 - MARGIN) > leader:
            close = min(own) < DECISIVE_LEAD * leader
            contested = rounds < _MIN_ROUNDS or (close and age < SLOW_SPELL_SECONDS)
        behind = 1 / 2 if young else 1 / min(rounds, _ENOUGH_ROUNDS)
        for name, each in scores.items():
            if min(each) > leader * (1 + behind) and not (contested and name == incumbent):
                del self._runners[name]
        return len(self._runners) < 2 or (rounds >= _ENOUGH_ROUNDS and not young and not contested)

    def required_leads(self, incumbent: K) -> dict[K, float]:
        """The factor by which each must beat the incumbent to rule out a slow spell."""
        results = self.results()

        def slowed(name: K) -> float:
            best = _fastest_decile(self._scores(name))
            return results[name].score / best if best else 1

        def lead(name: K) -> float:
            rounds, age = min(self._duration.get(each, (0, 0.0)) for each in (name, incumbent))
            if rounds < _MIN_ROUNDS:
                return SLOW_SPELL_FACTOR
            uneven = max(1, slowed(incumbent) / slowed(name))
            return uneven * (_SHORT_RACE_LEAD if age < SLOW_SPELL_SECONDS else 1)

        return {name: lead(name) for name in results} if incumbent in results else {}

    def results(self) -> Mapping[K, Sample]:
        """Medians, with each round's samples corrected for how slow the machine was in it.

        Otherwise a candidate that left early would be compared with others under another load.
        """
        taken = {name: each for name, each in self._samples.items() if each}
        finalists = [taken[name] for name in self._runners if name in taken]

        def typical(field: int) -> list[float]:
            load = _slowdown_by_round([[sample[field] for sample in each] for each in finalists])
            return [
                median(
                    sample[field] / level
                    for sample, level in zip(each, chain(load, repeat(1)), strict=False)
                )
                for each in taken.values()
            ]

        return dict(zip(taken, map(Sample, typical(0), typical(1)), strict=True))
