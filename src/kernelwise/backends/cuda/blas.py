"""cuBLAS for matmul and linear. Sweeps stage what it cannot read, and apply an epilogue."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernelwise.backends.cuda import driver, folds, speeds
from kernelwise.backends.cuda.launches import BlasCall, Buffer, Draft, count, real_numbers
from kernelwise.backends.cuda.products import by_factor
from kernelwise.backends.cuda.sweep_kernels import best_sweep
from kernelwise.core import dtypes, shapes
from kernelwise.core.expressions import Expr
from kernelwise.core.kernel import Unsupported
from kernelwise.core.plan import Launch
from kernelwise.core.problem import Problem
from kernelwise.core.sweep import Axis, Sweep, merged

_LARGEST = 2**31 - 1  # its sizes are C ints
_SHARE_OF_PEAK = 0.9

_Matrices = tuple[np.dtype, bool, int, int]


def _as_matrices(
    buffer: Buffer, index: int, dtype: np.dtype, batch: Sequence[Axis], down: Axis, across: Axis
) -> _Matrices | None:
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
            return dtype, bool(transposed), leading // size, apart // size
    return None


def _dense(dtype: np.dtype, axes: Sequence[Axis]) -> tuple[_Matrices, tuple[int, ...], int]:
    """A workspace whose last axis is cuBLAS's first: its matrices, strides and size."""
    strides = shapes.dense_strides(tuple(axis.extent for axis in axes), dtype.itemsize)
    return (dtype, False, axes[-1].extent, count(axes[-2:])), strides, count(axes) * dtype.itemsize


def cuda_blas(problem: Problem) -> object:
    dtype, epilogue = problem.detail.dtype, problem.detail.epilogue
    if not dtypes.is_float(dtype):
        return Unsupported("cuBLAS is used for real floats only")
    if not (answer := real_numbers(epilogue.expr)):
        return answer
    if not problem.output.size or not problem.detail.depth:
        return Unsupported("there is nothing to multiply")
    if fault := driver.blas_fault():
        return Unsupported(fault)

    fold = folds.of_contraction(problem)
    batch, own = by_factor(fold)
    single = Axis(1, (0,) * len(fold.buffers))
    # Its result is column-major, so its first factor is the one along which ours lies together.
    first = int(not own[0] or bool(own[1] and own[1][-1] == fold.kept[-1]))
    m, n, k = ((axes or [single])[-1] for axes in (own[first], own[1 - first], fold.depth))
    batch = [axis for axis in fold.kept if axis is not m and axis is not n]
    if max(m.extent, n.extent, k.extent, count(batch)) > _LARGEST:
        return Unsupported("cuBLAS counts in 32 bits")

    draft, spare, matrices, places = Draft(), len(problem.inputs) + 1, [], []
    for index, down, across in ((first, m, k), (1 - first, k, n)):
        buffer = fold.buffers[index]
        found = _as_matrices(buffer, index, dtype, batch, down, across)
        if found is None:
            repeats = not any(axis.strides[index] for axis in batch)
            axes = [*([] if repeats else batch), across, down]
            found, strides, size = _dense(dtype, axes)
            found = (*found[:3], 0) if repeats else found
            shape, read = zip(*((axis.extent, axis.strides[index]) for axis in axes), strict=True)
            copy = Sweep(Expr.input(0, buffer.dtype).cast(dtype), shape, (read, strides))
            source, buffer = buffer, Buffer(spare + len(draft.extras), dtype)
            draft += best_sweep(copy, [source, buffer]) + Draft(extras=(size,))
        matrices.append(found)
        places.append((buffer.slot, 0))

    # Narrow floats are summed in float32 and stored so, or cuBLAS might round partial sums.
    sums, ending = fold.buffers[-1], Draft()
    found = _as_matrices(sums, fold.output, fold.dtype, batch, m, n)
    if found is None or found[1] or fold.ending.op != "input":
        axes = [*batch, n, m]
        found, strides, size = _dense(fold.dtype, axes)
        sums = Buffer(spare + len(draft.extras), fold.dtype)
        others = zip(*(axis.strides[2:] for axis in axes), strict=True)
        sweep = Sweep(fold.ending, tuple(axis.extent for axis in axes), (strides, *others))
        ending = best_sweep(sweep, [sums, *fold.buffers[2:]]) + Draft(extras=(size,))
    call = BlasCall((*matrices, found), (m.extent, n.extent, k.extent), count(batch))
    moved = sum(operand.distinct_bytes for operand in (*problem.inputs[:2], problem.output))
    seconds = speeds.roofline(moved, problem.output.size * k.extent / _SHARE_OF_PEAK)
    return draft + Draft((Launch(call, (*places, (sums.slot, 0))),), seconds) + ending
