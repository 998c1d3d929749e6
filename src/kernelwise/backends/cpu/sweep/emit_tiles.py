"""Kernel code for inputs that are transposed relative to the output.

`staged_kernel` transposes a block of each such input through registers into scratch, and then
computes the rows as usual. The others are for a plain copy. `direct_kernel` transposes straight
into the output, and `words_kernel` does half of the shuffles on each side of scratch.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kernelwise.backends.cpu.common.blocks import BlockOperand, MatrixBlock, each_block
from kernelwise.backends.cpu.common.loops import tile_starts
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.sweep.emit_rows import SweepSizes, SweepStyle, Tile, compute_row
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.shuffles import SEGMENT_BYTES, load_transposed, transpose_segments
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.dtypes import uint32

_ROWS_AHEAD = 3
_PART_BYTES = 1024
_SMALL_SIDE = 8
WORD_BLOCK = 128  # the rows and columns of `words_kernel`'s blocks, but for a remainder


class _TransposedTile(NamedTuple):
    row: Value
    column: Value
    stores: list[tuple[Pointer, Value]]

    def store(self) -> None:
        for place, vector in self.stores:
            place.store(0, vector)


def _transposed_tiles(
    k: KernelBuilder,
    tile: Tile,
    source: BlockOperand,
    destination: BlockOperand,
    block: MatrixBlock,
) -> Iterator[_TransposedTile]:
    """Loop over a block's tiles, which the caller stores in the order given. Edge tiles overlap."""
    # A tile that runs over leaves out the last row or column, so that it stays within the block.
    rows = block.rows - 1 if tile.short_columns else block.rows
    columns = block.columns - 1 if tile.short_rows else block.columns
    height, width = tile.short_rows or tile.rows, tile.short_columns or tile.columns
    if tile.any_size:
        fits = (rows >= height) & (columns >= width)
        columns = k.where(fits, columns, 0)
    for column in tile_starts(k, columns, width):
        first_line = source.column(column).start
        for row in tile_starts(k, rows, height):
            lines = (first_line + row).strided(source.column_stride, width)
            lines += lines[-1:] * (tile.columns - width)
            parts = [
                load_transposed(lines[at : at + tile.lanes], tile.rows)
                for at in range(0, tile.columns, tile.lanes)
            ]
            starts = (destination.row(row).start + column).strided(destination.row_stride, height)
            stores = [
                (start + number * tile.lanes, part[i])
                for i, start in enumerate(starts)
                for number, part in enumerate(parts)
            ]
            yield _TransposedTile(row, column, stores)
    if tile.short_rows or tile.short_columns:
        corner = (0, columns) if tile.short_rows else (k.where(fits, rows, 0), 0)
        _move_elements(k, source, destination, block, *corner)
    elif tile.any_size:
        with k.when(~fits, rarely=True):
            _move_small_block(k, tile, source, destination, block)


def _transpose(
    k: KernelBuilder,
    tile: Tile,
    source: BlockOperand,
    destination: BlockOperand,
    block: MatrixBlock,
) -> None:
    for moved in _transposed_tiles(k, tile, source, destination, block):
        moved.store()


def _move_small_block(
    k: KernelBuilder,
    tile: Tile,
    source: BlockOperand,
    destination: BlockOperand,
    block: MatrixBlock,
) -> None:
    """Transpose a block that is smaller than its tile, in small squares if they fit."""
    side = min(tile.rows, _SMALL_SIDE)
    if tile.columns > side > 1:
        _transpose(k, Tile(tile.input, side, side, 1, any_size=True), source, destination, block)
    else:
        _move_elements(k, source, destination, block, 0, 0)


def _move_elements(
    k: KernelBuilder,
    source: BlockOperand,
    destination: BlockOperand,
    block: MatrixBlock,
    first_row: Index,
    first_column: Index,
) -> None:
    for row in k.range(first_row, block.rows):
        for column in k.range(first_column, block.columns):
            destination.row(row).start.store(column, source.column(column).start.scalar(row))


