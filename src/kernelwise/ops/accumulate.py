"""accumulate: running sums, products or log-sum-exps along an axis."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import DTypeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import EDGE_EXTENTS, Sample, Work
from kernelwise.ops.internal import InternalOp, Lines


class Accumulate(InternalOp):
    """Terms join the total one at a time, in x's dtype, as in NumPy and ONNX Runtime.

    Models take the phase of a sine from such sums, so another order would change their output.
    """

    name = "accumulate"
    operands = ("x",)

    def describe(self, problem: Problem[Lines], out: Operand | None) -> None:
        (x,) = problem.inputs
        self.choice(problem, "operation", ("add", "multiply", "logaddexp"))
        if problem.options["operation"] == "logaddexp":
            self.require_floats(x)
        if x.dtype not in (*dtypes.INTEGERS, dtypes.float32, dtypes.float64):
            raise DTypeError(f"accumulate: {x} must hold integers, float32 or float64")
        self.set_output(problem, out, Operand(x.dtype, x.shape))
        problem.detail = Lines.of(x.shape, self.axis(problem))

    def reference(self, problem: Problem[Lines], inputs: Sequence[Any]) -> np.ndarray:
        options, ufunc = problem.options, getattr(np, problem.options["operation"])
        direction = slice(None, None, -1 if options["reverse"] else 1)
        terms = inputs[0].reshape(problem.detail)[:, direction]
        if options["exclusive"]:
            terms = np.roll(terms, 1, axis=1)
            terms[:, :1] = ufunc.identity
        totals: np.ndarray = ufunc.accumulate(terms, 1, terms.dtype)
        return totals[:, direction].reshape(problem.output.shape)

    def allowed_error(
        self, problem: Problem[Lines], inputs: Sequence[Any], expected: np.ndarray
    ) -> Any:
        if problem.options["operation"] != "logaddexp":
            return 0
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        return 8 * problem.detail.extent * np.finfo(expected.dtype).eps * largest

    def work(self, problem: Problem[Lines]) -> Work:
        return Work(problem.output.size, 2 * problem.output.nbytes)

    def samples(self) -> Iterator[Sample]:
        for n in (0, *EDGE_EXTENTS[::5], 2100):
            yield from (Sample({"x": (5, n)}, {"axis": axis}) for axis in (0, 1))
        for axis in (1, 2):
            yield Sample({"x": (3, 6, 35)}, {"axis": axis, "exclusive": True, "reverse": True})
            yield Sample({"x": (3, 6, 35)}, {"axis": axis, "operation": "multiply"})
