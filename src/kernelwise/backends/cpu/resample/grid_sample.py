"""The kernel for grid_sample.

A unit of work is a block of one image's points. Their taps' offsets and weights go into a table
once, and every channel is then sampled through that table.
"""

from __future__ import annotations

from functools import reduce
from itertools import product
from math import prod
from operator import and_, mul
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import loops
from kernelwise.backends.cpu.common.partial_vectors import by_length, partial_accesses
from kernelwise.backends.cpu.common.shares import shared_block
from kernelwise.backends.cpu.common.strided import VectorAccess
from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel, word_of
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths import arithmetic
from kernelwise.core.arrays.dtypes import boolean, float32, int32, int64, uint32, uint64
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.resampling import TAPS, tap_weights
from kernelwise.runtime.parameters import Dynamic, Number

_TABLE_ENTRIES = 1024  # of all taps together, so that the table stays in L1
_LEAST_CHANNELS = 16  # of a unit, which fills a table of its own


class _Style(NamedTuple):
    dtype: np.dtype
    mode: str
    padding: str
    aligned: bool
    taps: int  # of a point
    paired: bool  # the two taps along the last axis are loaded as one word

    @property
    def block(self) -> int:
        return min(256, _TABLE_ENTRIES // self.taps)


class _Sizes(NamedTuple):
    channels: Number
    channel_block: Number
    points: Number
    extents: Dynamic[tuple[Any, ...]]


class _Tap(NamedTuple):
    pixel: Value
    weight: Value
    counts: Value


def _taps_along(k: KernelBuilder, style: _Style, along: Value, extent: Value) -> list[_Tap]:
    length = extent.convert(style.dtype)
    at = (along + 1) / 2 * (length - 1) if style.aligned else ((along + 1) * length - 1) / 2
    if style.mode == "nearest":
        first, weights = arithmetic.rint(at), [k.constant(1, style.dtype, at.lanes)]
    else:
        first = arithmetic.floor(at)
        weights = tap_weights(style.mode, k.max(at - first, 0))
    taps = []
    for step, weight in enumerate(weights, start=-(style.mode == "cubic")):
        pixel, counts = first + step, k.constant(True, boolean, at.lanes)
        if style.padding == "zeros":
            counts = (pixel >= 0) & (pixel <= length - 1)
        elif style.padding == "reflection":
            period = k.max(2 * (length - int(style.aligned)), 1)
            pixel -= arithmetic.floor(pixel / period) * period
            pixel = k.min(pixel, period - int(not style.aligned) - pixel)
        # NaN becomes 0. The second bound is an integer, since a float may round the extent up.
        whole = k.min(k.max(pixel, 0), 2**31 - 128).convert(int32)
        taps.append(_Tap(k.min(whole, (extent - 1).convert(int32)), weight, counts))
    return taps


def _as_neighbours(k: KernelBuilder, taps: list[_Tap], extent: Value) -> list[_Tap]:
    """Restate two taps that are at most one pixel apart as a pixel and the one after it."""
    low = k.min(k.min(taps[0].pixel, taps[1].pixel), (extent - 2).convert(int32))
    result = []
    for second in (False, True):
        own = [tap.counts & (tap.pixel != low if second else tap.pixel == low) for tap in taps]
        a, b = (k.where(hit, tap.weight, 0) for hit, tap in zip(own, taps, strict=True))
        result.append(_Tap(low + int(second), a + b, own[0] | own[1]))
    return result


class _Table:
    """For each tap and point: an offset, a weight, and a mask that clears what is only padding."""

    def __init__(self, k: KernelBuilder, style: _Style) -> None:
        self._k, self._style, self._lanes = k, style, k.lanes(style.dtype)
        self._offsets, self._weights, self._masks = (
            k.on_stack(dtype, style.taps * style.block)
            for dtype in (uint32, style.dtype, word_of(style.dtype))
        )

    def fill(self, point: Value, coordinates: list[Value], extents: tuple[Value, ...]) -> None:
        k, style = self._k, self._style
        axes = [_taps_along(k, style, *pair) for pair in zip(coordinates, extents, strict=True)]
        if style.paired:
            axes[-1] = _as_neighbours(k, axes[-1], extents[-1])
        for number, taps in enumerate(product(*axes)):
            (offset, *pixels), weights, counts = zip(*taps, strict=True)
            for pixel, extent in zip(pixels, extents[1:], strict=True):
                offset = offset * extent.convert(int32) + pixel
            at = point + number * style.block
            self._offsets.store(at, offset.bits)
            self._weights.store(at, reduce(mul, weights))
            self._masks.store(at, -reduce(and_, counts).convert(self._masks.dtype))

    def _pixels(self, plane: Pointer, at: Value) -> list[Value]:
        k, lanes = self._k, self._lanes
        places = [plane + (self._offsets + at).scalar(n).convert(int64) for n in range(lanes)]
        if not self._style.paired:
            return [k.join([place.scalar() for place in places])]
        pairs = k.join([place.view(uint64).scalar() for place in places]).view(float32)
        return [pairs.shuffle(range(n, 2 * lanes, 2)) for n in range(2)]

    def sample(self, plane: Pointer, point: Value) -> Value:
        k, style = self._k, self._style
        total = k.variable(k.constant(-0.0, style.dtype, self._lanes))

        def add(tap: Index) -> None:
            for n, pixels in enumerate(self._pixels(plane, point + tap * style.block)):
                at = point + (tap + n) * style.block
                kept = (pixels.bits & self._masks.load(at)).view(style.dtype)
                total.value = k.fma(kept, self._weights.load(at), total.value)

        for tap in (range if style.taps <= 4 else k.range)(0, style.taps, 1 + style.paired):
            add(tap)
        return total.value


def _grid_sample(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    x, grid, out = (k.array(index, style.dtype) for index in range(3))
    (channels, channel_block, points, extents), size = sizes, style.dtype.itemsize
    table, lanes, rank = _Table(k, style), k.lanes(style.dtype), len(extents)

    def access(step: int, short: Value | None) -> VectorAccess:
        whole = VectorAccess(style.dtype, step)
        return whole if short is None else partial_accesses([whole], short)[0]

    blocks = [
        (channels + (channel_block - 1)) // channel_block,
        (points + (style.block - 1)) // style.block,
    ]
    for image, part, block in loops.each_unit(k, [k.end, *blocks]):
        start = block * style.block
        count = k.min(points - start, style.block)
        for point in k.range(0, count, lanes):
            place = grid + (image * points + start + point) * rank
            coordinates = [k.variable(k.constant(0, style.dtype, lanes)) for _ in extents]
            for short in by_length(k, count - point, lanes, may_be_short=True):
                for axis, variable in enumerate(reversed(coordinates)):
                    variable.value = access(rank, short).load(place + axis, rank * size, lanes)
            table.fill(point, [variable.value for variable in coordinates], extents)
        first = image * channels + part * channel_block
        for channel in k.range(first, k.min(first + channel_block, (image + 1) * channels)):
            plane, row = x + channel * prod(extents), out + (channel * points + start)
            for point in k.range(0, count, lanes):
                value = table.sample(plane, point)
                for short in by_length(k, count - point, lanes, may_be_short=True):
                    access(1, short).store(row + point, size, value)


@dense_kernel("grid_sample")
def simd_grid_sample(problem: Problem[None], plan: DensePlan) -> None:
    (x, grid), options = problem.inputs, problem.options
    (images, channels, *extents), points, mode = x.shape, prod(grid.shape[1:-1]), options["mode"]
    paired = mode == "linear" and x.dtype == float32 and extents[-1] > 1
    taps, aligned = TAPS[mode] ** len(extents), bool(options["align_corners"])
    style = _Style(x.dtype, mode, options["padding"], aligned, taps, paired)
    units = images * ceil_div(points, style.block)
    channel_block = shared_block(channels, units, plan.threads, _LEAST_CHANNELS, channels)
    sizes = _Sizes(channels, channel_block, points, tuple(extents))
    plan.launch(_grid_sample, style, sizes, units * ceil_div(channels, channel_block))
