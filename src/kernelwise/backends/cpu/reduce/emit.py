"""Kernel code that reduces an expression over some axes, for a block of results at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import (
    each_unit,
    nested_loops,
    pointers_at,
    strides_by_array,
    tile_starts,
)
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.backends.cpu.reduce.totals import (
    COMBINE,
    Totals,
    identity,
    reduce_lanes,
    total_dtype,
)
from kernelwise.codegen import lower_expression
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sweep import Axis
from kernelwise.runtime.parameters import Dynamic, Number

ROWS_TOGETHER = 8  # the hardware prefetches this many streams well


class FoldStyle(NamedTuple):
    """What is compiled into the code. `Fold` explains the fields that both have."""

    how: str
    term: Expr
    reads: tuple[VectorAccess, ...]
    epilogue: EpilogueStore
    accumulator: np.dtype
    lanes: int
    horizontal: bool
    divides: bool
    lines: int  # how many results a horizontal fold computes at once
    unrolled_terms: int  # a result's number of terms, if they are few enough to unroll; else 0
    short_term: bool  # the term has few enough instructions to unroll loops over it


class FoldSizes(NamedTuple):
    parts: Dynamic[Any]  # an `Axis` over the parts into which the first reduced axis is split
    kept: Dynamic[tuple[Any, ...]]
    reduced: Dynamic[tuple[Any, ...]]
    part_length: Number
    block: Number  # how many results along the last kept axis one unit computes
    blocks: Number
    divisor: Number


def _term(style: FoldStyle, places: Sequence[Pointer], axis: Axis, at: Value) -> Value:
    """A vector of terms from `at` on, along the axis."""

    def read(index: int) -> Value:
        access, stride = style.reads[index], axis.strides[index]
        return access.load(access.advance(places[index], stride, at), stride, style.lanes)

    return lower_expression.evaluate(at.k, style.term, read).spread(style.lanes)


def _store_result(
    style: FoldStyle, sizes: FoldSizes, total: Value, corner: Sequence[Pointer], column: Value
) -> None:
    inputs, columns = len(style.reads), sizes.kept[-1]
    if style.divides:
        total /= sizes.divisor.convert(total.dtype)
    places = pointers_at(corner, [column], strides_by_array([columns]))
    result = total.convert(style.accumulator)
    style.epilogue.store(result, places[inputs:], columns.strides[inputs:])


def _fold_horizontally(
    k: KernelBuilder,
    style: FoldStyle,
    sizes: FoldSizes,
    corner: list[Pointer],
    extents: list[Value],
) -> None:
    """Compute a few results at a time, with vectors along the reduced axis."""
    *outer, inner = sizes.reduced

    def terms(lines: Sequence[Sequence[Pointer]], at: Value) -> list[Value]:
        return [_term(style, line, inner, at) for line in lines]

    chains = (4 if style.lines < 3 else 2) if style.short_term else 1
    # The lines lie far apart, so each stream continues where its previous line ended.
    apart = (sizes.block + (style.lines - 1)) // style.lines
    for first in k.range(apart):
        columns = [k.min(first + n * apart, sizes.block - 1) for n in range(style.lines)]
        totals = Totals(k, style.how, style.term.dtype, style.lanes, style.lines)
        for at in nested_loops(k, extents[:-1]):
            lines = [
                pointers_at(corner, [c, *at], strides_by_array([sizes.kept[-1], *outer]))
                for c in columns
            ]
            totals.horizontal(extents[-1], partial(terms, lines), chains)
        for column, total in zip(columns, totals.values, strict=True):
            _store_result(style, sizes, reduce_lanes(style.how, total), corner, column)


def _fold_vertically(
    k: KernelBuilder,
    style: FoldStyle,
    sizes: FoldSizes,
    corner: list[Pointer],
    extents: list[Value],
) -> None:
    """Add a few rows at a time to totals in scratch, with one result in each lane."""
    lanes, combine, dtype = style.lanes, COMBINE[style.how], style.term.dtype
    totals = k.array(len(corner), total_dtype(style.how, dtype))
    start = k.constant(identity(style.how, dtype), totals.dtype, lanes)

    def rows(at: Sequence[Value], top: Index, count: int) -> Callable[[Value], Value]:
        lines = [
            pointers_at(corner, [*at, top + row], strides_by_array(sizes.reduced))
            for row in range(count)
        ]
        return lambda column: reduce(
            combine, (_term(style, line, sizes.kept[-1], column) for line in lines)
        ).convert(totals.dtype)

    def add_rows(at: Sequence[Value], top: Value, count: int) -> None:
        run = rows(at, top, count)
        for slot in k.range(0, sizes.block, lanes):
            column = k.min(slot, sizes.block - lanes)
            totals.store(slot, combine(totals.load(slot, lanes), run(column)))

    if style.unrolled_terms:
        run = rows([], 0, style.unrolled_terms)
        for column in tile_starts(k, sizes.block, lanes):
            _store_result(style, sizes, combine(start, run(column)), corner, column)
        return
    for slot in k.range(0, sizes.block, lanes):
        totals.store(slot, start)
    for at in nested_loops(k, extents[:-1]):
        whole = extents[-1] & -ROWS_TOGETHER if style.short_term else 0
        for top in k.range(0, whole, ROWS_TOGETHER) if style.short_term else ():
            add_rows(at, top, ROWS_TOGETHER)
        for top in k.range(whole, extents[-1]):
            add_rows(at, top, 1)
    for slot in k.range(0, sizes.block, lanes):
        total = totals.load(slot, lanes)
        _store_result(style, sizes, total, corner, k.min(slot, sizes.block - lanes))


def fold_kernel(k: KernelBuilder, style: FoldStyle, sizes: FoldSizes) -> None:
    arrays = [access.array(k, i) for i, access in enumerate((*style.reads, *style.epilogue.arrays))]
    fold = _fold_horizontally if style.horizontal else _fold_vertically
    *outer, columns = axes = (sizes.parts, *sizes.kept)
    for part, *place, block in each_unit(k, [*(axis.extent for axis in outer), sizes.blocks]):
        first = k.min(block * sizes.block, columns.extent - sizes.block)
        corner = pointers_at(arrays, [part, *place, first], strides_by_array(axes))
        extents = [axis.extent for axis in sizes.reduced]
        last = part == sizes.parts.extent - 1  # the last part takes the remainder
        extents[0] = k.where(last, extents[0] - part * sizes.part_length, sizes.part_length)
        fold(k, style, sizes, corner, extents)
