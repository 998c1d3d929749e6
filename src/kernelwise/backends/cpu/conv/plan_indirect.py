"""The indirect convolution kernel: how it divides filters and pixels, and its launch."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.shares import UNITS_PER_THREAD, cuts_for
from kernelwise.backends.cpu.conv import cost, filters
from kernelwise.backends.cpu.conv import emit_indirect as emit
from kernelwise.backends.cpu.conv.boxes import l2_share
from kernelwise.backends.cpu.conv.emit import Panels
from kernelwise.backends.cpu.conv.geometry import Geometry, ImageStrides
from kernelwise.backends.cpu.conv.phases import Phase, phases, pin_channels
from kernelwise.backends.cpu.conv.staging import channel_parameter
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.core.arrays.integers import ceil_div, floor_power_of_two
from kernelwise.core.arrays.sizes import (
    always_equal,
    at_least,
    example,
    is_symbolic,
    maximum,
    same,
    typical,
    where,
)
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.runtime.parameters import Static

_MOST_DOTS = 4  # outputs in a tile whose vectors run along the inputs
_CACHED_PIXELS_WEIGHT = 16  # MobileNetV2 gained 4% at 2 and 8% from 16 on.


class _Choice(NamedTuple):
    style: emit.IndirectStyle
    whole_batch: bool  # The pixels of all the images are one axis.
    filter_shares: int
    resident: int
    span: int


def _flat_strides(
    geometry: Geometry, own: ImageStrides, whole_batch: bool, equal: Callable[..., bool] = same
) -> emit.FlatStrides | None:
    """It is None if the array's pixels are not evenly spaced. A symbolic extent may be 1 or not."""
    shape = (geometry.batch if whole_batch else 1, *(slide.out for slide in geometry.window_axes))
    axes = zip(shape, (own.image, *own.spatial), strict=True)
    moving = [(n, stride) for n, stride in axes if not always_equal(n, 1)]
    if not all(equal(outer, n * inner) for (_, outer), (n, inner) in pairwise(moving)):
        return None
    return emit.FlatStrides(*own[:2], (moving and moving[-1][1]) or Static(0))


def _flat_results(geometry: Geometry, whole_batch: bool) -> tuple[emit.FlatStrides, ...] | None:
    found = [_flat_strides(geometry, own, whole_batch) for own in geometry.strides[1:]]
    return tuple(filter(None, found)) if all(found) else None


def _pointwise_stride(geometry: Geometry, whole_batch: bool) -> int | Static | None:
    """x's stride between pixels, if each output reads just the pixel of the same number."""
    pointwise = all(
        s.window == 1 == s.stride
        and always_equal(s.before, 0)
        and (always_equal(s.after, 0) or always_equal(s.out, s.extent))
        for s in geometry.window_axes
    )
    flat = pointwise and _flat_strides(geometry, geometry.strides[0], whole_batch, always_equal)
    return flat.pixel if flat else None


def _images_and_pixels(geometry: Geometry, whole_batch: bool) -> tuple[int, int]:
    batch, pixels = geometry.batch, geometry.pixels
    return (1, batch * pixels) if whole_batch else (batch, pixels)


def _dot_tile(detail: Convolution, pixels: int) -> RegisterTile:
    """Each lane has a vector of sums. Registers also hold the shorter side, and one more."""
    outputs, registers = min(_MOST_DOTS, floor_power_of_two(detail.outputs)), target().isa.registers
    outputs = min(outputs, _lanes(detail))
    spare = 1 + (not target().isa.fma)
    rows = max(n for n in range(1, 9) if n * outputs + min(n, outputs) + spare <= registers)
    return RegisterTile(min(rows, typical(pixels, filters.MANY_PIXELS)), 1, outputs)


def _lanes(detail: Convolution) -> int:
    return target().isa.vector_bytes // detail.epilogue.accumulator.itemsize


