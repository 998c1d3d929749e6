"""Complex expressions in generated code, against NumPy in a wider dtype."""

import itertools

import numpy as np
import pytest
from lowered_rows import expression, run, run_all

from kernelwise.codegen.lower_expression import can_lower
from kernelwise.core.arrays.expressions import Expr
from kernelwise.ops import terms
from kernelwise.ops.elementwise_table import ELEMENTWISE

from support import assert_same, quietly

each_dtype = pytest.mark.parametrize("dtype", [np.dtype("c8"), np.dtype("c16")], ids=str)
nan, inf = np.nan, np.inf
COUNT = 2000
FUNCTIONS = ["abs", "square", "reciprocal", "exp", "log", "sqrt", "sin", "cos", "sinh", "cosh"]


def joined(re, im, dtype):
    z = np.empty(np.shape(re), dtype)
    z.real, z.imag = re, im
    return z


def finite(dtype, seed=0, reach=1.0):
    """Ordinary numbers, those near 1 and the unit circle, and any within a share of the range."""
    draw, limits = np.random.default_rng(seed), np.finfo(dtype)
    signs = draw.choice([-1, 1], (2, COUNT))
    exponents = draw.uniform(limits.minexp - limits.nmant, limits.maxexp - 0.01, (2, COUNT)) * reach
    small = signs * 2.0 ** -draw.uniform(0, limits.nmant, (2, COUNT))
    groups = [draw.uniform(-scale, scale, (2, COUNT)) for scale in (2, 100, 720)]
    groups += [small, small + np.array([[1], [0]]), signs * 2.0**exponents]
    groups += [signs * 2.0 ** exponents[0] * draw.random((2, COUNT))]
    circle = np.exp(1j * draw.uniform(-4, 4, COUNT)).astype(dtype)
    return np.concatenate([joined(*np.concatenate(groups, axis=1), dtype), circle])


def special(dtype):
    values = [0.0, -0.0, 1, -2, inf, -inf, nan]
    return joined(*np.array(list(itertools.product(values, values))).T, dtype)


def assert_close(result, exact, eps, name=""):
    """Within so many eps of the magnitude, wherever that does not overflow."""
    limits = np.finfo(result.dtype)
    with np.errstate(all="ignore"):
        size = abs(exact)
        error = abs(result - exact) / np.maximum(size, limits.smallest_normal) / limits.eps
    assert (error <= eps)[size < limits.max].all(), (name, error[size < limits.max].max())


def assert_same_parts(result, expected, signed_zeros=True):
    assert result.dtype == expected.dtype
    assert_same(result.real, expected.real, signed_zeros)
    assert_same(result.imag, expected.imag, signed_zeros)


def in_long_double(name, *arrays):
    wide = [np.asarray(array, np.clongdouble) for array in arrays]
    return quietly(ELEMENTWISE[name].numpy, *wide)


@each_dtype
@pytest.mark.parametrize("lanes", [1, 4])
def test_rows_that_give_numpys_bits(dtype, lanes):
    z, w = (np.concatenate([finite(dtype, seed)[::9], special(dtype)]) for seed in (0, 1))
    grid = np.meshgrid(special(dtype), special(dtype))
    z, w = np.append(z, grid[0]), np.append(w, grid[1])
    unary = "negative positive conjugate real imag rint isnan isinf isfinite logical_not"
    binary = "add subtract equal not_equal logical_and"
    cases = [(name, (z,)) for name in unary.split()] + [(name, (z, w)) for name in binary.split()]
    results = run_all([expression(name, *args) for name, args in cases], [z, w], lanes)
    for (name, args), result in zip(cases, results, strict=True):
        assert_same_parts(result, quietly(ELEMENTWISE[name].numpy, *args))
    mask = z.real > 0
    assert_same_parts(run("where", mask, z, 2j, lanes=lanes), np.where(mask, z, 2j))


@each_dtype
@pytest.mark.parametrize("name", ["multiply", "divide"])
def test_products_and_quotients(dtype, name):
    z, w = finite(dtype, 0, 0.4), finite(dtype, 1, 0.4)[::-1]
    assert_close(run(name, z, w), in_long_double(name, z, w), 2)
    z, w = (each.ravel() for each in np.meshgrid(special(dtype), special(dtype)))
    assert_same_parts(run(name, z, w), quietly(ELEMENTWISE[name].numpy, z, w))


