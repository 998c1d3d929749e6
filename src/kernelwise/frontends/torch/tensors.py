"""PyTorch's tensors and dtypes as NumPy's, with no copy."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import TraceError
from kernelwise.dispatch.interchange.host_libraries import Torch

_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_LIBRARY = Torch()

view = _LIBRARY.view


def wrap(result: Any) -> torch.Tensor:
    return _LIBRARY.wrap(np.asarray(result), None)


@cache
def dtype_of(dtype: torch.dtype) -> np.dtype:
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES.split():
        raise TraceError(f"no kernel takes {dtype}")
    return dtypes.bfloat16() if name == "bfloat16" else np.dtype(name)


def example_size(size: int | torch.SymInt) -> int:
    """It adds no guard, unlike `int`."""
    if isinstance(size, int):
        return size
    if (hint := size.node.hint) is None:
        raise TraceError("a size depends on a tensor's values")
    return int(hint)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its axes, the outermost first. One of extent 1 has the stride of the next one out."""
    extents, strides = ([*map(example_size, own)] for own in (tensor.shape, tensor.stride()))
    return sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], extents[axis] == 1))
