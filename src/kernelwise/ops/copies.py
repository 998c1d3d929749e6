"""copy, permute and convert_layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.errors import LayoutError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops import terms
from kernelwise.ops.blocked_layouts import Reblocking, channel_count
from kernelwise.ops.definition import Options, require_out_shape
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.sweeps import SweepOp, require_copyable
from kernelwise.ops.terms import UndecodableDType


class Copy(SweepOp):
    """A C-contiguous copy. Its subclasses put the axes in another order."""

    name = "copy"
    kind = "conversion"
    operands = ("x",)

    def axes(self, shape: Shape, options: Options) -> tuple[int, ...]:
        return tuple(range(len(shape)))

    def permutes(self, x: Operand, options: Options) -> bool:
        """Whether `axes` says all that the call does."""
        return True

    def describe(self, problem: Problem, out: Operand | None) -> None:
        (x,) = problem.inputs
        axes = self.axes(x.shape, problem.options)
        shape = tuple([x.shape[axis] for axis in axes])
        if expr := self._set_output(problem, shape, out):
            strides = tuple([x.strides[axis] for axis in axes])
            problem.detail = Sweep(expr, shape, (strides, problem.output.strides))

    def _set_output(self, problem: Problem, shape: Shape, out: Operand | None) -> Expr | None:
        """Returns the cast of x to the output's dtype, or None if a dtype cannot be decoded."""
        expr = require_copyable(Expr.input(0, problem.inputs[0].dtype))
        problem.output = out or Operand(expr.dtype, shape)
        require_out_shape(self.name, shape, problem.output)
        try:
            return terms.cast_to_out(self.name, expr, problem.output.dtype)
        except UndecodableDType:
            return None

    def reference(self, problem: Problem, inputs: Sequence[Any]) -> np.ndarray:
        x = np.asarray(inputs[0])
        return super().reference(problem, [x.transpose(self.axes(x.shape, problem.options))])

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        x = np.asanyarray(arguments["x"])
        result = x.transpose(self.axes(x.shape, arguments)).copy(order="C")
        return self.store_same_shape(result, arguments["out"])


class Permute(Copy):
    name = "permute"

    def axes(self, shape: Shape, options: Options) -> tuple[int, ...]:
        return shapes.permutation(self.name, options["axes"], shape)

    def sample_options(self, rank: int) -> list[Options]:
        return [{"axes": tuple(np.roll(range(rank), shift).tolist())} for shift in range(rank or 1)]


class ConvertLayout(Copy):
    """A permutation, unless the channels are blocked anew: then its `detail` is a `Reblocking`."""

    name = "convert_layout"

    def axes(self, shape: Shape, options: Options) -> tuple[int, ...]:
        return Layout(options["source"]).permutation_to(options["target"])

    def reblocking(self, x: Operand, options: Options) -> Reblocking | None:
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

    def permutes(self, x: Operand, options: Options) -> bool:
        return self.reblocking(x, options) is None

    def describe(self, problem: Problem, out: Operand | None) -> None:
        (x,) = problem.inputs
        if (detail := self.reblocking(x, problem.options)) is None:
            super().describe(problem, out)
        elif expr := self._set_output(problem, detail.shape(x.shape), out):
            problem.detail = detail._replace(expr=expr)
        problem.layout = str(Layout(problem.options["source"]))

    def reference(self, problem: Problem, inputs: Sequence[Any]) -> np.ndarray:
        if isinstance(problem.detail, Reblocking):
            return problem.detail.in_numpy(interpret(problem.detail.expr, inputs))
        return super().reference(problem, inputs)

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        x = np.asanyarray(arguments["x"])
        if (detail := self.reblocking(Operand.of(x), arguments)) is None:
            return super().numpy(arguments)
        return self.store_same_shape(detail.in_numpy(x).copy(order="C"), arguments["out"])

    def sample_options(self, rank: int) -> list[Options]:
        pairs = {
            1: [("C", "C"), ("C", "C8c")],
            2: [("LC", "CL"), ("CL", "CL16c")],
            3: [("NCL", "NLC"), ("NLC", "NCL"), ("HWC", "CHW"), ("NLC", "NCL8c"), ("CL33c", "LC")],
        }
        return [{"source": source, "target": target} for source, target in pairs.get(rank, [])]

    def returns_input(self, problem: Problem) -> bool:
        same = Layout(problem.options["source"]) == Layout(problem.options["target"])
        return same and isinstance(problem.detail, Sweep) and problem.inputs[0].contiguous
