"""Kernel code for products whose factors are both contiguous along the depth.

Vectors run along the depth, so nothing is packed. Each result of a tile has its own accumulator.
At the end, the lanes of a whole row of accumulators are added up together, into one vector.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.blocks import MatrixBlock, each_block
from kernelwise.backends.cpu.common.loops import tile_starts
from kernelwise.backends.cpu.common.strided import EpilogueStore, cast_through
from kernelwise.backends.cpu.gemm.emit import ProductSizes
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.shuffles import add_runs
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.dtypes import boolean, int32


class DotsTile(NamedTuple):
    rows: int
    columns: int  # a power of two
    run: int  # terms in one load. If they do not fill a vector, several columns share one.
    spread: bool = False  # whether its columns lie far apart, each in its own part of the block


class DotsStyle(NamedTuple):
    tile: DotsTile
    casts: tuple[tuple[np.dtype, ...], ...]  # of A and of B, from its own dtype to the sums'
    epilogue: EpilogueStore
    one_tile_down: bool
    # A symbolic size may be too small for the tile.
    any_columns: bool
    any_depth: bool


def _multiply(
    k: KernelBuilder,
    style: DotsStyle,
    run: int,
    a: Sequence[Pointer],
    b: Sequence[Pointer],
    offset: Value,
    depth: Value,
) -> Accumulators:
    """Multiply lines of A by lines of B. B's all start `offset` bytes further on."""
    dtype = style.casts[0][-1]
    shared = min(len(b), k.lanes(dtype) // run)
    vectors = len(b) // shared
    sums = k.accumulators(len(a), vectors, dtype, shared * run)

    def factors(at: Value) -> Iterator[tuple[tuple[int, int], Value, Value]]:
        xs = [cast_through(k.join([x.load(at, run)] * shared), *style.casts[0]) for x in a]
        moved = offset + at * b[0].dtype.itemsize
        for v in range(vectors):
            y = k.join([line.plus_bytes(moved).load(0, run) for line in b[v::vectors]])
            y = cast_through(y, *style.casts[1])
            yield from (((i, v), x, y) for i, x in enumerate(xs))

    # The first run overlaps the second. Products are masked, not factors, since 0 * inf is NaN.
    first = (depth - 1) % run + 1
    wanted = k.vector([*range(run)] * shared, int32) < first.convert(int32)
    for place, x, y in factors(k.index(0)):
        sums[place] = k.where(wanted, x * y, 0)
    for at in k.range(first, depth, run):
        for place, x, y in factors(at):
            sums[place] = k.fma(x, y, sums[place])
    return sums


def _multiply_block(
    k: KernelBuilder, style: DotsStyle, tile: DotsTile, block: MatrixBlock, depth: Value
) -> None:
    (a, b, *results), epilogue = block.operands, style.epilogue
    apart, columns = k.index(1), tile_starts(k, block.columns, tile.columns)
    if tile.spread:
        apart = block.columns // tile.columns
        columns = k.range(block.columns - (tile.columns - 1) * apart)
        strided = (x if x.step == 0 else x._replace(step=None) for x in epilogue.arrays)
        epilogue = epilogue._replace(arrays=tuple(strided))
    strides = [result.column_stride * apart for result in results]
    b_lines = [b.column(apart * j).start for j in range(tile.columns)]
    for column in columns:
        for top in tile_starts(k, tile.rows if style.one_tile_down else block.rows, tile.rows):
            a_lines = [a.row(top + i).start for i in range(tile.rows)]
            sums = _multiply(k, style, tile.run, a_lines, b_lines, column * b.column_stride, depth)
            for i in range(tile.rows):
                totals = add_runs([sums[place] for place in sums if place[0] == i], tile.run)
                places = [result.row(top + i).column(column).start for result in results]
                epilogue.store(totals, places, strides)


def dots_kernel(k: KernelBuilder, style: DotsStyle, sizes: ProductSizes) -> None:
    tile, depth = style.tile, sizes.depth
    dtypes = [*(own[0] for own in style.casts), *(x.dtype for x in style.epilogue.arrays)]
    for block in each_block(k, sizes.grid, [carrier(dtype) for dtype in dtypes]):
        fits = k.constant(True, boolean)
        if style.any_depth:
            with k.when(depth < tile.run):
                _multiply_block(k, style, DotsTile(tile.rows, 1, 1), block, depth)
            fits = depth >= tile.run
        if style.any_columns:
            with k.when(fits & (block.columns < tile.columns)):
                _multiply_block(k, style, DotsTile(tile.rows, 1, tile.run), block, depth)
            fits &= block.columns >= tile.columns
        with k.when(fits):
            _multiply_block(k, style, tile, block, depth)
