"""Reductions and normalisations."""

import float64_references as exact
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling import examples

import kernelwise as kw
from kernelwise.functions.network import log_softmax, rms_norm
from kernelwise.functions.reductions import prod

from support import (
    DTYPES,
    FLOATS,
    against_unreadable_page,
    assert_same,
    assert_sums,
    ordinary,
    quietly,
    sample,
    views,
)

pytestmark = pytest.mark.usefixtures("simd")
SHAPES = (
    st.lists(st.sampled_from([1, 2, 3, 7, 16, 19, 49, 130]), min_size=1, max_size=4)
    .map(tuple)
    .filter(lambda s: np.prod(s) < 30_000)
)


def some_axes(data, rank):
    return tuple(data.draw(st.lists(st.integers(0, rank - 1), unique=True, max_size=rank)))


def check(x, axis, keepdims=False):
    options, terms = {"axis": axis, "keepdims": keepdims}, 66
    if x.dtype not in FLOATS:
        assert_same(kw.sum(x, **options), x.sum(**options))
    wide = x.astype("f8")
    for name in ("sum", "mean") if x.dtype in FLOATS else ("mean",):
        expected, magnitude = (
            getattr(np, name)(each.astype(np.longdouble), **options).astype("f8")
            for each in (wide, abs(wide))
        )
        assert_sums(
            getattr(kw, name)(x, **options),
            expected,
            magnitude,
            terms,
            x.dtype if x.dtype in FLOATS else "f8",
        )
    for name in ("max", "min"):
        assert_same(
            getattr(kw, name)(x, **options), getattr(np, name)(x, **options), signed_zeros=False
        )


@examples(60)
@given(st.data(), SHAPES, st.sampled_from([*DTYPES, "f4", "f4", "f4"]), st.booleans())
def test_any_axes_and_strides(data, shape, dtype, keepdims):
    x = data.draw(views(np.dtype(dtype), shape, ordinary))
    check(x, data.draw(st.none() | st.just(some_axes(data, len(shape)))), keepdims)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((700_001,), 0),
        ((300_001, 3), 0),
        ((5, 100_003), 1),
        ((130, 5003), 0),
        ((9, 70, 1001), (0, 2)),
        ((40, 9, 1001), 1),
    ],
)
def test_large_and_the_same_bits_at_any_thread_count(four_cores, shape, axis):
    x = ordinary(shape)
    check(x, axis)
    with kw.config(threads=1):
        expected = kw.sum(x, axis)
    for threads in (2, 3, 4):
        with kw.config(threads=threads):
            assert_same(kw.sum(x, axis), expected)


@pytest.mark.parametrize("few", [1, 2, 3, 4, 5, 8, 9])
@pytest.mark.parametrize("at_end", [True, False])
def test_a_few_lines_or_a_few_terms_against_unreadable_pages(few, at_end):
    for shape in ((few, 1031), (1031, few)):
        x = ordinary(shape)
        for axis in (0, 1):
            check(against_unreadable_page(x, at_end), axis)
            for name in ("max", "min"):
                holed = np.where(x > 0.9 * x.max(), np.float32("nan"), x)
                assert_same(getattr(kw, name)(holed, axis), getattr(np, name)(holed, axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinity_come_through(axis):
    x = sample("f4", (9, 37))
    for name in ("max", "min"):
        assert_same(getattr(kw, name)(x, axis), getattr(np, name)(x, axis), signed_zeros=False)
    x = np.where(abs(x) < 1e30, np.float32(1), np.where(np.isfinite(x), np.float32(2), x))
    assert_same(kw.sum(x, axis), quietly(x.sum, axis))


def test_no_elements_no_axes_and_out():
    assert_same(kw.sum(np.ones((0, 3), "f4"), 0), np.zeros(3, "f4"))
    assert kw.sum(np.ones((3, 0, 4), "i1")) == 0 and np.isnan(kw.mean(np.ones(0)))
    assert kw.max(np.ones((0, 3)), 1).shape == (0,)
    assert type(kw.sum(np.array(2.5, "f4"))) is np.float32 and kw.sum([1, 2, 3]) == 6
    x = np.arange(12.0).reshape(3, 4)
    assert kw.sum(x, 0, out=x[0]).tolist() == [12, 15, 18, 21]


@examples(50)
@given(st.data(), SHAPES, st.sampled_from([*FLOATS, "f4", "f4"]))
def test_softmax_and_layer_norm(data, shape, dtype):
    x = data.draw(views(np.dtype(dtype), shape, ordinary))
    axes = tuple(sorted(some_axes(data, len(shape)) or [len(shape) - 1]))
    expected = exact.softmax(x, axes[0])
    assert_sums(kw.softmax(x, axes[0]), expected, expected, 72, dtype)

    weight, bias = (ordinary([shape[axis] for axis in axes], dtype, seed) for seed in (1, 2))
    scale, shift = (
        p.astype("f8").reshape([n if i in axes else 1 for i, n in enumerate(shape)])
        for p in (weight, bias)
    )
    normal = exact.layer_norm(x, axes)
    assert_sums(
        kw.layer_norm(x, weight, bias, axis=axes),
        normal * scale + shift,
        (abs(normal) + 1) * abs(scale),
        72,
        dtype,
    )


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 200_001), 1), ((5000, 40), 0), ((900, 333), 1), ((2, 9001, 3), 1)]
)
def test_long_lines_on_threads_and_against_unreadable_pages(four_cores, shape, axis):
    x = against_unreadable_page(ordinary(shape))
    expected, normal = exact.softmax(x, axis), exact.layer_norm(x, axis)
    assert_sums(kw.softmax(x, axis), expected, expected, 72, "f4")
    assert_sums(kw.layer_norm(x, axis=axis), normal, abs(normal) + 1, 72, "f4")


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((5, 7), None), ((2, 19, 7, 7), None), ((2, 30, 31, 3), "NHWC"), ((4, 40, 40, 70), "NHWC")],
)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_batch_norm(shape, layout, dtype):
    x, axis = ordinary(shape, dtype), -1 if layout else 1
    mean, var, weight, bias = (abs(ordinary(shape[axis], "f4", seed)) for seed in range(1, 5))
    normal = (np.moveaxis(x.astype("f8"), axis, -1) - mean) / np.sqrt(var.astype("f8") + 0.01)
    for extra, expected, size in [
        ((), normal, abs(normal)),
        ((weight, bias), normal * weight + bias, abs(normal * weight)),
    ]:
        assert_sums(
            np.moveaxis(kw.batch_norm(x, mean, var, *extra, layout=layout, eps=0.01), axis, -1),
            expected,
            size,
            4,
            dtype,
        )


