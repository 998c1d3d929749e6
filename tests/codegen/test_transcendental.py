"""Error bounds of the vector maths, against mpmath for float64 and float64 for narrower types."""

import itertools
import math

import mpmath
import numpy as np
import pytest
from error_bounds import assert_within, in_mpmath, over_the_whole_range
from onnx_graphs import one_node
from sampling import sweep

import kernelwise as kw

from support import assert_same, bfloat16, quietly

pytestmark = pytest.mark.usefixtures("simd")
nan, inf = np.nan, np.inf


def definitions(m, erfc):
    """Each function written with module `m`, its bound in ulps, and an absolute bound in eps."""

    def sigmoid(x):
        return 1 / (1 + m.exp(-x))

    return {
        "exp": (m.exp, 4, 0),
        "log": (m.log, 4, 0),
        "tanh": (m.tanh, 4, 0),
        "erf": (getattr(m, "erf", np.vectorize(math.erf)), 4, 0),
        "sigmoid": (sigmoid, 4, 0),
        "silu": (lambda x: x * sigmoid(x), 8, 2**-10),
        "gelu": (lambda x: x * erfc(-x / m.sqrt(2)) / 2, 16, 2**-10),
        "gelu_tanh": (lambda x: x * sigmoid(m.sqrt(8 / m.pi) * (x + x**3 * 44715 / 10**6)), 16, 1),
        "softplus": (lambda x: np.maximum(x, 0) + m.log1p(m.exp(-abs(x))), 4, 0),
        "mish": (lambda x: x * m.tanh(m.log1p(m.exp(x))), 8, 2**-10),
        "hardswish": (lambda x: x * np.minimum(np.maximum(x + 3, 0), 6) / 6, 4, 0),
    }


IN_FLOAT64, IN_MPMATH = definitions(np, np.vectorize(math.erfc)), definitions(mpmath, mpmath.erfc)


def ours(name, x):
    if name in ("softplus", "mish"):
        return kw.load_onnx(one_node(name.title(), x, opset=22))(x)
    return kw.gelu(x, approximate=True) if name == "gelu_tanh" else getattr(kw, name)(x)


@pytest.mark.parametrize("name", IN_FLOAT64)
@pytest.mark.parametrize("dtype", ["f2", bfloat16, "f4"], ids=str)
def test_narrow_types_over_their_whole_range(name, dtype):
    if np.dtype(dtype).itemsize == 2:
        x = np.arange(65536, dtype=np.uint16).view(dtype)
    else:
        spread = np.arange(0, 2**32, 20011).astype(np.uint32).view("f4")
        x = np.concatenate(
            [
                spread,
                np.linspace(-110, 90, 100_001, dtype="f4"),
                np.linspace(-4, 4, 100_001, dtype="f4"),
            ]
        )
    function, ulps, floor = IN_FLOAT64[name]
    assert_within(ours(name, x), quietly(lambda: function(x.astype("f8"))), ulps, floor)


@pytest.mark.parametrize("name", IN_MPMATH)
def test_float64(name):
    draw = np.random.default_rng(0)
    x = np.concatenate([draw.uniform(-scale, scale, 500) for scale in (1e-9, 1, 3, 7, 40, 750)])
    if name == "log":
        x = np.concatenate([np.abs(x), 1 + x[:1000] / 4, 2.0 ** draw.uniform(-1074, 1023, 500)])
    function, ulps, floor = IN_MPMATH[name]
    exact, low = in_mpmath(function, x)
    assert_within(ours(name, x), exact, ulps, floor, low)


def power_cases(dtype, count):
    """Bases near 1 and far from it, with exponents that reach both ends of the range."""
    draw, limits = np.random.default_rng(0), np.finfo(dtype)
    reach = limits.maxexp + limits.nmant
    near_one = 1 + draw.uniform(-1, 1, count) * 2.0 ** -draw.uniform(1, limits.nmant - 3, count)
    x = np.concatenate(
        [
            near_one,
            draw.uniform(0.5, 2, count),
            2.0 ** draw.uniform(3 - reach, limits.maxexp - 1, count),
        ]
    ).astype(dtype)
    x = x[x != 1]
    return x, (draw.uniform(-reach, reach, x.size) / np.log2(x.astype("f8"))).astype(dtype)


def test_power_float32():
    x, y = power_cases("f4", 100_000)
    assert_within(kw.power(x, y), np.power(x.astype("f8"), y.astype("f8")), 1)


