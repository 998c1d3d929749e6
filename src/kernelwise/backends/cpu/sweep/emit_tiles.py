"""Kernel code for inputs that are transposed relative to the output.

`staged_kernel` transposes a block of each such input through registers into scratch, and then
computes the rows as usual. `direct_kernel`, for a plain copy, transposes straight into the output.
"""

from collections.abc import Iterator

from kernelwise.backends.cpu.common.blocks import BlockOperand, MatrixBlock, each_block
from kernelwise.backends.cpu.common.loops import tile_starts
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.sweep.emit_rows import SweepSizes, SweepStyle, Tile, compute_row
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.shuffles import load_transposed
from kernelwise.codegen.language.values import Pointer, Value

_ROWS_AHEAD = 3


def _transposed_tiles(
    k: KernelBuilder,
    tile: Tile,
    source: BlockOperand,
    destination: BlockOperand,
    block: MatrixBlock,
) -> Iterator[list[tuple[Pointer, Value]]]:
    """Loop over a block's tiles, and yield (destination, vector) pairs. Edge tiles overlap."""
    columns = block.columns
    if tile.any_size:
        fits = (block.rows >= tile.rows) & (columns >= tile.columns)
        for row in k.range(k.where(fits, 0, block.rows)):
            for column in k.range(columns):
                element = (source.start + row).plus_bytes(column * source.column_stride).scalar()
                destination.row(row).start.store(column, element)
        columns = k.where(fits, columns, 0)
    for column in tile_starts(k, columns, tile.columns):
        first_line = source.start.plus_bytes(column * source.column_stride)
        for row in tile_starts(k, block.rows, tile.rows):
            lines = [
                (first_line + row).plus_bytes(source.column_stride * i) for i in range(tile.columns)
            ]
            parts = [
                load_transposed(lines[at : at + tile.lanes], tile.rows)
                for at in range(0, tile.columns, tile.lanes)
            ]
            corner = destination.row(row).start + column
            yield [
                (corner.plus_bytes(destination.row_stride * i) + number * tile.lanes, part[i])
                for i in range(tile.rows)
                for number, part in enumerate(parts)
            ]


def _store(vectors: list[tuple[Pointer, Value]]) -> None:
    for place, vector in vectors:
        place.store(0, vector)


def direct_kernel(k: KernelBuilder, style: SweepStyle, sizes: SweepSizes) -> None:
    (tile,) = style.tiles
    for block in each_block(k, sizes.grid, style.carriers):
        source, output = block.operands
        for vectors in _transposed_tiles(k, tile, source, output, block):
            if style.stream:
                aligned = ((vectors[0][0].address | output.row_stride) & (CACHE_LINE - 1)) == 0
                with k.when(aligned):
                    for place, vector in vectors:
                        place.stream(0, vector)
                with k.when(~aligned):
                    _store(vectors)
                continue
            _store(vectors)
            if style.prefetch_output or tile.columns * output.start.dtype.itemsize < CACHE_LINE:
                # Stores to scattered lines, or parts of them, defeat the hardware prefetcher.
                for place, _ in vectors[:: tile.vectors]:
                    place.plus_bytes(2 * CACHE_LINE).prefetch(write=True)


def staged_kernel(k: KernelBuilder, style: SweepStyle, sizes: SweepSizes) -> None:
    for block in each_block(k, sizes.grid, style.carriers):
        planes = list(block.operands)
        for number, tile in enumerate(style.tiles):
            source = planes[tile.input]
            scratch = k.array(len(planes), source.start.dtype).plus_bytes(
                sizes.scratch_pitch * block.rows * number
            )
            planes[tile.input] = source._replace(start=scratch, row_stride=sizes.scratch_pitch)
            for vectors in _transposed_tiles(k, tile, source, planes[tile.input], block):
                _store(vectors)
        for row in k.range(block.rows):
            if style.stream:
                _prefetch_next_block(k, block, style.tiles, row)
            row_planes = [plane.row(row) for plane in planes]
            compute_row(k, style, row_planes, block.columns, sizes.in_place)


def _prefetch_next_block(
    k: KernelBuilder, block: MatrixBlock, tiles: tuple[Tile, ...], row: Value
) -> None:
    """Prefetch one row's share of the next block's inputs, so that reads overlap the writes."""
    share = (block.columns + block.rows - 1) // block.rows
    for column in k.range(row * share, k.min((row + 1) * share, block.columns)):
        for source in (block.operands[tile.input] for tile in tiles):
            line = source.start.plus_bytes(source.next_block + column * source.column_stride)
            reach = block.rows * source.start.dtype.itemsize + (CACHE_LINE - 1)
            for at in k.range(0, reach, CACHE_LINE):
                line.plus_bytes(at).prefetch()
    later = block.operands[-1].row(row + _ROWS_AHEAD).start
    for edge in (later, later + block.columns):  # a partly written cache line must be read first
        with k.when((edge.address & (CACHE_LINE - 1)) != 0):
            edge.prefetch(write=True)