def _choose(detail: Convolution, geometry: Geometry, vectors: int | str, threads: int) -> _Choice:
    dtype, room = detail.epilogue.accumulator, l2_share(3)
    whole_batch = bool(_flat_results(geometry, True))
    images, pixels = _images_and_pixels(geometry, whole_batch)
    windows = geometry.windows if _pointwise_stride(geometry, whole_batch) is None else ()
    dots = isinstance(vectors, str)
    tile = (
        _dot_tile(detail, pixels)
        if isinstance(vectors, str)
        else filters.choose_tile(detail, vectors, pixels)
    )
    epilogue = geometry.epilogue_store(detail.epilogue.expr)
    tail = tile.tail(detail.outputs)
    style = emit.IndirectStyle(tile, tail, dtype, windows, epilogue, is_symbolic(pixels), dots)

    panels, tiles = ceil_div(detail.outputs, tile.width), ceil_div(pixels, tile.rows)
    by_filters = filters.threads_split_filters(detail, images * pixels, tile.width, threads)
    if detail.weight is not None and not always_equal(by_filters, 0):
        # In a graph, a thread that keeps its pixels finds what the step before left in its cache.
        activations = images * pixels * (detail.inputs + detail.outputs)
        keeps = at_least(
            _CACHED_PIXELS_WEIGHT * activations, detail.outputs * detail.depth * threads
        )
        by_filters *= 1 - keeps * at_least(tiles, UNITS_PER_THREAD * threads)
    shares = 1 if threads == 1 else ceil_div(threads * UNITS_PER_THREAD, images * detail.groups)
    resident = max(1, room // (detail.depth * tile.width * dtype.itemsize))
    # If the filters do not fit the cache, each span fetches them all again.
    spans = ceil_div(tiles, max(room // (detail.inputs * dtype.itemsize * tile.rows), 16))
    shared = maximum(ceil_div(spans, threads) * threads, shares if resident >= panels else 1)
    span, shares = ceil_div(tiles, where(by_filters, spans, shared)), where(by_filters, shares, 1)
    if threads > 2:  # Neither the pixels nor the filters alone may give enough pieces.
        others = images * detail.groups * Panels.of(detail.outputs, tile.width, shares).parts
        span = ceil_div(span, cuts_for(others * ceil_div(tiles, span), threads))
        shares *= cuts_for(others * ceil_div(tiles, span), threads)
    return _Choice(style, whole_batch, shares, resident, span * tile.rows)


def _bind(detail: Convolution, geometry: Geometry, choice: _Choice) -> emit.IndirectSizes:
    x, results = geometry.strides[0], _flat_results(geometry, choice.whole_batch)
    assert results
    images, pixels = _images_and_pixels(geometry, choice.whole_batch)
    extents, outs, _, _, _, pads, _ = zip(*geometry.window_axes, strict=True)
    table = emit.TableSizes(x.spatial, extents, outs, pads) if choice.style.windows else None
    return emit.IndirectSizes(
        detail.groups,
        detail.inputs * x.channel,
        channel_parameter(detail.inputs, geometry),
        Panels.of(detail.outputs, choice.style.tile.width, choice.filter_shares),
        choice.resident,
        images,
        pixels,
        ceil_div(pixels, choice.span),
        choice.span,
        x.image,
        _pointwise_stride(geometry, choice.whole_batch),
        table,
        results,
    )


def _seconds(problem: Problem[Convolution], vectors: int | str) -> float:
    detail, geometry = problem.detail, phases(problem)[0].geometry
    choice = _choose(detail, geometry, vectors, 1)
    return cost.indirect_seconds(detail, choice.style, _bind(detail, geometry, choice))


def _supports(problem: Problem[Convolution], vectors: int | str) -> object:
    if not (answer := filters.tile_fits(problem, 2 if isinstance(vectors, str) else vectors)):
        return answer
    if (
        vectors == "inputs"
        and not problem.detail.outputs // 2 < _lanes(problem.detail) <= problem.detail.inputs
    ):
        return Unsupported("a group's outputs fill two vectors, or its inputs do not fill one")
    if not problem.output.size or not problem.detail.inputs:
        return Unsupported("there is nothing to sum")
    detail, geometry = problem.detail, phases(problem)[0].geometry
    if not geometry.has_contiguous_channels(detail.inputs, detail.epilogue.accumulator):
        return Unsupported("x does not have adjacent channels of the dtype that is summed")
    even = not any(geometry.blocks) and bool(_flat_results(geometry, False))
    return even or Unsupported("the result's pixels are not evenly spaced")


@cpu_kernel(
    ("conv",),
    supports=_supports,
    cost=_seconds,
    candidates=[*filters.TILE_CANDIDATES, {"vectors": "inputs"}],
)
def simd_indirect(problem: Problem[Convolution], threads: int, vectors: int | str) -> Plan:
    detail = pin_channels(problem.detail)

    def make(phase: Phase, packed: tuple[int, int]) -> filters.PhaseLaunches:
        choice = _choose(detail, phase.geometry, vectors, threads)
        style, sizes = choice.style, _bind(detail, phase.geometry, choice)
        units = sizes.groups * sizes.panels.parts * sizes.images * sizes.spans
        places = [*phase.geometry.places, packed, (packed[0] + 1, 0)]
        table = style.table_pitch * detail.depth // detail.inputs * 8 if style.windows else 0
        kernel, seconds = emit.indirect_kernel, cost.indirect_seconds(detail, style, example(sizes))
        launch = make_launch(kernel, style, sizes, places, units, seconds, threads, table)
        channels, *window = phase.weights.depth
        weights, width = phase.weights._replace(depth=(*window, channels)), style.tile.width
        if style.dots:
            weights = weights._replace(columns=channels, depth=(weights.columns, *window))
            width = channels.extent
        return launch, filters.pack_filters(problem, weights, width, packed[1], threads)

    return filters.plan_phases(problem, make, np.zeros(detail.inputs, detail.epilogue.accumulator))
