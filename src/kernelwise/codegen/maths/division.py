"""Remainders and floored quotients of integers and floats. They give NumPy's bits."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths.arithmetic import copysign, floor, where
from kernelwise.codegen.maths.floats import exact_product
from kernelwise.core.arrays.dtypes import float64, int32


def _long_fmod(a: Value, b: Value) -> Value:
    """C's fmod, by long division in binary: every subtraction is exact."""
    k, divisor = a.k, abs(b)
    defined = (abs(a) < math.inf) & (divisor > 0)
    rest = k.variable(where(defined, abs(a), math.nan))
    step = k.variable(where(defined & (divisor <= abs(a)), divisor, 0))

    def can_double() -> Value:
        return (step.value > 0) & (step.value + step.value <= rest.value)

    for _ in k.loop_while(lambda: can_double().any()):
        step.value = where(can_double(), step.value + step.value, step.value)
    for _ in k.loop_while(lambda: (step.value > 0).any()):
        rest.value = where(rest.value >= step.value, rest.value - step.value, rest.value)
        step.value = where(step.value > divisor, step.value * 0.5, 0)
    return copysign(rest.value, a)


def _long_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    rest = _long_fmod(a, b)
    quotient = (a - rest) / b
    wrong_sign = (rest != 0) & ((b < 0) != (rest < 0))
    quotient = where(wrong_sign, quotient - 1, quotient)
    whole = floor(quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    whole = where(b == 0, a / b, where(quotient == 0, copysign(0, a / b), whole))
    return whole, where(wrong_sign, rest + b, where(rest == 0, copysign(0, b), rest))


def _short_divmod(a: Value, b: Value) -> tuple[Value, Value, Value]:
    """The floored quotient, a remainder whose zero has either sign, and where the two are right.

    The rounded quotient is at most 1 too large. The remainder then has the wrong sign and is exact.
    """
    k, whole = a.k, floor(a / b)
    if k.isa.fma:
        rest = k.fma(-whole, b, a)
    else:
        product, error = exact_product(whole, b)
        rest = a - product - error
    # NumPy's own quotient is rounded twice, and so is the true one only below this limit.
    ordinary = (abs(whole) < 2.0 ** (np.finfo(a.dtype).nmant - 2)) & (abs(rest) < math.inf)
    wrong_sign = rest * copysign(1, b) < 0
    return where(wrong_sign, whole - 1, whole), where(wrong_sign, rest + b, rest), ordinary


def _unless_unusual(
    ordinary: Value, usual: Sequence[Value], slowly: Callable[[], Sequence[Value]]
) -> list[Value]:
    """If any lane is not ordinary, all take the slow way, which gives the same bits."""
    results = [ordinary.k.variable(value) for value in usual]
    with ordinary.k.when((~ordinary).any(), rarely=True):
        for result, value in zip(results, slowly(), strict=True):
            result.value = value
    return [result.value for result in results]


def _rounded_down(a: Value, b: Value) -> tuple[Value, Value]:
    """For signed integers, and a divisor on which the machine does not trap."""
    quotient = a // b
    rest = a - quotient * b
    wrong_sign = (rest != 0) & ((rest ^ b) < 0)
    return where(wrong_sign, quotient - 1, quotient), where(wrong_sign, rest + b, rest)


def _divmod_by_constant(a: Value, b: Value) -> tuple[Value, Value]:
    divisor, zero = int(b.known), a.k.constant(0, a.dtype, a.lanes)
    if divisor in (0, -1):
        return a * divisor, zero
    if divisor < 0:
        return _rounded_down(a, b)
    if divisor.bit_count() == 1:
        return a >> divisor.bit_length() - 1, a & divisor - 1
    # For a negative a, the floored quotient is ~(~a // b), in which nothing is negative.
    sign = a >> 8 * a.dtype.itemsize - 1 if a.dtype.kind == "i" else zero
    quotient = ((a ^ sign).bits // divisor).view(a.dtype) ^ sign
    return quotient, a - quotient * b


def _traps(b: Value) -> Value:
    """The divisors on which the machine's integer division may trap."""
    return b == 0 if b.dtype.kind == "u" else (b == 0) | (b == -1)


def _machine_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    safe = where(_traps(b), 1, b)
    if a.dtype.kind == "u":
        return where(b == 0, 0, a // safe), a % safe
    quotient, rest = _rounded_down(a, safe)
    return where(b == 0, 0, where(b == -1, -a, quotient)), rest


def _integer_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """No CPU divides vectors of integers. Small ones are divided exactly as floats."""
    if b.known is not None:
        return _divmod_by_constant(a, b)
    if a.lanes < 4 or a.dtype.itemsize < 4 or a.k.isa.architecture == "nvptx64":
        return _machine_divmod(a, b)
    x, y = (each.convert(int32) for each in (a, b))
    whole = (x.convert(float64) / y.convert(float64)).convert(int32)
    usual = [each.convert(a.dtype) for each in (whole, x - whole * y)]
    ordinary = ((a | b).bits < 2**31) & (b != 0)
    quotient, rest = _unless_unusual(ordinary, usual, lambda: _machine_divmod(a, b))
    return quotient, rest


def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of `a`. For integers, a divisor of 0 gives 0."""
    a, b = a.k.match(a, b)
    if a.is_float:
        _, rest, ordinary = _short_divmod(abs(a), abs(b))
        return _unless_unusual(ordinary, [copysign(rest, a)], lambda: [_long_fmod(a, b)])[0]
    if b.known is None:
        return a % where(_traps(b), 1, b)
    return a % (1 if int(b.known) in (0, -1) else b)


def floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient rounded down, and the remainder with the sign of `b`."""
    a, b = a.k.match(a, b)
    if not a.is_float:
        return _integer_divmod(a, b)
    whole, rest, ordinary = _short_divmod(a, b)
    whole, rest = _unless_unusual(ordinary, [whole, copysign(rest, b)], lambda: _long_divmod(a, b))
    return whole, rest
