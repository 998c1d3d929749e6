"""Decides how a nest is walked: which axes are rows, columns and channels, and in what blocks."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.blocks import Blocking
from kernelwise.backends.cpu.sweep import emit_tiles
from kernelwise.backends.cpu.sweep.emit_rows import CACHE_LINE, RowStyle, Steps, rows_kernel
from kernelwise.backends.cpu.sweep.emit_tiles import Tile
from kernelwise.backends.cpu.sweep.nest import Arithmetic, Nest
from kernelwise.codegen.language.shuffles import SEGMENT_BYTES
from kernelwise.core.arrays.integers import power_of_two_within
from kernelwise.core.arrays.sweep import Axis, flipped
from kernelwise.core.system.hardware import host

MAX_CHANNELS = 8
_MAX_SHUFFLED_STEP = 4  # beyond this, loading single elements is as fast
_CHEAP = 12  # instructions per vector up to which the loop's own overhead shows
_INTERLEAVED = 100  # and up to which two vectors are computed side by side
_SPECIALISE_FROM = 4096  # elements; a smaller problem is not worth code of its own
_UNIT_ELEMENTS = (2048, 1 << 18)
_UNITS_PER_THREAD = 8
# Of an input's line and of the output's that a block covers, by whether its tiles are direct.
_BLOCK_BYTES = {True: (1024, 4096), False: (256, 2048)}
_BLOCKS_PER_THREAD, _LEAST_BLOCK_BYTES = 4, 256
_FAR_SHARE = 4  # prefetching an output paid from this part of the last cache, and cost 10% below
_SCATTERED_BYTES = 256  # between rows; on a Xeon, prefetching such rows gained up to 5 times
_RUN_BYTES = 2048  # contiguous bytes from which memory streams at nearly full speed


class Schedule(NamedTuple):
    kernel: Callable[..., None]
    style: RowStyle
    blocking: Blocking
    offsets: tuple[int, ...]
    tiles: tuple[Tile, ...] = ()
    pitch: int = 0
    scratch: int = 0


@lru_cache(maxsize=4096)
def _style(
    arithmetic: Arithmetic,
    steps: tuple[Steps, ...],
    vector_bytes: int,
    max_lanes: int,
    channels: int,
    stream: bool,
) -> RowStyle:
    cheap = arithmetic.instructions <= _CHEAP
    moving = [i for i in (*arithmetic.used, -1) if steps[i].column != 0] or [-1]
    gathers = any(steps[i].column is None for i in moving)
    # Narrow inputs fill a register if the wide values made of them take only a few.
    # Two at a time also hide the latency of a polynomial.
    registers = (
        1
        if gathers
        else 4
        if cheap
        else 2
        if arithmetic.instructions * channels <= _INTERLEAVED
        else 1
    )
    narrowest = min(arithmetic.itemsizes[i] for i in moving)
    fill = vector_bytes // narrowest if cheap else max_lanes
    lanes = min(fill, registers * vector_bytes // arithmetic.widest, max_lanes)
    if gathers:
        lanes = min(lanes, 16 if channels == 1 else 8)
    plain = cheap and channels == 1 and all(steps[i].column == 1 for i in moving)
    unroll = (
        max(1, 4 * vector_bytes // (lanes * arithmetic.widest))
        if plain and lanes < max_lanes
        else 1
    )
    if stream:
        unroll = max(unroll, CACHE_LINE // (lanes * arithmetic.itemsizes[-1]))
    style = RowStyle(arithmetic, steps, lanes, unroll, channels, stream)
    itemsize = arithmetic.itemsizes[-1]
    planes = all(steps[i].column == 1 and arithmetic.itemsizes[i] == itemsize for i in moving[:-1])
    if style.interleaved and planes and not stream:
        return style._replace(segment=max(1, SEGMENT_BYTES // itemsize))
    return style


def _max_lanes(nest: Nest, columns: Axis) -> int:
    """Rows shorter than a vector get narrower ones, where there are enough of them to matter."""
    if columns.extent >= 128 or nest.size < _SPECIALISE_FROM:
        return 128
    return power_of_two_within(columns.extent)


def _step(stride: int, itemsize: int, limit: int) -> int | None:
    step, remainder = divmod(stride, itemsize)
    return None if remainder or abs(step) > limit else step


@lru_cache(maxsize=4096)
def _column_steps(strides: tuple[int, ...], itemsizes: tuple[int, ...]) -> tuple[Steps, ...]:
    inputs = [
        Steps(_step(s, size, _MAX_SHUFFLED_STEP))
        for s, size in zip(strides[:-1], itemsizes, strict=False)
    ]
    return (*inputs, Steps(_step(strides[-1], itemsizes[-1], 1)))


def _unit_axis(nest: Nest) -> Axis:
    return Axis(1, (0,) * len(nest.offsets))


def _nearest(axes: list[Axis], array: int) -> int | None:
    """The axis along which an array's elements are closest, leaving out those it repeats along."""
    moving = [index for index, axis in enumerate(axes) if axis.strides[array]]
    return min(moving, key=lambda index: abs(axes[index].strides[array]), default=None)


