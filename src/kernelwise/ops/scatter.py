"""scatter: a copy of an array in which slices, picked along one axis, are updated."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import EDGE_EXTENTS, Sample, Work
from kernelwise.ops.gather import within_axis
from kernelwise.ops.internal import InternalOp, Lines

REDUCTIONS = ("none", "add", "multiply", "minimum", "maximum")


class Scatter(InternalOp):
    """Updates apply in order, so the last of equal indices wins. Indices are as `gather`'s."""

    name = "scatter"
    operands = ("x", "indices", "updates")

    def describe(self, problem: Problem[Lines], out: Operand | None) -> None:
        (x, indices, updates), axis = problem.inputs, self.axis(problem)
        self.choice(problem, "reduction", REDUCTIONS)
        self.require_real(x)
        if indices.dtype not in dtypes.INTEGERS or updates.dtype != x.dtype:
            raise DTypeError(f"scatter: {indices} must be integers, and {updates} like {x}")
        if problem.options["reduction"] != "none" and dtypes.is_narrow_float(x.dtype):
            raise DTypeError(f"scatter: a reduction needs {x} in a wider dtype")
        if indices.ndim != 1 or (indices.size and not x.shape[axis]):
            raise ShapeError(f"scatter: {indices} cannot index axis {axis} of shape {x.shape}")
        if updates.shape != (shape := (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])):
            raise ShapeError(f"scatter: updates have shape {updates.shape}, and not {shape}")
        self.set_output(problem, out, Operand(x.dtype, x.shape))
        problem.detail = Lines.of(x.shape, axis)

    def reference(self, problem: Problem[Lines], inputs: Sequence[Any]) -> np.ndarray:
        (x, indices, updates), axis = inputs, self.axis(problem)
        result, indices = np.array(x, order="C"), within_axis(self.name, indices, x.shape[axis])
        target, updates = np.moveaxis(result, axis, 0), np.moveaxis(updates, axis, 0)
        if (reduction := problem.options["reduction"]) != "none":
            getattr(np, reduction).at(target, indices, updates)
        else:
            places, from_end = np.unique(indices[::-1], return_index=True)
            target[places] = updates[::-1][from_end]
        return result

    def work(self, problem: Problem[Lines]) -> Work:
        x, indices, updates = problem.inputs
        moved = 2 * x.nbytes + indices.nbytes + 3 * updates.nbytes
        return Work(3 * problem.detail.outer * indices.size, moved)

    def samples(self) -> Iterator[Sample]:
        for n in (*EDGE_EXTENTS[::5], 2100):
            yield Sample({"x": (5, n), "indices": (9,), "updates": (9, n)})
        for reduction in REDUCTIONS:
            shapes = {"x": (3, 6, 35), "indices": (11,), "updates": (3, 11, 35)}
            yield Sample(shapes, {"axis": 1, "reduction": reduction})
        yield Sample({"x": (4, 9), "indices": (30,), "updates": (4, 30)}, {"axis": 1})
        yield Sample({"x": (9,), "indices": (0,), "updates": (0,)})
