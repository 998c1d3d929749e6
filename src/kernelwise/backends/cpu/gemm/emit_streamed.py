"""Kernel code for a product with a large constant weight, which comes from main memory.

The weight is packed in the order in which it is read, and each thread reads one run of it. A slice
of one panel is multiplied by all the rows of a block, and meanwhile the next slice is prefetched.
So the arithmetic hides the time that memory takes, however few the rows are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.blocks import BlockGrid, BlockOperand, MatrixBlock, each_block
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.common.strided import EpilogueStore
from kernelwise.backends.cpu.gemm.microkernel import (
    WeightPrefetcher,
    along_depth,
    multiply_tile,
)
from kernelwise.backends.cpu.gemm.row_tiles import each_tile, tile_count
from kernelwise.backends.cpu.gemm.tiles import UNROLL, RegisterTile
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.runtime.parameters import Number


class StreamedSizes(NamedTuple):
    grid: BlockGrid
    depth: Number
    slice_depth: Number  # a multiple of `UNROLL`


class StreamedStyle(NamedTuple):
    tile: RegisterTile  # the tallest; there is code for each smaller height too
    dtype: np.dtype
    epilogue: EpilogueStore
    divisible: bool  # whether the depth is a multiple of `UNROLL`


class _Slice(NamedTuple):
    """A part of the depth of one panel."""

    weights: Pointer
    depth: Value
    is_first: Value
    prefetcher: WeightPrefetcher  # of the next slice, into L2


def _multiply(
    k: KernelBuilder,
    style: StreamedStyle,
    height: int,
    a: BlockOperand,
    part: _Slice,
    sums: Pointer,
) -> None:
    """Add one slice's products to `height` rows of `sums`, or start them."""
    tile, size = style.tile._replace(rows=height), style.dtype.itemsize
    rows = [a.row(k.index(row)).start.pinned() for row in range(height)]
    # So low a tile is its block's only one. The hardware then prefetches best on its own.
    is_alone = height == 1 or 2 * height < style.tile.rows
    prefetcher = None if is_alone else part.prefetcher
    loop = along_depth(
        rows, size, part.weights, tile.width * size, part.depth, UNROLL, prefetcher, style.divisible
    )
    is_tall = height > 1 and height >= style.tile.rows - 1  # Its weights are then mostly in L2.
    products = multiply_tile(k, tile, style.dtype, loop, prefetch=is_tall, chains=tile.chains)
    with k.when(~part.is_first):
        for row, v in products:
            products[row, v] += sums.load(row * tile.width + v * tile.lanes, tile.lanes)
    for row, v in products:
        sums.store(row * tile.width + v * tile.lanes, products[row, v])


def _finish_row(style: StreamedStyle, sums: Pointer, results: Sequence[BlockOperand]) -> None:
    epilogue, lanes = style.epilogue, style.tile.lanes
    starts, strides = [r.start for r in results], [r.column_stride for r in results]
    for at in range(0, style.tile.width, lanes):
        epilogue.store(sums.load(at, lanes), epilogue.advance(starts, strides, at), strides)


def _prefetch_row(style: StreamedStyle, results: Sequence[BlockOperand]) -> None:
    """A panel's rows of the result lie far apart, so the hardware does not prefetch them."""
    for access, result in zip(style.epilogue.arrays, results, strict=True):
        length = style.tile.width * result.start.dtype.itemsize if access.step == 1 else 0
        for at in range(0, length, CACHE_LINE):
            result.start.plus_bytes(at).prefetch(write=result is results[-1])


def _multiply_panel(
    k: KernelBuilder,
    style: StreamedStyle,
    sizes: StreamedSizes,
    block: MatrixBlock,
    scratch: Pointer,
) -> None:
    """The block's B and results start at the panel. `scratch` holds its sums between slices."""
    tile, (a, b, *results) = style.tile, block.operands
    tiles = tile_count(block.rows, tile.rows)
    # With enough lines for two tiles to fetch a slice between them.
    lines = ceil_div(UNROLL * tile.width * style.dtype.itemsize, 2 * CACHE_LINE)
    prefetcher = WeightPrefetcher(tile, style.dtype, tiles, lines, level=2)
    for start in k.range(0, sizes.depth, sizes.slice_depth):
        depth = k.min(sizes.depth - start, sizes.slice_depth)
        weights = b.start + start * tile.width
        # A lone tile is faster without prefetching, so its prefetches go to lines that it has read.
        prefetcher.restart(weights + k.where(tiles > 1, depth * tile.width, 0))
        part = _Slice(weights, depth, start == 0, prefetcher)
        for _, first, height in each_tile(block.rows, tiles):
            finished = k.where(start + depth == sizes.depth, first + height, first)
            for row in k.range(first, finished):
                _prefetch_row(style, [result.row(row) for result in results])
            rows = a._replace(start=a.row(first).start + start)
            for known in range(tile.rows, 0, -1):
                with k.when(height == known):
                    _multiply(k, style, known, rows, part, scratch + first * tile.width)
            for row in k.range(first, finished):
                _finish_row(style, scratch + row * tile.width, [r.row(row) for r in results])


def streamed_kernel(k: KernelBuilder, style: StreamedStyle, sizes: StreamedSizes) -> None:
    """A has contiguous rows, and each block is at least one panel wide."""
    dtypes = [style.dtype, style.dtype, *(carrier(x.dtype) for x in style.epilogue.arrays)]
    scratch, width = k.array(len(dtypes), style.dtype), style.tile.width
    for block in each_block(k, sizes.grid, dtypes):
        a, b, *results = block.operands
        for nominal in k.range(0, block.columns, width):
            column = k.min(nominal, block.columns - width)  # The last overlaps the one before.
            operands = [a, b.column(nominal), *(result.column(column) for result in results)]
            _multiply_panel(k, style, sizes, block._replace(operands=operands), scratch)
