"""gather: slices of an array, picked along one axis. It serves models, and is not public."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.errors import BoundsError, DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import (
    EDGE_EXTENTS,
    Op,
    Sample,
    Work,
    moving_strides,
    require_out_shape,
    store_in_out,
)

OUT_OF_BOUNDS = "an index is out of bounds"


def within_axis(op: str, indices: np.ndarray, extent: int) -> np.ndarray:
    """Indices as `Gather` takes them."""
    if (indices < 0).any():
        raise BoundsError(f"{op}: {OUT_OF_BOUNDS}")
    return np.asarray(np.minimum(indices.astype(np.uint64), max(0, extent - 1)), np.intp)


class Gather(Op):
    """Its `detail` is the axis. A negative index is an error; one too large picks the last slice.

    So the tuner's made-up indices suit every array. A caller marks a bad index by making it
    negative, in the sweep that also turns indices from the end into plain ones.
    """

    name = "gather"
    kind = "indexing"
    operands = ("x", "indices")
    same_bits = True

    def describe(self, problem: Problem[int], out: Operand | None) -> None:
        (x, indices), options = problem.inputs, problem.options
        (axis,) = shapes.normalise_axes(self.name, "axis", options["axis"], x.ndim)
        if indices.dtype not in dtypes.INTEGERS:
            raise DTypeError(f"gather: indices must be integers, not {indices.dtype}")
        if x.dtype.hasobject or (out is not None and out.dtype != x.dtype):
            raise DTypeError(f"gather: x ({x}) must hold plain values, and out the same dtype")
        if indices.ndim != 1 or (indices.size and not x.shape[axis]):
            raise ShapeError(f"gather: {indices} cannot index axis {axis} of shape {x.shape}")
        shape = (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
        if out is None:
            order = shapes.ufunc_result_order([moving_strides(x)])
            out = Operand(x.dtype, shape, shapes.dense_strides(shape, x.dtype.itemsize, order))
        require_out_shape(self.name, shape, out)
        problem.output, problem.detail = out, axis

    def batch_axes(self, problem: Problem[int]) -> tuple[int, Mapping[int, int]]:
        return 1, {problem.detail: 0}

    def reference(self, problem: Problem[int], inputs: Sequence[Any]) -> np.ndarray:
        x, indices = inputs
        return np.asarray(self.numpy({"x": x, "indices": indices, "axis": problem.detail}))

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        x, indices, axis = (arguments[name] for name in ("x", "indices", "axis"))
        within = within_axis(self.name, indices, x.shape[axis])
        return store_in_out(np.take(x, within, axis), arguments.get("out"))

    def allowed_error(
        self, problem: Problem[int], inputs: Sequence[Any], expected: np.ndarray
    ) -> Any:
        return 0

    def work(self, problem: Problem[int]) -> Work:
        return Work(problem.output.size, 2 * problem.output.nbytes + problem.inputs[1].nbytes)

    def samples(self) -> Iterator[Sample]:
        yield from (Sample({"x": (5, n), "indices": (3,)}, {"axis": 0}) for n in EDGE_EXTENTS[::5])
        yield from (Sample({"x": (9,), "indices": (n,)}) for n in EDGE_EXTENTS[::5])
        for axis in range(3):
            yield Sample({"x": (9, 6, 35), "indices": (11,)}, {"axis": axis})
