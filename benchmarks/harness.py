"""Times contenders against each other in one run. docs/performance.md states the method."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np

import kernelwise as kw
from kernelwise.backends.cpu import probes
from kernelwise.backends.cpu.common import machine_model
from kernelwise.core import settings
from kernelwise.dispatch.reports import tables
from kernelwise.tuning.measure.machine_limits import measured_model

OURS = "kernelwise"
TUNED, UNTUNED = f"{OURS} tuned", f"{OURS} untuned"
PAUSE = 0.15  # other libraries' threads go on spinning for about this long
TURN = 0.04
_AGREEMENT = 1.05
_MOST_ROUNDS = 3  # times those asked for, while the times do not agree
_HOPELESS = 3  # times the best peer's first turn; such a peer gets no more

Call = Callable[[], Any]


@dataclass
class Case:
    """`limit` gives the seconds that the hardware allows; `tolerance` is relative to the scale."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    peers: dict[str, Call]
    limit: Callable[[], float] | None = None
    tolerance: float = 0
    options: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, Call] = field(default_factory=dict)  # other ways to call kernelwise
    comparable: Callable[[Any], Any] = np.asarray  # our result, in the peers' axis order


@dataclass
class Result:
    name: str
    seconds: dict[str, float]
    limit: float | None
    kernel: str = ""  # the tuned choice, if there is one step

    @property
    def best_peer(self) -> str:
        return min(
            (n for n in self.seconds if not n.startswith(OURS)), key=self.seconds.__getitem__
        )

    def ratio(self, contender: str = TUNED) -> float:
        return self.seconds[self.best_peer] / self.seconds[contender]


def bound(function: Callable[..., Any], *arguments: Any, **options: Any) -> Call:
    """Every contender pays for the same one Python frame."""
    return (lambda: function(*arguments, **options)) if options else lambda: function(*arguments)


def as_numpy(result: Any) -> np.ndarray:
    return np.asarray(result.float() if "torch.bfloat16" in str(result.dtype) else result)


def compare(case: Case, results: list[np.ndarray]) -> None:
    for name, peer in case.peers.items():
        theirs = as_numpy(peer())
        for ours in results:
            if theirs.shape == ours.shape and np.array_equal(ours, theirs):
                continue
            exact = theirs.astype(np.float64)
            np.testing.assert_allclose(
                ours.astype(np.float64),
                exact,
                rtol=0,
                atol=case.tolerance * np.abs(exact).max(),
                err_msg=f"{case.name}: {OURS} and {name} disagree",
            )


def turn(call: Call) -> float:
    """The median time of back-to-back calls, timed in batches long enough for the clock."""
    start = time.perf_counter()
    call()
    call()
    batch = max(1, int(2e-3 / (time.perf_counter() - start)))
    samples: list[float] = []
    deadline = time.perf_counter() + TURN
    while len(samples) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        samples.append((time.perf_counter() - start) / batch)
    return statistics.median(samples)


def _is_settled(times: dict[str, list[float]]) -> bool:
    """Whether ours and the best peer have each come near their best time in a second turn."""
    peers = [name for name in times if OURS not in name]
    best = min(peers, key=lambda name: min(times[name]), default=None)
    compared = (sorted(each) for name, each in times.items() if OURS in name or name == best)
    return all(each[:2][-1] <= _AGREEMENT * each[0] for each in compared)


