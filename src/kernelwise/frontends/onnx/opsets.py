"""What ONNX says of the supported ops in each opset, as plain data.

It is kept beside the compiled kernels, so that only the first load needs ONNX's C++ extension.
"""

import json
import os
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from typing import Any

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators import OPERATORS
from kernelwise.frontends.onnx.protos import AttributeProto, ModelProto, NodeProto
from kernelwise.runtime import object_cache

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # a later one is read as long as the model's ops have not changed since
DOMAINS = ("", "ai.onnx")

_FORMAT = "2"
_WITH_SUBGRAPHS = ("If", "Loop", "Scan")
_FIELDS = {
    "FLOAT": "f",
    "INT": "i",
    "STRING": "s",
    "FLOATS": "floats",
    "INTS": "ints",
    "STRINGS": "strings",
}


def plain_value(attribute: AttributeProto) -> Any:
    """A number, a string or a list of them."""
    kind = AttributeProto.AttributeType.Name(attribute.type)
    if kind not in _FIELDS:
        raise ModelError(f"the attribute {attribute.name} is not supported")
    value = getattr(attribute, _FIELDS[kind])
    items = value if kind.endswith("S") else [value]
    items = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in items]
    return items if kind.endswith("S") else items[0]


def onnx_schema(op: str, opset: int) -> Any:
    from kernelwise.frontends.onnx.extension import extension

    return extension().defs.get_schema(op, opset, "")


def default_attributes(schema: Any) -> dict[str, AttributeProto]:
    given = {name: each._default_value for name, each in schema.attributes.items()}  # noqa: SLF001
    defaults = {name: AttributeProto.FromString(content) for name, content in given.items()}
    return {name: value for name, value in defaults.items() if value.type}


def _described(schema: Any) -> dict[str, Any]:
    def parameters(formals: Any) -> list[Any]:
        return [
            [p.name, p.type_str, sorted(p.types), p.option.name == "Optional", p.is_homogeneous]
            for p in formals
        ]

    attributes = schema.attributes.items()
    return {
        "version": schema.since_version,
        "inputs": parameters(schema.inputs),
        "outputs": parameters(schema.outputs),
        "input_counts": [schema.min_input, schema.max_input + 1],
        "output_counts": [schema.min_output, schema.max_output + 1],
        "attribute_types": {name: int(each.type) for name, each in attributes},
        "required": [name for name, each in attributes if each.required],
        "defaults": {
            name: plain_value(value) for name, value in default_attributes(schema).items()
        },
    }


def _from_the_package(opset: int) -> dict[str, Any]:
    from kernelwise.frontends.onnx.extension import extension

    defs = extension().defs
    _, newest = defs.schema_version_map()[""]
    if not OLDEST_OPSET <= opset <= newest:
        raise ModelError(
            f"opset {opset} is not supported: with the installed onnx package, opsets "
            f"{OLDEST_OPSET} to {newest} are"
        )
    known = (op for op in (*OPERATORS, *_WITH_SUBGRAPHS) if defs.has_schema(op, opset, ""))
    schemas = [defs.get_schema(op, opset, "") for op in known]
    # GroupNormalization's first version was deprecated only after models had been exported with it.
    current = (each for each in schemas if not each.deprecated or each.name == "GroupNormalization")
    return {schema.name: _described(schema) for schema in current}


def _installation() -> str:
    """Changes when the package is installed again."""
    package = find_spec("onnx")
    assert package is not None and package.origin is not None
    status = os.stat(package.origin)
    return f"{package.origin} {status.st_size} {status.st_ctime_ns}"


@cache
def _descriptions(opset: int) -> dict[str, Any]:
    name = object_cache.entry_name("onnx", _FORMAT, _installation(), str(opset), *OPERATORS)
    if (stored := object_cache.read(name)) is None:
        stored = json.dumps(_from_the_package(opset)).encode()
        object_cache.write(name, stored)
    return json.loads(stored)  # type: ignore[no-any-return]


def full_name(node: NodeProto) -> str:
    """The op's name as `OPERATORS` has it."""
    return node.op_type if node.domain in DOMAINS else f"{node.domain}.{node.op_type}"


def description(op: str, opset: int) -> dict[str, Any] | None:
    """None if ONNX has the op in other opsets only."""
    if op in OPERATORS and (signature := OPERATORS[op].signature):
        return dict(signature)
    if op in OPERATORS or op in _WITH_SUBGRAPHS:
        return _descriptions(opset).get(op)
    from kernelwise.frontends.onnx.extension import extension

    defs = extension().defs
    if not isinstance(op, str) or not defs.has_schema(op, ""):
        raise ModelError("the op is not supported")
    schema = defs.get_schema(op, opset, "") if defs.has_schema(op, opset, "") else None
    return _described(schema) if schema and not schema.deprecated else None


def imported_version(imports: Iterable[Any]) -> int | None:
    return max((entry.version for entry in imports if entry.domain in DOMAINS), default=None)


def opset_of(model: ModelProto) -> int:
    """Other domains may be imported, as long as no node is from one."""
    version = imported_version(model.opset_import)
    if version is None:
        version = imported_version(x for each in model.functions for x in each.opset_import)
    if version is not None:
        _descriptions(version)
    elif any(node.domain in DOMAINS for node in model.graph.node):
        raise ModelError("it imports no opset for ONNX's own ops")
    return version or 0
