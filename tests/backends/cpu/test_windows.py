"""Convolution and pooling: every kernel, in both layouts, against their definitions."""

import tracemalloc

import float64_references as exact
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sampling import examples, sweep

import kernelwise as kw
from kernelwise.backends.cpu.common.declare import target
from kernelwise.codegen.llvm import compiler
from kernelwise.codegen.targets import host_target

from support import (
    against_unreadable_page,
    assert_same,
    assert_sums,
    bfloat16,
    every_kernel,
    ordinary,
    sample,
    views,
)

DTYPES = st.sampled_from(["f4"] * 5 + ["f8", "f2", bfloat16])
# Channels in a group, in and out, and groups.
CHANNELS = st.sampled_from(
    [(1, 1, 1), (3, 20, 1), (17, 35, 1), (64, 8, 1), (1, 1, 19), (1, 1, 70), (1, 2, 3), (5, 3, 2)]
)
CHANNELS |= st.sampled_from([(2, 2, 9), (4, 4, 5), (8, 8, 3), (16, 16, 2), (37, 1, 1), (24, 6, 2)])


def in_layout(function, x, last, *args, **options):
    """Each kernel's result, channels first, for an x that is given channels first."""
    if not last:
        return every_kernel(function, x, *args, **options)
    layout = f"N{'DHW'[2 - x.ndim :]}C"
    results = every_kernel(function, np.moveaxis(x, 1, -1), *args, layout=layout, **options)
    return ((key, np.moveaxis(result, -1, 1)) for key, result in results)


def image(data, dtype, shape, last, values=ordinary):
    if data.draw(st.integers(0, 3)) == 0:
        return data.draw(views(np.dtype(dtype), shape, values))
    x = values(dtype=dtype, shape=shape)
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if last else x


def check_conv(name, x, weight, last, **options):
    reference = getattr(exact, name)
    expected = reference(x, weight, **options)
    bias = ordinary(expected.shape[1], x.dtype, 2)
    spread = bias.astype("f8").reshape(-1, *[1] * (x.ndim - 2))
    magnitude = reference(abs(x), abs(weight), **options) + abs(spread)
    terms = weight.size // expected.shape[1] + 2
    variants = set()
    for key, result in in_layout(getattr(kw, name), x, last, weight, bias, **options):
        assert_sums(result, expected + spread, magnitude, terms, x.dtype)
        variants.add(key.variant)
    return variants


@examples(80)
@given(st.data(), exact.window_options(), CHANNELS, DTYPES, st.booleans())
def test_conv(data, geometry, channels, dtype, last):
    (extents, window, options), (inputs, outputs, groups) = geometry, channels
    x = image(data, dtype, (data.draw(st.integers(1, 2)), inputs * groups, *extents), last)
    weight = image(data, dtype, (outputs * groups, inputs, *window), False)
    check_conv("conv", x, weight, last, groups=groups, **options)


