"""Gives the values of subgraphs and of inlined functions names that are unique in the model."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.protos import AttributeProto, GraphProto, NodeProto


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (each.g for each in node.attribute if each.type == AttributeProto.GRAPH)


def defined_by(graph: GraphProto) -> list[str]:
    given = [value.name for values in (graph.input, graph.initializer) for value in values]
    return [*given, *(name for node in graph.node for name in node.output if name)]


def outer_reads(graph: GraphProto) -> list[str]:
    """The values that a subgraph reads from the graphs around it."""
    own = set(defined_by(graph))
    read = [*(name for node in graph.node for name in reads(node)), *(x.name for x in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def reads(node: NodeProto) -> list[str]:
    return [
        *filter(None, node.input),
        *(x for graph in subgraphs(node) for x in outer_reads(graph)),
    ]


class UniqueNames:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._copies = set(taken), Counter[str]()

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._copies[wanted] += 1
            name = f"{wanted} #{self._copies[wanted] + 1}"
        self._taken.add(name)
        return name

    def derived_from(self, outputs: Iterable[str]) -> Callable[[str], str]:
        """Names the values that only one node's instructions use, after its first output."""
        first = next(filter(None, outputs), "")
        return lambda role: self(f"{first}.{role}")


class Scope(NamedTuple):
    """How the nodes of one graph, or of one call of a function, are read."""

    names: ChainMap[str, str]  # as written, to unique. A name that it lacks stays as it is.
    caller: str = ""  # names the node that called the function
    attributes: Mapping[str, AttributeProto] | None = None  # that the caller gave
    opset: int | None = None  # that a model's own function is written for

    def unique(self, name: str) -> str:
        return self.names.get(name, name)

    def inner(self, names: Mapping[str, str]) -> Scope:
        return self._replace(names=self.names.new_child(dict(names)))

    def _resolved(self, attribute: AttributeProto) -> Iterator[AttributeProto]:
        if not attribute.ref_attr_name or self.attributes is None:
            yield attribute
        elif attribute.type == AttributeProto.GRAPH:
            raise ModelError("a graph as the attribute of a function is not supported")
        elif given := self.attributes.get(attribute.ref_attr_name):
            (copy := AttributeProto()).CopyFrom(given)
            copy.name = attribute.name
            yield copy

    def place(self, node: NodeProto) -> NodeProto:
        """The node with unique names, and with its caller's attributes where it refers to them.

        Its subgraphs stay as they are written.
        """
        if not self.names and self.attributes is None:
            return node
        name = node.name or next(iter(node.output), "")
        return NodeProto(
            op_type=node.op_type,
            domain=node.domain,
            overload=node.overload,
            name=f"{name} in {self.caller}" if self.caller else name,
            input=map(self.unique, node.input),
            output=map(self.unique, node.output),
            attribute=(each for given in node.attribute for each in self._resolved(given)),
        )
