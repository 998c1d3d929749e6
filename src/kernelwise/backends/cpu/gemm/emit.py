"""Kernel code for a block of a matrix product.

The sum is taken a slab at a time. A slab of b is packed into panels that stay in the L2 cache; a
few rows of a then meet every panel. Between slabs the sums wait in scratch, and after the last
they go through the epilogue straight from the registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import cycle, product
from typing import Literal, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.blocks import Block, BlockGrid, Plane, each_block
from kernelwise.backends.cpu.common.loops import moved
from kernelwise.backends.cpu.common.strided import Copying, Ending, converted
from kernelwise.backends.cpu.gemm.microkernel import (
    CROWDED,
    RegisterTile,
    fetch_panel,
    multiply_step,
)
from kernelwise.backends.cpu.sweep.emit_rows import CACHE_LINE
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.dtypes import boolean
from kernelwise.runtime.parameters import Number

BAND_TILES = 8  # of a's rows that are packed together, so that its cache lines are used whole
_PACKED_TOGETHER = 16  # rows of b, likewise
_UNROLL = 4

ASource = Literal["rows", "columns", "packed"]
"""a is read where it lies if its rows or its columns are contiguous."""


class ProductSizes(NamedTuple):
    grid: BlockGrid
    depth: Number


class ProductStyle(NamedTuple):
    tile: RegisterTile
    tail: int  # vectors of a last panel that is worth a narrower tile; else 0
    paired: bool  # there are just two panels, which fit one vector side by side
    accumulator: np.dtype
    a: Copying
    b: Copying
    a_source: ASource
    b_source: Literal["direct", "packed", "ahead"]
    ending: Ending
    slab: int  # steps of the sum; 0 if it is taken in one
    depth: int | None  # of the sum, if it is so short that it is unrolled
    band: int  # elements of scratch for a; then come b's panels, and the waiting sums


class _Slab(NamedTuple):
    start: Value
    depth: Index
    first: Value
    last: Value
    whole_depth: Value


def _slabs(k: KernelBuilder, style: ProductStyle, depth: Value) -> Iterator[_Slab]:
    if not style.slab:
        always = k.constant(True, boolean)
        yield _Slab(
            k.index(0), depth if style.depth is None else style.depth, always, always, depth
        )
        return
    for start in k.range(0, depth, style.slab):
        yield _Slab(
            start, k.min(depth - start, style.slab), start == 0, start + style.slab >= depth, depth
        )


def _pack(
    k: KernelBuilder,
    copying: Copying,
    source: Pointer,
    strides: tuple[Value, Value],
    slab: _Slab,
    extent: Value,
    width: int,
    panels: Pointer,
) -> None:
    """Into panels that hold `width` lines, step after step. `strides` are a step's and a line's."""
    depth = k.index(slab.depth)
    together = depth if copying.transposed else k.index(_PACKED_TOGETHER)
    for step in k.range(0, depth, together):
        count = k.min(together, depth - step)
        for line in k.range(0, extent, width):
            (start,) = moved([source], [slab.start + step, k.min(line, extent - width)], [strides])
            if not copying.transposed:  # short runs far apart, which the hardware does not foresee
                for ahead in k.range(count, count + count):
                    for at in range(0, width * source.dtype.itemsize, CACHE_LINE):
                        start.plus_bytes(ahead * strides[0] + at).prefetch()
            copying.copy(
                start, strides, panels + (line * depth + step * width), width, count, width
            )


class _Rows(NamedTuple):
    """A tile's rows of a. `first` is below `nominal` where it overlaps the tile before."""

    nominal: Value
    first: Value
    starts: list[Pointer]
    step: Index  # in bytes


def _row_tiles(
    k: KernelBuilder, style: ProductStyle, block: Block, slab: _Slab, band: Pointer
) -> Iterator[_Rows]:
    a, rows, itemsize = block.planes[0], style.tile.rows, style.accumulator.itemsize
    if style.a_source != "packed":
        start = a.start.plus_bytes(slab.start * a.inner_stride)
        by_rows = style.a_source == "rows"
        down, step = (a.row_stride, itemsize) if by_rows else (itemsize, a.inner_stride)
        for nominal in k.range(0, block.rows, rows):
            row = k.min(nominal, block.rows - rows)
            starts = [start.plus_bytes((row + i) * down) for i in range(rows)]
            yield _Rows(nominal, row, starts, step)
        return
    for top in k.range(0, block.rows, BAND_TILES * rows):
        first = k.min(top, block.rows - rows)
        count = k.min(block.rows - first, BAND_TILES * rows)
        _pack(
            k,
            style.a,
            a.row(first).start,
            (a.inner_stride, a.row_stride),
            slab,
            count,
            rows,
            band,
        )
        for nominal in k.range(0, count, rows):
            panel, row = band + nominal * slab.depth, first + k.min(nominal, count - rows)
            yield _Rows(top + nominal, row, [panel + i for i in range(rows)], rows * itemsize)


def _steps(k: KernelBuilder, tile: RegisterTile, depth: Index) -> Iterator[Value]:
    """Loop over a sum, a few steps a turn: six rows' addresses cost as much as a step's loads."""
    if isinstance(depth, int):
        yield from map(k.index, range(depth))
        return
    unroll = _UNROLL if tile.rows * tile.vectors < CROWDED else _UNROLL // 2
    for first in k.range(0, depth & -unroll, unroll):
        yield from (first + step for step in range(unroll))
    yield from k.range(depth & -unroll, depth)


