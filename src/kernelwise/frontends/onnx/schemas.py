"""Checks a node against ONNX's own schema for its op: attributes, defaults and element types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx import element_types, files, opsets
from kernelwise.frontends.onnx.element_types import ValueType
from kernelwise.frontends.onnx.operators import OPERATORS
from kernelwise.frontends.onnx.protos import AttributeProto, NodeProto

# ONNX Runtime reads these in every opset, and its optimiser writes them into older models.
_EARLY = {"LayerNormalization": 17}


class Parameter(NamedTuple):
    name: str
    type: str  # a variable such as T, or a type
    allowed: list[str]
    optional: bool
    uniform: bool  # if it repeats, all have one type


class Schema(NamedTuple):
    version: int
    inputs: list[Parameter]  # the last may repeat
    outputs: list[Parameter]
    input_counts: range
    output_counts: range
    attribute_types: Mapping[str, int]
    required: list[str]
    defaults: Mapping[str, Any]

    def attributes(self, node: NodeProto, path: Path | None) -> dict[str, Any]:
        """The attributes that the node gives, checked, by name."""
        given = {}
        for attribute in node.attribute:
            name = attribute.name
            if name not in self.attribute_types:
                raise ModelError(f"it has no attribute {name!r} in the model's opset")
            if attribute.type != self.attribute_types[name] or attribute.ref_attr_name:
                kind = AttributeProto.AttributeType.Name(self.attribute_types[name]).lower()
                raise ModelError(f"its attribute {name} must be of the type {kind}")
            if name in given:
                raise ModelError(f"its attribute {name} is given twice")
            if attribute.type == AttributeProto.TENSOR:
                given[name] = files.weight(attribute.t, path)
            elif attribute.type == AttributeProto.GRAPH:
                given[name] = attribute.g
            else:
                given[name] = opsets.plain_value(attribute)
        if missing := set(self.required) - given.keys():
            raise ModelError(f"it lacks the attribute {min(missing)}")
        return given

    def require_counts(self, node: NodeProto) -> None:
        if len(node.input) not in self.input_counts or len(node.output) not in self.output_counts:
            raise ModelError(
                f"it cannot have {len(node.input)} inputs and {len(node.output)} outputs"
            )
        for index, name in enumerate(node.input):
            if not name and not (parameter := _at(self.inputs, index)).optional:
                raise ModelError(f"it lacks its input {parameter.name}")

    def bind_types(self, types: Sequence[ValueType | None]) -> dict[str, ValueType]:
        """Each type variable's type, from those of the inputs that are known."""
        variables: dict[str, ValueType] = {}
        for index, given in enumerate(types):
            if given is None:
                continue
            parameter = _at(self.inputs, index)
            if str(given) not in parameter.allowed:
                shown = f"a sequence of {given.dtype}" if given.is_sequence else given.dtype
                raise ModelError(f"its input {parameter.name} cannot be {shown}")
            if (
                other := variables.setdefault(parameter.type, given)
            ) != given and parameter.uniform:
                raise ModelError(
                    f"its inputs must have one dtype, not {other.dtype} and {given.dtype}"
                )
        return variables

    def output_type(
        self, index: int, variables: Mapping[str, ValueType], chosen: np.dtype | None
    ) -> ValueType:
        """`chosen` is the dtype that the op's reader gives the output, if it does."""
        parameter = _at(self.outputs, index)
        if chosen is not None:
            return ValueType(chosen, all(text.startswith("seq(") for text in parameter.allowed))
        if len(parameter.allowed) == 1:
            return ValueType(element_types.named(*parameter.allowed))
        return variables.get(parameter.type, ValueType(dtypes.float32))


def _at(parameters: Sequence[Parameter], index: int) -> Parameter:
    return parameters[min(index, len(parameters) - 1)]


@cache
def _schema(op: str, opset: int) -> Schema:
    if (found := opsets.description(op, max(opset, _EARLY.get(op, 0)))) is None:
        raise ModelError(f"opset {opset} has no such op")
    if found["version"] > opsets.NEWEST_OPSET:
        raise ModelError(f"its version of opset {found['version']} is not supported")
    parameters = {side: [Parameter(*p) for p in found[side]] for side in ("inputs", "outputs")}
    counts = {side: range(*found[side]) for side in ("input_counts", "output_counts")}
    fields: dict[str, Any] = found | parameters | counts
    return Schema(**fields)


def schema_of(node: NodeProto, opset: int) -> Schema:
    return _schema(opsets.full_name(node), opset)


def require_known(node: NodeProto, opset: int, written_for: int | None) -> None:
    """`written_for` is the opset of the function that the node is in, if it is in one."""
    name = opsets.full_name(node)
    if node.domain not in opsets.DOMAINS and name not in OPERATORS:
        if any(known.rpartition(".")[0] == node.domain for known in OPERATORS):
            raise ModelError(f"this op of the domain {node.domain!r} is not supported")
        raise ModelError(f"ops of the domain {node.domain!r} are not supported")
    version = _schema(name, opset).version
    if written_for and _schema(name, written_for).version != version:
        raise ModelError(
            f"the op differs between its function's opset {written_for} and the model's {opset}"
        )
