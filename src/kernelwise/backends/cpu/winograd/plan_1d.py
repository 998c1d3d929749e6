"""Winograd convolution along one axis, for any window and dilation, with constant weights."""

from functools import partial
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, supports_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.shares import bands_and_shares
from kernelwise.backends.cpu.conv.boxes import l2_share
from kernelwise.backends.cpu.conv.emit import Panels
from kernelwise.backends.cpu.conv.emit_indirect import FlatStrides
from kernelwise.backends.cpu.conv.filters import OPS
from kernelwise.backends.cpu.conv.phases import Phase, phases, pin_channels
from kernelwise.backends.cpu.conv.staging import padded_pitch
from kernelwise.backends.cpu.gemm.pack import Weights, packed_once
from kernelwise.backends.cpu.gemm.tiles import UNROLL
from kernelwise.backends.cpu.winograd import cost
from kernelwise.backends.cpu.winograd.emit_1d import LineSizes, LineStyle, line_kernel
from kernelwise.backends.cpu.winograd.plan import (
    MAX_WEIGHT_BYTES,
    odd_lines,
    packed_tile,
    suits_winograd,
)
from kernelwise.backends.cpu.winograd.transforms import transforms
from kernelwise.core.arrays.integers import ceil_div, floor_power_of_two
from kernelwise.core.arrays.sizes import always_equal, at_least, example, is_symbolic, where
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan, allocator
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.runtime.parameters import Static

_POINTS = (6, 8, 10)
_MIN_BAND = 24  # patches, which are enough to pay for fetching all the weights


def _side_and_segments(points: int, window: int) -> tuple[int, int]:
    """The cut of the window with the fewest products. Its segments must leave no tap out."""
    whole, side = points + 1 - window, points // 2
    segments = ceil_div(window - 1, side)
    return (whole, 1) if whole * segments >= side else (side, segments)


