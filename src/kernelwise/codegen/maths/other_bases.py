"""Exponentials and logarithms in bases 2 and 10, and the cube root.

Each is within 4 ulp, has C99's special values, and is exact if the result is a whole number.
"""

import math

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths import polynomials
from kernelwise.codegen.maths.arithmetic import clamp, copysign, where
from kernelwise.codegen.maths.floats import polynomial, rounding_offset
from kernelwise.codegen.maths.transcendental import (
    log1p,
    power_of_two,
    reduced_log,
    split_exponent,
    times_power_of_two,
    with_log_specials,
)

# The high part is so short that its product with any exponent is exact.
_LOG10_2_HIGH, _LOG10_2_LOW = 1233 / 4096, 4.6050389811952137e-06
# The binomial series of ((1 + d)**(1/3) - 1) / d.
_CUBE_ROOT_SERIES = (1 / 3, -1 / 9, 5 / 81, -10 / 243)


def exp2(x: Value) -> Value:
    limits, offset = np.finfo(x.dtype), rounding_offset(x.dtype)
    x = clamp(x, limits.minexp - limits.nmant - 2, limits.maxexp)
    offset_exponent = x + offset
    r = x - (offset_exponent - offset)
    power = x.k.fma(r, polynomial(r, polynomials.EXP2[x.dtype]), 1)
    return times_power_of_two(power, offset_exponent)


def log2(x: Value) -> Value:
    e, f, shortfall = reduced_log(x)
    return with_log_specials(x, x.k.fma(f - shortfall, 1 / math.log(2), e))


def log10(x: Value) -> Value:
    k, (e, f, shortfall) = x.k, reduced_log(x)
    rest = k.fma(f - shortfall, math.log10(math.e), e * _LOG10_2_LOW)
    return with_log_specials(x, k.fma(e, _LOG10_2_HIGH, rest))


def logaddexp2(a: Value, b: Value) -> Value:
    gap = where(a == b, 0, abs(a - b))  # equal infinities would give NaN
    return a.k.max(a, b) + log1p(exp2(-gap)) * (1 / math.log(2))


def cbrt(x: Value) -> Value:
    """A guess is cut so short that its cube is exact, and a series then corrects it."""
    k, offset, fraction_bits = x.k, rounding_offset(x.dtype), np.finfo(x.dtype).nmant
    m, e = split_exponent(abs(x))
    offset_third = k.fma(e, 1 / 3, offset)
    left = k.fma(offset_third - offset, -3, e)  # -1, 0 or 1
    up, down = 2 ** (1 / 3), 2 ** (-1 / 3)
    root_of_left = polynomial(left, (1, (up - down) / 2, (up + down) / 2 - 1))
    guess = polynomial(m, polynomials.CUBE_ROOT[x.dtype]) * root_of_left
    dropped = fraction_bits + 1 - (fraction_bits + 1) // 3
    guess = (guess.bits & -(1 << dropped)).view(x.dtype)
    cube = guess * guess * guess
    d = (m * power_of_two(left + offset) - cube) / cube
    root = k.fma(guess * d, polynomial(d, _CUBE_ROOT_SERIES), guess) * power_of_two(offset_third)
    return where((abs(x) > 0) & (abs(x) < math.inf), copysign(root, x), x)
