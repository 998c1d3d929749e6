"""add_index: each element plus its position. It makes a range whose length is symbolic."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import EDGE_EXTENTS, Sample
from kernelwise.ops.internal import InternalOp


class AddIndex(InternalOp):
    """Its `detail` is the dtype. Its input is usually one number, broadcast."""

    name = "add_index"
    operands = ("x",)

    def describe(self, problem: Problem, out: Operand | None) -> None:
        (x,) = problem.inputs
        if x.ndim != 1:
            raise ShapeError(f"add_index: x ({x}) must have one axis")
        if x.dtype != dtypes.int64:
            raise DTypeError(f"add_index: x ({x}) must be int64")
        self.set_output(problem, out, Operand(x.dtype, x.shape))
        problem.detail = x.dtype

    def reference(self, problem: Problem, inputs: Sequence[Any]) -> np.ndarray:
        return np.asarray(inputs[0] + np.arange(len(inputs[0])))

    def samples(self) -> Iterator[Sample]:
        return (Sample({"x": (n,)}) for n in (0, *EDGE_EXTENTS[::5]))
