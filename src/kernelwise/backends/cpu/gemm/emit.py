"""Kernel code for a block of a matrix product.

The depth is cut into slices (a GEMM's KC). Each slice of B is packed into panels that stay in the
L2 cache, and a few rows of A at a time are multiplied by every panel. Partial sums are kept in
scratch between slices. After the last, they go through the epilogue straight from the registers.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.blocks import BlockGrid, BlockOperand, MatrixBlock, each_block
from kernelwise.backends.cpu.common.loops import pointers_at
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.common.strided import EpilogueStore, Packer, cast_through
from kernelwise.backends.cpu.gemm.microkernel import (
    Location,
    Panel,
    along_depth,
    each_panel,
    multiply_tile,
)
from kernelwise.backends.cpu.gemm.tiles import MANY_ACCUMULATORS, UNROLL, RegisterTile
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.dtypes import boolean
from kernelwise.runtime.parameters import Number

A_TILES_PACKED = 8  # at once, so that A's cache lines are used whole
_B_ROWS_PACKED = 16  # at once, for the same reason
SHORT_DEPTH = 8  # A depth up to this is compiled in and fully unrolled.

ASource = Literal["rows", "columns", "packed"]
"""A is read in place if its rows or its columns are contiguous."""
BSource = Literal["in place", "packed", "prepacked"]
"""The kernel packs B itself, unless B is a constant that was packed with the plan."""


class ProductSizes(NamedTuple):
    grid: BlockGrid
    depth: Number


class ProductStyle(NamedTuple):
    tile: RegisterTile
    tail: int  # vectors in the last panel, if it gets a narrower tile; else 0
    accumulator: np.dtype
    copy_a: Packer
    copy_b: Packer
    a_source: ASource
    b_source: BSource
    epilogue: EpilogueStore
    slice_depth: int  # 0 if the depth is not cut
    short_depth: int | None
    a_scratch: int  # elements. B's panels follow in scratch, and then the partial sums.


class _Slice(NamedTuple):
    start: Value
    depth: Index
    is_first: Value
    is_last: Value
    total_depth: Value


def _slices(k: KernelBuilder, style: ProductStyle, depth: Value) -> Iterator[_Slice]:
    if not (size := style.slice_depth):
        always, short = k.constant(True, boolean), style.short_depth
        yield _Slice(k.index(0), depth if short is None else short, always, always, depth)
        return
    for start in k.range(0, depth, size):
        yield _Slice(start, k.min(depth - start, size), start == 0, start + size >= depth, depth)


def _pack(
    copying: Packer,
    source: Pointer,
    strides: tuple[Value, Value],
    part: _Slice,
    lines: Value,
    width: int,
    panels: Pointer,
    halves: bool = False,
) -> None:
    """Pack `lines` (A's rows or B's columns) into panels of `width`, which is the innermost axis.

    `strides` lead along the depth and from line to line. With `halves` there is only one panel.
    """
    k, run = source.k, width // 2 if halves else width
    depth = k.index(part.depth)
    together = depth if copying.transposed else k.index(_B_ROWS_PACKED)
    for first in k.range(0, depth, together):
        count = k.min(together, depth - first)
        for line in k.range(0, lines, run):
            (start,) = pointers_at(
                [source], [part.start + first, k.min(line, lines - run)], [strides]
            )
            if not copying.transposed:  # The hardware does not prefetch short runs far apart.
                for ahead in k.range(count, count + count):
                    for at in range(0, run * source.dtype.itemsize, CACHE_LINE):
                        start.plus_bytes(ahead * strides[0] + at).prefetch()
            place = panels + ((line if halves else line * depth) + first * width)
            copying.copy(start, strides, place, width, count, run)


class _Rows(NamedTuple):
    """A tile's rows of A. `first` is less than `nominal` where it overlaps the tile before."""

    nominal: Value
    first: Value
    starts: list[Pointer]
    stride: Index  # bytes along the depth


def _row_tiles(
    k: KernelBuilder, style: ProductStyle, block: MatrixBlock, part: _Slice, scratch: Pointer
) -> Iterator[_Rows]:
    a, rows, itemsize = block.operands[0], style.tile.rows, style.accumulator.itemsize
    if style.a_source != "packed":
        start = a.start.plus_bytes(part.start * a.inner_stride)
        by_rows = style.a_source == "rows"
        down, along = (a.row_stride, itemsize) if by_rows else (itemsize, a.inner_stride)
        for nominal in k.range(0, block.rows, rows):
            row = k.min(nominal, block.rows - rows)
            starts = [start.plus_bytes((row + i) * down) for i in range(rows)]
            yield _Rows(nominal, row, starts, along)
        return
    for top in k.range(0, block.rows, A_TILES_PACKED * rows):
        first = k.min(top, block.rows - rows)
        count = k.min(block.rows - first, A_TILES_PACKED * rows)
        strides = a.inner_stride, a.row_stride
        _pack(style.copy_a, a.row(first).start, strides, part, count, rows, scratch)
        for nominal in k.range(0, count, rows):
            panel, row = scratch + nominal * part.depth, first + k.min(nominal, count - rows)
            yield _Rows(top + nominal, row, [panel + i for i in range(rows)], rows * itemsize)


