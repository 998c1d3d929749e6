"""Kernel code that accumulates sums, products and extremes, for reductions and normalisations.

Float sums are accurate at any length, because an accumulator takes at most `MAX_PARTIAL_SUM_TERMS`
terms before it is added to a float64 total.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from kernelwise.codegen.language.shuffles import fold_lanes
from kernelwise.codegen.language.values import Builder, Index, Value, Variable
from kernelwise.codegen.maths import vector_maths
from kernelwise.core.arrays.dtypes import float64, int32
from kernelwise.ops.pooling import highest, lowest
from kernelwise.ops.reductions import MAX_PARTIAL_SUM_TERMS

_CHAINS = 4  # independent accumulators, to hide the latency of combining

COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": vector_maths.add,
    "prod": vector_maths.multiply,
    "max": vector_maths.maximum,
    "min": vector_maths.minimum,
    "nanmax": lambda a, b: a.k.max(b, a),  # ignores NaN
}


def identity(how: str, dtype: np.dtype) -> Any:
    if how == "min":
        return highest(dtype)
    return 0 if how == "sum" else 1 if how == "prod" else lowest(dtype)


def total_dtype(how: str, dtype: np.dtype) -> np.dtype:
    return float64 if how == "sum" and dtype.kind == "f" else dtype


def reduce_lanes(how: str, value: Value) -> Value:
    return fold_lanes(value, COMBINE[how])


class Totals:
    """`count` running totals. A `terms` function gives one vector for each of them."""

    def __init__(self, k: Builder, how: str, dtype: np.dtype, lanes: int, count: int = 1) -> None:
        self._k, self._how, self._lanes = k, how, lanes
        self._identity = k.constant(identity(how, dtype), dtype, lanes)
        wide = total_dtype(how, dtype)
        self._totals = [k.variable(self._identity.convert(wide)) for _ in range(count)]

    @property
    def values(self) -> list[Value]:
        return [total.value for total in self._totals]

    def _accumulators(self) -> list[Variable]:
        return [self._k.variable(self._identity) for _ in self._totals]

    def _accumulate(self, accumulators: list[Variable], terms: Sequence[Value]) -> None:
        for accumulator, term in zip(accumulators, terms, strict=True):
            accumulator.value = COMBINE[self._how](
                accumulator.value, term.spread(self._lanes).convert(accumulator.value.dtype)
            )

    def add_first(self, count: Value, terms: Sequence[Value]) -> None:
        """Add the first `count` lanes of one vector to each total."""
        active = self._k.first_lanes(count, self._lanes)
        self._accumulate(self._totals, [self._k.where(active, t, self._identity) for t in terms])

    def vertical(self, extent: Index, terms: Callable[[Value], Sequence[Value]]) -> None:
        """Each lane reduces a line of its own. `terms(i)` gives term `i` of every lane."""
        k = self._k
        for start in k.range(0, extent, MAX_PARTIAL_SUM_TERMS):
            run = self._accumulators()
            for index in k.range(start, k.min(start + MAX_PARTIAL_SUM_TERMS, extent)):
                self._accumulate(run, terms(index))
            self._accumulate(self._totals, [accumulator.value for accumulator in run])

    def horizontal(
        self, extent: Value, terms: Callable[[Value], Sequence[Value]], chains: int = _CHAINS
    ) -> None:
        """The lanes share a line of at least `lanes` terms. `terms(i)` gives those from `i` on."""
        k, lanes = self._k, self._lanes
        stride = chains * lanes
        for start in k.range(0, extent, MAX_PARTIAL_SUM_TERMS // _CHAINS * stride):
            stop = k.min(start + MAX_PARTIAL_SUM_TERMS // _CHAINS * stride, extent)
            whole = stop - ((stop - start) & (stride - 1))
            runs = [self._accumulators() for _ in range(chains)]
            for index in k.range(start, whole, stride):
                for number, run in enumerate(runs):
                    self._accumulate(run, terms(index + number * lanes))
            for index in k.range(whole, stop, lanes):
                # The last vector overlaps the one before, so lanes already counted are masked.
                at = k.min(index, extent - lanes)
                new = k.vector(range(lanes), int32) >= (index - at).convert(int32)
                self._accumulate(
                    runs[0], [k.where(new, term, self._identity) for term in terms(at)]
                )
            by_total = zip(*runs, strict=True)
            merged = [reduce(COMBINE[self._how], (a.value for a in own)) for own in by_total]
            self._accumulate(self._totals, merged)

    def short_horizontal(
        self, extent: Value, terms: Callable[[Value, Value], Sequence[Value]]
    ) -> None:
        """The lanes share a line of fewer than `lanes` terms. `terms(i, n)` gives n from `i` on.

        They are added in the order of `horizontal` with the widest vector that the line fills.
        """
        k, run = self._k, self._accumulators()
        width = k.index(1)
        for bit in range(1, self._lanes.bit_length() - 1):
            width = k.where(extent >= 1 << bit, 1 << bit, width)
        for index in k.range(0, extent, width):
            at = k.min(index, extent - width)
            new = k.first_lanes(width, self._lanes) & ~k.first_lanes(index - at, self._lanes)
            self._accumulate(run, [k.where(new, term, self._identity) for term in terms(at, width)])
        self._accumulate(self._totals, [accumulator.value for accumulator in run])
