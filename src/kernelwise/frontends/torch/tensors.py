"""PyTorch's tensors and dtypes as NumPy's, with no copy."""

from __future__ import annotations

import ctypes
from functools import cache
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ArgumentError, TraceError
from kernelwise.dispatch.interchange.host_libraries import Torch

_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_LIBRARY = Torch()


class _Memory(ctypes.c_char * 2**47):  # type: ignore[misc]
    """All that lies from an address on. `Tensor.numpy` would forbid resizing the storage."""

    owner: object


class Place(NamedTuple):
    """Where a tensor's elements lie in its storage. The strides are in bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Place:
        dtype = dtype_of(tensor.dtype)
        strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
        return Place(tensor.storage_offset() * dtype.itemsize, (*tensor.shape,), strides, dtype)

    def view(self, storage: torch.UntypedStorage) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        last = self.offset + sum(map(mul, self.shape, self.strides)) - sum(self.strides)
        if not (start := storage.data_ptr()) or last + self.dtype.itemsize > storage.nbytes():
            raise ArgumentError("a tensor's storage has been freed or cut down")
        memory = _Memory.from_address(start)
        memory.owner = storage
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)


def view(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_neg():
        raise ArgumentError("a tensor has a pending sign")
    return Place.of(tensor).view(tensor.untyped_storage())


def wrap(result: Any, axes: list[int]) -> torch.Tensor:
    """NumPy transposes it, as a view of PyTorch's could not be detached or given a gradient."""
    return _LIBRARY.wrap(np.asarray(result).transpose(axes), None)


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
