"""Kernel code for indirect convolution, which reads a channels-last x in place.

An indirection table gives the address of each pixel that a tile's windows read, or that of a row
of zeros for padding. So nothing is copied, and a tile can continue past the end of a row or image.
"""

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import (
    each_unit,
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
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.shuffles import add_runs
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.integers import ceil_power_of_two
from kernelwise.runtime.parameters import Dynamic, Number


class IndirectStyle(NamedTuple):
    tile: RegisterTile
    tail: int
    dtype: np.dtype
    windows: tuple[Window, ...]  # Empty if each output reads just the pixel of the same number.
    epilogue: EpilogueStore
    any_pixels: bool  # Their number is symbolic, so there may be fewer than a tile has rows.
    dots: bool  # The sums' vectors run along the input channels, because the outputs are few.

    @property
    def table_pitch(self) -> int:
        return ceil_power_of_two(self.tile.rows)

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
    k: KernelBuilder,
    style: IndirectStyle,
    sizes: IndirectSizes,
    table: Pointer,
    pixel: Value,
    start: Value,
    zeros: Value,
) -> None:
    """For each tap and row of the tile, store the bytes from x to the pixel that is read."""
    assert sizes.table
    windows, (strides, extents, outs, pads) = style.windows, sizes.table
    pitch, corners = style.table_pitch, k.on_stack(int64, 4 * style.table_pitch)
    # Only the first row's place takes divisions. The others follow by counting.
    image, *place = map(k.variable, unravel_index(style.pixel(pixel, 0), outs))
    for row in k.range(pitch):
        corner = [
            at.value * w.stride - pad for at, w, pad in zip(place, windows, pads, strict=True)
        ]
        offset = start + strided_offset(k, [image.value, *corner], [sizes.image_stride, *strides])
        for number, value in enumerate([offset, *corner]):
            corners.store(number * pitch + row, value)
        carry = (pixel + row >= 0).convert(int64) if style.any_pixels else k.index(1)
        for at, out in zip(place[::-1], outs[::-1], strict=True):
            wraps = (following := at.value + carry) == out
            at.value, carry = k.where(wraps, 0, following), wraps.convert(int64)
        image.value += carry
    offsets, *corner = (corners.load(number * pitch, pitch) for number in range(4))
    entries = k.variable(0)

    def fill(axis: int, offsets: Value, inside: Value | None) -> None:
        for tap in k.range(windows[axis].size):
            ahead = tap * windows[axis].dilation
            there, fits = (
                offsets + ahead * strides[axis],
                (corner[axis] + ahead).bits < extents[axis].bits,
            )
            fits = fits if inside is None else fits & inside
            if axis < 2:
                fill(axis + 1, there, fits)
            else:
                table.store(entries.value, k.where(fits, there, zeros))
                entries.value += pitch

    fill(0, offsets, None)


def _dot_tile(
    k: KernelBuilder,
    style: IndirectStyle,
    inputs: Index,
    each_tap: Iterable[tuple[list[Pointer], Pointer]],
    filter_size: Index,
) -> Accumulators:
    """A tile whose vectors run along the input channels. Each filter is packed whole."""
    rows, outputs, lanes = style.tile.rows, style.tile.lanes, k.lanes(style.dtype)
    sums, whole = k.accumulators(rows, outputs, style.dtype), inputs & -lanes

    def add(pixels: list[Pointer], weights: Pointer, at: Index, mask: Value | None = None) -> None:
        def load(start: Pointer) -> Value:
            return start.load(at) if mask is None else k.where(mask, start.load(at), 0)

        filters = [weights + output * filter_size for output in range(outputs)]
        # The fewer of the two kinds stay in registers.
        held, passing = (pixels, filters) if rows < outputs else (filters, pixels)
        vectors = [*map(load, held)]
        for j, value in enumerate(map(load, passing)):
            for i, other in enumerate(vectors):
                place = (i, j) if rows < outputs else (j, i)
                sums[place] = k.fma(value, other, sums[place])

    for pixels, weights in each_tap:
        for channel in k.range(0, whole, lanes):
            add(pixels, weights, channel)
        # The last vector overlaps the one before, whose lanes it leaves out.
        for _ in k.range(whole, inputs, lanes):
            add(pixels, weights, inputs - lanes, ~k.first_lanes(whole + lanes - inputs, lanes))
    totals = k.accumulators(rows, 1, style.dtype, outputs)
    for row in range(rows):
        totals[row, 0] = add_runs([sums[row, output] for output in range(outputs)], lanes)
    return totals


def indirect_kernel(k: KernelBuilder, style: IndirectStyle, sizes: IndirectSizes) -> None:
    tile, dtype, x = style.tile, style.dtype, k.array(0, style.dtype)
    results = [access.array(k, 1 + i) for i, access in enumerate(style.epilogue.arrays)]
    filters, zeros = (k.array(len(results) + i, dtype) for i in (1, 2))
    table = k.array(len(results) + 3, int64)
    taps, rows = prod(window.size for window in style.windows), range(tile.rows)
    depth, outputs = sizes.inputs * taps, sizes.panels.channels
    across = [each.channel for each in sizes.results]

    def each_tap(
        pixels: list[Value], weights: Pointer, width: int
    ) -> Iterator[tuple[list[Pointer], Pointer]]:
        for tap in k.range(taps):
            offsets = pixels or [table.scalar(tap * style.table_pitch + row) for row in rows]
            starts = [x.plus_bytes(offset).pinned() for offset in offsets]
            yield starts, weights + tap * (sizes.inputs * width)

    def sum_tile(
        pixels: list[Value], group_filters: Pointer, panel: microkernel.Panel
    ) -> Accumulators:
        if style.dots:
            weights = group_filters + panel.locate().column * depth
            return _dot_tile(k, style, sizes.inputs, each_tap(pixels, weights, 1), depth)
        weights = group_filters + (panel.nominal * depth + panel.skipped)
        loop = (
            operands
            for a, b in each_tap(pixels, weights, tile.width)
            for operands in microkernel.along_channels(a, b, tile.width, sizes.inputs, prefetcher)
        )
        return microkernel.multiply_tile(k, panel.tile, dtype, loop, prefetch=True)

    packed_outputs = outputs if style.dots else sizes.panels.total * tile.width
    units = [sizes.groups, sizes.panels.parts, sizes.images, sizes.spans]
    for group, part, image, span in each_unit(k, units):
        start = image * sizes.image_stride + group * sizes.group_stride
        begin = span * sizes.span
        end = k.min(begin + sizes.span, sizes.pixels)
        group_filters = filters + group * packed_outputs * depth
        tiles = (end - begin + (tile.rows - 1)) // tile.rows
        prefetcher = microkernel.WeightPrefetcher(tile, dtype, tiles)
        for first, stop in sizes.panels.each_block(part, sizes.resident, tile.width):
            prefetcher.restart(group_filters + stop * depth)
            for nominal in k.range(begin, end, tile.rows):
                pixel, pixels = k.min(nominal, sizes.pixels - tile.rows), []
                if style.windows:
                    _fill_table(k, style, sizes, table, pixel, start, zeros.address - x.address)
                else:
                    pixels = [start + style.pixel(pixel, row) * sizes.pixel_stride for row in rows]
                for panel in microkernel.each_panel(tile, style.tail, outputs, first, stop):
                    sums = sum_tile(pixels, group_filters, panel)
                    places = [
                        pointers_at(results, [image, 0, style.pixel(pixel, i)], sizes.results)
                        for i in rows
                    ]
                    store_tile(style.epilogue, sums, panel, group * outputs, places, across)
