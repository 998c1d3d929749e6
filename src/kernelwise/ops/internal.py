"""What the ops that only graphs use have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.errors import ArgumentError, DTypeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import Op, require_out_shape, store_in_out


class Lines(NamedTuple):
    """A shape as seen from one axis: the product before it, its extent and the product after it."""

    outer: int
    extent: int
    inner: int

    @staticmethod
    def of(shape: shapes.Shape, axis: int) -> Lines:
        return Lines(prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :]))


class InternalOp(Op):
    """Unless it says otherwise, it has C-contiguous results and no rounding error."""

    kind = "indexing"
    same_bits = True

    def axis(self, problem: Problem) -> int:
        given, rank = problem.options["axis"], problem.inputs[0].ndim
        return shapes.normalise_axes(self.name, "axis", given, rank)[0]

    def choice(self, problem: Problem, name: str, allowed: Sequence[str]) -> None:
        if (value := problem.options[name]) not in allowed:
            raise ArgumentError(f"{self.name}: {name} is {value!r}, and not one of {allowed}")

    def require_real(self, *operands: Operand) -> None:
        for x in operands:
            if not (x.dtype.isnative and (x.dtype.kind in "biu" or dtypes.is_float(x.dtype))):
                raise DTypeError(f"{self.name}: {x} must hold real numbers in native byte order")

    def require_floats(self, *operands: Operand) -> None:
        if {x.dtype for x in operands} not in ({dtypes.float32}, {dtypes.float64}):
            raise DTypeError(f"{self.name}: {operands} must be all float32 or all float64")

    def set_output(self, problem: Problem, out: Operand | None, result: Operand) -> None:
        problem.output = out or result
        require_out_shape(self.name, result.shape, problem.output)
        if problem.output.dtype != result.dtype:
            raise DTypeError(f"{self.name}: the result is {result.dtype} but out is {out}")

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        names = tuple(name for name in self.operands if arguments.get(name) is not None)
        arrays = [np.asarray(arguments[name]) for name in names]
        options = {n: x for n, x in arguments.items() if n not in (*self.operands, "out")}
        problem = self.problem(names, tuple(map(Operand.of, arrays)), options, None)
        return store_in_out(self.reference(problem, arrays), arguments.get("out"))

    def allowed_error(self, problem: Problem, inputs: Sequence[Any], expected: np.ndarray) -> Any:
        return 0
