"""Kernel code for Winograd convolution. A patch is the inputs that one square of outputs reads.

A unit of work transforms its patches into scratch, as one matrix for each position in a patch.
Then, for one panel of filters at a time, it multiplies each matrix by that position's weights, and
transforms the products into outputs while they are still in the cache.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import (
    each_unit,
    pointers_at,
    strided_offset,
    tile_starts,
    unravel_index,
)
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess, cast_through
from kernelwise.backends.cpu.conv.boxes import Boxes
from kernelwise.backends.cpu.conv.emit import Panels
from kernelwise.backends.cpu.conv.staging import Staging
from kernelwise.backends.cpu.gemm.microkernel import WeightPrefetcher, along_channels, multiply_tile
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.backends.cpu.winograd import transforms
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.dtypes import float64
from kernelwise.runtime.parameters import Number


class WinogradStyle(NamedTuple):
    side: int  # of a square of outputs
    tile: RegisterTile
    staging: Staging
    in_place: bool  # x is read in place, and only patches that have padding are staged.
    lanes: int  # of x's channels
    pitch: int  # elements from one transformed patch to the next
    epilogue: EpilogueStore
    short_rows: int  # of a second tile that finishes a symbolic band, or 0

    @property
    def span(self) -> int:
        return self.side + 2


class WinogradSizes(NamedTuple):
    boxes: Boxes  # one for each patch
    patches: Number
    bands: Number
    band: Number  # patches in a unit of work
    inputs: Number
    panels: Panels
    inputs_stride: Number  # elements from one position's matrix of inputs to the next
    products_stride: Number  # the same for the products


def _corner(style: WinogradStyle, sizes: WinogradSizes, patch: Value) -> list[Value]:
    """The image, plane, row and column of a patch's first output."""
    image, plane, row, column = unravel_index(patch, sizes.boxes.counts)
    return [image, plane, row * style.side, column * style.side]


def _transform_patch(
    style: WinogradStyle,
    sizes: WinogradSizes,
    x: Pointer,
    staged: Pointer,
    patch: Value,
    to: Pointer,
) -> None:
    k, boxes, staging, span = x.k, sizes.boxes, style.staging, style.span
    image, *origin = _corner(style, sizes, patch)
    source = x.plus_bytes(image * boxes.x.image)
    start, across = staged, k.index(staging.pitch * staged.dtype.itemsize)
    down = across * span
    if style.in_place:
        first = [at - before for at, before in zip(origin, boxes.pad_before, strict=True)]
        rows, columns = ((first[i] >= 0) & (first[i] + span <= boxes.input_size[i]) for i in (1, 2))
        inside = rows & columns & (first[0].bits < boxes.input_size[0].bits)
        with k.when(~inside):
            staging.stage(source, k.index(0), staged, boxes, origin)
        there = source.address + strided_offset(k, first, boxes.x.spatial) - staged.address
        start = staged.plus_bytes(k.where(inside, there, 0))
        down, across = k.where(inside, boxes.x.row, down), k.where(inside, boxes.x.column, across)
    else:
        staging.stage(source, k.index(0), staged, boxes, origin)

    def load_column(channel: Value, j: int) -> list[Value]:
        places = ((start + channel).plus_bytes(across * j + down * i) for i in range(span))
        return [place.load(0, style.lanes) for place in places]

    for channel in tile_starts(k, staging.channels, style.lanes):
        place, loaded = to + channel, (load_column(channel, j) for j in range(span))
        for row in zip(*map(transforms.transform_inputs, loaded), strict=True):
            for value in transforms.transform_inputs(row):
                place.store(0, value)
                place += sizes.inputs_stride


def _store_patch(
    style: WinogradStyle,
    sizes: WinogradSizes,
    products: Pointer,
    halfway: Pointer,
    results: Sequence[Pointer],
    patch: Value,
    channel: Value,
) -> None:
    """Outputs past the edge are skipped. Overlapping patches would race to store two roundings."""
    k, strides, span, lanes = patch.k, sizes.boxes.results, style.span, style.tile.lanes
    (image, plane, top, left), across = _corner(style, sizes, patch), [s.channel for s in strides]
    corners = pointers_at(results, [image, 0, plane, top, left], strides)
    width = sizes.boxes.output_size[2] - left
    for lane in k.range(0, style.tile.width, lanes):
        for j in range(span):
            places = (sizes.products_stride * (i * span + j) + lane for i in range(span))
            column = [products.load(at, lanes) for at in places]
            for i, value in enumerate(transforms.transform_products(column)):
                halfway.store((i * span + j) * lanes, value)
        start = style.epilogue.advance(corners, across, channel + lane)
        for down in k.range(k.min(sizes.boxes.output_size[1] - top, style.side)):
            row = [halfway.load((down * span + j) * lanes, lanes) for j in range(span)]
            for j, value in enumerate(transforms.transform_products(row)):
                with k.when(width > j):
                    pixel = pointers_at(start, [down, j], [(s.row, s.column) for s in strides])
                    style.epilogue.store(value, pixel, across)


