"""Zeros that are joined to a convolution's input become its padding, which costs no pass."""

from dataclasses import replace

from kernelwise.graph.ir.nodes import Node
from kernelwise.ops import windows


def _is_zeros(node: Node) -> bool:
    if node.kind == "map" and node.detail.op == "input":  # a broadcast
        node = node.args[node.detail.value]
    return node.kind == "constant" and node.dtype.kind == "f" and not node.detail.any()


def _unpadded(node: Node) -> tuple[Node, int, int] | None:
    """What a concatenation holds between zeros, and how many come before and after it."""
    if node.kind != "concatenate":
        return None
    inner = [index for index, part in enumerate(node.args) if not _is_zeros(part)]
    if len(inner) != 1 or 0 in node.args[inner[0]].shape:
        return None
    lengths, (at,) = [part.shape[node.detail] for part in node.args], inner
    return node.args[at], sum(lengths[:at]), sum(lengths[at + 1 :])


def with_own_padding(node: Node) -> Node:
    """Any other node is given back as it is."""
    if node.name != "conv" or node.kind != "call" or node.args[0].kind != "concatenate":
        return node
    (x, weight, *bias), options = node.args, node.detail.options
    if options["padding"] == "same":
        return node
    rank = len(weight.shape) - 2
    spatial = windows.roles_of("conv", options["layout"], x.shape, rank).spatial
    padding = dict(
        zip(spatial, windows.paddings("conv", options["padding"], [0] * rank), strict=True)
    )
    while (found := _unpadded(x)) and x.detail in padding:
        axis, (x, before, after) = x.detail, found
        padding[axis] = (padding[axis][0] + before, padding[axis][1] + after)
    if x is node.args[0]:
        return node
    call = node.detail._replace(options={**options, "padding": tuple(padding.values())})
    return replace(node, args=(x, weight, *bias), detail=call)
