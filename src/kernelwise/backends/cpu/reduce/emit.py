"""Kernel code that folds an expression over some axes, for a block of results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import along, each_unit, grid, moved, overlapping
from kernelwise.backends.cpu.common.strided import Access, Ending
from kernelwise.backends.cpu.reduce.totals import COMBINE, Totals, identity, over_lanes, total_dtype
from kernelwise.codegen import lower_expression
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sweep import Axis
from kernelwise.runtime.parameters import Dynamic, Number

ROWS_TOGETHER = 8  # streams that the hardware prefetches well


class FoldStyle(NamedTuple):
    how: str
    term: Expr
    reads: tuple[Access, ...]
    ending: Ending
    accumulator: np.dtype
    lanes: int
    along: bool
    divides: bool
    lines: int  # that are folded together, `along` them
    depth: int  # if all of a result's terms are so few that they are unrolled; else 0
    brief: bool  # the term is short enough for its loops to be unrolled


class FoldSizes(NamedTuple):
    """The kept axes start with the parts, each of which has `part` of the first reduced axis."""

    kept: Dynamic[tuple[Any, ...]]
    reduced: Dynamic[tuple[Any, ...]]
    part: Number
    block: Number  # of the last kept axis
    blocks: Number
    divisor: Number


def _term(style: FoldStyle, places: Sequence[Pointer], axis: Axis, at: Value) -> Value:
    """A vector of terms from `at` on, along the axis."""

    def read(index: int) -> Value:
        access, stride = style.reads[index], axis.strides[index]
        return access.load(access.advanced(places[index], stride, at), stride, style.lanes)

    return lower_expression.evaluate(at.k, style.term, read).spread(style.lanes)


def _finish(
    style: FoldStyle, sizes: FoldSizes, total: Value, corner: Sequence[Pointer], column: Value
) -> None:
    inputs, columns = len(style.reads), sizes.kept[-1]
    if style.divides:
        total /= sizes.divisor.convert(total.dtype)
    places = moved(corner, [column], along([columns]))
    style.ending.store(total.convert(style.accumulator), places[inputs:], columns.strides[inputs:])


def _fold_along(
    k: KernelBuilder,
    style: FoldStyle,
    sizes: FoldSizes,
    corner: Sequence[Pointer],
    extents: Sequence[Value],
) -> None:
    """A few results at a time, with vectors along their terms."""
    *outer, inner = sizes.reduced

    def terms(lines: Sequence[Sequence[Pointer]], at: Value) -> list[Value]:
        return [_term(style, line, inner, at) for line in lines]

    chains = (4 if style.lines < 3 else 2) if style.brief else 1
    # The lines lie far apart, so that each goes on where its forerunner ended.
    apart = (sizes.block + (style.lines - 1)) // style.lines
    for first in k.range(apart):
        columns = [k.min(first + n * apart, sizes.block - 1) for n in range(style.lines)]
        totals = Totals(k, style.how, style.term.dtype, style.lanes, style.lines)
        for at in grid(k, extents[:-1]):
            lines = [moved(corner, [c, *at], along([sizes.kept[-1], *outer])) for c in columns]
            totals.along(extents[-1], partial(terms, lines), chains)
        for column, total in zip(columns, totals.values, strict=True):
            _finish(style, sizes, over_lanes(style.how, total), corner, column)


def _fold_across(
    k: KernelBuilder,
    style: FoldStyle,
    sizes: FoldSizes,
    corner: Sequence[Pointer],
    extents: Sequence[Value],
) -> None:
    """A few rows at a time into totals in scratch, with vectors across the results."""
    lanes, combine, dtype = style.lanes, COMBINE[style.how], style.term.dtype
    totals = k.array(len(corner), total_dtype(style.how, dtype))
    start = k.constant(identity(style.how, dtype), totals.dtype, lanes)

    def rows(at: Sequence[Value], top: Index, count: int) -> Callable[[Value], Value]:
        lines = [moved(corner, [*at, top + row], along(sizes.reduced)) for row in range(count)]
        return lambda column: reduce(
            combine, (_term(style, line, sizes.kept[-1], column) for line in lines)
        ).convert(totals.dtype)

    def add_rows(at: Sequence[Value], top: Value, count: int) -> None:
        run = rows(at, top, count)
        for nominal in k.range(0, sizes.block, lanes):
            column = k.min(nominal, sizes.block - lanes)
            totals.store(nominal, combine(totals.load(nominal, lanes), run(column)))

    if style.depth:
        run = rows([], 0, style.depth)
        for column in overlapping(k, sizes.block, lanes):
            _finish(style, sizes, combine(start, run(column)), corner, column)
        return
    for nominal in k.range(0, sizes.block, lanes):
        totals.store(nominal, start)
    for at in grid(k, extents[:-1]):
        whole = extents[-1] & -ROWS_TOGETHER if style.brief else 0
        for top in k.range(0, whole, ROWS_TOGETHER) if style.brief else ():
            add_rows(at, top, ROWS_TOGETHER)
        for top in k.range(whole, extents[-1]):
            add_rows(at, top, 1)
    for nominal in k.range(0, sizes.block, lanes):
        _finish(
            style, sizes, totals.load(nominal, lanes), corner, k.min(nominal, sizes.block - lanes)
        )


def fold_kernel(k: KernelBuilder, style: FoldStyle, sizes: FoldSizes) -> None:
    arrays = [access.array(k, i) for i, access in enumerate((*style.reads, *style.ending.arrays))]
    *outer, columns = sizes.kept
    for *place, block in each_unit(k, [*(axis.extent for axis in outer), sizes.blocks]):
        first = k.min(block * sizes.block, columns.extent - sizes.block)
        corner = moved(arrays, [*place, first], along(sizes.kept))
        extents = [axis.extent for axis in sizes.reduced]
        last = place[0] == outer[0].extent - 1  # the last part takes the remainder
        extents[0] = k.where(last, extents[0] - place[0] * sizes.part, sizes.part)
        (_fold_along if style.along else _fold_across)(k, style, sizes, corner, extents)
