"""Turns zeros that are concatenated to a call's input into its padding, which costs no pass."""

from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.nodes import Call, Concatenate, Constant, Map, Node, Slice


def _is_zeros(node: Node) -> bool:
    if isinstance(node, Map) and node.expr.op == "input":  # a broadcast
        node = node.args[node.expr.value]
    return isinstance(node, Constant) and node.dtype.kind == "f" and not node.array.any()


def fold_padding(node: Node) -> Node:
    """Any other node is returned as it is."""
    if not (isinstance(node, Call) and node.args):
        return node
    x, kept = node.args[0], {}
    # A pad by symbolic widths is a slice of a wider one.
    if isinstance(x, Slice) and is_symbolic(x.shape) and set(x.steps) == {1}:
        kept = {a: slice(start, start + x.shape[a]) for a, start in enumerate(x.starts)}
        x = x.args[0]
    if not isinstance(x, Concatenate):
        return node
    inner = [index for index, part in enumerate(x.args) if not _is_zeros(part)]
    if len(inner) != 1 or 0 in x.args[inner[0]].shape:
        return node
    lengths, (at,) = [part.shape[x.axis] for part in x.args], inner
    part = kept.pop(x.axis, slice(0, x.shape[x.axis]))
    before, after = sum(lengths[:at]) - part.start, part.stop - sum(lengths[: at + 1])
    options = node.op.with_padding(node.problem, x.axis, before, after)
    if options is None or before < 0 or after < 0:
        return node
    unpadded = composites.slice_axes(x.args[at], kept)
    return fold_padding(
        builder.as_node(builder.call_again(node, (unpadded, *node.args[1:]), **options))
    )
