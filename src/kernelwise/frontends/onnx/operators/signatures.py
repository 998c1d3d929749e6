"""Schemas for the ops that ONNX Runtime adds to ONNX's, of which the `onnx` package has none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.declare import NodeInfo
from kernelwise.frontends.onnx.protos import AttributeProto
from kernelwise.graph.ir.builder import Value

FLOATS = "float float16 bfloat16 double"
_MOST = 2**31
_ATTRIBUTE_TYPES: dict[Any, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    list[int]: AttributeProto.INTS,
    list[float]: AttributeProto.FLOATS,
    list[str]: AttributeProto.STRINGS,
}


def _parameters(text: str, types: Mapping[str, str]) -> tuple[list[Any], list[int]]:
    listed = []
    for word in text.split():
        name, _, variable = word.rstrip("?*").partition(":")
        allowed = [f"tensor({each})" for each in types.get(variable or "T", variable).split()]
        listed.append([name, variable or "T", allowed, word[-1] in "?*", word[-1] != "*"])
    least = max((n + 1 for n, each in enumerate(listed) if not each[3]), default=0)
    return listed, [least, _MOST if text.endswith("*") else len(listed) + 1]


def signature(
    inputs: str,
    outputs: str,
    attributes: Mapping[str, Any] | None = None,
    required: Sequence[str] = (),
    **types: str,
) -> dict[str, Any]:
    """A description of an op, in the form that `opsets` gives ONNX's own.

    A parameter is `name:type`. The type is one of ONNX's, or a variable whose types a keyword
    lists. The default is `T`, by default any float. A `?` after it makes the parameter optional,
    and a `*` lets the last one repeat with any of its types. An attribute maps to its default
    value, or to its Python type if it has no default.
    """
    given, types = attributes or {}, {"T": FLOATS} | types
    (taken, input_counts), (made, output_counts) = (
        _parameters(x, types) for x in (inputs, outputs)
    )
    kinds = {name: x if x in _ATTRIBUTE_TYPES else type(x) for name, x in given.items()}
    return {
        "version": 1,
        "inputs": taken,
        "outputs": made,
        "input_counts": input_counts,
        "output_counts": output_counts,
        "attribute_types": {name: _ATTRIBUTE_TYPES[kind] for name, kind in kinds.items()},
        "required": list(required),
        "defaults": {name: x for name, x in given.items() if x not in _ATTRIBUTE_TYPES},
    }


def refuse_inputs(node: NodeInfo, **positions: int) -> None:
    """Refuse each of these optional inputs that the node gives."""
    for name, position in positions.items():
        if has_input(node, position):
            node.refuse(f"the input {name}")


def has_input(node: NodeInfo, position: int) -> bool:
    return position < len(node.dtypes) and node.dtypes[position] is not None


def require_shape(name: str, x: Value | None, *extents: int | None) -> None:
    """An extent of None allows any. An input that is left out passes."""
    if x is None:
        return
    pairs = zip(x.shape, extents, strict=False)
    if len(x.shape) != len(extents) or any(n is not None and m != n for m, n in pairs):
        wanted = ", ".join("any" if n is None else str(n) for n in extents)
        raise ModelError(f"{name} has shape {list(x.shape)} but must have [{wanted}]")
