"""Predicts how long a schedule takes on one thread."""

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.sweep import emit_tiles
from kernelwise.backends.cpu.sweep.emit_rows import CACHE_LINE, RowStyle
from kernelwise.backends.cpu.sweep.nest import Nest
from kernelwise.backends.cpu.sweep.schedules import Schedule

_ROW_CYCLES = 12
_BLOCK_CYCLES = 40
_FAR_BYTES = 512
_RESTART_BYTES = 64  # what a jump to another run of memory costs, in bytes moved


def rough_seconds(nest: Nest, vector_bytes: int) -> float:
    """The same for every schedule, and cheap: enough to pace a launch."""
    arithmetic = nest.arithmetic
    instructions = (arithmetic.instructions + 2) * arithmetic.widest / vector_bytes
    per_element = instructions / speeds.INSTRUCTIONS_PER_CYCLE * speeds.CYCLE
    return nest.size * max(per_element, sum(arithmetic.itemsizes) / 50e9)


def _access_instructions(step: int | None, style: RowStyle) -> float:
    """Per element: a load or store each, or one a vector with a shuffle for each window."""
    if step is None:
        return 3
    contiguous = step == 1 or (style.interleaved and step == style.channels)
    return (1 if contiguous else 3 * abs(step) / min(abs(step) or 1, style.channels)) / style.lanes


def _cycles_per_element(schedule: Schedule) -> float:
    style, arithmetic = schedule.style, schedule.style.arithmetic
    rows, columns = schedule.blocking.largest_block
    cycles = _BLOCK_CYCLES / (rows * columns * style.channels)
    cycles += sum(
        (tile.rows.bit_length() + 2 + 4 / tile.rows) / tile.lanes / 2 for tile in schedule.tiles
    )
    if schedule.kernel is emit_tiles.direct_kernel:
        return cycles
    if columns < style.lanes:
        style = style._replace(lanes=1)
    instructions = arithmetic.instructions * max(1 / style.lanes, arithmetic.widest / 32)
    instructions += sum(
        _access_instructions(style.steps[i].column, style) for i in (*arithmetic.used, -1)
    )
    row_cycles = (
        _ROW_CYCLES + style.stream * _ragged(schedule) * CACHE_LINE / arithmetic.itemsizes[-1]
    )
    return (
        cycles
        + instructions / speeds.INSTRUCTIONS_PER_CYCLE
        + row_cycles / (columns * style.channels)
    )


def _ragged(schedule: Schedule) -> bool:
    """Whether the output's rows start within cache lines."""
    return bool(schedule.blocking.rows.strides[-1] % CACHE_LINE)


def _memory_seconds(nest: Nest, schedule: Schedule, footprint: int) -> float:
    style, blocking = schedule.style, schedule.blocking
    itemsizes = style.arithmetic.itemsizes
    rows, columns = blocking.largest_block
    moved = float(footprint)
    for array in style.arithmetic.used:
        step = style.steps[array].column
        if step is None:  # single elements from many lines
            apart = max(abs(axis.strides[array]) for axis in (blocking.columns, blocking.inner))
            moved += nest.size * min(apart, CACHE_LINE) / 4
        elif step and abs(step) > style.channels:
            moved += nest.size * itemsizes[array] * (abs(step) / style.channels - 1)
    if schedule.tiles:
        # Short runs cost more to read than to write, and scratch is one more pass.
        source = schedule.tiles[0].input
        seamless = abs(blocking.columns.strides[source]) == rows * itemsizes[source]
        restarts = (len(style.arithmetic.used) - 0.75) / columns
        if not (style.stream and schedule.scratch):  # which fetches the next block ahead
            restarts += 2 / (rows * columns if seamless else rows)
        moved *= 1 + _RESTART_BYTES * restarts / itemsizes[-1] + 0.2 * bool(schedule.scratch)
    written = nest.size * itemsizes[-1]
    if style.stream:
        edges = min(
            1, 4 * CACHE_LINE * _ragged(schedule) / (columns * style.channels * itemsizes[-1])
        )
        apart = abs(blocking.rows.strides[-1]) >= _FAR_BYTES
        if schedule.kernel is emit_tiles.direct_kernel and apart and speeds.last_cache_is_near():
            edges = 0.75  # on Zen, single lines that far apart wait for each other in memory
        moved += written * (2 * edges if speeds.beyond_caches(footprint) else 4)
    elif speeds.beyond_caches(footprint):
        # A line is read before it is written.
        moved += written * (0.6 if schedule.tiles and schedule.tiles[0].far else 1)
    return speeds.transfer_seconds(moved, footprint)


def predicted_seconds(nest: Nest, schedule: Schedule, footprint: int) -> float:
    if not nest.size:
        return speeds.CALL
    memory = _memory_seconds(nest, schedule, footprint)
    compute = nest.size * _cycles_per_element(schedule) * speeds.CYCLE
    return speeds.CALL + max(compute, memory) + min(compute, memory) / 4
