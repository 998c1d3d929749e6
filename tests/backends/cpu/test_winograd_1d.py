"""Winograd's convolution along one axis, against the definition."""

import float64_references as exact
import numpy as np
import pytest
from sampling import sweep
from size_streams import general_programs, guarded

import kernelwise as kw
from kernelwise.backends.cpu.winograd.transforms import transforms

from support import ordinary

GROWTH = {6: 13, 8: 40, 10: 132}


def key(points, op="conv"):
    return kw.KernelKey(op, "simd_winograd", params={"points": points})


def forced(points, op="conv", **options):
    return kw.config(kernel=key(points, op), auto_layout=False, **options)


def whole(shape, seed=0, dtype="f4"):
    """With these, any misplaced term is off by a whole number."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def last(x):
    return np.ascontiguousarray(x.swapaxes(1, 2))


@pytest.mark.parametrize("points", GROWTH)
def test_the_stated_growth_follows_from_the_transforms(points):
    def growth(window):
        inputs, weights, outputs = map(abs, transforms(points + 1 - window, window))
        return (outputs @ (weights * inputs.sum(1, keepdims=True))).max()

    assert 0.9 * GROWTH[points] < max(map(growth, range(2, points + 1))) <= GROWTH[points]


@pytest.mark.parametrize(("points", "typical"), [(6, 3e-7), (8, 7e-7), (10, 1.6e-6)])
def test_the_stated_typical_error(points, typical):
    normal = np.random.default_rng(0).standard_normal
    x, weight = normal((1, 64, 400), "f4"), normal((16, 64, 3), "f4")
    with forced(points):
        result = kw.jit(lambda x: kw.conv(x, weight, layout="NLC"))(last(x))
    expected = last(exact.conv(x, weight, [1], [(0, 0)], [1], 1))
    assert np.std(result - expected) / np.std(expected) == pytest.approx(typical, rel=0.25)


@sweep(1 / 6, per=lambda points, **_: points)
@pytest.mark.parametrize("points", GROWTH)
@pytest.mark.parametrize("window", range(2, 18))
def test_every_window(four_cores, points, window):
    draw = np.random.default_rng([points, window])
    inputs, outputs = draw.choice([8, 9, 22, 33, 64, 70, 131], 2).tolist()
    dilation, dtype = int(draw.choice([1, 1, 2, 3, 12])), "f8" if window % 5 == 0 else "f4"
    padding = [tuple(draw.integers(0, window * dilation + 2, 2).tolist())]
    x = whole((2, inputs, window * dilation + int(draw.integers(200))), 0, dtype)
    weight = whole((window, inputs, outputs), 1, dtype).T[..., ::-1]
    options = {"padding": padding, "dilation": dilation, "layout": "NLC"}
    with forced(points, threads=1 + window % 3):
        result = kw.jit(lambda x: kw.conv(x, weight, **options))(guarded(last(x), window))
    error = abs(result - last(exact.conv(x, weight, [1], padding, [dilation], 1)))
    sizes, terms = abs(weight).sum(2) @ abs(x).max((0, 2)), inputs * -(-window // 3) + 16
    assert (error <= terms * GROWTH[points] * np.finfo(dtype).eps * sizes).all()
    assert error.max() < 100 * np.finfo(dtype).eps * abs(result).max()  # what ordinary data meets


@sweep(1 / 5, per=lambda points, **_: points)
@pytest.mark.parametrize("points", GROWTH)
@pytest.mark.parametrize(
    ("window", "stride", "dilation", "padding"),
    [
        (16, 8, 1, (4, 4)),
        (5, 2, 1, (0, 3)),
        (7, 1, 2, (1, 0)),
        (9, 2, 3, (5, 2)),
        (25, 3, 1, (0, 0)),
    ],
)
def test_transposed(points, window, stride, dilation, padding):
    x, weight, bias = whole((2, 17, 41)), whole((17, 20, window), 1), whole(20, 2)
    options = {"stride": stride, "padding": [padding], "dilation": dilation, "layout": "NLC"}
    with forced(points, "conv_transpose"):
        result = kw.jit(lambda x: kw.conv_transpose(x, weight, bias, **options))(guarded(last(x)))
    expected = exact.conv_transpose(x, weight, [stride], [padding], [dilation], 1, [0])
    np.testing.assert_allclose(result, last(expected) + bias, rtol=0, atol=0.01)


@sweep(1 / 3, per=lambda first, **_: first)
@pytest.mark.parametrize("points", GROWTH)
@pytest.mark.parametrize(("first", "threads"), [((2, 2), 3), ((3, 900), 2)])
def test_one_program_serves_every_length_and_batch(four_cores, points, first, threads):
    weight, bias = whole((20, 20, 11), 1), whole(20, 2)
    block = kw.jit(lambda x: kw.conv(x, weight, bias, padding=15, dilation=3, layout="NLC") + x)
    sizes = [first, *((2 + n % 2, n) for n in (2, 3, 5, 14, 15, 16, 31, 97, 360, 361, 2003))]
    with forced(points, threads=threads), general_programs(1, key(points), {0: (0, 1)}):
        for number, (batch, length) in enumerate(sizes):
            x = whole((batch, 20, length), number)
            expected = last(exact.conv(x, weight, [1], [(15, 15)], [3], 1) + x) + bias
            result = block(guarded(last(x), number))
            np.testing.assert_allclose(result, expected, rtol=0, atol=0.01)


def test_an_image_of_one_row_has_the_same_bits_on_any_threads(four_cores):
    x, weight = ordinary((1, 1, 700, 16)), ordinary((80, 16, 1, 5))
    results = []
    for threads in (1, 3):
        with forced(8, threads=threads):
            results.append(kw.jit(lambda x: kw.conv(x, weight, layout="NHWC"))(x))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], kw.conv(x, weight, layout="NHWC"), atol=2e-4)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"stride": 2}, "no stride"), ({"layout": "NCL"}, "adjacent channels")],
)
def test_what_it_leaves_to_other_kernels(options, reason):
    x, weight = ordinary((1, 16, 16)), ordinary((16, 16, 3))
    with forced(6), pytest.raises(kw.NoKernelError, match=reason):
        kw.jit(lambda x: kw.conv(x, weight, **{"layout": "NLC"} | options))(x)
