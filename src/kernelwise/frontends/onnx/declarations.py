"""Reads what a model declares of itself: its ports and its metadata."""

from __future__ import annotations

from contextlib import suppress

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.element_types import ValueType, dtype_of
from kernelwise.frontends.onnx.metadata import Metadata
from kernelwise.frontends.onnx.ports import Port
from kernelwise.frontends.onnx.protos import ModelProto, ValueInfoProto
from kernelwise.graph.ir import limits


def extents_of(value: ValueInfoProto) -> tuple[int | str | None, ...] | None:
    tensor = value.type.tensor_type
    extents = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    )
    return extents if tensor.HasField("shape") else None


def port(value: ValueInfoProto, computed: ValueType | None = None) -> Port:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    inferred = computed and computed.dtype
    kind = "sequence_type" if computed and computed.is_sequence else kind
    if kind not in (None, "tensor_type"):
        raise ModelError(f"a {kind.removesuffix('_type')} is not supported, only tensors")
    code = tensor.elem_type
    dtype = dtype_of(code, allow_codes=True) if code or inferred is None else inferred
    if inferred is not None and dtype != inferred:
        raise ModelError(f"it is declared as {dtype} but computed as {inferred}")
    extents = extents_of(value)
    limits.require_size([n if isinstance(n, int) else 1 for n in extents or ()], dtype)
    return Port(value.name, dtype, extents)


def metadata(model: ModelProto) -> Metadata:
    return Metadata(
        model.producer_name,
        model.graph.name,
        model.graph.doc_string,
        model.domain,
        model.doc_string,
        model.model_version if model.HasField("model_version") else 2**63 - 1,
        {entry.key: entry.value for entry in model.metadata_props},
    )


def overridable_weights(model: ModelProto) -> tuple[Port, ...]:
    """The weights that are also inputs. Before IR version 4 they all had to be, so none counts."""
    weights = {tensor.name for tensor in model.graph.initializer if model.ir_version >= 4}
    ports = []
    for value in model.graph.input:
        with suppress(ModelError):  # its type is not supported, and nothing reads it
            ports += [port(value)] if value.name in weights else []
    return tuple(ports)
