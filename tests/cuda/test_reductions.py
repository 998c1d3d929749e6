"""Reductions, softmax, norms and pooling against float64."""

import float64_references as exact
import numpy as np
import pytest
from gpu_kit import cuda_keys, every_kernel, forced, on_gpu, to_gpu
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelwise as kw
from kernelwise.functions.network import log_softmax, rms_norm
from kernelwise.functions.reductions import prod

from support import DTYPES, FLOATS, assert_same, assert_sums, ordinary, sample, views

LINES = [
    ((3, 5, 7), 1),
    ((70, 12), -1),
    ((9, 300), -1),
    ((3, 4099), -1),
    ((2, 20_000), -1),
    ((700, 24), 0),
    ((2, 130, 70), 1),
    ((6, 5, 64), (0, 2)),
]


@pytest.mark.parametrize(
    ("shape", "axis"), [*LINES, ((70_001,), None), ((20_000, 2), 0), ((4, 0), 1), ((), None)]
)
def test_sums_along_any_axes(shape, axis):
    x = ordinary(shape)
    wide = x.astype("f8")
    assert_sums(on_gpu(kw.sum, x, axis), wide.sum(axis), np.abs(wide).sum(axis), 66, "f4")
    if x.size:
        assert_same(on_gpu(kw.max, x, axis, keepdims=True), x.max(axis, keepdims=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_of_every_dtype(dtype):
    x, axis = ordinary((40, 1100), dtype), DTYPES.index(dtype) % 2
    if dtype in FLOATS:
        wide = x.astype("f8")
        sizes = np.abs(wide).mean(1 - axis)
        assert_sums(on_gpu(kw.mean, x, 1 - axis), wide.mean(1 - axis), sizes, 66, dtype)
        x[3, 17] = np.nan
    else:
        assert_same(on_gpu(kw.sum, x, 1 - axis), x.sum(1 - axis))
    with np.errstate(invalid="ignore"):
        assert_same(on_gpu(kw.min, x, axis), x.min(axis))


@settings(max_examples=20)
@given(st.data())
def test_reductions_of_any_view(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 16, 36]), min_size=1, max_size=3))
    x = data.draw(views("i4", shape))
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    out = data.draw(views("i8", x.sum(axes).shape))
    assert_same(on_gpu(kw.sum, x, axes, out=out), x.sum(axes))


def test_a_long_sum_stays_accurate_and_its_bits_do_not_depend_on_the_address():
    assert_sums(on_gpu(kw.sum, np.full((10**6, 2), 0.1, "f4"), 0), [1e5] * 2, 1e5, 66, "f4")
    x = ordinary(40_000)
    assert_same(on_gpu(kw.sum, to_gpu(x, offset=4)), on_gpu(kw.sum, x))


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_softmax_and_layer_norm(shape, axis):
    x, number = 3 * ordinary(shape), LINES.index((shape, axis))
    axes = np.atleast_1d(axis) % len(shape)
    weight, bias = (ordinary(np.take(shape, axes), seed=seed) for seed in (1, 2))
    spread = [n if place in axes else 1 for place, n in enumerate(shape)]
    key = cuda_keys("softmax")[number % 3]
    expected = exact.softmax(x, axis)
    assert_sums(forced(key, kw.softmax, x, axis), expected, expected, 72 + 12, "f4")

    key, normal = cuda_keys("layer_norm")[(number + 1) % 3], exact.layer_norm(x, axis)
    result = forced(key, kw.layer_norm, x, weight, bias, axis=axis)
    weight, bias = weight.reshape(spread), bias.reshape(spread)
    assert_sums(result, normal * weight + bias, (np.abs(normal) + 1) * np.abs(weight), 72, "f4")


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_log_softmax_rms_norm_and_prod(shape, axis):
    x, number = 3 * ordinary(shape), LINES.index((shape, axis))
    expected = exact.log_softmax(x, axis)
    result = forced(cuda_keys("log_softmax")[number % 3], log_softmax, x, axis)
    assert_sums(result, expected, np.abs(expected), 72 + 12, "f4")

    axes = np.atleast_1d(axis) % len(shape)
    weight = ordinary([n if place in axes else 1 for place, n in enumerate(shape)], seed=1)
    expected = exact.rms_norm(x, axis) * weight
    result = forced(cuda_keys("rms_norm")[number % 3], rms_norm, x, weight.squeeze(), axis=axis)
    assert_sums(result, expected, np.abs(expected), 72, "f4")

    x = 1 + x / 64
    np.testing.assert_allclose(on_gpu(prod, x, axis), x.astype("f8").prod(axis), rtol=1e-10)


