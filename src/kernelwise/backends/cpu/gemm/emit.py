"""Kernel code for a block of a matrix product.

The depth is cut into slices (a GEMM's KC). Each slice of B is packed into panels that stay in the
L2 cache, and a few rows of A at a time are multiplied by every panel. Partial sums are kept in
scratch between slices. After the last, they go through the epilogue straight from the registers.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.blocks import BlockGrid, BlockOperand, MatrixBlock, each_block
from kernelwise.backends.cpu.common.loops import pointers_at, tile_starts
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.common.strided import EpilogueStore, Packer, VectorAccess, cast_through
from kernelwise.backends.cpu.gemm.bfloat16_pairs import PairPacker, has_tiny
from kernelwise.backends.cpu.gemm.microkernel import (
    Location,
    Panel,
    along_depth,
    each_panel,
    multiply_tile,
)
from kernelwise.backends.cpu.gemm.tiles import MANY_ACCUMULATORS, UNROLL, RegisterTile
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.dot_products import add_bfloat16_pairs, add_normal_bfloat16_pairs
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.dtypes import boolean
from kernelwise.runtime.parameters import Number

A_TILES_PACKED = 8  # at once, so that A's cache lines are used whole
# At once, for the same reason. Rows a multiple of 4 KiB apart share their sets of L1, and then 16
# were 12% slower.
_B_ROWS_PACKED = 8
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
    # A matrix that may be smaller than the tile takes more code, so only symbolic sizes get it.
    any_rows: bool
    any_columns: bool
    adjacent_rows: bool  # in the output, so that tiles are stored transposed
    paired: bool  # Each element of A and B is a pair of bfloat16.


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


def _pack_row(
    packer: Packer, source: Pointer, strides: tuple[Value, Value], place: Pointer, run: int
) -> None:
    """It also prefetches a later row, as the hardware does not prefetch short runs far apart."""
    later, lanes = source.plus_bytes(2 * _B_ROWS_PACKED * strides[0]), packer.lanes
    for row in (later, later.plus_bytes(strides[0] >> 1))[: 1 + isinstance(packer, PairPacker)]:
        for at in range(0, run * source.dtype.itemsize, CACHE_LINE):
            row.plus_bytes(at).prefetch()
    for at in sorted({min(at, run - lanes) for at in range(0, run, lanes)}):
        start = VectorAccess(packer.dtypes[0], packer.step).advance(source, strides[1], at)
        packer.copy(start, strides, place + at, 0, source.k.index(1), lanes)


def _pack(
    packer: Packer,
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
    together = depth if packer.transposed else k.index(_B_ROWS_PACKED)
    for first in k.range(0, depth, together):
        count = k.min(together, depth - first)
        for line in k.range(0, lines, run):
            (start,) = pointers_at(
                [source], [part.start + first, k.min(line, lines - run)], [strides]
            )
            place = panels + ((line if halves else line * depth) + first * width)
            if packer.transposed:
                packer.copy(start, strides, place, width, count, run)
                continue
            for row in k.range(count):
                _pack_row(
                    packer, start.plus_bytes(row * strides[0]), strides, place + row * width, run
                )


def _pack_narrow(
    packer: Packer,
    source: Pointer,
    strides: tuple[Value, Value],
    part: _Slice,
    lines: Value,
    width: int,
    panel: Pointer,
) -> None:
    """Pack fewer than `width` lines into one panel. Zeros fill it, as stale bits could be slow."""
    k, depth, lanes = source.k, source.k.index(part.depth), packer.lanes
    start = source.plus_bytes(part.start * strides[0])
    for at in tile_starts(k, depth * width, lanes):
        panel.store(at, k.constant(0, panel.dtype, lanes))
    with k.when(lines >= lanes):
        packer.copy(start, strides, panel, width, depth, lines)
    with k.when(lines < lanes):
        single = packer._replace(step=None, transposed=False, lanes=1)
        single.copy(start, strides, panel, width, depth, lines)


def _pack_any(
    packer: Packer,
    source: Pointer,
    strides: tuple[Value, Value],
    part: _Slice,
    lines: Value,
    width: int,
    panels: Pointer,
) -> None:
    for pack, wanted in ((_pack, lines >= width), (_pack_narrow, lines < width)):
        with source.k.when(wanted):
            pack(packer, source, strides, part, lines, width, panels)


class _Rows(NamedTuple):
    """A tile's rows of A. `first` is less than `nominal` where it overlaps the tile before."""

    nominal: Value
    first: Value
    offsets: Sequence[Index]  # of each row from the first. A short matrix repeats its last row.
    starts: list[Pointer]
    stride: Index  # bytes along the depth


