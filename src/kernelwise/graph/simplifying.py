"""Passes over a traced graph. Dead work needs none: only what the results depend on is visited."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from kernelwise.core.traversal import in_order
from kernelwise.graph.batch_norms import folded
from kernelwise.graph.nodes import Node
from kernelwise.graph.paddings import with_own_padding


def _rewritten(results: Sequence[Node], rewrite: Callable[[Node, Node], Node]) -> tuple[Node, ...]:
    """`rewrite(old, new)` gets each node as it was, and with its arguments rewritten."""
    new: dict[Node, Node] = {}
    for node in in_order(results):
        args = tuple(new[arg] for arg in node.args)
        new[node] = rewrite(node, node if args == node.args else replace(node, args=args))
    return tuple(new[node] for node in results)


def _without_repeats(results: Sequence[Node]) -> tuple[Node, ...]:
    first: dict[Hashable, Node] = {}

    def shared(_: Node, node: Node) -> Node:
        detail = node.detail
        if node.kind == "constant" or (node.kind == "call" and not detail.function._op.builtin):
            return node  # a user's op may differ from call to call
        if node.kind == "call":
            detail = (detail.names, repr(dict(detail.options)))
        return first.setdefault(
            (node.kind, node.name, node.shape, node.dtype, node.args, detail, node.layouts), node
        )

    return _rewritten(results, lambda old, node: shared(old, with_own_padding(node)))


def _without_batch_norms(results: Sequence[Node]) -> tuple[Node, ...]:
    readers = Counter([*results, *(arg for node in in_order(results) for arg in node.args)])

    def fold(old: Node, node: Node) -> Node:
        if node.name != "batch_norm" or readers[old.args[0]] > 1:
            return node
        layer = node.args[0]
        return (
            folded(layer, node) if layer.name in ("conv", "conv_transpose", "linear") else None
        ) or node

    return _rewritten(results, fold)


def simplified(results: Sequence[Node]) -> tuple[Node, ...]:
    return _without_batch_norms(_without_repeats(results))
