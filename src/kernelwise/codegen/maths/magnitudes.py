"""The length of a pair of floats, without overflow or underflow on the way."""

import math
from typing import NamedTuple

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths.arithmetic import isinf, sqrt, where
from kernelwise.codegen.maths.floats import with_rare_lanes


class Scaling(NamedTuple):
    """How to bring a pair of floats to where the sum of their squares is a normal number."""

    large: Value
    small: Value
    bits: int  # a large pair is divided by 2**bits, and a small one is multiplied by it

    @staticmethod
    def of(a: Value, b: Value) -> "Scaling":
        """A pair with a NaN counts as large. Two zeros are common, and need no scaling."""
        size, reach = abs(a) + abs(b), np.finfo(a.dtype).maxexp * 3 // 8
        return Scaling(~(size < 2.0**reach), (size < 2.0**-reach) & (size > 0), 2 * reach)

    def pick(self, dtype: np.dtype, if_large: float, if_small: float, otherwise: float) -> Value:
        rest = where(self.small, if_small, self.large.k.constant(otherwise, dtype))
        return where(self.large, if_large, rest)

    def apply(self, x: Value) -> Value:
        return x * self.pick(x.dtype, 2.0**-self.bits, 2.0**self.bits, 1)

    def undo(self, x: Value, degree: float = 1) -> Value:
        """For an x that is proportional to this power of the scale."""
        factor = 2.0 ** (self.bits * degree)
        return x * self.pick(x.dtype, factor, 1 / factor, 1)


def sum_of_squares(a: Value, b: Value) -> Value:
    return a.k.fma(a, a, b * b)


def hypot(a: Value, b: Value) -> Value:
    """An infinity wins over a NaN, as in C."""
    scaling = Scaling.of(a, b)

    def scaled() -> Value:
        length = scaling.undo(sqrt(sum_of_squares(scaling.apply(a), scaling.apply(b))))
        return where(isinf(a) | isinf(b), math.inf, length)

    return with_rare_lanes(sqrt(sum_of_squares(a, b)), scaling.large | scaling.small, scaled)
