"""The CUDA kernels against CuPy, PyTorch and a copy within the GPU. It needs all three.

Contenders allocate their results, take turns, and are timed by events on the default stream.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch
import torch.nn.functional as F
from harness import OURS, Call, duration

import kernelwise as kw

TURN_SECONDS = 0.02


class Case(NamedTuple):
    """Each peer is given the `arrays` as its own, and gives a result in our axis order."""

    name: str
    ours: Callable[..., Any]
    arrays: tuple[np.ndarray, ...]
    peers: dict[str, Callable[..., Any]]
    tolerance: float = 0  # relative to the result's scale
    options: dict[str, Any] = {}  # noqa: RUF012


class Result(NamedTuple):
    name: str
    kernel: str
    seconds: dict[str, float]
    copy_seconds: float  # for as many bytes as the case reads and writes

    @property
    def best_peer(self) -> str:
        return min((name for name in self.seconds if name != OURS), key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.best_peer] / self.seconds[OURS]

    @property
    def share_of_copy(self) -> float:
        return self.copy_seconds / self.seconds[OURS]


def cut(scale: int, *shape: int) -> tuple[int, ...]:
    """Shrinks a shape. Short axes stay as they are, because they decide which kernel runs."""
    return tuple(max(min(extent, 8), extent // scale) for extent in shape)


def values(*shape: int, dtype: Any = "f4", seed: int = 0) -> np.ndarray:
    size = int(np.prod(shape))
    pattern = np.random.default_rng(seed).uniform(0.5, 2, min(size, 1_000_003))
    return np.resize((pattern * (100 if dtype == "u1" else 1)).astype(dtype), shape)


def several(count: int, *shape: int, dtype: Any = "f4") -> tuple[np.ndarray, ...]:
    return tuple(values(*shape, dtype=dtype, seed=seed) for seed in range(count))


def in_both(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {"CuPy": function, "PyTorch": function}


def contiguous(scale: int) -> Iterator[Case]:
    (size,) = cut(scale, 1 << 26)
    for name, dtype in [("add", "f4"), ("add", "f2"), ("multiply", "f8"), ("maximum", "f4")]:
        peers = {"CuPy": getattr(cupy, name), "PyTorch": getattr(torch, name)}
        yield Case(
            f"{np.dtype(dtype)} {name}", getattr(kw, name), several(2, size, dtype=dtype), peers
        )
    for name in ("exp", "tanh"):
        peers = {"CuPy": getattr(cupy, name), "PyTorch": getattr(torch, name)}
        yield Case(f"float32 {name}", getattr(kw, name), several(1, size), peers, 1e-6)


def permutation(shape: tuple[int, ...], axes: tuple[int, ...], dtype: str) -> Case:
    peers = {
        "CuPy": lambda x: cupy.ascontiguousarray(x.transpose(axes)),
        "PyTorch": lambda x: x.permute(axes).contiguous(),
    }
    name = f"{np.dtype(dtype)} {'×'.join(map(str, shape))} to {axes}"
    return Case(name, kw.permute, (values(*shape, dtype=dtype),), peers, options={"axes": axes})


def channel_orders(scale: int) -> Iterator[Case]:
    for batch, channels, side, dtype in [
        (256, 64, 56, "f4"),
        (256, 3, 224, "f4"),
        (512, 256, 28, "f2"),
    ]:
        batch, channels, side = cut(scale, batch, channels, side)
        yield permutation((batch, channels, side, side), (0, 2, 3, 1), dtype)
        yield permutation((batch, side, side, channels), (0, 3, 1, 2), dtype)


def chain(a: Any, b: Any, c: Any) -> Any:
    return (a - b) * c + a * a - b / c


def strided_and_fused(scale: int) -> Iterator[Case]:
    (side,), video = cut(scale, 8192), cut(scale, 16, 1080, 1920, 3)
    for name, function, arrays in [
        ("a + b.T", lambda a, b: a + b.T, several(2, side, side)),
        ("a[::2] + b[::2]", lambda a, b: a[::2] + b[::2], several(2, side * side)),
        (
            "frames minus a mean of 3",
            lambda a, b: a - b,
            (values(*video), values(3)),
        ),
        (
            "a bias on 7×7 maps",
            lambda a, b: a + b,
            (values(*cut(scale, 1024, 512, 7, 7)), values(*cut(scale, 512, 1, 1))),
        ),
    ]:
        yield Case(name, kw.jit(function), arrays, in_both(function))
    peers = in_both(chain) | {"CuPy fused": cupy.fuse()(chain)}
    yield Case("(a-b)*c + a*a - b/c", kw.jit(chain), several(3, side * side // 2), peers, 1e-6)

    def normalised(x: Any, mean: Any, std: Any) -> Any:
        return (x.astype(np.float32) / 255 - mean) / std

    fused, first = cupy.fuse()(normalised), (0, 3, 1, 2)
    peers = {
        "CuPy fused": lambda *arrays: cupy.ascontiguousarray(fused(*arrays).transpose(first)),
        "PyTorch": lambda x, mean, std: ((x / 255 - mean) / std).permute(first).contiguous(),
    }
    prepare = kw.jit(lambda *arrays: kw.permute(normalised(*arrays), first))
    arrays = (values(*video, dtype="u1"), *several(2, 3))
    yield Case("uint8 NHWC to normalised NCHW", prepare, arrays, peers, 1e-6)
    yield permutation((side, side), (1, 0), "f4")
    yield permutation(video, first, "u1")
    yield permutation(cut(scale, 48, 30, 28, 36, 20), (3, 0, 4, 2, 1), "f4")


def convolutions(scale: int) -> Iterator[Case]:
    """Those of ResNet-18 and one of MobileNetV2, beside PyTorch in the same layout."""
    for inputs, outputs, side, window, stride, groups in [
        (3, 64, 224, 7, 2, 1),
        (64, 64, 56, 3, 1, 1),
        (128, 256, 28, 3, 2, 1),
        (128, 256, 28, 1, 2, 1),
        (512, 512, 7, 3, 1, 1),
        (144, 144, 56, 3, 1, 144),
    ]:
        batch, inputs, outputs, side, groups = cut(scale, 32, inputs, outputs, side, groups)
        weight = values(outputs, inputs // groups, window, window) - 1.25
        options = {"stride": stride, "padding": window // 2, "groups": groups}
        name = f"{inputs}→{outputs} at {side}², {window}×{window}/{stride}, groups {groups}"
        arrays = (values(batch, inputs, side, side), weight)
        peers = {"PyTorch": partial(F.conv2d, **options)}
        yield Case(f"{name}, NCHW", kw.conv, arrays, peers, 1e-4, options)

        def channels_last(x: Any, weight: Any, options: Any = options) -> Any:
            return F.conv2d(x.permute(0, 3, 1, 2), weight, **options).permute(0, 2, 3, 1)

        last = np.ascontiguousarray(weight.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        arrays, options = (values(batch, side, side, inputs), last), options | {"layout": "NHWC"}
        yield Case(f"{name}, NHWC", kw.conv, arrays, {"PyTorch": channels_last}, 1e-4, options)


def others(scale: int) -> Iterator[Case]:
    rows = several(1, *cut(scale, 32768, 1024))
    for axis in (0, 1):
        peers = in_both(lambda x, axis=axis: x.sum(axis))
        yield Case(f"sum over axis {axis}", kw.sum, rows, peers, 1e-5, {"axis": axis})
    yield Case("softmax", kw.softmax, rows, {"PyTorch": partial(torch.softmax, dim=-1)}, 1e-5)
    peers = {"PyTorch": lambda x: F.layer_norm(x, x.shape[-1:])}
    yield Case("layer_norm", kw.layer_norm, rows, peers, 1e-5)
    options, maps = {"stride": 2, "padding": 1}, several(1, *cut(scale, 32, 64, 112, 112))
    peers = {"PyTorch": lambda x: F.max_pool2d(x, 3, **options)}
    yield Case("max_pool", kw.max_pool, maps, peers, options=options | {"size": 3})
    (side,) = cut(scale, 4096)
    yield Case("matmul", kw.matmul, several(2, side, side), in_both(lambda a, b: a @ b), 1e-5)
    yield Case("add of 8 elements", kw.add, several(2, 8), in_both(lambda a, b: a + b))


def elapsed(call: Call, calls: int) -> float:
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    for _ in range(calls):
        call()
    stop.record()
    stop.synchronize()
    return cupy.cuda.get_elapsed_time(start, stop) * 1e-3 / calls


def interleaved(calls: dict[str, Call], rounds: int, turn: float) -> dict[str, float]:
    counts = {name: max(3, int(turn / elapsed(call, 3))) for name, call in calls.items()}
    times = [
        {name: elapsed(call, counts[name]) for name, call in calls.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(each[name] for each in times) for name in calls}


def measure(case: Case, rounds: int, turn: float) -> Result:
    tensors = [torch.from_numpy(array).cuda() for array in case.arrays]
    arrays = [cupy.from_dlpack(tensor) for tensor in tensors]
    steps = kw.tune(case.ours, *arrays, **case.options).steps
    calls = {OURS: partial(case.ours, *arrays, **case.options)}
    for name, peer in case.peers.items():
        calls[name] = partial(peer, *(tensors if name == "PyTorch" else arrays))
    ours = calls[OURS]()
    for name in case.peers:
        theirs = cupy.from_dlpack(calls[name]()).astype(np.float64)
        error = float(abs(ours - theirs).max() / abs(theirs).max())
        if ours.shape != theirs.shape or not error <= case.tolerance:
            raise AssertionError(f"{case.name}: {OURS} and {name} differ by {error:.3g}")

    half = int(sum(step.bytes for step in steps)) // 2
    source, target = cupy.zeros(half, np.uint8), cupy.empty(half, np.uint8)
    copy = partial(target.data.copy_from_device_async, source.data, half)
    seconds = interleaved(calls | {"copy": copy}, rounds, turn)
    kernel = " + ".join(f"`{step.kernel.label}`" for step in steps)
    kernel += "" if all(step.measured for step in steps) else ", untuned"
    return Result(case.name, kernel, seconds, seconds.pop("copy"))


class Tables:
    """Prints the results. A case that fails or runs out of time gives None, and the rest go on."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._deadline = arguments, time.monotonic() + arguments.seconds
        self.complete = True

    def _row(self, names: list[str], figures: list[str]) -> None:
        shown = ["emulated"] * len(figures) if self._arguments.emulated else figures
        print(f"| {' | '.join(names + shown)} |", flush=True)

    def _missing(self, case: Case, reason: str) -> None:
        self.complete = False
        self._row([case.name, reason, *["unavailable"] * 4], [])

    def _measured(self, case: Case) -> Result | None:
        if time.monotonic() > self._deadline:
            return self._missing(case, "no time was left")
        try:
            turn = 0 if self._arguments.emulated else TURN_SECONDS
            result = measure(case, self._arguments.rounds, turn)
        except Exception as error:
            traceback.print_exc()
            return self._missing(case, f"failed with {type(error).__name__}")
        peer = f"{result.best_peer} {duration(result.seconds[result.best_peer])}"
        ours, share = duration(result.seconds[OURS]), f"{result.share_of_copy:.0%}"
        self._row([result.name, result.kernel], [ours, share, peer, f"{result.ratio:.2f}×"])
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
        return result

    def run(self, title: str, cases: Callable[[int], Iterator[Case]]) -> list[Result | None]:
        print(
            f"\n### {title}\n\n| Case | Kernel | {OURS} | Of a copy's speed | Best peer | Ratio |"
        )
        print("|---|---|--:|--:|--:|--:|")
        chosen = islice(cases(self._arguments.shrink), self._arguments.first)
        return [*map(self._measured, chosen)]

    def validation_result(
        self, what: str, results: list[Result | None], figure: str, target: float
    ) -> None:
        names = [what, f"{target:.2f}"]
        if None in results:
            self._row([*names, "unavailable", "unavailable", "cases are missing"], [])
            return
        figures = [getattr(result, figure) for result in results]
        mean = statistics.geometric_mean(figures)
        self._row(
            names, [f"{mean:.2f}", f"{min(figures):.2f}", "met" if mean >= target else "missed"]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divide each axis, for a small GPU")
    parser.add_argument("--first", type=int, help="run only so many cases of each table")
    parser.add_argument("--budget", type=float, default=6, help="to tune each case")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this")
    parser.add_argument("--emulated", action="store_true", help="show no figure: it is not a GPU")
    arguments = parser.parse_args()
    # Plain float32 throughout, and cuDNN's best algorithm for each case.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    kw.set_config(budget=arguments.budget)
    print(
        "Emulated, with stand-ins for CuPy and PyTorch. No GPU ran this, so there are no figures."
        if arguments.emulated
        else f"{torch.cuda.get_device_name()}; CuPy {cupy.__version__}; PyTorch {torch.__version__}"
    )

    tables = Tables(arguments)
    plain = tables.run("Contiguous elementwise", contiguous)
    layouts = tables.run("NCHW and NHWC", channel_orders)
    mixed = tables.run("Strided, fused and permuted", strided_and_fused)
    convolved = tables.run("Convolution", convolutions)
    tables.run("Others", others)
    print("\n### Targets\n\n| | Target | Geometric mean | Worst | |\n|---|--:|--:|--:|---|")
    tables.validation_result("Contiguous elementwise, of a copy", plain, "share_of_copy", 0.9)
    tables.validation_result("NCHW and NHWC, of a copy", layouts, "share_of_copy", 0.8)
    tables.validation_result(
        "Strided, fused and layout, of the better peer", layouts + mixed, "ratio", 1.3
    )
    tables.validation_result("Convolution, of PyTorch", convolved, "ratio", 0.5)
    sys.exit(not tables.complete)


if __name__ == "__main__":
    main()