def _tile_runs(style: WinogradStyle, count: Value) -> list[tuple[RegisterTile, Index, Value]]:
    """Each tile with the patches that it starts and stops at. The last stop may exceed `count`."""
    tile, short = style.tile, style.short_rows
    multiple = gcd(tile.rows, short)
    padded = (count + (multiple - 1)) // multiple * multiple
    if not short:
        return [(tile, 0, padded)]
    # It takes the fewest short tiles that leave a multiple of the tall one's rows.
    padded, period = count.k.max(padded, short), tile.rows // multiple
    tall = padded - padded // multiple * pow(short // multiple, -1, period) % period * short
    return [(tile, 0, tall), (tile._replace(rows=short), tall, padded)]


def winograd_kernel(k: KernelBuilder, style: WinogradStyle, sizes: WinogradSizes) -> None:
    style = style._replace(staging=style.staging._replace(channels=sizes.inputs))
    tile, staging, positions = style.tile, style.staging, style.span**2
    x, dtype = k.array(0, carrier(staging.copying.dtypes[0])), staging.dtype
    results = [access.array(k, 1 + i) for i, access in enumerate(style.epilogue.arrays)]
    filters, inputs = (k.array(len(results) + i, dtype) for i in (1, 2))
    products = inputs + sizes.inputs_stride * positions
    spare = products + sizes.products_stride * positions
    panel_size = sizes.inputs * tile.width

    def multiply(
        tile: RegisterTile, position: Value, n: Value, b: Pointer, prefetcher: WeightPrefetcher
    ) -> None:
        a = inputs + (position * sizes.inputs_stride + n * style.pitch)
        rows = [a + row * style.pitch for row in range(tile.rows)]
        loop = along_channels(rows, b, tile.width, sizes.inputs, prefetcher)
        sums = multiply_tile(k, tile, dtype, loop, prefetch=True)
        saved = products + (position * sizes.products_stride + n * tile.width)
        for row, v in sums:
            saved.store(row * tile.width + v * tile.lanes, sums[row, v])

    for part, band in each_unit(k, [sizes.panels.parts, sizes.bands]):
        first = band * sizes.band
        count = k.min(sizes.band, sizes.patches - first)
        tiles, runs = (count + (tile.rows - 1)) // tile.rows, _tile_runs(style, count)
        for n in k.range(runs[-1][2]):  # The last patch is repeated to fill the last tile.
            patch = first + k.min(n, count - 1)
            _transform_patch(style, sizes, x, spare, patch, inputs + n * style.pitch)
        prefetcher = WeightPrefetcher(tile, dtype, tiles)
        for panel in k.range(*sizes.panels.bounds(part)):
            for position in k.range(positions):
                b = filters + (panel * positions + position) * panel_size
                prefetcher.restart(b + k.max(k.index(panel_size), 8192 // dtype.itemsize))
                for own_tile, start, stop in runs:
                    for n in k.range(start, stop if style.short_rows else count, own_tile.rows):
                        multiply(own_tile, position, n, b, prefetcher)
            channel = k.min(panel * tile.width, sizes.panels.channels - tile.width)
            for n in k.range(count):
                own = products + n * tile.width
                _store_patch(style, sizes, own, spare, results, first + n, channel)


class WeightStyle(NamedTuple):
    side: int
    tile: RegisterTile
    dtypes: tuple[np.dtype, ...]  # that a weight is cast through


class WeightSizes(NamedTuple):
    outputs: Number
    inputs: Number
    output_stride: Number
    input_stride: Number
    row_stride: Number
    column_stride: Number


def weight_kernel(k: KernelBuilder, style: WeightStyle, sizes: WeightSizes) -> None:
    """Transforms and packs a panel in each unit. It uses float64, to round each weight once."""
    access, tile = VectorAccess(style.dtypes[0], None), style.tile
    matrix = transforms.transforms(style.side).weight
    weight, packed = access.array(k, 0), k.array(1, style.dtypes[-1])
    strides = sizes.output_stride, sizes.input_stride, sizes.row_stride, sizes.column_stride
    panel_size = sizes.inputs * tile.width

    gathered = k.on_stack(weight.dtype, 9 * tile.lanes)

    def gather(output: Value, channel: Value) -> None:
        """It is a loop, because 144 strided loads in a row take LLVM long to compile."""
        for lane in k.range(tile.lanes):
            first = weight.plus_bytes(strided_offset(k, [output + lane, channel], strides[:2]))
            for i, j in np.ndindex(3, 3):
                tap = first.plus_bytes(strided_offset(k, [i, j], strides[2:])).scalar()
                (gathered + lane).store((3 * i + j) * tile.lanes, tap)

    def load(i: int, j: int) -> Value:
        taps = gathered.load((3 * i + j) * tile.lanes, tile.lanes)
        return cast_through(taps, *style.dtypes, float64)

    def transform(taps: Sequence[Value]) -> list[Value]:
        return [transforms.weighted_sum(row, taps) for row in matrix]

    for panel in k.range(k.begin, k.end):
        first = k.min(panel * tile.width, sizes.outputs - tile.width)
        for channel in k.range(sizes.inputs):
            for lane in k.range(0, tile.width, tile.lanes):
                gather(first + lane, channel)
                columns = [[load(i, j) for i in range(3)] for j in range(3)]
                at = panel * len(matrix) ** 2 * panel_size + channel * tile.width + lane
                place = packed + at
                for row in [transform(row) for row in zip(*map(transform, columns), strict=True)]:
                    for value in row:
                        place.store(0, value.convert(packed.dtype))
                        place += panel_size
