"""Predicts how long a fold takes on one thread."""

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.strided import VectorAccess
from kernelwise.backends.cpu.reduce.fold import LINES_TOGETHER, Fold
from kernelwise.core.arrays.integers import floor_power_of_two
from kernelwise.core.arrays.sizes import example, is_symbolic, typical
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.sweeps import instruction_count, operation_count

_TYPICAL_EXTENT = 64


def _cycles(fold: Fold) -> float:
    outputs, depth, axis = fold.outputs, fold.depth, fold.vector_axis
    lanes = min(
        target().isa.vector_bytes // fold.term.dtype.itemsize, floor_power_of_two(axis.extent)
    )
    strides = [VectorAccess.of(fold.dtypes[i], axis.strides[i]).step for i in range(fold.inputs)]
    terms = outputs * depth * sum(0.7 / lanes if stride in (0, 1) else 1 for stride in strides)
    if operation_count(fold.term) > 1:  # one operation hides behind the loads
        terms += outputs * depth * instruction_count(fold.term) / (2 * lanes)
    # Each pass of the innermost loop pays for starting, and for adding its sum to a total.
    runs = outputs * depth / max(1, fold.reduced[-1].extent)
    if fold.along:
        overlap = 2 if fold.kept[-1].extent >= LINES_TOGETHER else 1
        return terms + (15 * runs + 10 * outputs) / overlap
    per_run = 3 * (1 + fold.reduced[-1].extent % 8) / lanes + 30 / axis.extent
    return terms + runs * per_run + outputs


def moved_bytes(problem: Problem) -> int:
    return example(problem.output.nbytes) + sum(
        x.at_example().distinct_bytes for x in problem.inputs
    )


def fold_seconds(problem: Problem, fold: Fold) -> float:
    return speeds.roofline(_cycles(fold), moved_bytes(problem)) if fold.outputs else speeds.CALL


def work_seconds(problem: Problem, fold: Fold) -> float:
    """The time to give a launch, at the example of any symbolic size.

    A general program scales it to other sizes, so it leaves out a tiny example's overheads.
    """
    if not is_symbolic(*fold.kept, *fold.reduced):
        return fold_seconds(problem, fold)
    kept, reduced = (
        [Axis(typical(axis.extent, _TYPICAL_EXTENT), example(axis.strides)) for axis in axes]
        for axes in (fold.kept, fold.reduced)
    )
    ordinary = fold._replace(kept=kept, reduced=reduced)
    share = example(fold.outputs) * example(fold.depth) / max(1, ordinary.outputs * ordinary.depth)
    return speeds.roofline(_cycles(ordinary) * share, moved_bytes(problem)) - speeds.CALL
