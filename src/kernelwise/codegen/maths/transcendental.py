"""exp, log, power, tanh, erf and the functions built on them, for float32 and float64.

LLVM's own intrinsics would become one library call per lane. Each function here is within 4 ulp,
with or without FMA, and has the special values of C99.
"""

import math
from typing import NamedTuple

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths import polynomials
from kernelwise.codegen.maths.arithmetic import clamp, copysign, floor, sqrt, where
from kernelwise.codegen.maths.floats import exact_product, exact_sum, polynomial, rounding_offset
from kernelwise.core.arrays.dtypes import SIGNED, float32, float64, int32

INF, NAN = math.inf, math.nan


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    exp_range: tuple[float, float]  # just beyond where exp gives 0 and inf
    ln2_high: float  # so short that its product with any exponent is exact
    ln2_low: float
    tanh_saturates: float
    erfc_underflows: float


_FORMATS: dict[np.dtype, _Format] = {
    float32: _Format(23, 127, (-105.0, 89.0), 0.693359375, -2.1219444005469057e-4, 10.0, 10.8),
    float64: _Format(
        52, 1023, (-746.0, 710.0), 0.6931471803691238, 1.9082149292705877e-10, 20.0, 28.0
    ),
}


def power_of_two(offset_exponent: Value) -> Value:
    """2**n for a normal result, given n plus the rounding offset."""
    form = _FORMATS[offset_exponent.dtype]
    return ((offset_exponent.bits + form.bias) << form.fraction_bits).view(offset_exponent.dtype)


def times_power_of_two(x: Value, offset_exponent: Value) -> Value:
    """x * 2**n in two steps, so that the result may overflow or be subnormal."""
    offset = x.k.constant(rounding_offset(x.dtype), x.dtype)
    half = ((offset_exponent.bits >> 1) + (offset.bits >> 1)).view(x.dtype)
    rest = (offset_exponent.bits - half.bits + offset.bits).view(x.dtype)
    return x * power_of_two(half) * power_of_two(rest)


def reduced_exp(x: Value, correction: Value | None = None) -> tuple[Value, Value]:
    """Give q, and n plus the rounding offset, where exp(x + correction) = (1 + q) * 2**n."""
    k, form, offset = x.k, _FORMATS[x.dtype], rounding_offset(x.dtype)
    offset_exponent = k.fma(x, 1 / math.log(2), offset)
    n = offset_exponent - offset
    r = k.fma(n, -form.ln2_high, x)
    if correction is None:
        r = k.fma(n, -form.ln2_low, r)
    else:
        r += k.fma(n, -form.ln2_low, correction)
    return k.fma(r * r, polynomial(r, polynomials.EXP[x.dtype]), r), offset_exponent


def exp(x: Value) -> Value:
    q, offset_exponent = reduced_exp(clamp(x, *_FORMATS[x.dtype].exp_range))
    return times_power_of_two(q + 1, offset_exponent)


def _expm1_from(q: Value, offset_exponent: Value) -> Value:
    """(1 + q) * 2**n - 1, where 2**n must be a normal number."""
    scale = power_of_two(offset_exponent)
    return q.k.fma(q, scale, scale - 1)


