"""Depthwise convolution and pooling that read a channels-first x where it lies.

A tile is one vector along the width in each of a few rows. A table gives the address of each row
that it sees, or that of a row of padding, and masks leave out the padding at the sides. Each row
is loaded once for all the windows of the tile that hold it.
"""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.loops import each_unit, grid, moved, offset, overlapping
from kernelwise.backends.cpu.common.strided import Ending
from kernelwise.backends.cpu.conv import boxes
from kernelwise.backends.cpu.conv.boxes import Boxes, Image, Window
from kernelwise.backends.cpu.window.emit import average, folded
from kernelwise.backends.cpu.window.plan import (
    channels_of,
    counts_of,
    on_each_channel,
    only_image,
    padding_of,
    plan_in_place,
    sums_along,
)
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.shuffles import every_other
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.dtypes import int32, int64
from kernelwise.core.arrays.integers import ceil_div, power_of_two_within
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Number

_MAX_HEIGHT = 11  # of a window, whose columns are unrolled
_MAX_REACH = 1 << 30  # along a row, so that masks can compare 32-bit columns


class _Style(NamedTuple):
    op: str
    dtype: np.dtype
    windows: tuple[Window, ...]
    lanes: int
    rows: int
    padding: Any
    counts: str
    ending: Ending

    @property
    def lines(self) -> list[int]:
        return self.windows[1].seen(self.rows)


class _Sizes(NamedTuple):
    boxes: Boxes
    channels: Number


def _fill_table(
    style: _Style, sizes: Boxes, table: Pointer, start: Value, at: list[Value], padding: Value
) -> None:
    """`start` is the channel's address, and `at` the tile's plane and first row."""
    k, (deep, down, _), (*_, per_plane, per_row, _) = table.k, style.windows, sizes.strides[0]
    lines, top = k.vector(style.lines, int64), at[1] * down.stride - sizes.befores[1]
    for tap in k.range(deep.size):
        plane = at[0] * deep.stride + tap * deep.dilation - sizes.befores[0]
        height = k.where(plane.bits < sizes.extents[0].bits, sizes.extents[1], 0)
        there = lines * per_row + (start + plane * per_plane + top * per_row)
        table.store(
            tap * len(style.lines), k.where((lines + top).bits < height.bits, there, padding)
        )


def _masks(style: _Style, column: Value, width: Value) -> list[Value]:
    columns = column.k.vector(range(style.lanes), int32) + column.convert(int32)
    starts = range(0, style.windows[2].stride * style.lanes, style.lanes)
    return [(columns + start).bits < width.convert(int32).bits for start in starts]


def _load(style: _Style, start: Pointer, masks: list[Value]) -> Value:
    """With a stride, the lanes are in `every_other`'s order."""

    def picked(first: Value, *rest: Value) -> Value:
        order = every_other(style.lanes, style.dtype.itemsize)
        return first.shuffle(order, *rest).pinned() if rest else first

    parts = enumerate(masks or [None] * style.windows[2].stride)
    value = picked(*(start.load(n * style.lanes, style.lanes, mask) for n, mask in parts))
    return start.k.where(picked(*masks), value, style.padding) if masks and style.padding else value


def _fold(
    style: _Style, sizes: _Sizes, x: Pointer, table: Pointer, filters: Pointer, left: Value
) -> list[Value]:
    k, (deep, down, across), lanes = x.k, style.windows, style.lanes
    totals = [k.variable(k.constant(style.padding, x.dtype, lanes)) for _ in range(style.rows)]
    first, width = left * across.stride - sizes.boxes.befores[2], sizes.boxes.extents[2]
    for plane, step in grid(k, [deep.size, across.size]):
        column = first + step * across.dilation
        taps = ((plane * down.size + tap) * across.size + step for tap in range(down.size))
        weights = [
            filters.broadcast(tap * sizes.channels, lanes) if style.op == "conv" else None
            for tap in taps
        ]
        inside = (column >= 0) & (column + across.stride * lanes <= width)
        for masked in (False, True):  # masks on every load were 1.3 times slower
            with k.when(~inside if masked else inside):
                masks, start = _masks(style, column, width) if masked else [], x + column
                for number, line in enumerate(style.lines):
                    there = table.scalar(plane * len(style.lines) + number)
                    value = _load(style, start.plus_bytes(there), masks)
                    for row, tap in down.readers(line, style.rows):
                        totals[row].value = folded(style.op, totals[row].value, value, weights[tap])
    if across.stride == 1:
        return [total.value for total in totals]
    order = every_other(lanes, x.dtype.itemsize)
    return [total.value.shuffle([order.index(2 * n) for n in range(lanes)]) for total in totals]


