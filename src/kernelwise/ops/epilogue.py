"""Elementwise work that a kernel does on each sum before storing it: bias, activation, residual."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.kernels.problem import Operand
from kernelwise.ops import terms
from kernelwise.ops.interpreter import interpret


class Epilogue(NamedTuple):
    """Input 0 of `expr` is the sum, and the others are `operands`.

    Each of those is an input of the problem, by number, with its strides over the output's shape.
    """

    expr: Expr
    accumulator: np.dtype
    operands: tuple[tuple[int, Strides], ...] = ()

    @staticmethod
    def rounding(accumulator: np.dtype, dtype: np.dtype) -> Epilogue:
        return Epilogue(Expr.input(0, accumulator).cast(dtype), accumulator)

    @staticmethod
    def biased(
        accumulator: np.dtype, dtype: np.dtype, index: int, bias: np.dtype, strides: Strides
    ) -> Epilogue:
        """The bias is added before the sum is rounded."""
        addend = Expr.input(1, bias).cast(dtype).cast(accumulator)
        total = Expr("add", accumulator, (Expr.input(0, accumulator), addend))
        return Epilogue(total.cast(dtype), accumulator, ((index, strides),))

    def followed_by(
        self, expr: Expr, extra: Sequence[tuple[int, Operand]], shape: Shape
    ) -> Epilogue:
        """Input 0 of `expr` is this epilogue's result. `extra` numbers its other inputs."""
        first = len(self.operands) + 1
        reads = [Expr.input(first + n, operand.dtype) for n, (_, operand) in enumerate(extra)]
        added = [(n, shapes.broadcast_strides(x.shape, x.strides, shape)) for n, x in extra]
        operands = (*self.operands, *added)
        return Epilogue(expr.substitute([self.expr, *reads]), self.accumulator, operands)

    def into(self, op: str, out: Operand | None) -> Epilogue:
        return (
            self if out is None else self._replace(expr=terms.cast_to_out(op, self.expr, out.dtype))
        )

    def apply(self, sums: np.ndarray, inputs: Sequence[Any], shape: Shape) -> np.ndarray:
        """Apply it with NumPy. The inputs must have the strides that the problem states."""
        views = [
            as_strided(np.asarray(inputs[index]), shape, strides)
            for index, strides in self.operands
        ]
        return interpret(self.expr, [sums.astype(self.accumulator), *views])


def accumulator_for(dtype: np.dtype) -> np.dtype:
    """Narrow floats sum in float32. Integers wrap, so any wider one gives the same low bits."""
    narrow_integer = dtype.kind in "biu" and dtype.itemsize < 4
    return dtypes.int32 if narrow_integer else dtypes.working_dtype(dtype)
