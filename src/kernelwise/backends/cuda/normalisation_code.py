"""Kernel code for softmax and layer_norm. A line stays in registers if it fits them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cuda.addressing import Access, finish
from kernelwise.backends.cuda.line_code import COMBINE, Line, Lines, Spot
from kernelwise.codegen.language.gpu import GpuBuilder
from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths import casts, vector_maths
from kernelwise.core.arrays.dtypes import float64
from kernelwise.core.arrays.expressions import Expr


class Normalising(NamedTuple):
    op: str
    names: tuple[str, ...]
    dtype: np.dtype
    ending: Expr
    accesses: tuple[Access, ...]
    lines: Lines
    depth: Any
    eps: float


class _Elements:
    """The thread's elements of x. Formulas get one of them and the number of its line."""

    def __init__(self, k: GpuBuilder, whole: Normalising) -> None:
        self._whole, self._line = whole, Line(k, whole.lines, whole.accesses)
        spots = [] if self._line.team.turns is None else self._line.unrolled_spots()
        self._held = [self._read(spot, "x") for spot in spots]

    def _read(self, spot: Spot, name: str) -> list[Value]:
        index, whole = self._whole.names.index(name), self._whole
        values = self._line.arrays[index].load(spot.pack)
        return [casts.cast(value, whole.accesses[index].dtype, whole.dtype) for value in values]

    def _mapped(self, spot: Spot, formula: Callable[[Value, int], Any]) -> list[Any]:
        values = self._read(spot, "x") if spot.turn is None else self._held[spot.turn]
        return [formula(value, lane % self._line.width) for lane, value in enumerate(values)]

    def fold(
        self, how: str, formula: Callable[[Value, int], Sequence[Value]], count: int = 1
    ) -> list[list[Value]]:
        def terms(spot: Spot, results: Sequence[Sequence[Value]]) -> list[list[Value]]:
            new = zip(*self._mapped(spot, formula), strict=True)
            return [[*map(COMBINE[how], *pair)] for pair in zip(results, new, strict=True)]

        return self._line.fold(how, self._whole.dtype, terms, count)

    def write(self, formula: Callable[[Value, int], Value]) -> None:
        line, names = self._line, self._whole.names

        def store(spot: Spot) -> None:
            values = self._mapped(spot, formula)
            if "weight" in names:
                values = [*map(vector_maths.multiply, values, self._read(spot, "weight"))]
            if "bias" in names:
                values = [*map(vector_maths.add, values, self._read(spot, "bias"))]
            finish(line.k, self._whole.ending, values, line.arrays[-1:], spot.pack)

        line.each(store)


def _softmax(k: GpuBuilder, elements: _Elements, whole: Normalising) -> None:
    (peaks,) = elements.fold("max", lambda x, line: [x])

    def exponential(x: Value, line: int) -> Value:
        return vector_maths.exp_of_nonpositive(x - peaks[line])

    (totals,) = elements.fold("sum", lambda x, line: [exponential(x, line)])
    scales = [1 / total.convert(whole.dtype) for total in totals]
    elements.write(lambda x, line: exponential(x, line) * scales[line])


def _layer_norm(k: GpuBuilder, elements: _Elements, whole: Normalising) -> None:
    dtype, limits = whole.dtype, np.finfo(whole.dtype)
    step, share = 2.0 ** (limits.maxexp * 5 // 8), 1 / whole.depth.convert(float64)

    def factor_for(peak: Value) -> Value:
        """A power of two, with which the squares neither overflow nor vanish."""
        factor = k.where(peak > 2.0 ** (limits.maxexp * 3 // 8), k.constant(1 / step, dtype), 1)
        if whole.eps >= limits.tiny / limits.eps:  # it outweighs any squares that vanish
            return factor
        return k.where(peak < 2.0 ** -(limits.maxexp // 4), step, factor)

    (peaks,) = elements.fold("max", lambda x, line: [abs(x)])
    factors = [*map(factor_for, peaks)]
    (totals,) = elements.fold("sum", lambda x, line: [x * factors[line]])
    means = [(total.convert(float64) * share).convert(dtype) for total in totals]

    def powers(x: Value, line: int) -> list[Value]:
        centred = x * factors[line] - means[line]
        return [centred, centred * centred]

    shifts, scales = [], []
    for factor, *sums in zip(factors, *elements.fold("sum", powers, count=2), strict=True):
        # The residue is what the rounded mean is off by.
        residue, squares = (each.convert(float64) * share for each in sums)
        wide = factor.convert(float64)
        variance = k.max(0, squares - residue * residue) + whole.eps * wide * wide
        if whole.eps:
            variance = k.max(float(limits.tiny), variance)
        shifts.append(residue.convert(dtype))
        scales.append((1 / vector_maths.sqrt(variance)).convert(dtype))
    elements.write(lambda x, line: (powers(x, line)[0] - shifts[line]) * scales[line])


def lines_kernel(k: GpuBuilder, whole: Normalising) -> None:
    (_softmax if whole.op == "softmax" else _layer_norm)(k, _Elements(k, whole), whole)
