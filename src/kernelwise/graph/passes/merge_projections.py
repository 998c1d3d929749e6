"""Computes the projections of one input to queries, keys and values as one product.

The input is then packed once, and the threads meet once. The two products of a gated MLP stay
apart, because the gate is free as the second one's epilogue.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays.sizes import same
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.graph.ir import builder, composites, constants
from kernelwise.graph.ir.nodes import Constant, Node, Reshape
from kernelwise.graph.passes.matching import WIDE_FLOATS, Op, Pattern, Subgraphs, array

_x = array()
_weight = Pattern(lambda node: isinstance(node, Constant) and len(node.shape) == 2)
_bias = Pattern(lambda node: isinstance(node, Constant) and len(node.shape) == 1)
_MATMUL = Op("matmul", _x, _weight)
_product = _MATMUL | Op("linear", _x, _weight)
_PROJECTION = _product + _bias | Op("linear", _x, _weight, _bias) | _product


class _Projection(NamedTuple):
    node: Node
    weight: np.ndarray
    bias: np.ndarray | None


def _splits_last_axis(reader: Node | None) -> bool:
    """Such a reshape can view a part of a wider product, and hides no epilogue."""
    if not isinstance(reader, Reshape):
        return False
    outer = reader.args[0].shape[:-1]
    return len(reader.shape) > len(outer) + 1 and same(reader.shape[: len(outer)], outer)


def _joined(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    def make() -> np.ndarray:
        return constants.freeze(np.concatenate(parts, axis), copy=False)

    return cached_from_constants(parts, ("concatenate", axis), make)


def _merged(op: str, x: Node, siblings: list[_Projection]) -> dict[Node, Node]:
    weight = _joined([each.weight for each in siblings], 1 if op == "matmul" else 0)
    whole = composites.call(op, x, weight)
    if any(each.bias is not None for each in siblings):
        # Adding -0.0 changes no number.
        biases = [
            np.full(node.shape[-1], -0.0, x.dtype) if bias is None else bias
            for node, _, bias in siblings
        ]
        whole = composites.apply("add", whole, np.concatenate(biases))
    nodes = [each.node for each in siblings]
    parts = composites.split(whole, len(whole.shape) - 1, [node.shape[-1] for node in nodes])
    return dict(zip(nodes, map(builder.as_node, parts), strict=True))


def merged_projections(graph: Subgraphs) -> dict[Node, Node]:
    """A replacement for each projection that has siblings."""
    families: dict[tuple[str, Node], list[_Projection]] = {}
    for node in graph.nodes:
        if node.dtype not in WIDE_FLOATS or not all(map(_splits_last_axis, graph.readers[node])):
            continue
        if not (match := next(graph.matches(_PROJECTION, node), None)):
            continue
        op = "matmul" if _MATMUL in match else "linear"
        weight, bias = match[_weight], match.get(_bias)
        given = [match[_x], weight, *filter(None, [bias])]
        outputs = weight.shape[op == "matmul"]
        if all(each.dtype == node.dtype for each in given) and node.shape[-1:] == (outputs,):
            sibling = _Projection(node, weight.array, bias and bias.array)
            families.setdefault((op, match[_x]), []).append(sibling)
    return {
        old: new
        for (op, x), siblings in families.items()
        if len(siblings) > 1
        for old, new in _merged(op, x, siblings).items()
    }
