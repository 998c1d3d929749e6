"""A whole graph: its results, and the tuples, lists and dicts that they are returned in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelwise.graph.ir.nodes import Node

RESULT = object()
"""Marks the place of a result in a graph's `structure`."""


class Graph(NamedTuple):
    results: tuple[Node, ...]
    structure: Any
    limit_stored_sizes: bool = False  # it is a model, whose file could ask for any size
    checks: tuple[
        Callable[[Sequence[Any]], object], ...
    ] = ()  # each gets the inputs, and may raise

    @property
    def returns_one_array(self) -> bool:
        return self.structure is RESULT

    @property
    def returns_flat_tuple(self) -> bool:
        return type(self.structure) is tuple and all(item is RESULT for item in self.structure)

    def unflatten(self, arrays: Sequence[Any]) -> Any:
        """Put one array for each result into the structure."""
        remaining = iter(arrays)
        return map_leaves(lambda leaf: next(remaining) if leaf is RESULT else leaf, self.structure)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)
