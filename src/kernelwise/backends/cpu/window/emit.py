"""Kernel code for depthwise convolution and pooling over a staged box: the stencil kernel.

It also holds the arithmetic and the parameters that the two indirect window kernels share.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import each_unit, pointers_at, strided_offset, tile_starts
from kernelwise.backends.cpu.common.partial_vectors import (
    by_length,
    partial_epilogue,
)
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.backends.cpu.conv.boxes import Boxes
from kernelwise.backends.cpu.conv.geometry import Window
from kernelwise.backends.cpu.conv.staging import Staging
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths import vector_maths
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.dtypes import int32, int64
from kernelwise.runtime.parameters import Number

Divisor = Literal["window", "padded", "inside"]
"""An average divides by all the window's taps, those within the padded x, or those within x."""


class WindowStyle(NamedTuple):
    op: str  # "conv", "max_pool" or "avg_pool"
    dtype: np.dtype
    windows: tuple[Window, ...]
    lanes: int
    vectors: int  # in a tile
    by_width: bool  # Vectors run along the width, and a tile's are in consecutive rows.
    padding: Any
    divisor: Divisor
    epilogue: EpilogueStore
    any_box: bool  # A box may be smaller than a tile, whose spare outputs are then not stored.

    @property
    def inputs_read(self) -> list[int]:
        """The rows that a tile reads if `by_width`, and else the columns, from its first."""
        return self.windows[1 if self.by_width else 2].inputs_read(self.vectors)

    @property
    def tile(self) -> tuple[int, int, int]:
        """Its planes, rows and columns."""
        return (1, self.vectors, self.lanes) if self.by_width else (1, 1, self.vectors)

    def accumulate(self, total: Value, value: Value, weight: Value | None) -> Value:
        if weight is not None:
            return total.k.fma(value, weight, total)
        return vector_maths.maximum(total, value) if self.op == "max_pool" else total + value

    def finish(self, total: Value, boxes: Boxes, place: Sequence[Value]) -> Value:
        """Divides an average's total. `place` is the output pixel of the first lane."""
        if self.op != "avg_pool":
            return total
        if self.divisor == "window":
            return total / prod(window.size for window in self.windows)
        k, count = total.k, total.k.constant(1, total.dtype)
        for axis, (at, window) in enumerate(zip(place, self.windows, strict=True)):
            if self.by_width and axis == 2:
                at += k.vector(range(total.lanes), int64)
            start = at * window.stride - boxes.pad_before[axis]
            low, high = k.max(start, 0), boxes.input_size[axis]
            if self.divisor == "padded":
                low, high = start, high + boxes.pad_after[axis]
            count *= (k.min(start + window.size, high) - low).convert(int32).convert(total.dtype)
        return total / count

    def whole_tiles(self, boxes: Boxes) -> Boxes:
        """The same boxes, grown to hold at least one tile. They may then reach past the output."""
        if not self.any_box:
            return boxes
        return boxes._replace(box=tuple(map(boxes.batch.k.max, boxes.box, self.tile)))

    def store_tile(
        self,
        totals: Sequence[Value],
        first: Sequence[Pointer],
        boxes: Boxes,
        adjacent: bool = False,
    ) -> None:
        """`first` is the tile's first output in each of the results."""
        k, (_, rows, columns), epilogue = first[0].k, boxes.box, self.epilogue
        strides = [each.column if self.by_width else each.channel for each in boxes.results]
        apart = [[each.row if self.by_width else each.column] for each in boxes.results]
        places = [pointers_at(first, [n], apart) for n in range(self.vectors)]
        if not self.any_box:
            epilogue.store_rows(totals, places, strides, adjacent)
            return
        # Spare vectors go to the place of the last real one, which is stored after them.
        last = (rows if self.by_width else columns) - 1
        clamped = [pointers_at(first, [k.min(n, last)], apart) for n in range(self.vectors)][::-1]
        if self.by_width:
            reading = partial_epilogue(epilogue, columns)
            values = [
                reading.value(*each, strides) for each in zip(totals[::-1], clamped, strict=True)
            ]
            for count in by_length(k, columns, self.lanes, may_be_short=True):
                output = (epilogue if count is None else reading).arrays[-1]
                for value, place in zip(values, clamped, strict=True):
                    output.store(place[-1], strides[-1], value)
            return
        for count in by_length(k, columns, self.vectors, may_be_short=adjacent):
            if adjacent and count is None:
                epilogue.store_rows(totals, places, strides, adjacent)
            else:
                epilogue.store_rows(totals[::-1], clamped, strides, False)