@examples(30)
@given(st.data(), exact.window_options(), CHANNELS, DTYPES, st.booleans())
def test_conv_transpose(data, geometry, channels, dtype, last):
    (extents, window, options), (inputs, outputs, groups) = geometry, channels
    extents = [n // 2 + 1 for n in extents]
    extra = [data.draw(st.integers(0, stride - 1)) for stride in options["stride"]]
    assume(
        all(
            (n - 1) * s + (w - 1) * d + e >= sum(p)
            for n, w, e, s, p, d in zip(extents, window, extra, *options.values(), strict=True)
        )
    )
    x, weight = (
        image(data, dtype, (1, inputs * groups, *extents), last),
        ordinary((inputs * groups, outputs, *window), dtype),
    )
    check_conv("conv_transpose", x, weight, last, groups=groups, output_padding=extra, **options)


def three_by_three(stride):
    return {"stride": (stride, stride), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("size", "groups"), [(2, 11), (4, 7), (4, 64), (8, 5), (16, 3)])
def test_groups_that_fit_a_vector_slide_and_keep_to_themselves(four_cores, size, groups, stride):
    x = np.moveaxis(against_unreadable_page(ordinary((2, 9, 31, size * groups))), -1, 1)
    weight, options = ordinary((size * groups, size, 3, 3)), three_by_three(stride)
    variants = check_conv("conv", x, weight, True, groups=groups, **options)
    assert ("simd_sliding" in variants) == (4 * size <= target().isa.vector_bytes)
    x = x.copy(order="K")
    x[:, size + 1] = np.nan
    for _, result in in_layout(kw.conv, x, True, weight, groups=groups, **options):
        assert np.isnan(result).any(axis=(0, 2, 3)).tolist() == [
            n // size == 1 for n in range(size * groups)
        ]


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 1), (19, 2), (33, 3), (70, 4), (100, 7)])
def test_few_outputs_are_summed_along_the_inputs(four_cores, inputs, outputs):
    x, weight = ordinary((2, 13, 17, inputs)), abs(ordinary((outputs, inputs, 3, 3))) + 1
    options = three_by_three(2) | {"groups": 1}
    expected, magnitude = (
        exact.conv(f(np.moveaxis(x, -1, 1)), weight, **options) for f in (np.positive, abs)
    )
    with kw.config(kernel=kw.KernelKey("conv", "simd_indirect", params={"vectors": "inputs"})):
        result = kw.conv(against_unreadable_page(x), weight, layout="NHWC", **options)
        assert_sums(np.moveaxis(result, -1, 1), expected, magnitude, 9 * inputs, x.dtype)
        # The last vector overlaps the one before, and must not turn an infinity there into NaN.
        x[..., -4] = weight[:, -4] = np.inf
        assert (kw.conv(x, weight, layout="NHWC", stride=2) == np.inf).all()


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("shape", "weight", "stride", "groups", "variant"),
    [
        ((2, 64, 45, 70), (48, 64, 3, 3), 1, 1, "simd_direct"),
        ((1, 300, 7, 7), (260, 300, 3, 3), 1, 1, "simd_direct"),
        ((1, 3, 90, 101), (32, 3, 7, 7), 2, 1, "simd_direct"),
        ((1, 40, 3, 1500), (20, 40, 3, 3), 1, 1, "simd_direct"),
        ((1, 33, 50, 210), (3, 33, 3, 3), 1, 1, "simd_narrow"),
        ((2, 12, 41, 75), (21, 4, 5, 5), 2, 3, "simd_narrow"),
        ((2, 150, 60, 61), (150, 1, 3, 3), 2, 150, "simd_stencil"),
        ((2, 70, 29, 30), (100, 35, 1, 1), 2, 2, "simd_product"),
        ((1, 500, 1, 1), (70, 500, 1, 1), 1, 1, "simd_dots"),
    ],
)
@sweep(1 / 3)
def test_conv_over_many_boxes_and_threads(four_cores, shape, weight, stride, groups, variant, last):
    x = ordinary(shape)
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if last else x
    options = {
        "stride": [stride] * 2,
        "padding": [(weight[2] // 2,) * 2] * 2,
        "dilation": [1, 1],
        "groups": groups,
    }
    variants = check_conv("conv", x, ordinary(weight, seed=1), last, **options)
    assert variant in variants
    assert not last or ("simd_sliding" if weight[1] == 1 else "simd_indirect") in variants


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_panels_that_are_packed_just_before_use(four_cores, dtype, order):
    x, weight = ordinary((1, 400, 5, 6), dtype), ordinary((154, 200, 3, 3), dtype, 1)
    weight = against_unreadable_page(weight) if order == "C" else np.asfortranarray(weight)
    options = {"stride": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1], "groups": 2}
    check_conv("conv", x, weight, False, **options)
    with kw.config(kernel="simd_direct"):
        assert (len(plan_of(kw.conv, x, weight, **options).launches) == 1) == (order == "C")


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("outputs", [3, 7, 9, 15])
@sweep(1 / 3)
def test_outputs_that_fill_most_of_one_vector(outputs, last):
    x, weight = ordinary((1, 10, 6, 7)), ordinary((2 * outputs, 5, 2, 2), seed=1)
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if last else x
    options = {"stride": [1, 1], "padding": [(1, 0)] * 2, "dilation": [1, 1], "groups": 2}
    variants = check_conv("conv", x, against_unreadable_page(weight), last, **options)
    assert ("simd_indirect" if last else "simd_direct") in variants


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("shape", "window", "padding"),
    [
        ((1, 3, 45, 70), 3, 1),
        ((2, 2, 9, 33), 2, 0),
        ((1, 1, 300, 35), 5, 2),
        ((1, 2, 70_001), 3, 1),
    ],
)
@sweep(1 / 3)
def test_channels_first_rows_are_read_in_place(four_cores, shape, window, padding, stride, at_end):
    x, rank = against_unreadable_page(ordinary(shape), at_end), len(shape) - 2
    size, weight = [window] * rank, ordinary((shape[1], 1, *[window] * rank), seed=1)
    options = {"stride": [stride] * rank, "padding": [(padding,) * 2] * rank}
    options["dilation"] = [1] * rank
    variants = check_conv("conv", x, weight, False, groups=shape[1], **options)
    assert ("simd_planes" in variants) == (host_target().isa.vector_bytes >= 32)
    expected = exact.pool("max_pool", x, size, ceil_mode=True, **options).astype("f4")
    for _, result in every_kernel(kw.max_pool, x, size, ceil_mode=True, **options):
        assert_same(result, expected)


