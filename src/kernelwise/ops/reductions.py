"""sum, mean, prod, max and min."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.arrays.sizes import maximum
from kernelwise.core.errors import ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.accumulation import AccumulatingOp, common_dtype, widened
from kernelwise.ops.definition import (
    EDGE_EXTENTS,
    AxisRoles,
    ProblemKey,
    Sample,
    Work,
    moving_strides,
)
from kernelwise.ops.epilogue import Epilogue
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.sweeps import operation_count

MAX_PARTIAL_SUM_TERMS = 64
"""The most terms that a kernel adds in the accumulator's dtype before moving on to float64."""


class Reduction(NamedTuple):
    """`term` computes each reduced element from the inputs, read over `shape` by `strides`."""

    dtype: np.dtype
    shape: Shape
    axes: tuple[int, ...]
    depth: int
    term: Expr
    strides: tuple[Strides, ...]
    epilogue: Epilogue


def along_axis_option(problem: Problem) -> AxisRoles:
    """The roles for an op that combines elements along its `axis` option. None means all axes."""
    axis, rank = problem.options["axis"], problem.inputs[0].ndim
    given = range(rank) if axis is None else axis
    return AxisRoles(combined=shapes.normalise_axes(problem.op, "axis", given, rank))


class Reduce(AccumulatingOp):
    kind = "reduction"
    operands = ("x",)
    scalar_results = True
    same_bits = True
    takes_prologue = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.adds = name in ("sum", "mean")

    def _result_dtype(self, dtype: np.dtype) -> np.dtype:
        if not self.adds or dtypes.is_inexact(dtype):
            return dtype
        if self.name == "mean":
            return dtypes.float64
        return dtypes.uint64 if dtype.kind == "u" else dtypes.int64

    def set_output_and_detail(self, problem: Problem[Reduction], out: Operand | None) -> None:
        (x,), options, op = problem.inputs, problem.options, self.name
        axes = self.axis_roles(problem).combined or ()
        depth = prod(x.shape[axis] for axis in axes)
        if not depth and self.name in ("max", "min"):
            raise ShapeError(
                f"{op}: x has shape {x.shape}, so there is nothing to compare along axis {axes}"
            )
        keepdims = shapes.as_flag(op, "keepdims", options["keepdims"])
        shown = [axis for axis in range(x.ndim) if keepdims or axis not in axes]
        shape = tuple(1 if axis in axes else x.shape[axis] for axis in shown)
        self.set_output_shape(problem, shape, out)
        dtype = self._result_dtype(common_dtype([x]))
        order = shapes.ufunc_result_order([tuple(moving_strides(x)[axis] for axis in shown)])
        dense = shapes.dense_strides(shape, dtype.itemsize, order)
        problem.output = out or Operand(dtype, shape, dense)
        sums_floats = self.adds and dtypes.is_float(dtype)
        total = dtypes.float64 if sums_floats else dtypes.working_dtype(dtype)
        term = Expr.input(0, x.dtype).cast(dtype)
        epilogue = Epilogue.rounding(total, dtype).into(op, out)
        problem.detail = Reduction(dtype, x.shape, axes, depth, term, (x.strides,), epilogue)

    def axis_roles(self, problem: Problem[Reduction]) -> AxisRoles:
        return along_axis_option(problem)

    def with_prologue(
        self, problem: Problem[Reduction], expr: Expr, inputs: tuple[Operand, ...]
    ) -> Problem[Reduction]:
        detail = problem.detail
        strides = tuple(shapes.broadcast_strides(x.shape, x.strides, detail.shape) for x in inputs)
        names = tuple(f"x{index}" for index in range(len(inputs)))
        fused = detail._replace(term=detail.term.substitute([expr]), strides=strides)
        return Problem(problem.op, names, inputs, problem.output, problem.options, fused)

    def profile(self, problem: Problem[Reduction]) -> ProblemKey:
        pattern, extents = super().profile(problem)
        return ProblemKey((*pattern, problem.detail and problem.detail.term), extents)

    def _terms(self, problem: Problem[Reduction], inputs: Sequence[Any]) -> np.ndarray:
        detail = problem.detail
        return np.broadcast_to(widened(interpret(detail.term, inputs), detail.dtype), detail.shape)

    def _reduced(self, problem: Problem[Reduction], x: np.ndarray) -> np.ndarray:
        detail = problem.detail
        # With the reduced axes last and contiguous, NumPy sums in pairs, which is accurate.
        moved = np.moveaxis(x, detail.axes, range(-len(detail.axes), 0)).copy()
        rows = moved.reshape(*problem.output.shape, detail.depth)
        total = getattr(np, "sum" if self.adds else self.name)(rows, axis=-1)
        return np.asarray(total / np.float64(detail.depth) if self.name == "mean" else total)

    def before_epilogue(self, problem: Problem[Reduction], inputs: Sequence[Any]) -> np.ndarray:
        return self._reduced(problem, self._terms(problem, inputs))

    def allowed_error(
        self, problem: Problem[Reduction], inputs: Sequence[Any], expected: np.ndarray
    ) -> Any:
        return super().allowed_error(problem, inputs, expected) if self.adds else 0

    def magnitude(self, problem: Problem[Reduction], inputs: Sequence[Any]) -> Any:
        detail = problem.detail
        # There is no wider dtype in which to add the partial sums of float64.
        later = detail.depth / 4 if detail.dtype.itemsize >= 8 else 0
        sizes = self._reduced(problem, np.abs(self._terms(problem, inputs)))
        return (min(detail.depth, MAX_PARTIAL_SUM_TERMS) + 2 + later) * sizes

    def work(self, problem: Problem[Reduction]) -> Work:
        each = 1 + (operation_count(problem.detail.term) if problem.detail else 0)
        return (
            super().work(problem)._replace(flops=each * maximum(*(x.size for x in problem.inputs)))
        )

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        options = {"keepdims": True} if arguments["keepdims"] else {}  # a matrix does not take it
        result = getattr(np, self.name)(arguments["x"], axis=arguments["axis"], **options)
        return self.store_same_shape(result, arguments["out"])

    def samples(self) -> Iterator[Sample]:
        yield from (Sample({"x": (n,)}) for n in EDGE_EXTENTS[::3])
        for shape in [(3, 5, 7), (17, 70, 33), (300, 2, 259)]:
            yield from (Sample({"x": shape}, {"axis": axis}) for axis in (0, 1, -1, (0, 2)))


class Product(Reduce):
    """Floats multiply in float64, where the order of the factors seldom decides an overflow."""

    def _result_dtype(self, dtype: np.dtype) -> np.dtype:
        if dtypes.is_inexact(dtype):
            return np.result_type(dtypes.working_dtype(dtype), dtypes.float64)
        return dtypes.uint64 if dtype.kind == "u" else dtypes.int64

    def allowed_error(
        self, problem: Problem[Reduction], inputs: Sequence[Any], expected: np.ndarray
    ) -> Any:
        return AccumulatingOp.allowed_error(self, problem, inputs, expected)

    def magnitude(self, problem: Problem[Reduction], inputs: Sequence[Any]) -> Any:
        return problem.detail.depth * np.abs(self.before_epilogue(problem, inputs))


REDUCTIONS = (*map(Reduce, ("sum", "mean", "max", "min")), Product("prod"))
