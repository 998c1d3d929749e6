"""Winograd convolution for 3×3 windows with constant weights. docs/layouts.md bounds its error."""

from math import gcd
from typing import NamedTuple

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, supports_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.shares import bands_and_shares
from kernelwise.backends.cpu.conv import staging
from kernelwise.backends.cpu.conv.boxes import Boxes, l2_share
from kernelwise.backends.cpu.conv.emit import Panels
from kernelwise.backends.cpu.conv.filters import MANY_PIXELS, PhaseLaunches, plan_phases
from kernelwise.backends.cpu.conv.geometry import Geometry, geometry_of
from kernelwise.backends.cpu.conv.phases import Phase
from kernelwise.backends.cpu.gemm.pack import Packing
from kernelwise.backends.cpu.gemm.tiles import VECTOR_COUNTS, RegisterTile, choose_tile
from kernelwise.backends.cpu.winograd import cost, emit
from kernelwise.core import settings
from kernelwise.core.arrays.integers import ceil_div, floor_power_of_two
from kernelwise.core.arrays.sizes import at_least, example, is_symbolic, maximum, typical, where
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.runtime.parameters import Static

_SIDES = (2, 4)
_MIN_CHANNELS = 8  # With fewer, the transforms cost more than they save.
MAX_WEIGHT_BYTES = 24 << 20  # Beyond this, the larger side gains little over the smaller.
_MIN_BAND = 28  # patches, which are enough to pay for fetching all the weights
_BANDS_COUNTED_ON = 4
_SHORT_TILE = 4  # rows. With tiles of 6 they make up any even count, and with 8 any multiple of 4.


class _Choice(NamedTuple):
    style: emit.WinogradStyle
    band: int
    filter_shares: int


def packed_tile(detail: Convolution, patches: int, most_lanes: int | None = None) -> RegisterTile:
    """The weights are packed for its width, so that depends on neither the image nor a candidate.

    Under a high thread limit it is narrow, because more panels give the threads more pieces.
    """
    dtype, isa = detail.epilogue.accumulator, target().isa
    tiles = [choose_tile(isa, dtype, n, 1 << 10, detail.outputs, most_lanes) for n in VECTOR_COUNTS]
    least = settings.current().threads // _BANDS_COUNTED_ON
    tiles = [tile for tile in tiles if ceil_div(detail.outputs, tile.width) >= least] or tiles[:1]
    return min(tiles, key=lambda tile: tile.cycles(patches, detail.outputs))


