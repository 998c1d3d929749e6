"""Passes over a traced graph. Dead work needs none: only what the results depend on is visited."""

from collections import Counter
from collections.abc import Hashable, Sequence

from kernelwise.core.traversal import in_order
from kernelwise.graph.batch_norms import folded
from kernelwise.graph.nodes import Node
from kernelwise.graph.paddings import with_own_padding


def _work_of(node: Node) -> Hashable:
    """The same for two nodes only if one can stand for the other."""
    detail = node.detail
    if node.kind == "constant" or (node.kind == "call" and not detail.function._op.builtin):
        return node  # a user's op may differ from call to call
    if node.kind == "call":
        detail = (detail.names, repr(dict(detail.options)))
    return node.kind, node.name, node.shape, node.dtype, node.args, detail, node.layouts


def _without_repeats(results: Sequence[Node]) -> tuple[Node, ...]:
    new: dict[Node, Node] = {}
    first: dict[Hashable, Node] = {}
    for old in in_order(results):
        node = with_own_padding(old.with_args(tuple([new[arg] for arg in old.args])))
        new[old] = first.setdefault(_work_of(node), node)
    return tuple(new[node] for node in results)


def _without_batch_norms(results: Sequence[Node]) -> tuple[Node, ...]:
    new: dict[Node, Node] = {}
    nodes = in_order(results)
    readers = Counter([*results, *(arg for node in nodes for arg in node.args)])
    for old in nodes:
        node = old.with_args(tuple([new[arg] for arg in old.args]))
        alone = node.name == "batch_norm" and readers[old.args[0]] == 1
        new[old] = (alone and folded(node)) or node
    return tuple(new[node] for node in results)


def simplified(results: Sequence[Node]) -> tuple[Node, ...]:
    return _without_batch_norms(_without_repeats(results))
