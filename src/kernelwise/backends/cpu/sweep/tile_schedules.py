"""Chooses how a nest with transposed inputs is walked: its kernel, register tiles and blocks."""

from __future__ import annotations

from typing import NamedTuple

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.blocks import Blocking
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.shares import UNITS_PER_THREAD
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.sweep.emit_rows import ElementStrides, SweepStyle, Tile
from kernelwise.backends.cpu.sweep.emit_tiles import (
    WORD_BLOCK,
    direct_kernel,
    staged_kernel,
    words_kernel,
)
from kernelwise.backends.cpu.sweep.nest import Nest
from kernelwise.backends.cpu.sweep.schedules import (
    MAX_LANES,
    RUN_BYTES,
    Schedule,
    column_strides,
    row_style,
    smallest_stride,
    unit_axis,
)
from kernelwise.codegen.language.shuffles import SEGMENT_BYTES
from kernelwise.core.arrays.integers import ceil_power_of_two, even_block, floor_power_of_two
from kernelwise.core.arrays.sizes import (
    always_equal,
    example,
    is_symbolic,
    same,
    typical,
)
from kernelwise.core.arrays.sweep import Axis, reverse_axis

# The contiguous bytes of the input and of the output that a transposed block covers.
_DIRECT_BLOCK_BYTES, _STAGED_BLOCK_BYTES = (256, 4096), (256, 2048)
_FAR_BLOCK_BYTES = (1024, 4096)  # main memory wants longer runs
_FLAT_BYTES = 16384  # of a block of short rows in scratch; half of L1
_MAX_TILE_VECTORS = 16
_PREFETCH_FROM_SHARE = 4  # prefetching paid for outputs over 1/4 of the last cache; below, cost 10%
_SCATTERED_BYTES = 256  # between rows; on a Xeon, prefetching such rows gained up to 5 times
_PAGE_BYTES = 4096


def transposed_axis(nest: Nest) -> int | None:
    """An outer axis along which an input is contiguous, if it is strided along the innermost."""
    for array in nest.summary.used:
        itemsize = nest.summary.itemsizes[array]
        if abs(example(nest.axes[-1].strides[array])) > itemsize:
            for index, axis in enumerate(nest.axes[:-1]):
                if same(axis.strides[array], itemsize) or same(axis.strides[array], -itemsize):
                    return index
    return None