def _choose(detail: Convolution, geometry: Geometry, side: int, threads: int) -> _Choice:
    dtype, isa, positions = detail.epilogue.accumulator, target().isa, (side + 2) ** 2
    capacity = staging.channel_capacity(detail.inputs, geometry)
    patches, pitch = Boxes.of(geometry, (1, side, side)).total, staging.padded_pitch(capacity, 1)
    # Threads divide the patches, or the filters if each would get too few patches to pay for them.
    bands = ceil_div(patches, max(_MIN_BAND, l2_share(3) // (positions * pitch * dtype.itemsize)))
    enough = at_least(patches, threads * _MIN_BAND // 2)
    most_lanes = geometry.lanes_within_blocks(detail.outputs)
    tall = packed_tile(detail, 24, most_lanes)
    panels = ceil_div(detail.outputs, tall.width)
    few, shares = bands_and_shares(bands, ceil_div(patches, tall.rows), panels, threads)
    band = ceil_div(patches, where(enough, ceil_div(bands, threads) * threads, few))
    tile = choose_tile(
        isa, dtype, tall.vectors, typical(band, MANY_PIXELS), detail.outputs, most_lanes
    )
    # No one tile suits every count of patches, and an image late in a network has only a few.
    short = _SHORT_TILE if is_symbolic(band) and tile.rows in (6, 8) else 0
    multiple = gcd(tile.rows, short)
    band = maximum(short, ceil_div(band, multiple) * multiple)
    lanes = min(isa.vector_bytes // dtype.itemsize, floor_power_of_two(detail.inputs))
    staged_pitch = staging.padded_pitch(capacity, dtype.itemsize)
    stager = staging.Staging.of(geometry, (detail.dtype, dtype), detail.inputs, staged_pitch, lanes)
    stager = stager._replace(channels=None)  # They are among the sizes, so that layers share code.
    in_place = geometry.has_contiguous_channels(detail.inputs, dtype)
    epilogue = geometry.epilogue_store(detail.epilogue.expr)
    style = emit.WinogradStyle(side, tile, stager, in_place, lanes, pitch, epilogue, short)
    return _Choice(style, band, where(enough, 1, shares))


def odd_lines(elements: int, itemsize: int) -> int:
    """Rounds up to an odd number of cache lines, so that a patch's positions use different sets."""
    return (ceil_div(elements * itemsize, 64) // 2 * 2 + 1) * (64 // itemsize)


def _bind(detail: Convolution, geometry: Geometry, choice: _Choice) -> emit.WinogradSizes:
    (style, band, shares), itemsize = choice, detail.epilogue.accumulator.itemsize
    boxes = Boxes.of(geometry, (1, style.side, style.side))
    return emit.WinogradSizes(
        boxes._replace(box=tuple(map(Static, boxes.box))),
        boxes.total,
        ceil_div(boxes.total, band),
        band,
        staging.channel_parameter(detail.inputs, geometry),
        Panels.of(detail.outputs, style.tile.width, shares),
        odd_lines(band * style.pitch, itemsize),
        odd_lines(band * style.tile.width, itemsize),
    )


def _seconds(problem: Problem[Convolution], side: int) -> float:
    detail, geometry = problem.detail, example(geometry_of(problem))
    choice = _choose(detail, geometry, side, 1)
    return cost.winograd_seconds(detail, choice.style, _bind(detail, geometry, choice))


def suits_winograd(problem: Problem[Convolution]) -> object:
    """What every Winograd kernel needs, whatever the window."""
    detail = problem.detail
    if min(detail.inputs, detail.outputs) < _MIN_CHANNELS or not problem.output.size:
        return Unsupported(f"it needs {_MIN_CHANNELS} channels on each side, and a result")
    if detail.weight is None:
        return Unsupported("the weight is not a constant of a graph")
    validating = settings.current().validate
    return not validating or Unsupported("validate holds conv to the direct sum's bound")


def _supports(problem: Problem[Convolution], side: int) -> object:
    if not (answer := supports_dtypes(problem)):
        return answer
    detail = problem.detail
    windows = [(s.window, s.stride, s.dilation) for s in detail.window_axes]
    if windows not in ([(3, 1, 1)] * 2, [(1, 1, 1), (3, 1, 1), (3, 1, 1)]) or detail.groups > 1:
        return Unsupported("it takes 3×3 windows with no stride, dilation or groups")
    if not (answer := suits_winograd(problem)):
        return answer
    packed = (side + 2) ** 2 * detail.inputs * detail.outputs * detail.epilogue.accumulator.itemsize
    small = side == min(_SIDES) or packed <= MAX_WEIGHT_BYTES
    return small or Unsupported("its weights would take too much memory")


@cpu_kernel(("conv",), supports=_supports, cost=_seconds, candidates=[{"side": n} for n in _SIDES])
def simd_winograd(problem: Problem[Convolution], threads: int, side: int) -> Plan:
    detail, weight, geometry = problem.detail, problem.inputs[1], geometry_of(problem)
    choice, dtype = _choose(detail, geometry, side, threads), detail.epilogue.accumulator
    style, sizes = choice.style, _bind(detail, geometry, choice)
    tile, positions, itemsize = style.tile, style.span**2, dtype.itemsize

    def make(_: Phase, packed: tuple[int, int]) -> PhaseLaunches:
        spare = positions * max(style.staging.pitch, tile.lanes) + staging.SLACK
        scratch = (positions * (sizes.inputs_stride + sizes.products_stride) + spare) * itemsize
        units, places = sizes.panels.parts * sizes.bands, [*geometry.places, packed]
        kernel, seconds = emit.winograd_kernel, _seconds(problem, side)
        launch = make_launch(kernel, style, sizes, places, units, seconds, threads, scratch)
        size = sizes.panels.total * positions * detail.inputs * tile.width * itemsize
        packer = make_launch(
            emit.weight_kernel,
            emit.WeightStyle(side, tile._replace(rows=1), (weight.dtype, detail.dtype, dtype)),
            emit.WeightSizes(
                detail.outputs, detail.inputs, *weight.strides[:2], *weight.strides[-2:]
            ),
            [(0, 0), (1, packed[1])],
            sizes.panels.total,
            speeds.roofline(size / 2, size),
            threads,
        )
        return launch, Packing([packer], size)

    return plan_phases(problem, make)
