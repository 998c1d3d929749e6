"""The common functions of `scipy.special`, for float32 and float64, with SciPy's special values."""

import math

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths import polynomials
from kernelwise.codegen.maths.arithmetic import copysign, floor, isfinite, rint, where
from kernelwise.codegen.maths.floats import (
    exact_product,
    long_polynomial,
    polynomial,
    with_rare_lanes,
)
from kernelwise.codegen.maths.transcendental import (
    log,
    log1p,
    reduced_exp,
    softplus,
    times_power_of_two,
)
from kernelwise.codegen.maths.trigonometric import reduced_sin_and_cos

INF = math.inf
_STIRLING_FROM = 8.0


def _erfcx_of_nonnegative(z: Value) -> Value:
    """The polynomial is nearly constant, so the rounding of its argument hardly matters."""
    bounded = z.k.min(2.0**60, z)  # the quotient of infinities would be NaN
    u = z.k.fma(bounded / (bounded + 3), 2, -1)
    return long_polynomial(u, polynomials.ERFCX[z.dtype]) / (z + 0.5)


def _times_gaussian(factor: Value, size: Value, rate: float) -> Value:
    """factor * exp(rate * size**2), where the rate is a power of two or the negative of one."""
    limits = np.finfo(size.dtype)
    reach = limits.maxexp + 2 if rate > 0 else limits.minexp - limits.nmant - 2
    size = size.k.min(math.sqrt(reach * math.log(2) / rate), size)
    q, offset_exponent = reduced_exp(*exact_product(size, size * rate))
    return times_power_of_two(size.k.fma(q, factor, factor), offset_exponent)


def erfc(x: Value) -> Value:
    tail = _times_gaussian(_erfcx_of_nonnegative(abs(x)), abs(x), -1)
    return where(x < 0, 2 - tail, tail)


def erfcx(x: Value) -> Value:
    mirrored, two = _erfcx_of_nonnegative(abs(x)), x.k.constant(2, x.dtype)
    return with_rare_lanes(mirrored, x < 0, lambda: _times_gaussian(two, -x, 1) - mirrored)


def ndtr(x: Value) -> Value:
    """Unlike GELU's `normal_cdf`, it is accurate to the end of the lower tail in float32 too."""
    tail = _times_gaussian(_erfcx_of_nonnegative(abs(x) * math.sqrt(0.5)) * 0.5, abs(x), -0.5)
    return where(x < 0, tail, 1 - tail)


def logit(x: Value) -> Value:
    """Its magnitude is log1p((1 - 2p) / p), where p is the lesser of x and 1 - x."""
    p = x.k.min(1 - x, x)
    tiny = p < 2.0**-60  # the quotient could overflow, and -log(p) is as good
    excess = (1 - (p + p)) / p
    total = excess + 1
    lost = where(tiny, 0, (excess - (total - 1)) / total)
    return copysign(log(where(tiny, p, total)) + lost, x - 0.5)


def log_expit(x: Value) -> Value:
    return -softplus(-x)


def xlogy(x: Value, y: Value) -> Value:
    return where((x == 0) & (y == y), 0, x * log(y))


def xlog1py(x: Value, y: Value) -> Value:
    return where((x == 0) & (y == y), 0, x * log1p(y))


def entr(x: Value) -> Value:
    return where(x < 0, -INF, where(x == 0, 0, -x * log(x)))


def _gammaln_without_reflection(x: Value) -> Value:
    """For x above -3/4. A small x is moved to 2 + t by gamma's recurrence, with t in [-3/4, 1/4).

    The polynomial is multiplied by t (1 + t), so the result is accurate near its zeros at 1 and 2.
    """
    k = x.k
    t = x - floor(x + 0.75)
    below, large = x < 1.25, x >= _STIRLING_FROM
    factors = where(x < 0.25, abs(k.fma(x, x, x)), where(below, x, 1))
    for step in range(1, int(_STIRLING_FROM) - 1):
        factors *= where(x >= step + 1.25, x - step, 1)
    logarithm = log(where(large, x, factors))
    central = long_polynomial(t, polynomials.LOG_GAMMA[x.dtype])
    near = k.fma(k.fma(t, t, t), central, where(below, -logarithm, logarithm))

    inverse, constant = 1 / x, (math.log(2 * math.pi) - 1) / 2
    series = k.fma(inverse, polynomial(inverse * inverse, polynomials.STIRLING[x.dtype]), constant)
    return where(large, k.fma(x - 0.5, logarithm - 1, series), near)


def gammaln(x: Value) -> Value:
    """Below -2 the two terms of the reflection cancel near each zero, so the error is absolute."""
    reflects = x < -0.5
    direct = _gammaln_without_reflection(where(reflects, -x, x))

    def reflected() -> Value:
        distance = abs(x - rint(x))
        sine, cosine = reduced_sin_and_cos(distance * (math.pi / 2))
        result = -log(sine * cosine * x * (-2 / math.pi)) - direct
        return where(isfinite(x), where(distance == 0, INF, result), x)

    return with_rare_lanes(direct, reflects, reflected)