def expm1(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    q, offset_exponent = reduced_exp(clamp(x, -2 * form.tanh_saturates, form.exp_range[1]))
    # The largest 2**n overflows, although the result may not. There the 1 is negligible.
    large = (q + q + 2) * power_of_two(offset_exponent - 1)
    return copysign(where(x > 64, large, _expm1_from(q, offset_exponent)), x)


def _ldexp_nonpositive(x: Value, offset_exponent: Value) -> Value:
    """As `times_power_of_two`, but cheaper, for an n that is not positive."""
    lift = _FORMATS[x.dtype].bias // 2
    return x * power_of_two(offset_exponent + lift) * 2.0**-lift


def exp_of_nonpositive(x: Value) -> Value:
    q, offset_exponent = reduced_exp(x.k.max(_FORMATS[x.dtype].exp_range[0], x))
    return _ldexp_nonpositive(q + 1, offset_exponent)


def least_exponent(dtype: np.dtype, lift: int = 0) -> float:
    """The argument at and below which `lifted_exp` is zero."""
    return (np.finfo(dtype).minexp - 1 - lift) * math.log(2)


def lifted_exp(x: Value, lift: int = 0) -> Value:
    """exp(x) * 2**lift for a softmax's x, which is not positive. It gives zero for a subnormal.

    It is cheaper than `exp`. With FMA the argument is reduced in one step, so the relative error
    grows by a fraction of an eps for each unit of it.
    """
    k, form = x.k, _FORMATS[x.dtype]
    x = k.max(least_exponent(x.dtype, lift), x)
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    offset = rounding_offset(x.dtype) + form.bias + lift
    rounded = k.fma(x, 1 / math.log(2), offset)
    n = rounded - offset
    for part in (math.log(2),) if k.isa.fma else (form.ln2_high, form.ln2_low):
        x = k.fma(n, -part, x)
    series = polynomial(x, (1, 1, *polynomials.EXP[x.dtype]))
    return series * (rounded.bits << form.fraction_bits).view(x.dtype)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """Give m and e, where a positive x = m * 2**e and m is within a factor sqrt(2) of 1."""
    k, form = x.k, _FORMATS[x.dtype]
    subnormal = x < np.finfo(x.dtype).smallest_normal
    bits = where(subnormal, x * 2.0**64, x).view(SIGNED[x.dtype.itemsize])
    above = bits - k.constant(math.sqrt(0.5), x.dtype).view(bits.dtype)
    m = (bits - (above & -(1 << form.fraction_bits))).view(x.dtype)
    # The top 32 bits hold the exponent, and AVX2 can neither shift nor convert a signed int64.
    top = above if x.dtype == float32 else (above.bits >> 32).convert(int32)
    e = (top >> form.fraction_bits % 32).convert(x.dtype)
    return m, where(subnormal, e - 64, e)


def reduced_log(x: Value) -> tuple[Value, Value, Value]:
    """Give e, an exact f and a small shortfall, where log(x) = e log(2) + f - shortfall."""
    m, e = split_exponent(x)
    f = m - 1
    s = f / (f + 2)
    # 2s = f - s f, which keeps the exact f as the leading term.
    return e, f, s * x.k.fma(-(s * s), polynomial(s * s, polynomials.LOG[x.dtype]), f)


def with_log_specials(x: Value, logarithm: Value) -> Value:
    return where((x > 0) & (x < INF), logarithm, where(x == 0, -INF, where(x < 0, NAN, x)))


def log(x: Value) -> Value:
    k, form = x.k, _FORMATS[x.dtype]
    e, f, shortfall = reduced_log(x)
    return with_log_specials(x, k.fma(e, form.ln2_high, f - k.fma(e, -form.ln2_low, shortfall)))


def log1p(x: Value) -> Value:
    total = x + 1
    result, lost = log(total), x - (total - 1)
    return where(abs(result) < INF, copysign(result + lost / total, x), result)


def _positive_power_float32(x: Value, y: Value) -> Value:
    """This works in float64, since y log2(x) needs 32 good bits and 10**2 should be exact."""
    k = x.k
    m, e = (part.convert(float64) for part in split_exponent(x))
    s = (m - 1) / (m + 1)
    logarithm = k.fma(s, polynomial(s * s, polynomials.LOG2_FOR_FLOAT32[float64]), e)
    exponent = clamp(logarithm * y.convert(float64), -160, 130)
    offset_exponent = exponent + rounding_offset(float64)
    r = exponent - (offset_exponent - rounding_offset(float64))
    power = k.fma(r, polynomial(r, polynomials.EXP2_FOR_FLOAT32[float64]), 1)
    return (power * power_of_two(offset_exponent)).convert(float32)


def _positive_power_float64(x: Value, y: Value) -> Value:
    """The exponent y log(x) needs 63 good bits, so each quantity has a low part."""
    k, form = x.k, _FORMATS[float64]
    m, e = split_exponent(x)
    f = m - 1
    divisor, divisor_low = exact_sum(k.constant(2, float64), f)
    s = f / divisor
    back, back_low = exact_product(s, divisor)
    s_low = (f - back - back_low - s * divisor_low) / divisor

    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    cubic, cubic_low = exact_product(cube, k.constant(2 / 3, float64))
    cubic_low += k.fma(square_low, s, cube_low) * (2 / 3) + cube * (2.0**-53 / 3)  # 2/3's own error
    beyond = cube * square * polynomial(square, polynomials.LOG_BEYOND_CUBIC[float64])

    series, series_low = exact_sum(s + s, cubic)
    high, low = exact_sum(e * form.ln2_high, series)
    low += series_low + cubic_low + k.fma(square, s_low, s_low) * 2 + beyond + e * form.ln2_low
    high, low = exact_sum(high, low)

    y = clamp(y, -1e30, 1e30)  # beyond this only the sign matters, and the split would overflow
    exponent, exponent_low = exact_product(high, y)
    bounded = clamp(exponent, *form.exp_range)
    correction = where(bounded == exponent, k.fma(low, y, exponent_low), 0)

    # As `exp`, but rounded once, so that a power that float64 can hold is exact.
    offset_exponent = k.fma(bounded, 1 / math.log(2), rounding_offset(float64))
    n = offset_exponent - rounding_offset(float64)
    r, r_low = exact_sum(k.fma(n, -form.ln2_high, bounded), k.fma(n, -form.ln2_low, correction))
    one_plus_r, rest = exact_sum(k.constant(1, float64), r)
    rest = k.fma(r * r, polynomial(r, polynomials.EXP[float64]), k.fma(r_low, one_plus_r, rest))
    return times_power_of_two(one_plus_r + rest, offset_exponent)


def general_power(x: Value, y: Value) -> Value:
    x, y = x.k.match(x, y)
    size = abs(x)
    positive_power = _positive_power_float32 if x.dtype == float32 else _positive_power_float64
    result = positive_power(size, y)

    def with_special_values() -> Value:
        limit = where((size == 0) == (y < 0), x.k.constant(INF, x.dtype), 0)
        value = where((size == 0) | (size == INF), limit, result)
        whole = floor(y) == y
        odd = whole & (floor(y * 0.5) != y * 0.5)
        value = where(odd, copysign(value, x), value)
        value = where((x < 0) & (x > -INF) & ~whole | (x != x) | (y != y), NAN, value)
        return where((y == 0) | (x == 1) | (size == 1) & (abs(y) == INF), 1, value)

    ordinary = (x > 0) & (x < INF) & (abs(y) < INF)
    return x.k.choose((~ordinary).any(), with_special_values, lambda: result)


def tanh(x: Value) -> Value:
    size = x.k.min(_FORMATS[x.dtype].tanh_saturates, abs(x))
    growth = _expm1_from(*reduced_exp(size + size))
    return copysign(growth / (growth + 2), x)


def sinh(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    size = x.k.min(form.exp_range[1] + 1, abs(x))
    q, offset_exponent = reduced_exp(size)
    growth = _expm1_from(q, offset_exponent)
    near = (growth + growth / (growth + 1)) * 0.5
    far = times_power_of_two(q + 1, offset_exponent - 1)
    return copysign(where(size > form.tanh_saturates, far, near), x)


def cosh(x: Value) -> Value:
    q, offset_exponent = reduced_exp(x.k.min(_FORMATS[x.dtype].exp_range[1] + 1, abs(x)))
    half = times_power_of_two(q + 1, offset_exponent - 1)
    return half + 0.25 / half


def _log1p_or_log_of_twice(x: Value, near: Value) -> Value:
    """log1p(near), or log(2x) for an x so large that `near` may have overflowed."""
    far = x > 2.0**60
    result = log1p(where(far, x, near))
    return where(far, result + math.log(2), result)


def arcsinh(x: Value) -> Value:
    size, square = abs(x), x * x
    return copysign(_log1p_or_log_of_twice(size, size + square / (sqrt(square + 1) + 1)), x)


def arccosh(x: Value) -> Value:
    excess = x - 1
    near = excess + sqrt(x.k.fma(excess, excess, excess + excess))
    return where(x < 1, NAN, _log1p_or_log_of_twice(x, near))


def arctanh(x: Value) -> Value:
    size = abs(x)
    twice = size + size
    # The first form keeps the exact 2|x| as its leading term.
    ratio = where(size < 0.5, twice * size, twice) / (1 - size)
    return copysign(log1p(where(size < 0.5, twice + ratio, ratio)) * 0.5, x)


def sigmoid(x: Value) -> Value:
    small = exp_of_nonpositive(-abs(x))
    return where(x < 0, small, 1) / (small + 1)


def softplus(x: Value) -> Value:
    return x.k.max(0, x) + log1p(exp_of_nonpositive(-abs(x)))


def logaddexp(a: Value, b: Value) -> Value:
    gap = where(a == b, 0, abs(a - b))  # equal infinities would give NaN
    return a.k.max(a, b) + log1p(exp_of_nonpositive(-gap))


def mish(x: Value) -> Value:
    """x tanh(log(1 + e)) is x n / (n + 2), where e = exp(x) and n = e (e + 2)."""
    e = exp(x.k.min(_FORMATS[x.dtype].tanh_saturates, x))
    n = x.k.fma(e, e, e + e)
    return x * (n / (n + 2))


def _scaled_erfc(z: Value) -> Value:
    t = 2 / (z + 2)
    return t * polynomial(t - 0.5, polynomials.SCALED_ERFC[z.dtype])


def erf(x: Value) -> Value:
    k = x.k
    near = k.fma(x, polynomial(x * x, polynomials.ERF[x.dtype]), x)
    size = k.min(6.0, abs(x))  # erf is 1 from here, even in float64
    q, offset_exponent = reduced_exp(-(size * size))
    far = k.fma(-(q + 1) * power_of_two(offset_exponent), _scaled_erfc(size), 1)
    return where(size < 1, near, copysign(far, x))


def _normal_tail_float32(size: Value) -> Value:
    """One polynomial gives the tail's logarithm. The result is 0 once GELU's is under 2**-33."""
    k, offset, end = size.k, rounding_offset(float32), 6.75
    slope = polynomial(size, polynomials.NORMAL_TAIL)
    offset_exponent = k.fma(size, slope, offset - 1)
    r = k.fma(size, slope, (offset - 1) - offset_exponent)
    power = k.fma(r, polynomial(r, polynomials.EXP2[float32]), 1)
    tail = (power.bits + (offset_exponent.bits << _FORMATS[float32].fraction_bits)).view(float32)
    return where(size < end, tail, 0)


def normal_cdf(x: Value) -> Value:
    """The relative error stays small in the lower tail too, where (1 + erf) / 2 cancels."""
    if x.dtype == float32 and x.k.isa.fma:
        tail = _normal_tail_float32(abs(x))
        return where(x < 0, tail, 1 - tail)
    size = x.k.min(_FORMATS[x.dtype].erfc_underflows * math.sqrt(2), abs(x))
    q, offset_exponent = reduced_exp(*exact_product(size, size * -0.5))
    tail = _ldexp_nonpositive((q + 1) * 0.5 * _scaled_erfc(size * math.sqrt(0.5)), offset_exponent)
    return where(x < 0, tail, 1 - tail)
