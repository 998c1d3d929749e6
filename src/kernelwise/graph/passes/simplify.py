"""Passes over a traced graph. Dead work needs none: only what the results depend on is visited."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from kernelwise.core.traversal import in_order
from kernelwise.graph.ir.nodes import Node
from kernelwise.graph.passes.fold_batch_norms import folded
from kernelwise.graph.passes.fold_padding import with_own_padding
from kernelwise.graph.passes.share_concatenations import Concatenations


def _work_of(node: Node) -> Hashable:
    """The same for two nodes only if one can stand for the other."""
    detail = node.detail
    if node.kind == "constant" or (node.kind == "call" and not detail.function.op.builtin):
        return node  # a user's op may differ from call to call
    if node.kind == "call":
        detail = (detail.names, repr(dict(detail.options)))
    return node.kind, node.name, node.shape, node.dtype, node.args, detail, node.layouts


def _rewritten(results: Sequence[Node], rule: Callable[[Node, Node], Node]) -> tuple[Node, ...]:
    """The rule gets each node as it was and over its new arguments, and gives its replacement."""
    new: dict[Node, Node] = {}
    for old in in_order(results):
        new[old] = rule(old, old.with_args(tuple([new[arg] for arg in old.args])))
    return tuple(new[node] for node in results)


def _without_repeats(results: Sequence[Node]) -> tuple[Node, ...]:
    first: dict[Hashable, Node] = {}

    def rule(_: Node, node: Node) -> Node:
        node = with_own_padding(node)
        return first.setdefault(_work_of(node), node)

    return _rewritten(results, rule)


def _without_batch_norms_and_repeated_parts(results: Sequence[Node]) -> tuple[Node, ...]:
    readers = Counter([*results, *(arg for node in in_order(results) for arg in node.args)])
    concatenations = Concatenations()

    def rule(old: Node, node: Node) -> Node:
        alone = node.name == "batch_norm" and readers[old.args[0]] == 1
        return (alone and folded(node)) or concatenations.shortened(node)

    return _rewritten(results, rule)


def simplified(results: Sequence[Node]) -> tuple[Node, ...]:
    return _without_batch_norms_and_repeated_parts(_without_repeats(results))
