"""The direct convolution kernel: its tiles, boxes and packed filters for a problem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, generated_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.strided import Copying, Ending
from kernelwise.backends.cpu.conv import boxes as staging
from kernelwise.backends.cpu.conv.boxes import Staging
from kernelwise.backends.cpu.conv.emit import ConvSizes, ConvStyle, conv_kernel
from kernelwise.backends.cpu.conv.phases import Phase, phases
from kernelwise.backends.cpu.gemm import microkernel, pack
from kernelwise.backends.cpu.gemm.microkernel import VECTOR_COUNTS, RegisterTile
from kernelwise.backends.cpu.sweep.blocked_layouts import clearing
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.shapes import reshaped_strides
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution

OPS = ("conv", "conv_transpose")
_MOST_PLANAR = 8
_FEW_PIXELS = 64  # for each thread; fewer waste more in tiles than uneven shares of filters do
_TILE_CYCLES = 45  # to find a tile's pixels and store it
_STALL_CYCLES = 0.06  # for each byte of a model's weights


def shares_filters(detail: Convolution, pixels: int, width: int, threads: int) -> bool:
    """Threads share out the pixels, or the filters where those are the larger part."""
    panels = ceil_div(detail.outputs, width)
    even = panels >= 0.9 * threads * ceil_div(panels, threads) or pixels < _FEW_PIXELS * threads
    return detail.outputs * detail.depth > pixels * detail.inputs and panels >= threads and even


def tile_for(
    detail: Convolution, vectors: int, pixels: int, most_lanes: int | None = None
) -> RegisterTile:
    isa, dtype = target().isa, detail.epilogue.accumulator
    tile = microkernel.tile_within(isa, dtype, vectors, pixels, detail.outputs, most_lanes)
    if most_lanes is None and microkernel.in_halves(tile, isa, dtype, detail.outputs):
        return tile._replace(lanes=2 * tile.lanes, halves=True)
    return tile


def _layout(
    problem: Problem, phase: Phase, vectors: int, threads: int
) -> tuple[ConvStyle, ConvSizes, int]:
    """Also gives the bytes that a box takes in scratch."""
    detail: Convolution = problem.detail
    image, dtype, isa = phase.image, detail.epilogue.accumulator, target().isa
    pitch = staging.padded_pitch(max(1, staging.channel_room(detail.inputs, image)), dtype.itemsize)
    lanes = isa.vector_bytes // dtype.itemsize
    by_filters = shares_filters(detail, image.batch * image.pixels, vectors * lanes, threads)
    wanted = 1 if by_filters or detail.groups >= 4 * threads else threads
    # Filters that do not stay in the cache are fetched for each box, so boxes grow with them.
    room = detail.outputs * detail.depth * dtype.itemsize // 2
    room = min(max(room, staging.staging_room(3)), staging.staging_room(1))
    # The unused end of a pixel's room is never touched, so it takes none of the cache.
    spread = room * pitch // staging.padded_pitch(max(1, detail.inputs), dtype.itemsize)
    boxes, staged = staging.boxes_of(image, pitch * dtype.itemsize, spread, wanted)
    staged = ceil_div(staged + staging.SLACK * dtype.itemsize, 64) * 64
    tile = tile_for(detail, vectors, prod(boxes.box), image.lanes_within_blocks(detail.outputs))
    # A few channels that lie apart are staged as they are: the tile only broadcasts them.
    planar = 1 < detail.inputs <= _MOST_PLANAR and image.strides[0][4] == image.dtypes[0].itemsize
    stager = Staging.of(image, (detail.dtype, dtype), detail.inputs, pitch, lanes, 0, planar)
    ending = image.ending(detail.epilogue.expr)
    *_, down, across = image.strides[-1]
    adjacent = across == image.dtypes[-1].itemsize and (
        boxes.box[1] == 1 or down == across * boxes.box[2]
    )
    panels = ceil_div(detail.outputs, tile.width)
    part = ceil_div(panels, threads if by_filters else 1)
    extents, steps = zip(*phase.depth, strict=True)
    panel_bytes = prod(extents) * tile.width * dtype.itemsize
    resident = max(1, staging.staging_room(3) // max(1, panel_bytes))
    # Panels that meet only one box are packed just before, and never leave the cache.
    once = detail.weight is None and image.batch * prod(boxes.counts) == 1 and not tile.halves
    flat = once and 0 < panel_bytes <= room and reshaped_strides(extents, steps, (prod(extents),))
    casts = (problem.inputs[1].dtype, detail.dtype, dtype)
    packing = Copying.of(casts, flat[0], phase.outputs[1], tile.lanes) if flat else None
    raw = (phase.groups[1], phase.outputs[1], flat[0], staged) if flat else ()
    sizes = ConvSizes(
        boxes,
        detail.groups,
        staging.input_channels(detail.inputs, image),
        detail.outputs,
        panels,
        ceil_div(panels, part),
        part,
        resident,
        raw,
    )
    style = ConvStyle(tile, tile.tail(detail.outputs), stager, ending, adjacent, packing)
    return style, sizes, staged


def storing_cycles(tile: RegisterTile, ending: Ending, transposes: bool = False) -> float:
    """Of a tile's epilogue. Unless it `transposes` them, strided vectors go lane by lane."""
    *reads, write = (access.step in (0, 1) for access in ending.arrays)
    moves = reads.count(False) * tile.lanes + (1 if write else 5 if transposes else 2 * tile.lanes)
    return tile.rows * (tile.vectors + tile.halves) * (moves + speeds.epilogue_cycles(ending.expr))


