"""Runs the patterns over a graph whose duplicates are merged."""

from collections.abc import Sequence

from kernelwise.graph.ir.nodes import Map, Node
from kernelwise.graph.passes.fuse_activations import fused_activation
from kernelwise.graph.passes.fuse_attention import AttentionFinder, fused_caches
from kernelwise.graph.passes.fuse_norms import fused_norm
from kernelwise.graph.passes.fuse_rotations import fused_rotation
from kernelwise.graph.passes.matching import Subgraphs, name_of
from kernelwise.graph.passes.merge_projections import merged_projections
from kernelwise.graph.passes.reciprocals import reciprocal_products


def fuse_patterns(results: Sequence[Node], is_model: bool) -> tuple[Node, ...]:
    """Only a model's GELUs and divisions are replaced, since their error may then be larger."""
    graph = Subgraphs(results)

    def elementwise(node: Node) -> Node | None:
        if not isinstance(node, Map):
            return None
        found = fused_norm(node, graph) or fused_rotation(node, graph)
        return found or (fused_activation(node, graph) if is_model else None)

    graph = graph.replaced(elementwise)
    if any(name_of(node) == "softmax" for node in graph.nodes):
        graph = graph.replaced(AttentionFinder(graph).fused)
    if replacements := fused_caches(graph):
        graph = graph.replaced(replacements.get)
    if replacements := merged_projections(graph):
        graph = graph.replaced(replacements.get)
    if is_model and (replacements := reciprocal_products(graph)):
        graph = graph.replaced(replacements.get)
    return graph.results
