"""Kernel code for direct convolution. The register tile's rows are pixels, its vectors channels."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from kernelwise.backends.cpu.boxes import Boxes, Staging
from kernelwise.backends.cpu.geometry import each_unit, moved, offset, overlapping
from kernelwise.backends.cpu.register_tile import RegisterTile, each_panel, multiply_step
from kernelwise.backends.cpu.strided import Ending
from kernelwise.codegen.builder import Accumulators, KernelBuilder
from kernelwise.codegen.casts import carrier
from kernelwise.codegen.values import Index, Pointer, Value


class ConvStyle(NamedTuple):
    tile: RegisterTile
    tail: int
    staging: Staging
    ending: Ending
    adjacent: bool  # a box's pixels follow each other in the output

    @property
    def taps(self) -> int:
        return prod(window.size for window in self.staging.windows)


class ConvSizes(NamedTuple):
    boxes: Boxes
    groups: Any
    outputs: Any  # channels in a group
    panels: Any
    parts: Any  # that a box's panels are shared out in
    part: Any
    resident: Any  # panels that stay in the cache together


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
        for tap, distance in staging.taps(k, boxes):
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
    channel: Value,
    adjacent: bool,
) -> None:
    """`rows` has each pixel's place in each array, and `strides` leads along the channels."""
    for v in range(tile.vectors):
        places = [ending.advanced(row, strides, channel + v * tile.lanes) for row in rows]
        ending.store_rows([sums[i, v] for i in range(tile.rows)], places, strides, adjacent)


def conv_kernel(k: KernelBuilder, style: ConvStyle, sizes: ConvSizes) -> None:
    tile, staging, boxes = style.tile, style.staging, sizes.boxes
    x = k.array(0, carrier(staging.copying.dtypes[0]))
    results = [access.array(k, 1 + i) for i, access in enumerate(style.ending.arrays)]
    filters, staged = (k.array(len(results) + i, staging.copying.dtypes[-1]) for i in (1, 2))
    (x_strides, *strides), (_, height, width) = boxes.strides, boxes.box
    panel_size = staging.channels * style.taps * tile.width

    for group, part, image, *place in each_unit(
        k, [sizes.groups, sizes.parts, boxes.batch, *boxes.counts]
    ):
        origin = boxes.origin(k, place)
        source = x.plus_bytes(image * x_strides[0])
        staging.stage(source, group * staging.channels, staged, boxes, origin)
        corners = moved(results, [image, 0, *origin], strides)
        stop = k.min((part + 1) * sizes.part, sizes.panels)
        for first in k.range(part * sizes.part, stop, sizes.resident):
            for pixel in overlapping(k, height * width, tile.rows):
                pixels = _pixels(k, pixel, tile.rows, width)
                windows = [staged + offset(k, at, staging.output_steps(boxes)) for at in pixels]
                rows = [moved(corners, at, [each[3:] for each in strides]) for at in pixels]
                last, lane_strides = k.min(first + sizes.resident, stop), [s[1] for s in strides]
                for panel, own in each_panel(tile, style.tail, first, last, sizes.panels):
                    line = filters + (group * sizes.panels + panel) * panel_size
                    sums = _convolve_tile(style, own, boxes, windows, line)
                    channel = group * sizes.outputs + k.min(
                        panel * tile.width + (tile.width - own.width), sizes.outputs - own.width
                    )
                    store_tile(style.ending, own, sums, rows, lane_strides, channel, style.adjacent)
