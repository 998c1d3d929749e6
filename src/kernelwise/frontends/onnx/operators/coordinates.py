"""Where in its input each output of a Resize lies, as exact fractions.

In floats, a position that should be whole or halfway falls to either side by rounding, and the
nearest element is then the wrong one.
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from math import lcm
from typing import Any, NamedTuple

import numpy as np

_HALF = Fraction(1, 2)


class AxisResize(NamedTuple):
    """How one axis is resized. `start` and `end` bound the part that is cropped, from 0 to 1."""

    axis: int
    extent: int
    out: int
    scale: Fraction
    start: Fraction
    end: Fraction

    @property
    def unchanged(self) -> AxisResize:
        return self._replace(out=self.extent, scale=Fraction(1), start=Fraction(0), end=Fraction(1))


def simplest_fraction(number: float) -> Fraction:
    """The simple fraction that a float32 stands for, such as 3/5 for 0.60000002."""
    exact = Fraction(number)
    simple = (exact.limit_denominator(10**digits) for digits in range(7))
    return next((each for each in simple if float(np.float32(float(each))) == number), exact)


def _cropped(at: int, s: AxisResize) -> Fraction:
    share = _HALF if s.out == 1 else Fraction(at, s.out - 1)
    return (s.start + share * (s.end - s.start)) * (s.extent - 1)


def _half_pixel(at: int, s: AxisResize) -> Fraction:
    return (at + _HALF) / s.scale - _HALF


# Each is linear in the output's index.
TRANSFORMATIONS: dict[str, Callable[[int, AxisResize], Fraction]] = {
    "asymmetric": lambda at, s: at / s.scale,
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda at, s: (s.extent - s.out / s.scale) / 2 + _half_pixel(at, s),
    "pytorch_half_pixel": lambda at, s: _half_pixel(at, s) if s.out > 1 else Fraction(0),
    "tf_half_pixel_for_nn": lambda at, s: (at + _HALF) / s.scale,
    "align_corners": lambda at, s: Fraction(at * (s.extent - 1), max(1, s.out - 1)),
    "tf_crop_and_resize": _cropped,
}
# Each rounds a numerator over a denominator.
ROUNDINGS: dict[str, Callable[[Any, int], Any]] = {
    "round_prefer_floor": lambda n, d: -((d - 2 * n) // (2 * d)),
    "round_prefer_ceil": lambda n, d: (2 * n + d) // (2 * d),
    "floor": lambda n, d: n // d,
    "ceil": lambda n, d: -(-n // d),
}


class SourcePositions(NamedTuple):
    """The position in the input of each output along an axis."""

    numerators: np.ndarray
    denominator: int
    extent: int

    @staticmethod
    def of(transformation: str, s: AxisResize) -> SourcePositions:
        first, second = (TRANSFORMATIONS[transformation](at, s) for at in (0, 1))
        denominator = lcm(first.denominator, second.denominator)
        start, step = int(first * denominator), int((second - first) * denominator)
        largest = abs(start) + abs(step) * s.out + denominator * (s.extent + 1)
        outputs = np.arange(s.out, dtype=np.int64 if largest < 2**61 else object)
        return SourcePositions(start + step * outputs, denominator, s.extent)

    def nearest(self, rounding: str) -> np.ndarray:
        rounded = ROUNDINGS[rounding](self.numerators, self.denominator)
        return np.asarray(rounded.clip(0, self.extent - 1), np.int64)

    def as_floats(self) -> np.ndarray:
        return np.asarray(self.numerators / self.denominator, np.float64)

    def inside(self) -> np.ndarray:
        last = (self.extent - 1) * self.denominator
        return np.asarray((self.numerators >= 0) & (self.numerators <= last), bool)
