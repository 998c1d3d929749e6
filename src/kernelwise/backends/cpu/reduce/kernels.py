"""Reductions. sum, mean, max and min have only one kernel, so that their bits never vary."""

from collections.abc import Sequence

from kernelwise.backends.cpu.common.declare import cpu_kernel, generated_dtypes
from kernelwise.backends.cpu.reduce.plan import Fold, fold_plan, fold_seconds
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.arrays.sweep import Axis, merged
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.pooling import Pooling
from kernelwise.ops.reductions import Reduction

_SHORT_LINE = 16  # below this, a vector for each line costs more than gathering across lines


def split_axes(
    shape: Shape, strides: Sequence[Strides], chosen: Sequence[int], lead: int = 0
) -> tuple[list[Axis], list[Axis], bool]:
    """The other axes and the chosen ones, each merged and in the `lead` array's memory order.

    Then whether vectors should run along the last chosen axis, rather than the last other.
    """

    def walk(wanted: bool) -> list[Axis]:
        axes = [
            Axis(n, tuple(s[i] for s in strides))
            for i, n in enumerate(shape)
            if n != 1 and (i in chosen) == wanted
        ]
        return merged(sorted(axes, key=lambda axis: -abs(axis.strides[lead]))) or [
            Axis(1, (0,) * len(strides))
        ]

    kept, reduced = walk(False), walk(True)
    line, other = reduced[-1], kept[-1]
    closer = abs(line.strides[lead]) < abs(other.strides[lead]) and (
        line.extent >= _SHORT_LINE or line.extent >= other.extent
    )
    return kept, reduced, line.extent > 1 and (other.extent == 1 or closer)


def _fold(problem: Problem) -> Fold:
    detail: Reduction = problem.detail
    output, rank, count = problem.output, len(detail.shape), len(problem.inputs)
    written = iter(
        s for axis, s in enumerate(output.strides) if output.ndim < rank or axis not in detail.axes
    )
    strides = [
        *detail.strides,
        tuple(0 if axis in detail.axes else next(written) for axis in range(rank)),
    ]
    largest = max(range(count), key=lambda index: problem.inputs[index].distinct_bytes)
    kept, reduced, along = split_axes(detail.shape, strides, detail.axes, largest)
    term = detail.term.cast(dtypes.working_dtype(detail.dtype))
    how, divisor = ("sum", detail.depth) if problem.op == "mean" else (problem.op, None)
    slots, types = tuple(range(count + 1)), tuple(x.dtype for x in (*problem.inputs, output))
    return Fold(how, term, count, kept, reduced, slots, types, detail.epilogue, along, divisor)


@cpu_kernel(
    ("sum", "mean", "max", "min"),
    supports=generated_dtypes,
    cost=lambda problem: fold_seconds(problem, _fold(problem)),
)
def simd_reduce(problem: Problem, threads: int) -> Plan:
    return fold_plan(problem, _fold(problem), threads)


def _windows_fit(problem: Problem) -> object:
    if not (answer := generated_dtypes(problem)):
        return answer
    inside = all(not s.before and s.span(s.out) <= s.extent for s in problem.detail.slides)
    return inside or Unsupported("a window reaches past the input")


def _pooling_fold(problem: Problem) -> Fold:
    detail: Pooling = problem.detail
    (x,), output, spatial = problem.inputs, problem.output, detail.roles.spatial
    slides = dict(zip(spatial, detail.slides, strict=True))
    moving = tuple(
        stride * (slides[i].stride if i in slides else 1) for i, stride in enumerate(x.strides)
    )
    taps = tuple(x.strides[axis] * slides[axis].dilation for axis in spatial)
    shape = (*output.shape, *(slide.window for slide in detail.slides))
    strides = [moving + taps, output.strides + (0,) * len(taps)]
    kept, reduced, along = split_axes(shape, strides, range(output.ndim, len(shape)))
    term = Expr.input(0, x.dtype).cast(detail.dtype).cast(detail.epilogue.accumulator)
    how, divisor = ("sum", detail.depth) if problem.op == "avg_pool" else ("max", None)
    return Fold(
        how,
        term,
        1,
        kept,
        reduced,
        (0, 1),
        (x.dtype, output.dtype),
        detail.epilogue,
        along,
        divisor,
    )


@cpu_kernel(
    ("max_pool", "avg_pool"),
    supports=_windows_fit,
    cost=lambda problem: fold_seconds(problem, _pooling_fold(problem)),
)
def simd_fold(problem: Problem, threads: int) -> Plan:
    """Each window as a reduction. It stages nothing, which suits large and global windows."""
    return fold_plan(problem, _pooling_fold(problem), threads)
