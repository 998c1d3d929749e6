"""Kernel code that reduces an expression over some axes, for a block of results at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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
from kernelwise.backends.cpu.common.partial_vectors import (
    by_length,
    partial_accesses,
    partial_epilogue,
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
    may_be_short: bool  # the axis that the vectors run along may have fewer elements than lanes
    # One more array after the output, if there may be several parts. It then gets their totals.
    partials: tuple[VectorAccess, ...]

    def first_lanes(self, count: Value) -> FoldStyle:
        """The style for vectors of which only so many lanes lie in the arrays."""
        return self._replace(
            reads=partial_accesses(self.reads, count),
            epilogue=partial_epilogue(self.epilogue, count),
            partials=partial_accesses(self.partials, count),
        )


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
    k, columns = total.k, sizes.kept[-1]
    places = pointers_at(corner, [column], strides_by_array([columns]))
    written = slice(len(style.reads), len(places) - len(style.partials))

    def finish() -> None:
        result = total / sizes.divisor.convert(total.dtype) if style.divides else total
        style.epilogue.store(
            result.convert(style.accumulator), places[written], columns.strides[written]
        )

    if not style.partials:
        finish()
        return
    with k.when(sizes.parts.extent == 1):
        finish()
    with k.when(sizes.parts.extent > 1):
        style.partials[0].store(places[-1], columns.strides[-1], total)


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

    def first_terms(lines: Sequence[Sequence[Pointer]], at: Value, count: Value) -> list[Value]:
        return [_term(style.first_lanes(count), line, inner, at) for line in lines]

    chains = (4 if style.lines == 1 else 2) if style.short_term else 1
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
            for count in by_length(k, extents[-1], style.lanes, style.may_be_short):
                if count is None:
                    totals.horizontal(extents[-1], partial(terms, lines), chains)
                else:
                    totals.short_horizontal(count, partial(first_terms, lines))
        for column, total in zip(columns, totals.values, strict=True):
            _store_result(style, sizes, reduce_lanes(style.how, total), corner, column)


def _row_groups(
    k: KernelBuilder, style: FoldStyle, start: Index, stop: Value
) -> Iterator[tuple[Value, Value]]:
    """Loop over the ranges of rows that are combined in the term's dtype."""
    together = ROWS_TOGETHER if style.short_term else 1
    for top in k.range(start, stop, together):
        yield top, k.min(top + together, stop)


def _sum_of_rows(
    style: FoldStyle,
    sizes: FoldSizes,
    corner: Sequence[Pointer],
    at: Sequence[Value],
    top: Value,
    stop: Value,
    column: Value,
) -> Value:
    """Combine a run-time number of rows, in the same order as when they are unrolled."""

    def term(row: Value) -> Value:
        line = pointers_at(corner, [*at, row], strides_by_array(sizes.reduced))
        return _term(style, line, sizes.kept[-1], column)

    run = top.k.variable(term(top))
    for row in top.k.range(top + 1, stop) if style.short_term else ():
        run.value = COMBINE[style.how](run.value, term(row))
    return run.value.convert(total_dtype(style.how, style.term.dtype))


def _fold_one_vector(
    k: KernelBuilder,
    style: FoldStyle,
    sizes: FoldSizes,
    corner: list[Pointer],
    extents: list[Value],
) -> None:
    """A vertical fold of fewer results than lanes, whose totals stay in registers."""
    dtype, column = style.term.dtype, k.index(0)
    total = k.variable(
        k.constant(identity(style.how, dtype), total_dtype(style.how, dtype), style.lanes)
    )
    for at in nested_loops(k, extents[:-1]):
        for top, stop in _row_groups(k, style, 0, extents[-1]):
            run = _sum_of_rows(style, sizes, corner, at, top, stop, column)
            total.value = COMBINE[style.how](total.value, run)
    _store_result(style, sizes, total.value, corner, column)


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

    def add(run: Callable[[Value], Value]) -> None:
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
            add(rows(at, top, ROWS_TOGETHER))
        for top, stop in _row_groups(k, style, whole, extents[-1]):
            add(partial(_sum_of_rows, style, sizes, corner, at, top, stop))
    for slot in k.range(0, sizes.block, lanes):
        total = totals.load(slot, lanes)
        _store_result(style, sizes, total, corner, k.min(slot, sizes.block - lanes))


def fold_kernel(k: KernelBuilder, style: FoldStyle, sizes: FoldSizes) -> None:
    accesses = (*style.reads, *style.epilogue.arrays, *style.partials)
    arrays = [access.array(k, i) for i, access in enumerate(accesses)]
    *outer, columns = axes = (sizes.parts, *sizes.kept)
    for part, *place, block in each_unit(k, [*(axis.extent for axis in outer), sizes.blocks]):
        first = k.min(block * sizes.block, columns.extent - sizes.block)
        corner = pointers_at(arrays, [part, *place, first], strides_by_array(axes))
        extents = [axis.extent for axis in sizes.reduced]
        last = part == sizes.parts.extent - 1  # the last part takes the remainder
        extents[0] = k.where(last, extents[0] - part * sizes.part_length, sizes.part_length)
        if style.horizontal:
            _fold_horizontally(k, style, sizes, corner, extents)
            continue
        for count in by_length(k, sizes.block, style.lanes, style.may_be_short):
            if count is None:
                _fold_vertically(k, style, sizes, corner, extents)
            else:
                _fold_one_vector(k, style.first_lanes(count), sizes, corner, extents)
