"""sin, cos, tan and their inverses, for float32 and float64.

Each is within 4 ulp for every finite argument, with or without FMA, and has C99's special values.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths import polynomials
from kernelwise.codegen.maths.arithmetic import copysign, rint, signbit, sqrt, where
from kernelwise.codegen.maths.floats import (
    exact_product,
    polynomial,
    rounding_offset,
    unordered_exact_sum,
)
from kernelwise.core.arrays.dtypes import float32, float64

_DIGIT_BITS = 24  # a digit's product with a float32, or with half a float64, is exact in float64
_DIGITS = [
    polynomials.TWO_OVER_PI >> shift & (2**_DIGIT_BITS - 1)
    for shift in range(1200 - _DIGIT_BITS, -1, -_DIGIT_BITS)
]


@cache
def _half_pi_parts(*widths: int) -> list[float]:
    """Numbers with these many significant bits, whose sum is pi / 2."""
    rest, parts = polynomials.HALF_PI, []
    for width in widths:
        unit = 1 << (rest.bit_length() - width)
        part = (rest + unit // 2) // unit * unit
        parts.append(part / 2**200)
        rest -= part
    return parts


def _reduce_ordinary(size: Value) -> tuple[Value, Value]:
    """Cody and Waite's reduction: the multiple of pi / 2 is subtracted in parts."""
    k, offset = size.k, rounding_offset(size.dtype)
    offset_quadrant = k.fma(size, 2 / math.pi, offset)
    r, n = size, offset_quadrant - offset
    if k.isa.fma:
        parts = _half_pi_parts(*[np.finfo(size.dtype).nmant + 1] * 3)
    else:  # a product of 33 bits and an n under 2**20 is exact in float64
        r, n = r.convert(float64), n.convert(float64)
        parts = _half_pi_parts(33, 53) if size.dtype == float32 else _half_pi_parts(33, 33, 33, 53)
    for part in parts:
        r = k.fma(n, -part, r)
    return r.convert(size.dtype), offset_quadrant


