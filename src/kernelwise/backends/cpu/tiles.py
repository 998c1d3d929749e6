"""Kernel code for inputs that run along a block's rows while the output runs along its columns.

Such inputs are transposed through registers into scratch, a block at a time, and the rows are then
computed as any others are. A plain copy may skip the scratch and transpose into the output.
"""

from typing import NamedTuple

from kernelwise.backends.cpu.blocks import Block, Plane, each_block
from kernelwise.backends.cpu.rows import CACHE_LINE, RowStyle, compute_block
from kernelwise.codegen.builder import KernelBuilder
from kernelwise.codegen.shuffles import SEGMENT_BYTES, load_transposed


class Tile(NamedTuple):
    """A register tile of one input."""

    input: int
    rows: int
    columns: int


def tile_for(index: int, itemsize: int, vector_bytes: int, rows: int, columns: int) -> Tile:
    """The largest tile that fits a block."""
    width = min(vector_bytes // itemsize, 1 << columns.bit_length() - 1)
    return Tile(index, min(SEGMENT_BYTES // itemsize, width, 1 << rows.bit_length() - 1), width)


def transpose_block(
    k: KernelBuilder, tile: Tile, source: Plane, destination: Plane, block: Block
) -> None:
    """Tiles at the edges overlap their neighbours, so that all are whole."""
    for column in k.range(0, block.columns, tile.columns):
        column = k.min(column, block.columns - tile.columns)
        first_line = source.start.plus_bytes(column * source.column_stride)
        for row in k.range(0, block.rows, tile.rows):
            row = k.min(row, block.rows - tile.rows)
            lines = [
                (first_line + row).plus_bytes(source.column_stride * i) for i in range(tile.columns)
            ]
            corner = destination.row(row).start + column
            for i, vector in enumerate(load_transposed(lines, tile.rows)):
                corner.plus_bytes(destination.row_stride * i).store(0, vector)


def direct_kernel(k: KernelBuilder, style: RowStyle, tile: Tile) -> None:
    for block in each_block(k, style.carriers):
        source, output = block.planes
        transpose_block(k, tile, source, output, block)


def staged_kernel(k: KernelBuilder, style: RowStyle, tiles: tuple[Tile, ...]) -> None:
    for block in each_block(k, style.carriers):
        planes = list(block.planes)
        for number, tile in enumerate(tiles):
            source = planes[tile.input]
            scratch = k.array(len(planes), source.start.dtype).plus_bytes(
                block.pitch * block.rows * number
            )
            planes[tile.input] = source._replace(start=scratch, row_stride=block.pitch)
            transpose_block(k, tile, source, planes[tile.input], block)
        compute_block(k, style, block._replace(planes=planes))


def scratch_pitch(row_bytes: int) -> int:
    """An odd number of cache lines, so that a column of scratch spreads over all cache sets."""
    return (-(-row_bytes // CACHE_LINE) | 1) * CACHE_LINE
