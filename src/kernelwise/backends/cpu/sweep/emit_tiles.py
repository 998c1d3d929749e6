"""Kernel code for inputs that run along a block's rows while the output runs along its columns.

Such inputs are transposed through registers into scratch, a block at a time, and the rows are then
computed as any others are. A plain copy may skip the scratch and transpose into the output.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kernelwise.backends.cpu.common.blocks import Block, Plane, each_block
from kernelwise.backends.cpu.common.loops import overlapping
from kernelwise.backends.cpu.sweep.emit_rows import CACHE_LINE, RowStyle, SweepSizes, compute_row
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.shuffles import SEGMENT_BYTES, load_transposed
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.integers import power_of_two_within

_MAX_TILE_VECTORS = 16
_ROWS_AHEAD = 3


class Tile(NamedTuple):
    """A register tile of one input. Each of its rows is `vectors` of `lanes`."""

    input: int
    rows: int
    lanes: int
    vectors: int
    far: bool = False  # the output is not expected in the caches

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors


def tile_for(index: int, itemsize: int, vector_bytes: int, rows: int, columns: int) -> Tile:
    """The largest tile that fits. Writing whole cache lines at a time gained 1.2 to 1.5 times."""
    width = min(CACHE_LINE // itemsize, power_of_two_within(columns))
    lanes = min(vector_bytes // itemsize, width)
    height = min(SEGMENT_BYTES // itemsize, lanes, power_of_two_within(rows))
    return Tile(index, height, lanes, min(width // lanes, _MAX_TILE_VECTORS // height))


def _transposed_tiles(
    k: KernelBuilder, tile: Tile, source: Plane, destination: Plane, block: Block
) -> Iterator[list[tuple[Pointer, Value]]]:
    """Loop over a block's tiles, as vectors and their places. Those at the edges overlap."""
    for column in overlapping(k, block.columns, tile.columns):
        first_line = source.start.plus_bytes(column * source.column_stride)
        for row in overlapping(k, block.rows, tile.rows):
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


def direct_kernel(k: KernelBuilder, style: RowStyle, sizes: SweepSizes) -> None:
    (tile,) = sizes.tiles
    for block in each_block(k, sizes.grid, style.carriers):
        source, output = block.planes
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
            if tile.far or tile.columns * output.start.dtype.itemsize < CACHE_LINE:
                # Stores to scattered lines, or parts of them, give the hardware no pattern.
                for place, _ in vectors[:: tile.vectors]:
                    place.plus_bytes(2 * CACHE_LINE).prefetch(write=True)


def staged_kernel(k: KernelBuilder, style: RowStyle, sizes: SweepSizes) -> None:
    tiles = sizes.tiles
    for block in each_block(k, sizes.grid, style.carriers):
        planes = list(block.planes)
        for number, tile in enumerate(tiles):
            source = planes[tile.input]
            scratch = k.array(len(planes), source.start.dtype).plus_bytes(
                sizes.scratch_pitch * block.rows * number
            )
            planes[tile.input] = source._replace(start=scratch, row_stride=sizes.scratch_pitch)
            for vectors in _transposed_tiles(k, tile, source, planes[tile.input], block):
                _store(vectors)
        for row in k.range(block.rows):
            if style.stream:
                _look_ahead(k, block, tiles, row)
            compute_row(
                k, style, [plane.row(row) for plane in planes], block.columns, sizes.in_place
            )


def _look_ahead(k: KernelBuilder, block: Block, tiles: tuple[Tile, ...], row: Value) -> None:
    """A row's share of the next block's inputs, so that memory is read while it is written."""
    share = (block.columns + block.rows - 1) // block.rows
    for column in k.range(row * share, k.min((row + 1) * share, block.columns)):
        for source in (block.planes[tile.input] for tile in tiles):
            line = source.start.plus_bytes(source.following + column * source.column_stride)
            reach = block.rows * source.start.dtype.itemsize + (CACHE_LINE - 1)
            for at in k.range(0, reach, CACHE_LINE):
                line.plus_bytes(at).prefetch()
    later = block.planes[-1].row(row + _ROWS_AHEAD).start
    for edge in (later, later + block.columns):  # a line that is not filled is read first
        with k.when((edge.address & (CACHE_LINE - 1)) != 0):
            edge.prefetch(write=True)


def scratch_pitch(row_bytes: int) -> int:
    """An odd number of cache lines, so that a column of scratch spreads over all cache sets."""
    return (-(-row_bytes // CACHE_LINE) | 1) * CACHE_LINE