def _row_tiles(
    k: KernelBuilder, style: ProductStyle, block: MatrixBlock, part: _Slice, scratch: Pointer
) -> Iterator[_Rows]:
    a, rows, itemsize = block.operands[0], style.tile.rows, style.accumulator.itemsize
    offsets = [k.min(block.rows - 1, i) if style.any_rows and i else i for i in range(rows)]
    height = k.max(block.rows, rows) if style.any_rows else block.rows
    if style.a_source != "packed":
        start = a.start.plus_bytes(part.start * a.inner_stride)
        by_rows = style.a_source == "rows"
        down, along = (a.row_stride, itemsize) if by_rows else (itemsize, a.inner_stride)
        for nominal in k.range(0, block.rows, rows):
            row = k.min(nominal, height - rows)
            starts = [start.plus_bytes((row + i) * down) for i in offsets]
            if by_rows and style.short_depth is None:
                starts = [*map(Pointer.pinned, starts)]
            yield _Rows(nominal, row, offsets, starts, along)
        return
    for top in k.range(0, block.rows, A_TILES_PACKED * rows):
        first = k.min(top, height - rows)
        count = k.min(block.rows - first, A_TILES_PACKED * rows)
        strides = a.inner_stride, a.row_stride
        pack = _pack_any if style.any_rows else _pack
        pack(style.copy_a, a.row(first).start, strides, part, count, rows, scratch)
        for nominal in k.range(0, count, rows):
            last = k.max(count - rows, 0) if style.any_rows else count - rows
            panel, row = scratch + nominal * part.depth, first + k.min(nominal, last)
            yield _Rows(top + nominal, row, offsets, [panel + i for i in offsets], rows * itemsize)


