"""Kernel code for indirect convolution, which reads a channels-last x in place.

An indirection table gives the address of each pixel that a tile's windows read, or that of a row
of zeros for padding. So nothing is copied, and a tile can continue past the end of a row or image.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import (
    each_unit,
    nested_loops,
    pointers_at,
    strided_offset,
    unravel_index,
)
from kernelwise.backends.cpu.common.strided import EpilogueStore
from kernelwise.backends.cpu.conv.boxes import Spatial
from kernelwise.backends.cpu.conv.emit import Panels, store_tile
from kernelwise.backends.cpu.conv.geometry import Window
from kernelwise.backends.cpu.gemm import microkernel
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.dtypes import int64
from kernelwise.runtime.parameters import Dynamic, Number


class IndirectStyle(NamedTuple):
    tile: RegisterTile
    tail: int
    dtype: np.dtype
    windows: tuple[Window, ...]  # Empty if each output reads just the pixel of the same number.
    epilogue: EpilogueStore
    any_pixels: bool  # Their number is symbolic, so there may be fewer than a tile has rows.

    def pixel(self, first: Value, row: Index) -> Value:
        """The last tile is moved back to fit. Rows that then lie before pixel 0 repeat it."""
        return first.k.max(first + row, 0) if self.any_pixels else first + row


class FlatStrides(NamedTuple):
    """An array's strides, with the pixels of an image, or of the whole batch, as one axis."""

    image: Any
    channel: Any
    pixel: Any


class TableSizes(NamedTuple):
    """What the indirection table is filled from."""

    x_strides: Spatial
    input_size: Spatial
    output_size: Spatial
    pad_before: Spatial


class IndirectSizes(NamedTuple):
    groups: Number
    group_stride: Number  # in x, as are the other single strides
    inputs: Number  # channels in a group
    panels: Panels
    resident: Number  # panels that stay in the cache together
    images: Number
    pixels: Number  # in each image
    spans: Number  # into which threads divide an image's pixels
    span: Number
    image_stride: Number
    pixel_stride: Number  # None if there is a table
    table: TableSizes | None
    results: Dynamic[tuple[FlatStrides, ...]]


def _fill_table(
    style: IndirectStyle,
    sizes: IndirectSizes,
    table: Pointer,
    pixel: Value,
    start: Value,
    zeros: Value,
) -> None:
    """For each tap and row of the tile, store the bytes from x to the pixel that is read."""
    assert sizes.table
    k, windows, (strides, extents, outs, pads) = table.k, style.windows, sizes.table
    for row in k.range(style.tile.rows):
        image, *place = unravel_index(style.pixel(pixel, row), outs)
        corner = [at * w.stride - pad for at, w, pad in zip(place, windows, pads, strict=True)]
        number = k.variable(row)
        for tap in nested_loops(k, [window.size for window in windows]):
            read = [at + t * w.dilation for at, t, w in zip(corner, tap, windows, strict=True)]
            first, second, third = (at.bits < n.bits for at, n in zip(read, extents, strict=True))
            there = start + strided_offset(k, [image, *read], [sizes.image_stride, *strides])
            table.store(number.value, k.where(first & second & third, there, zeros))
            number.value += style.tile.rows


def indirect_kernel(k: KernelBuilder, style: IndirectStyle, sizes: IndirectSizes) -> None:
    tile, dtype, x = style.tile, style.dtype, k.array(0, style.dtype)
    results = [access.array(k, 1 + i) for i, access in enumerate(style.epilogue.arrays)]
    filters, zeros = (k.array(len(results) + i, dtype) for i in (1, 2))
    table = k.array(len(results) + 3, int64)
    taps, rows = prod(window.size for window in style.windows), range(tile.rows)
    depth, outputs = sizes.inputs * taps, sizes.panels.channels
    across = [each.channel for each in sizes.results]

    def depth_loop(
        pixels: list[Value], weights: Pointer, prefetcher: microkernel.WeightPrefetcher
    ) -> Iterator[microkernel.Operands]:
        for tap in k.range(taps):
            offsets = pixels or [table.scalar(tap * tile.rows + row) for row in rows]
            a, b = [*map(x.plus_bytes, offsets)], weights + tap * (sizes.inputs * tile.width)
            yield from microkernel.along_channels(a, b, tile.width, sizes.inputs, prefetcher)

    units = [sizes.groups, sizes.panels.parts, sizes.images, sizes.spans]
    for group, part, image, span in each_unit(k, units):
        start = image * sizes.image_stride + group * sizes.group_stride
        begin = span * sizes.span
        end = k.min(begin + sizes.span, sizes.pixels)
        group_filters = filters + group * sizes.panels.total * tile.width * depth
        tiles = (end - begin + (tile.rows - 1)) // tile.rows
        prefetcher = microkernel.WeightPrefetcher(tile, dtype, tiles)
        for first, stop in sizes.panels.each_block(part, sizes.resident, tile.width):
            prefetcher.restart(group_filters + stop * depth)
            for nominal in k.range(begin, end, tile.rows):
                pixel, pixels = k.min(nominal, sizes.pixels - tile.rows), []
                if style.windows:
                    _fill_table(style, sizes, table, pixel, start, zeros.address - x.address)
                else:
                    pixels = [start + style.pixel(pixel, row) * sizes.pixel_stride for row in rows]
                for panel in microkernel.each_panel(tile, style.tail, outputs, first, stop):
                    weights = group_filters + (panel.nominal * depth + panel.skipped)
                    loop = depth_loop(pixels, weights, prefetcher)
                    sums = microkernel.multiply_tile(k, panel.tile, dtype, loop, prefetch=True)
                    places = [
                        pointers_at(results, [image, 0, style.pixel(pixel, i)], sizes.results)
                        for i in rows
                    ]
                    store_tile(style.epilogue, sums, panel, group * outputs, places, across)
