"""Functions that work on a float's exponent or its last place. They give NumPy's bits."""

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths import casts
from kernelwise.codegen.maths.arithmetic import where
from kernelwise.codegen.maths.floats import with_rare_lanes
from kernelwise.core.arrays.dtypes import SIGNED, int32


def ldexp(x: Value, exponent: Value) -> Value:
    k, limits = x.k, np.finfo(x.dtype)
    lowest, highest = limits.minexp, limits.maxexp - 1

    def power_of_two(n: Value) -> Value:
        return ((n + highest).convert(SIGNED[x.dtype.itemsize]) << limits.nmant).view(x.dtype)

    def in_three_steps() -> Value:
        n, scaled = k.min(k.max(exponent, 3 * lowest), 3 * highest).convert(int32), x
        # A step down stops short, so that only the last one can round a result that is not zero.
        down = k.constant(lowest + limits.nmant + 1, int32)
        for _ in range(2):
            step = where(n > highest, highest, where(n < lowest, down, 0))
            n, scaled = n - step, scaled * power_of_two(step)
        return scaled * power_of_two(k.min(k.max(n, lowest), highest))

    beyond = (exponent < lowest) | (exponent > highest)
    return with_rare_lanes(x * power_of_two(exponent), beyond, in_three_steps)


def nextafter(start: Value, goal: Value, dtype: np.dtype) -> Value:
    """The values have the carrier of `dtype`, because a step depends on its precision."""
    a, b = casts.widen(start, dtype), casts.widen(goal, dtype)
    stepped = where((a < b) == (a > 0), start.bits + 1, start.bits - 1)
    smallest = goal.bits & 1 << (8 * dtype.itemsize - 1) | 1
    moved = where(a == 0, smallest, stepped).view(start.dtype)
    return where(a != a, start, where((a < b) | (a > b), moved, goal))