def interleaved(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for done in range(_MOST_ROUNDS * rounds):
        if done >= rounds and _is_settled(times):
            break
        for name, timed in contenders.items():
            time.sleep(PAUSE)
            times[name].append(timed())
    # A shared machine slows whole turns, and never speeds one up.
    return {name: min(samples) for name, samples in times.items()}


def tuned(**options: Any) -> AbstractContextManager[None]:
    """Each value of a hint is tuned apart, so the untuned calls never see these records."""
    return kw.config(data_hints={"tuned": True}, frozen=True, **options)


def untuned() -> AbstractContextManager[None]:
    """The cost model's first choices: else the timed calls would tune themselves, bit by bit."""
    return kw.config(frozen=True)


def within(scope: Callable[[], AbstractContextManager[None]], call: Call) -> Call:
    def scoped() -> Any:
        with scope():
            return call()

    return scoped


def _measured_model(current: settings.Settings) -> machine_model.MachineModel:
    return measured_model(current.threads)


# `frozen` only keeps the choices still. They are those of the default settings, which probe.
@mock.patch.object(machine_model, "assumed_for", _measured_model)
def measure(case: Case, rounds: int, budget: float) -> Result:
    """It is tuned first, unless the `budget` is 0."""
    if budget:
        with tuned(budget=budget):
            kw.tune(case.function, *case.arguments, **case.options)
    ours = bound(case.function, *case.arguments, **case.options)
    compare(case, [case.comparable(within(scope, ours)()) for scope in (tuned, untuned)])
    scouted = interleaved({name: bound(turn, call) for name, call in case.peers.items()}, 1)
    contenders = {
        TUNED: within(tuned, bound(turn, ours)),
        UNTUNED: within(untuned, bound(turn, ours)),
        **{f"{OURS} {n}": within(untuned, bound(turn, call)) for n, call in case.variants.items()},
        **{
            name: bound(turn, call)
            for name, call in case.peers.items()
            if scouted[name] < _HOPELESS * min(scouted.values()) or len(scouted) <= 2
        },
    }
    seconds = scouted | interleaved(contenders, rounds)
    with tuned():
        steps = kw.explain(case.function, *case.arguments, **case.options).steps
    kernel = steps[0].kernel.variant.removeprefix("simd_") if len(steps) == 1 else ""
    return Result(case.name, seconds, case.limit() if case.limit else None, kernel)


def roofline(flops: float, moved: int) -> Callable[[], float]:
    """The measured float32 FMA peak, or a copy of the same bytes if that takes longer."""

    def limit() -> float:
        program, done = probes.fma_probe(settings.current().threads)
        fastest = min(turn(program) for _ in range(3))  # A limit must not be a slow moment's.
        return max(flops / done * fastest, copy_limit(moved)())

    return limit


def copy_limit(moved: int) -> Callable[[], float]:
    """A threaded copy that reads and writes `moved` bytes in all, with the better kind of store."""

    def limit() -> float:
        source, times = np.ones(moved // 2, np.uint8), []
        for stream in (False, True)[: 1 + (moved > 1 << 20)]:
            with kw.config(kernel=kw.KernelKey("copy", "simd_rows", params={"stream": stream})):
                times.append(turn(bound(kw.copy, source)))
        return min(times)

    return limit


def duration(seconds: float | None) -> str:
    return "" if seconds is None else tables.duration(seconds)


def report(title: str, results: Iterable[Result]) -> list[Result]:
    """Print a Markdown table, a row at a time, with a ratio for each way to call kernelwise."""
    done: list[Result] = []
    for result in results:
        ours = {n: n.removeprefix(f"{OURS} ").capitalize() for n in result.seconds if OURS in n}
        if not done:
            of_ops = ["Kernel", "Limit"] if result.limit else []
            headers = ["Case", OURS, *of_ops, "Best peer", *ours.values()]
            print(f"\n### {title}\n\n| {' | '.join(headers)} |\n|---{'|--:' * (len(headers) - 1)}|")
        times = [duration(result.seconds[TUNED])]
        times += [result.kernel, duration(result.limit)] if result.limit else []
        peer = f"{result.best_peer} {duration(result.seconds[result.best_peer])}"
        ratios = [f"{result.ratio(name):.2f}×" for name in ours]
        print(f"| {' | '.join([result.name, *times, peer, *ratios])} |", flush=True)
        done.append(result)
    print()
    for name, label in ours.items() if done else ():
        ratios = {result.name: result.ratio(name) for result in done}
        worst = min(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        print(f"- {label}: geometric mean {mean:.2f}×; worst {ratios[worst]:.2f}× ({worst}).")
    return done
