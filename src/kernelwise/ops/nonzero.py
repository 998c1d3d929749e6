"""nonzero: the coordinates at which a mask is set."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import EDGE_EXTENTS, Sample
from kernelwise.ops.internal import InternalOp


class Nonzero(InternalOp):
    """It gives a row for each axis and `count` columns. Those beyond the last set element are 0."""

    name = "nonzero"
    operands = ("mask",)

    def describe(self, problem: Problem[None], out: Operand | None) -> None:
        (mask,), count = problem.inputs, problem.options["count"]
        if mask.dtype != dtypes.boolean:
            raise DTypeError(f"nonzero: the mask ({mask}) must be bool")
        if count < 0:
            raise ShapeError(f"nonzero: the count is {count}")
        self.set_output(problem, out, Operand(dtypes.int64, (mask.ndim, count)))

    def reference(self, problem: Problem[None], inputs: Sequence[Any]) -> np.ndarray:
        result = np.zeros(problem.output.shape, np.int64)
        found = np.argwhere(inputs[0])[: result.shape[1]]
        result[:, : len(found)] = found.T
        return result

    def samples(self) -> Iterator[Sample]:
        yield from (Sample({"mask": (n,)}, {"count": n // 2}) for n in (0, *EDGE_EXTENTS[::2]))
        for shape in (7, 300), (90, 2, 3), (0, 4):
            yield from (Sample({"mask": shape}, {"count": count}) for count in (20, 2000))
