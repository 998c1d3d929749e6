"""What a model declares of itself, in the form that ONNX Runtime gives it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import DTypeError, ModelError, ShapeError
from kernelwise.frontends.onnx.element_types import dtype_of, type_name
from kernelwise.frontends.onnx.protos import ModelProto, ValueInfoProto
from kernelwise.graph.ir import limits


class InputDTypeError(ModelError, DTypeError):
    """An input whose dtype is not the one that the model declares."""


class InputShapeError(ModelError, ShapeError):
    """An input whose shape is not one that the model declares."""


@dataclass(frozen=True)
class Port:
    """An input or an output. An extent is a number, or a name or None if it may vary."""

    name: str
    dtype: np.dtype
    extents: tuple[int | str | None, ...] | None  # None if even the rank may vary

    @property
    def type(self) -> str:
        return type_name(self.dtype)

    @property
    def shape(self) -> list[int | str | None]:
        return list(self.extents or ())

    @property
    def fixed_shape(self) -> Shape | None:
        fixed = tuple(n for n in self.extents or () if isinstance(n, int))
        return fixed if fixed == self.extents else None

    def with_inferred(self, extents: tuple[int | str | None, ...] | None) -> Port:
        """A shape that the file declares stays as it is."""
        return replace(self, extents=extents) if self.extents is None else self

    def __repr__(self) -> str:
        return f"Port(name={self.name!r}, type={self.type!r}, shape={self.shape})"

    def require_dtype(self, dtype: np.dtype) -> None:
        if dtype != self.dtype:
            raise InputDTypeError(
                f"input {self.name!r} is {dtype} but the model expects {self.dtype}"
            )

    def require_shape(self, shape: Shape) -> None:
        declared = shape if self.extents is None else self.extents
        if len(shape) != len(declared) or any(
            isinstance(wanted, int) and n != wanted
            for n, wanted in zip(shape, declared, strict=True)
        ):
            raise InputShapeError(
                f"input {self.name!r} has shape {list(shape)} but the model expects {self.shape}"
            )
        try:
            limits.require_size(shape, self.dtype)
        except ModelError as error:
            raise InputShapeError(f"input {self.name!r}: {error}") from None


def extents_of(value: ValueInfoProto) -> tuple[int | str | None, ...] | None:
    tensor = value.type.tensor_type
    extents = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    )
    return extents if tensor.HasField("shape") else None


def port(value: ValueInfoProto, inferred: np.dtype | None = None) -> Port:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind not in (None, "tensor_type"):
        raise ModelError(f"a {kind.removesuffix('_type')} is not supported, only tensors")
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type or inferred is None else inferred
    if inferred is not None and dtype != inferred:
        raise ModelError(f"it is declared as {dtype} but computed as {inferred}")
    extents = extents_of(value)
    limits.require_size([n if isinstance(n, int) else 1 for n in extents or ()], dtype)
    return Port(value.name, dtype, extents)


@dataclass(frozen=True)
class Metadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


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
