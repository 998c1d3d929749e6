"""Plans for 64 threads: each large step has enough pieces, and gives the result that one does."""

import sys
from pathlib import Path

import numpy as np
import pytest

import kernelwise as kw

from support import ordinary

sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
import schedule

LARGE_SECONDS = 4e-4


def whole(*shape):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(len(shape)).integers(-2, 3, shape).astype("f4")


def layer(inputs, outputs, sides, window, stride=1, groups=1, layout="NHWC", constant=True):
    weight = whole(outputs, inputs // groups, *[window] * len(sides))
    options = {"stride": stride, "padding": window // 2, "groups": groups, "layout": layout}
    x = whole(1, *sides, inputs) if layout[-1] == "C" else whole(1, inputs, *sides)

    def conv(x):
        return kw.conv(x, weight, **options)

    return kw.jit(conv) if constant else conv, x


def times_weight(rows, depth, columns):
    weight = whole(depth, columns)
    return kw.jit(lambda x: x @ weight), whole(rows, depth)


CALLS = {
    "add": lambda: (kw.add, whole(3, 1 << 21), whole(1 << 21)),
    "transpose": lambda: (kw.permute, whole(2000, 3000), (1, 0)),
    "planes": lambda: (kw.permute, whole(1080, 1920, 3), (2, 0, 1)),
    "sum of all": lambda: (kw.sum, whole(1 << 23)),
    "sum of columns": lambda: (kw.sum, whole(40000, 200), 0),
    "softmax": lambda: (kw.softmax, ordinary((12, 384, 384))),
    "attention": lambda: (kw.attention, *[ordinary((1, 12, 256, 64))] * 3),
    "square product": lambda: (kw.matmul, whole(700, 700), whole(700, 700)),
    "long product": lambda: (kw.matmul, whole(40, 30000), whole(30000, 40)),
    "matrix by vector": lambda: (kw.matmul, whole(4096, 2048), whole(2048)),
    "token by weight": lambda: times_weight(1, 2048, 4096),
    "prompt by weight": lambda: times_weight(128, 768, 768),
    "first layer": lambda: layer(3, 64, (224, 224), 7, 2, layout="NCHW"),
    "3×3 at 56": lambda: layer(64, 64, (56, 56), 3),
    "3×3 at 14": lambda: layer(256, 256, (14, 14), 3),
    "3×3 into few": lambda: layer(96, 24, (80, 80), 3),
    "3×3 at 7, eager": lambda: layer(512, 512, (7, 7), 3, constant=False),
    "3×3 at 14, channels first": lambda: layer(256, 256, (14, 14), 3, 1, 1, "NCHW", False),
    "strided at 14": lambda: layer(256, 512, (14, 14), 3, 2),
    "pointwise at 7": lambda: layer(2048, 512, (7, 7), 1),
    "pointwise at 14": lambda: layer(1024, 256, (14, 14), 1),
    "groups": lambda: layer(1024, 1024, (14, 14), 3, groups=128),
    "depthwise": lambda: layer(1536, 1536, (14, 14), 7, groups=1536),
    "one axis": lambda: layer(256, 256, (400,), 7, layout="NLC"),
    "pooling": lambda: (kw.max_pool, whole(1, 20, 640, 640), 3),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_large_step_keeps_64_threads_busy(name, simd):
    function, *arguments = CALLS[name]()
    launches = schedule.simulate(64, function, *arguments)
    main = max(launches, key=lambda launch: launch.serial)
    assert main.serial > LARGE_SECONDS / 4
    for launch in (each for each in launches if each is main or each.serial > LARGE_SECONDS):
        assert launch.threads >= (32 if launch.serial > LARGE_SECONDS else 16), launch
        assert launch.balance >= 0.6, launch
        assert launch.chunks <= 17 * launch.threads, launch
    with schedule.cores(64):
        shared = function(*arguments)
    with schedule.cores(1):
        alone = function(*arguments)
    np.testing.assert_allclose(shared, alone, rtol=0, atol=1e-5 * abs(alone).max())
