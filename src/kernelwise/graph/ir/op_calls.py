"""The node for a call of an op's function."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.custom_function import learn_output
from kernelwise.dispatch.calls.op_function import OpFunction
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.builder import Argument
from kernelwise.graph.ir.nodes import Invocation, Node
from kernelwise.ops.copies import Copy
from kernelwise.ops.elementwise import Elementwise
from kernelwise.ops.terms import Opaque
from kernelwise.tuning.task import Task


def elementwise(
    op: Elementwise, names: Sequence[str], arguments: Sequence[Argument], options: Mapping[str, Any]
) -> Node | None:
    """None for a dtype that only its own kernels can compute with."""
    try:
        return builder.mapped(
            op.name, lambda each: op.expression(names, each, op.options(options)), arguments
        )
    except Opaque:
        return None


def call(
    function: OpFunction[..., Any],
    names: tuple[str, ...],
    args: Sequence[Node],
    options: Mapping[str, Any],
) -> Node:
    op = function.op
    inputs, layouts = tuple(Operand(arg.dtype, arg.shape) for arg in args), None
    if isinstance(op, Copy):
        if "source" in options:
            layouts = (str(Layout(options["source"])), str(Layout(options["target"])))
        if op.permutes(inputs[0], options):
            node = builder.transposed(args[0], op.axes(args[0].shape, options))
            return builder.copied(node, op.name, layouts)
    problem = op.problem(names, inputs, options, None)
    if not op.builtin:
        learn_output(Task(op, problem, True), None)
    output, invocation = problem.output, Invocation(function, names, options)
    return Node("call", output.shape, output.dtype, tuple(args), invocation, op.name, layouts)
