"""Kernel code for a block of a matrix product.

The sum is taken a slab at a time. A slab of b is packed into panels that stay in the L2 cache; a
few rows of a then meet every panel. Between slabs the sums wait in scratch, and after the last
they go through the epilogue straight from the registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from kernelwise.backends.cpu.blocks import Block, each_block
from kernelwise.backends.cpu.register_tile import RegisterTile, multiply_step
from kernelwise.backends.cpu.strided import Copying, Ending, converted
from kernelwise.codegen.builder import KernelBuilder
from kernelwise.codegen.casts import carrier
from kernelwise.codegen.values import Index, Pointer, Value

BAND_TILES = 8  # of a's rows that are packed together, so that its cache lines are used whole
_PACKED_TOGETHER = 16  # rows of b, likewise


class ProductStyle(NamedTuple):
    tile: RegisterTile
    accumulator: np.dtype
    a: Copying
    b: Copying
    a_direct: bool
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


def _slabs(k: KernelBuilder, style: ProductStyle, depth: Value) -> Iterator[_Slab]:
    if not style.slab:
        yield _Slab(
            k.index(0),
            depth if style.depth is None else style.depth,
            depth == depth,
            depth == depth,
        )
        return
    for start in k.range(0, depth, style.slab):
        yield _Slab(
            start, k.min(depth - start, style.slab), start == 0, start + style.slab >= depth
        )


def _pack_b(
    k: KernelBuilder, style: ProductStyle, block: Block, slab: _Slab, panels: Pointer
) -> None:
    b, width, depth = block.planes[1], style.tile.width, k.index(slab.depth)
    together = depth if style.b.transposed else k.index(_PACKED_TOGETHER)
    for step in k.range(0, depth, together):
        for column in k.range(0, block.columns, width):
            source = b.start.plus_bytes(
                (slab.start + step) * b.channel_stride
                + k.min(column, block.columns - width) * b.column_stride
            )
            destination = panels + (column * depth + step * width)
            style.b.copy(
                source,
                (b.channel_stride, b.column_stride),
                destination,
                width,
                k.min(together, depth - step),
                width,
            )


def _row_tiles(
    k: KernelBuilder, style: ProductStyle, block: Block, slab: _Slab, band: Pointer
) -> Iterator[tuple[Value, Value, list[Pointer], Index]]:
    """Each tile's number times its rows, its first row, its rows of a, and their step in bytes."""
    a, rows, itemsize = block.planes[0], style.tile.rows, style.accumulator.itemsize
    start = a.start.plus_bytes(slab.start * a.channel_stride)
    if style.a_direct:
        for nominal in k.range(0, block.rows, rows):
            row = k.min(nominal, block.rows - rows)
            yield (
                nominal,
                row,
                [start.plus_bytes((row + i) * a.row_stride) for i in range(rows)],
                itemsize,
            )
        return
    pitch = BAND_TILES * rows
    for top in k.range(0, block.rows, pitch):
        first = k.min(top, block.rows - rows)
        count = k.min(block.rows - first, pitch)
        style.a.copy(
            start.plus_bytes(first * a.row_stride),
            (a.channel_stride, a.row_stride),
            band,
            pitch,
            k.index(slab.depth),
            count,
        )
        for nominal in k.range(0, count, rows):
            row = k.min(nominal, count - rows)
            yield (
                top + nominal,
                first + row,
                [band + (row + i) for i in range(rows)],
                pitch * itemsize,
            )


def product_kernel(k: KernelBuilder, style: ProductStyle) -> None:
    tile, ending, accumulator = style.tile, style.ending, style.accumulator
    b_dtype = accumulator if style.b_source == "ahead" else style.b.dtypes[0]
    dtypes = [style.a.dtypes[0], b_dtype, *(array.dtype for array in ending.arrays)]
    band = k.array(len(dtypes), accumulator)
    scratch = band + style.band

    for block in each_block(k, [carrier(dtype) for dtype in dtypes]):
        b, results = block.planes[1], block.planes[2:]
        padded = (block.columns + (tile.width - 1)) // tile.width * tile.width
        waiting = scratch + padded * (style.slab if style.b_source == "packed" else 0)
        for slab in _slabs(k, style, block.pitch):
            if style.b_source == "packed":
                _pack_b(k, style, block, slab, scratch)
            for nominal_row, row, a_rows, a_step in _row_tiles(k, style, block, slab, band):
                for nominal in k.range(0, block.columns, tile.width):
                    column = k.min(nominal, block.columns - tile.width)
                    b_step: Index = tile.width * accumulator.itemsize
                    if style.b_source == "packed":
                        panel = scratch + nominal * slab.depth
                    elif style.b_source == "ahead":
                        panel = b.start + (nominal * block.pitch + slab.start * tile.width)
                    else:
                        panel, b_step = (
                            (b.start + column).plus_bytes(slab.start * b.channel_stride),
                            b.channel_stride,
                        )

                    sums = k.accumulators(tile.rows, tile.vectors, accumulator, tile.lanes)
                    unrolled = [k.index(step) for step in range(style.depth or 0)]
                    for step in unrolled if style.depth is not None else k.range(slab.depth):
                        line = [
                            panel.plus_bytes(step * b_step).load(v * tile.lanes, tile.lanes)
                            for v in range(tile.vectors)
                        ]
                        if style.b_source == "direct":
                            line = [converted(vector, *style.b.dtypes) for vector in line]
                        multiply_step(k, sums, [a.plus_bytes(step * a_step) for a in a_rows], line)

                    if style.slab:
                        kept = waiting + (nominal_row * padded + nominal * tile.rows)
                        with k.when(~slab.first):
                            for number, place in enumerate(sums):
                                sums[place] += kept.load(number * tile.lanes, tile.lanes)
                        with k.when(~slab.last):
                            for number, place in enumerate(sums):
                                kept.store(number * tile.lanes, sums[place])
                    with k.when(slab.last):
                        corners = [
                            plane.row(row).start.plus_bytes(column * plane.column_stride)
                            for plane in results
                        ]
                        strides = [plane.column_stride for plane in results]
                        for i, v in sums:
                            places = [
                                c.plus_bytes(p.row_stride * i)
                                for c, p in zip(corners, results, strict=True)
                            ]
                            ending.store(
                                sums[i, v],
                                ending.advanced(places, strides, v * tile.lanes),
                                strides,
                            )
