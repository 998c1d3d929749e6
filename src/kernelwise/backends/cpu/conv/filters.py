"""How convolution kernels treat filters: tile them, share them out, and pack them within a plan."""

from collections.abc import Callable

import numpy as np

from kernelwise.backends.cpu.common.declare import supports_dtypes, target
from kernelwise.backends.cpu.conv.phases import Phase, phases, pin_channels
from kernelwise.backends.cpu.gemm import pack, tiles
from kernelwise.backends.cpu.sweep.blocked_layouts import zero_padding_launches
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import at_least, typical
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution

OPS = ("conv", "conv_transpose")
TILE_CANDIDATES = [{"vectors": count} for count in tiles.VECTOR_COUNTS]
MANY_PIXELS = 64  # They get the tallest tile, so all layers of symbolic size share their code.
_FEW_PIXELS = 64  # for each thread. Fewer waste more in tiles than uneven shares of filters do.

PhaseLaunches = tuple[Launch, pack.Packing]


def tile_fits(problem: Problem[Convolution], vectors: int) -> object:
    if not (answer := supports_dtypes(problem)) or vectors == tiles.VECTOR_COUNTS[0]:
        return answer
    if tiles.most_rows(target().isa, vectors) < 3:
        return Unsupported("the tile does not fit the registers")
    lanes = target().isa.vector_bytes // problem.detail.epilogue.accumulator.itemsize
    fills = problem.detail.outputs >= vectors * lanes
    return fills or Unsupported("the tile is wider than a group's channels")


def choose_tile(
    detail: Convolution, vectors: int, pixels: int, most_lanes: int | None = None
) -> tiles.RegisterTile:
    """The tile has at most as many rows as there are `pixels`, unless their number is symbolic."""
    isa, dtype, rows = target().isa, detail.epilogue.accumulator, typical(pixels, MANY_PIXELS)
    tile = tiles.choose_tile(isa, dtype, vectors, rows, detail.outputs, most_lanes)
    return tile if most_lanes else tiles.join_halves(tile, isa, dtype, detail.outputs)


def threads_split_filters(detail: Convolution, pixels: int, width: int, threads: int) -> int:
    """1 if threads divide the filters, which outweigh the inputs, and 0 if they divide pixels."""
    panels = ceil_div(detail.outputs, width)
    if not 1 < threads <= panels:
        return 0
    heavier = at_least(detail.outputs * detail.depth - 1, pixels * detail.inputs)
    even = panels >= 0.9 * threads * ceil_div(panels, threads)
    return heavier if even else heavier * at_least(_FEW_PIXELS * threads - 1, pixels)


def pack_filters(
    problem: Problem[Convolution], weights: pack.Weights, width: int, at: int, threads: int
) -> pack.Packing:
    read = Expr.input(0, problem.inputs[1].dtype).cast(problem.detail.dtype)
    read = read.cast(problem.detail.epilogue.accumulator)
    return pack.pack_panels(read, weights, width, at, threads)


def plan_phases(
    problem: Problem[Convolution],
    make: Callable[[Phase, tuple[int, int]], PhaseLaunches],
    *constants: np.ndarray,
) -> Plan:
    """`make(phase, place)` gives a phase's launch, and the packing of its filters into `place`.

    The packed filters take the slot after the output, and the `constants` those that follow.
    """
    if not problem.output.size:
        return Plan(())
    detail, slot, size, launches = pin_channels(problem.detail), len(problem.inputs) + 1, 0, []
    packers: list[Launch] = []
    for phase in phases(problem):
        launch, packing = make(phase, (slot, size))
        launches.append(launch)
        packers += packing.launches
        size += ceil_div(packing.size, 64) * 64
    dtype = detail.epilogue.accumulator
    first, packed = pack.supply(problem, pack.Packing(packers, size), dtype, slot)
    padding = zero_padding_launches(problem, detail.roles.channel, detail.groups * detail.outputs)
    return Plan((*first, *launches, *padding), (packed, *constants))
