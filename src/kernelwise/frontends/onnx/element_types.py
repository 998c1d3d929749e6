"""ONNX's element types that kernelwise computes with: plain numbers, bools and quantised codes."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.ports import onnx_name, type_name
from kernelwise.frontends.onnx.protos import TensorProto, TypeProto
from kernelwise.runtime.program_cache import dtype_from

_INTEGERS = [dtype.name for dtype in dtypes.INTEGERS]
_OURS = {name: name for name in ("bool", "float16", "bfloat16", *_INTEGERS)}
_OURS |= {"float": "float32", "double": "float64"}

CODE_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}
CODE_BITS |= {f"float8_{kind}": 8 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
"""The types that only the quantisation ops take, by ml_dtypes' names."""
_CODES = {onnx_name(name): name for name in CODE_BITS}


def require_plain(dtype: np.dtype) -> None:
    if dtype.name in CODE_BITS:
        raise ModelError(
            f"the element type {onnx_name(dtype.name)} is not supported, except in quantising "
            "and dequantising"
        )


@cache
def dtype_of(code: int, allow_codes: bool = False) -> np.dtype:
    known = code in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(code).lower() if known else str(code)
    if name in _CODES:
        dtype = dtype_from(_CODES[name])
        if not allow_codes:
            require_plain(dtype)
        return dtype
    if name not in _OURS:
        raise ModelError(f"the element type {name} is not supported")
    return dtypes.as_dtype(_OURS[name])


def named(text: str) -> np.dtype:
    """The reverse of `type_name`."""
    return dtypes.as_dtype(_OURS[text.removeprefix("tensor(").removesuffix(")")])


class ValueType(NamedTuple):
    """A tensor, or a sequence of tensors that have this dtype."""

    dtype: np.dtype
    is_sequence: bool = False

    def __str__(self) -> str:
        """As ONNX's schemas spell it."""
        return f"seq({type_name(self.dtype)})" if self.is_sequence else type_name(self.dtype)

    @staticmethod
    def of(described: TypeProto) -> ValueType:
        if not described.HasField("tensor_type"):
            raise ModelError("a result that is not a tensor of a known type is not supported")
        return ValueType(dtype_of(described.tensor_type.elem_type))

    def proto(self) -> TypeProto:
        described = TypeProto()
        tensor = (described.sequence_type.elem_type if self.is_sequence else described).tensor_type
        tensor.elem_type = TensorProto.DataType.Value(type_name(self.dtype)[7:-1].upper())
        return described
