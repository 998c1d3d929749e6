"""Kernel code for depthwise convolution and pooling that read a channels-last x in place.

A tile is a few neighbouring pixels of a row. An indirection table gives the address of each pixel
that it reads, or that of a pixel of padding, and serves all the channels. Each input is loaded once
for all the windows of the tile that contain it. Small groups of channels run as several depthwise
filters, as `rotations` explains.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from kernelwise.backends.cpu.common.loops import (
    each_unit,
    nested_loops,
    pointers_at,
    strided_offset,
    tile_starts,
)
from kernelwise.backends.cpu.conv.boxes import Boxes
from kernelwise.backends.cpu.conv.emit import Panels
from kernelwise.backends.cpu.window.emit import WindowStyle
from kernelwise.backends.cpu.window.rotations import rotate
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.integers import ceil_div


class SlidingSizes(NamedTuple):
    boxes: Boxes
    panels: Panels  # Each is one vector of channels.
    group_size: int  # channels
    copies: bool  # A tile first copies the vectors that it reads.


def _table_entries(style: WindowStyle) -> int:
    return style.windows[0].size * style.windows[1].size * len(style.inputs_read)


def scratch_bytes(style: WindowStyle, copies: bool) -> int:
    """The copies come before the table."""
    vector = style.lanes * style.dtype.itemsize if copies else 0
    return _table_entries(style) * (ceil_div(vector, 8) * 8 + 8)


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
    style: WindowStyle, group_size: int, load: Callable[[Value], Value], filters: Pointer
) -> list[Value]:
    """`load` gives the vector for an entry of the table."""
    k, (deep, down, across), lanes, read = filters.k, style.windows, style.lanes, style.inputs_read
    start, rows = k.constant(style.padding, style.dtype, lanes), deep.size * down.size
    totals = [k.variable(start) for _ in range(style.vectors)]
    for diagonal in k.range(group_size):
        for total in totals:
            total.value = rotate(total.value, group_size)
        for row in k.range(rows):
            first = filters + (diagonal * rows + row) * (across.size * lanes)
            taps = range(0, across.size * lanes, lanes)
            weights = [first.load(tap, lanes) if style.op == "conv" else None for tap in taps]
            for number, column in enumerate(read):
                value = load(row * len(read) + number)
                for pixel, tap in across.readers(column, style.vectors):
                    totals[pixel].value = style.accumulate(totals[pixel].value, value, weights[tap])
    return [total.value for total in totals]


def sliding_kernel(k: KernelBuilder, style: WindowStyle, sizes: SlidingSizes) -> None:
    (boxes, panels, group_size, _), lanes, epilogue = sizes, style.lanes, style.epilogue
    x = k.array(0, style.dtype)
    results = [access.array(k, 1 + i) for i, access in enumerate(epilogue.arrays)]
    padding, filters = (k.array(len(results) + i, style.dtype) for i in (1, 2))
    copies, entries = (
        k.array(len(results) + 2 + (style.op == "conv"), style.dtype),
        _table_entries(style),
    )
    table = copies.plus_bytes(scratch_bytes(style, sizes.copies) - 8 * entries).view(int64)
    lane_strides = [each.channel for each in boxes.results]
    depth = group_size * prod(window.size for window in style.windows)
    width = style.whole_tiles(boxes).box[2]

    def loader(channel: Value) -> Callable[[Value], Value]:
        def in_place(entry: Index) -> Value:
            return (x + channel).plus_bytes(table.scalar(entry)).load(0, lanes)

        if not sizes.copies:
            return in_place
        for first in k.range(0, entries, count := len(style.inputs_read)):
            for number in range(count):
                copies.store((first + number) * lanes, in_place(first + number))
        return lambda entry: copies.load(entry * lanes, lanes)

    for image, *place, part in each_unit(k, [boxes.batch, *boxes.counts, panels.parts]):
        (plane, row, first), (begin, end) = boxes.origin(k, place), panels.bounds(part)
        for left in tile_starts(k, width, style.vectors):
            at = [plane, row, column := first + left]
            _fill_table(style, boxes, table, image, at, padding.address - x.address)
            corners = pointers_at(results, [image, 0, *at], boxes.results)
            for nominal in k.range(begin * lanes, end * lanes, lanes):
                channel = k.min(nominal, panels.channels - lanes)
                sums = _reduce_windows(
                    style, group_size, loader(channel), filters + nominal * depth
                )
                sums = [
                    style.finish(s, boxes, [plane, row, column + n]) for n, s in enumerate(sums)
                ]
                style.store_tile(sums, epilogue.advance(corners, lane_strides, channel), boxes)