def test_power_float64():
    x, y = power_cases("f8", 2000)
    exact, low = in_mpmath(mpmath.power, x, y)
    assert_within(kw.power(x, y), exact, 4, exact_low=low)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_powers_that_the_type_can_hold_are_exact(dtype):
    x, y = np.arange(-25, 26, dtype=dtype)[:, None], np.arange(6, dtype=dtype)
    np.testing.assert_array_equal(kw.power(x, y), x.astype(int) ** y.astype(int))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_special_values_are_those_of_c99(dtype):
    special = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, inf, -inf, nan, 2.0**70, -(2.0**70)]
    x, y = np.array(list(itertools.product(special, special)), dtype).T.copy()
    expected = quietly(lambda: np.power(x.astype("f8"), y.astype("f8")).astype(dtype))
    by_scalar = np.array([kw.power(x[i : i + 1], float(y[i]))[0] for i in range(x.size)])
    for result in (kw.power(x, y), by_scalar):
        np.testing.assert_allclose(result, expected, rtol=2 * np.finfo(dtype).eps)
        np.testing.assert_array_equal(
            np.signbit(result)[expected == 0], np.signbit(expected)[expected == 0]
        )

    x = np.array([0.0, -0.0, inf, -inf, nan], dtype)
    for name, values in {
        "exp": [1, 1, inf, 0, nan],
        "log": [-inf, -inf, inf, nan, nan],
        "tanh": [0.0, -0.0, 1, -1, nan],
        "erf": [0.0, -0.0, 1, -1, nan],
        "sigmoid": [0.5, 0.5, 1, 0, nan],
    }.items():
        assert_same(ours(name, x), np.array(values, dtype))


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_the_reference_keeps_the_same_bound(name):
    x = np.linspace(-110, 90, 4001, dtype="f4")
    function, ulps, floor = IN_FLOAT64[name]
    with kw.config(kernel="reference"):
        assert_within(ours(name, x), quietly(lambda: function(x.astype("f8"))), ulps, floor)


def test_integers_give_the_float_that_numpy_gives():
    for dtype in ("?", "u1", "i2", "i4", "u8"):
        x = np.array([0, 1], dtype)
        assert kw.sigmoid(x).dtype == kw.exp(x).dtype == np.exp(x).dtype


# NumPy's ufuncs that only jit and models reach, with mpmath's names.
NAMES = "sin cos tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh expm1 log1p"
UFUNCS = {getattr(np, name): getattr(mpmath, name.replace("arc", "a")) for name in NAMES.split()}
each_ufunc = pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)


def traced(ufunc, x):
    return kw.jit(lambda x: ufunc(x))(x)


@each_ufunc
@pytest.mark.parametrize("dtype", ["f2", bfloat16, "f4"], ids=str)
@sweep(1 / 6, per=lambda ufunc, dtype: ufunc.__name__ if dtype == "f4" else None)
def test_ufuncs_of_narrow_types(ufunc, dtype):
    every = np.arange(65536, dtype=np.uint16)
    x = over_the_whole_range(dtype, 30_000) if dtype == "f4" else every.view(dtype)
    assert_within(traced(ufunc, x), quietly(lambda: ufunc(x.astype("f8"))), 4)


@each_ufunc
def test_ufuncs_of_float64(ufunc):
    x = over_the_whole_range("f8", 150)
    result, rough = traced(ufunc, x), quietly(ufunc, x)
    finite = np.isfinite(rough) & (abs(x) < 1e6 if ufunc is np.expm1 else True)
    assert_same(result[~finite], rough[~finite])
    exact, low = in_mpmath(UFUNCS[ufunc], x[finite])
    assert_within(result[finite], exact, 4, exact_low=low)


@each_ufunc
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_special_values_of_ufuncs(ufunc, dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    x = np.array([0.0, -0.0, tiny, -tiny, inf, -inf, nan, 1, -1, 2, -2], dtype)
    result, expected = traced(ufunc, x), quietly(ufunc, x)
    special = ~np.isfinite(expected) | np.isin(abs(expected), [0, tiny, 1])
    assert_same(result[special], expected[special])
    assert_within(result, quietly(ufunc, x.astype("f8")), 4)


def nearest_to_right_angles(dtype):
    """For each exponent, mantissas from the continued fraction that gives the least remainders."""
    limits, found = np.finfo(dtype), []
    with mpmath.workprec(limits.maxexp + 300):
        for exponent in range(-limits.nmant, limits.maxexp - limits.nmant):
            rest, before, last = mpmath.frac(mpmath.ldexp(2 / mpmath.pi, exponent)), 0, 1
            while (following := int(1 / rest) * last + before) < 2 ** (limits.nmant + 1):
                rest, before, last = mpmath.frac(1 / rest), last, following
            found += [math.ldexp(last, exponent), -math.ldexp(before, exponent)]
    return np.array(found, dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_angles_that_cancel_most(dtype):
    x = nearest_to_right_angles(dtype)
    assert np.minimum(abs(np.sin(x)), abs(np.cos(x))).min() < (2e-9 if dtype == "f4" else 5e-19)
    for ufunc in (np.sin, np.cos, np.tan):
        exact, low = in_mpmath(UFUNCS[ufunc], x)
        assert_within(traced(ufunc, x), exact, 4, exact_low=low)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_sine_does_not_depend_on_its_neighbours(dtype):
    x = over_the_whole_range(dtype, 500)
    order = np.random.default_rng(0).permutation(x.size)
    assert_same(traced(np.sin, x[order]), traced(np.sin, x)[order])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_logaddexp(dtype):
    draw, function = np.random.default_rng(0), kw.jit(lambda a, b: np.logaddexp(a, b))
    a, b = (draw.uniform(-1, 1, (2, 2000)) * draw.choice([1e-9, 1, 30, 900], (2, 2000))).astype(
        dtype
    )
    exact, low = in_mpmath(lambda a, b: mpmath.log(mpmath.exp(a) + mpmath.exp(b)), a, b)
    assert_within(function(a, b), exact, 4, 2, low)
    a, b = np.array([inf, -inf, nan, 3], dtype), np.array([[inf], [-inf], [nan]], dtype)
    assert_same(function(a, b), quietly(np.logaddexp, a, b))
