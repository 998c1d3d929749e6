"""gather: slices of an array, picked along one axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.errors import BoundsError, DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import EDGE_EXTENTS, Sample, Work, moving_strides
from kernelwise.ops.internal import InternalOp

OUT_OF_BOUNDS = "an index is out of bounds"


def within_axis(op: str, indices: np.ndarray, extent: int) -> np.ndarray:
    """Indices as `Gather` takes them."""
    if (indices < 0).any():
        raise BoundsError(f"{op}: {OUT_OF_BOUNDS}")
    return np.asarray(np.minimum(indices.astype(np.uint64), max(0, extent - 1)), np.intp)


class Gather(InternalOp):
    """Its `detail` is the axis. A negative index is an error; one too large picks the last slice.

    So the tuner's made-up indices suit every array. A caller marks a bad index by making it
    negative, in the sweep that also turns indices from the end into plain ones. The result has the
    memory order of x.
    """

    name = "gather"
    operands = ("x", "indices")

    def describe(self, problem: Problem[int], out: Operand | None) -> None:
        (x, indices), axis = problem.inputs, self.axis(problem)
        if indices.dtype not in dtypes.INTEGERS:
            raise DTypeError(f"gather: indices must be integers, not {indices.dtype}")
        if x.dtype.hasobject:
            raise DTypeError(f"gather: x ({x}) must hold plain values")
        if indices.ndim != 1 or (indices.size and not x.shape[axis]):
            raise ShapeError(f"gather: {indices} cannot index axis {axis} of shape {x.shape}")
        shape = (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
        order = shapes.ufunc_result_order([moving_strides(x)])
        strides = shapes.dense_strides(shape, x.dtype.itemsize, order)
        self.set_output(problem, out, Operand(x.dtype, shape, strides))
        problem.detail = axis

    def batch_axes(self, problem: Problem[int]) -> tuple[int, Mapping[int, int]]:
        return 1, {problem.detail: 0}

    def reference(self, problem: Problem[int], inputs: Sequence[Any]) -> np.ndarray:
        (x, indices), axis = inputs, problem.detail
        return np.asarray(np.take(x, within_axis(self.name, indices, x.shape[axis]), axis))

    def work(self, problem: Problem[int]) -> Work:
        return Work(problem.output.size, 2 * problem.output.nbytes + problem.inputs[1].nbytes)

    def samples(self) -> Iterator[Sample]:
        yield from (Sample({"x": (5, n), "indices": (3,)}, {"axis": 0}) for n in EDGE_EXTENTS[::5])
        yield from (Sample({"x": (9,), "indices": (n,)}) for n in EDGE_EXTENTS[::5])
        for axis in range(3):
            yield Sample({"x": (9, 6, 35), "indices": (11,)}, {"axis": axis})
