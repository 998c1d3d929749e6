"""Kernel code for windows over each channel alone: depthwise convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from kernelwise.backends.cpu.common.loops import each_unit, moved, offset, overlapping
from kernelwise.backends.cpu.common.strided import Access, Ending
from kernelwise.backends.cpu.conv.boxes import Boxes, Staging, Window
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths import vector_maths
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.dtypes import int32, int64
from kernelwise.runtime.parameters import Number


class WindowStyle(NamedTuple):
    op: str  # "conv", "max_pool" or "avg_pool"
    staging: Staging
    ending: Ending
    lanes: int
    together: int  # vectors in a tile
    by_width: bool
    adjacent: bool  # a row's pixels follow each other in the output
    counts: str  # what an average divides by: "window", "padded" or "inside"

    @property
    def tile(self) -> list[tuple[int, int]]:
        """Where its vectors are, down and across: in several rows, or at several pixels of one."""
        return [(i, 0) if self.by_width else (0, i) for i in range(self.together)]


class WindowSizes(NamedTuple):
    boxes: Boxes
    channels: Number
    blocks: Number


def folded(op: str, total: Value, value: Value, weight: Value | None) -> Value:
    if weight is not None:
        return total.k.fma(value, weight, total)
    return vector_maths.maximum(total, value) if op == "max_pool" else total + value


def _fold_windows(
    k: KernelBuilder, style: WindowStyle, sizes: WindowSizes, start: Pointer, filters: Pointer
) -> list[Value]:
    staging, lanes, itemsize = style.staging, style.lanes, start.dtype.itemsize
    steps = staging.output_steps(sizes.boxes)
    stride = (steps[1] if style.by_width else 1) * itemsize
    totals = [k.variable(k.constant(staging.padding, start.dtype, lanes)) for _ in style.tile]
    for tap, distance in staging.taps(k, sizes.boxes, len(totals)):
        places = [start + distance + offset(k, at, steps) for at in style.tile]
        values = [Access.of(start.dtype, stride).load(place, stride, lanes) for place in places]
        convolves, width = style.op == "conv", 1 if style.by_width else lanes
        weight = filters.load(tap * sizes.channels, width) if convolves else None
        for total, value in zip(totals, values, strict=True):
            total.value = folded(style.op, total.value, value, weight)
    return [total.value for total in totals]


def average(
    total: Value,
    windows: Sequence[Window],
    counts: str,
    boxes: Boxes,
    place: Sequence[Value],
    by_width: bool = False,
) -> Value:
    k = total.k
    if counts == "window":
        return total / prod(window.size for window in windows)
    count = k.constant(1, total.dtype)
    for axis, window in enumerate(windows):
        at = place[axis]
        if by_width and axis == 2:
            at += k.vector(range(total.lanes), int64)
        start = at * window.stride - boxes.befores[axis]
        low, high = k.max(start, 0), boxes.extents[axis]
        if counts == "padded":
            low, high = start, high + boxes.afters[axis]
        count *= (k.min(start + window.size, high) - low).convert(int32).convert(total.dtype)
    return total / count


def window_kernel(k: KernelBuilder, style: WindowStyle, sizes: WindowSizes) -> None:
    staging, boxes, dtype = style.staging, sizes.boxes, style.staging.copying.dtypes[-1]
    x = k.array(0, carrier(staging.copying.dtypes[0]))
    results = [access.array(k, 1 + i) for i, access in enumerate(style.ending.arrays)]
    filters = k.array(1 + len(results), dtype)
    staged = k.array(2 + len(results), dtype) if style.op == "conv" else filters
    x_strides, *strides = boxes.strides
    lane_strides = [each[4 if style.by_width else 1] for each in strides]
    down, across, deep = (
        (style.together, style.lanes, 1) if style.by_width else (1, style.together, style.lanes)
    )

    for image, *place, block in each_unit(k, [boxes.batch, *boxes.counts, sizes.blocks]):
        plane, row, column = origin = boxes.origin(k, place)
        first = k.min(block * staging.channels, sizes.channels - staging.channels)
        staging.stage(x.plus_bytes(image * x_strides[0]), first, staged, boxes, origin)
        for top in overlapping(k, boxes.box[1], down):
            for channel in overlapping(k, staging.channels, deep):
                at = [image, first if style.by_width else 0, plane, row + top, column]
                corners = moved(results, at, strides)
                if not style.by_width:
                    corners = style.ending.advanced(corners, lane_strides, first + channel)
                for left in overlapping(k, boxes.box[2], across):
                    start = staged + (offset(k, [top, left], staging.output_steps(boxes)) + channel)
                    totals = _fold_windows(k, style, sizes, start, filters + (first + channel))
                    spots = [(k.index(i), left + j) for i, j in style.tile]
                    if style.op == "avg_pool":
                        totals = [
                            average(
                                total,
                                staging.windows,
                                style.counts,
                                boxes,
                                [plane, row + top + i, column + j],
                                style.by_width,
                            )
                            for total, (i, j) in zip(totals, spots, strict=True)
                        ]
                    places = [moved(corners, at, [each[3:] for each in strides]) for at in spots]
                    style.ending.store_rows(totals, places, lane_strides, style.adjacent)
