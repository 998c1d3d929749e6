"""Winograd's transforms along one axis, from the points that polynomials are evaluated at.

The points are 0, infinity, and a pair r and -r for each radius. A pair's two rows share their
even and their odd terms, which halves the arithmetic.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from kernelwise.codegen.language.values import Value

RADII = {
    4: (1.0,),
    6: (11 / 16, 23 / 16),  # The usual radii, 1 and 2, gave five times the worst error.
    8: (1 / 2, 1.0, 2.0),  # These two rows have the least typical error on a grid of sixteenths.
    10: (7 / 16, 13 / 16, 5 / 4, 19 / 8),
}
"""Keyed by the number of points, which is that of the inputs that a patch has along the axis."""


class Transforms(NamedTuple):
    """outputs = output @ ((weight @ window) * (input @ inputs)), along one axis."""

    input: np.ndarray
    weight: np.ndarray
    output: np.ndarray


@cache
def transforms(side: int, window: int = 3) -> Transforms:
    """`side` is the number of outputs."""
    size = side + window - 1
    points = np.array([0, *(sign * radius for radius in RADII[size] for sign in (1, -1))])
    made = Transforms(np.zeros((size, size)), np.zeros((size, window)), np.zeros((side, size)))
    for row, point in enumerate(points):
        others = np.delete(points, row)
        made.input[row, :-1] = np.poly(others)[::-1]
        made.weight[row] = point ** np.arange(window) / np.prod(point - others)
        made.output[:, row] = point ** np.arange(side)
    made.input[-1] = np.poly(points)[::-1]
    made.weight[-1, -1] = made.output[-1, -1] = 1
    return made


def weighted_sum(factors: Sequence[float] | np.ndarray, values: Sequence[Value]) -> Value:
    terms = [(float(f), value) for f, value in zip(factors, values, strict=True) if f]
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = value.k.fma(value, factor, total)
    return total


def transform_inputs(values: Sequence[Value]) -> list[Value]:
    matrix, pairs = transforms(len(values) - 2).input, []  # It is the same for every window.
    for number, radius in enumerate(RADII[len(values)]):
        row = matrix[1 + 2 * number]
        even = weighted_sum(row[::2], values[::2])
        odd = weighted_sum(row[1::2] / radius, values[1::2])
        pairs += [weighted_sum([1, sign * radius], [even, odd]) for sign in (1, -1)]
    return [weighted_sum(matrix[0], values), *pairs, weighted_sum(matrix[-1], values)]


def transform_products(products: Sequence[Value], window: int = 3) -> list[Value]:
    first, *paired, last = products
    pairs = list(zip(paired[::2], paired[1::2], strict=True))
    by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        weighted_sum([row[0], *row[1:-1:2], row[-1]], [first, *by_parity[number % 2], last])
        for number, row in enumerate(transforms(len(products) + 1 - window, window).output)
    ]
