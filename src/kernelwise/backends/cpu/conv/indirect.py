"""Convolution that reads a channels-last x where it lies.

A table gives the address of each pixel that a tile's windows see, or that of a row of zeros for
padding. So nothing is copied, and tiles run on over the ends of rows and images.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import loops, speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.loops import each_unit, grid, offset, unravelled
from kernelwise.backends.cpu.common.strided import Ending
from kernelwise.backends.cpu.conv import boxes
from kernelwise.backends.cpu.conv.boxes import Image, Window
from kernelwise.backends.cpu.conv.emit import store_tile
from kernelwise.backends.cpu.conv.phases import Phase, phases
from kernelwise.backends.cpu.conv.plan import (
    packing_cycles,
    plan_phases,
    shares_filters,
    storing_cycles,
    tile_fits,
    tile_for,
    weight_reader,
)
from kernelwise.backends.cpu.gemm import microkernel, pack
from kernelwise.backends.cpu.gemm.microkernel import (
    VECTOR_COUNTS,
    Lookahead,
    RegisterTile,
    each_panel,
)
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.shapes import Strides, reshaped_strides
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.system import hardware
from kernelwise.ops.convolutions import Convolution
from kernelwise.runtime.parameters import Dynamic, Number, Static

_UNITS_PER_THREAD = 4  # so that a thread that is held up can be helped
_KEPT_PIXELS_PAY = 16  # MobileNetV2 gained 4% at 2 and 8% from 16 on


class _Style(NamedTuple):
    tile: RegisterTile
    tail: int
    dtype: np.dtype
    windows: tuple[Window, ...] | None  # None if each output sees the pixel of the same number
    ending: Ending


class _Run(NamedTuple):
    """An array's strides, with the pixels of an image, or of the whole batch, as one axis."""

    image: Any
    channel: Any
    pixel: Any


class _Sizes(NamedTuple):
    groups: Number
    group: Number  # bytes from one to the next in x
    inputs: Number  # channels in a group, as are the next
    outputs: Number
    panels: Number
    parts: Number  # that the panels are shared out in
    part: Number
    resident: Number  # panels that stay in the cache together
    images: Number
    pixels: Number  # of each
    spans: Number
    span: Number
    x: Dynamic[tuple[Any, ...]]  # a `_Run`, or with windows the batch and spatial strides
    results: Dynamic[tuple[_Run, ...]]
    slides: Dynamic[tuple[tuple[Any, ...], ...]]  # extents, outs and befores


def _fill_table(
    style: _Style, sizes: _Sizes, table: Pointer, pixel: Value, start: Value, zeros: Value
) -> None:
    """For each tap and row, the bytes from x to its pixel."""
    k, (extents, outs, befores), rows = table.k, sizes.slides, style.tile.rows
    assert style.windows is not None
    for row in k.range(rows):
        image, *place = unravelled(pixel + row, outs)
        corner = [
            at * w.stride - before
            for at, w, before in zip(place, style.windows, befores, strict=True)
        ]
        number = k.variable(row)
        for tap in grid(k, [window.size for window in style.windows]):
            seen = [
                at + t * w.dilation for at, t, w in zip(corner, tap, style.windows, strict=True)
            ]
            first, second, third = (
                at.bits < k.index(n).bits for at, n in zip(seen, extents, strict=True)
            )
            there = start + offset(k, [image, *seen], sizes.x)
            table.store(number.value, k.where(first & second & third, there, zeros))
            number.value += rows


