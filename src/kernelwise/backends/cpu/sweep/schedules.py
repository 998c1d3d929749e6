"""Chooses how a nest is walked: its row, column and channel axes, vector width and block sizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from kernelwise.backends.cpu.common.blocks import Blocking
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.common.strided import MAX_SHUFFLED_STRIDE, element_stride
from kernelwise.backends.cpu.sweep.emit_rows import ElementStrides, SweepStyle, rows_kernel
from kernelwise.backends.cpu.sweep.nest import ExprSummary, Nest
from kernelwise.codegen.language.shuffles import SEGMENT_BYTES
from kernelwise.core.arrays.dtypes import float16
from kernelwise.core.arrays.integers import floor_power_of_two
from kernelwise.core.arrays.sizes import (
    example,
    is_symbolic,
    maximum,
    minimum,
    typical,
)
from kernelwise.core.arrays.sweep import Axis

MAX_CHANNELS = 8
MAX_LANES = 128
_CHEAP = 12  # up to this many instructions per vector, the loop's own overhead shows
_TWO_AT_ONCE = 100  # up to this many, two vectors are computed side by side
_SPECIALISE_FROM = 4096  # elements; a smaller problem is not worth code of its own
_MIN_UNIT_ELEMENTS, _MAX_UNIT_ELEMENTS = 2048, 1 << 18
_UNITS_PER_THREAD = 8
RUN_BYTES = 2048  # from this many contiguous bytes, memory streams at nearly full speed


class Schedule(NamedTuple):
    kernel: Callable[..., None]
    style: SweepStyle
    blocking: Blocking
    offsets: tuple[int, ...]  # of each array's first element, in bytes


@lru_cache(maxsize=4096)
def _vectorise(
    summary: ExprSummary,
    strides: tuple[ElementStrides, ...],
    vector_bytes: int,
    max_lanes: int,
    channels: int,
    stream: bool,
) -> SweepStyle:
    cheap, itemsizes = summary.instructions <= _CHEAP, summary.itemsizes
    varying = [i for i in (*summary.used, -1) if strides[i].column != 0] or [-1]
    gathers = any(strides[i].column is None for i in varying)
    if gathers:
        registers, max_lanes = 1, min(max_lanes, 16 if channels == 1 else 8)
    elif cheap:  # narrow inputs fill a register if their widened values take only a few
        registers = 4
    else:  # two vectors at a time hide the latency of a polynomial
        registers = 2 if summary.instructions * channels <= _TWO_AT_ONCE else 1
    fill = vector_bytes // min(itemsizes[i] for i in varying) if cheap else max_lanes
    contiguous = channels == 1 and all(strides[i].column == 1 for i in varying)
    only_float16 = all(summary.dtypes[i] == float16 for i in varying) and summary.widest == 4
    if cheap and contiguous and only_float16 and vector_bytes == 64:
        # A conversion stores its half vector with no shuffle. AVX2's are too small: they lost 10%.
        fill = vector_bytes // 4
    lanes, unroll = min(fill, registers * vector_bytes // summary.widest, max_lanes), 1
    if cheap and contiguous and lanes < max_lanes:
        unroll = max(1, 4 * vector_bytes // (lanes * summary.widest))
    into_planes = cheap and channels > 1 and strides[-1].column == 1 and lanes < max_lanes
    if stream or into_planes:  # each plane then gets a whole cache line at a time
        unroll = max(unroll, CACHE_LINE // (lanes * itemsizes[-1]))
    style = SweepStyle(summary, strides, lanes, unroll, channels, stream)
    planar = all(strides[i].column == 1 and itemsizes[i] == itemsizes[-1] for i in varying[:-1])
    if style.interleaved and planar and not stream:
        return style._replace(segment=max(1, SEGMENT_BYTES // itemsizes[-1]))
    return style


def row_style(
    nest: Nest, strides: tuple[ElementStrides, ...], columns: Axis, channels: int, stream: bool
) -> SweepStyle:
    """Rows shorter than a vector get narrower vectors, if the problem is large enough to matter."""
    width, size = typical(columns.extent, MAX_LANES), typical(nest.size, _SPECIALISE_FROM)
    narrow = width < MAX_LANES and size >= _SPECIALISE_FROM
    max_lanes = floor_power_of_two(width) if narrow else MAX_LANES
    return _vectorise(nest.summary, strides, target().isa.vector_bytes, max_lanes, channels, stream)


@lru_cache(maxsize=4096)
def column_strides(
    strides: tuple[int, ...], itemsizes: tuple[int, ...]
) -> tuple[ElementStrides, ...]:
    inputs = map(element_stride, strides[:-1], itemsizes)
    return tuple(map(ElementStrides, (*inputs, element_stride(strides[-1], itemsizes[-1], 1))))


def unit_axis(nest: Nest) -> Axis:
    return Axis(1, (0,) * len(nest.offsets))


def smallest_stride(axes: list[Axis], array: int) -> int | None:
    """The index of the axis with the array's smallest stride other than 0."""
    varying = [index for index, axis in enumerate(axes) if axis.strides[array]]
    return min(varying, key=lambda index: abs(example(axes[index].strides[array])), default=None)


