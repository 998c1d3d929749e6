"""scatter: a copy of an array in which slices, picked by index, are updated."""

from collections.abc import Iterator, Sequence
from math import prod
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
    """Updates apply in order, so the last of equal indices wins. Indices are as `gather`'s.

    They count through `span` axes from `axis` on, in C order. So a model's output needs no reshape,
    which would copy it.
    """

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
        stop = axis + problem.options["span"]
        lines = Lines(prod(x.shape[:axis]), prod(x.shape[axis:stop]), prod(x.shape[stop:]))
        if not axis <= stop <= x.ndim or indices.ndim != 1 or (indices.size and not lines.extent):
            raise ShapeError(f"scatter: {indices} cannot index axes {axis}:{stop} of {x}")
        if updates.shape != (shape := (*x.shape[:axis], indices.size, *x.shape[stop:])):
            raise ShapeError(f"scatter: updates have shape {updates.shape}, and not {shape}")
        self.set_output(problem, out, Operand(x.dtype, x.shape))
        problem.detail = lines

    def reference(self, problem: Problem[Lines], inputs: Sequence[Any]) -> np.ndarray:
        (x, indices, updates), (outer, extent, inner) = inputs, problem.detail
        result, indices = np.array(x, order="C"), within_axis(self.name, indices, extent)
        target = result.reshape(outer, extent, inner).swapaxes(0, 1)
        updates = updates.reshape(outer, len(indices), inner).swapaxes(0, 1)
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
        yield Sample({"x": (2, 3, 5), "indices": (30,), "updates": (30, 5)}, {"span": 2})
        yield Sample({"x": (9,), "indices": (0,), "updates": (0,)})
