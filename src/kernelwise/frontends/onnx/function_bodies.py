"""Finds the nodes that stand for a call: of a model's own function, or of one that ONNX defines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx import opsets, scopes
from kernelwise.frontends.onnx.limits import MAX_INLINED_NODES, MAX_NESTING
from kernelwise.frontends.onnx.protos import (
    AttributeProto,
    FunctionProto,
    ModelProto,
    NodeProto,
    TypeProto,
)

_Key = tuple[str, str, str]


class Body(NamedTuple):
    function: FunctionProto
    attributes: dict[str, AttributeProto]  # the caller's, and the defaults
    opset: int | None = None


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in scopes.subgraphs(node):
            yield from all_nodes(graph.node)


def _called(node: NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _with_defaults(node: NodeProto, defaults: Iterable[AttributeProto]) -> dict[str, Any]:
    return {each.name: each for each in (*defaults, *node.attribute)}


class LocalFunctions:
    def __init__(self, model: ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        if self._functions:
            self._require_bounded(model)

    def _require_bounded(self, model: ModelProto) -> None:
        """A small file could otherwise expand without end."""
        calls = {key: [*map(_called, all_nodes(f.node))] for key, f in self._functions.items()}
        sizes: dict[_Key, int] = {}
        depths: dict[_Key, int] = {}
        try:
            for key in filter(calls.__contains__, TopologicalSorter(calls).static_order()):
                sizes[key] = 1 + sum(sizes.get(each, 1) for each in calls[key])
                depths[key] = 1 + max((depths.get(each, 0) for each in calls[key]), default=0)
        except CycleError as error:
            raise ModelError(f"the function {error.args[1][0][1]!r} calls itself") from None
        if max(depths.values()) > MAX_NESTING:
            raise ModelError(f"its functions nest beyond the limit of {MAX_NESTING} levels")
        if sum(sizes.get(_called(x), 0) for x in all_nodes(model.graph.node)) > MAX_INLINED_NODES:
            raise ModelError(f"its functions expand beyond the limit of {MAX_INLINED_NODES} nodes")

    def body(self, node: NodeProto) -> Body | None:
        if (function := self._functions.get(_called(node))) is None:
            return None
        known = {*function.attribute, *(each.name for each in function.attribute_proto)}
        if unknown := {each.name for each in node.attribute} - known:
            raise ModelError(f"its function has no attribute {min(unknown)!r}")
        opset = opsets.imported_version(function.opset_import)
        return Body(function, _with_defaults(node, function.attribute_proto), opset)


def standard_body(node: NodeProto, opset: int, types: Sequence[TypeProto]) -> Body | None:
    """The body by which ONNX defines the op, for inputs of these types, if it has one."""
    schema = opsets.onnx_schema(node.op_type, opset)
    fixed = [version for version in schema.function_opset_versions if version <= opset]
    varying = [n for n in schema.context_dependent_function_opset_versions if n <= opset]
    given = _with_defaults(node, opsets.default_attributes(schema).values())
    if fixed:
        content = schema.get_function_with_opset_version(max(fixed))
    elif varying:
        # The body may depend on a default, which ONNX does not fill in.
        complete = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        complete.attribute.extend(given.values())
        try:
            content = schema.get_context_dependent_function_with_opset_version(
                max(varying), complete.SerializeToString(), [x.SerializeToString() for x in types]
            )
        except Exception:  # it is no one class, and means that these types are not enough
            return None
    else:
        return None
    function = FunctionProto.FromString(content)
    return Body(function, given) if function.node else None