@examples(60)
@given(
    st.data(),
    exact.window_options(lambda window: window - 1),
    st.sampled_from([1, 3, 19, 70]),
    st.booleans(),
    st.booleans(),
)
def test_pooling(data, geometry, channels, last, ceil_mode):
    extents, size, options = geometry
    dtype = data.draw(DTYPES | st.sampled_from(["u1", "i2", "i4", "u4"]))
    x = image(data, dtype, (2, channels, *extents), last, sample)
    with np.errstate(invalid="ignore"):
        expected = exact.pool("max_pool", x, size, ceil_mode=ceil_mode, **options)
    lowest = np.iinfo(dtype).min if x.dtype.kind in "iu" else -np.inf
    for _, result in in_layout(kw.max_pool, x, last, size, ceil_mode=ceil_mode, **options):
        assert_same(result, np.maximum(expected, lowest).astype(dtype), signed_zeros=False)

    del options["dilation"]
    options |= {"ceil_mode": ceil_mode, "count_include_pad": data.draw(st.booleans())}
    x = image(data, data.draw(DTYPES), x.shape, last)
    expected, magnitude = (exact.pool("avg_pool", each, size, **options) for each in (x, abs(x)))
    for _, result in in_layout(kw.avg_pool, x, last, size, **options):
        assert_sums(result, expected, magnitude, np.prod(size) + 1, x.dtype)


def test_same_padding_and_images_without_a_batch(simd):
    x, weight = ordinary((3, 9, 10), "i1").astype("f4"), ordinary((4, 3, 2, 4), "i1").astype("f4")
    expected = exact.conv(x[None], weight, [1, 1], [(0, 1), (1, 2)], [1, 1], 1)[0]
    np.testing.assert_array_equal(kw.conv(x, weight, padding="same"), expected)
    np.testing.assert_array_equal(
        kw.conv(x.transpose(1, 2, 0), weight, padding="same", layout="HWC"),
        expected.transpose(1, 2, 0),
    )
    assert kw.conv(x, weight, padding="same", stride=2).shape == (4, 5, 5)
    assert kw.conv_transpose(x, weight.swapaxes(0, 1), padding="same", stride=3).shape == (
        4,
        27,
        30,
    )
    assert kw.conv(np.ones((0, 3, 9, 9)), weight).shape == (0, 4, 8, 6)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("groups", [1, 11])