def _multiply(
    k: KernelBuilder,
    style: ProductStyle,
    rows: _Rows,
    b: BlockOperand,
    packed: Pointer,
    part: _Slice,
    panel: Panel,
    at: Location,
) -> Accumulators:
    tile, width, dtype = panel.tile, style.tile.width, style.accumulator

    def load_in_place(row: Pointer) -> list[Value]:
        runs = [row.load(offset, tile.run) for offset in at.offsets]
        vectors = [k.join(runs)] if tile.halves else runs
        return [cast_through(vector, *style.copy_b.dtypes) for vector in vectors]

    stride: Index = width * dtype.itemsize
    if in_place := style.b_source == "in place":
        stride = b.inner_stride
        start = (b.start + at.column).plus_bytes(part.start * stride)
    elif style.b_source == "prepacked":
        start = b.start + (panel.nominal * part.total_depth + part.start * width) + panel.skipped
    else:
        start = packed + panel.nominal * part.depth + panel.skipped
    unroll, chains = SHORT_DEPTH, 1
    if style.short_depth is None:
        unroll = UNROLL if tile.rows * tile.vectors < MANY_ACCUMULATORS else UNROLL // 2
        chains = tile.chains
    loop = along_depth(rows.starts, rows.stride, start, stride, part.depth, unroll)
    load_b = load_in_place if in_place else None
    return multiply_tile(k, tile, dtype, loop, load_b, prefetch=not in_place, chains=chains)


def _add_partial_sums(sums: Accumulators, saved: Pointer, part: _Slice, lanes: int) -> None:
    """Add the sums of the earlier slices, and save the total for the later ones."""
    with saved.k.when(~part.is_first):
        for number, place in enumerate(sums):
            sums[place] += saved.load(number * lanes, lanes)
    with saved.k.when(~part.is_last):
        for number, place in enumerate(sums):
            saved.store(number * lanes, sums[place])


def _store(
    epilogue: EpilogueStore,
    sums: Accumulators,
    results: list[BlockOperand],
    row: Value,
    panel: Panel,
    at: Location,
) -> None:
    (column, offsets), strides = at, [plane.column_stride for plane in results]
    corners = [p.row(row).start.plus_bytes(column * p.column_stride) for p in results]
    runs = panel.runs(sums)
    order = [(i, n) for i in range(panel.tile.rows) for n in range(len(runs))]
    if panel.tile.halves:  # Interleaving the halves' stores makes LLVM spill on AVX2.
        order.sort(key=lambda place: place[1])
    for i, n in order:
        places = pointers_at(corners, [i], [[plane.row_stride] for plane in results])
        epilogue.store(runs[n][i], epilogue.advance(places, strides, offsets[n]), strides)


def product_kernel(k: KernelBuilder, style: ProductStyle, sizes: ProductSizes) -> None:
    tile, packs_b = style.tile, style.b_source == "packed"
    b_dtype = style.accumulator if style.b_source == "prepacked" else style.copy_b.dtypes[0]
    dtypes = [style.copy_a.dtypes[0], b_dtype, *(array.dtype for array in style.epilogue.arrays)]
    packed_a = k.array(len(dtypes), style.accumulator)
    packed_b = packed_a + style.a_scratch

    for block in each_block(k, sizes.grid, [carrier(dtype) for dtype in dtypes]):
        (_, b, *results), columns = block.operands, block.columns
        padded = (columns + (tile.width - 1)) // tile.width * tile.width
        partial_sums = packed_b + padded * (style.slice_depth * packs_b)
        for part in _slices(k, style, sizes.depth):
            if packs_b:
                strides, width = (b.inner_stride, b.column_stride), tile.width
                _pack(style.copy_b, b.start, strides, part, columns, width, packed_b, tile.halves)
            for rows in _row_tiles(k, style, block, part, packed_a):
                for panel in each_panel(tile, style.tail, columns):
                    at = panel.locate()  # If this follows the depth loop, LLVM spills in the loop.
                    sums = _multiply(k, style, rows, b, packed_b, part, panel, at)
                    if style.slice_depth:
                        saved = partial_sums + (rows.nominal * padded + panel.nominal * tile.rows)
                        _add_partial_sums(sums, saved, part, tile.lanes)
                    with k.when(part.is_last):
                        _store(style.epilogue, sums, results, rows.first, panel, at)
