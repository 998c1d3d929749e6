"""How close the tuner's and the cost model's choices come to the best candidate.

The yardstick is a separate measurement that drops nobody. docs/tuning.md states the method.
"""

from __future__ import annotations

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import kernelwise as kw
from kernelwise.core import settings
from kernelwise.tuning.measure import runners, tuning_arrays
from kernelwise.tuning.measure.race import MARGIN
from kernelwise.tuning.select import candidates
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Name

TUNINGS = 10
ROUNDS_PER_TUNING = 3
LEAST_CANDIDATES = 6
TURN = 1e-3


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def data(dtype: str, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 100, shape, "u1").astype(dtype)


def cases() -> Iterator[Case]:
    for dtype, rows, columns in [
        ("float32", 64, 64),
        ("float32", 300, 200),
        ("float32", 512, 512),
        ("float32", 1000, 700),
        ("float64", 200, 333),
        ("float64", 768, 512),
        ("int16", 640, 480),
        ("uint8", 1024, 1024),
    ]:
        yield Case(
            f"transpose {dtype} {rows}×{columns}", kw.permute, (data(dtype, rows, columns), (1, 0))
        )
    for source, target, dtype, shape in [
        ("HWC", "CHW", "uint8", (224, 224, 3)),
        ("HWC", "CHW", "uint8", (720, 1280, 3)),
        ("HWC", "CHW", "float32", (224, 224, 3)),
        ("HWC", "CHW", "float32", (360, 640, 4)),
        ("HWC", "CHW", "float32", (1080, 1920, 3)),
        ("CHW", "HWC", "uint8", (3, 480, 640)),
        ("CHW", "HWC", "float32", (3, 224, 224)),
        ("LC", "CL", "int16", (48000, 2)),
        ("NCHW", "NHWC", "float32", (1, 64, 56, 56)),
        ("NCHW", "NHWC", "float32", (4, 256, 14, 14)),
        ("NHWC", "NCHW", "float32", (2, 56, 56, 64)),
        ("NHWC", "NCHW", "float16", (4, 28, 28, 128)),
    ]:
        name = f"{source} to {target} {dtype} {'×'.join(map(str, shape))}"
        yield Case(name, kw.convert_layout, (data(dtype, *shape), source, target))
    for n in (100, 400, 700):
        a = data("float32", n, n)
        yield Case(f"a + b.T float32 {n}×{n}", kw.add, (a, a.copy().T))
    for n in (1000, 30_000, 300_000):
        yield Case(
            f"points × scale float32 {n}×3",
            kw.multiply,
            (data("float32", n, 3), data("float32", 3)),
        )
    mean, gain = data("float32", 3), data("float32", 3)
    normalise = kw.jit(
        lambda x: kw.convert_layout((x.astype("float32") - mean) * gain, "HWC", "CHW")
    )
    restore = kw.jit(
        lambda x: kw.convert_layout(kw.clamp(x * 2, 0, 255).astype("uint8"), "CHW", "HWC")
    )
    activate = kw.jit(lambda x: kw.convert_layout(kw.relu(x * 0.5 + 1), "NCHW", "NHWC"))
    for h, w in [(224, 224), (480, 640)]:
        yield Case(f"jit normalise {h}×{w}×3", normalise, (data("uint8", h, w, 3),))
        yield Case(f"jit to image 3×{h}×{w}", restore, (data("float32", 3, h, w),))
    for c, n in [(128, 14), (64, 56)]:
        yield Case(f"jit ReLU to NHWC 1×{c}×{n}×{n}", activate, (data("float32", 1, c, n, n),))


class Yardstick:
    """Times every candidate, in a new order each round, on arrays of its own."""

    def __init__(self, case: Case) -> None:
        (stage,) = case.function.steps(case.arguments, ())
        task = stage.task
        values = stage.values or tuning_arrays.synthetic_inputs(task)
        self._operands = tuning_arrays.OperandCopies(
            task, values, with_output=not task.allocates
        ).operands
        field = candidates.list_candidates(task.op, task.problem, settings.current())
        self._runners = {c.name: runners.runner(task, c) for c in field if not c.rejected}
        self._rounds: list[dict[Name, float]] = []
        self._order = random.Random(0)

    def _turn(self, name: Name) -> float:
        run, times = self._runners[name], []
        end = time.perf_counter() + TURN
        while len(times) < 2 or time.perf_counter() < end:
            start = time.perf_counter()
            run(*self._operands)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def add_round(self) -> None:
        names = self._order.sample(list(self._runners), len(self._runners))
        self._rounds.append({name: self._turn(name) for name in names})

    def excess(self, rounds: slice = slice(None)) -> dict[Name, float]:
        """By what share each is slower than the best."""
        chosen = self._rounds[rounds]
        seconds = {name: statistics.median(r[name] for r in chosen) for name in self._runners}
        return {name: each / min(seconds.values()) - 1 for name, each in seconds.items()}


def winner(report: Any) -> Name:
    (step,) = report.steps
    return step.kernel.identifier, step.threads


class Result(NamedTuple):
    candidates: int
    untuned: float
    tuned: float
    winners: int
    spread: float  # between the best and the worst of the winners
    noise: float  # how far the best of half the yardstick's rounds is behind in the other half


def study(case: Case) -> Result:
    record_files.clear()
    untuned = winner(kw.explain(case.function, *case.arguments))
    yardstick, winners = Yardstick(case), []
    for _ in range(TUNINGS):
        winners.append(winner(kw.tune(case.function, *case.arguments)))
        for _ in range(ROUNDS_PER_TUNING):
            yardstick.add_round()
    excess = yardstick.excess()
    assert len(excess) >= LEAST_CANDIDATES, case.name
    slowdowns = [1 + excess[name] for name in winners]
    even, odd = yardstick.excess(slice(0, None, 2)), yardstick.excess(slice(1, None, 2))
    spread, noise = max(slowdowns) / min(slowdowns) - 1, odd[min(even, key=even.__getitem__)]
    return Result(
        len(excess), excess[untuned], excess[winners[0]], len(set(winners)), spread, noise
    )


def main() -> None:
    print("\n### Tuning\n\n| Problem | Candidates | Untuned | Tuned | Winners | Their spread |")
    print("|---|--:|--:|--:|--:|--:|")
    results = []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, KERNELWISE_CACHE_DIR=folder),
    ):
        for case in cases():
            results.append(r := study(case))
            cells = (
                f"{r.candidates} | {r.untuned:.1%} | {r.tuned:.1%} | {r.winners} | {r.spread:.1%}"
            )
            print(f"| {case.name} | {cells} |", flush=True)
    record_files.forget()
    print()
    for label, field in [
        ("Untuned", "untuned"),
        ("Tuned", "tuned"),
        ("Yardstick against itself", "noise"),
    ]:
        values = [getattr(result, field) for result in results]
        mean, median = statistics.fmean(values), statistics.median(values)
        print(f"- {label}: mean {mean:.1%}, median {median:.1%}, worst {max(values):.1%}.")
    steady = sum(result.spread <= MARGIN for result in results)
    print(
        f"- Over {TUNINGS} tunings the winners stayed within {MARGIN:.0%} of each other "
        f"on {steady} of {len(results)} problems."
    )


if __name__ == "__main__":
    main()
