"""Depthwise convolution and pooling that read a channels-last x where it lies.

A tile is a few neighbouring pixels of a row. A table gives the address of each input that it sees,
or that of a row of padding, and serves all the channels. Each input is loaded once for all the
windows of the tile that hold it.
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
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.integers import ceil_div, power_of_two_within
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Number

_MAX_WIDTH = 11  # of a window, whose rows are unrolled


class _Style(NamedTuple):
    op: str
    dtype: np.dtype
    windows: tuple[Window, ...]
    lanes: int
    pixels: int
    padding: Any
    counts: str
    ending: Ending

    @property
    def columns(self) -> list[int]:
        """The inputs of a row that a tile sees, from its first."""
        return self.windows[2].seen(self.pixels)

    @property
    def lines(self) -> int:
        return self.windows[0].size * self.windows[1].size


class _Sizes(NamedTuple):
    boxes: Boxes  # of one row, or a part of one
    channels: Number


def _fill_table(
    style: _Style, sizes: Boxes, table: Pointer, place: list[Value], padding: Value
) -> None:
    k, (image, *at), (per_image, _, *strides) = table.k, place, sizes.strides[0]
    corner = [
        n * w.stride - before for n, w, before in zip(at, style.windows, sizes.befores, strict=True)
    ]
    number = k.variable(0)
    for tap in grid(k, [window.size for window in style.windows[:2]]):
        plane, row = (
            n + t * w.dilation for n, t, w in zip(corner, tap, style.windows, strict=False)
        )
        inside = (plane.bits < sizes.extents[0].bits) & (row.bits < sizes.extents[1].bits)
        width = k.where(inside, sizes.extents[2], 0)
        start = image * per_image + offset(k, [plane, row, corner[2]], strides)
        steps = k.vector(style.columns, int64)
        there = start + steps * strides[2]
        table.store(number.value, k.where((corner[2] + steps).bits < width.bits, there, padding))
        number.value += len(style.columns)


def _fold(
    style: _Style, x: Pointer, table: Pointer, filters: Pointer, channels: Value
) -> list[Value]:
    k, size, lanes = x.k, style.windows[2].size, style.lanes
    totals = [k.variable(k.constant(style.padding, x.dtype, lanes)) for _ in range(style.pixels)]
    for line in k.range(style.lines):
        weights = [
            filters.load((line * size + tap) * channels, lanes) if style.op == "conv" else None
            for tap in range(size)
        ]
        for number, column in enumerate(style.columns):
            value = x.plus_bytes(table.scalar(line * len(style.columns) + number)).load(0, lanes)
            for pixel, tap in style.windows[2].readers(column, style.pixels):
                totals[pixel].value = folded(style.op, totals[pixel].value, value, weights[tap])
    return [total.value for total in totals]


def _kernel(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    x, boxes, ending = k.array(0, style.dtype), sizes.boxes, style.ending
    results = [access.array(k, 1 + i) for i, access in enumerate(ending.arrays)]
    padding, filters = (k.array(len(results) + i, style.dtype) for i in (1, 2))
    table = k.array(len(results) + 2 + (style.op == "conv"), int64)
    strides = boxes.strides[1:]
    lane_strides = [each[1] for each in strides]

    for image, *place in each_unit(k, [boxes.batch, *boxes.counts]):
        plane, row, first = boxes.origin(k, place)
        for left in overlapping(k, boxes.box[2], style.pixels):
            column = first + left
            _fill_table(
                style, boxes, table, [image, plane, row, column], padding.address - x.address
            )
            corners = moved(results, [image, 0, plane, row, column], strides)
            for channel in overlapping(k, sizes.channels, style.lanes):
                totals = _fold(style, x + channel, table, filters + channel, sizes.channels)
                if style.op == "avg_pool":
                    totals = [
                        average(total, style.windows, style.counts, boxes, [plane, row, column + n])
                        for n, total in enumerate(totals)
                    ]
                start = ending.advanced(corners, lane_strides, channel)
                places = [
                    moved(start, [n], [each[4:] for each in strides]) for n in range(style.pixels)
                ]
                ending.store_rows(totals, places, lane_strides, False)


def _layout(problem: Problem, image: Image, threads: int) -> tuple[_Style, _Sizes]:
    dtype, channels = problem.detail.epilogue.accumulator, channels_of(problem)
    extents, outs, _, _, _, befores, afters = zip(*image.slides, strict=True)
    style = _Style(
        problem.op,
        dtype,
        boxes.windows_of(image),
        min(target().isa.vector_bytes // dtype.itemsize, power_of_two_within(channels)),
        sums_along(outs[2], image.slides[2].window + 2),  # weights and inputs
        padding_of(problem),
        counts_of(problem, image),
        image.ending(problem.detail.epilogue.expr),
    )
    rows = image.batch * outs[0] * outs[1]
    cuts = 1 if rows % threads == 0 or rows > 8 * threads else threads
    box = (1, 1, min(outs[2], ceil_div(ceil_div(outs[2], cuts), style.pixels) * style.pixels))
    counts = tuple(map(ceil_div, outs, box))
    return style, _Sizes(
        Boxes(image.batch, extents, outs, befores, afters, box, counts, image.fixed_strides),
        channels,
    )


def _seconds(problem: Problem, layout: tuple[_Style, _Sizes] | None = None) -> float:
    style, (sizes, channels) = layout or _layout(problem, only_image(problem), 1)
    folds = style.pixels * style.windows[2].size * (1.2 if problem.op == "max_pool" else 0.5)
    storing = speeds.epilogue_cycles(style.ending.expr)
    storing += 1 if style.ending.arrays[-1].step == 1 else 2 * style.lanes
    vector = style.lines * (max(1.2 * folds, 0.7 * len(style.columns)) + 1) + style.pixels * storing
    tile = (
        style.lines * (6 + len(style.columns) / 2) + 15 + vector * ceil_div(channels, style.lanes)
    )
    tiles = sizes.batch * prod(sizes.outs[:2]) * ceil_div(sizes.outs[2], style.pixels)
    return speeds.roofline(tiles * tile, problem.output.nbytes + problem.inputs[0].nbytes)


def _fits(problem: Problem) -> object:
    if not (answer := on_each_channel(problem)):
        return answer
    if not problem.output.size or problem.detail.slides[-1].window > _MAX_WIDTH:
        return Unsupported("the result is empty, or the window too wide")
    image, channels = only_image(problem), channels_of(problem)
    lying = image.has_contiguous_channels(channels, problem.detail.epilogue.accumulator)
    return (lying and not any(image.blocks)) or Unsupported(
        "x does not have adjacent channels of the dtype that is computed in"
    )


@cpu_kernel(("conv", "max_pool", "avg_pool"), supports=_fits, cost=_seconds)
def simd_sliding(problem: Problem, threads: int) -> Plan:
    image = only_image(problem)
    style, sizes = _layout(problem, image, threads)
    padding = np.full(sizes.channels, style.padding, style.dtype)
    units, table = image.batch * prod(sizes.boxes.counts), style.lines * len(style.columns) * 8

    def launch(*extras: tuple[int, int]) -> Launch:
        places = [*image.places, *extras]
        return make_launch(
            _kernel, style, sizes, places, units, _seconds(problem, (style, sizes)), threads, table
        )

    return plan_in_place(problem, launch, padding, threads)
