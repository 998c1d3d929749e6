"""Lets the window kernels plan pooling and depthwise convolution as one kind of problem."""

from collections.abc import Callable
from typing import cast

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import supports_dtypes, target
from kernelwise.backends.cpu.conv.boxes import Boxes
from kernelwise.backends.cpu.conv.filters import PhaseLaunches, pack_filters, plan_phases
from kernelwise.backends.cpu.conv.geometry import Geometry, WindowProblem, geometry_of
from kernelwise.backends.cpu.conv.phases import Phase, phases
from kernelwise.backends.cpu.gemm.pack import Packing, Weights
from kernelwise.backends.cpu.window.emit import Divisor, WindowSizes, WindowStyle
from kernelwise.core.arrays.integers import even_block, floor_power_of_two
from kernelwise.core.arrays.sizes import is_symbolic, pin, typical
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.ops.pooling import Pooling, lowest

OPS = ("conv", "max_pool", "avg_pool")
TYPICAL_EXTENT = 64  # It gets the longest tile, so all layers of symbolic size share their code.


def is_depthwise(problem: WindowProblem) -> object:
    detail = problem.detail
    if not (answer := supports_dtypes(problem)) or isinstance(detail, Pooling):
        return answer
    return detail.inputs == detail.outputs == 1 or Unsupported("a group has more than one channel")


def channels_of(problem: WindowProblem) -> int:
    """Tiles and packed filters depend on the channels, so only the batch and pixels may vary."""
    if isinstance(problem.detail, Convolution):
        return pin(problem.detail.groups * problem.detail.outputs)
    return pin(problem.detail.roles.channels(problem.output.shape))


def geometries(problem: WindowProblem) -> list[Geometry]:
    """Only a transposed convolution has more than one."""
    if isinstance(problem.detail, Pooling):
        return [geometry_of(problem)]
    return [phase.geometry for phase in phases(problem)]


def lanes_within(problem: WindowProblem, extent: int) -> int:
    full = target().isa.vector_bytes // problem.detail.epilogue.accumulator.itemsize
    return min(full, floor_power_of_two(typical(extent, full)))


def extent_to_tile(box: int, out: int) -> int:
    """The extent to choose a tile for, given a box's and the output's along one axis."""
    return typical(out, TYPICAL_EXTENT) if is_symbolic(box) else box


def tile_length(extent: int, other_registers: int, most: int = speeds.SUMS_IN_FLIGHT) -> int:
    """How many neighbouring outputs a tile holds. A short extent is cut evenly."""
    most = max(2, min(most, target().isa.registers - other_registers))
    return most if extent > 4 * most else even_block(extent, most)


def _divisor(problem: WindowProblem) -> Divisor:
    detail = problem.detail
    if (
        problem.op == "avg_pool"
        and isinstance(detail, Pooling)
        and detail.may_overhang(detail.count_padding)
    ):
        return "padded" if detail.count_padding else "inside"
    return "window"


def window_style(
    problem: WindowProblem,
    geometry: Geometry,
    box: tuple[int, ...],
    lanes: int,
    vectors: int,
    by_width: bool,
) -> WindowStyle:
    op, dtype = problem.op.removesuffix("_transpose"), problem.detail.epilogue.accumulator
    padding, divisor = lowest(dtype) if op == "max_pool" else 0, _divisor(problem)
    store = geometry.epilogue_store(problem.detail.epilogue.expr, by_width)
    return WindowStyle(
        op,
        dtype,
        geometry.windows,
        lanes,
        vectors,
        by_width,
        padding,
        divisor,
        store,
        is_symbolic(box),
    )


def bind_sizes(problem: WindowProblem, box: tuple[int, ...]) -> WindowSizes:
    """For a kernel that reads x in place."""
    return WindowSizes(Boxes.of(geometries(problem)[0], box), channels_of(problem))


def plan_windows(
    problem: WindowProblem,
    launch: Callable[[Geometry, list[tuple[int, int]]], Launch],
    pack: Callable[[Weights, int], Packing],
    *constants: np.ndarray,
) -> Plan:
    """`launch` gets a geometry and its places, then those of the `constants` and of any weights.

    `pack` gets the weights, and the byte at which they are to be packed.
    """
    pools = isinstance(problem.detail, Pooling)
    first_slot = len(problem.inputs) + (1 if pools else 2)
    extras = [(first_slot + number, 0) for number in range(len(constants))]
    if pools and problem.output.size:
        geometry = geometry_of(problem)
        return Plan((launch(geometry, [*geometry.places, *extras]),), constants)

    def make(phase: Phase, packed: tuple[int, int]) -> PhaseLaunches:
        made = launch(phase.geometry, [*phase.geometry.places, *extras, packed])
        return made, pack(phase.weights, packed[1])

    return plan_phases(cast(Problem[Convolution], problem), make, *constants)


def packer(
    problem: WindowProblem, threads: int, width: int | None = None
) -> Callable[[Weights, int], Packing]:
    """Packs depthwise weights in panels of so many channels, or else in one of them all."""

    def pack(weights: Weights, at: int) -> Packing:
        _, depth, channels, start = weights
        flat, convolution = (
            Weights(channels, depth, start=start),
            cast(Problem[Convolution], problem),
        )
        return pack_filters(convolution, flat, width or channels.extent, at, threads)

    return pack
