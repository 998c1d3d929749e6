"""Runs the passes over a graph. Dead code needs none, as only what the results use is visited."""

from collections import Counter
from collections.abc import Sequence

from kernelwise.core.traversal import topological_order
from kernelwise.graph.ir.nodes import Call, Constant, Map, Node
from kernelwise.graph.passes.fold_affine import fold_arithmetic, fold_into_weight
from kernelwise.graph.passes.fold_padding import fold_padding
from kernelwise.graph.passes.fold_quantisation import fold_quantisation
from kernelwise.graph.passes.fuse_patterns import fuse_patterns
from kernelwise.graph.passes.matching import rewrite
from kernelwise.graph.passes.share_concatenations import Concatenations


def _identity(node: Node) -> object:
    """Two nodes have the same identity only if one can stand for the other."""
    if isinstance(node, Call):
        # A user's op may give another result each time.
        same = node.op, node.args, node.problem.names, repr(dict(node.options))
        return same if node.op.builtin else node
    return id(node.array) if isinstance(node, Constant) else (type(node), *vars(node).values())


def _merge_duplicates(results: Sequence[Node]) -> tuple[Node, ...]:
    first: dict[object, Node] = {}

    def merge(_: Node, node: Node) -> Node:
        node = fold_padding(node)
        return first.setdefault(_identity(node), node)

    return rewrite(results, merge)


def simplify(results: Sequence[Node], is_model: bool = False) -> tuple[Node, ...]:
    # Readers can be counted only after duplicates are merged. Patterns may make new duplicates.
    results = _merge_duplicates(fold_quantisation(results))
    if (fused := fuse_patterns(results, is_model)) != results:
        results = _merge_duplicates(fused)
    readers = Counter(
        [*results, *(arg for node in topological_order(results) for arg in node.args)]
    )
    concatenations = Concatenations()

    def fold(old: Node, node: Node) -> Node:
        if isinstance(node, Call) and node.args and readers[old.args[0]] == 1:
            return fold_into_weight(node) or node
        for before, layer in zip(old.args, node.args, strict=True) if is_model else ():
            if isinstance(node, Map) and isinstance(layer, Call) and readers[before] == 1:
                return fold_arithmetic(node, layer) or node
        return concatenations.reuse_earlier(node)

    return rewrite(results, fold)
