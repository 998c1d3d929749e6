"""Kernel code for float32 rows times a quantised weight. A unit is a block of rows, a tile wide.

For a few rows, each code is decoded in a register and multiplied at once. For more, a slice of the
columns is decoded into scratch, and the float microkernel multiplies all the block's rows by it.
"""

from itertools import product

from kernelwise.backends.cpu.common.loops import each_unit
from kernelwise.backends.cpu.decode.codes import (
    PREFETCHED_INPUTS,
    CodeSizes,
    CodeStyle,
    Columns,
    each_word,
)
from kernelwise.backends.cpu.gemm import row_tiles
from kernelwise.backends.cpu.gemm.microkernel import along_depth, multiply_tile
from kernelwise.backends.cpu.gemm.row_tiles import Results
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.dtypes import float32, int64
from kernelwise.ops.packed_codes import PANEL, WORD

FEW_ROWS = 4  # Decoding takes about as long as multiplying three rows.
_CHAINS = 4  # Decoding leaves room for one FMA in a cycle, and so many sums hide its latency.


def _in_registers(
    k: KernelBuilder,
    style: CodeStyle,
    sizes: CodeSizes,
    rows: list[Pointer],
    panel: Value,
    sums: Pointer,
) -> None:
    """Multiply the rows by one panel. A block's sums are scaled, and not each of its weights."""
    offsets = range(0, PANEL, style.tile.lanes)
    columns = [Columns(k, style, sizes, panel, offset) for offset in offsets]
    shape = len(rows), len(columns), float32
    totals, chains = k.accumulators(*shape), max(1, _CHAINS // (len(rows) * len(columns)))
    for block in k.range(sizes.panel_blocks):
        partial = [k.accumulators(*shape) for _ in range(chains)]
        zeros, start = [each.zero(block) for each in columns], block * sizes.block
        for at, count in each_word(style, start, k.min(start + sizes.block, sizes.depth)):
            ahead = columns[0].place(at + PREFETCHED_INPUTS)
            for line in range(0, 1 if style.nibbles else WORD * PANEL * style.stored.itemsize, 64):
                ahead.plus_bytes(line).prefetch()
            decoded = [x.values(at, count, zero) for x, zero in zip(columns, zeros, strict=True)]
            for n, values in enumerate(zip(*decoded, strict=True)):
                own = partial[n % chains]
                for row, x in enumerate(rows):
                    factor = (x + at).broadcast(n)
                    for v, value in enumerate(values):
                        own[row, v] = k.fma(factor, value, own[row, v])
        for row, v in totals:
            whole = sum((each[row, v] for each in partial[1:]), start=partial[0][row, v])
            totals[row, v] = k.fma(whole, columns[v].scale(block), totals[row, v])
    for row, v in totals:
        sums.store(row * style.tile.width + offsets[v], totals[row, v])


def _decode_slice(
    style: CodeStyle,
    sizes: CodeSizes,
    columns: list[Columns],
    start: Value,
    stop: Value,
    to: Pointer,
) -> None:
    tile = style.tile
    for at, count in each_word(style, start, stop):
        block = (at.bits // sizes.block.bits).view(int64)
        for v, own in enumerate(columns):
            scale = own.scale(block)
            for n, value in enumerate(own.values(at, count, own.zero(block))):
                (to + (at - start) * tile.width).store(
                    n * tile.width + v * tile.lanes, value * scale
                )


def _through_scratch(
    k: KernelBuilder,
    style: CodeStyle,
    sizes: CodeSizes,
    x: Pointer,
    rows: Value,
    panel: Value,
    sums: Pointer,
    decoded: Pointer,
) -> None:
    """Each tile has `tile.rows` rows of `sums`, whatever its height."""
    tile, size = style.tile, float32.itemsize
    columns = [Columns(k, style, sizes, panel, at) for at in range(0, tile.width, tile.lanes)]
    for start in k.range(0, sizes.depth, sizes.slice_depth):
        stop = k.min(start + sizes.slice_depth, sizes.depth)
        _decode_slice(style, sizes, columns, start, stop, decoded)
        for number, first, height in row_tiles.each_tile(
            rows, row_tiles.tile_count(rows, tile.rows)
        ):
            own = sums + number * (tile.rows * tile.width)
            for known in row_tiles.by_height(height, style.heights):
                a = [x + k.min(first + row, rows - 1) * sizes.depth + start for row in range(known)]
                depth, whole = stop - start, not style.short_word
                loop = along_depth(a, size, decoded, tile.width * size, depth, divisible=whole)
                products = multiply_tile(k, tile._replace(rows=known), float32, loop, prefetch=True)
                places = [*product(range(known), range(tile.vectors))]
                with k.when(start != 0):
                    for row, v in places:
                        products[row, v] += own.load(row * tile.width + v * tile.lanes)
                for row, v in places:
                    own.store(row * tile.width + v * tile.lanes, products[row, v])


def decoding_kernel(k: KernelBuilder, style: CodeStyle, sizes: CodeSizes) -> None:
    tile, results = style.tile, Results(k, style.epilogue, sizes.results, style.first_result)
    decoded, is_one_row = k.array(results.scratch_number, float32), style.heights == (1,)
    sums = decoded + sizes.slice_depth * tile.width
    few = sizes.rows <= FEW_ROWS  # not a block's rows, so the bits do not depend on the threads
    for block, unit in each_unit(k, [sizes.rows, (sizes.outputs + (tile.width - 1)) // tile.width]):
        start, column = block * sizes.block_rows, unit * tile.width
        rows, remaining = k.min(sizes.rows - start, sizes.block_rows), sizes.outputs - column
        x, panel = k.array(0, float32) + start * sizes.depth, unit * (tile.width // PANEL)
        with k.when(few):
            for at in k.range(0, k.min(remaining, tile.width), PANEL):
                for first in k.range(0, rows, 2):
                    for known in row_tiles.by_height(k.min(rows - first, 2), (2, 1)[is_one_row:]):
                        a = [x + (first + row) * sizes.depth for row in range(known)]
                        own = sums + first * tile.width + at
                        _in_registers(k, style, sizes, a, panel + at // PANEL, own)
        if not is_one_row:
            with k.when(~few):
                _through_scratch(k, style, sizes, x, rows, panel, sums, decoded)
        tiles = k.where(few, 1, row_tiles.tile_count(rows, tile.rows))
        for number, first, height in row_tiles.each_tile(rows, tiles):
            own = sums + number * (tile.rows * tile.width)
            for width in style.widths.each(remaining):
                results.finish(own, tile.width, start + first, height, column, width)