def _prefetch_share(
    start: Pointer, stride: Value, lines: int, at: Value, length: int, write: bool = False
) -> None:
    """Prefetch this tile's share of a cache line in each of `lines` rows or columns.

    The tile starts `at` elements along them, and covers `length`. The tiles that divide a cache
    line among them take turns.
    """
    turns = min(lines, max(1, CACHE_LINE // (length * start.dtype.itemsize)))
    turn = at >> length.bit_length() - 1 & turns - 1
    share = lines // turns
    for line in start.plus_bytes(turn * share * stride).strided(stride, share):
        line.prefetch(write=write)


def direct_kernel(k: KernelBuilder, style: SweepStyle, sizes: SweepSizes) -> None:
    (tile,) = style.tiles
    for block in each_block(k, sizes.grid, style.carriers):
        source, output = block.operands
        for moved in _transposed_tiles(k, tile, source, output, block):
            row, column, stores = moved
            corner = stores[0][0]
            if style.stream:
                aligned = ((corner.address | output.row_stride) & (CACHE_LINE - 1)) == 0
                with k.when(aligned):
                    for place, vector in stores:
                        place.stream(0, vector)
                with k.when(~aligned):
                    moved.store()
            else:
                moved.store()
            # Short runs of many lines defeat the hardware prefetcher.
            if style.prefetch_input:
                ahead = source.column(column + tile.columns).start + row
                _prefetch_share(ahead, source.column_stride, tile.columns, row, tile.rows)
            if style.prefetch_output:
                ahead = corner.plus_bytes(2 * CACHE_LINE)
                _prefetch_share(ahead, output.row_stride, tile.rows, column, tile.columns, True)


def words_kernel(k: KernelBuilder, style: SweepStyle, sizes: SweepSizes) -> None:
    """Interleaves 1- or 2-byte elements into 32-bit words in scratch, and transposes the words.

    Each pass works on four lines of an array at most. A register tile of such elements has 16 to
    64, which evict each other from L1 if their stride is a multiple of a large power of two.
    """
    dtype = style.carriers[0]
    lanes, words, segment = k.lanes(dtype), k.lanes(uint32), SEGMENT_BYTES // dtype.itemsize
    group, segments = lanes // words, lanes // segment
    pitch = word_pitch(lanes)
    for block in each_block(k, sizes.grid, style.carriers):
        source, output = block.operands
        scratch = k.array(len(block.operands), uint32)
        # The last vector of each axis is moved back to fit the arrays, but not in scratch.
        last_row, last_column = block.rows - lanes, block.columns - lanes
        for column in k.range(0, block.columns, lanes):
            for within in k.range(0, lanes, group):
                first = source.column(k.min(column, last_column) + within).start
                lines = first.strided(source.column_stride, group)
                interleaved = scratch + (column + within) * (pitch // group)
                for row in k.range(0, block.rows, lanes):
                    vectors = [line.load(k.min(row, last_row)) for line in lines]
                    for number, vector in enumerate(transpose_segments(vectors, segment)):
                        interleaved.store(row + number * words, vector.view(uint32))
                    for line in lines if style.prefetch_input else ():
                        line.plus_bytes(source.next_block).prefetch(row, level=2)
        for row in k.range(0, block.rows, lanes):
            for quad in k.range(lanes // 4):
                within = (quad & segments - 1) * segment + (quad >> segments.bit_length() - 1) * 4
                lines = output.row(k.min(row, last_row) + within).start.strided(
                    output.row_stride, 4
                )
                for column in k.range(0, block.columns, lanes):
                    first = scratch + (column * (pitch // group) + row + quad * 4)
                    vectors = load_transposed([first + i * pitch for i in range(words)], 4)
                    for line, vector in zip(lines, vectors, strict=True):
                        line.store(k.min(column, last_column), vector.view(dtype))
                        if style.prefetch_output:
                            line.plus_bytes(output.next_block).prefetch(column, level=2)


def word_pitch(lanes: int) -> int:
    """The words between lines of `words_kernel`'s scratch: an odd number of cache lines."""
    return WORD_BLOCK + lanes | CACHE_LINE // 4


def staged_kernel(k: KernelBuilder, style: SweepStyle, sizes: SweepSizes) -> None:
    """With several `channels`, the tiles lie across those, and a row holds each column's."""
    channels, row_style = style.channels, style._replace(channels=1)
    for block in each_block(k, sizes.grid, style.carriers):
        planes, width = list(block.operands), block.columns * channels
        for number, tile in enumerate(style.tiles):
            source = planes[tile.input]
            scratch = k.array(len(planes), source.start.dtype).plus_bytes(
                sizes.scratch_pitch * block.rows * number
            )
            planes[tile.input] = staged = source._replace(
                start=scratch,
                row_stride=sizes.scratch_pitch,
                column_stride=k.index(source.start.dtype.itemsize),
            )
            if channels == 1:
                _transpose(k, tile, source, staged, block)
                continue
            for column in k.range(block.columns):
                part = source.column(column)._replace(column_stride=source.inner_stride)
                shape = block._replace(columns=k.index(channels))
                _transpose(k, tile, part, staged.column(column * channels), shape)
        if style.flat and style.stream:
            _stream_flat_block(k, style, block, planes, sizes.in_place)
        elif style.flat:
            compute_row(k, style, planes, block.rows * block.columns, sizes.in_place)
        else:
            for row in k.range(block.rows):
                if style.stream:
                    _prefetch_next_block(k, block, style, row, block.rows)
                    _prefetch_edges(k, block.operands[-1].row(row + _ROWS_AHEAD), width)
                row_planes = [plane.row(row) for plane in planes]
                compute_row(k, row_style, row_planes, width, sizes.in_place)


def _stream_flat_block(
    k: KernelBuilder,
    style: SweepStyle,
    block: MatrixBlock,
    planes: list[BlockOperand],
    in_place: Value,
) -> None:
    """Stream the block in parts that end where the output's cache lines do."""
    output, size = planes[-1].start, block.rows * block.columns
    step = _PART_BYTES // output.dtype.itemsize
    into_line = (output.address & CACHE_LINE - 1) // output.dtype.itemsize
    parts = (into_line + size + step - 1) // step
    for part in k.range(parts):
        _prefetch_next_block(k, block, style, part, parts)
        start, stop = k.max(part * step - into_line, 0), k.min((part + 1) * step - into_line, size)
        moved = [plane.column(start) for plane in planes]
        compute_row(k, style, moved, stop - start, in_place)


def _prefetch_next_block(
    k: KernelBuilder, block: MatrixBlock, style: SweepStyle, part: Value, parts: Value
) -> None:
    """Prefetch one part of the next block's inputs, so that reads overlap the writes."""
    lines = block.columns * style.channels
    share = (lines + parts - 1) // parts
    for source in (block.operands[tile.input] for tile in style.tiles):
        reach = block.rows * source.start.dtype.itemsize + (CACHE_LINE - 1)
        for number in k.range(part * share, k.min((part + 1) * share, lines)):
            column, channel = number // style.channels, number % style.channels
            line = source.column(column).start.plus_bytes(
                source.next_block + channel * source.inner_stride
            )
            for at in k.range(0, reach, CACHE_LINE):
                line.plus_bytes(at).prefetch()


def _prefetch_edges(k: KernelBuilder, row: BlockOperand, columns: Value) -> None:
    """A cache line that a row writes only in part must be read first."""
    for edge in (row.start, row.start + columns):
        with k.when((edge.address & (CACHE_LINE - 1)) != 0):
            edge.prefetch(write=True)
