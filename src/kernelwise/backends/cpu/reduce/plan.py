"""Declares the reduction kernels. Each reduction has only one, so its bits never vary.

They stand apart from `launch`, so that a family that imports it does not declare them out of order.
"""

from kernelwise.backends.cpu.common.declare import cpu_kernel, supports_dtypes
from kernelwise.backends.cpu.reduce.cost import fold_seconds
from kernelwise.backends.cpu.reduce.fold import Fold, split_axes
from kernelwise.backends.cpu.reduce.launch import fold_plan
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import example, is_symbolic
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.pooling import Pooling
from kernelwise.ops.reductions import Reduction


def _fold(problem: Problem[Reduction]) -> Fold:
    detail, output, count = problem.detail, problem.output, len(problem.inputs)
    rank = len(detail.shape)
    written = iter(
        s for axis, s in enumerate(output.strides) if output.ndim < rank or axis not in detail.axes
    )
    output_strides = tuple(0 if axis in detail.axes else next(written) for axis in range(rank))
    strides = [*detail.strides, output_strides]
    term = detail.term.cast(dtypes.working_dtype(detail.dtype))
    order_matters = dtypes.is_float(term.dtype)  # in a maximum too, for the sign of a tied zero
    lengths = tuple(x.distinct_bytes for x in problem.inputs)
    # The largest input sets the order. Where that cannot change the bits, it needs no guard.
    largest = max(range(count), key=(lengths if order_matters else example(lengths)).__getitem__)
    kept, reduced, horizontal = split_axes(
        detail.shape, strides, detail.axes, largest, order_matters
    )
    how, divisor = ("sum", detail.depth) if problem.op == "mean" else (problem.op, None)
    slots, types = tuple(range(count + 1)), tuple(x.dtype for x in (*problem.inputs, output))
    return Fold(how, term, count, kept, reduced, slots, types, detail.epilogue, horizontal, divisor)


@cpu_kernel(
    ("sum", "mean", "prod", "max", "min"),
    supports=supports_dtypes,
    cost=lambda problem: fold_seconds(problem, _fold(problem)),
)
def simd_reduce(problem: Problem, threads: int) -> Plan:
    return fold_plan(problem, _fold(problem), threads)


def _windows_fit(problem: Problem[Pooling]) -> object:
    if not (answer := supports_dtypes(problem)):
        return answer
    inside = not problem.detail.may_overhang(padded=False)
    return inside or Unsupported("a window reaches past the input")


def _pooling_fold(problem: Problem[Pooling]) -> Fold:
    detail = problem.detail
    (x,), output, spatial = problem.inputs, problem.output, detail.roles.spatial
    window_axes = dict(zip(spatial, detail.window_axes, strict=True))
    moving = tuple(
        stride * (window_axes[i].stride if i in window_axes else 1)
        for i, stride in enumerate(x.strides)
    )
    taps = tuple(x.strides[axis] * window_axes[axis].dilation for axis in spatial)
    shape = (*output.shape, *(slide.window for slide in detail.window_axes))
    strides = [moving + taps, output.strides + (0,) * len(taps)]
    # Axes would merge only at the sizes that the stride happens to divide.
    window, merges = range(output.ndim, len(shape)), not is_symbolic(detail.window_axes)
    kept, reduced, horizontal = split_axes(shape, strides, window, merges=merges)
    term = Expr.input(0, x.dtype).cast(detail.dtype).cast(detail.epilogue.accumulator)
    how, divisor = ("sum", detail.depth) if problem.op == "avg_pool" else ("max", None)
    types = (x.dtype, output.dtype)
    return Fold(how, term, 1, kept, reduced, (0, 1), types, detail.epilogue, horizontal, divisor)


@cpu_kernel(
    ("max_pool", "avg_pool"),
    supports=_windows_fit,
    cost=lambda problem: fold_seconds(problem, _pooling_fold(problem)),
)
def simd_fold(problem: Problem, threads: int) -> Plan:
    """Reduces each window without copying it to scratch, which suits large and global ones."""
    return fold_plan(problem, _pooling_fold(problem), threads)
