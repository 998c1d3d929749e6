"""Kernel code for depthwise convolution and pooling that read a channels-last x in place.

A tile is a few neighbouring pixels of a row. An indirection table gives the address of each pixel
that it reads, or that of a pixel of padding, and serves all the channels. Each input is loaded once
for all the windows of the tile that contain it.
"""

from kernelwise.backends.cpu.common.loops import (
    each_unit,
    nested_loops,
    pointers_at,
    strided_offset,
    tile_starts,
)
from kernelwise.backends.cpu.conv.boxes import Boxes
from kernelwise.backends.cpu.window.emit import WindowSizes, WindowStyle
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.dtypes import int64


def _fill_table(
    style: WindowStyle, boxes: Boxes, table: Pointer, image: Value, at: list[Value], padding: Value
) -> None:
    k, windows, (planes, rows, columns) = table.k, style.windows, boxes.input_size
    corner = [n * w.stride - pad for n, w, pad in zip(at, windows, boxes.pad_before, strict=True)]
    number = k.variable(0)
    for tap in nested_loops(k, [window.size for window in windows[:2]]):
        plane, row = (n + t * w.dilation for n, t, w in zip(corner, tap, windows, strict=False))
        width = k.where((plane.bits < planes.bits) & (row.bits < rows.bits), columns, 0)
        start = image * boxes.x.image + strided_offset(k, [plane, row, corner[2]], boxes.x.spatial)
        read = k.vector(style.inputs_read, int64)
        there = start + read * boxes.x.column
        table.store(number.value, k.where((corner[2] + read).bits < width.bits, there, padding))
        number.value += read.lanes


def _reduce_windows(
    style: WindowStyle, x: Pointer, table: Pointer, filters: Pointer, channels: Value
) -> list[Value]:
    k, (deep, down, across), lanes, read = x.k, style.windows, style.lanes, style.inputs_read
    totals = [k.variable(k.constant(style.padding, x.dtype, lanes)) for _ in range(style.vectors)]
    for row in k.range(deep.size * down.size):
        taps = (row * across.size + tap for tap in range(across.size))
        weights = [filters.load(t * channels, lanes) if style.op == "conv" else None for t in taps]
        for number, column in enumerate(read):
            value = x.plus_bytes(table.scalar(row * len(read) + number)).load(0, lanes)
            for pixel, tap in across.readers(column, style.vectors):
                totals[pixel].value = style.accumulate(totals[pixel].value, value, weights[tap])
    return [total.value for total in totals]


def sliding_kernel(k: KernelBuilder, style: WindowStyle, sizes: WindowSizes) -> None:
    x, boxes, epilogue = k.array(0, style.dtype), sizes.boxes, style.epilogue
    results = [access.array(k, 1 + i) for i, access in enumerate(epilogue.arrays)]
    padding, filters = (k.array(len(results) + i, style.dtype) for i in (1, 2))
    table = k.array(len(results) + 2 + (style.op == "conv"), int64)
    lane_strides = [each.channel for each in boxes.results]
    width = style.whole_tiles(boxes).box[2]

    for image, *place in each_unit(k, [boxes.batch, *boxes.counts]):
        plane, row, first = boxes.origin(k, place)
        for left in tile_starts(k, width, style.vectors):
            at = [plane, row, column := first + left]
            _fill_table(style, boxes, table, image, at, padding.address - x.address)
            corners = pointers_at(results, [image, 0, *at], boxes.results)
            for channel in tile_starts(k, sizes.channels, style.lanes):
                sums = _reduce_windows(style, x + channel, table, filters + channel, sizes.channels)
                sums = [
                    style.finish(s, boxes, [plane, row, column + n]) for n, s in enumerate(sums)
                ]
                style.store_tile(sums, epilogue.advance(corners, lane_strides, channel), boxes)
