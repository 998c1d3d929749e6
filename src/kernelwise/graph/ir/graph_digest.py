"""Describes a graph in values that are equal in two processes only if it computes the same."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import Size, Symbols
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.traversal import topological_order
from kernelwise.dispatch.calls.stored_calls import is_literal
from kernelwise.graph.ir.graph import Graph
from kernelwise.graph.ir.nodes import Node
from kernelwise.ops.definition import Op


class _Opaque(Exception):
    """The graph holds something that has no such description, such as a user's op."""


def describe_graph(graph: Graph, symbols: Symbols | None) -> tuple[Any, ...] | None:
    """With `symbols`, their formulas and the guards so far are part of it."""
    nodes = {node: number for number, node in enumerate(topological_order(graph.results))}

    def described(value: Any) -> Any:
        match value:
            case Node():
                return nodes[value]
            case Size():
                return [*sorted(value.terms.items())]
            case tuple():
                return tuple(map(described, value))
            case Mapping():
                return {name: described(item) for name, item in value.items()}
            case np.ndarray():
                content = np.ascontiguousarray(value.ravel("K")).view(np.uint8).data
                return (
                    described(value.dtype),
                    value.shape,
                    value.strides,
                    xxh3_128_hexdigest(content),
                )
            case Op() if value.builtin:
                return value.name
            case Problem():
                return value.names  # the rest follows from the node's arguments and options
            case Expr() if all(is_literal(each.dtype) for each in value.nodes()):
                return repr(value)
        if is_literal(value):
            return value
        raise _Opaque

    try:
        listed = [(type(node).__name__, described(vars(node))) for node in nodes]
        formulas = symbols and described((*symbols.variables, *symbols.guards))
        return listed, described(graph.results), graph.returns_one_array, formulas
    except _Opaque:
        return None
