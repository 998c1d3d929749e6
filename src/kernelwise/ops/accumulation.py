"""What ops that sum many terms have in common: their dtypes, and their error bounds."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import DTypeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops import promotion
from kernelwise.ops.definition import Op, ProblemKey, coarsest, require_out_shape
from kernelwise.ops.epilogue import Epilogue
from kernelwise.ops.terms import NeedsNumPy, UndecodableDType


def common_dtype(inputs: Sequence[Operand]) -> np.dtype:
    """Raises `UndecodableDType` for a user's dtype, which only its own kernels take."""
    for operand in inputs:
        info = dtypes.lookup(operand.dtype)
        if info is None:
            raise NeedsNumPy
        if not info.builtin:
            raise UndecodableDType(operand.dtype)
    return promotion.common([dtypes.native(operand.dtype) for operand in inputs])[0]


def float_dtype(op: str, inputs: Sequence[Operand]) -> np.dtype:
    """The dtype of a neural-network op. Integers alone give float64, as they do in a mean."""
    dtype = common_dtype(inputs)
    if dtype.kind == "c":
        raise DTypeError(f"{op}: not defined for {dtype}")
    return dtype if dtypes.is_float(dtype) else dtypes.float64


def widened(value: Any, dtype: np.dtype) -> np.ndarray:
    """Cast to the op's dtype, then to the widest of its kind, in which references compute."""
    array = np.asarray(value).astype(dtype, copy=False)
    if not dtypes.is_inexact(dtype):
        return array
    return array.astype(np.result_type(dtypes.working_dtype(dtype), np.float64), copy=False)


class AccumulatingOp(Op):
    """Its `detail` has a `dtype` and an `epilogue`, or is None for a user's dtype."""

    @abstractmethod
    def set_output_and_detail(self, problem: Problem, out: Operand | None) -> None:
        """Check the call too. It may raise `UndecodableDType` after `set_output_shape`."""

    @abstractmethod
    def before_epilogue(self, problem: Problem, inputs: Sequence[Any]) -> Any:
        """The reference's result before its epilogue, and so before it is rounded."""

    @abstractmethod
    def magnitude(self, problem: Problem, inputs: Sequence[Any]) -> Any:
        """The bound on each element's error, in units of the accumulator's eps."""

    def describe(self, problem: Problem, out: Operand | None) -> None:
        try:
            self.set_output_and_detail(problem, out)
        except UndecodableDType as opaque:
            problem.output = out or Operand(opaque.dtype, problem.output.shape)

    def set_output_shape(self, problem: Problem, shape: Shape, out: Operand | None) -> None:
        """Fix the result's shape; its dtype follows once the inputs' are known to be built in."""
        if out is not None:
            require_out_shape(self.name, shape, out)
        problem.output = out or Operand(problem.inputs[0].dtype, shape)

    def has_reference(self, problem: Problem) -> bool:
        return problem.detail is not None

    def reference(self, problem: Problem, inputs: Sequence[Any]) -> np.ndarray:
        epilogue: Epilogue = problem.detail.epilogue
        with np.errstate(all="ignore"):
            sums = np.asarray(self.before_epilogue(problem, inputs))
            return epilogue.apply(sums, inputs, problem.output.shape)

    def allowed_error(self, problem: Problem, inputs: Sequence[Any], expected: np.ndarray) -> Any:
        dtype = problem.detail.dtype
        if not dtypes.is_inexact(dtype):
            return 0
        # The kernel and the reference each round the result to store it.
        eps, tiny = coarsest(dtype, expected.dtype)
        storing = 2 * eps * np.maximum(np.abs(expected).astype(np.float64), tiny)
        summing_eps = float(dtypes.finfo(dtypes.working_dtype(dtype)).eps)
        return summing_eps * self.magnitude(problem, inputs) + storing

    def profile(self, problem: Problem) -> ProblemKey:
        pattern, extents = super().profile(problem)
        epilogue = getattr(problem.detail, "epilogue", None)
        weight_varies = getattr(problem.detail, "weight", None) is None
        return ProblemKey((*pattern, epilogue and epilogue.expr, weight_varies), extents)

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        """NumPy has no network ops. So a subclass counts as a plain array, unless it is masked."""
        given = {name: arguments[name] for name in self.operands if arguments[name] is not None}
        arrays = [np.asarray(value) for value in given.values()]
        for (name, value), array in zip(given.items(), arrays, strict=True):
            masked, info = isinstance(value, np.ma.MaskedArray), dtypes.lookup(array.dtype)
            if masked or info is None or not info.builtin:
                kind = "a masked array" if masked else dtypes.dtype_name(array.dtype)
                raise DTypeError(
                    f"{self.name}: {name} is {kind}, which neither kernelwise nor NumPy "
                    "has this op for"
                )
        options = {
            name: value for name, value in arguments.items() if name not in (*self.operands, "out")
        }
        problem = self.problem(tuple(given), tuple(map(Operand.of, arrays)), options, None)
        result = np.asarray(self.reference(problem, arrays), order="C")
        return self.store_same_shape(result, arguments["out"])
