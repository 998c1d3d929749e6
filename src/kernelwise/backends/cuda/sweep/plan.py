"""Plans `cuda_rows`, `cuda_tiles` and `cuda_blocks`, and the sweeps that other kernels need."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from kernelwise.backends.cuda.common import launches
from kernelwise.backends.cuda.common.addressing import Access
from kernelwise.backends.cuda.common.launches import (
    Buffer,
    CostedPlan,
    count,
    divides,
    in_packs,
    is_always,
)
from kernelwise.backends.cuda.reduce.nest import ReduceNest
from kernelwise.backends.cuda.reduce.plan import plan_reduction
from kernelwise.backends.cuda.sweep import cost, emit
from kernelwise.backends.cuda.sweep.nest import SweepNest, sweep_nest
from kernelwise.codegen.language.gpu import MAX_SHARED_BYTES, WIDEST_ACCESS
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, ceil_power_of_two
from kernelwise.core.arrays.sizes import example, is_symbolic, same, typical
from kernelwise.core.arrays.sweep import Axis, Sweep, merge_axes
from kernelwise.core.errors import ArgumentError, NoKernelError
from kernelwise.core.kernels.plan import STATUS
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops import terms
from kernelwise.ops.blocked_layouts import Reblocking
from kernelwise.ops.definition import SHORT_AXIS
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.sweeps import instruction_count
from kernelwise.runtime.parameters import Static

_MAX_UNROLLED_INSTRUCTIONS = 800
_MAX_LOADED_WORDS = 64  # of four bytes, that a thread holds in registers at once
_MAX_TILE_LANES = 8  # More would cause bank conflicts in shared memory.


def _is_linear(nest: SweepNest, index: int) -> bool:
    """Whether the array is contiguous in the order of the loops."""
    axes = merge_axes([Axis(extent, (strides[index],)) for extent, strides in nest.axes])
    return len(axes) == 1 and is_always(axes[0].strides[0], nest.itemsize(index))


def _choose_packs(nest: SweepNest, pack_bytes: int, unroll: int) -> tuple[int, int]:
    """Returns the lanes of a pack and the packs for a thread, within the limits on code size."""
    lanes = max(1, pack_bytes // max(map(nest.itemsize, nest.varying)))
    if len(nest.axes) > 1 and not _is_linear(nest, -1):
        lanes = launches.common_factor(lanes, nest.axes[-1].extent)
    words = sum(ceil_div(nest.itemsize(index), 4) for index in nest.varying)
    most = min(_MAX_UNROLLED_INSTRUCTIONS / instruction_count(nest.expr), _MAX_LOADED_WORDS / words)
    while lanes * unroll > max(1, most):
        lanes, unroll = (lanes, unroll // 2) if unroll > 1 else (lanes // 2, 1)
    return lanes, unroll


def _plan_rows(nest: SweepNest, block: int, pack_bytes: int, unroll: int) -> CostedPlan:
    lanes, unroll = _choose_packs(nest, pack_bytes, unroll)
    expr, buffers, axes = nest
    *outer, inner = axes
    linear = tuple(_is_linear(nest, index) for index in range(len(buffers)))

    def access(index: int, buffer: Buffer) -> Access:
        if linear[index]:
            return launches.access(buffer, [lanes * nest.itemsize(index)], nest.itemsize(index))
        if outer and not divides(lanes, inner.extent):  # A pack may run on into the next row.
            return launches.access(buffer, [axis.strides[index] for axis in axes], None)
        strides = [axis.strides[index] for axis in (*outer, in_packs(inner, lanes))]
        return launches.access(buffer, strides, inner.strides[index])

    size, accesses = count(axes), tuple(map(access, range(len(buffers)), buffers))
    full, rest = divmod(size, block * lanes * unroll)
    loops = launches.loops(axes, buffers)
    parameters = emit.RowsParameters(expr, accesses, loops, linear, lanes, unroll, full, size)
    blocks, wide = full + ceil_div(rest, block), launches.needs_wide_indices(axes)
    launch = launches.launch(emit.rows_kernel, parameters, buffers, blocks, block, wide)
    return CostedPlan((launch,), cost.rows_seconds(nest.at_example()))


def _transposed_inputs(nest: SweepNest) -> tuple[int, tuple[int, ...]]:
    """Returns the outer axis along which the most input bytes lie densely, and those inputs."""
    *outer, inner = nest.axes
    found = {
        number: tuple(
            index
            for index in nest.varying[:-1]
            if 0 < abs(axis.strides[index]) <= 2 * nest.itemsize(index)
            and abs(inner.strides[index]) > abs(axis.strides[index])
        )
        for number, axis in enumerate(outer)
    }
    best = max(found, key=lambda number: sum(map(nest.distinct_bytes, found[number])), default=None)
    if best is None or not found[best]:
        raise NoKernelError("no input is contiguous across the output's rows")
    return best, found[best]


def _choose_tile(
    nest: SweepNest, rows: Axis, staged: Sequence[int], block: int, side: int
) -> tuple[int, int]:
    """A short axis is taken whole, and the tile's other side grows to keep its area."""

    def fitted(extent: int, most: int) -> int:
        if not is_symbolic(extent) and extent <= SHORT_AXIS:
            return extent
        return min(ceil_power_of_two(typical(extent, most)), most)

    def rest(length: int) -> int:
        return side * side // ceil_power_of_two(length)

    down = fitted(rows.extent, rest(fitted(nest.axes[-1].extent, side)))
    across = fitted(nest.axes[-1].extent, rest(down))
    if sum(across * emit.pitch(down, nest.itemsize(index)) for index in staged) > MAX_SHARED_BYTES:
        raise NoKernelError("the tiles do not fit in shared memory")
    unrolled = ceil_div(down * across, block) * instruction_count(nest.expr)
    if unrolled > 2 * _MAX_UNROLLED_INSTRUCTIONS and side > 32:
        raise NoKernelError("the expression is too long to unroll over so large a tile")
    return down, across


