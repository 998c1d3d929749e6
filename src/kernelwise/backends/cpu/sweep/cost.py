"""Predicts how long a schedule takes on one thread."""

from math import gcd

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.sweep.emit_rows import SweepStyle, Tile
from kernelwise.backends.cpu.sweep.emit_tiles import direct_kernel, words_kernel
from kernelwise.backends.cpu.sweep.nest import Nest
from kernelwise.backends.cpu.sweep.schedules import Schedule
from kernelwise.core.arrays.sizes import example

_ROW_CYCLES = 12
_BLOCK_CYCLES = 40
_FAR_BYTES = 512
_RESTART_BYTES = 64  # what a jump to another run of memory costs, in bytes moved
_FOLLOWED_STREAMS = 32
_WAYS, _WAY_BYTES = 8, 4096  # of L1
_EVICTED_CYCLES = 0.3  # for each byte of a tile whose lines evict each other
# In multiples of the last cache. Streaming what the caches would have held lost up to 2.8 times,
# and the opposite mistake 1.5. Arrays of exactly twice its size are common, and do not fit.
_STREAM_FROM_CACHES = 1.9


def rough_seconds(nest: Nest) -> float:
    """A quick estimate that ignores the schedule. It is enough to size a launch's chunks."""
    summary = nest.summary
    instructions = (summary.instructions + 2) * summary.widest / target().isa.vector_bytes
    per_element = speeds.cycle_seconds(instructions / speeds.INSTRUCTIONS_PER_CYCLE)
    return example(nest.size) * max(per_element, sum(summary.itemsizes) / 50e9)


def _access_instructions(stride: int | None, style: SweepStyle) -> float:
    """Instructions per element, for scalar accesses, whole vectors, or loads with shuffles."""
    if stride is None:
        return 3
    contiguous = stride == 1 or (style.interleaved and stride == style.channels)
    return (
        1 if contiguous else 3 * abs(stride) / min(abs(stride) or 1, style.channels)
    ) / style.lanes


def _block_as_computed(schedule: Schedule) -> tuple[int, int]:
    rows, columns = schedule.blocking.largest_block
    return (1, rows * columns) if schedule.style.flat else (rows, columns)


def _transposing_cycles(schedule: Schedule, tile: Tile) -> float:
    """For each element."""
    blocking, itemsize = schedule.blocking, schedule.style.summary.itemsizes[tile.input]
    cycles = (tile.rows.bit_length() + 2 + 4 / tile.rows) / tile.lanes / 2
    cycles *= tile.rows / (tile.short_rows or tile.rows)
    cycles *= tile.columns / (tile.short_columns or tile.columns)
    if schedule.kernel is words_kernel:
        return cycles
    # Lines that are a multiple of a large power of two apart compete for a few sets of L1.
    crowding = tile.columns * gcd(blocking.columns.strides[tile.input], _WAY_BYTES)
    if schedule.kernel is direct_kernel:
        crowding += tile.rows * gcd(blocking.rows.strides[-1], _WAY_BYTES)
    evicts = itemsize < 4 and crowding >= _WAYS * _WAY_BYTES
    return cycles + evicts * _EVICTED_CYCLES * itemsize


def _cycles_per_element(schedule: Schedule) -> float:
    style, summary = schedule.style, schedule.style.summary
    rows, columns = _block_as_computed(schedule)
    cycles = _BLOCK_CYCLES / (rows * columns * style.channels)
    cycles += sum(_transposing_cycles(schedule, tile) for tile in style.tiles)
    if schedule.kernel in (direct_kernel, words_kernel):
        return cycles
    if columns * (style.channels if style.tiles else 1) < style.lanes:
        style = style._replace(lanes=1)
    instructions = summary.instructions * max(
        1 / style.lanes, summary.widest / target().isa.vector_bytes
    )
    instructions += sum(
        _access_instructions(style.strides[i].column, style) for i in (*summary.used, -1)
    )
    edge_cycles = style.stream * _rows_unaligned(schedule) * CACHE_LINE / summary.itemsizes[-1]
    row_cycles = (_ROW_CYCLES + edge_cycles) / (columns * style.channels)
    return cycles + instructions / speeds.INSTRUCTIONS_PER_CYCLE + row_cycles


def _rows_unaligned(schedule: Schedule) -> bool:
    """Whether the output's rows start within cache lines."""
    return not schedule.style.flat and bool(schedule.blocking.rows.strides[-1] % CACHE_LINE)


def _memory_seconds(nest: Nest, schedule: Schedule, footprint: int) -> float:
    style, blocking = schedule.style, schedule.blocking
    itemsizes = style.summary.itemsizes
    rows, columns = blocking.largest_block
    moved = float(footprint)
    for array in style.summary.used:
        stride = style.strides[array].column
        if stride is None:  # elements are read singly, from many cache lines
            apart = max(abs(axis.strides[array]) for axis in (blocking.columns, blocking.inner))
            moved += nest.size * min(apart, CACHE_LINE) / 4
        elif stride and abs(stride) > style.channels:
            moved += nest.size * itemsizes[array] * (abs(stride) / style.channels - 1)
    if style.tiles:
        # Short runs cost more to read than to write, and scratch is one more pass.
        source, staged = style.tiles[0].input, schedule.kernel is not direct_kernel
        seamless = abs(blocking.columns.strides[source]) == rows * itemsizes[source]
        gapless = blocking.rows.strides[-1] == columns * itemsizes[-1]
        run = rows * columns if gapless else columns * style.channels
        restarts = (len(style.summary.used) - 0.75) / run
        # The streaming kernel prefetches the next block, and the hardware follows a few columns.
        if not (style.stream and staged) and blocking.columns.extent > _FOLLOWED_STREAMS:
            restarts += 2 / (rows * columns if seamless else rows)
        moved *= 1 + _RESTART_BYTES * restarts / itemsizes[-1] + 0.2 * staged
    written = nest.size * itemsizes[-1]
    if style.stream:
        row_bytes = columns * style.channels * itemsizes[-1]
        edges = min(1, 4 * CACHE_LINE * _rows_unaligned(schedule) / row_bytes)
        apart = abs(blocking.rows.strides[-1]) >= _FAR_BYTES
        if schedule.kernel is direct_kernel and apart and speeds.last_cache_is_fast():
            edges = 0.75  # on Zen, single lines that far apart wait for each other in memory
        far = speeds.beyond_caches(footprint / _STREAM_FROM_CACHES)
        moved += written * (2 * edges if far else 4)
    elif speeds.beyond_caches(footprint):
        # A cache line is read before it is written.
        moved += written * (0.8 if style.prefetch_output else 1)
    return speeds.transfer_seconds(moved, footprint)


def predicted_seconds(nest: Nest, schedule: Schedule, footprint: int) -> float:
    if not nest.size:
        return speeds.CALL
    compute = speeds.cycle_seconds(nest.size * _cycles_per_element(schedule))
    return speeds.call_seconds(compute, _memory_seconds(nest, schedule, footprint))
