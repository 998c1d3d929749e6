"""Plans `cuda_blas`. Sweeps copy the factors that cuBLAS cannot read, and apply any epilogue."""

from collections.abc import Sequence

import numpy as np

from kernelwise.backends.cuda import driver
from kernelwise.backends.cuda.common import launches
from kernelwise.backends.cuda.common.launches import (
    BlasCall,
    Buffer,
    CostedPlan,
    Matrices,
    count,
    is_always,
)
from kernelwise.backends.cuda.gemm import cost
from kernelwise.backends.cuda.gemm.operands import gemm_axes
from kernelwise.backends.cuda.gemm.plan import best_product
from kernelwise.backends.cuda.reduce.nest import ReduceNest, contraction_nest
from kernelwise.backends.cuda.sweep.plan import best_sweep
from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Strides
from kernelwise.core.arrays.sizes import same
from kernelwise.core.arrays.sweep import Axis, Sweep, merge_axes
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.plan import Launch
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.products import Contraction

_LARGEST = 2**31 - 1  # cuBLAS takes its sizes as C ints.


def _as_matrices(
    buffer: Buffer, index: int, dtype: np.dtype, batch: Sequence[Axis], down: Axis, across: Axis
) -> Matrices | None:
    """Describes array `index` of the axes to cuBLAS, or returns None if it must be copied."""
    size = dtype.itemsize
    outer = merge_axes([Axis(extent, (strides[index],)) for extent, strides in batch])
    batch_stride = outer[0].strides[0] if outer else 0
    regular_batch = len(outer) <= 1 and batch_stride >= 0 and batch_stride % size == 0
    if buffer.dtype != dtype or buffer.alignment < size or not regular_batch:
        return None
    for transposed, (near, far) in enumerate([(down, across), (across, down)]):
        leading = near.extent * size if is_always(far.extent, 1) else far.strides[index]
        contiguous = is_always(near.extent, 1) or same(near.strides[index], size)
        if contiguous and leading % size == 0 and near.extent <= leading // size <= _LARGEST:
            return Matrices(dtype, bool(transposed), leading // size, batch_stride // size)
    return None


def _workspace(dtype: np.dtype, axes: Sequence[Axis]) -> tuple[Matrices, Strides, CostedPlan]:
    """Lays out a dense workspace, and reserves it. Its last axis is cuBLAS's first."""
    strides = shapes.dense_strides(tuple(axis.extent for axis in axes), dtype.itemsize)
    batch_stride = count(axes[-2:]) if len(axes) > 2 else 0
    workspace = CostedPlan(extras=(count(axes) * dtype.itemsize,))
    return Matrices(dtype, False, axes[-1].extent, batch_stride), strides, workspace


def without_cublas(call: BlasCall) -> CostedPlan:
    """Plans the same product with our own kernels. The slots are a, b and c."""
    (m, n, k), matrices = call.sizes, (call.a, call.b, call.c)

    def strides(each: Matrices) -> list[int]:
        """Returns the bytes to the next row, column and matrix."""
        down, across = (each.leading, 1) if each.transposed else (1, each.leading)
        return [step * each.dtype.itemsize for step in (down, across, each.batch_stride)]

    a, b, c = map(strides, matrices)
    kept = [
        Axis(call.batch, (a[2], b[2], c[2])),
        Axis(n, (0, b[1], c[1])),
        Axis(m, (a[0], 0, c[0])),
    ]
    nest = ReduceNest(
        "sum",
        tuple(Expr.input(index, call.a.dtype).cast(call.c.dtype) for index in range(2)),
        2,
        Expr.input(0, call.c.dtype),
        tuple(Buffer(slot, each.dtype, each.dtype.itemsize) for slot, each in enumerate(matrices)),
        launches.loop_axes(kept, -1),
        launches.loop_axes([Axis(k, (a[1], b[0], 0))]),
    )
    return best_product(nest, len(matrices))


def cuda_blas(problem: Problem[Contraction]) -> CostedPlan:
    dtype = problem.detail.dtype
    if not dtypes.is_float(dtype):
        raise NoKernelError("cuBLAS is used for real floats only")
    launches.require_real(problem.detail.epilogue.expr)
    if not problem.output.size or not problem.detail.depth:
        raise NoKernelError("there is nothing to multiply")
    if error := driver.blas_load_error():
        raise NoKernelError(error)

    # cuBLAS writes column-major, so its first factor is the one with our output's innermost axis.
    nest = contraction_nest(problem)
    _, own, first = gemm_axes(nest)
    single = Axis(1, (0,) * len(nest.buffers))
    m, n, k = ((axes or [single])[-1] for axes in (own[first], own[1 - first], nest.reduced))
    batch = [axis for axis in nest.kept if axis is not m and axis is not n]
    if launches.any_reaches([m.extent, n.extent, k.extent, count(batch)], _LARGEST + 1):
        raise NoKernelError("cuBLAS counts in 32 bits")

    plan, factors, places = CostedPlan(), [], []
    for index, down, across in ((first, m, k), (1 - first, k, n)):
        buffer = nest.buffers[index]
        factor = _as_matrices(buffer, index, dtype, batch, down, across)
        if factor is None:
            varies = any(axis.strides[index] for axis in batch)
            axes = [*(batch if varies else []), across, down]
            factor, strides, workspace = _workspace(dtype, axes)
            shape, read = zip(*((axis.extent, axis.strides[index]) for axis in axes), strict=True)
            copy = Sweep(Expr.input(0, buffer.dtype).cast(dtype), shape, (read, strides))
            source, buffer = buffer, Buffer(plan.spare_slot(problem), dtype)
            plan += workspace + best_sweep(copy, [source, buffer])
        factors.append(factor)
        places.append((buffer.slot, 0))

    # Narrow floats are summed in float32 and stored so, or cuBLAS might round partial sums.
    sums, epilogue = nest.buffers[-1], CostedPlan()
    result = _as_matrices(sums, nest.output, nest.dtype, batch, m, n)
    if result is None or result.transposed or nest.epilogue.op != "input":
        axes = [*batch, n, m]
        result, strides, workspace = _workspace(nest.dtype, axes)
        sums = Buffer(plan.spare_slot(problem), nest.dtype)
        others = zip(*(axis.strides[2:] for axis in axes), strict=True)
        sweep = Sweep(nest.epilogue, tuple(axis.extent for axis in axes), (strides, *others))
        epilogue = workspace + best_sweep(sweep, [sums, *nest.buffers[2:]])
    call = BlasCall(factors[0], factors[1], result, (m.extent, n.extent, k.extent), count(batch))
    launch = Launch(call, (*places, (sums.slot, 0)))
    return plan + CostedPlan((launch,), cost.blas_seconds(problem, k.extent)) + epilogue
