"""A step of a lowered graph: one kernel's work."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from kernelwise.core.arrays.expressions import Expr
from kernelwise.graph.ir.nodes import Invocation, Node
from kernelwise.graph.lower.views import View
from kernelwise.ops.definition import Op
from kernelwise.ops.sweeps import FUSED


class Step(NamedTuple):
    """A fused sweep if it has an `expr`, else the call that is its first origin.

    An `epilogue` reads the call's result and then the inputs beyond the call's own. A `prologue`
    makes the call's one argument from all the inputs. The planner gives a call new `options`
    when it reorders the axes of its views.
    """

    inputs: tuple[View, ...]
    output: View
    origins: tuple[Node, ...]
    expr: Expr | None = None
    epilogue: Expr | None = None
    prologue: Expr | None = None
    options: Mapping[str, Any] | None = None

    @property
    def views(self) -> tuple[View, ...]:
        return *self.inputs, self.output

    @property
    def call(self) -> Invocation:
        """As it was written. A sweep has none."""
        call: Invocation = self.origins[0].detail
        return call

    @property
    def op(self) -> Op:
        return FUSED if self.expr is not None else self.call.function.op

    @property
    def computation(self) -> tuple[Hashable, ...]:
        """With its op, all that it does to its views. Stored plans are found by the repr."""
        options = None if self.expr else repr(self.options or self.call.options)
        return options, self.expr, self.epilogue, self.prologue

    @property
    def names(self) -> list[str]:
        """Of the ops that it does, the main one first."""
        return [origin.name or "" for origin in self.origins] or ["copy"]
