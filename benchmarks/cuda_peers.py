"""The CUDA kernels against CuPy, PyTorch and a copy within the GPU. It needs all three.

Contenders allocate their results, take turns, and are timed by events on the default stream.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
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


def values(*shape: int, dtype: Any = "f4", seed: int = 0) -> np.ndarray:
    size = int(np.prod(shape))
    pattern = np.random.default_rng(seed).uniform(0.5, 2, min(size, 1_000_003))
    return np.resize((pattern * (100 if dtype == "u1" else 1)).astype(dtype), shape)


def several(count: int, *shape: int, dtype: Any = "f4") -> tuple[np.ndarray, ...]:
    return tuple(values(*shape, dtype=dtype, seed=seed) for seed in range(count))


def in_both(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {"CuPy": function, "PyTorch": function}


def contiguous(scale: int) -> Iterator[Case]:
    size = (1 << 26) // scale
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
        batch = max(1, batch // scale)
        yield permutation((batch, channels, side, side), (0, 2, 3, 1), dtype)
        yield permutation((batch, side, side, channels), (0, 3, 1, 2), dtype)


def chain(a: Any, b: Any, c: Any) -> Any:
    return (a - b) * c + a * a - b / c


def strided_and_fused(scale: int) -> Iterator[Case]:
    side, frames = 8192 // scale, max(1, 16 // scale)
    for name, function, arrays in [
        ("a + b.T", lambda a, b: a + b.T, several(2, side, side)),
        ("a[::2] + b[::2]", lambda a, b: a[::2] + b[::2], several(2, side * side)),
        (
            "frames minus a mean of 3",
            lambda a, b: a - b,
            (values(frames, 1080, 1920, 3), values(3)),
        ),
        (
            "a bias on 7×7 maps",
            lambda a, b: a + b,
            (values(side // 8, 512, 7, 7), values(512, 1, 1)),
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
    arrays = (values(frames, 1080, 1920, 3, dtype="u1"), *several(2, 3))
    yield Case("uint8 NHWC to normalised NCHW", prepare, arrays, peers, 1e-6)
    yield permutation((side, side), (1, 0), "f4")
    yield permutation((frames, 1080, 1920, 3), first, "u1")
    yield permutation((max(1, 48 // scale), 30, 28, 36, 20), (3, 0, 4, 2, 1), "f4")


def convolutions(scale: int) -> Iterator[Case]:
    """Those of ResNet-18 and one of MobileNetV2, beside PyTorch in the same layout."""
    batch = max(1, 32 // scale)
    for inputs, outputs, side, window, stride, groups in [
        (3, 64, 224, 7, 2, 1),
        (64, 64, 56, 3, 1, 1),
        (128, 256, 28, 3, 2, 1),
        (128, 256, 28, 1, 2, 1),
        (512, 512, 7, 3, 1, 1),
        (144, 144, 56, 3, 1, 144),
    ]:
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
    rows = several(1, 32768 // scale, 1024)
    for axis in (0, 1):
        peers = in_both(lambda x, axis=axis: x.sum(axis))
        yield Case(f"sum over axis {axis}", kw.sum, rows, peers, 1e-5, {"axis": axis})
    yield Case("softmax", kw.softmax, rows, {"PyTorch": partial(torch.softmax, dim=-1)}, 1e-5)
    yield Case(
        "layer_norm", kw.layer_norm, rows, {"PyTorch": lambda x: F.layer_norm(x, (1024,))}, 1e-5
    )
    options, maps = {"stride": 2, "padding": 1}, several(1, max(1, 32 // scale), 64, 112, 112)
    peers = {"PyTorch": lambda x: F.max_pool2d(x, 3, **options)}
    yield Case("max_pool", kw.max_pool, maps, peers, options=options | {"size": 3})
    side = 4096 // scale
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


def interleaved(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    counts = {name: max(3, int(TURN_SECONDS / elapsed(call, 3))) for name, call in calls.items()}
    times = [
        {name: elapsed(call, counts[name]) for name, call in calls.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(each[name] for each in times) for name in calls}


def measure(case: Case, rounds: int) -> Result:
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
    seconds = interleaved(calls | {"copy": copy}, rounds)
    kernel = " + ".join(step.kernel.label for step in steps)
    return Result(case.name, kernel, seconds, seconds.pop("copy"))


def table(title: str, cases: Iterator[Case], rounds: int) -> list[Result]:
    print(f"\n### {title}\n\n| Case | Kernel | {OURS} | Of a copy's speed | Best peer | Ratio |")
    print("|---|---|--:|--:|--:|--:|")
    results = []
    for case in cases:
        results.append(result := measure(case, rounds))
        peer = f"{result.best_peer} {duration(result.seconds[result.best_peer])}"
        cells = [result.name, f"`{result.kernel}`", duration(result.seconds[OURS])]
        cells += [f"{result.share_of_copy:.0%}", peer, f"{result.ratio:.2f}×"]
        print(f"| {' | '.join(cells)} |", flush=True)
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
    return results


def verdict(what: str, figures: list[float], target: float) -> str:
    mean = statistics.geometric_mean(figures)
    met = "met" if mean >= target else "missed"
    return f"| {what} | {target:.2f} | {mean:.2f} | {min(figures):.2f} | {met} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, for a small GPU")
    arguments = parser.parse_args()
    rounds, scale = arguments.rounds, arguments.shrink
    # Plain float32 throughout, and cuDNN's best algorithm for each case.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    kw.set_config(budget=4)
    print(f"{torch.cuda.get_device_name()}; CuPy {cupy.__version__}; PyTorch {torch.__version__}")

    plain = table("Contiguous elementwise", contiguous(scale), rounds)
    layouts = table("NCHW and NHWC", channel_orders(scale), rounds)
    mixed = table("Strided, fused and permuted", strided_and_fused(scale), rounds)
    convolved = table("Convolution", convolutions(scale), rounds)
    table("Others", others(scale), rounds)
    print("\n### Targets\n\n| | Target | Geometric mean | Worst | |\n|---|--:|--:|--:|---|")
    print(verdict("Contiguous elementwise, of a copy", [r.share_of_copy for r in plain], 0.9))
    print(verdict("NCHW and NHWC, of a copy", [r.share_of_copy for r in layouts], 0.8))
    print(
        verdict(
            "Strided, fused and layout, of the better peer", [r.ratio for r in layouts + mixed], 1.3
        )
    )
    print(verdict("Convolution, of PyTorch", [r.ratio for r in convolved], 0.5))


if __name__ == "__main__":
    main()