@pytest.mark.parametrize("outputs", [11, 22])
def test_nothing_beyond_an_array_is_touched(at_end, groups, outputs):
    x, weight = (
        against_unreadable_page(ordinary(s), at_end)
        for s in ((1, 11, 11, 11), (outputs, 11 // groups, 3, 3))
    )
    options = {"stride": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1], "groups": groups}
    check_conv("conv", x, weight, False, **options)
    check_conv("conv", np.moveaxis(x, -1, 1), weight, True, **options)


def test_a_new_image_size_compiles_nothing_and_takes_no_more_memory(simd):
    weight = ordinary((32, 16, 3, 3))
    with kw.config(frozen=True):
        kw.conv(ordinary((1, 40, 50, 16)), weight, layout="NHWC", padding=1)
        before, x = compiler.counts.total(), ordinary((3, 201, 333, 16))
        (step,) = kw.explain(kw.conv, x, weight, layout="NHWC", padding=1).steps
        tracemalloc.start()
        result = kw.conv(x, weight, layout="NHWC", padding=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert compiler.counts.total() == before
    assert peak < result.nbytes + 20 * weight.nbytes
    plan = kw.registry.lookup(step.kernel).function.plan(step.problem, 2, **step.kernel.params)
    assert (
        max(launch.scratch for launch in plan.launches) <= kw.core.system.hardware.host().l2_bytes
    )


@pytest.mark.parametrize("copies", [1, 20_000])
def test_edge_cases(each_kind_of_kernel, copies):
    def batch(values, *shape):
        return np.tile(np.array(values, "f4").reshape(1, *shape), (copies, *[1] * len(shape)))

    nan, inf = np.nan, np.inf
    assert_same(
        kw.conv(batch([1, 2, 3, 4], 4, 1, 1), np.ones((16, 2, 1, 1), "f4"), groups=2),
        batch([3] * 8 + [7] * 8, 16, 1, 1),
    )
    assert_same(
        kw.max_pool(batch([1, 2, 3, 4, 5], 1, 5), 2, stride=2, padding=1, ceil_mode=True),
        batch([1, 3, 5], 1, 3),
    )
    assert_same(
        kw.max_pool(batch([nan, 1, 1, nan, -inf, -inf], 1, 6), 2), batch([nan, nan, -inf], 1, 3)
    )
    assert_same(
        kw.conv(batch([1, inf, 1, 1], 1, 4), np.ones((1, 1, 3), "f4")), batch([inf, inf], 1, 2)
    )


@pytest.mark.parametrize("shared", ["x", "weight"])
@pytest.mark.parametrize("groups", [1, 3, 18])
def test_out_may_share_memory_with_x_or_the_weight(shared, groups):
    given = {"x": ordinary((1, 18, 9, 18)), "weight": ordinary((18, 18 // groups, 3, 3), seed=1)}
    given = {name: np.rint(array) for name, array in given.items()}
    expected = exact.conv(*given.values(), [1, 1], [(1, 1)] * 2, [1, 1], groups).astype("f4")
    out, before = np.zeros_like(expected), given[shared]
    given[shared] = out.reshape(-1)[: before.size].reshape(before.shape)
    given[shared][...] = before
    for _ in every_kernel(kw.conv, **given, padding=1, groups=groups, out=out):
        assert_same(out, expected, signed_zeros=False)
        given[shared][...] = before


def plan_of(function, *args, **options):
    (step,) = kw.explain(function, *args, **options).steps
    return kw.registry.lookup(step.kernel).function.plan(step.problem, 2, **step.kernel.params)


def scratch_of(function, *args, **options):
    return max(launch.scratch for launch in plan_of(function, *args, **options).launches)


@pytest.mark.parametrize("dilation", [[16, 1], [2, 17], [36, 36]])
@pytest.mark.parametrize("groups", [1, 10])
@pytest.mark.parametrize("last", [False, True])
def test_wide_dilation(dilation, groups, last):
    x, weight = ordinary((1, 10, 39, 45)), ordinary((10, 10 // groups, 3, 3))
    options = {"stride": [1, 2], "padding": [(d, d - 1) for d in dilation], "dilation": dilation}
    check_conv("conv", x, weight, last, groups=groups, **options)
    expected = exact.pool("max_pool", x, [3, 3], ceil_mode=False, **options).astype("f4")
    for _, result in in_layout(kw.max_pool, x, last, 3, **options):
        assert_same(result, expected)


def test_scratch_does_not_grow_with_dilation_or_a_global_window(simd):
    x, weight = np.ones((1, 32, 16, 16, 16), "f4"), np.ones((16, 32, 3, 3, 3), "f4")
    assert scratch_of(kw.conv, x, weight, padding=10**5, dilation=10**5) < 1 << 20
    assert (kw.conv(x, weight, padding=10**5, dilation=10**5) == 32).all()
    assert scratch_of(kw.avg_pool, np.ones((1, 512, 512, 64), "f4"), 512, layout="NHWC") < 1 << 20


def test_a_transposed_stride_far_beyond_the_window(simd):
    result = kw.conv_transpose(
        np.float32([[[1, 2]]]), np.float32([[[1, 2, 3]]]), np.float32([5]), stride=10**5
    )
    assert result[0, 0, [0, 1, 2, -3, -2, -1]].tolist() == [6, 7, 8, 7, 9, 11]
    assert (result[..., 3:-3] == 5).all()


def in_blocks(x, block, padding=0):
    spare = [(0, -x.shape[1] % block * (axis == 1)) for axis in range(x.ndim)]
    x = np.pad(x, spare, constant_values=padding)
    return np.moveaxis(x.reshape(len(x), -1, block, *x.shape[2:]), 2, -1).copy()


@pytest.mark.parametrize(
    ("extents", "block", "inputs", "outputs", "groups"),
    [
        ((9, 11), 8, 16, 32, 1),
        ((21,), 16, 3, 20, 1),
        ((3, 4, 5), 4, 6, 4, 2),
        ((9, 11), 16, 1, 1, 48),
        ((6, 7), 8, 1, 1, 11),
        ((6, 7), 3, 4, 7, 1),
    ],
)
@sweep(1 / 3)
def test_blocked_layouts(extents, block, inputs, outputs, groups):
    """The padding channels of x are never used, and those of the result are zero."""
    rank, layout = len(extents), f"NC{'DHW'[-len(extents) :]}{block}c"
    x, bias = (np.rint(ordinary(s)) for s in ((2, inputs * groups, *extents), outputs * groups))
    spread, blocked = (-1, *[1] * rank), in_blocks(x, block, np.nan)
    options = {"stride": [2] * rank, "padding": [(1, 1)] * rank, "dilation": [1] * rank}

    def check(function, expected, *args, **options):
        with kw.config(kernel="reference"):
            results = [function(*args, layout=layout, **options)]
        results += [result for _, result in every_kernel(function, *args, layout=layout, **options)]
        for result in results:
            assert_same(result, in_blocks(expected.astype("f4"), block), signed_zeros=False)

    weight = np.rint(ordinary((outputs * groups, inputs, *[3] * rank), seed=1))
    expected = exact.conv(x, weight, groups=groups, **options) + bias.reshape(spread)
    check(kw.conv, expected, blocked, weight, bias, groups=groups, **options)
    weight = np.rint(ordinary((inputs * groups, outputs, *[3] * rank), seed=1))
    expected = exact.conv_transpose(x, weight, groups=groups, output_padding=[0] * rank, **options)
    check(kw.conv_transpose, expected, blocked, weight, groups=groups, **options)
    expected = exact.pool("max_pool", x, [3] * rank, ceil_mode=False, **options)
    check(kw.max_pool, expected, in_blocks(x, block), 3, **options)
    mean, var = x[0].reshape(x.shape[1], -1)[:, 0], np.full(x.shape[1], 4, "f4")
    check(kw.batch_norm, (x - mean.reshape(spread)) / 2 + 4, blocked, mean, var, None, var, eps=0)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("outputs", [1, 20])
def test_transposed_windows_that_tile_the_output_are_a_product(outputs, last):
    x, weight = ordinary((2, 24, 5, 9)), ordinary((24, outputs, 3, 2), seed=1)
    options = {"stride": [3, 2], "padding": [(0, 0)] * 2, "dilation": [1, 1], "groups": 2}
    found = check_conv("conv_transpose", x, weight, last, output_padding=[0, 0], **options)
    assert "simd_product" in found
