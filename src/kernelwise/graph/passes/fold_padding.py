"""Turns zeros that are concatenated to a call's input into its padding, which costs no pass."""

from kernelwise.graph.ir import builder
from kernelwise.graph.ir.nodes import Call, Concatenate, Constant, Map, Node


def _is_zeros(node: Node) -> bool:
    if isinstance(node, Map) and node.expr.op == "input":  # a broadcast
        node = node.args[node.expr.value]
    return isinstance(node, Constant) and node.dtype.kind == "f" and not node.array.any()


def fold_padding(node: Node) -> Node:
    """Any other node is returned as it is."""
    if not (isinstance(node, Call) and node.args and isinstance(x := node.args[0], Concatenate)):
        return node
    inner = [index for index, part in enumerate(x.args) if not _is_zeros(part)]
    if len(inner) != 1 or 0 in x.args[inner[0]].shape:
        return node
    lengths, (at,) = [part.shape[x.axis] for part in x.args], inner
    options = node.op.with_padding(node.problem, x.axis, sum(lengths[:at]), sum(lengths[at + 1 :]))
    if options is None:
        return node
    operands = dict(zip(node.problem.names, (x.args[at], *node.args[1:]), strict=True))
    return fold_padding(builder.as_node(builder.call(node.op, operands, options)[0]))