@pytest.mark.parametrize("dtype", [d for d in FLOATS if d != "f4"], ids=str)
def test_norms_of_other_floats(dtype):
    x = ordinary((5, 520), dtype)
    expected = exact.softmax(x, -1)
    assert_sums(on_gpu(kw.softmax, x), expected, expected, 72 + 4, dtype)
    expected = exact.layer_norm(x, 0)
    assert_sums(on_gpu(kw.layer_norm, x, axis=0), expected, np.abs(expected) + 1, 72, dtype)


def test_norms_at_the_ends_of_the_range():
    steps = np.float32([0, 1, 2, 3])
    expected = exact.layer_norm(steps, -1, 0)
    rows = np.stack([steps + 1e4, steps * 1e37, steps * 1e-35])
    np.testing.assert_allclose(on_gpu(kw.layer_norm, rows, eps=0), [expected] * 3, rtol=1e-6)
    expected = exact.rms_norm(steps, -1, 0)
    np.testing.assert_allclose(on_gpu(rms_norm, rows[1:], eps=0), [expected] * 2, rtol=1e-6)
    result = on_gpu(log_softmax, np.float32([0, -60, -np.inf]))
    np.testing.assert_allclose(result, [-np.exp(-60), -60, -np.inf], rtol=1e-6)
    assert_same(on_gpu(kw.layer_norm, np.full(4, 1e150)), np.zeros(4))
    rows = np.float32([[-200] * 10, [-np.inf] * 9 + [3], [np.nan] + [0] * 9])
    assert_same(on_gpu(kw.softmax, rows), np.float32([[0.1] * 10, [0] * 9 + [1], [np.nan] * 10]))


@pytest.mark.parametrize(("layout", "dtype"), [("NCHW", "f4"), ("NHWC", "f2")])
def test_batch_norm(layout, dtype):
    x = ordinary((3, 12, 12, 12), dtype)
    mean, var, weight, bias = (ordinary(12, seed=seed) for seed in range(1, 5))
    spread = (slice(None), None, None) if layout == "NCHW" else ...
    scale = weight / np.sqrt(np.abs(var).astype("f8") + 1e-5)
    scaled = (x.astype("f8") - mean[spread]) * scale[spread]
    result = on_gpu(kw.batch_norm, x, mean, np.abs(var), weight, bias, layout=layout)
    assert_sums(result, scaled + bias[spread], np.abs(scaled), 4, dtype)


@settings(max_examples=25)
@given(exact.window_options(lambda window: window // 2), st.data())
def test_pooling(geometry, data):
    extents, window, options = geometry
    op, last = data.draw(st.sampled_from(["max_pool", "avg_pool"])), data.draw(st.booleans())
    dtype = data.draw(st.sampled_from(["f4", "f4", "f2", "i1" if op == "max_pool" else "f8"]))
    x = ordinary((2, data.draw(st.sampled_from([3, 8])), *extents), dtype)
    options["ceil_mode"] = data.draw(st.booleans())
    if op == "avg_pool":
        del options["dilation"]
        options["count_include_pad"] = data.draw(st.booleans())
    expected = exact.pool(op, x, window, **options)
    given_x = np.ascontiguousarray(np.moveaxis(x, 1, -1)) if last else x
    layout = f"N{'DHW'[-len(window) :]}C" if last else None
    key = data.draw(st.sampled_from(cuda_keys(op)))
    result = forced(key, getattr(kw, op), given_x, tuple(window), layout=layout, **options)
    result = np.moveaxis(result, -1, 1) if last else result
    if op == "max_pool":
        assert_same(result, np.maximum(expected, -128).astype(dtype))
    else:
        sizes = exact.pool(op, np.abs(x), window, **options)
        assert_sums(result, expected, sizes, np.prod(window) + 2, dtype)


def test_pooling_edge_cases():
    x = np.float32([[[np.nan, 1, 1, np.nan, -np.inf, -np.inf]]])
    assert_same(on_gpu(kw.max_pool, x, 2), np.float32([[[np.nan, np.nan, -np.inf]]]))
    x = sample(bool, (1, 2, 6, 6))
    assert_same(on_gpu(kw.max_pool, x, 2), x.reshape(1, 2, 3, 2, 3, 2).max((3, 5)))
    x = ordinary((2, 5, 40, 40))
    mean = x.astype("f8").mean((2, 3), keepdims=True)
    for result in every_kernel(kw.avg_pool, x, 40):
        assert_sums(result, mean, 1, 66, "f4")
