"""What ops that are one pass over memory have in common, and the fused chain of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Strides
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.problem import NOTHING, Operand, Problem
from kernelwise.ops import terms
from kernelwise.ops.definition import (
    EDGE_EXTENTS,
    Op,
    Options,
    ProblemKey,
    Sample,
    Work,
    coarsest,
    stride_pattern,
)
from kernelwise.ops.elementwise_table import ELEMENTWISE
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.terms import NeedsNumPy, Term

SAMPLE_SHAPES: list[shapes.Shape] = [(), (0,), *((n,) for n in EDGE_EXTENTS)]
SAMPLE_SHAPES += [(5, 7), (33, 3), (259, 3), (16, 64), (67, 131), (3, 17, 33), (300, 521)]


@lru_cache(maxsize=4096)
def operation_count(expr: Expr) -> int:
    return sum(node.op in ELEMENTWISE for node in expr.nodes())


@lru_cache(maxsize=4096)
def instruction_count(expr: Expr) -> float:
    return sum(
        ELEMENTWISE[node.op].instructions if node.op in ELEMENTWISE else 1 for node in expr.nodes()
    )


@lru_cache(maxsize=4096)
def _stride_patterns(
    strides: tuple[Strides, ...], itemsizes: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """Each array's stride pattern, given the strides of each axis."""
    return list(map(stride_pattern, zip(*strides, strict=True), itemsizes))


class SweepOp(Op):
    """Its problems' `detail` is a `Sweep`, or None for a dtype that cannot be decoded."""

    kind = "elementwise"
    same_bits = True

    def has_reference(self, problem: Problem[Sweep]) -> bool:
        return problem.detail is not None

    def reference(self, problem: Problem[Sweep], inputs: Sequence[Any]) -> np.ndarray:
        return interpret(problem.detail.expr, inputs)

    def allowed_error(
        self, problem: Problem[Sweep], inputs: Sequence[Any], expected: np.ndarray
    ) -> Any:
        nodes = problem.detail.expr.nodes()
        inexact = [n for n in nodes if n.op in ELEMENTWISE and ELEMENTWISE[n.op].ulps]
        if not inexact:
            return 0
        # One more ulp for the reference's own rounding. An `out` may be coarser than the op.
        eps, tiny = coarsest(*(node.dtype for node in inexact), expected.dtype)
        rows = [ELEMENTWISE[node.op] for node in inexact]
        ulps, floor = sum(row.ulps for row in rows), sum(row.floor for row in rows)
        return eps * ((ulps + 1) * np.maximum(np.abs(expected), tiny, dtype=np.float64) + floor)

    def promises_zero_signs(self, problem: Problem) -> bool:
        if not isinstance(problem.detail, Sweep):
            return False
        nodes = problem.detail.expr.nodes()
        rows = [ELEMENTWISE[node.op] for node in nodes if node.op in ELEMENTWISE]
        real = all(node.dtype.kind != "c" for node in nodes)
        return real and not any(row.ulps or row.ties for row in rows)

    def samples(self) -> Iterator[Sample]:
        for shape in SAMPLE_SHAPES:
            for options in self.sample_options(len(shape)):
                yield Sample(dict.fromkeys(self.operands, shape), options)
                if len(self.operands) > 1 and len(shape) > 1:
                    rows = dict.fromkeys(self.operands, shape[-1:])
                    yield Sample(rows | {self.operands[0]: shape}, options)

    def sample_options(self, rank: int) -> list[Options]:
        return [NOTHING]

    def work(self, problem: Problem[Sweep]) -> Work:
        operations = operation_count(problem.detail.expr) if problem.detail else 1
        return super().work(problem)._replace(flops=problem.output.size * operations)

    def profile(self, problem: Problem) -> ProblemKey:
        sweep = problem.detail
        if not isinstance(sweep, Sweep):
            return super().profile(problem)
        extents, strides = zip(*sweep.axes, strict=True) if sweep.axes else ((), ())
        itemsizes = tuple([operand.dtype.itemsize for operand in (*problem.inputs, problem.output)])
        return ProblemKey((sweep.expr, *_stride_patterns(strides, itemsizes)), extents)

    def same_elements(self, problem: Problem, index: int) -> bool:
        sweep = problem.detail
        return (
            isinstance(sweep, Sweep)
            and problem.inputs[index].dtype.itemsize == problem.output.dtype.itemsize
            and all(axis.strides[index] == axis.strides[-1] for axis in sweep.axes)
        )


def require_copyable(expr: Expr) -> Expr:
    """Any dtype can be copied as bytes, unless they are references."""
    if expr.dtype.hasobject:
        raise NeedsNumPy
    return expr


class Fused(SweepOp):
    """A chain of elementwise ops and copies that `jit` has fused into one sweep."""

    name = "fused"
    operands = ("x0", "x1")

    def chain(self, expr: Expr, inputs: tuple[Operand, ...], output: Operand) -> Problem:
        strides = [shapes.broadcast_strides(a.shape, a.strides, output.shape) for a in inputs]
        names = tuple(f"x{index}" for index in range(len(inputs)))
        sweep = Sweep(expr, output.shape, (*strides, output.strides))
        return Problem(self.name, names, inputs, output, detail=sweep)

    def describe(self, problem: Problem[Sweep], out: Operand | None) -> None:
        """Only samples are described: max(x0 * x1, x0), or a copy of the one input."""
        inputs = problem.inputs
        first, *others = (Term.of(index, operand) for index, operand in enumerate(inputs))
        expr = first.expr
        if others:
            expr = terms.apply("maximum", [Term(terms.apply("multiply", [first, *others])), first])
        problem.output = out or Operand(expr.dtype, inputs[0].shape)
        problem.detail = self.chain(expr, inputs, problem.output).detail

    def samples(self) -> Iterator[Sample]:
        yield from super().samples()
        yield from (Sample({"x0": shape}) for shape in SAMPLE_SHAPES)

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        raise TypeError("a fused step has no function to call")


FUSED = Fused()