def _multiply(
    k: KernelBuilder,
    style: ProductStyle,
    rows: _Rows,
    b: BlockOperand,
    packed: Pointer,
    part: _Slice,
    panel: Panel,
    at: Location,
    ahead: Sequence[Pointer],
    tiny: Value | None,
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
        if style.any_columns:
            narrow = panel.columns < width
            start = Pointer.at(k.where(narrow, packed.address, start.address)).view(start.dtype)
            stride = k.where(narrow, width * start.dtype.itemsize, stride)
    elif style.b_source == "prepacked":
        start = b.start + (panel.nominal * part.total_depth + part.start * width) + panel.skipped
    else:
        start = packed + panel.nominal * part.depth + panel.skipped
    unroll, chains = SHORT_DEPTH, 1
    if style.short_depth is None:
        unroll = UNROLL if tile.rows * tile.vectors < MANY_ACCUMULATORS else UNROLL // 2
        chains = tile.chains

    def multiply(multiply_add: Callable[[Value, Value, Value], Value] | None) -> Accumulators:
        loop = along_depth(rows.starts, rows.stride, start, stride, part.depth, unroll, ahead=ahead)
        load_b = load_in_place if in_place else None
        return multiply_tile(k, tile, dtype, loop, load_b, not in_place, chains, multiply_add)

    if tiny is None:
        return multiply(None)
    # Both ways add in one order, so the result does not depend on where the blocks end.
    sums = k.accumulators(tile.rows, tile.vectors, dtype, tile.lanes)
    for wanted, way in ((~tiny, add_normal_bfloat16_pairs), (tiny, add_bfloat16_pairs)):
        with k.when(wanted, rarely=wanted is tiny):
            own = multiply(way)
            for place in sums:
                sums[place] = own[place]
    return sums


def _rows_have_tiny(style: ProductStyle, rows: _Rows, depth: Value) -> Value:
    if style.a_source == "rows":
        return has_tiny(rows.starts, depth)
    return has_tiny(rows.starts[:1], depth * style.tile.rows)


def _needed_next(
    style: ProductStyle, a: BlockOperand, rows: _Rows, panel: Panel, saved: Pointer
) -> list[Pointer]:
    """What a tile of a large product prefetches, since B's panels keep it out of L2.

    That is the tile's partial sums, and one row of A for the tile below: each panel takes another.
    """
    if not style.slice_depth or style.b_source == "in place":
        return []
    places, tile = [saved], style.tile
    if style.a_source == "rows":
        below = tile.rows + panel.nominal // tile.width % tile.rows
        places.append(rows.starts[0].plus_bytes(below * a.row_stride))
    return [*map(Pointer.pinned, places)]


def _add_partial_sums(sums: Accumulators, saved: Pointer, part: _Slice, lanes: int) -> None:
    """Add the sums of the earlier slices, and save the total for the later ones."""
    with saved.k.when(~part.is_first):
        for number, place in enumerate(sums):
            sums[place] += saved.load(number * lanes, lanes)
    with saved.k.when(~part.is_last):
        for number, place in enumerate(sums):
            saved.store(number * lanes, sums[place])


def _store(
    style: ProductStyle,
    sums: Accumulators,
    results: list[BlockOperand],
    rows: _Rows,
    panel: Panel,
    at: Location,
) -> None:
    (column, offsets), strides = at, [plane.column_stride for plane in results]
    corners = [p.row(rows.first).start.plus_bytes(column * p.column_stride) for p in results]
    runs, epilogue, height = panel.runs(sums), style.epilogue, panel.tile.rows

    def places(i: int, n: int) -> list[Pointer]:
        starts = pointers_at(corners, [rows.offsets[i]], [[plane.row_stride] for plane in results])
        return epilogue.advance(starts, strides, offsets[n])

    if style.adjacent_rows:
        for n, run in enumerate(runs):
            epilogue.store_rows(run, [places(i, n) for i in range(height)], strides, adjacent=True)
        return
    order = [(i, n) for i in range(height) for n in range(len(runs))]
    if panel.tile.halves:  # Interleaving the halves' stores makes LLVM spill on AVX2.
        order.sort(key=lambda place: place[1])
    for i, n in order:
        epilogue.store(runs[n][i], places(i, n), strides)


def _store_narrow(
    k: KernelBuilder, style: ProductStyle, sums: Accumulators, block: MatrixBlock, first: Value
) -> None:
    """Store a tile that is wider than the matrix. The sums go through memory, to be looped over."""
    tile, epilogue, results = style.tile, style.epilogue, block.operands[2:]
    spilled = k.on_stack(style.accumulator, tile.rows * tile.width)
    for row, vector in sums:
        spilled.store(row * tile.width + vector * tile.lanes, sums[row, vector])
    strides = [result.column_stride for result in results]
    # Each width of vector serves the matrices that are too narrow for the one before.
    widths = sorted({tile.width, tile.lanes, max(1, tile.lanes // 4), 1}, reverse=True)
    for wider, lanes in pairwise(widths):
        with k.when((block.columns >= lanes) & (block.columns < wider)):
            for i in k.range(k.min(block.rows, tile.rows)):
                starts = [result.row(first + i).start for result in results]
                for column in tile_starts(k, block.columns, lanes):
                    total = spilled.load(i * tile.width + column, lanes)
                    epilogue.store(total, epilogue.advance(starts, strides, column), strides)


def _pack_b(style: ProductStyle, block: MatrixBlock, part: _Slice, panels: Pointer) -> None:
    b, columns, width = block.operands[1], block.columns, style.tile.width
    strides = b.inner_stride, b.column_stride
    if style.b_source == "packed" and style.any_columns:
        _pack_any(style.copy_b, b.start, strides, part, columns, width, panels)
    elif style.b_source == "packed":
        _pack(style.copy_b, b.start, strides, part, columns, width, panels, style.tile.halves)
    elif style.any_columns:  # A whole tile cannot be read in place from a narrow matrix.
        unconverted = style.copy_b._replace(dtypes=style.copy_b.dtypes[:1])
        with panels.k.when(columns < width):
            _pack_narrow(
                unconverted, b.start, strides, part, columns, width, panels.view(b.start.dtype)
            )


def product_kernel(k: KernelBuilder, style: ProductStyle, sizes: ProductSizes) -> None:
    tile, packs_b = style.tile, style.b_source == "packed"
    b_dtype = style.accumulator if style.b_source == "prepacked" else style.copy_b.dtypes[0]
    dtypes = [style.copy_a.dtypes[0], b_dtype, *(array.dtype for array in style.epilogue.arrays)]
    packed_a = k.array(len(dtypes), style.accumulator)
    packed_b = packed_a + style.a_scratch

    for block in each_block(k, sizes.grid, [carrier(dtype) for dtype in dtypes]):
        (a, b, *results), columns = block.operands, block.columns
        padded = (columns + (tile.width - 1)) // tile.width * tile.width
        staged = padded if packs_b else k.index(tile.width * style.any_columns)
        partial_sums = packed_b + staged * style.slice_depth
        for part in _slices(k, style, sizes.depth):
            _pack_b(style, block, part, packed_b)
            depth = k.index(part.depth)
            tiny_b = has_tiny([packed_b], padded * depth) if style.paired else None
            for rows in _row_tiles(k, style, block, part, packed_a):
                tiny = None if tiny_b is None else tiny_b | _rows_have_tiny(style, rows, depth)
                for panel in each_panel(tile, style.tail, columns):
                    at = panel.locate()  # If this follows the depth loop, LLVM spills in the loop.
                    saved = partial_sums + (rows.nominal * padded + panel.nominal * tile.rows)
                    ahead = _needed_next(style, a, rows, panel, saved)
                    sums = _multiply(k, style, rows, b, packed_b, part, panel, at, ahead, tiny)
                    if style.slice_depth:
                        _add_partial_sums(sums, saved, part, tile.lanes)
                    is_last = part.is_last
                    if style.any_columns:
                        with k.when(is_last & (columns < tile.width)):
                            _store_narrow(k, style, sums, block, rows.first)
                        is_last &= columns >= tile.width
                    with k.when(is_last):
                        _store(style, sums, results, rows, panel, at)
