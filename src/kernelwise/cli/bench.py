"""`kernelwise bench` times some typical calls against NumPy."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from kernelwise.cli.output import JsonFlag, print_json, print_table
from kernelwise.core.errors import KernelError
from kernelwise.dispatch.explain import explain
from kernelwise.dispatch.reports.tables import duration
from kernelwise.frontends.numpy.traced_function import TracedFunction
from kernelwise.functions import elementwise, layout
from kernelwise.tuning.measure.machine_limits import call_times

_ROUNDS = 3
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)

Function = Callable[..., Any]


def _chain(a: Any, b: Any, c: Any) -> Any:
    return (a - b) * c + a * a - b / c


def _normalised(image: Any) -> Any:
    return ((image.astype(np.float32) / 255 - _MEAN) / _STD).transpose(2, 0, 1).copy()


def _cases() -> Iterator[tuple[str, Function, Function, tuple[Any, ...]]]:
    draw = np.random.default_rng(0)
    a, b, c = draw.random((3, 1024, 1024), np.float32) + 0.5
    image = draw.integers(0, 256, (1080, 1920, 3), np.uint8)
    yield "add, 1 Mi float32", elementwise.add, np.add, (a, b)
    yield "add, 1 Mi float16", elementwise.add, np.add, (a.astype("f2"), b.astype("f2"))
    yield "exp, 1 Mi float32", elementwise.exp, np.exp, (a,)
    yield "a + b.T, 1024 x 1024", elementwise.add, np.add, (a, b.T)
    yield "fused (a-b)*c + a*a - b/c", TracedFunction(_chain), _chain, (a, b, c)
    batch = draw.random((8, 64, 56, 56), np.float32)
    yield (
        "NCHW to NHWC, 8 x 64 x 56 x 56",
        layout.permute,
        lambda x, axes: x.transpose(axes).copy(),
        (batch, (0, 2, 3, 1)),
    )
    yield "1080p uint8 HWC to normalised CHW", TracedFunction(_normalised), _normalised, (image,)


def _measure(
    name: str, ours: Function, theirs: Function, arguments: tuple[Any, ...]
) -> dict[str, Any]:
    if not np.allclose(ours(*arguments), theirs(*arguments), rtol=1e-4, atol=0):
        raise KernelError(f"{name}: the result differs from NumPy's")
    calls = partial(ours, *arguments), partial(theirs, *arguments)
    rounds = [[min(call_times(call)) for call in calls] for _ in range(_ROUNDS)]
    seconds, numpy_seconds = map(statistics.median, zip(*rounds, strict=True))
    kernel = explain(ours, *arguments).steps[0].kernel
    return {
        "case": name,
        "kernel": kernel.identifier,
        "seconds": seconds,
        "numpy_seconds": numpy_seconds,
        "speedup": numpy_seconds / seconds,
    }


def bench(as_json: JsonFlag = False) -> None:
    """Time some typical calls against NumPy, after checking that the results agree."""
    results = [_measure(*case) for case in _cases()]
    if as_json:
        print_json(results)
        return
    rows = [
        (r["case"], duration(r["seconds"]), duration(r["numpy_seconds"]), f"{r['speedup']:.1f}x")
        for r in results
    ]
    print_table(["case", "kernelwise", "NumPy", "speed-up"], rows)