def _panel(
    style: ProductStyle, block: Block, slab: _Slab, nominal: Value, column: Value, packed: Pointer
) -> tuple[Pointer, Index]:
    """Where a tile's part of b starts, and its step in bytes."""
    b, width = block.planes[1], style.tile.width
    if style.b_source == "direct":
        return (b.start + column).plus_bytes(slab.start * b.inner_stride), b.inner_stride
    if style.b_source == "ahead":
        return b.start + (
            nominal * slab.whole_depth + slab.start * width
        ), width * style.accumulator.itemsize
    return packed + nominal * slab.depth, width * style.accumulator.itemsize


def _multiply_tiles(
    k: KernelBuilder,
    style: ProductStyle,
    tile: RegisterTile,
    rows: _Rows,
    panels: Sequence[tuple[Pointer, Index]],
    depth: Index,
) -> list[Accumulators]:
    """The sums for each of the panels, which share vectors while they are taken."""
    dtype, skipped = style.accumulator, style.tile.width - tile.width
    chains = [
        k.accumulators(tile.rows, tile.vectors, dtype, tile.lanes * len(panels))
        for _ in range(1 if style.depth is not None else tile.chains)
    ]
    for step, sums in zip(_steps(k, tile, depth), cycle(chains)):
        lines = [panel.plus_bytes(step * b_step) + skipped for panel, b_step in panels]
        if style.b_source != "direct":
            fetch_panel(tile, lines[0])
        vectors = [
            k.join([line.load(v * tile.lanes, tile.lanes) for line in lines])
            for v in range(tile.vectors)
        ]
        if style.b_source == "direct":
            vectors = [converted(vector, *style.b.dtypes) for vector in vectors]
        multiply_step(k, sums, [a.plus_bytes(step * rows.step) for a in rows.starts], vectors)
    sums, *others = chains
    for other, place in product(others, sums):
        sums[place] += other[place]
    if not style.paired:
        return [sums]
    halves = [k.accumulators(tile.rows, tile.vectors, dtype, tile.lanes) for _ in panels]
    for place in sums:
        for half, value in zip(halves, sums[place].split(tile.lanes), strict=True):
            half[place] = value
    return halves


def _panel_groups(
    k: KernelBuilder, style: ProductStyle, block: Block
) -> Iterator[tuple[list[Value], RegisterTile]]:
    """The nominal columns of the panels that are multiplied together, and their tile."""
    tile = style.tile
    if style.paired:
        yield [k.index(0), k.index(tile.width)], tile
        return
    stop = block.columns - (tile.width - 1) if style.tail else block.columns
    yield from (([nominal], tile) for nominal in k.range(0, stop, tile.width))
    if style.tail:
        rest = block.columns % tile.width
        with k.when(rest != 0):
            yield [block.columns - rest], tile._replace(vectors=style.tail)


def _carry(k: KernelBuilder, sums: Accumulators, waiting: Pointer, slab: _Slab, lanes: int) -> None:
    """Add the sums of the slabs before, and leave the total for those after."""
    with k.when(~slab.first):
        for number, place in enumerate(sums):
            sums[place] += waiting.load(number * lanes, lanes)
    with k.when(~slab.last):
        for number, place in enumerate(sums):
            waiting.store(number * lanes, sums[place])


def _finish(
    style: ProductStyle, sums: Accumulators, results: list[Plane], row: Value, column: Value
) -> None:
    strides = [plane.column_stride for plane in results]
    corners = [plane.row(row).start.plus_bytes(column * plane.column_stride) for plane in results]
    for i, v in sums:
        places = moved(corners, [i], [[plane.row_stride] for plane in results])
        style.ending.store(
            sums[i, v], style.ending.advanced(places, strides, v * style.tile.lanes), strides
        )


def product_kernel(k: KernelBuilder, style: ProductStyle, sizes: ProductSizes) -> None:
    tile, packs = style.tile, style.b_source == "packed"
    b_dtype = style.accumulator if style.b_source == "ahead" else style.b.dtypes[0]
    dtypes = [style.a.dtypes[0], b_dtype, *(array.dtype for array in style.ending.arrays)]
    band = k.array(len(dtypes), style.accumulator)
    packed = band + style.band

    for block in each_block(k, sizes.grid, [carrier(dtype) for dtype in dtypes]):
        padded = (block.columns + (tile.width - 1)) // tile.width * tile.width
        waiting = packed + padded * (style.slab * packs)
        for slab in _slabs(k, style, sizes.depth):
            if packs:
                b = block.planes[1]
                strides = (b.inner_stride, b.column_stride)
                _pack(k, style.b, b.start, strides, slab, block.columns, tile.width, packed)
            for rows in _row_tiles(k, style, block, slab, band):
                for group, own in _panel_groups(k, style, block):
                    starts = [(n, k.min(n, block.columns - tile.width)) for n in group]
                    panels = [_panel(style, block, slab, *start, packed) for start in starts]
                    tiles = _multiply_tiles(k, style, own, rows, panels, slab.depth)
                    for (nominal, column), sums in zip(starts, tiles, strict=True):
                        if style.slab:
                            place = waiting + (rows.nominal * padded + nominal * tile.rows)
                            _carry(k, sums, place, slab, tile.lanes)
                        with k.when(slab.last):
                            start = column + (tile.width - own.width)
                            _finish(style, sums, block.planes[2:], rows.first, start)