def _largest_tile(index: int, itemsize: int, rows: Axis, columns: Axis, overruns: bool) -> Tile:
    """Tiles are a cache line wide if they can be: writing whole lines gained 1.2 to 1.5 times.

    If it `overruns`, a tile may write past the end of a short row.
    """
    tall, wide = typical(rows.extent, MAX_LANES), typical(columns.extent, MAX_LANES)

    def covering(tall: int, wide: int) -> Tile:
        width = min(CACHE_LINE // itemsize, floor_power_of_two(wide))
        lanes = min(target().isa.vector_bytes // itemsize, width)
        height = min(SEGMENT_BYTES // itemsize, lanes, floor_power_of_two(tall))
        vectors = min(width // lanes, _MAX_TILE_VECTORS // height)
        return Tile(index, height, lanes, vectors, is_symbolic(rows.extent, columns.extent))

    if overruns and not is_symbolic(columns.extent) and tall >= MAX_LANES:
        wider = covering(tall, ceil_power_of_two(wide))
        if wider.columns > wide:
            return wider._replace(any_size=True, short_columns=wide)
    if not is_symbolic(rows.extent) and wide >= MAX_LANES:
        taller = covering(ceil_power_of_two(tall), wide)
        if taller.rows > tall and always_equal(columns.strides[index], tall * itemsize):
            return taller._replace(any_size=True, short_rows=tall)
    return covering(tall, wide)


class _Transposition(NamedTuple):
    outer: list[Axis]
    rows: Axis  # the transposed inputs are contiguous along it
    columns: Axis
    offsets: tuple[int, ...]
    inputs: list[int]  # those that are transposed

    def has_gapless_rows(self, array: int) -> bool:
        rows, columns = self.rows, self.columns
        return always_equal(rows.strides[array], columns.extent * columns.strides[array])


def _transposition(nest: Nest) -> _Transposition:
    summary, index = nest.summary, transposed_axis(nest)
    assert index is not None
    outer, offsets, itemsizes = list(nest.axes), nest.offsets, summary.itemsizes
    columns, rows = outer.pop(), outer.pop(index)
    strided = [i for i in summary.used if itemsizes[i] < abs(example(columns.strides[i]))]
    if not any(same(rows.strides[i], itemsizes[i]) for i in strided):
        rows, offsets = reverse_axis(rows, offsets)
    inputs = [i for i in strided if same(rows.strides[i], itemsizes[i])]
    return _Transposition(outer, rows, columns, offsets, inputs)


def _tile_blocking(
    nest: Nest, axes: _Transposition, threads: int, block_rows: int, block_columns: int
) -> Blocking:
    """Blocks of at most these extents. They shrink until each thread has a few."""
    outer, rows, columns = list(axes.outer), axes.rows, axes.columns
    itemsizes = nest.summary.itemsizes
    tall, wide = typical(rows.extent, MAX_LANES), typical(columns.extent, MAX_LANES)
    if threads > 1:
        share = example(nest.size) // (threads * UNITS_PER_THREAD)

        def within(block: int, extent: int, other: int) -> int:
            fitting = max(CACHE_LINE, floor_power_of_two(share // max(1, other)))
            return min(block, fitting) if min(block, extent) * other > share else block

        # No tile has more than `CACHE_LINE` rows or columns.
        block_columns = within(block_columns, wide, min(block_rows, tall))
        block_rows = within(block_rows, tall, min(block_columns, wide))

    # If an array's contiguous runs are short, the axis that continues them becomes an inner loop.
    inside = 0
    for array, run in ((-1, columns), (axes.inputs[0], rows)):
        following = smallest_stride(outer[: len(outer) - inside], array)
        if following is not None and example(run.extent) * itemsizes[array] * 4 < RUN_BYTES:
            outer.insert(len(outer) - 1 - inside, outer.pop(following))
            inside += 1
    # A large remainder gets its own block. Joining the last one could double a thread's work.
    down, across = (min(n, max(n // 4, CACHE_LINE)) for n in (block_rows, block_columns))
    blocking = Blocking(outer, rows, columns, unit_axis(nest), block_rows, block_columns, inside)
    return blocking._replace(rows_first=True, least=(down, across))


def _block_extents(nest: Nest, axes: _Transposition, block_bytes: tuple[int, int]) -> list[int]:
    itemsizes = nest.summary.itemsizes
    widest = max(itemsizes[i] for i in axes.inputs)
    return [
        max(size // widest, target().isa.vector_bytes // min(itemsizes)) for size in block_bytes
    ]


def _misses_are_slow(nest: Nest) -> bool:
    """Whether a copy's arrays lie in a level of memory that is worth prefetching from."""
    each = example(nest.size) * nest.summary.itemsizes[-1]
    if speeds.beyond_caches(_PREFETCH_FROM_SHARE * each):
        return True
    return 2 * each > speeds.l2_bytes() and not speeds.last_cache_is_fast()


def _direct(nest: Nest, axes: _Transposition, threads: int, stream: bool) -> Schedule:
    itemsize, slow = nest.summary.itemsizes[-1], _misses_are_slow(nest)
    each = example(nest.size) * itemsize
    # Short runs keep a block's lines of output in L1, but an input that is read whole is one run.
    is_short = example(axes.rows.extent) * itemsize <= _FAR_BLOCK_BYTES[0]
    far = is_short or speeds.beyond_caches(2 * each)
    extents = _block_extents(nest, axes, _FAR_BLOCK_BYTES if far else _DIRECT_BLOCK_BYTES)
    blocking = _tile_blocking(nest, axes, threads, *extents)
    tile = _largest_tile(0, itemsize, axes.rows, axes.columns, axes.has_gapless_rows(-1))
    lines_apart, rows_apart = (
        abs(example(s)) for s in (axes.columns.strides[0], axes.rows.strides[-1])
    )
    many_lines = typical(axes.columns.extent, MAX_LANES) >= 4 * tile.columns
    rows_in_pages = rows_apart >= _PAGE_BYTES and 2 * each > speeds.l2_bytes()
    style = SweepStyle(
        nest.summary,
        (ElementStrides(1),) * 2,
        1,
        stream=stream,
        tiles=(tile,),
        prefetch_input=slow and lines_apart >= _SCATTERED_BYTES and many_lines,
        prefetch_output=not stream and (slow or rows_in_pages),
    )
    return Schedule(direct_kernel, style, blocking, axes.offsets)


def _by_words(nest: Nest, axes: _Transposition, threads: int) -> Schedule:
    blocking = _tile_blocking(nest, axes, threads, WORD_BLOCK, WORD_BLOCK)
    lanes, slow = target().isa.vector_bytes // nest.summary.itemsizes[-1], _misses_are_slow(nest)
    tile = Tile(0, lanes, lanes, 1, any_size=False)
    style = SweepStyle(
        nest.summary,
        (ElementStrides(1),) * 2,
        lanes,
        tiles=(tile,),
        prefetch_input=slow,
        prefetch_output=slow,
    )
    blocking = blocking._replace(rows_first=False, least=(lanes, lanes))
    return Schedule(words_kernel, style, blocking, axes.offsets)


def _staged(nest: Nest, axes: _Transposition, threads: int, stream: bool) -> Schedule:
    summary, rows, columns = nest.summary, axes.rows, axes.columns
    itemsizes, (first, *others) = summary.itemsizes, axes.inputs
    block_rows, block_columns = _block_extents(nest, axes, _STAGED_BLOCK_BYTES)
    # Rows that are whole cache lines gain nothing, and might share cache sets in scratch.
    flat = (
        not others
        and not is_symbolic(columns.extent)
        and columns.extent <= block_columns
        and columns.extent * itemsizes[first] % _SCATTERED_BYTES != 0
        and all(axes.has_gapless_rows(i) for i in (*summary.used, -1) if i != first)
    )
    if flat:
        block_rows = max(
            block_rows, floor_power_of_two(_FLAT_BYTES // max(1, columns.extent * itemsizes[first]))
        )
    blocking = _tile_blocking(nest, axes, threads, block_rows, block_columns)
    if flat:
        blocking = blocking._replace(block_columns=block_columns)
    staged = tuple(itemsizes[i] if i in axes.inputs else s for i, s in enumerate(columns.strides))
    row = columns._replace(extent=columns.extent * rows.extent) if flat else columns
    style = row_style(nest, column_strides(staged, itemsizes), row, 1, stream)
    tiles = tuple(_largest_tile(i, itemsizes[i], rows, columns, True) for i in axes.inputs)
    return Schedule(staged_kernel, style._replace(tiles=tiles, flat=flat), blocking, axes.offsets)


def _folded(nest: Nest, axes: _Transposition, threads: int) -> Schedule | None:
    """Streams a copy's short rows together with the axis that continues them in the output."""
    outer, channels, itemsize = list(axes.outer), axes.columns, nest.summary.itemsizes[-1]
    following = smallest_stride(outer, -1)
    if following is None or is_symbolic(nest.size) or not is_plain_copy(nest):
        return None
    columns, row_bytes = outer.pop(following), channels.extent * itemsize
    if columns.strides[-1] != row_bytes or not 0 < row_bytes <= _STAGED_BLOCK_BYTES[1] // 4:
        return None
    block_rows, length = _block_extents(nest, axes, _STAGED_BLOCK_BYTES)
    block_columns = even_block(columns.extent, length // channels.extent)
    blocking = _tile_blocking(
        nest, axes._replace(outer=outer, columns=columns), threads, block_rows, block_columns
    )
    blocking = blocking._replace(inner=channels, least=(blocking.block_rows, 1))
    row = channels._replace(extent=channels.extent * blocking.block_columns)
    style = row_style(nest, (ElementStrides(1),) * 2, row, 1, stream=True)
    tile = _largest_tile(0, itemsize, axes.rows, channels, overruns=False)
    style = style._replace(tiles=(tile,), channels=channels.extent)
    return Schedule(staged_kernel, style, blocking, axes.offsets)


def is_plain_copy(nest: Nest) -> bool:
    """Whether the sweep only copies one array into contiguous rows."""
    contiguous = nest.axes[-1].strides[-1] == nest.summary.itemsizes[-1]
    return nest.summary.expr.op == "input" and len(nest.offsets) == 2 and contiguous


def by_tiles(nest: Nest, threads: int, direct: bool, stream: bool = False) -> Schedule:
    axes = _transposition(nest)
    if direct:
        return _direct(nest, axes, threads, stream)
    extents, itemsize = (axes.rows.extent, axes.columns.extent), nest.summary.itemsizes[-1]
    narrow = itemsize < 4 and is_plain_copy(nest) and not stream and not is_symbolic(*extents)
    if narrow and min(extents) * itemsize >= target().isa.vector_bytes:
        return _by_words(nest, axes, threads)
    return (stream and _folded(nest, axes, threads)) or _staged(nest, axes, threads, stream)