def _tile_accesses(
    nest: SweepNest, chosen: Sequence[int], outer: list[Axis], slow: Axis, fast: Axis, length: int
) -> tuple[int, dict[int, Access]]:
    """Returns the lanes of one pass over a tile, and its accesses to the `chosen` arrays."""

    def access(index: int, lanes: int) -> Access:
        buffer, step = nest.buffers[index], fast.strides[index]
        strides = [axis.strides[index] for axis in outer] + [lanes * step]
        if length % lanes == 0 and divides(lanes, fast.extent):
            return launches.access(buffer, [*strides, slow.strides[index]], step)
        if same(slow.strides[index], fast.extent * step):  # Its short lines have no gaps.
            return launches.access(buffer, strides, step)
        return launches.access(buffer, [*strides, slow.strides[index], step], None)

    lead, size = chosen[-1], nest.itemsize(chosen[-1])
    lanes = min(_MAX_TILE_LANES, WIDEST_ACCESS // max(map(nest.itemsize, chosen)))
    while lanes > 1:
        within_lines = length % lanes == 0 and divides(lanes, fast.extent)
        across_lines = is_always(fast.extent, length) and divides(lanes, slow.extent)
        if within_lines or across_lines:
            first = access(lead, lanes)
            if first.step == Static(size) and first.alignment >= lanes * size:
                break
        lanes //= 2
    return lanes, {index: access(index, lanes) for index in chosen}


def _plan_tiles(nest: SweepNest, block: int, side: int) -> CostedPlan:
    expr, buffers, axes = nest
    number, staged = _transposed_inputs(nest.at_example())
    rows, columns, outer = axes[number], axes[-1], axes[:number] + axes[number + 1 : -1]
    down, across = _choose_tile(nest, rows, staged, block, side)
    others = [index for index in range(len(buffers)) if index not in staged]
    read_lanes, read = _tile_accesses(nest, staged, outer, columns, rows, down)
    write_lanes, written = _tile_accesses(nest, others, outer, rows, columns, across)
    grid = [Axis(extent, (*strides, 0, 0)) for extent, strides in outer]
    for axis, length, steps in ((rows, down, (down, 0)), (columns, across, (0, across))):
        if is_symbolic(axis.extent) or axis.extent > length:
            strides = (*in_packs(axis, length).strides, *steps)
            grid.append(Axis(ceil_div(axis.extent, length), strides))
    row_axis, column_axis = [
        emit.TileAxis(length, axis.extent, launches.specialise_strides(axis.strides, buffers))
        for axis, length in ((rows, down), (columns, across))
    ]
    accesses = tuple((read | written)[index] for index in range(len(buffers)))
    loops, blocks = launches.loops(grid, buffers), count(grid)
    parameters = emit.TilesParameters(
        expr, accesses, loops, staged, row_axis, column_axis, read_lanes, write_lanes
    )
    wide = launches.needs_wide_indices(axes)
    launch = launches.launch(emit.tiles_kernel, parameters, buffers, blocks, block, wide)
    padded_size = example(blocks) * max(block, down * across)
    return CostedPlan((launch,), cost.tiles_seconds(nest.at_example(), padded_size))


def best_sweep(sweep: Sweep, buffers: Sequence[Buffer]) -> CostedPlan:
    """Plans another kernel's pass over memory, with the kernel that is predicted fastest."""
    if not sweep.size:
        return CostedPlan()
    nest = sweep_nest(sweep, buffers)
    plans = [_plan_rows(nest, 128, WIDEST_ACCESS, 2)]
    with suppress(NoKernelError):
        plans.append(_plan_tiles(nest, 128, 32))
    return min(plans, key=lambda plan: plan.seconds)


def raise_if_any(problem: Problem, wrong: Sweep, inputs: list[Buffer], message: str) -> CostedPlan:
    """Plans a pass that raises if `wrong` is true anywhere. It runs before anything is written."""
    status = Buffer(STATUS[0], dtypes.int64)
    nest = sweep_nest(wrong, [*inputs, status])
    axes = [Axis(n, (*strides[:-1], 0)) for n, strides in nest.axes if any(strides[:-1])]
    epilogue = Expr.input(0, dtypes.boolean).cast(status.dtype)
    buffers = (*nest.buffers[:-1], status)
    any_wrong = ReduceNest("max", (wrong.expr,), len(inputs), epilogue, buffers, [], axes)
    plan = plan_reduction(any_wrong, len(problem.inputs) + 1)
    last = plan.launches[-1]._replace(failure=partial(ArgumentError, message))
    return CostedPlan((*plan.launches[:-1], last), plan.seconds, plan.extras)


def _exponent_check(problem: Problem[Sweep]) -> CostedPlan:
    """Checks for negative exponents. The host waits for that, so known cases are skipped."""
    sweep = problem.detail
    negative = terms.negative_exponents(sweep.expr)
    if negative is None:
        return CostedPlan()
    read = [node.value for node in negative.inputs()]
    # The sign of a Python int is part of the problem, which has been checked.
    if read and all(isinstance(problem.inputs[index].scalar, int) for index in read):
        return CostedPlan()
    if not read and not interpret(negative, ()):
        return CostedPlan()
    wrong = Sweep(negative, sweep.shape, sweep.strides)
    return raise_if_any(problem, wrong, launches.buffers_of(problem)[:-1], terms.NEGATIVE_POWER)


def _checked_sweep(problem: Problem, planner: Callable[[SweepNest], CostedPlan]) -> CostedPlan:
    sweep = problem.detail
    if not isinstance(sweep, Sweep):
        raise NoKernelError("the channels are blocked anew, which takes several sweeps")
    if not sweep.size:
        return CostedPlan()
    plan = planner(sweep_nest(sweep, launches.buffers_of(problem)))
    return _exponent_check(problem) + plan


def cuda_rows(problem: Problem, block: int, pack_bytes: int, unroll: int) -> CostedPlan:
    """Runs any sweep, in packs along the output's memory order."""
    return _checked_sweep(problem, lambda nest: _plan_rows(nest, block, pack_bytes, unroll))


def cuda_tiles(problem: Problem, block: int, side: int) -> CostedPlan:
    """Reads transposed inputs through padded tiles in shared memory."""
    return _checked_sweep(problem, lambda nest: _plan_tiles(nest, block, side))


def cuda_blocks(problem: Problem) -> CostedPlan:
    """Converts to and from layouts with blocks of channels."""
    detail = problem.detail
    if not isinstance(detail, Reblocking):
        raise NoKernelError("the blocks of channels stay as they are")
    plan, buffers = CostedPlan(), launches.buffers_of(problem)
    for sweep, starts in detail.pieces(problem.inputs[0], problem.output):
        plan += best_sweep(sweep, [*map(Buffer.advanced, buffers[-len(starts) :], starts)])
    return plan
