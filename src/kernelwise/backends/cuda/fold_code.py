"""Kernel code for a fold with no reuse between threads: reductions, pooling, direct products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from kernelwise.backends.cuda.addressing import Access, Array, Pack, computed, finish, loads
from kernelwise.backends.cuda.folds import Border
from kernelwise.backends.cuda.line_code import COMBINE, Line, Lines, Spot, identity
from kernelwise.codegen.language.gpu import GpuBuilder
from kernelwise.codegen.language.values import Index, Value
from kernelwise.core.arrays.expressions import Expr


class Folding(NamedTuple):
    """As a `Fold`. Each part of a line has its own output, `part_stride` bytes after the last."""

    how: str
    factors: tuple[Expr, ...]
    reads: int
    ending: Expr
    accesses: tuple[Access, ...]
    lines: Lines
    borders: tuple[Border, ...]
    divisor: Any
    part_stride: Any


def inside(k: GpuBuilder, borders: Sequence[Border], coordinates: Sequence[Index]) -> list[Value]:
    """For each border. As unsigned numbers, negative coordinates are too large."""
    pairs = zip(coordinates, borders, strict=True)
    return [k.index(at).bits < k.index(border.extent).bits for at, border in pairs]


def factor_values(
    k: GpuBuilder, expr: Expr, arrays: Sequence[Array], pack: Pack, tests: list[Value], padding: Any
) -> list[Value]:
    """Nothing is read unless all the tests hold."""
    if not tests:
        return computed(k, expr, loads(expr, arrays, pack), pack.lanes)
    results = [k.variable(k.constant(padding, expr.dtype)) for _ in range(pack.lanes)]
    with k.when(reduce(and_, tests)):
        values = computed(k, expr, loads(expr, arrays, pack), pack.lanes)
        for result, value in zip(results, values, strict=True):
            result.value = value
    return [result.value for result in results]


def _counted(k: GpuBuilder, fold: Folding, coordinates: Sequence[Index]) -> Value:
    count = k.index(fold.divisor)
    for at, border in zip(map(k.index, coordinates), fold.borders, strict=True):
        count *= k.min(at + border.window, border.high) - k.max(at, border.low)
    return count


def fold_kernel(k: GpuBuilder, fold: Folding) -> None:
    line = Line(k, fold.lines, fold.accesses, [border.start for border in fold.borders])
    first, *second = fold.factors
    streams = len(fold.accesses)

    def terms(spot: Spot, results: Sequence[Sequence[Value]]) -> list[list[Value]]:
        coordinates = [spot.pack.offset(streams + n) for n in range(len(fold.borders))]
        tests, padding = inside(k, fold.borders, coordinates), identity(fold.how, first.dtype)
        values = factor_values(k, first, line.arrays, spot.pack, tests, padding)
        if not second:
            return [[*map(COMBINE[fold.how], results[0], values)]]
        weights = factor_values(k, second[0], line.arrays, spot.pack, [], 0)
        return [[*map(k.fma, values, weights, results[0])]]

    (totals,) = line.fold(fold.how, first.dtype, terms)
    with k.when(line.real & (line.member == 0)):
        dtype = next((n.dtype for n in fold.ending.inputs() if n.value == 0), first.dtype)
        totals = [total.convert(dtype) for total in totals]
        if fold.divisor is not None:
            count = _counted(k, fold, line.offsets[streams:]).convert(dtype)
            totals = [total / count for total in totals]
        offsets = line.offsets[:streams]
        offsets[-1] += line.part * fold.part_stride
        finish(
            k, fold.ending, totals, line.arrays[fold.reads :], Pack(line.width, lambda _: offsets)
        )
