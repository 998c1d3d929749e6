"""A step of a lowered graph: one kernel's work."""

from typing import NamedTuple

from kernelwise.core.expressions import Expr
from kernelwise.graph.nodes import Node
from kernelwise.graph.views import View


class Step(NamedTuple):
    """A fused sweep if it has an `expr`, else the call that is its first origin.

    An `epilogue` reads the call's result and then the inputs beyond the call's own. A `prologue`
    makes the call's one argument from all the inputs.
    """

    inputs: tuple[View, ...]
    output: View
    origins: tuple[Node, ...]
    expr: Expr | None = None
    epilogue: Expr | None = None
    prologue: Expr | None = None
