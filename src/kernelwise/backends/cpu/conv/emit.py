"""Kernel code for direct convolution. A tile's rows are pixels, and its vectors output channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from kernelwise.backends.cpu.common.loops import each_unit, pointers_at, strided_offset, tile_starts
from kernelwise.backends.cpu.common.strided import EpilogueStore, Packer
from kernelwise.backends.cpu.conv.boxes import Boxes
from kernelwise.backends.cpu.conv.staging import Staging
from kernelwise.backends.cpu.gemm.microkernel import Operands, Panel, each_panel, multiply_tile
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.runtime.parameters import Number


class Panels(NamedTuple):
    """A group's output channels in panels, and the parts into which threads divide those."""

    channels: Number
    total: Number
    parts: Number
    per_part: Number

    @staticmethod
    def of(channels: int, width: int, shares: int) -> Panels:
        total = ceil_div(channels, width)
        per_part = ceil_div(total, shares)
        return Panels(channels, total, ceil_div(total, per_part), per_part)

    def bounds(self, part: Value) -> tuple[Value, Value]:
        return part * self.per_part, part.k.min((part + 1) * self.per_part, self.total)

    def each_block(self, part: Value, resident: Value, width: int) -> Iterator[tuple[Value, Value]]:
        """Loop over a part, `resident` panels at a time. Gives their first and end channel."""
        (begin, end), size = (n * width for n in self.bounds(part)), resident * width
        for first in part.k.range(begin, end, size):
            yield first, part.k.min(first + size, end)


class DirectStyle(NamedTuple):
    tile: RegisterTile
    tail: int
    staging: Staging
    epilogue: EpilogueStore
    adjacent: bool  # A box's pixels follow each other in the output; with `any_box`, a row's do.
    packing: Packer | None  # of the weights into scratch; None if they come packed
    any_box: bool  # The box is symbolic, so it may have fewer pixels than a tile.

    @property
    def depth(self) -> Any:
        return self.staging.channels * self.staging.taps


class UnpackedWeights(NamedTuple):
    """For a kernel that packs its own weights: their strides, and where in scratch they go."""

    group_stride: Number
    output_stride: Number
    depth_stride: Number
    scratch_offset: Number


class DirectSizes(NamedTuple):
    boxes: Boxes
    groups: Number
    inputs: Number  # channels in a group
    panels: Panels
    resident: Number  # panels that stay in the cache together
    unpacked: UnpackedWeights | None


