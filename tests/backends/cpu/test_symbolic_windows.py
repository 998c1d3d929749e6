"""One program of each pooling or depthwise kernel serves every batch and every image size."""

import float64_references as exact
import numpy as np
import pytest
from onnx_graphs import model_of, node
from sampling import sweep
from size_streams import general_programs, guarded, make_sizes_symbolic, random_sizes

import kernelwise as kw
from kernelwise.backends.cpu.common.declare import target

from support import assert_same, assert_sums, ordinary

KERNELS = [
    ("simd_sliding", "NHWC"),
    ("simd_planes", "NCHW"),
    *(
        (f"simd_stencil {along}", layout)
        for along in ("channels", "width")
        for layout in ("NCHW", "NHWC")
    ),
]
CHANNELS = 19


def images(example, layout, channels=CHANNELS):
    """Yield each image in NCHW, and in the layout between unreadable pages."""
    drawn = random_sizes(10, 2, choices=(2, 3, 4, 5, 7, 9, 13, 17, 33))
    for n, extents in enumerate([(example, example), (2, 2), *drawn, (2, 1201), (1201, 3)]):
        x = np.rint(ordinary((2 + n % 3, channels, *extents), seed=n) * 4)  # sums are exact
        yield x, guarded(in_layout(x, layout), n)


def in_layout(x, layout):
    return np.einsum(f"NCHW->{layout}", x)


def one_program(op, kernel, layout):
    if " " in kernel:
        name, along = kernel.split()
        kernel = kw.KernelKey(op, name, params={"vectors": along})
    if kernel == "simd_planes" and target().isa.vector_bytes < 32:
        pytest.skip("the CPU has no masked loads")
    axes = [axis for axis, letter in enumerate(layout) if letter != "C"]
    return general_programs(kernel=kernel, varying={0: axes})


@pytest.mark.parametrize(("kernel", "layout"), KERNELS)
@pytest.mark.parametrize(
    ("window", "stride", "example", "channels"),
    [(3, (1, 1), 2, CHANNELS), (5, (2, 2), 40, CHANNELS), (3, (2, 1), 40, 3)],
)
def test_depthwise(four_cores, kernel, layout, window, stride, example, channels):
    weight = np.rint(ordinary((channels, 1, window, window), seed=1) * 2)
    bias, padding = np.rint(ordinary(channels, seed=2) * 9), [(window // 2,) * 2] * 2
    options = {"stride": stride, "padding": padding, "groups": channels, "layout": layout}
    with one_program("conv", kernel, layout):
        for x, given in images(example, layout, channels):
            expected = (
                exact.conv(x, weight, stride, padding, [1, 1], channels) + bias[:, None, None]
            )
            result = kw.conv(given, weight, bias, **options)
            np.testing.assert_array_equal(result, in_layout(expected, layout))


# size, stride, padding, ceil_mode, count_include_pad
POOLS = [
    (2, 2, 0, False, True),
    (3, 2, 1, True, True),
    (3, 2, 1, False, False),
]


@sweep(1 / 3, per=lambda kernel, **_: kernel)
@pytest.mark.parametrize(
    ("kernel", "layout", "pool"),
    [(*kernel, pool) for kernel in KERNELS for pool in POOLS]
    + [("simd_fold", layout, POOLS[0]) for layout in ("NCHW", "NHWC")],
)
@pytest.mark.parametrize(("op", "example"), [("max_pool", 4), ("avg_pool", 40)])
def test_pooling(four_cores, kernel, layout, pool, op, example):
    size, stride, padding, ceil_mode, counts = pool
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode, "layout": layout}
    options |= {"count_include_pad": counts} if op == "avg_pool" else {}
    window = [size] * 2, [stride] * 2, [(padding, padding)] * 2
    with one_program(op, kernel, layout):
        for x, given in images(example, layout):
            expected = in_layout(exact.pool(op, x, *window, ceil_mode, None, counts), layout)
            assert_sums(getattr(kw, op)(given, size, **options), expected, 0, 0, "f4")


@pytest.mark.parametrize(("kernel", "layout"), KERNELS)
def test_nothing_is_written_beyond_a_small_output(kernel, layout):
    with one_program("max_pool", kernel, layout), pytest.MonkeyPatch.context() as patch:
        axes = [axis for axis, letter in enumerate(layout) if letter != "C"]
        make_sizes_symbolic(patch, {0: axes, 2: axes})
        for n, (x, given) in enumerate(images(40, layout)):
            out = guarded(np.zeros_like(given), n)
            kw.max_pool(given, 3, out=out, stride=1, padding="same", layout=layout)
            expected = exact.pool("max_pool", x, [3, 3], [1, 1], [(1, 1)] * 2, False)
            np.testing.assert_array_equal(out, in_layout(expected, layout))


@pytest.mark.parametrize("example", [2, 40])
def test_blocks_of_channels(example):
    blocked, varying = "NCHW8c", {0: [0, 2, 3]}
    with general_programs(at_most=3, varying=varying):
        for x, given in images(example, "NCHW"):
            blocks = kw.convert_layout(given, "NCHW", blocked)
            padded = np.pad(x, [(0, 0), (0, -CHANNELS % 8), (0, 0), (0, 0)])
            assert_same(blocks, np.moveaxis(padded.reshape(len(x), -1, 8, *x.shape[2:]), 2, -1))
            pooled = kw.max_pool(guarded(blocks), 3, stride=1, padding=1, layout=blocked)
            result = kw.convert_layout(pooled, blocked, "NHWC", channels=CHANNELS)
            expected = exact.pool("max_pool", x, [3, 3], [1, 1], [(1, 1)] * 2, False)
            np.testing.assert_array_equal(result, in_layout(expected, "NHWC"))


@pytest.mark.parametrize(("kernel", "layout"), KERNELS)
def test_a_residual_is_not_read_beyond_a_small_output(kernel, layout):
    weight = np.rint(ordinary((CHANNELS, 1, 3, 3), seed=1) * 2)
    nodes = [
        node("Transpose", ["x"], ["planes"], perm=[layout.index(letter) for letter in "NCHW"]),
        node("Conv", ["planes", "weight"], ["conv"], pads=[1] * 4, group=CHANNELS),
        node("Add", ["conv", "planes"], ["sum"]),
        node("Transpose", ["sum"], ["y"], perm=["NCHW".index(letter) for letter in layout]),
    ]
    shape = [CHANNELS if letter == "C" else letter for letter in layout]
    fused = kw.load_onnx(model_of(nodes, {"x": shape}, {"weight": weight}))
    with one_program("conv", kernel, layout):
        for x, given in images(40, layout):
            expected = exact.conv(x, weight, [1, 1], [(1, 1)] * 2, [1, 1], CHANNELS) + x
            np.testing.assert_array_equal(fused(given), in_layout(expected, layout))
