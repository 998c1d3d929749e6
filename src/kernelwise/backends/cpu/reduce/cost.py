"""Predicts how long a fold takes on one thread."""

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.strided import VectorAccess
from kernelwise.backends.cpu.reduce.fold import LINES_TOGETHER, Fold
from kernelwise.core.arrays.integers import floor_power_of_two
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.sweeps import instruction_count, operation_count


def fold_seconds(problem: Problem, fold: Fold) -> float:
    outputs, depth, axis = fold.outputs, fold.depth, fold.vector_axis
    if not outputs:
        return speeds.CALL
    lanes = min(32 // fold.term.dtype.itemsize, floor_power_of_two(axis.extent))
    strides = [VectorAccess.of(fold.dtypes[i], axis.strides[i]).step for i in range(fold.inputs)]
    terms = outputs * depth * sum(0.7 / lanes if stride in (0, 1) else 1 for stride in strides)
    if operation_count(fold.term) > 1:  # one operation hides behind the loads
        terms += outputs * depth * instruction_count(fold.term) / (2 * lanes)
    # Each pass of the innermost loop pays for starting, and for adding its sum to a total.
    runs = outputs * depth / max(1, fold.reduced[-1].extent)
    if fold.along:
        overlap = 2 if fold.kept[-1].extent >= LINES_TOGETHER else 1
        cycles = terms + (15 * runs + 10 * outputs) / overlap
    else:
        per_run = 3 * (1 + fold.reduced[-1].extent % 8) / lanes + 30 / axis.extent
        cycles = terms + runs * per_run + outputs
    moved = problem.output.nbytes + sum(x.distinct_bytes for x in problem.inputs)
    return speeds.roofline(cycles, moved)
