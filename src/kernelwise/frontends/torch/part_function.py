"""One part of an ATen graph as a native program, with some of its tensors taken as constants."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import fx
from xxhash import xxh3_128

from kernelwise import _kwnative
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.traversal import topological_order
from kernelwise.dispatch.calls.size_history import SizeName
from kernelwise.dispatch.calls.stored_calls import Identity
from kernelwise.frontends.torch import tensors
from kernelwise.frontends.torch.conversion import convert, example
from kernelwise.graph.graph_function import GraphFunction, is_input
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.graph import RESULT, Graph
from kernelwise.graph.ir.nodes import Node
from kernelwise.graph.lower.eager_order import eager_orders
from kernelwise.graph.passes.simplify import simplify


def results_of(graph: fx.Graph) -> Sequence[fx.Node]:
    return graph.output_node().args[0]  # type: ignore[no-any-return]


def _formula(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else None


class PartFunction(GraphFunction):
    """It takes the part's other inputs, as arrays and ints. Its results are in C's order.

    Each has its axes in the order that PyTorch's tensor has them in memory.
    """

    _is_model = True

    def __init__(self, name: str, graph: fx.Graph, constants: Mapping[int, torch.Tensor]) -> None:
        super().__init__(-1, (), -1, _kwnative.VARY_FLOATS)
        self.__name__ = self.__qualname__ = name
        self._nodes, inputs = graph, graph.find_nodes(op="placeholder")
        # It is called only while they live, and must not keep a deleted module's memory.
        self._constants = {
            inputs[at]: (tensors.Place.of(x), ref(x.untyped_storage()))
            for at, x in constants.items()
        }
        self._inputs = [node for node in inputs if node not in self._constants]

    def _arrays(self) -> dict[fx.Node, Any]:
        return {node: place.view(storage()) for node, (place, storage) in self._constants.items()}

    def _labels(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[str]:
        return [node.name for node in self._inputs]

    def _sizes(self) -> dict[SizeName, Any]:
        """Dynamo's formula for each extent and int that it takes to vary."""
        found: dict[SizeName, Any] = {}
        for at, node in enumerate(self._inputs):
            shape = getattr(example(node), "shape", None)
            own = {None: example(node)} if shape is None else dict(enumerate(shape))
            found |= {(at, axis): _formula(size) for axis, size in own.items()}
        return {
            name: each for name, each in found.items() if each is not None and each.free_symbols
        }

    def _declared_sizes(self, values: tuple[Any, ...]) -> Collection[SizeName]:
        return self._sizes()

    def _identity(
        self, values: tuple[Any, ...], names: tuple[str, ...], objects: Any, symbols: Any
    ) -> Identity:
        """The weights are read anew, so that an edit which went unnoticed cannot be misfiled."""
        found = (example(node) for node in self._nodes.nodes)
        described = [torch.__version__, self._nodes, *(getattr(x, "dtype", "") for x in found)]
        described += [tensors.memory_order(example(node)) for node in results_of(self._nodes)]
        digest = xxh3_128(" ".join(map(str, described)).encode())
        for node, array in self._arrays().items():
            digest.update(f"{node} {array.shape} {array.strides}".encode())
            digest.update(np.ascontiguousarray(array.ravel("K")).view(np.uint8).data)
        return Identity(digest.hexdigest(), "", ())

    def _with_one_size_for_each_formula(self, values: tuple[Any, ...]) -> list[Any]:
        """A program then knows what Dynamo does, such as that a mask is as long as its text."""
        given = [[*value.shape] if is_input(value) else [value] for value in values]
        first: dict[Any, int] = {}
        for (at, axis), formula in sorted(self._sizes().items(), key=lambda x: x[0][1] is None):
            if first.setdefault(formula, own := given[at][axis or 0]) == own:
                given[at][axis or 0] = first[formula]
        return given

    def _graph(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
        known = self._arrays()
        numbers, sizes = count(), self._with_one_size_for_each_formula(values)
        for node, value, own in zip(self._inputs, values, sizes, strict=True):
            is_array = is_input(value)
            known[node] = (
                builder.parameter(next(numbers), (*own,), value.dtype) if is_array else own[0]
            )
        for node in self._nodes.nodes:
            if node.op == "call_function":
                known[node] = convert(node, known.__getitem__)
        results = [
            builder.as_node(builder.transpose(known[node], tensors.memory_order(example(node))))
            for node in results_of(self._nodes)
        ]
        inputs = [Operand.of(value) for value in values if is_input(value)]
        found = _in_c_order(simplify(results, is_model=True), inputs)
        return Graph(found, (RESULT,) * len(found))

    def _general_graph(
        self, values: tuple[Any, ...], names: tuple[str, ...], symbolic: tuple[Any, ...]
    ) -> Graph:
        return self._graph(symbolic, names)


def _in_c_order(results: Sequence[Node], inputs: Sequence[Operand]) -> tuple[Node, ...]:
    orders = eager_orders(topological_order(results), inputs)

    def copied(x: Node) -> Value:
        return composites.call("permute", x, axes=tuple(range(len(x.shape))))

    return tuple(x if orders[x] is None else builder.as_node(copied(x)) for x in results)