def _bind(
    detail: Convolution, phase: Phase, points: int, threads: int
) -> tuple[LineStyle, LineSizes]:
    geometry, dtype, isa = phase.geometry, detail.epilogue.accumulator, target().isa
    slide, size = geometry.window_axes[2], dtype.itemsize
    side, segments = _side_and_segments(points, slide.window)
    tile = packed_tile(detail, _MIN_BAND)
    lanes = min(isa.vector_bytes // size, floor_power_of_two(detail.inputs))
    epilogue = geometry.epilogue_store(detail.epilogue.expr)
    style = LineStyle(points, side, tile, dtype, lanes, detail.inputs % UNROLL == 0, epilogue)

    patches = ceil_div(slide.out, side * slide.dilation) * slide.dilation
    pitch, halo = padded_pitch(detail.inputs, size), (segments - 1) * slide.dilation
    # Weights that do not stay in the cache are fetched for each band, so bands grow with them.
    weights = points * segments * detail.inputs * detail.outputs * size
    room = min(max(weights // 2, l2_share(16)), 2 * l2_share(1))
    most = max(_MIN_BAND, 4 * halo, min(4 * _MIN_BAND, room // (points * pitch * size)))
    # Threads divide the patches, or the filters if each would get too few patches to pay for them.
    bands, enough = ceil_div(patches, most), at_least(patches, threads * most // 2)
    panels, each = ceil_div(detail.outputs, tile.width), ceil_div(threads, geometry.batch)
    few, shares = bands_and_shares(bands, ceil_div(patches, max(tile.rows, 2 * halo)), panels, each)
    bands, shares = where(enough, ceil_div(bands, threads) * threads, few), where(enough, 1, shares)
    band = ceil_div(patches, bands * tile.rows) * tile.rows
    x, *results = (FlatStrides(s.image, s.channel, s.column) for s in geometry.strides)
    # An epilogue operand such as a bias gets a compiled-in zero stride, so a patch reads it once.
    results = [
        s if is_symbolic(s.pixel) or s.pixel else s._replace(pixel=Static(0)) for s in results
    ]
    return style, LineSizes(
        geometry.batch,
        slide.extent,
        slide.out,
        slide.before,
        slide.dilation,
        segments,
        patches,
        ceil_div(patches, band),
        band,
        detail.inputs,
        Panels.of(detail.outputs, tile.width, shares),
        pitch,
        odd_lines((band + halo) * pitch, size),
        odd_lines(band * tile.width, size),
        x,
        tuple(results),
        0
        if detail.transposed
        else ceil_div(tile.rows * side * tile.width * size, points * speeds.CACHE_LINE),
    )


def _transformed(detail: Convolution, weights: Weights, style: LineStyle, count: int) -> np.ndarray:
    """In the order panel, point, segment, input, output. float64 rounds each weight only once."""
    (outputs, (inputs, *_, taps), _, start), width = weights, style.tile.width
    assert detail.weight is not None
    shape, strides = zip(taps, inputs, outputs, strict=True)
    weight = as_strided(as_strided(detail.weight, (2,), (start,))[1:], shape, strides)
    # Each segment's first tap is the last of the one before, which leaves it out.
    own = transforms(style.side, style.points + 1 - style.side).weight
    matrix = np.zeros((style.points, count, (count - 1) * style.side + own.shape[1]))
    for segment, at in enumerate(range(0, count * style.side, style.side)):
        used = own.shape[1] if segment == count - 1 else style.side
        matrix[:, segment, at : at + used] = own[:, :used]
    matrix = matrix.reshape(style.points * count, -1)[:, : taps.extent]
    columns = [min(at, outputs.extent - width) for at in range(0, outputs.extent, width)]
    shape = (len(columns), len(matrix), inputs.extent * width)
    packed: np.ndarray = allocator(Operand(style.dtype, shape))()
    for panel, at in zip(packed, columns, strict=True):
        part = weight[..., at : at + width].astype(detail.dtype).astype(np.float64, order="C")
        with np.errstate(all="ignore"):
            panel[...] = np.einsum("pt,tn->pn", matrix, part.reshape(taps.extent, -1))
    return packed


def _phase_seconds(detail: Convolution, phase: Phase, points: int) -> float:
    return cost.line_seconds(*_bind(detail, example(phase), points, 1))


def _seconds(problem: Problem[Convolution], points: int) -> float:
    return sum(_phase_seconds(problem.detail, phase, points) for phase in phases(problem))


def _supports(problem: Problem[Convolution], points: int) -> object:
    if not (answer := supports_dtypes(problem)):
        return answer
    detail = problem.detail
    *others, slide = detail.window_axes
    flat = all(s.window == 1 and always_equal(s.extent + s.out, 2) for s in others)
    flat = flat and all(always_equal(s.before, 0) for s in others)
    if not flat or detail.groups > 1 or (slide.stride > 1 and not detail.transposed):
        return Unsupported(
            "it takes one spatial axis, with no groups, and no stride unless transposed"
        )
    if not (answer := suits_winograd(problem)):
        return answer
    geometry, dtype = phases(problem)[0].geometry, detail.epilogue.accumulator
    if not geometry.has_contiguous_channels(detail.inputs, dtype) or any(geometry.blocks):
        return Unsupported("x does not have adjacent channels of the dtype that is summed")
    windows = [phase.geometry.window_axes[2].window for phase in phases(problem)]
    if min(windows) < 2:
        return Unsupported("some outputs read fewer than two inputs")
    segments = sum(_side_and_segments(points, window)[1] for window in windows)
    packed = prod((points, segments, detail.inputs, detail.outputs, dtype.itemsize))
    small = points == min(_POINTS) or packed <= MAX_WEIGHT_BYTES
    return small or Unsupported("its weights would take too much memory")


@cpu_kernel(OPS, supports=_supports, cost=_seconds, candidates=[{"points": n} for n in _POINTS])
def simd_winograd(problem: Problem[Convolution], threads: int, points: int) -> Plan:
    """A transposed convolution has a launch for each phase."""
    detail, slot = pin_channels(problem.detail), len(problem.inputs) + 1
    assert detail.weight is not None
    launches, extras = [], [np.zeros(detail.inputs, detail.epilogue.accumulator)]
    for phase in phases(problem):
        style, sizes = _bind(detail, phase, points, threads)
        places = [*phase.geometry.places, (slot + len(extras), 0), (slot, 0)]
        units = sizes.panels.parts * sizes.images * sizes.bands
        scratch = points * (sizes.inputs_stride + sizes.products_stride) * style.dtype.itemsize
        seconds = _phase_seconds(detail, phase, points)
        launches.append(
            make_launch(line_kernel, style, sizes, places, units, seconds, threads, scratch)
        )
        recipe = points, phase.weights, style.tile.width, detail.dtype
        make = partial(_transformed, detail, phase.weights, style, sizes.segments)
        extras.append(packed_once(problem, style.dtype, recipe, make))
    return Plan(tuple(launches), tuple(extras))
