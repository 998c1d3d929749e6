"""matmul and linear."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Strides
from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.core.errors import ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.accumulation import AccumulatingOp, common_dtype, widened
from kernelwise.ops.definition import AxisRoles, Op, Sample, WeightScaler, Work
from kernelwise.ops.epilogue import Epilogue, accumulator_for


class Factor(NamedTuple):
    """One of the two inputs: its strides over the output's shape, and along the sum."""

    strides: Strides
    step: int


class Contraction(NamedTuple):
    """Each element of the output is the epilogue of a sum of `depth` products."""

    dtype: np.dtype
    depth: int
    factors: tuple[Factor, Factor]
    epilogue: Epilogue
    weight: np.ndarray | None = None  # the second input's values, if they never change


def bias_epilogue(
    op: str, problem: Problem, dtype: np.dtype, outputs: int, along: Strides
) -> Epilogue:
    """The third input, if there is one, has a value for each of the weight's outputs.

    `along` says how far into it each axis of the output moves.
    """
    if len(problem.inputs) < 3:
        return Epilogue.rounding(accumulator_for(dtype), dtype)
    bias = problem.inputs[2]
    if bias.shape != (outputs,):
        raise ShapeError(f"{op}: bias has shape {bias.shape} but weight has {outputs} outputs")
    strides = tuple(bias.strides[0] * step for step in along)
    return Epilogue.biased(accumulator_for(dtype), dtype, 2, bias.dtype, strides)


