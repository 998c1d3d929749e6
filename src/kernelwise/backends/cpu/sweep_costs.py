"""Predicts how long a schedule takes on one thread."""

from kernelwise.backends.cpu import speeds, tiles
from kernelwise.backends.cpu.nest import Nest
from kernelwise.backends.cpu.rows import CACHE_LINE
from kernelwise.backends.cpu.sweep_schedules import Schedule

_ROW_CYCLES = 12
_BLOCK_CYCLES = 40


def rough_seconds(nest: Nest, vector_bytes: int) -> float:
    """The same for every schedule, and cheap: enough to pace a launch."""
    arithmetic = nest.arithmetic
    instructions = (arithmetic.instructions + 2) * arithmetic.widest / vector_bytes
    per_element = instructions / speeds.INSTRUCTIONS_PER_CYCLE * speeds.CYCLE
    return nest.size * max(per_element, sum(arithmetic.itemsizes) / 50e9)


def _cycles_per_element(schedule: Schedule) -> float:
    style, blocking = schedule.style, schedule.blocking
    arithmetic = style.arithmetic
    rows, columns = blocking.largest_block
    cycles = _BLOCK_CYCLES / (rows * columns * style.channels)
    if schedule.kernel is not tiles.direct_kernel:
        lanes = style.lanes if columns >= style.lanes else 1
        instructions = arithmetic.instructions * max(1 / lanes, arithmetic.widest / 32)
        for array in (*arithmetic.used, -1):
            step = style.steps[array].column
            instructions += (
                3 if step is None else 0 if step == 0 else (1 if step == 1 else 3) / lanes
            )
        cycles += instructions / speeds.INSTRUCTIONS_PER_CYCLE + _ROW_CYCLES / (
            columns * style.channels
        )
    for shapes in schedule.extra:
        for tile in [shapes] if isinstance(shapes, tiles.Tile) else shapes:  # type: ignore[attr-defined]
            cycles += (tile.rows.bit_length() + 2 + 4 / tile.rows) / tile.columns / 2
    return cycles


def predicted_seconds(nest: Nest, schedule: Schedule, footprint: int) -> float:
    if not nest.size:
        return speeds.CALL
    style, columns = schedule.style, schedule.blocking.columns
    written = nest.size * style.arithmetic.itemsizes[-1]
    memory = speeds.transfer_seconds(footprint, footprint)
    if style.stream:
        memory += 0 if speeds.beyond_caches(footprint) else written / 10e9
    elif speeds.beyond_caches(footprint):
        memory += speeds.transfer_seconds(written, footprint)  # a line is read before it is written
    for array in style.arithmetic.used:
        if style.steps[array].column is None and abs(columns.strides[array]) >= CACHE_LINE:
            memory *= 1.5  # single elements from many lines
    compute = nest.size * _cycles_per_element(schedule) * speeds.CYCLE
    return speeds.CALL + max(compute, memory) + min(compute, memory) / 4
