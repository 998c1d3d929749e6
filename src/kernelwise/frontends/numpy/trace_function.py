"""Runs a function on tracers, and keeps the graph with the shape of what it returned."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays.devices import DeviceArray
from kernelwise.core.errors import TraceError
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.base import split_call
from kernelwise.frontends.numpy.tracer import Trace, Tracer
from kernelwise.graph.ir.nodes import Node
from kernelwise.graph.passes.simplify import simplified

_ARRAY = object()  # marks a result's place in the structure that was returned


class Graph(NamedTuple):
    results: tuple[Node, ...]
    structure: Any

    @property
    def single(self) -> bool:
        return self.structure is _ARRAY

    @property
    def plain_tuple(self) -> bool:
        return type(self.structure) is tuple and all(item is _ARRAY for item in self.structure)

    def restructured(self, arrays: Sequence[Any]) -> Any:
        remaining: Iterator[Any] = iter(arrays)
        return map_leaves(lambda leaf: next(remaining) if leaf is _ARRAY else leaf, self.structure)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def is_input(value: Any) -> bool:
    """Whether an argument is a run-time value. The others are part of the signature."""
    return isinstance(value, np.ndarray | DeviceArray | np.generic | float)


def trace(function: Callable[..., Any], values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
    run, stand_ins, count = Trace(), [], 0
    for value in values:
        if is_input(value):
            operand = Operand.of(value)
            node = Node("input", operand.shape, operand.dtype, detail=count)
            value = Tracer(
                run, node, operand.scalar is not None, isinstance(value, np.generic | float)
            )
            count += 1
        stand_ins.append(value)
    results = []

    def recorded(leaf: Any) -> Any:
        if isinstance(leaf, Tracer | np.ndarray):
            results.append(run.node(leaf))
            return _ARRAY
        if leaf is None or isinstance(
            leaf, str | bytes | int | float | complex | np.generic | np.dtype
        ):
            return leaf
        raise TraceError(
            "a jit function may return arrays and numbers, in tuples, lists and dicts; "
            f"not {type(leaf).__name__}"
        )

    args, kwargs = split_call(tuple(stand_ins), names)
    try:
        structure = map_leaves(recorded, function(*args, **kwargs))
    finally:
        run.finished = True
    return Graph(simplified(results), structure)
