"""Plans `cuda_gemm`, for convolutions and for the products that cuBLAS does not take."""

import numpy as np

from kernelwise.backends.cuda.common import launches, speeds
from kernelwise.backends.cuda.common.launches import Buffer, CostedPlan, count, innermost_stride
from kernelwise.backends.cuda.gemm import cost
from kernelwise.backends.cuda.gemm.emit import GROUP, GemmAxis, GemmParameters, gemm_kernel
from kernelwise.backends.cuda.gemm.operands import gemm_axes, product_nests
from kernelwise.backends.cuda.reduce.nest import ReduceNest
from kernelwise.backends.cuda.reduce.plan import (
    plan_reduction,
    split_or_whole,
    split_reduction,
    without_preloads,
)
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example, maximum, minimum
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.sweeps import instruction_count

_MAX_UNROLLED_INSTRUCTIONS = 4000  # of the epilogue, over a thread's sums
_BLOCKS_PER_PROCESSOR = 2
_MIN_PART_DEPTH = 128  # With fewer terms, another part is not worth its workspace.


def _axis(nest: ReduceNest, factor: int, axes: list[Axis], tile: int) -> GemmAxis:
    by_depth = innermost_stride(nest.reduced, factor) < innermost_stride(axes, factor)
    return GemmAxis(factor, launches.loops(axes, nest.buffers), count(axes), tile, by_depth)


def _one_launch(
    nest: ReduceNest, row_tile: int, column_tile: int, parts: int = 1, part_stride: int = 0
) -> CostedPlan:
    """Each of the sums' `parts` has its own output, `part_stride` bytes after the previous one."""
    batch, own, last = gemm_axes(nest)
    down, across = own[1 - last], own[last]
    rows, columns = _axis(nest, 1 - last, down, row_tile), _axis(nest, last, across, column_tile)
    threads, tile_depth = rows.threads * columns.threads, 16 if row_tile == column_tile == 64 else 8

    zeros = (0,) * (len(nest.buffers) + len(nest.borders))
    next_part = tuple(part_stride * (index == nest.output) for index in range(len(zeros)))
    tiles = [
        Axis(parts, (*next_part, 0, 0, 1)),
        *(Axis(extent, (*strides, 0, 0, 0)) for extent, strides in batch),
        Axis(ceil_div(rows.count, row_tile), (*zeros, row_tile, 0, 0)),
        Axis(ceil_div(columns.count, column_tile), (*zeros, 0, column_tile, 0)),
    ]
    lanes = launches.common_factor(GROUP, across[-1].extent) if across else 1
    steps = across[-1].strides if across else zeros
    packed = [*batch, *down, *across[:-1], *(launches.in_packs(a, lanes) for a in across[-1:])]
    accesses = (
        *launches.accesses(nest.buffers[:2], (*nest.kept, *nest.reduced), (None, None)),
        *launches.accesses(nest.buffers, packed, steps)[2:],
    )
    depth = count(nest.reduced)
    part_depth = ceil_div(depth, parts * tile_depth) * tile_depth
    parameters = GemmParameters(
        nest.factors,
        nest.epilogue,
        without_preloads(nest, accesses),
        nest.borders,
        launches.loops(launches.moving(tiles), nest.buffers),
        rows,
        columns,
        launches.loops(nest.reduced if depth else (), nest.buffers, fixed=True),
        depth,
        part_depth,
        tile_depth,
        lanes,
    )
    blocks, wide = count(tiles), launches.needs_wide_indices(nest.kept, nest.reduced)
    launch = launches.launch(gemm_kernel, parameters, nest.buffers, blocks, threads, wide)
    written = parts * count(nest.kept) * nest.buffers[-1].dtype.itemsize
    return CostedPlan((launch,), cost.tiled_seconds(parameters, blocks, threads, written))


def _choose_split(nest: ReduceNest, rows: int, columns: int, spare_slot: int) -> CostedPlan:
    """With too few tiles for the processors, splitting long sums (split-K) may be faster."""
    unsplit = _one_launch(nest, rows, columns)
    wanted = _BLOCKS_PER_PROCESSOR * speeds.PROCESSORS // unsplit.launches[0].units
    parts = maximum(1, minimum(wanted, count(nest.reduced) // _MIN_PART_DEPTH))
    if example(parts) < 2:
        return unsplit
    first, part_stride, second = split_reduction(nest, parts, Buffer(spare_slot, nest.dtype))
    split = _one_launch(first, rows, columns, parts, part_stride) + second
    faster = split.seconds < unsplit.seconds
    return split_or_whole(parts, split, lambda: unsplit) if faster else unsplit


def _fits_registers(rows: int, columns: int, accumulator: np.dtype) -> bool:
    return max(rows, columns) <= 64 or accumulator.itemsize <= 4


def best_product(nest: ReduceNest, spare_slot: int) -> CostedPlan:
    """Plans a product that has no epilogue, with the kernel that is predicted fastest."""
    sides = [side for side in (128, 64, 32) if _fits_registers(side, side, nest.dtype)]
    tiled = [_choose_split(nest, side, side, spare_slot) for side in sides]
    return min(plan_reduction(nest, spare_slot), *tiled, key=lambda plan: plan.seconds)


def cuda_gemm(problem: Problem, rows: int, columns: int) -> CostedPlan:
    epilogue = problem.detail.epilogue
    launches.require_plain_layout(problem)
    launches.require_real(epilogue.expr)
    if not _fits_registers(rows, columns, epilogue.accumulator):
        raise NoKernelError("so many sums of 8 bytes do not fit the registers")
    unrolled = instruction_count(epilogue.expr) * rows * columns / 256
    if max(rows, columns) > 64 and unrolled > _MAX_UNROLLED_INSTRUCTIONS:
        raise NoKernelError("the epilogue is too long to unroll over so large a tile")
    plan, phases = product_nests(problem)
    for nest in phases:
        plan += _choose_split(nest, rows, columns, plan.spare_slot(problem))
    return plan