def _blocking(
    nest: Nest, outer: list[Axis], columns: Axis, channels: Axis, threads: int
) -> Blocking:
    """In the output's order, with detours for an input that runs another way."""
    smallest, largest = _UNIT_ELEMENTS
    unit = (
        largest
        if threads == 1
        else min(largest, max(smallest, nest.size // (threads * _UNITS_PER_THREAD)))
    )
    block_columns = max(256, unit // channels.extent & -256)
    if not outer:
        return Blocking((), _unit_axis(nest), columns, channels, 1, block_columns)
    block_rows = max(1, unit // (columns.extent * channels.extent))
    for array in nest.arithmetic.used:
        near = _nearest(outer, array)
        if near is None:
            continue
        across = abs(columns.strides[array])
        if across >= CACHE_LINE // 2 and abs(outer[near].strides[array]) < across:
            rows = outer.pop(near)  # a transposed input: use its cache lines up while they last
            return Blocking(outer, rows, columns, channels, 64, 64)
        run = columns.extent * across
        if near < len(outer) - 1 and 0 < run < _RUN_BYTES and outer[-1].strides[array]:
            rows = outer.pop()  # short rows in another order: lengthen the runs of both arrays
            outer.append(outer.pop(near))
            return Blocking(
                outer,
                rows,
                columns,
                channels,
                min(32, 2 * _RUN_BYTES // run),
                block_columns,
                inside=1,
            )
    return Blocking(outer[:-1], outer[-1], columns, channels, block_rows, block_columns)


def by_rows(nest: Nest, vector_bytes: int, threads: int, stream: bool) -> Schedule:
    *outer, columns = nest.axes
    steps = _column_steps(columns.strides, nest.arithmetic.itemsizes)
    style = _style(nest.arithmetic, steps, vector_bytes, _max_lanes(nest, columns), 1, stream)
    return Schedule(
        rows_kernel, style, _blocking(nest, outer, columns, _unit_axis(nest), threads), nest.offsets
    )


def channel_axis(nest: Nest) -> int | None:
    """A short axis that the output or an input interleaves with the next."""
    axes = nest.axes
    if len(axes) > 1 and axes[-1].extent <= MAX_CHANNELS and axes[-2].extent > axes[-1].extent:
        return len(axes) - 1
    for array in nest.arithmetic.used:
        itemsize = nest.arithmetic.itemsizes[array]
        across = abs(axes[-1].strides[array])
        for index, axis in enumerate(axes[:-1]):
            if (
                abs(axis.strides[array]) == itemsize
                and axis.extent * itemsize <= across <= MAX_CHANNELS * itemsize
            ):
                return index
    return None


@lru_cache(maxsize=4096)
def _channel_steps(
    strides: tuple[int, ...], channels: Axis, itemsizes: tuple[int, ...]
) -> tuple[Steps, ...]:
    steps = []
    for along, across, size in zip(strides, channels.strides, itemsizes, strict=True):
        channel = _step(across, size, 1)
        steps.append(
            Steps(_step(along, size, MAX_CHANNELS if channel else _MAX_SHUFFLED_STEP), channel)
        )
    if steps[-1].column != 1 and steps[-1] != (channels.extent, 1):
        steps[-1] = Steps(None, steps[-1].channel)
    return tuple(steps)


def by_channels(nest: Nest, vector_bytes: int, threads: int, stream: bool) -> Schedule:
    outer, index = list(nest.axes), channel_axis(nest)
    assert index is not None
    channels, columns = outer.pop(index), outer.pop()
    steps = _channel_steps(columns.strides, channels, nest.arithmetic.itemsizes)
    lanes = _max_lanes(nest, columns)
    style = _style(nest.arithmetic, steps, vector_bytes, lanes, channels.extent, stream)
    return Schedule(
        rows_kernel, style, _blocking(nest, outer, columns, channels, threads), nest.offsets
    )


def transposed_axis(nest: Nest) -> int | None:
    """An outer axis along which some input is contiguous, while it jumps along the innermost."""
    for array in nest.arithmetic.used:
        itemsize = nest.arithmetic.itemsizes[array]
        if abs(nest.axes[-1].strides[array]) > itemsize:
            for index, axis in enumerate(nest.axes[:-1]):
                if abs(axis.strides[array]) == itemsize:
                    return index
    return None


def _is_far(output_bytes: int, row_bytes: int) -> bool:
    """Whether tiles would wait for their output's lines, unless they fetched them ahead."""
    if speeds.beyond_caches(_FAR_SHARE * output_bytes):
        return True
    scattered = row_bytes >= _SCATTERED_BYTES and 2 * output_bytes > host().l2_bytes
    return scattered and not speeds.last_cache_is_near()


def by_tiles(nest: Nest, vector_bytes: int, threads: int, direct: bool, stream: bool) -> Schedule:
    arithmetic, index = nest.arithmetic, transposed_axis(nest)
    assert index is not None
    outer, offsets, itemsizes = list(nest.axes), nest.offsets, arithmetic.itemsizes
    columns, rows = outer.pop(), outer.pop(index)

    def transposed() -> list[int]:
        return [
            i for i in arithmetic.used if rows.strides[i] == itemsizes[i] < abs(columns.strides[i])
        ]

    if not transposed():
        rows, offsets = flipped(rows, offsets)
    staged = transposed()
    widest = max(itemsizes[i] for i in staged)
    smallest = vector_bytes // min(itemsizes)
    block_rows, block_columns = (max(size // widest, smallest) for size in _BLOCK_BYTES[direct])
    share, height = nest.size // (threads * _BLOCKS_PER_THREAD), min(block_rows, rows.extent)
    if threads > 1 and height * min(block_columns, columns.extent) > share:
        narrowest = max(_LEAST_BLOCK_BYTES // widest, CACHE_LINE)  # a tile of bytes is that wide
        block_columns = max(narrowest, power_of_two_within(share // max(1, height)))

    # Where a block's lines are short, its neighbours along both arrays come next.
    moved = 0
    for array, line in ((-1, columns), (staged[0], rows)):
        following = _nearest(outer[: len(outer) - moved], array)
        if following is not None and line.extent * itemsizes[array] * 4 < _RUN_BYTES:
            outer.insert(len(outer) - 1 - moved, outer.pop(following))
            moved += 1
    # Joined to the last block, a large remainder could double one thread's work.
    down, across = (min(n, max(n // 4, CACHE_LINE)) for n in (block_rows, block_columns))
    blocking = Blocking(
        outer,
        rows,
        columns,
        _unit_axis(nest),
        block_rows,
        block_columns,
        moved,
        rows_first=True,
        least=(down, across),
    )

    strides = tuple(itemsizes[i] if i in staged else s for i, s in enumerate(columns.strides))
    steps = _column_steps(strides, itemsizes)
    shapes = tuple(
        emit_tiles.tile_for(i, itemsizes[i], vector_bytes, rows.extent, columns.extent)
        for i in staged
    )
    if direct:
        far = not stream and _is_far(nest.size * itemsizes[-1], abs(rows.strides[-1]))
        shapes = (shapes[0]._replace(far=far),)
        return Schedule(
            emit_tiles.direct_kernel,
            RowStyle(arithmetic, steps, 1, stream=stream),
            blocking,
            offsets,
            shapes,
        )
    style = _style(arithmetic, steps, vector_bytes, _max_lanes(nest, columns), 1, stream)
    most_rows, most_columns = blocking.largest_block
    pitch = emit_tiles.scratch_pitch(most_columns * widest)
    return Schedule(
        emit_tiles.staged_kernel,
        style,
        blocking,
        offsets,
        shapes,
        pitch,
        pitch * most_rows * len(staged),
    )