def _kernel(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    x, boxes, ending = k.array(0, style.dtype), sizes.boxes, style.ending
    results = [access.array(k, 1 + i) for i, access in enumerate(ending.arrays)]
    padding, filters = (k.array(len(results) + i, style.dtype) for i in (1, 2))
    table = k.array(len(results) + 2 + (style.op == "conv"), int64)
    x_strides, *strides = boxes.strides
    lane_strides = [each[4] for each in strides]

    for image, channel, *place in each_unit(k, [boxes.batch, sizes.channels, *boxes.counts]):
        plane, top, first = boxes.origin(k, place)
        start = offset(k, [image, channel], x_strides[:2])
        for down in overlapping(k, boxes.box[1], style.rows):
            row = top + down
            _fill_table(style, boxes, table, start, [plane, row], padding.address - x.address)
            corners = moved(results, [image, channel, plane, row, 0], strides)
            for across in overlapping(k, boxes.box[2], style.lanes):
                left = first + across
                places = ending.advanced(corners, lane_strides, left)
                for n, total in enumerate(_fold(style, sizes, x, table, filters + channel, left)):
                    if style.op == "avg_pool":
                        at = [plane, row + n, left]
                        total = average(total, style.windows, style.counts, boxes, at, True)
                    ending.store(total, places, lane_strides)
                    places = moved(places, [1], [each[3:4] for each in strides])


def _layout(problem: Problem, image: Image, threads: int) -> tuple[_Style, _Sizes]:
    dtype, channels = problem.detail.epilogue.accumulator, channels_of(problem)
    lanes = min(
        target().isa.vector_bytes // dtype.itemsize, power_of_two_within(image.slides[2].out)
    )
    planes = image.batch * channels
    wanted = 1 if planes >= 4 * threads or planes % threads == 0 else threads
    cut, _ = boxes.boxes_of(image, dtype.itemsize, boxes.staging_room(1), wanted, lanes)
    style = _Style(
        problem.op,
        dtype,
        boxes.windows_of(image),
        lanes,
        sums_along(cut.box[1], image.slides[1].window + 4),  # weights, masks, inputs
        padding_of(problem),
        counts_of(problem, image),
        image.ending(problem.detail.epilogue.expr, along_width=True),
    )
    return style, _Sizes(cut, channels)


def _seconds(problem: Problem, layout: tuple[_Style, _Sizes] | None = None) -> float:
    style, (cut, channels) = layout or _layout(problem, only_image(problem), 1)
    deep, down, across = style.windows
    folds = style.rows * down.size * (1.2 if problem.op == "max_pool" else 0.5)
    column = max(1.2 * folds, len(style.lines) * across.stride) + 4
    storing = speeds.epilogue_cycles(style.ending.expr)
    storing += 1.5 if style.ending.arrays[-1].step == 1 else 2 * style.lanes
    tile = deep.size * across.size * column + style.rows * storing + 5
    box = ceil_div(cut.box[1], style.rows) * (30 + tile * ceil_div(cut.box[2], style.lanes)) + 40
    cycles = box * cut.batch * channels * prod(cut.counts)
    return speeds.roofline(cycles, problem.output.nbytes + problem.inputs[0].nbytes)


def _fits(problem: Problem) -> object:
    if not (answer := on_each_channel(problem)):
        return answer
    dtype = problem.detail.epilogue.accumulator
    if target().isa.vector_bytes < 32 or dtype.itemsize < 4:
        return Unsupported("the CPU has no masked loads for the dtype")
    if not problem.output.size:
        return Unsupported("the result is empty")
    image = only_image(problem)
    _, down, across = image.slides
    if image.dtypes[0] != dtype or image.strides[0][4] != dtype.itemsize or any(image.blocks):
        return Unsupported("x does not have contiguous rows of the dtype that is computed in")
    if across.stride > 2:
        return Unsupported("the stride along the rows is over 2")
    if across.out < 2 or across.span(across.out) + across.extent > _MAX_REACH:
        return Unsupported("the rows are too short or too long")
    return down.window <= _MAX_HEIGHT or Unsupported("the window is too tall")


@cpu_kernel(("conv", "max_pool", "avg_pool"), supports=_fits, cost=_seconds)
def simd_planes(problem: Problem, threads: int) -> Plan:
    image = only_image(problem)
    style, sizes = layout = _layout(problem, image, threads)
    units = image.batch * sizes.channels * prod(sizes.boxes.counts)
    table, seconds = style.windows[0].size * len(style.lines) * 8, _seconds(problem, layout)
    padded = any(s.before or s.span(s.out) > s.extent for s in image.slides[:2])
    padding = np.full(image.slides[2].extent * padded, style.padding, style.dtype)

    def launch(*extras: tuple[int, int]) -> Launch:
        places = [*image.places, *extras]
        return make_launch(_kernel, style, sizes, places, units, seconds, threads, table)

    return plan_in_place(problem, launch, padding, threads)
