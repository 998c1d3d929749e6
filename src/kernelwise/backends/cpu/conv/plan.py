"""The direct convolution kernel: its choice of tiles and boxes, and its launches."""

from math import prod
from typing import NamedTuple

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.shares import cuts_for
from kernelwise.backends.cpu.common.strided import Packer
from kernelwise.backends.cpu.conv import cost, emit, filters, staging
from kernelwise.backends.cpu.conv.boxes import Boxes, choose_box, l2_share
from kernelwise.backends.cpu.conv.filters import OPS, TILE_CANDIDATES
from kernelwise.backends.cpu.conv.phases import Phase, phases, pin_channels
from kernelwise.backends.cpu.gemm.pack import Packing
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.shapes import reshaped_strides
from kernelwise.core.arrays.sizes import always_equal, example, is_symbolic, where
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution

_MAX_PLANAR_CHANNELS = 8


class _Choice(NamedTuple):
    style: emit.DirectStyle
    box: tuple[int, ...]
    filter_shares: int
    resident: int


def _depth_stride(phase: Phase) -> int | None:
    """The weights' stride along the depth, if that can be seen as one axis."""
    extents, strides = zip(*phase.weights.depth, strict=True)
    flat = reshaped_strides(extents, strides, (prod(extents),))
    return flat[0] if flat else None


def _choose(problem: Problem[Convolution], phase: Phase, vectors: int, threads: int) -> _Choice:
    detail, geometry = pin_channels(problem.detail), phase.geometry
    dtype = detail.epilogue.accumulator
    capacity = max(1, staging.channel_capacity(detail.inputs, geometry))
    pitch = staging.padded_pitch(capacity, dtype.itemsize)
    lanes, pixels = target().isa.vector_bytes // dtype.itemsize, geometry.batch * geometry.pixels
    by_filters = filters.threads_split_filters(detail, pixels, vectors * lanes, threads)
    wanted = 1 if detail.groups >= 4 * threads else where(by_filters, 1, threads)
    # Filters that do not stay in the cache are fetched for each box, so boxes grow with them.
    room = min(max(detail.outputs * detail.depth * dtype.itemsize // 2, l2_share(3)), l2_share(1))
    # A pixel's spare capacity is never touched, so it takes none of the cache.
    spread = room * pitch // staging.padded_pitch(max(1, detail.inputs), dtype.itemsize)
    box = choose_box(geometry, pitch * dtype.itemsize, spread, wanted)
    most_lanes = geometry.lanes_within_blocks(detail.outputs)
    tile = filters.choose_tile(detail, vectors, prod(box), most_lanes)
    # A few channels of a channels-first x are not transposed, since the tile only broadcasts them.
    (x, *_, output), casts = geometry.strides, (detail.dtype, dtype)
    planar = 1 < detail.inputs <= _MAX_PLANAR_CHANNELS
    planar &= always_equal(x.column, geometry.dtypes[0].itemsize)
    stager = staging.Staging.of(geometry, casts, detail.inputs, pitch, lanes, 0, planar)
    adjacent, any_box = always_equal(output.column, geometry.dtypes[-1].itemsize), is_symbolic(box)
    adjacent &= any_box or box[1] == 1 or always_equal(output.row, output.column * box[2])
    # Panels that serve only one box are packed just before use, and never leave the cache.
    panel_bytes, packing = detail.inputs * stager.taps * tile.width * dtype.itemsize, None
    once = detail.weight is None and always_equal(prod(box), pixels) and not tile.halves
    if once and 0 < panel_bytes <= room and (along := _depth_stride(phase)) is not None:
        across = phase.weights.columns.stride
        packing = Packer.of((problem.inputs[1].dtype, *casts), along, across, tile.lanes)
    epilogue = geometry.epilogue_store(detail.epilogue.expr)
    tail = tile.tail(detail.outputs)
    style = emit.DirectStyle(tile, tail, stager, epilogue, adjacent, packing, any_box)
    resident = max(1, l2_share(3) // max(1, panel_bytes))
    boxes = detail.groups * Boxes.of(geometry, box).total
    return _Choice(style, box, where(by_filters, threads, cuts_for(boxes, threads)), resident)


def _bind(detail: Convolution, phase: Phase, choice: _Choice) -> tuple[emit.DirectSizes, int]:
    """The kernel's parameters, and its bytes of scratch."""
    (style, box, shares, resident), (geometry, weights) = choice, phase
    scratch, unpacked = ceil_div(style.staging.nbytes(box), 64) * 64, None
    if style.packing:
        strides = weights.groups.stride, weights.columns.stride, _depth_stride(phase)
        unpacked = emit.UnpackedWeights(*strides, scratch)
        scratch += resident * style.tile.width * style.depth * style.staging.dtype.itemsize
    boxes, inputs = Boxes.of(geometry, box), staging.channel_parameter(detail.inputs, geometry)
    panels = emit.Panels.of(detail.outputs, style.tile.width, shares)
    return emit.DirectSizes(boxes, detail.groups, inputs, panels, resident, unpacked), scratch


def _phase_seconds(problem: Problem[Convolution], phase: Phase, vectors: int) -> float:
    detail, choice = pin_channels(problem.detail), _choose(problem, phase, vectors, 1)
    return cost.direct_seconds(detail, choice.style, _bind(detail, phase, choice)[0])


def _seconds(problem: Problem[Convolution], vectors: int) -> float:
    if not problem.output.size:
        return speeds.CALL
    return sum(_phase_seconds(problem, phase, vectors) for phase in phases(problem))


@cpu_kernel(OPS, supports=filters.tile_fits, cost=_seconds, candidates=TILE_CANDIDATES)
def simd_direct(problem: Problem[Convolution], threads: int, vectors: int) -> Plan:
    """It runs any convolution."""

    def make(phase: Phase, packed: tuple[int, int]) -> filters.PhaseLaunches:
        choice = _choose(problem, phase, vectors, threads)
        sizes, scratch = _bind(pin_channels(problem.detail), phase, choice)
        # The channels are among the sizes. Leaving them out of the style lets layers share code.
        style = choice.style._replace(staging=choice.style.staging._replace(channels=None))
        places = [*phase.geometry.places, (1, phase.weights.start) if style.packing else packed]
        units = sizes.groups * sizes.panels.parts * sizes.boxes.total
        kernel, seconds = emit.direct_kernel, _phase_seconds(problem, example(phase), vectors)
        launch = make_launch(kernel, style, sizes, places, units, seconds, threads, scratch)
        if style.packing:
            return launch, Packing()
        width = style.tile.width
        return launch, filters.pack_filters(problem, phase.weights, width, packed[1], threads)

    return filters.plan_phases(problem, make)
