"""A step of a lowered graph is the work of one kernel."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from kernelwise.core.arrays.expressions import Expr
from kernelwise.graph.ir.nodes import Call, Operation
from kernelwise.graph.lower.views import View
from kernelwise.ops.definition import AxisRoles, Op
from kernelwise.ops.sweeps import FUSED


class Step(NamedTuple):
    """A fused sweep if it has an `expr`, and otherwise the call that is its first origin.

    An `epilogue` reads the call's result, and then the inputs that follow the call's own. A
    `prologue` computes the call's one argument from all the inputs. The planner gives a call new
    `options` when it reorders the axes of its views.
    """

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    origins: tuple[Operation, ...]  # the named nodes that it computes
    expr: Expr | None = None
    epilogue: Expr | None = None
    prologue: Expr | None = None
    options: Mapping[str, Any] | None = None

    @property
    def output(self) -> View:
        """The first output. Only a call can have more."""
        return self.outputs[0]

    @property
    def views(self) -> tuple[View, ...]:
        return self.inputs + self.outputs

    @property
    def call(self) -> Call:
        """The call as it was written. A sweep has none."""
        assert isinstance(self.origins[0], Call)
        return self.origins[0]

    @property
    def op(self) -> Op:
        return FUSED if self.expr else self.call.op

    @property
    def axis_roles(self) -> AxisRoles | None:
        """A sweep treats all axes alike, and so has none."""
        return None if self.expr else self.call.op.axis_roles(self.call.problem)

    @property
    def computation(self) -> tuple[Hashable, ...]:
        """This and the op say all that the step does. Its repr is part of a stored plan's key."""
        options = None if self.expr else repr(self.options or self.call.options)
        return options, self.expr, self.epilogue, self.prologue

    @property
    def names(self) -> list[str]:
        """The names of the ops that it computes, the main one first."""
        return [origin.name or "" for origin in self.origins] or ["copy"]
