"""The base of a model and of its regions: a jit function whose graph comes from instructions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from kernelwise.dispatch.calls.size_history import SizeName
from kernelwise.dispatch.calls.stored_calls import Identity, is_literal
from kernelwise.frontends.numpy.traced_function import TracedFunction
from kernelwise.frontends.onnx.model_contents import ModelContents
from kernelwise.graph.graph_function import is_input

if TYPE_CHECKING:
    from kernelwise.graph.ir.builder import Value
    from kernelwise.graph.ir.graph import Graph


def _never_traced(*_: Any) -> None:
    raise AssertionError("only a whole model is called from a jit function")


class ModelFunction(TracedFunction[..., Any]):
    _is_model = True
    _always_a_tuple = False

    def _set_up(
        self, contents: ModelContents, part: str = "", traced: Callable[..., Any] = _never_traced
    ) -> None:
        """`part` is empty for the whole model. `traced` stands for it inside a jit function."""
        self._contents, self._part = contents, part
        super().__init__(traced)
        self.__name__ = self.__qualname__ = contents.name
        # A whole model declares what varies. A region may learn it only from its calls.
        self._history_label = part and contents.digest and f"{contents.digest} {part}"

    def _build(self, given: Sequence[Any]) -> list[Value]:
        """The results, for a call's values with a node in place of each array.

        This and the next two methods suit a function whose arguments are the model's inputs.
        """
        return self._contents.loaded.build_checked(given)

    def _declared_sizes(self, values: tuple[Any, ...]) -> Collection[SizeName]:
        ports = enumerate(self._contents.inputs)
        return [(at, axis) for at, port in ports for axis in port.dynamic_axes]

    def _labels(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[str]:
        return [*(port.name for port in self._contents.inputs), *names]

    def _identity(
        self,
        values: tuple[Any, ...],
        names: tuple[str, ...],
        objects: tuple[Any, ...],
        symbols: Any,
    ) -> Identity | None:
        known = self._contents.digest and is_literal(objects)
        return Identity(self._contents.digest, self._part, objects) if known else None

    def _graph(self, values: tuple[Any, ...], names: tuple[str, ...]) -> Graph:
        from kernelwise.graph.ir import builder
        from kernelwise.graph.ir.graph import RESULT, Graph
        from kernelwise.graph.passes.simplify import simplify

        numbers, given = count(), list(values)
        for at, value in enumerate(values):
            if is_input(value):
                given[at] = builder.parameter(next(numbers), value.shape, value.dtype)
        results = simplify([*map(builder.as_node, self._build(given))], is_model=True)
        several = self._always_a_tuple or results[1:]
        return Graph(results, (RESULT,) * len(results) if several else RESULT, True)

    def _general_graph(
        self, values: tuple[Any, ...], names: tuple[str, ...], symbolic: tuple[Any, ...]
    ) -> Graph:
        return self._graph(symbolic, names)
