"""Kernel code for Winograd convolution. A patch is the inputs that one square of outputs sees.

A unit transforms its patches into scratch, one matrix for each position in a patch. Then, a panel
of filters at a time, it multiplies each matrix by that position's weights, and transforms the
products into outputs while they are in the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import each_unit, moved, offset, overlapping, unravelled
from kernelwise.backends.cpu.common.strided import Access, Ending, converted
from kernelwise.backends.cpu.conv.boxes import Boxes, Staging
from kernelwise.backends.cpu.gemm.microkernel import Lookahead, RegisterTile, multiply_run
from kernelwise.backends.cpu.winograd import transforms as maths
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.dtypes import float64
from kernelwise.runtime.parameters import Dynamic, Number


class WinogradStyle(NamedTuple):
    side: int
    tile: RegisterTile
    staging: Staging  # of a patch that has padding, or of any if x is not `direct`
    direct: bool
    lanes: int  # of x's channels
    pitch: int  # elements from one transformed patch to the next
    ending: Ending

    @property
    def span(self) -> int:
        return self.side + 2


class WinogradSizes(NamedTuple):
    boxes: Boxes  # one for each patch
    patches: Number
    bands: Number
    band: Number  # patches in a unit
    inputs: Number
    outputs: Number
    panels: Number
    parts: Number
    part: Number  # panels in a unit
    matrix: Number  # elements from one position's inputs to the next's
    products: Number  # the same for the products


def _both_ways(
    transform: Callable[[Sequence[Value]], list[Value]], columns: Any
) -> list[list[Value]]:
    return [transform(row) for row in zip(*map(transform, columns), strict=True)]


def _corner(style: WinogradStyle, sizes: WinogradSizes, patch: Value) -> list[Value]:
    """Its image, plane, row and column in the output."""
    image, plane, row, column = unravelled(patch, sizes.boxes.counts)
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
    (image, *origin), (per_image, _, *strides) = _corner(style, sizes, patch), boxes.strides[0]
    source, itemsize = x.plus_bytes(image * per_image), staged.dtype.itemsize
    start, across = staged, k.index(staging.pitch * itemsize)
    down = across * span
    if style.direct:
        first = [at - before for at, before in zip(origin, boxes.befores, strict=True)]
        rows, columns = (
            (at >= 0) & (at + span <= n) for at, n in zip(first[1:], boxes.extents[1:], strict=True)
        )
        inside = rows & columns & (first[0].bits < boxes.extents[0].bits)
        with k.when(~inside):
            staging.stage(source, k.index(0), staged, boxes, origin)
        there = source.address + offset(k, first, strides) - staged.address
        start = staged.plus_bytes(k.where(inside, there, 0))
        down, across = k.where(inside, strides[1], down), k.where(inside, strides[2], across)
    else:
        staging.stage(source, k.index(0), staged, boxes, origin)
    for channel in overlapping(k, staging.channels, style.lanes):
        columns = (
            [
                (start + channel).plus_bytes(across * j + down * i).load(0, style.lanes)
                for i in range(span)
            ]
            for j in range(span)
        )
        place = to + channel
        for row in zip(*map(maths.transformed_inputs, columns), strict=True):
            for value in maths.transformed_inputs(row):
                place.store(0, value)
                place += sizes.matrix


def _store_patch(
    style: WinogradStyle,
    sizes: WinogradSizes,
    products: Pointer,
    halfway: Pointer,
    results: Sequence[Pointer],
    patch: Value,
    channel: Value,
) -> None:
    """Outputs past the edge are left out: an overlap would have two roundings race for a place."""
    k, (_, *strides), span, lanes = patch.k, sizes.boxes.strides, style.span, style.tile.lanes
    (image, plane, top, left), lane_strides = _corner(style, sizes, patch), [s[1] for s in strides]
    corners = moved(results, [image, 0, plane, top, left], strides)
    width = sizes.boxes.outs[2] - left
    for lane in k.range(0, style.tile.width, lanes):
        for j in range(span):
            column = [
                products.load(sizes.products * (i * span + j) + lane, lanes) for i in range(span)
            ]
            for i, value in enumerate(maths.outputs_from(column)):
                halfway.store((i * span + j) * lanes, value)
        start = style.ending.advanced(corners, lane_strides, channel + lane)
        for down in k.range(k.min(sizes.boxes.outs[1] - top, style.side)):
            row = [halfway.load((down * span + j) * lanes, lanes) for j in range(span)]
            for j, value in enumerate(maths.outputs_from(row)):
                with k.when(width > j):
                    style.ending.store(
                        value, moved(start, [down, j], [s[3:] for s in strides]), lane_strides
                    )


def winograd_kernel(k: KernelBuilder, style: WinogradStyle, sizes: WinogradSizes) -> None:
    style = style._replace(staging=style.staging._replace(channels=sizes.inputs))
    tile, staging, positions = style.tile, style.staging, style.span**2
    x, dtype = k.array(0, carrier(staging.copying.dtypes[0])), staging.copying.dtypes[-1]
    results = [access.array(k, 1 + i) for i, access in enumerate(style.ending.arrays)]
    filters, inputs = (k.array(len(results) + i, dtype) for i in (1, 2))
    products = inputs + sizes.matrix * positions
    spare = products + sizes.products * positions
    panel_size = staging.channels * tile.width

    for part, band in each_unit(k, [sizes.parts, sizes.bands]):
        first = band * sizes.band
        count = k.min(sizes.band, sizes.patches - first)
        tiles = (count + (tile.rows - 1)) // tile.rows
        for n in k.range(tiles * tile.rows):  # the last patch fills up the last tile
            _transform_patch(
                style, sizes, x, spare, first + k.min(n, count - 1), inputs + n * style.pitch
            )
        ahead = Lookahead.over(tile, dtype, tiles)
        for panel in k.range(part * sizes.part, k.min((part + 1) * sizes.part, sizes.panels)):
            for position in k.range(positions):
                line = filters + (panel * positions + position) * panel_size
                ahead.restart(line + k.max(k.index(panel_size), 8192 // dtype.itemsize))
                for n in k.range(0, count, tile.rows):
                    sums = k.accumulators(tile.rows, tile.vectors, dtype, tile.lanes)
                    a = inputs + (position * sizes.matrix + n * style.pitch)
                    rows = [a + row * style.pitch for row in range(tile.rows)]
                    multiply_run(tile, sums, rows, line, tile.width, staging.channels, ahead)
                    kept = products + (position * sizes.products + n * tile.width)
                    for row, v in sums:
                        kept.store(row * tile.width + v * tile.lanes, sums[row, v])
            channel = k.min(panel * tile.width, sizes.outputs - tile.width)
            for n in k.range(count):
                _store_patch(
                    style, sizes, products + n * tile.width, spare, results, first + n, channel
                )


class WeightStyle(NamedTuple):
    side: int
    tile: RegisterTile
    dtypes: tuple[np.dtype, ...]  # that a weight is cast through


class WeightSizes(NamedTuple):
    outputs: Number
    inputs: Number
    strides: Dynamic[tuple[Any, ...]]  # over the outputs, the inputs, the rows and the columns


def weight_kernel(k: KernelBuilder, style: WeightStyle, sizes: WeightSizes) -> None:
    """A unit for each panel. It computes in float64, so each weight is rounded once."""
    access, tile, matrix = (
        Access(style.dtypes[0], None),
        style.tile,
        maths.transforms(style.side).weight,
    )
    weight, packed = access.array(k, 0), k.array(1, style.dtypes[-1])
    panel_size = sizes.inputs * tile.width

    def transform(taps: Sequence[Value]) -> list[Value]:
        return [maths.combined(row, taps) for row in matrix]

    for panel in k.range(k.begin, k.end):
        first = k.min(panel * tile.width, sizes.outputs - tile.width)
        for channel in k.range(sizes.inputs):
            for lane in k.range(0, tile.width, tile.lanes):
                places = [
                    [
                        weight.plus_bytes(offset(k, [first + lane, channel, i, j], sizes.strides))
                        for i in range(3)
                    ]
                    for j in range(3)
                ]
                columns = [
                    [
                        converted(
                            access.load(at, sizes.strides[0], tile.lanes), *style.dtypes, float64
                        )
                        for at in column
                    ]
                    for column in places
                ]
                place = packed + (
                    panel * len(matrix) ** 2 * panel_size + channel * tile.width + lane
                )
                for row in _both_ways(transform, columns):
                    for value in row:
                        place.store(0, value.convert(packed.dtype))
                        place += panel_size
