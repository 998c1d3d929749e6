"""Kernel code that folds many terms into one: the common part of reductions and normalisations.

Float sums are accurate at any length, because at most `RUN` terms meet in one accumulator before
it is added to a float64 total.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from kernelwise.codegen.language.values import Builder, Index, Value
from kernelwise.codegen.maths import vector_maths
from kernelwise.core.arrays.dtypes import float64, int32
from kernelwise.ops.pooling import lowest
from kernelwise.ops.reductions import RUN

_CHAINS = 4  # accumulators, to hide the latency of combining

COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": vector_maths.add,
    "max": vector_maths.maximum,
    "min": vector_maths.minimum,
    "max of numbers": lambda a, b: a.k.max(b, a),  # passes over NaN
}


def identity(how: str, dtype: np.dtype) -> Any:
    if how == "min":
        return np.iinfo(dtype).max if dtype.kind in "iu" else True if dtype.kind == "b" else np.inf
    return 0 if how == "sum" else lowest(dtype)


def total_dtype(how: str, dtype: np.dtype) -> np.dtype:
    return float64 if how == "sum" and dtype.kind == "f" else dtype


def over_lanes(how: str, value: Value) -> Value:
    while value.lanes > 1:
        value = COMBINE[how](*value.split(value.lanes // 2))
    return value


class Totals:
    """Running results, one for each value that `terms` gives."""

    def __init__(self, k: Builder, how: str, dtype: np.dtype, lanes: int, count: int = 1) -> None:
        self._k, self._how, self._lanes = k, how, lanes
        self._start = k.constant(identity(how, dtype), dtype, lanes)
        self._totals = [
            k.variable(self._start.convert(total_dtype(how, dtype))) for _ in range(count)
        ]

    @property
    def values(self) -> list[Value]:
        return [total.value for total in self._totals]

    def _fresh(self) -> list[Any]:
        return [self._k.variable(self._start) for _ in self._totals]

    def _fold(self, accumulators: list[Any], terms: Sequence[Value]) -> None:
        for accumulator, term in zip(accumulators, terms, strict=True):
            accumulator.value = COMBINE[self._how](
                accumulator.value, term.spread(self._lanes).convert(accumulator.value.dtype)
            )

    def across(self, extent: Index, terms: Callable[[Value], Sequence[Value]]) -> None:
        """Each lane folds its own terms; `terms(i)` gives those at place `i`."""
        k = self._k
        for start in k.range(0, extent, RUN):
            run = self._fresh()
            for index in k.range(start, k.min(start + RUN, extent)):
                self._fold(run, terms(index))
            self._fold(self._totals, [accumulator.value for accumulator in run])

    def along(
        self, extent: Value, terms: Callable[[Value], Sequence[Value]], chains: int = _CHAINS
    ) -> None:
        """The lanes share a line of no fewer terms; `terms(i)` gives those from `i` on."""
        k, lanes = self._k, self._lanes
        stride = chains * lanes
        for start in k.range(0, extent, RUN // _CHAINS * stride):
            stop = k.min(start + RUN // _CHAINS * stride, extent)
            whole, runs = (
                stop - ((stop - start) & (stride - 1)),
                [self._fresh() for _ in range(chains)],
            )
            for index in k.range(start, whole, stride):
                for number, run in enumerate(runs):
                    self._fold(run, terms(index + number * lanes))
            for index in k.range(whole, stop, lanes):
                # The last vector overlaps the one before, and the lanes already counted stay out.
                at = k.min(index, extent - lanes)
                new = k.vector(range(lanes), int32) >= (index - at).convert(int32)
                self._fold(runs[0], [k.where(new, term, self._start) for term in terms(at)])
            self._fold(
                self._totals,
                [
                    reduce(COMBINE[self._how], (a.value for a in each))
                    for each in zip(*runs, strict=True)
                ],
            )