@each_dtype
def test_a_quotient_does_not_square_its_parts(dtype):
    z = finite(dtype, reach=0.9)
    z = z[abs(z) > np.finfo(dtype).smallest_normal]  # NumPy's 1 / |z| overflows too
    assert_close(run("divide", z, z), np.ones(z.size), 2)


@each_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(dtype, name):
    z = finite(dtype, reach=0.99 if name == "reciprocal" else 1)
    assert_close(run(name, z), in_long_double(name, z), 4)
    z = special(dtype)
    result, expected = run(name, z), quietly(ELEMENTWISE[name].numpy, z)
    assert result.dtype == expected.dtype
    for got, wanted in (result.real, expected.real), (result.imag, expected.imag):
        # C leaves the sign of an infinity or a zero open if the other part is NaN.
        signed = ~np.isnan(expected) & np.isfinite(z if name == "exp" else 0)
        np.testing.assert_allclose(abs(got), abs(wanted), rtol=4 * np.finfo(dtype).eps)
        assert_same(np.signbit(got)[signed], np.signbit(wanted)[signed])


@each_dtype
def test_powers(dtype):
    z = finite(dtype, reach=0.05)[::7]
    z = z[abs(z) > 1e-4]
    exponents = [0, 1, 2, 3, 7, -1, -2, 4.0, 0.5, 3 + 0j]
    results = run_all([expression("power", z, y) for y in exponents], [z])
    for y, result in zip(exponents, results, strict=True):
        assert_close(result, in_long_double("power", z, y), 2 + abs(y), y)
    w = np.resize(finite(dtype, 1)[:COUNT], z.size)
    assert_close(run("power", z, w), in_long_double("power", z, w), 4 + 3 * abs(w * np.log(z)))
    z, w = np.array([[0, 0, 0, nan, 2], [0, 2.5, -1, 0, 0]], dtype)
    assert_same_parts(run("power", z, w), quietly(np.power, z, w))


@pytest.mark.parametrize("lanes", [1, 2, 3, 8])
def test_one_lane_broadcasts(lanes):
    z, w, x = finite("c16")[:50], np.array(2 - 3j), np.linspace(1, 2, 50, dtype="f4")
    for name, *args in ("multiply", w, z), ("power", z, w), ("divide", w, x), ("add", x, 1j):
        assert_close(run(name, *args, lanes=lanes), in_long_double(name, *args), 20)


def test_casts():
    z = np.append(finite("c16")[::20], special("c16"))
    cases = [(z, "c8"), (quietly(z.astype, "c8"), "c16"), (z, "?")]
    cases += [(np.arange(-9, 9).astype(real), "c8") for real in ("?", "i8", "f2", "f8")]
    for x, dtype in cases:
        (result,) = run_all([Expr.input(0, x.dtype).cast(np.dtype(dtype))], [x])
        assert_same_parts(result, quietly(x.astype, dtype))


@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "f2", "f4", "f8", "c8", "c16"])
def test_a_python_complex_is_weak(dtype):
    x, array = terms.Term(Expr.input(1, np.dtype(dtype))), np.ones(1, dtype)
    for weak in terms.Term.constant(1j), terms.Term(Expr.input(0, np.dtype("c16")), 0j):
        for name in "multiply", "power", "equal":
            assert terms.apply(name, [x, weak]).dtype == getattr(np, name)(array, 1j).dtype
        assert terms.apply("where", [x, x, weak]).dtype == np.where(array, array, 1j).dtype
        assert terms.apply("abs", [weak]).dtype == "f8"


def test_what_has_no_code():
    z, swapped = np.dtype("c16"), np.dtype("c8").newbyteorder()
    for name, *dtypes in ("less", z, z), ("maximum", z, z), ("arctan", z), ("negative", swapped):
        assert not can_lower(expression(name, *dtypes))
    for dtype in map(np.dtype, (np.longdouble, np.clongdouble, "M8[s]", object)):
        assert not can_lower(Expr.input(0, dtype).cast(np.dtype("f8")))
    assert not can_lower(Expr.input(0, np.dtype("c8")).view(np.dtype("u8")))
    assert can_lower(expression("less", np.dtype("f2"), np.dtype("i4").newbyteorder()))
