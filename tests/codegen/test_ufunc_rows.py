"""The rows that serve NumPy code in `jit`, in generated code, against NumPy, SciPy and mpmath."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special
from error_bounds import assert_within, in_mpmath, over_the_whole_range
from lowered_rows import expression, run, run_all, store_expressions
from sampling import sweep

from kernelwise.codegen.language.builder import generate
from kernelwise.codegen.llvm import bindings
from kernelwise.codegen.targets import AVX2, Target
from kernelwise.ops.elementwise_table import ELEMENTWISE

from support import DTYPES, FLOATS, INTEGERS, assert_same, bfloat16, quietly, sample

each_float = pytest.mark.parametrize("dtype", ["f4", "f8"])
nan, inf = np.nan, np.inf


def special_values(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.smallest_normal, 0.5, 1, 2, 3, limits.max, inf]
    return np.array([*sizes, *np.negative(sizes), nan], dtype)


def pairs(x):
    return [each.ravel() for each in np.meshgrid(x, x)]


EXACT = (
    "ceil trunc fabs square reciprocal copysign signbit isnan isfinite fmin fmax heaviside deg2rad "
    "rad2deg logical_and logical_or logical_xor logical_not conjugate gcd lcm bitwise_count "
    "nextafter"
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("lanes", [1, 8])
@sweep(1 / 2, per=lambda dtype, lanes: dtype)
def test_exact_rows(dtype, lanes):
    arrays, cases = [sample(dtype, 3000, seed) for seed in (0, 1)], {}
    for name in EXACT.split():
        ufunc = getattr(np, name)
        args = arrays[: ufunc.nin]
        try:
            # ml_dtypes has its own constants and special values, but only steps need bfloat16.
            wide = dtype == bfloat16 and name != "nextafter"
            expected = quietly(ufunc, *(x.astype("f4") if wide else x for x in args))
        except TypeError:
            continue
        if name == "reciprocal" and dtype not in FLOATS:
            expected[args[0] == 0] = 0
        cases[name] = expression(name, *args), expected
    results = run_all([expr for expr, _ in cases.values()], arrays, lanes)
    for (name, (_, expected)), result in zip(cases.items(), results, strict=True):
        expected = quietly(expected.astype, bfloat16) if result.dtype == bfloat16 else expected
        assert_same(result, expected, signed_zeros=name not in ("fmin", "fmax", "nextafter"))


@pytest.mark.parametrize(("dtype", "integer"), [("f2", "i1"), ("f4", "i4"), ("f8", "i8")])
def test_ldexp(dtype, integer):
    draw, limits = np.random.default_rng(0), np.finfo(dtype)
    x = np.append(draw.integers(0, 256, 80_000, "u1").view(dtype), special_values(dtype).repeat(9))
    reach = 2 * limits.maxexp + limits.nmant + 5
    for n in draw.integers(-reach, reach, x.size).astype(integer), sample(integer, x.size):
        assert_same(run("ldexp", x, n), quietly(np.ldexp, x, n))


def xlog(log):
    return lambda x, y: x * log(y)


# Each row in mpmath, and where that gives a real number quickly.
INEXACT = {
    "cbrt": (lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)), inf),
    "exp2": (lambda x: 2**x, 2000),
    "log2": (lambda x: mpmath.log(x, 2), inf),
    "log10": (mpmath.log10, inf),
    "hypot": (mpmath.hypot, inf),
    "arctan2": (mpmath.atan2, inf),
    "logaddexp2": (lambda a, b: mpmath.log(2**a + 2**b, 2), 2**42),
    "scipy_erf": (mpmath.erf, inf),
    "erfc": (mpmath.erfc, 2**42),
    "erfcx": (lambda x: mpmath.erfc(x) * mpmath.exp(mpmath.fmul(x, x, exact=True)), 2**42),
    "ndtr": (mpmath.ncdf, 2**42),
    "expit": (lambda x: 1 / (1 + mpmath.exp(-x)), 2**42),
    "logit": (lambda x: mpmath.log(x / (1 - x)), inf),
    "log_expit": (lambda x: -mpmath.log1p(mpmath.exp(-x)), 2**42),
    "xlogy": (xlog(mpmath.log), inf),
    "xlog1py": (xlog(mpmath.log1p), inf),
    "entr": (lambda x: -x * mpmath.log(x), inf),
    "gammaln": (lambda x: mpmath.loggamma(x).real, inf),
}


def ufunc_of(name):
    return getattr(np, name, None) or getattr(scipy.special, name.removeprefix("scipy_"))


def arguments(name, dtype, count):
    draw = np.random.default_rng(1)
    x = np.append(over_the_whole_range(dtype, count), draw.uniform(-9, 9, count).astype(dtype))
    if ufunc_of(name).nin == 1:
        return [x]
    return [np.tile(x, 2), np.append(draw.permutation(x), x * draw.random(x.size).astype(dtype))]


@pytest.mark.parametrize("name", INEXACT)
def test_float32(name):
    args, row = arguments(name, "f4", 5000), ELEMENTWISE[name]
    exact = quietly(ufunc_of(name), *(x.astype("f8") for x in args))
    assert_within(run(name, *args, lanes=8), exact, row.ulps, row.floor)


@pytest.mark.parametrize("name", INEXACT)
def test_float64(name):
    args, row, (function, reach) = arguments(name, "f8", 40), ELEMENTWISE[name], INEXACT[name]
    result, rough = run(name, *args), quietly(ufunc_of(name), *args)
    usable = np.isfinite(rough) & (abs(np.array(args)) < reach).all(axis=0)
    np.testing.assert_allclose(result[~usable], rough[~usable], rtol=1e-14)
    exact, low = in_mpmath(function, *(x[usable] for x in args))
    assert_within(result[usable], exact, row.ulps, row.floor, low)


@each_float
@pytest.mark.parametrize("name", INEXACT)
def test_special_values_in_one_lane(name, dtype):
    x, ufunc = special_values(dtype), ufunc_of(name)
    args = [x] if ufunc.nin == 1 else pairs(x)
    result, expected = run(name, *args, lanes=1), quietly(ufunc, *args)
    if name == "gammaln":  # SciPy's overflows for a subnormal float64
        expected[1] = expected[10] = math.lgamma(x[1])
    assert result.dtype == expected.dtype
    limits = np.finfo(dtype)
    np.testing.assert_allclose(result, expected, 8 * limits.eps, limits.smallest_subnormal)
    assert_same(result[expected == 0], expected[expected == 0])


@each_float
def test_whole_results_are_exact(dtype):
    limits = np.finfo(dtype)
    n = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    assert_same(run("exp2", n.astype(dtype)), (2.0**n).astype(dtype))
    assert_same(run("log2", (2.0**n).astype(dtype)), n.astype(dtype))
    n = np.arange(1 - int(math.log10(limits.max)), int(math.log10(limits.max)) + 1)
    assert_same(run("log10", np.array([f"1e{each}" for each in n], dtype)), n.astype(dtype))
    n = np.arange(-255, 256, dtype=dtype)
    assert_same(run("cbrt", n * n * n), n)


@each_float
def test_gammaln_near_its_zeros(dtype):
    draw, row = np.random.default_rng(0), ELEMENTWISE["gammaln"]
    steps = draw.uniform(-1, 1, 200) * 2.0 ** -draw.uniform(0, 20, 200)
    x = np.concatenate([1 + steps, 2 + steps], dtype=dtype)
    exact, low = in_mpmath(mpmath.loggamma, x)
    assert_within(run("gammaln", x), exact, 4, exact_low=low)
    x = np.concatenate([draw.uniform(-3, 3, 20) / math.factorial(n) - n for n in range(3, 18)])
    x = x.astype(dtype)[x.astype(dtype) % 1 != 0]
    exact, low = in_mpmath(INEXACT["gammaln"][0], x)
    assert_within(run("gammaln", x), exact, row.ulps, row.floor, low)


EXPONENTS = [*range(-8, 9), 12, -12, 32, -32, 33, *(n + 0.5 for n in range(-5, 6)), -31.5, 0.3]


@each_float
def test_constant_exponents(dtype):
    limits, draw = np.finfo(dtype), np.random.default_rng(0)
    reach = limits.maxexp + limits.nmant
    # The last bases give results at each end of the range.
    ends = np.array([-reach, -limits.maxexp, limits.maxexp, reach])[:, None]
    bases = [over_the_whole_range(dtype, 200), special_values(dtype)]
    bases += [2.0 ** ((ends + draw.uniform(-4, 4, 40)).ravel() / y) for y in (1.5, 2, 3, 6, 12, 32)]
    x = np.concatenate(bases, dtype=dtype)
    results = run_all([expression("power", x, y) for y in EXPONENTS], [x])
    for y, result in zip(EXPONENTS, results, strict=True):
        wide = quietly(np.power, x.astype(np.longdouble), np.full(x.size, y, dtype))
        exact = quietly(wide.astype, "f8")
        assert_within(result, exact, 4, exact_low=quietly(np.subtract, wide, exact).astype("f8"))
        assert_same(result[wide == 0], exact[wide == 0].astype(dtype))


def test_a_constant_zero_wins_a_tie_as_in_an_eager_call():
    assert_same(run("maximum", np.full(4, -0.0, "f4"), 0), np.zeros(4, "f4"))


def test_float_power_works_in_float64():
    x = np.arange(1, 100, dtype="f4")
    for y in 3, -0.5, x / 7:
        np.testing.assert_allclose(run("float_power", x, y), np.float_power(x, y), rtol=1e-15)


@pytest.mark.parametrize(
    ("row", "dtype", "number", "absent"),
    [
        *(("power", dtype, y, "psll|div") for dtype in ("f4", "f8") for y in (4, 6.0, 2.5, 12)),
        ("power", "f8", -1.5, "psll"),
        ("power", "i4", 5, "psrl"),
        *((row, "i4", 8, "mul|div") for row in ("floor_divide", "remainder")),
        ("remainder", "i4", 7, "div|pcmpeq"),
    ],
)
def test_a_constant_leaves_only_its_own_code(row, dtype, number, absent):
    ir = generate(store_expressions, AVX2, (expression(row, np.dtype(dtype), number),), 4)
    listing = bindings.assembly(ir, Target(AVX2, "haswell"))
    assert not any(word in listing for word in absent.split("|"))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@sweep(1 / 2)
def test_integers_and_constants(dtype):
    x, limits = sample(dtype, 2000), np.iinfo(dtype)
    divisors = [0, 1, 2, 3, 64, 100, limits.max, limits.max // 2 + 1, -1, -4, -7, limits.min]
    cases = [("power", y) for y in (0, 1, 2, 5, 100)]
    for row in "floor_divide", "remainder", "fmod":
        cases += [(row, y) for y in divisors if y >= limits.min]
    results = run_all([expression(row, x, y) for row, y in cases], [x])
    for (row, y), result in zip(cases, results, strict=True):
        assert_same(result, quietly(getattr(np, row), x, y))


@each_float
@pytest.mark.parametrize("lanes", [1, 4])
def test_remainders_of_floats(dtype, lanes):
    draw, limits, count = np.random.default_rng(0), np.finfo(dtype), 20_000
    scale = draw.choice([0, 0, limits.minexp, limits.maxexp - 30], count)
    b = (draw.uniform(-2, 2, count) * 2.0**scale).astype(dtype)
    ratio = np.sort(2.0 ** draw.uniform(-4, limits.nmant + 3, count)) * draw.choice([-1, 1], count)
    # A dividend next to a whole multiple has a quotient that may round up to it.
    near = quietly(lambda: np.nextafter((np.rint(ratio) * b).astype(dtype), b))
    with np.errstate(over="ignore"):
        a = np.concatenate([ratio * b, np.rint(ratio) * b, near], dtype=dtype)
    a, b = map(np.append, (a, np.tile(b, 3)), pairs(special_values(dtype)))
    rows = "floor_divide", "remainder", "fmod"
    results = run_all([expression(row, a, b) for row in rows], [a, b], lanes)
    for row, result in zip(rows, results, strict=True):
        assert_same(result, quietly(getattr(np, row), a, b))


def test_either_argument_may_have_one_lane():
    binary = [name for name, row in ELEMENTWISE.items() if getattr(row.numpy, "nin", 0) == 2]
    for x in np.arange(1.0, 13), np.arange(1, 13):
        fits = "dd" if x.dtype.kind == "f" else "ll"
        names = [n for n in binary if any(t[:2] == fits for t in ELEMENTWISE[n].numpy.types)]
        names = [n for n in names if n != "power_by_scalar"] + ["ldexp"] * (fits == "ll")
        for args in (x, np.array(x[2])), (np.array(x[2]), x):
            results = run_all([expression(name, *args) for name in names], args)
            for name, result in zip(names, results, strict=True):
                np.testing.assert_allclose(result, ELEMENTWISE[name].numpy(*args), rtol=1e-14)
