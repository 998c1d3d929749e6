"""Kernel code for depthwise convolution and pooling that read a channels-first x in place.

A tile is one vector along the width in each of a few rows. An indirection table gives the address
of each row that it reads, or that of a row of padding, and masks leave out the padding at the
sides. Each row is loaded once for all the windows of the tile that contain it.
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
from kernelwise.codegen.language.shuffles import every_other
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.dtypes import int32, int64


def _fill_table(
    style: WindowStyle, boxes: Boxes, table: Pointer, start: Value, at: list[Value], padding: Value
) -> None:
    """`start` is the channel's offset in x, and `at` the tile's plane and first row."""
    k, (deep, down, _), read, x = table.k, style.windows, style.inputs_read, boxes.x
    rows, top = k.vector(read, int64), at[1] * down.stride - boxes.pad_before[1]
    for tap in k.range(deep.size):
        plane = at[0] * deep.stride + tap * deep.dilation - boxes.pad_before[0]
        height = k.where(plane.bits < boxes.input_size[0].bits, boxes.input_size[1], 0)
        there = rows * x.row + (start + plane * x.plane + top * x.row)
        table.store(tap * len(read), k.where((rows + top).bits < height.bits, there, padding))


def _masks(style: WindowStyle, column: Value, width: Value) -> list[Value]:
    columns = column.k.vector(range(style.lanes), int32) + column.convert(int32)
    starts = range(0, style.windows[2].stride * style.lanes, style.lanes)
    return [(columns + start).bits < width.convert(int32).bits for start in starts]


def _load(style: WindowStyle, start: Pointer, masks: list[Value]) -> Value:
    """With a stride of 2, the lanes come in the order of `every_other`."""

    def pick(first: Value, *rest: Value) -> Value:
        order = every_other(style.lanes, style.dtype.itemsize)
        return first.shuffle(order, *rest).pinned() if rest else first

    parts = enumerate(masks or [None] * style.windows[2].stride)
    value = pick(*(start.load(n * style.lanes, style.lanes, mask) for n, mask in parts))
    return start.k.where(pick(*masks), value, style.padding) if masks and style.padding else value


def _reduce_windows(
    style: WindowStyle, sizes: WindowSizes, x: Pointer, table: Pointer, filters: Pointer, at: Value
) -> list[Value]:
    """The totals of the tile whose first output is in column `at`."""
    k, (deep, down, across), lanes, read = x.k, style.windows, style.lanes, style.inputs_read
    totals = [k.variable(k.constant(style.padding, x.dtype, lanes)) for _ in range(style.vectors)]
    first, width = at * across.stride - sizes.boxes.pad_before[2], sizes.boxes.input_size[2]
    for plane, side in nested_loops(k, [deep.size, across.size]):
        column, convolves = first + side * across.dilation, style.op == "conv"
        taps = ((plane * down.size + tap) * across.size + side for tap in range(down.size))
        weights = [
            filters.broadcast(t * sizes.channels, lanes) if convolves else None for t in taps
        ]
        inside = (column >= 0) & (column + across.stride * lanes <= width)
        for masked in (False, True):  # Masking every load was 1.3 times slower.
            with k.when(~inside if masked else inside):
                masks, start = _masks(style, column, width) if masked else [], x + column
                for number, line in enumerate(read):
                    there = table.scalar(plane * len(read) + number)
                    value = _load(style, start.plus_bytes(there), masks)
                    for row, tap in down.readers(line, style.vectors):
                        totals[row].value = style.accumulate(totals[row].value, value, weights[tap])
    if across.stride == 1:
        return [total.value for total in totals]
    order = every_other(lanes, x.dtype.itemsize)
    return [total.value.shuffle([order.index(2 * n) for n in range(lanes)]) for total in totals]


def planes_kernel(k: KernelBuilder, style: WindowStyle, sizes: WindowSizes) -> None:
    x, boxes, epilogue = k.array(0, style.dtype), sizes.boxes, style.epilogue
    results = [access.array(k, 1 + i) for i, access in enumerate(epilogue.arrays)]
    padding, filters = (k.array(len(results) + i, style.dtype) for i in (1, 2))
    table = k.array(len(results) + 2 + (style.op == "conv"), int64)
    lane_strides = [each.column for each in boxes.results]
    _, height, width = style.whole_tiles(boxes).box

    for image, channel, *place in each_unit(k, [boxes.batch, sizes.channels, *boxes.counts]):
        plane, top, first = boxes.origin(k, place)
        start = strided_offset(k, [image, channel], [boxes.x.image, boxes.x.channel])
        for down in tile_starts(k, height, style.vectors):
            row = top + down
            _fill_table(style, boxes, table, start, [plane, row], padding.address - x.address)
            corners = pointers_at(results, [image, channel, plane, row, 0], boxes.results)
            for across in tile_starts(k, width, style.lanes):
                left = first + across
                places = epilogue.advance(corners, lane_strides, left)
                totals = _reduce_windows(style, sizes, x, table, filters + channel, left)
                if style.any_box:
                    totals = [
                        style.finish(t, boxes, [plane, row + n, left]) for n, t in enumerate(totals)
                    ]
                    style.store_tile(totals, places, boxes)
                    continue
                # Storing each row as it is finished keeps fewer addresses and vectors in registers.
                for n, total in enumerate(totals):
                    total = style.finish(total, boxes, [plane, row + n, left])
                    epilogue.store(total, places, lane_strides)
                    places = pointers_at(places, [1], [[each.row] for each in boxes.results])
