"""Where in its input each output of a Resize lies, as exact fractions.

In floats, a position that should be whole or halfway falls to either side by rounding, and the
nearest element is then the wrong one.
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import is_symbolic, maximum, pin
from kernelwise.graph.ir import builder, composites, size_arrays
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import apply

Line: TypeAlias = tuple[int, int, int]
"""Output `i` lies at `(first + i * step) / denominator`. Any of the three may be symbolic."""


class AxisResize(NamedTuple):
    """How one axis is resized. `start` and `end` bound the part that is cropped, from 0 to 1."""

    axis: int
    extent: int
    out: int
    up: int  # the scale is up / down
    down: int
    start: Fraction
    end: Fraction

    @property
    def changes_nothing(self) -> bool:
        whole = self.start == 0 and self.end == 1
        return whole and (self.up, self.out) == (self.down, self.extent)


def simplest_fraction(number: float) -> Fraction:
    """The simple fraction that a float32 stands for, such as 3/5 for 0.60000002."""
    exact = Fraction(number)
    simple = (exact.limit_denominator(10**digits) for digits in range(7))
    return next((each for each in simple if float(np.float32(float(each))) == number), exact)


def _cropped(s: AxisResize) -> Line:
    unit, last = s.start.denominator * s.end.denominator, s.extent - 1
    start, end = int(s.start * unit) * last, int(s.end * unit) * last
    if s.out == 1:
        return start + end, 0, 2 * unit
    return start * (s.out - 1), end - start, unit * (s.out - 1)


def _half_pixel(s: AxisResize, shift: int = 0) -> Line:
    return s.down - s.up + shift, 2 * s.down, 2 * s.up


TRANSFORMATIONS: dict[str, Callable[[AxisResize], Line]] = {
    "asymmetric": lambda s: (0, s.down, s.up),
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda s: _half_pixel(s, s.extent * s.up - s.out * s.down),
    "pytorch_half_pixel": lambda s: _half_pixel(s) if s.out > 1 else (0, 0, 1),
    "tf_half_pixel_for_nn": lambda s: (s.down, 2 * s.down, 2 * s.up),
    "align_corners": lambda s: (0, s.extent - 1, maximum(1, s.out - 1)),
    "tf_crop_and_resize": _cropped,
}
PERIODIC = TRANSFORMATIONS.keys() - {"align_corners", "tf_crop_and_resize"}
# Each rounds up where this comparison holds for the fraction.
ROUNDINGS = {
    "round_prefer_floor": ("greater", 0.5),
    "round_prefer_ceil": ("greater_equal", 0.5),
    "floor": ("greater", 1.0),
    "ceil": ("greater", 0.0),
}


class SourcePositions(NamedTuple):
    """The position in the input of each output along an axis."""

    whole: Value  # int64
    fraction: Value  # float64. It is 0 or one half only if it is exactly that.
    last: Value  # the input's last index

    @staticmethod
    def of(transformation: str, s: AxisResize) -> SourcePositions:
        first, step, denominator = line = TRANSFORMATIONS[transformation](s)
        last = size_arrays.from_formulas(s.extent - 1)
        if maximum(first, -first) + maximum(step, -step) * s.out + denominator >= 2**53:
            first, step, denominator = pin(line)
            exact = first + step * np.arange(s.out, dtype=object)
            whole = (exact // denominator).clip(-(2**62), 2**62).astype(np.int64)
            return SourcePositions(whole, (exact % denominator / denominator).astype(float), last)
        outputs = composites.arange(s.out)
        # Folded into formulas, each output's position would have guards of its own.
        outputs = builder.as_node(outputs) if is_symbolic(line) else outputs
        start, stride, divisor = map(size_arrays.from_formulas, line)
        numerators = apply("add", apply("multiply", outputs, stride), start)
        rest = builder.cast(apply("remainder", numerators, divisor), dtypes.float64)
        fraction = apply("divide", rest, builder.cast(divisor, dtypes.float64))
        return SourcePositions(apply("floor_divide", numerators, divisor), fraction, last)

    def clipped(self, indices: Value) -> Value:
        return apply("clamp", indices, 0, self.last)

    def nearest(self, rounding: str) -> Value:
        comparison, bound = ROUNDINGS[rounding]
        return self.clipped(apply("add", apply(comparison, self.fraction, bound), self.whole))

    def inside(self) -> Value:
        ceiling = apply("add", apply("greater", self.fraction, 0), self.whole)
        ends = apply("greater_equal", self.whole, 0), apply("less_equal", ceiling, self.last)
        return apply("bitwise_and", *ends)