class SumOfProducts(AccumulatingOp):
    """Its `detail` has a `depth`, an `epilogue` and a `weight`."""

    takes_epilogue = sums_float_products = True

    @abstractmethod
    def sums(self, problem: Problem, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The sums of products of the first two inputs, computed with NumPy."""

    def before_epilogue(self, problem: Problem, inputs: Sequence[Any]) -> Any:
        return self.sums(problem, *(widened(x, problem.detail.dtype) for x in inputs[:2]))

    def magnitude(self, problem: Problem, inputs: Sequence[Any]) -> Any:
        sizes = self.sums(problem, *(np.abs(widened(x, problem.detail.dtype)) for x in inputs[:2]))
        return (problem.detail.depth + 2) * sizes

    def work(self, problem: Problem) -> Work:
        depth = problem.detail.depth if problem.detail else 1
        return super().work(problem)._replace(flops=2 * depth * problem.output.size)

    def with_epilogue(
        self, problem: Problem, expr: Expr, extra: Sequence[Operand], output: Operand
    ) -> Problem:
        numbered, fused = [*enumerate(extra, start=len(problem.inputs))], copy(problem)
        fused.names += tuple(f"epilogue{number}" for number, _ in numbered)
        fused.inputs, fused.output = (*problem.inputs, *extra), output
        epilogue = problem.detail.epilogue.followed_by(expr, numbered, output.shape)
        fused.detail, fused.derived = problem.detail._replace(epilogue=epilogue), None
        return fused

    def with_constants(
        self, problem: Problem, constant: Callable[[int], np.ndarray | None]
    ) -> Problem:
        """Kernels pack a constant weight once."""
        known = copy(problem)
        known.derived = None  # what kernels worked out from the old detail does not hold
        known.detail = problem.detail and problem.detail._replace(weight=constant(1))
        return known


def rows_as_batch(op: Op, problem: Problem) -> tuple[int, Mapping[int, int]]:
    """The `batch_axes` of an op that multiplies each row of its first input by a weight."""
    return 0, {axis: axis for axis in range(problem.inputs[0].ndim - 1)}


def scale_first_axis(weight: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return np.asarray(weight * factors.reshape(factors.shape + (1,) * (weight.ndim - factors.ndim)))


class Matmul(SumOfProducts):
    name = "matmul"
    kind = "fully_connected"
    operands: tuple[str, ...] = ("a", "b")
    scalar_results = True

    def axis_roles(self, problem: Problem[Contraction]) -> AxisRoles:
        return AxisRoles(channels_last=True)

    def matrices(self, problem: Problem[Contraction]) -> tuple[Operand, Operand]:
        a, b = problem.inputs[:2]
        if not a.shape or not b.shape:
            raise ShapeError(
                f"matmul: a has shape {a.shape} and b has shape {b.shape}, but each needs an axis"
            )
        if a.shape[-1] != b.shape[-min(2, b.ndim)]:
            raise ShapeError(
                f"matmul: a has {a.shape[-1]} columns (shape {a.shape}) but b has "
                f"{b.shape[-min(2, b.ndim)]} rows (shape {b.shape})"
            )
        return a, b

    def set_output_and_detail(self, problem: Problem[Contraction], out: Operand | None) -> None:
        a, b = self.matrices(problem)
        try:
            batch = shapes.broadcast_shapes(self.name, [a.shape[:-2], b.shape[:-2]])
        except ShapeError:
            raise ShapeError(
                f"matmul: the batch axes of shapes {a.shape} and {b.shape} do not broadcast"
            ) from None
        rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
        self.set_output_shape(problem, batch + rows + columns, out)
        dtype = common_dtype(problem.inputs)
        problem.output = out or Operand(dtype, problem.output.shape)

        def over_batch(x: Operand) -> Strides:
            return shapes.broadcast_strides(x.shape[:-2], x.strides[:-2], batch)

        first = Factor(over_batch(a) + a.strides[-2:-1] + (0,) * len(columns), a.strides[-1])
        second = Factor(
            over_batch(b) + (0,) * len(rows) + b.strides[-1:] * len(columns),
            b.strides[-min(2, b.ndim)],
        )
        last = (*[0] * (problem.output.ndim - 1), 1)
        epilogue = bias_epilogue(self.name, problem, dtype, b.shape[-1], last).into(self.name, out)
        # The two depths are equal. If one is a constant, kernels may rely on it.
        depth = min(a.shape[-1], b.shape[-min(2, b.ndim)], key=is_symbolic)
        problem.detail = Contraction(dtype, depth, (first, second), epilogue)

    def sums(self, problem: Problem[Contraction], a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray(np.matmul(a, b))

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        return self.store_same_shape(np.matmul(arguments["a"], arguments["b"]), arguments["out"])

    def samples(self) -> Iterator[Sample]:
        for m, k, n in _SAMPLE_SIZES:
            yield Sample({"a": (m, k), "b": (k, n)})
        for a, b in [((11,), (11,)), ((70,), (70, 33)), ((33, 70), (70,))]:
            yield Sample({"a": a, "b": b})
        yield Sample({"a": (3, 1, 5, 4), "b": (2, 4, 7)})


class Linear(Matmul):
    name = "linear"
    operands = ("x", "weight", "bias")

    def scale_weight(self, problem: Problem[Contraction], axis: int) -> WeightScaler | None:
        return scale_first_axis if axis == problem.output.ndim - 1 else None

    def matrices(self, problem: Problem[Contraction]) -> tuple[Operand, Operand]:
        x, weight = problem.inputs[:2]
        if weight.ndim != 2:
            raise ShapeError(
                f"linear: weight has shape {weight.shape} but must be (outputs, inputs)"
            )
        if x.shape[-1:] != weight.shape[1:]:
            raise ShapeError(
                f"linear: x has shape {x.shape} but weight (shape {weight.shape}) expects "
                f"{weight.shape[1]} features last"
            )
        return x, Operand(weight.dtype, weight.shape[::-1], weight.strides[::-1])

    def sums(self, problem: Problem[Contraction], a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray(np.matmul(a, b.T))

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        result = np.asanyarray(arguments["x"]) @ np.transpose(arguments["weight"])
        if arguments["bias"] is not None:
            result = result + arguments["bias"]
        return self.store_same_shape(result, arguments["out"])

    def samples(self) -> Iterator[Sample]:
        for m, k, n in _SAMPLE_SIZES:
            yield Sample({"x": (m, k), "weight": (n, k)} | ({"bias": (n,)} if m % 2 else {}))


# Each is (m, k, n): first the degenerate sizes, then those around the edges of tiles.
_SAMPLE_SIZES = [(1, 1, 1), (2, 0, 2), (0, 3, 2), (3, 3, 3), (1, 70, 65)]
_SAMPLE_SIZES += [(7, 9, 17), (33, 31, 15), (64, 64, 64), (13, 300, 49), (131, 67, 259)]
_SAMPLE_SIZES += [(7, 401, 165)]  # As a constant, the second factor is large enough to be streamed.
