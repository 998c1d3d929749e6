"""cuBLAS for matmul and linear. Sweeps stage what it cannot read, and apply an epilogue."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernelwise.backends.cuda import driver, folds, speeds
from kernelwise.backends.cuda.launches import BlasCall, Buffer, Draft, Matrices, count, require_real
from kernelwise.backends.cuda.product_kernels import best_product
from kernelwise.backends.cuda.products import by_factor
from kernelwise.backends.cuda.sweep_kernels import best_sweep
from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Strides
from kernelwise.core.arrays.sweep import Axis, Sweep, merged
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.plan import Launch
from kernelwise.core.kernels.problem import Problem

_LARGEST = 2**31 - 1  # its sizes are C ints
_SHARE_OF_PEAK = 0.9


def _as_matrices(
    buffer: Buffer, index: int, dtype: np.dtype, batch: Sequence[Axis], down: Axis, across: Axis
) -> Matrices | None:
    """The array at `index` of the axes' strides, if cuBLAS can take it where it is."""
    size = dtype.itemsize
    outer = merged([Axis(extent, (strides[index],)) for extent, strides in batch])
    apart = outer[0].strides[0] if outer else 0
    if (
        buffer.dtype != dtype
        or buffer.alignment < size
        or len(outer) > 1
        or apart < 0
        or apart % size
    ):
        return None
    for transposed, (near, far) in enumerate([(down, across), (across, down)]):
        leading = far.strides[index] if far.extent > 1 else near.extent * size
        together = near.extent == 1 or near.strides[index] == size
        if together and leading % size == 0 and near.extent <= leading // size <= _LARGEST:
            return Matrices(dtype, bool(transposed), leading // size, apart // size)
    return None


def _dense(dtype: np.dtype, axes: Sequence[Axis]) -> tuple[Matrices, Strides, Draft]:
    """A workspace whose last axis is cuBLAS's first: its matrices, its strides and its extra."""
    strides = shapes.dense_strides(tuple(axis.extent for axis in axes), dtype.itemsize)
    apart = count(axes[-2:]) if len(axes) > 2 else 0
    workspace = Draft(extras=(count(axes) * dtype.itemsize,))
    return Matrices(dtype, False, axes[-1].extent, apart), strides, workspace


def without_cublas(call: BlasCall) -> Draft:
    """The same product by our own kernels, over the slots a, b and c."""
    (m, n, k), matrices = call.sizes, (call.a, call.b, call.c)

    def distances(each: Matrices) -> list[int]:
        """In bytes, to the next row, column and matrix."""
        down, across = (each.leading, 1) if each.transposed else (1, each.leading)
        return [step * each.dtype.itemsize for step in (down, across, each.apart)]

    a, b, c = map(distances, matrices)
    kept = [
        Axis(call.batch, (a[2], b[2], c[2])),
        Axis(n, (0, b[1], c[1])),
        Axis(m, (a[0], 0, c[0])),
    ]
    fold = folds.Fold(
        "sum",
        tuple(Expr.input(index, call.a.dtype).cast(call.c.dtype) for index in range(2)),
        2,
        Expr.input(0, call.c.dtype),
        tuple(Buffer(slot, each.dtype, each.dtype.itemsize) for slot, each in enumerate(matrices)),
        folds.ordered(kept, -1),
        folds.ordered([Axis(k, (a[1], b[0], 0))]),
    )
    return best_product(fold, len(matrices))


def cuda_blas(problem: Problem) -> Draft:
    dtype = problem.detail.dtype
    if not dtypes.is_float(dtype):
        raise NoKernelError("cuBLAS is used for real floats only")
    require_real(problem.detail.epilogue.expr)
    if not problem.output.size or not problem.detail.depth:
        raise NoKernelError("there is nothing to multiply")
    if fault := driver.blas_fault():
        raise NoKernelError(fault)

    # Its result is column-major, so its first factor is the one along which ours lies together.
    fold = folds.of_contraction(problem)
    _, own, first = by_factor(fold)
    single = Axis(1, (0,) * len(fold.buffers))
    m, n, k = ((axes or [single])[-1] for axes in (own[first], own[1 - first], fold.depth))
    batch = [axis for axis in fold.kept if axis is not m and axis is not n]
    if max(m.extent, n.extent, k.extent, count(batch)) > _LARGEST:
        raise NoKernelError("cuBLAS counts in 32 bits")

    draft, factors, places = Draft(), [], []
    for index, down, across in ((first, m, k), (1 - first, k, n)):
        buffer = fold.buffers[index]
        factor = _as_matrices(buffer, index, dtype, batch, down, across)
        if factor is None:
            varies = any(axis.strides[index] for axis in batch)
            axes = [*(batch if varies else []), across, down]
            factor, strides, workspace = _dense(dtype, axes)
            shape, read = zip(*((axis.extent, axis.strides[index]) for axis in axes), strict=True)
            copy = Sweep(Expr.input(0, buffer.dtype).cast(dtype), shape, (read, strides))
            source, buffer = buffer, Buffer(draft.spare_slot(problem), dtype)
            draft += workspace + best_sweep(copy, [source, buffer])
        factors.append(factor)
        places.append((buffer.slot, 0))

    # Narrow floats are summed in float32 and stored so, or cuBLAS might round partial sums.
    sums, ending = fold.buffers[-1], Draft()
    result = _as_matrices(sums, fold.output, fold.dtype, batch, m, n)
    if result is None or result.transposed or fold.ending.op != "input":
        axes = [*batch, n, m]
        result, strides, workspace = _dense(fold.dtype, axes)
        sums = Buffer(draft.spare_slot(problem), fold.dtype)
        others = zip(*(axis.strides[2:] for axis in axes), strict=True)
        sweep = Sweep(fold.ending, tuple(axis.extent for axis in axes), (strides, *others))
        ending = workspace + best_sweep(sweep, [sums, *fold.buffers[2:]])
    call = BlasCall(factors[0], factors[1], result, (m.extent, n.extent, k.extent), count(batch))
    moved = sum(operand.distinct_bytes for operand in (*problem.inputs[:2], problem.output))
    seconds = speeds.roofline(moved, problem.output.size * k.extent / _SHARE_OF_PEAK)
    return draft + Draft((Launch(call, (*places, (sums.slot, 0))),), seconds) + ending
