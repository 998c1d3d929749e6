"""add_index: each element plus its position. It makes a range whose length is symbolic."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import EDGE_EXTENTS, Op, Sample, require_out_shape, store_in_out


class AddIndex(Op):
    """Its `detail` is the dtype. Its input is usually one number, broadcast. It is not public."""

    name = "add_index"
    kind = "indexing"
    operands = ("x",)
    same_bits = True

    def describe(self, problem: Problem, out: Operand | None) -> None:
        (x,) = problem.inputs
        if x.ndim != 1:
            raise ShapeError(f"add_index: x ({x}) must have one axis")
        problem.output, problem.detail = out or Operand(x.dtype, x.shape), x.dtype
        if {x.dtype, problem.output.dtype} != {dtypes.int64}:
            raise DTypeError(f"add_index: x ({x}) and out must be int64")
        require_out_shape(self.name, x.shape, problem.output)

    def reference(self, problem: Problem, inputs: Sequence[Any]) -> np.ndarray:
        return np.asarray(self.numpy({"x": inputs[0]}))

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        return store_in_out(arguments["x"] + np.arange(len(arguments["x"])), arguments.get("out"))

    def allowed_error(self, problem: Problem, inputs: Sequence[Any], expected: np.ndarray) -> Any:
        return 0

    def samples(self) -> Iterator[Sample]:
        return (Sample({"x": (n,)}) for n in (0, *EDGE_EXTENTS[::5]))