def _pixels(k: KernelBuilder, first: Value, count: int, width: Value) -> list[tuple[Value, Value]]:
    """The rows and columns of consecutive pixels of a box. A tile may wrap into the next row."""
    pixels = [(first // width, first % width)]
    for _ in range(count - 1):
        row, column = pixels[-1]
        wraps = column + 1 == width
        pixels.append((k.where(wraps, row + 1, row), k.where(wraps, 0, column + 1)))
    return pixels


def _depth_loop(
    style: DirectStyle, boxes: Boxes, windows: Sequence[Pointer], filters: Pointer, panel: Panel
) -> Iterator[Operands]:
    k, staging = filters.k, style.staging
    for channel in k.range(staging.channels):
        starts = [start + channel * staging.channel_stride(boxes) for start in windows]
        for tap, distance in staging.each_tap(k, boxes, panel.tile.rows * panel.tile.vectors):
            at = (channel * staging.taps + tap) * style.tile.width + panel.skipped
            yield (start + distance for start in starts), filters + at


def store_tile(
    epilogue: EpilogueStore,
    sums: Accumulators,
    panel: Panel,
    first_channel: Value,
    rows: Sequence[list[Pointer]],
    strides: Sequence[Index],
    adjacent: bool = False,
) -> None:
    """`first_channel` is the group's. `rows` has each pixel's place in each of the results."""
    column, offsets = panel.locate()
    for at, values in zip(offsets, panel.runs(sums), strict=True):
        channel = first_channel + column + at
        places = [epilogue.advance(row, strides, channel) for row in rows]
        epilogue.store_rows(values, places, strides, adjacent)


def _store_by_pixel(
    epilogue: EpilogueStore,
    sums: Accumulators,
    panel: Panel,
    first_channel: Value,
    places: Callable[[Value], list[Pointer]],
    strides: Sequence[Index],
) -> None:
    """As `store_tile`, in a loop that keeps the code short. `places` locates a row of the tile."""
    k, (column, offsets), runs = first_channel.k, panel.locate(), panel.runs(sums)
    for row in k.range(panel.tile.rows):
        pixel = places(row)
        for at, (value, *others) in zip(offsets, runs, strict=True):
            for number, other in enumerate(others, start=1):
                value = k.where(row == number, other, value)
            channel = first_channel + column + at
            epilogue.store(value, epilogue.advance(pixel, strides, channel), strides)


def _resident_panels(
    style: DirectStyle,
    sizes: DirectSizes,
    weight: Pointer,
    scratch: Pointer,
    group: Value,
    first: Value,
    stop: Value,
) -> Pointer:
    """Where the panels of channels `first` to `stop` start. It packs them if need be."""
    k, width, unpacked = weight.k, style.tile.width, sizes.unpacked
    if not (style.packing and unpacked):
        return weight + k.index((group * sizes.panels.total * width + first) * style.depth)
    panels = scratch.plus_bytes(unpacked.scratch_offset)
    strides = unpacked.depth_stride, unpacked.output_stride
    for nominal in k.range(first, stop, width):
        output = k.min(nominal, sizes.panels.channels - width)
        source = weight.plus_bytes(group * unpacked.group_stride + output * unpacked.output_stride)
        place = panels + (nominal - first) * style.depth
        style.packing.copy(source, strides, place, width, k.index(style.depth), width)
    return panels


def direct_kernel(k: KernelBuilder, style: DirectStyle, sizes: DirectSizes) -> None:
    style = style._replace(staging=style.staging._replace(channels=sizes.inputs))
    tile, staging, epilogue, dtype = style.tile, style.staging, style.epilogue, style.staging.dtype
    x = k.array(0, carrier(staging.copying.dtypes[0]))
    results = [access.array(k, 1 + i) for i, access in enumerate(epilogue.arrays)]
    weight = k.array(len(results) + 1, carrier(style.packing.dtypes[0]) if style.packing else dtype)
    staged = k.array(len(results) + 2, dtype)
    boxes, outputs, (_, height, width) = sizes.boxes, sizes.panels.channels, sizes.boxes.box
    across = [each.channel for each in boxes.results]
    pixel_strides = [(each.row, each.column) for each in boxes.results]

    def within_box(row: Value, column: Value) -> tuple[Value, Value]:
        """A tile that is larger than its box repeats pixels of the last row."""
        return k.min(row, height - 1) if style.any_box else row, column

    def places(corners: list[Pointer], first: Value, row: Value) -> list[Pointer]:
        at = within_box((first + row) // width, (first + row) % width)
        return pointers_at(corners, at, pixel_strides)

    def are_adjacent(first: Value) -> Value:
        """Whether a tile's pixels follow each other in the output, given that a row's do."""
        down, along = pixel_strides[-1]
        can_wrap = (down == along * width) & (height * width >= tile.rows)
        adjacent: Value = can_wrap | (first % width + tile.rows <= width)
        return adjacent

    units = [sizes.groups, sizes.panels.parts, boxes.batch, *boxes.counts]
    for group, part, image, *place in each_unit(k, units):
        origin = boxes.origin(k, place)
        source = x.plus_bytes(image * boxes.x.image)
        staging.stage(source, group * staging.channels, staged, boxes, origin)
        corners = pointers_at(results, [image, 0, *origin], boxes.results)
        for first, stop in sizes.panels.each_block(part, sizes.resident, tile.width):
            resident = _resident_panels(style, sizes, weight, staged, group, first, stop)
            count = k.max(height * width, tile.rows) if style.any_box else height * width
            for pixel in tile_starts(k, count, tile.rows):
                pixels = [within_box(*at) for at in _pixels(k, pixel, tile.rows, width)]
                windows = [
                    staged + strided_offset(k, at, staging.window_strides(boxes)) for at in pixels
                ]
                rows = [pointers_at(corners, at, pixel_strides) for at in pixels]
                for panel in each_panel(tile, style.tail, outputs, first, stop):
                    filters = resident + (panel.nominal - first) * style.depth
                    loop = _depth_loop(style, boxes, windows, filters, panel)
                    sums = multiply_tile(k, panel.tile, dtype, loop)
                    stored = epilogue, sums, panel, group * outputs
                    if not (style.any_box and style.adjacent):
                        store_tile(*stored, rows, across, style.adjacent)
                        continue
                    adjacent = are_adjacent(pixel)
                    with k.when(adjacent):
                        store_tile(*stored, rows, across, adjacent=True)
                    with k.when(~adjacent):
                        _store_by_pixel(*stored, partial(places, corners, pixel), across)
