"""ONNX's element types that kernelwise computes with: plain numbers and bools."""

from functools import cache

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.protos import TensorProto

_INTEGERS = [dtype.name for dtype in dtypes.INTEGERS]
_OURS = {name: name for name in ("bool", "float16", "bfloat16", *_INTEGERS)}
_OURS |= {"float": "float32", "double": "float64"}


@cache
def dtype_of(code: int) -> np.dtype:
    known = code in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(code).lower() if known else str(code)
    if name not in _OURS:
        raise ModelError(f"the element type {name} is not supported")
    return dtypes.as_dtype(_OURS[name])


def named(text: str) -> np.dtype:
    """The reverse of `type_name`."""
    return dtypes.as_dtype(_OURS[text.removeprefix("tensor(").removesuffix(")")])