def _row_blocking(
    nest: Nest, outer: list[Axis], columns: Axis, channels: Axis, threads: int
) -> Blocking:
    """Blocks follow the output's memory order, unless an input's order is very different."""
    unit = _MAX_UNIT_ELEMENTS
    if threads > 1:
        unit = minimum(
            unit, maximum(_MIN_UNIT_ELEMENTS, nest.size // (threads * _UNITS_PER_THREAD))
        )
    block_columns = maximum(1, unit // (channels.extent * 256)) * 256
    if not outer:
        return Blocking((), unit_axis(nest), columns, channels, 1, block_columns)
    for array in nest.summary.used:
        near = smallest_stride(outer, array)
        if near is None:
            continue
        across = abs(example(columns.strides[array]))
        if across >= CACHE_LINE // 2 and abs(example(outer[near].strides[array])) < across:
            # This input is transposed. Square blocks use all of a cache line before it is evicted.
            rows = outer.pop(near)
            return Blocking(outer, rows, columns, channels, 64, 64)
        run = example(columns.extent) * across
        if near < len(outer) - 1 and 0 < run < RUN_BYTES and outer[-1].strides[array]:
            # This input has short rows in another order. Blocks lengthen both arrays' runs.
            rows, block_rows = outer.pop(), min(32, 2 * RUN_BYTES // run)
            outer.append(outer.pop(near))
            return Blocking(outer, rows, columns, channels, block_rows, block_columns, inside=1)
    block_rows = maximum(1, unit // (columns.extent * channels.extent))
    return Blocking(outer[:-1], outer[-1], columns, channels, block_rows, block_columns)


def by_rows(nest: Nest, threads: int, stream: bool = False) -> Schedule:
    *outer, columns = nest.axes
    strides = column_strides(columns.strides, nest.summary.itemsizes)
    blocking = _row_blocking(nest, outer, columns, unit_axis(nest), threads)
    return Schedule(
        rows_kernel, row_style(nest, strides, columns, 1, stream), blocking, nest.offsets
    )


def channel_axis(nest: Nest) -> int | None:
    """A short axis that the output or an input interleaves with the next. It is compiled in."""
    axes = nest.axes
    short = [not is_symbolic(axis.extent) and axis.extent <= MAX_CHANNELS for axis in axes]
    if len(axes) > 1 and short[-1] and typical(axes[-2].extent, MAX_LANES) > axes[-1].extent:
        return len(axes) - 1
    for array in nest.summary.used:
        itemsize = nest.summary.itemsizes[array]
        across = abs(example(axes[-1].strides[array]))
        for index, axis in enumerate(axes[:-1]):
            contiguous = short[index] and abs(example(axis.strides[array])) == itemsize
            if contiguous and axis.extent * itemsize <= across <= MAX_CHANNELS * itemsize:
                return index
    return None


@lru_cache(maxsize=4096)
def _channel_strides(
    columns: tuple[int, ...], channels: Axis, itemsizes: tuple[int, ...]
) -> tuple[ElementStrides, ...]:
    strides = []
    for per_column, per_channel, size in zip(columns, channels.strides, itemsizes, strict=True):
        channel = element_stride(per_channel, size, 1)
        limit = MAX_CHANNELS if channel else MAX_SHUFFLED_STRIDE
        strides.append(ElementStrides(element_stride(per_column, size, limit), channel))
    if strides[-1].column != 1 and strides[-1] != (channels.extent, 1):
        strides[-1] = ElementStrides(None, strides[-1].channel)
    return tuple(strides)


def by_channels(nest: Nest, threads: int, stream: bool = False) -> Schedule:
    outer, index = list(nest.axes), channel_axis(nest)
    assert index is not None
    channels, columns = outer.pop(index), outer.pop()
    strides = _channel_strides(columns.strides, channels, nest.summary.itemsizes)
    style = row_style(nest, strides, columns, channels.extent, stream)
    blocking = _row_blocking(nest, outer, columns, channels, threads)
    return Schedule(rows_kernel, style, blocking, nest.offsets)