class WindowSizes(NamedTuple):
    boxes: Boxes
    channels: Number
    blocks: Number = None  # of channels that are staged together


class StencilStyle(NamedTuple):
    window: WindowStyle
    staging: Staging
    adjacent: bool  # A row's pixels follow each other in the output.


def stencil_kernel(k: KernelBuilder, stencil: StencilStyle, sizes: WindowSizes) -> None:
    (style, staging, adjacent), boxes = stencil, sizes.boxes
    dtype, lanes, by_width, epilogue = style.dtype, style.lanes, style.by_width, style.epilogue
    x = k.array(0, carrier(staging.copying.dtypes[0]))
    results = [access.array(k, 1 + i) for i, access in enumerate(epilogue.arrays)]
    filters = k.array(1 + len(results), dtype)
    staged = k.array(2 + len(results), dtype) if style.op == "conv" else filters
    lane_strides = [each.column if by_width else each.channel for each in boxes.results]
    pixel_strides = [(each.row, each.column) for each in boxes.results]
    grown = style.whole_tiles(boxes)  # all of it is staged, so that spare outputs read no garbage
    (_, down, across), deep = style.tile, 1 if by_width else lanes
    tile = [(i, 0) if by_width else (0, i) for i in range(style.vectors)]

    def reduce_windows(start: Pointer, weights: Pointer) -> list[Value]:
        strides = staging.window_strides(grown)
        stride = (strides[1] if by_width else 1) * dtype.itemsize
        totals = [k.variable(k.constant(style.padding, dtype, lanes)) for _ in tile]
        for tap, distance in staging.each_tap(k, grown, len(totals)):
            places = [start + distance + strided_offset(k, at, strides) for at in tile]
            values = [VectorAccess.of(dtype, stride).load(place, stride, lanes) for place in places]
            weight = weights.load(tap * sizes.channels, deep) if style.op == "conv" else None
            for total, value in zip(totals, values, strict=True):
                total.value = style.accumulate(total.value, value, weight)
        return [total.value for total in totals]

    for image, *place, block in each_unit(k, [boxes.batch, *boxes.counts, sizes.blocks]):
        plane, row, column = origin = boxes.origin(k, place)
        first = k.min(block * staging.channels, sizes.channels - staging.channels)
        staging.stage(x.plus_bytes(image * boxes.x.image), first, staged, grown, origin)
        for top in tile_starts(k, grown.box[1], down):
            for channel in tile_starts(k, staging.channels, deep):
                at = [image, first if by_width else 0, plane, row + top, column]
                corners = pointers_at(results, at, boxes.results)
                if not by_width:
                    corners = epilogue.advance(corners, lane_strides, first + channel)
                for left in tile_starts(k, grown.box[2], across):
                    start = strided_offset(k, [top, left], staging.window_strides(grown)) + channel
                    totals = reduce_windows(staged + start, filters + (first + channel))
                    pixels = [(k.index(i), left + j) for i, j in tile]
                    totals = [
                        style.finish(total, boxes, [plane, row + top + i, column + j])
                        for total, (i, j) in zip(totals, pixels, strict=True)
                    ]
                    style.store_tile(
                        totals, pointers_at(corners, pixels[0], pixel_strides), boxes, adjacent
                    )
