"""Powers, with shorter code for the exponents that programs commonly write.

Each is within 4 ulp and has C99's special values.
"""

import math
from typing import NamedTuple

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths.arithmetic import integer_power, repeated_product, sqrt, where
from kernelwise.codegen.maths.floats import exact_product
from kernelwise.codegen.maths.transcendental import general_power

_LARGEST_EXPONENT = 32
_COMMON_EXPONENTS = (2, 0.5, 3, -1)


class _Product(NamedTuple):
    """A product of several factors, and the error that its roundings have gathered."""

    rounded: Value
    error: Value | None = None

    def times(self, other: "_Product") -> "_Product":
        rounded, error = exact_product(self.rounded, other.rounded)
        for a, b in (self, other), (other, self):
            if a.error is not None:
                error = rounded.k.fma(a.error, b.rounded, error)
        return _Product(rounded, error)


def _needs_compensation(exponent: float) -> bool:
    """Whether plain arithmetic could be more than 4 ulp out, since it rounds over four times.

    A sixth power rounds five times, but its partial products cannot all be at their worst at once.
    """
    whole, half = divmod(abs(exponent), 1)
    roundings = whole - 1 + 2 * bool(half) + (exponent < 0)
    return roundings > 4 and exponent != 6


def _positive_power(x: Value, exponent: float, compensate: bool) -> Value:
    whole, half = divmod(exponent, 1)
    if half:
        x = where(x == -math.inf, math.inf, x + 0.0)  # the sum turns -0.0 into 0.0
        if not whole:
            return sqrt(x)
    if compensate:
        rounded, error = repeated_product(_Product(x), int(whole), _Product.times)
        assert error is not None
        product = where((abs(rounded) < math.inf) & (rounded != 0), rounded + error, rounded)
    else:
        product = repeated_product(x, int(whole))
    return product * sqrt(x) if half else product


def _by_multiplying(x: Value, exponent: float) -> Value:
    """The exponent must be a multiple of 1/2."""
    k, size, compensate = x.k, abs(exponent), _needs_compensation(exponent)
    if exponent == 0:
        return k.constant(1, x.dtype, x.lanes)
    if exponent > 0:
        return _positive_power(x, size, compensate)
    if size <= 1:
        return 1 / _positive_power(x, size, compensate)
    # The divisor could leave the range where the result does not, so x moves towards 1 first.
    shift, large = 2 * math.ceil((np.finfo(x.dtype).nmant + 3) / (2 * size)), abs(x) > 1

    def factor(bits: float) -> Value:
        return where(large, 2.0**-bits, k.constant(2.0**bits, x.dtype))

    return factor(shift * size) / _positive_power(x * factor(shift), size, compensate)


def power(x: Value, y: Value) -> Value:
    if not x.is_float:
        return integer_power(x, y)
    if y.known is not None:
        exponent = float(y.dtype.type(y.known))
        small = (2 * exponent).is_integer() and abs(exponent) <= _LARGEST_EXPONENT
        # Without FMA, the error of a product is costly to find and may overflow.
        if small and (x.k.isa.fma or not _needs_compensation(exponent)):
            return _by_multiplying(x, exponent).spread(max(x.lanes, y.lanes))
    return general_power(x, y)


def power_by_scalar(x: Value, y: Value) -> Value:
    """An exponent that arrives at run time is compared with the few that need no logarithm."""
    if y.known is not None:
        return power(x, y)
    y = y.lane(0)

    def first_that_applies(*exponents: float) -> Value:
        if not exponents:
            return general_power(x, y)
        first, *others = exponents
        return x.k.choose(
            y == first, lambda: _by_multiplying(x, first), lambda: first_that_applies(*others)
        )

    return first_that_applies(*_COMMON_EXPONENTS)
