"""Random choices, and arrays of any strides that lie against guard pages."""

import random
from math import prod

import numpy as np

from kernelwise.core.kernels.problem import Operand
from kernelwise.testing.guard_pages import Guarded, Placement


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def one(self, *choices):
        return self.choice(choices)

    def order(self, rank):
        return tuple(self.sample(range(rank), rank))

    def whole(self, shape, dtype="f4", top=3, density=1.0):
        """Small whole numbers: their sums are exact in any order. It makes one draw at any size."""
        generator = np.random.default_rng(self.getrandbits(32))
        values = generator.integers(0 if np.dtype(dtype).kind in "ub" else -top, top + 1, shape)
        if density < 1:
            values = values * (generator.random(shape) < density)
        return np.asarray(values).astype(dtype)

    def extents(self, rank, longest):
        """A range for each axis. Short axes get their own code, so they keep one length."""
        ranges, budget = [], longest
        for _ in range(rank):
            if budget >= 40 and self.chance(0.6):
                top = min(budget, self.one(40, 80, 150, 600))
                ranges.append((top // 2, top))
            else:
                top = min(max(budget, 1), self.one(1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17))
                ranges.append((top, top))
            budget //= top
        self.shuffle(ranges)
        return ranges

    def shape(self, ranges):
        return tuple(self.randint(*each) for each in ranges)


class Form:
    """How an array lies in memory, whatever its size: axis order, steps, padding and placement."""

    def __init__(self, draw, rank, plain=0.5):
        self.order, self.steps, self.padding = tuple(range(rank)), [1] * rank, [0] * rank
        if not draw.chance(plain):
            self.order = draw.order(rank)
            if draw.chance(0.5):
                self.steps = [draw.one(1, 1, 1, -1, 2, -2, 3) for _ in range(rank)]
                self.padding = [draw.one(0, 0, 1) for _ in range(rank)]

    def empty(self, draw, dtype, shape):
        dtype = np.dtype(dtype)
        strides, stride = [0] * len(shape), dtype.itemsize
        for axis in reversed(self.order):
            strides[axis] = stride * self.steps[axis]
            stride *= max(shape[axis], 1) * abs(self.steps[axis]) + self.padding[axis]
        placement = draw.one(*[Placement.END] * 3, *Placement) if prod(shape) else Placement.START
        return Guarded(placement, Operand(dtype, tuple(shape), tuple(strides)))

    def holding(self, draw, values):
        guarded = self.empty(draw, values.dtype, values.shape)
        guarded.array[...] = values
        return guarded
