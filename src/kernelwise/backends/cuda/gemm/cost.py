"""Predicts the times of the tiled GEMM and of cuBLAS."""

from kernelwise.backends.cuda.common import speeds
from kernelwise.backends.cuda.gemm.emit import GemmParameters
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example
from kernelwise.core.kernels.problem import Problem

_FETCH_INSTRUCTIONS = 12  # to address, test and load one element, and store it in shared memory
_THREADS_TO_HIDE_LATENCY = 256  # on each processor
_BLAS_SHARE_OF_PEAK = 0.9


def tiled_seconds(p: GemmParameters, blocks: int, threads: int, written_bytes: int) -> float:
    # Reading a group from shared memory takes as long as four multiplications.
    per_term = p.rows.tile * p.columns.tile + (p.rows.tile + p.columns.tile) * _FETCH_INSTRUCTIONS
    per_term += threads * (p.rows.per_thread + p.columns.per_thread)
    per_block = per_term * (example(p.part_depth) + 2 * p.tile_depth)
    at_once = speeds.PROCESSORS * ceil_div(_THREADS_TO_HIDE_LATENCY, threads)
    return speeds.roofline(
        2 * written_bytes, per_block * ceil_div(example(blocks), at_once) * at_once
    )


def blas_seconds(problem: Problem, depth: int) -> float:
    moved = sum(operand.distinct_bytes for operand in (*problem.inputs[:2], problem.output))
    return speeds.roofline(moved, example(problem.output.size * depth) / _BLAS_SHARE_OF_PEAK)
