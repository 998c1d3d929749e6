"""Kernel code for direct convolution. The register tile's rows are pixels, its vectors channels."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from kernelwise.backends.cpu.common.loops import each_unit, moved, offset, overlapping
from kernelwise.backends.cpu.common.strided import Copying, Ending
from kernelwise.backends.cpu.conv.boxes import Boxes, Staging
from kernelwise.backends.cpu.gemm.microkernel import RegisterTile, each_panel, multiply_step
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.runtime.parameters import Dynamic, Number


class ConvStyle(NamedTuple):
    tile: RegisterTile
    tail: int
    staging: Staging
    ending: Ending
    adjacent: bool  # a box's pixels follow each other in the output
    packing: Copying | None  # of the weight into scratch; None if it comes packed

    @property
    def taps(self) -> int:
        return prod(window.size for window in self.staging.windows)

    @property
    def panel_size(self) -> Any:
        return self.staging.channels * (self.taps * self.tile.width)


class ConvSizes(NamedTuple):
    boxes: Boxes
    groups: Number
    inputs: Number  # channels in a group, as are the next
    outputs: Number
    panels: Number
    parts: Number  # that a box's panels are shared out in
    part: Number
    resident: Number  # panels that stay in the cache together
    raw: Dynamic[
        tuple[Any, ...]
    ]  # for `packing`: a group's, output's and step's stride; bytes of a box


def _pixels(k: KernelBuilder, first: Value, count: int, width: Value) -> list[tuple[Value, Value]]:
    """The rows and columns of consecutive pixels of a box: a tile may run on into the next row."""
    pixels = [(first // width, first % width)]
    for _ in range(count - 1):
        row, column = pixels[-1]
        wraps = column + 1 == width
        pixels.append((k.where(wraps, row + 1, row), k.where(wraps, 0, column + 1)))
    return pixels


def _convolve_tile(
    style: ConvStyle, tile: RegisterTile, boxes: Boxes, windows: Sequence[Pointer], panel: Pointer
) -> Accumulators:
    k, staging, width = panel.k, style.staging, style.tile.width
    sums = k.accumulators(tile.rows, tile.vectors, panel.dtype, tile.lanes)
    for channel in k.range(staging.channels):
        starts = [start + channel * staging.channel_step(boxes) for start in windows]
        for tap, distance in staging.taps(k, boxes, tile.rows * tile.vectors):
            line = panel + ((channel * style.taps + tap) * width + (width - tile.width))
            vectors = [line.load(v * tile.lanes, tile.lanes) for v in range(tile.vectors)]
            multiply_step(k, sums, [start + distance for start in starts], vectors)
    return sums


def store_tile(
    ending: Ending,
    tile: RegisterTile,
    sums: Accumulators,
    rows: Sequence[list[Pointer]],
    strides: Sequence[Index],
    at: tuple[Value, Value],
    adjacent: bool,
) -> None:
    """`rows` has each pixel's place in each array, and `strides` leads along the channels.

    `at` is the group's first channel, and within the group the tile's: its end less its width.
    """
    (group, channel), half = at, tile.lanes // 2
    columns = [[sums[i, v] for i in range(tile.rows)] for v in range(tile.vectors)]
    starts = [group + channel + v * tile.lanes for v in range(tile.vectors)]
    if tile.halves:
        columns = [*map(list, zip(*(total.split(half) for total in columns[0]), strict=True))]
        starts = [group, starts[0] + half]
    for start, column in zip(starts, columns, strict=True):
        places = [ending.advanced(row, strides, start) for row in rows]
        ending.store_rows(column, places, strides, adjacent)


def _resident_panels(
    style: ConvStyle, sizes: ConvSizes, weight: Pointer, staged: Pointer, at: Sequence[Value]
) -> Pointer:
    """`at` is the group, the first panel and the one after the last."""
    k, (group, first, last), width = weight.k, at, style.tile.width
    if not style.packing:
        return weight + k.index((group * sizes.panels + first) * style.panel_size)
    per_group, per_output, per_step, box_bytes = sizes.raw
    panels, depth = staged.plus_bytes(box_bytes), k.index(style.staging.channels * style.taps)
    for panel in k.range(first, last):
        output = k.min(panel * width, sizes.outputs - width)
        source = weight.plus_bytes(group * per_group + output * per_output)
        place = panels + (panel - first) * style.panel_size
        style.packing.copy(source, (per_step, per_output), place, width, depth, width)
    return panels


def conv_kernel(k: KernelBuilder, style: ConvStyle, sizes: ConvSizes) -> None:
    style = style._replace(staging=style.staging._replace(channels=sizes.inputs))
    tile, staging, boxes = style.tile, style.staging, sizes.boxes
    x = k.array(0, carrier(staging.copying.dtypes[0]))
    results = [access.array(k, 1 + i) for i, access in enumerate(style.ending.arrays)]
    dtype = staging.copying.dtypes[-1]
    weight = k.array(len(results) + 1, carrier(style.packing.dtypes[0]) if style.packing else dtype)
    staged = k.array(len(results) + 2, dtype)
    (x_strides, *strides), (_, height, width) = boxes.strides, boxes.box
    lane_strides = [each[1] for each in strides]

    for group, part, image, *place in each_unit(
        k, [sizes.groups, sizes.parts, boxes.batch, *boxes.counts]
    ):
        origin = boxes.origin(k, place)
        source = x.plus_bytes(image * x_strides[0])
        staging.stage(source, group * staging.channels, staged, boxes, origin)
        corners = moved(results, [image, 0, *origin], strides)
        stop = k.min((part + 1) * sizes.part, sizes.panels)
        for first in k.range(part * sizes.part, stop, sizes.resident):
            last = k.min(first + sizes.resident, stop)
            filters = _resident_panels(style, sizes, weight, staged, [group, first, last])
            for pixel in overlapping(k, height * width, tile.rows):
                pixels = _pixels(k, pixel, tile.rows, width)
                windows = [staged + offset(k, at, staging.output_steps(boxes)) for at in pixels]
                rows = [moved(corners, at, [each[3:] for each in strides]) for at in pixels]
                for panel, own in each_panel(tile, style.tail, first, last, sizes.panels):
                    line = filters + (panel - first) * style.panel_size
                    sums = _convolve_tile(style, own, boxes, windows, line)
                    channel = k.min(
                        panel * tile.width + (tile.width - own.width), sizes.outputs - own.width
                    )
                    at = group * sizes.outputs, channel
                    store_tile(style.ending, own, sums, rows, lane_strides, at, style.adjacent)
