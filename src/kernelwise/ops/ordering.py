"""Ops that find the best elements or sort. As in NumPy, -0.0 equals 0.0."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import EDGE_EXTENTS, Sample, Work
from kernelwise.ops.internal import InternalOp, Lines

_SORT_STEPS = 16  # for each element of a radix sort


def _comparable(x: np.ndarray) -> np.ndarray:
    """NumPy does not know where a bfloat16 NaN belongs."""
    return x.astype(dtypes.working_dtype(x.dtype))


class ArgExtreme(InternalOp):
    """Where each line has its largest or smallest element. As in NumPy, a NaN beats all others."""

    name = "arg_extreme"
    operands = ("x",)

    def describe(self, problem: Problem[Lines], out: Operand | None) -> None:
        (x,), axis = problem.inputs, self.axis(problem)
        self.require_real(x)
        if not x.shape[axis]:
            raise ShapeError(f"arg_extreme: axis {axis} of shape {x.shape} is empty")
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        self.set_output(problem, out, Operand(dtypes.int64, shape))
        problem.detail = Lines.of(x.shape, axis)

    def reference(self, problem: Problem[Lines], inputs: Sequence[Any]) -> np.ndarray:
        x, axis = _comparable(inputs[0]), self.axis(problem)
        find: Any = np.argmax if problem.options["largest"] else np.argmin
        if problem.options["last"]:
            return np.asarray(x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=True))
        return np.asarray(find(x, axis, keepdims=True))

    def work(self, problem: Problem[Lines]) -> Work:
        (x,), out = problem.inputs, problem.output
        return Work(x.size // 4 + 8 * out.size, x.nbytes + out.nbytes)

    def samples(self) -> Iterator[Sample]:
        for n, axis in product((*EDGE_EXTENTS[::3], 4099), (0, 1)):
            yield Sample({"x": (5, n)}, {"axis": axis})
        for n, axis in product((3, 35, 2100), (1, 2)):
            yield Sample({"x": (2, 6, n)}, {"axis": axis, "largest": False, "last": True})


class TopK(InternalOp):
    """The k best elements along the last axis, in order, and where they are.

    Of equal elements the one with the lower index comes first. NaN counts as the largest.
    """

    name = "top_k"
    operands = ("x",)

    def describe(self, problem: Problem[Lines], out: Operand | None) -> None:
        (x,), count = problem.inputs, problem.options["k"]
        self.require_real(x)
        if not x.ndim or not 0 <= count <= x.shape[-1]:
            raise ShapeError(f"top_k: k is {count}, which does not suit shape {x.shape}")
        self.set_output(problem, out, Operand(x.dtype, (*x.shape[:-1], count)))
        problem.later_outputs = (Operand(dtypes.int64, problem.output.shape),)
        problem.detail = Lines.of(x.shape, x.ndim - 1)

    def reference(self, problem: Problem[Lines], inputs: Sequence[Any]) -> Any:
        x = _comparable(inputs[0])
        if problem.options["largest"]:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        best = order[..., : problem.options["k"]]
        return np.take_along_axis(inputs[0], best, -1), best

    def work(self, problem: Problem[Lines]) -> Work:
        (x,), out = problem.inputs, problem.output
        return Work(x.size // 2 + 8 * _SORT_STEPS * out.size, x.nbytes + 3 * out.nbytes)

    def samples(self) -> Iterator[Sample]:
        for n in EDGE_EXTENTS[::3]:
            yield from (Sample({"x": (3, n)}, {"k": k}) for k in sorted({0, 1, n // 7, n}))
        yield from (Sample({"x": (4099,)}, {"k": k, "largest": False}) for k in (5, 47, 48, 300))


class SortRows(InternalOp):
    """A matrix's rows in stable lexicographic order, as their indices. NaN comes last.

    The second result says of each place whether its row differs from the one before.
    """

    name = "sort_rows"
    operands = ("x",)

    def describe(self, problem: Problem[None], out: Operand | None) -> None:
        (x,) = problem.inputs
        self.require_real(x)
        if x.ndim != 2:
            raise ShapeError(f"sort_rows: x ({x}) must have two axes")
        self.set_output(problem, out, Operand(dtypes.int64, x.shape[:1]))
        problem.later_outputs = (Operand(dtypes.boolean, x.shape[:1]),)

    def reference(self, problem: Problem[None], inputs: Sequence[Any]) -> Any:
        x = _comparable(inputs[0])
        order = np.lexsort(x.T[::-1]) if x.size else np.arange(len(x))
        a, b, differs = x[order[1:]], x[order[:-1]], np.ones(len(x), bool)
        differs[1:] = ((a != b) & ((a == a) | (b == b))).any(1)
        return order, differs

    def work(self, problem: Problem[None]) -> Work:
        return Work(_SORT_STEPS * problem.inputs[0].size, super().work(problem).bytes)

    def samples(self) -> Iterator[Sample]:
        return (Sample({"x": shape}) for shape in product((0, 1, 7, 48, 49, 5000), (0, 1, 3)))
