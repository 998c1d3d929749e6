"""copy, permute and convert_layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.errors import LayoutError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops import terms
from kernelwise.ops.blocked_layouts import Reblocking, channel_count
from kernelwise.ops.definition import require_out_shape
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.sweeps import SweepOp, movable
from kernelwise.ops.terms import Opaque


class Copy(SweepOp):
    """A C-contiguous copy with its axes in another order; here, in the same."""

    name = "copy"
    kind = "conversion"
    operands = ("x",)

    def axes(self, shape: shapes.Shape, options: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple(range(len(shape)))

    def permutes(self, x: Operand, options: Mapping[str, Any]) -> bool:
        """Whether `axes` says all that the call does."""
        return True

    def problem(
        self,
        names: tuple[str, ...],
        inputs: tuple[Operand, ...],
        options: Mapping[str, Any],
        out: Operand | None,
    ) -> Problem:
        (x,) = inputs
        axes = self.axes(x.shape, options)
        shape = tuple([x.shape[axis] for axis in axes])
        expr = movable(Expr.input(0, x.dtype))
        if out is None:
            out = Operand(x.dtype, shape)
        else:
            require_out_shape(self.name, shape, out)
            try:
                expr = terms.into(self.name, expr, out.dtype)
            except Opaque:
                return Problem(self.name, names, inputs, out, options)
        strides = tuple([x.strides[axis] for axis in axes])
        return Problem(
            self.name, names, inputs, out, options, Sweep(expr, shape, (strides, out.strides))
        )

    def reference(self, problem: Problem, inputs: Sequence[Any]) -> np.ndarray:
        x = np.asarray(inputs[0])
        return super().reference(problem, [x.transpose(self.axes(x.shape, problem.options))])

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        x = np.asanyarray(arguments["x"])
        result = x.transpose(self.axes(x.shape, arguments)).copy(order="C")
        return self.deliver_unstretched(result, arguments["out"])


class Permute(Copy):
    name = "permute"

    def axes(self, shape: shapes.Shape, options: Mapping[str, Any]) -> tuple[int, ...]:
        return shapes.permutation(self.name, options["axes"], shape)

    def sample_options(self, rank: int) -> list[Mapping[str, Any]]:
        return [{"axes": tuple(np.roll(range(rank), shift).tolist())} for shift in range(rank or 1)]


class ConvertLayout(Copy):
    """A permutation, unless the channels are blocked anew: then its `detail` is a `Reblocking`."""

    name = "convert_layout"

    def axes(self, shape: shapes.Shape, options: Mapping[str, Any]) -> tuple[int, ...]:
        return Layout(options["source"]).permutation_to(options["target"])

    def reblocking(self, x: Operand, options: Mapping[str, Any]) -> Reblocking | None:
        source, target = Layout(options["source"]), Layout(options["target"])
        source.require_rank(self.name, x.shape)
        try:
            source.require_same_axes(target)
        except LayoutError as error:
            raise LayoutError(f"{self.name}: {error}") from None
        channels = channel_count(self.name, source, x.shape, options.get("channels"))
        if source.block == target.block and channels % (source.block or 1) == 0:
            return None
        return Reblocking(source, target, channels, Expr.input(0, x.dtype))

    def permutes(self, x: Operand, options: Mapping[str, Any]) -> bool:
        return self.reblocking(x, options) is None

    def problem(
        self,
        names: tuple[str, ...],
        inputs: tuple[Operand, ...],
        options: Mapping[str, Any],
        out: Operand | None,
    ) -> Problem:
        (x,) = inputs
        if (detail := self.reblocking(x, options)) is None:
            problem = super().problem(names, inputs, options, out)
        else:
            shape, expr = detail.shape(x.shape), movable(detail.expr)
            problem = Problem(self.name, names, inputs, out or Operand(x.dtype, shape), options)
            require_out_shape(self.name, shape, problem.output)
            with suppress(Opaque):
                problem.detail = detail._replace(
                    expr=terms.into(self.name, expr, problem.output.dtype)
                )
        problem.layout = str(Layout(options["source"]))
        return problem

    def reference(self, problem: Problem, inputs: Sequence[Any]) -> np.ndarray:
        if isinstance(problem.detail, Reblocking):
            return problem.detail.in_numpy(interpret(problem.detail.expr, inputs))
        return super().reference(problem, inputs)

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        x = np.asanyarray(arguments["x"])
        if (detail := self.reblocking(Operand.of(x), arguments)) is None:
            return super().numpy(arguments)
        return self.deliver_unstretched(detail.in_numpy(x).copy(order="C"), arguments["out"])

    def sample_options(self, rank: int) -> list[Mapping[str, Any]]:
        pairs = {
            1: [("C", "C"), ("C", "C8c")],
            2: [("LC", "CL"), ("CL", "CL16c")],
            3: [("NCL", "NLC"), ("NLC", "NCL"), ("HWC", "CHW"), ("NLC", "NCL8c"), ("CL33c", "LC")],
        }
        return [{"source": source, "target": target} for source, target in pairs.get(rank, [])]

    def returns_input(self, problem: Problem) -> bool:
        same = Layout(problem.options["source"]) == Layout(problem.options["target"])
        return same and isinstance(problem.detail, Sweep) and problem.inputs[0].contiguous