@pytest.mark.parametrize("kernel", ["simd*", "reference"])
@pytest.mark.parametrize("rows", [1, 30_000])
def test_edge_cases(kernel, rows):
    with kw.config(kernel=kernel):
        np.testing.assert_allclose(kw.sum(np.full((10**6, 2), 0.1, "f4"), 0), 100_000, rtol=1e-5)
        x = np.tile(10_000 + np.arange(4, dtype="f4"), (rows, 1))
        np.testing.assert_allclose(
            kw.layer_norm(x) - [-1.341635, -0.447212, 0.447212, 1.341635], 0, atol=1e-6
        )
        np.testing.assert_allclose(kw.softmax(np.full((rows, 10), -200, "f4")), 0.1, rtol=1e-6)
        assert_same(
            kw.softmax(np.float32([[0, -np.inf], [np.nan, 1], [-np.inf, -np.inf]])),
            np.float32([[1, 0], [np.nan] * 2, [np.nan] * 2]),
        )


@pytest.mark.parametrize("kernel", ["simd*", "reference"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "sizes"), [("f4", (3e18, 8e37, 1e-30)), ("f8", (1e160, 4e307, 1e-200))]
)
def test_norms_where_squares_overflow_or_vanish(kernel, axis, dtype, sizes):
    pattern = np.tile([1.0, 2, 3, 4], 50)
    x = np.moveaxis(np.outer([1, *sizes] * 5, pattern).astype(dtype), 1, axis).copy()
    with kw.config(kernel=kernel):
        result = np.moveaxis(kw.layer_norm(x, axis=axis, eps=0), axis, 1)
        scaled = np.moveaxis(rms_norm(x, axis=axis, eps=0), axis, 1)
    np.testing.assert_allclose(result - (pattern - 2.5) / np.sqrt(1.25), 0, atol=1e-6)
    np.testing.assert_allclose(scaled - pattern / np.sqrt(7.5), 0, atol=1e-6)


@pytest.mark.parametrize("kernel", ["simd*", "reference"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_log_softmax_near_zero_and_at_infinities(kernel, dtype):
    inf, nan = np.inf, np.nan
    x = np.array([[0, -60, -60], [9e9, 9e9, 0], [3, -inf, -inf], [nan, 1, 2], [-inf] * 3], dtype)
    log2 = np.log(2)
    expected = [[-2 * np.exp(-60), -60, -60], [-log2, -log2, -9e9 - log2], [0, -inf, -inf]]
    with kw.config(kernel=kernel):
        for result in (log_softmax(x), log_softmax(x.T.copy(), 0).T):
            np.testing.assert_allclose(result, [*expected, [nan] * 3, [nan] * 3], rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 5, 7), (0, 2)), ((70, 33), 0), ((300_001,), 0), ((4, 0), 1)]
)
def test_products_of_elements(shape, axis):
    x, odd = 1 + ordinary(shape) / 64, ordinary(shape, "i2") | 1
    with kw.config(kernel="simd*"):
        np.testing.assert_allclose(prod(x, axis), x.astype("f8").prod(axis), rtol=1e-10)
        assert_same(prod(odd, axis), odd.prod(axis))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_softmax_down_to_subnormal_results_and_zero(dtype):
    limits = np.finfo(dtype)
    x = np.linspace(0, np.log(limits.smallest_subnormal) - 30, 3001).astype(dtype)
    terms = np.exp(x.astype(np.longdouble))
    expected = (terms / terms.sum()).astype(dtype)
    with kw.config(kernel="simd*"):
        result = kw.softmax(x)
    bound = (8 - x / 4) * limits.eps * expected + limits.smallest_subnormal
    assert (abs(result - expected) <= bound).all() and result[-1] == 0