def packing_cycles(detail: Convolution, depth: int, in_scratch: bool = False) -> float:
    """Of a group's weights, on each call."""
    each = 0 if detail.weight is not None else 0.5 if in_scratch else 0.65
    return each * depth * detail.outputs


def _phase_seconds(problem: Problem, phase: Phase, vectors: int) -> float:
    detail, (style, sizes, staged) = problem.detail, _layout(problem, phase, vectors, 1)
    tile, pixels, depth = (
        style.tile,
        prod(sizes.boxes.box),
        prod(extent for extent, _ in phase.depth),
    )
    storing = _TILE_CYCLES + storing_cycles(tile, style.ending, style.adjacent)
    cycles = (
        tile.panel_cycles(pixels, detail.outputs) * depth
        + tile.tiles_down(pixels) * sizes.panels * storing
    )
    itemsize, copying = detail.epilogue.accumulator.itemsize, style.staging.copying
    cycles *= speeds.crowding(depth * tile.width * itemsize + staged / 2)
    reading = 4 if copying.transposed else 2 if copying.step is not None else 1.5 * copying.lanes
    cycles += staged / 4 * reading / copying.lanes + 100
    packing = packing_cycles(detail, depth, in_scratch=bool(style.packing))
    if detail.weight is not None:  # which this kernel does not fetch ahead
        packing += _STALL_CYCLES * depth * detail.outputs * itemsize
    return speeds.roofline(
        detail.groups * (cycles * phase.image.batch * prod(sizes.boxes.counts) + packing), 0
    )


def _seconds(problem: Problem, vectors: int) -> float:
    return (
        sum(_phase_seconds(problem, phase, vectors) for phase in phases(problem))
        if problem.output.size
        else speeds.CALL
    )


def plan_phases(
    problem: Problem, make: Callable[[Phase, tuple[int, int]], tuple[Launch, Sequence[Launch], int]]
) -> Plan:
    """`make(phase, place)` gives a phase's launch, then `weights.packing` for that place."""
    if not problem.output.size:
        return Plan(())
    slot, size, launches = len(problem.inputs) + 1, 0, []
    packs: list[Launch] = []
    for phase in phases(problem):
        launch, packing, filled = make(phase, (slot, size))
        launches.append(launch)
        packs += packing
        size += ceil_div(filled, 64) * 64
    first, extra = pack.supply(packs, size, problem.detail.weight, slot)
    detail: Convolution = problem.detail
    padding = clearing(problem, detail.roles.channel, detail.groups * detail.outputs)
    return Plan((*first, *launches, *padding), (extra,))


def weight_reader(problem: Problem) -> Expr:
    return (
        Expr.input(0, problem.inputs[1].dtype)
        .cast(problem.detail.dtype)
        .cast(problem.detail.epilogue.accumulator)
    )


def tile_fits(problem: Problem, vectors: int) -> object:
    if not (answer := generated_dtypes(problem)) or vectors == VECTOR_COUNTS[0]:
        return answer
    if microkernel.most_rows(target().isa, vectors) < 3:
        return Unsupported("the tile does not fit the registers")
    lanes = target().isa.vector_bytes // problem.detail.epilogue.accumulator.itemsize
    return problem.detail.outputs >= vectors * lanes or Unsupported(
        "the tile is wider than a group's channels"
    )


@cpu_kernel(
    OPS,
    supports=tile_fits,
    cost=_seconds,
    candidates=[{"vectors": count} for count in VECTOR_COUNTS],
)
def simd_direct(problem: Problem, threads: int, vectors: int) -> Plan:
    """It runs any convolution."""

    def make(phase: Phase, packed: tuple[int, int]) -> tuple[Launch, Sequence[Launch], int]:
        style, sizes, scratch = _layout(problem, phase, vectors, threads)
        units = sizes.groups * sizes.parts * phase.image.batch * prod(sizes.boxes.counts)
        seconds, places = _phase_seconds(problem, phase, vectors), [*phase.image.places, packed]
        if style.packing:
            places[-1] = (1, phase.start)
            scratch += sizes.resident * style.panel_size * style.packing.dtypes[-1].itemsize
        shared = style._replace(staging=style.staging.shared())
        launch = make_launch(conv_kernel, shared, sizes, places, units, seconds, threads, scratch)
        if style.packing:
            return launch, (), 0
        return launch, *pack.packing(
            weight_reader(problem), *phase[1:], style.tile.width, packed[1], threads
        )

    return plan_phases(problem, make)