def _reduce_huge(size: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: multiply by each digit of 2 / pi in turn, modulo 4.

    A lane must be finite. It stops once the remaining digits cannot matter, even to the argument
    that is nearest to a multiple of pi / 2: within 2**-30 in float32, and 2**-62 in float64.
    """
    k, is_float64 = size.k, size.dtype == float64
    negligible = 2.0**-120 if is_float64 else 2.0**-60
    digits = _DIGITS if is_float64 else _DIGITS[: (128 + 60) // _DIGIT_BITS + 1]
    zero = k.constant(0, float64, size.lanes)
    quadrant, fraction, low = (k.variable(zero) for _ in range(3))
    weight, position = k.variable(size.convert(float64)), k.variable(0)
    for _ in k.loop_while(lambda: (weight.value > 0).any()):
        digit = k.lookup(digits, float64, position.value)
        scaled = weight.value * 2.0**-_DIGIT_BITS
        head = (scaled.bits & -(1 << 27)).view(float64)
        for part in (head, scaled - head) if is_float64 else (scaled,):
            term = part * digit
            term -= rint(term * 0.25) * 4
            total, error = unordered_exact_sum(fraction.value, term)
            whole = rint(total)
            quadrant.value += whole
            fraction.value = total - whole
            low.value += error
        if is_float64:  # without this, the low part would be rounded after a long cancellation
            fraction.value, low.value = unordered_exact_sum(fraction.value, low.value)
        weight.value = where(scaled > negligible, scaled, 0)
        position.value += 1
    high_part, low_part = _half_pi_parts(53, 53)
    r, r_low = exact_product(fraction.value, k.constant(high_part, float64))
    r += k.fma(fraction.value, low_part, k.fma(low.value, high_part, r_low))
    return r.convert(size.dtype), quadrant.value.convert(size.dtype) + rounding_offset(size.dtype)


def _reduce(x: Value) -> tuple[Value, Value]:
    """Give r and the low bits of n, where |x| = n pi / 2 + r and |r| is at most about pi / 4."""
    k, size = x.k, abs(x)
    reduced, offset_quadrant = map(k.variable, _reduce_ordinary(size))
    huge = size >= (2.0**40 if x.dtype == float64 and k.isa.fma else 2.0**20)
    with k.when(huge.any(), rarely=True):
        # Other lanes keep their result, so that it does not depend on their neighbours.
        huge &= size < math.inf
        r, n = _reduce_huge(where(huge, size, 0))
        reduced.value = where(huge, r, reduced.value)
        offset_quadrant.value = where(huge, n, offset_quadrant.value)
    return reduced.value, offset_quadrant.value.bits


def _odd_series(x: Value, square: Value, tables: Mapping[Any, Sequence[float]]) -> Value:
    return x.k.fma(x * square, polynomial(square, tables[x.dtype]), x)


def reduced_sin_and_cos(r: Value) -> tuple[Value, Value]:
    """For an |r| of at most about pi / 4."""
    cosine = polynomial(r * r, (1, -0.5, *polynomials.COS[r.dtype]))
    return _odd_series(r, r * r, polynomials.SIN), cosine


def _flip_sign(x: Value, by: Value) -> Value:
    """Negate the lanes in which the integer `by` has its top bit set."""
    return (x.bits ^ by & 1 << (8 * x.dtype.itemsize - 1)).view(x.dtype)


def sin_and_cos(x: Value) -> tuple[Value, Value]:
    r, n = _reduce(x)
    sine, cosine = reduced_sin_and_cos(r)
    even, shift = (n & 1) == 0, 8 * x.dtype.itemsize - 2
    return (
        _flip_sign(where(even, sine, cosine), x.bits ^ n << shift),
        _flip_sign(where(even, cosine, sine), (n + 1) << shift),
    )


def sin(x: Value) -> Value:
    return sin_and_cos(x)[0]


def cos(x: Value) -> Value:
    return sin_and_cos(x)[1]


def tan(x: Value) -> Value:
    r, n = _reduce(x)
    tangent = _odd_series(r, r * r, polynomials.TAN)
    return _flip_sign(where((n & 1) == 0, tangent, -1 / tangent), x.bits)


def _reduced_arcsin(x: Value) -> tuple[Value, Value]:
    """Where |x| is near 0, arcsin(|x|), and elsewhere arccos(|x|) / 2. Then where it is near 0."""
    size = abs(x)
    near = size <= 0.5
    square = where(near, x * x, x.k.fma(size, -0.5, 0.5))
    return _odd_series(where(near, size, sqrt(square)), square, polynomials.ARCSIN), near


def arcsin(x: Value) -> Value:
    angle, near = _reduced_arcsin(x)
    high, low = _half_pi_parts(*[np.finfo(x.dtype).nmant + 1] * 2)
    return copysign(where(near, angle, x.k.fma(angle, -2, high) + low), x)


def arccos(x: Value) -> Value:
    angle, near = _reduced_arcsin(x)
    far = where(x < 0, x.k.fma(angle, -2, math.pi), angle + angle)
    return where(near, math.pi / 2 - copysign(angle, x), far)


def arctan(x: Value) -> Value:
    size = abs(x)
    far = size > 1
    t = where(far, 1 / size, size)
    angle = _odd_series(t, t * t, polynomials.ARCTAN)
    return copysign(where(far, math.pi / 2 - angle, angle), x)


def arctan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    t = where(steep, run, rise) / where(steep, rise, run)
    t = where(rise == run, where(run == 0, run, 1), t)  # two zeros or infinities would give NaN
    angle = _odd_series(t, t * t, polynomials.ARCTAN)
    angle = where(steep, math.pi / 2 - angle, angle)
    return copysign(where(signbit(x), math.pi - angle, angle), y)