def _kernel(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    tile, x = style.tile, k.array(0, style.dtype)
    results = [access.array(k, 1 + i) for i, access in enumerate(style.ending.arrays)]
    filters, zeros = (k.array(len(results) + i, style.dtype) for i in (1, 2))
    table = k.array(len(results) + 3, int64)
    taps = prod(window.size for window in style.windows or ())
    panel_size = sizes.inputs * (taps * tile.width)

    counts = [sizes.groups, sizes.parts, sizes.images, sizes.spans]
    for group, part, image, span in each_unit(k, counts):
        start = image * sizes.x[0] + group * sizes.group
        begin, stop = span * sizes.span, k.min((part + 1) * sizes.part, sizes.panels)
        end = k.min(begin + sizes.span, sizes.pixels)
        ahead = Lookahead.over(tile, style.dtype, (end - begin + (tile.rows - 1)) // tile.rows)
        for first in k.range(part * sizes.part, stop, sizes.resident):
            last = k.min(first + sizes.resident, stop)
            ahead.restart(filters + (group * sizes.panels + last) * panel_size)
            for nominal in k.range(begin, end, tile.rows):
                pixel = k.min(nominal, sizes.pixels - tile.rows)
                if style.windows:
                    _fill_table(style, sizes, table, pixel, start, zeros.address - x.address)
                if not style.windows:
                    lying = [start + (pixel + row) * sizes.x[2] for row in range(tile.rows)]
                for panel, own in each_panel(tile, style.tail, first, last, sizes.panels):
                    skipped = tile.width - own.width
                    channel = k.min(panel * tile.width + skipped, sizes.outputs - own.width)
                    line = filters + ((group * sizes.panels + panel) * panel_size + skipped)
                    sums = k.accumulators(own.rows, own.vectors, style.dtype, own.lanes)
                    for tap in k.range(taps):
                        if style.windows:
                            lying = [
                                table.scalar(tap * tile.rows + row) for row in range(tile.rows)
                            ]
                        b = line + tap * (sizes.inputs * tile.width)
                        a = [*map(x.plus_bytes, lying)]
                        microkernel.multiply_run(own, sums, a, b, tile.width, sizes.inputs, ahead)
                    rows = [
                        loops.moved(results, [image, 0, pixel + row], sizes.results)
                        for row in range(tile.rows)
                    ]
                    strides = [run.channel for run in sizes.results]
                    at = group * sizes.outputs, channel
                    store_tile(style.ending, own, sums, rows, strides, at, False)


@lru_cache(maxsize=1024)
def _runs(image: Image, arrays: Sequence[Strides], whole_batch: bool) -> list[_Run] | None:
    """None unless the pixels of every array are evenly spaced."""
    outs, runs = tuple([slide.out for slide in image.slides]), []
    for batch, channel, *spatial in arrays:
        shape, strides = (
            ((image.batch, *outs), (batch, *spatial)) if whole_batch else (outs, tuple(spatial))
        )
        if (flat := reshaped_strides(shape, strides, (prod(shape),))) is None:
            return None
        runs.append(_Run(batch, channel, flat[0] or Static(0)))
    return runs


def _layout(detail: Convolution, phase: Phase, vectors: int, threads: int) -> tuple[_Style, _Sizes]:
    image, dtype, room = phase.image, detail.epilogue.accumulator, hardware.host().l2_bytes // 3
    whole_batch = _runs(image, image.strides[1:], True) is not None
    results = _runs(image, image.strides[1:], whole_batch)
    assert results is not None
    images, pixels = (1, image.batch * image.pixels) if whole_batch else (image.batch, image.pixels)
    pointwise = all(
        s.window == 1 == s.stride and not s.before and s.out <= s.extent for s in image.slides
    )
    flat = _runs(image, image.strides[:1], whole_batch) if pointwise else None
    tile = tile_for(detail, vectors, pixels)
    windows = None if flat else boxes.windows_of(image)
    style = _Style(
        tile,
        tile.tail(detail.outputs),
        dtype,
        windows,
        image.ending(detail.epilogue.expr),
    )

    panels, tiles = ceil_div(detail.outputs, tile.width), ceil_div(pixels, tile.rows)
    by_filters = shares_filters(detail, images * pixels, tile.width, threads)
    if detail.weight is not None and tiles >= _UNITS_PER_THREAD * threads:
        # In a graph, a thread that keeps its pixels finds what the step before left in its cache.
        activations = images * pixels * (detail.inputs + detail.outputs)
        by_filters &= detail.outputs * detail.depth * threads > _KEPT_PIXELS_PAY * activations
    shares = 1 if threads == 1 else ceil_div(threads * _UNITS_PER_THREAD, images * detail.groups)
    part = ceil_div(panels, shares if by_filters else 1)
    resident = max(1, room // (detail.depth * tile.width * dtype.itemsize))
    # If the filters do not fit the cache, each span fetches them all again.
    fitting = max(room // (detail.inputs * dtype.itemsize * tile.rows), 16)
    spans = ceil_div(tiles, fitting)
    if not by_filters:
        spans = max(ceil_div(spans, threads) * threads, shares if resident >= panels else 1)
    span = ceil_div(tiles, spans) * tile.rows
    extents, outs, _, _, _, befores, _ = zip(*image.slides, strict=True)
    return style, _Sizes(
        detail.groups,
        detail.inputs * image.strides[0][1],
        boxes.input_channels(detail.inputs, image),
        detail.outputs,
        panels,
        ceil_div(panels, part),
        part,
        resident,
        images,
        pixels,
        ceil_div(pixels, span),
        span,
        flat[0] if flat else (image.strides[0][0], *image.strides[0][2:]),
        tuple(results),
        () if flat else (extents, outs, befores),
    )


def _seconds_of(detail: Convolution, phase: Phase, style: _Style, sizes: _Sizes) -> float:
    tile, depth = style.tile, prod(extent for extent, _ in phase.depth)
    tiles, taps = tile.tiles_down(sizes.pixels), depth // detail.inputs
    cycles = tile.panel_cycles(sizes.pixels, detail.outputs) * depth
    cycles *= speeds.crowding(depth * tile.width * style.dtype.itemsize)
    cycles += tiles * sizes.panels * (8 + 5 * taps + storing_cycles(tile, style.ending))
    if style.windows:
        cycles += tiles * ceil_div(sizes.panels, sizes.resident) * tile.rows * (30 + 4 * taps)
    packing = packing_cycles(detail, depth)
    return speeds.roofline(detail.groups * (cycles * sizes.images + packing), 0)


def _seconds(problem: Problem, vectors: int) -> float:
    detail, (phase,) = problem.detail, phases(problem)
    return _seconds_of(detail, phase, *_layout(detail, phase, vectors, 1))


def _fits(problem: Problem, vectors: int) -> object:
    if not (answer := tile_fits(problem, vectors)):
        return answer
    if not problem.output.size or not problem.detail.inputs:
        return Unsupported("there is nothing to sum")
    (phase,) = phases(problem)
    image = phase.image
    if not image.has_contiguous_channels(
        problem.detail.inputs, problem.detail.epilogue.accumulator
    ):
        return Unsupported("x does not have adjacent channels of the dtype that is summed")
    even = not any(image.blocks) and _runs(image, image.strides[1:], False) is not None
    return even or Unsupported("the result's pixels are not evenly spaced")


@cpu_kernel(
    ("conv",), supports=_fits, cost=_seconds, candidates=[{"vectors": n} for n in VECTOR_COUNTS]
)
def simd_indirect(problem: Problem, threads: int, vectors: int) -> Plan:
    detail: Convolution = problem.detail
    zeros = np.zeros(detail.inputs, detail.epilogue.accumulator)

    def make(phase: Phase, packed: tuple[int, int]) -> tuple[Launch, Sequence[Launch], int]:
        style, sizes = _layout(detail, phase, vectors, threads)
        units = sizes.groups * sizes.parts * sizes.images * sizes.spans
        places = [*phase.image.places, packed, (packed[0] + 1, 0)]
        table = style.tile.rows * detail.depth // detail.inputs * 8 if style.windows else 0
        seconds = _seconds_of(detail, phase, style, sizes)
        launch = make_launch(_kernel, style, sizes, places, units, seconds, threads, table)
        (channels, *window), read = phase.depth, weight_reader(problem)
        depth = (*window, channels)
        return launch, *pack.packing(read, *phase[1:4], depth, style.tile.width, packed[1], threads)

    launches, extras = plan_phases(problem, make)
    return Plan(launches, (*extras, zeros))
