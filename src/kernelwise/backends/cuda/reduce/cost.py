"""Predicts the time of a reduction kernel."""

from kernelwise.backends.cuda.common import speeds
from kernelwise.backends.cuda.common.launches import count, distinct_elements
from kernelwise.backends.cuda.reduce.nest import ReduceNest
from kernelwise.core.arrays.sizes import example
from kernelwise.ops.sweeps import instruction_count


def instructions_per_term(nest: ReduceNest) -> float:
    return sum(map(instruction_count, nest.factors)) + 2 + 2 * len(nest.borders)


def seconds(nest: ReduceNest, parallel_lanes: int) -> float:
    axes, sizes = (*nest.kept, *nest.reduced), [b.dtype.itemsize for b in nest.buffers]
    moved = sum(distinct_elements(axes, index) * size for index, size in enumerate(sizes))
    if nest.borders:  # Windows overlap, and the caches serve the repeated reads.
        moved = min(moved, 4 * example(count(nest.kept)) * sizes[0])
    instructions = example(count(axes)) * instructions_per_term(nest) * len(nest.factors)
    return speeds.roofline(moved, instructions, parallel_lanes)
