"""The `Library` for PyTorch's CUDA tensors. It never imports PyTorch: the caller has done so."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from kernelwise.backends.cuda.array_library import Library, require_within
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.devices import ArraySpec, DeviceArray
from kernelwise.core.errors import ArgumentError, DeviceError, DTypeError, GradientError


@cache
def _numpy_dtype(dtype: Any) -> np.dtype:
    info = dtypes.dtype_info(str(dtype).removeprefix("torch."))
    if info is None or not info.builtin:
        raise DTypeError(f"no CUDA kernel takes {dtype}")
    return info.dtype


def _storage(tensor: Any) -> tuple[int, int]:
    """Returns its storage's address and size. A view's pointer may be non-null with no storage."""
    try:
        storage = tensor.untyped_storage()
        start = 0 if storage.device.type == "meta" else storage.data_ptr()  # Fakes are on meta.
    except RuntimeError:  # A wrapper subclass raises this when it has no storage.
        start = 0
    if not start:
        raise ArgumentError(
            f"a tensor ({type(tensor).__name__}) has no memory on the GPU: it is fake, it wraps "
            "other tensors, or its storage has been freed"
        )
    return start, storage.nbytes()


class TorchTensors(Library):
    name = "PyTorch"
    allows_negative_strides = False

    def __init__(self, torch: Any, foreign_stream: Callable[[int], Any]) -> None:
        self._torch, self._foreign_stream = torch, foreign_stream

    def index_of(self, array: Any) -> int | None:
        on_gpu = isinstance(array, self._torch.Tensor) and array.is_cuda
        return array.get_device() if on_gpu else None

    def describe(self, array: Any) -> tuple[int, ArraySpec]:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise GradientError(
                "a tensor requires a gradient, and kernelwise has no autograd: detach() it, or "
                "use torch.no_grad()"
            )
        if array.layout != self._torch.strided or array.is_nested:
            raise ArgumentError("a tensor is sparse or nested, and kernels take only dense ones")
        if array.is_neg() or array.is_conj():
            raise ArgumentError("a tensor has a pending sign: resolve_neg() or resolve_conj() it")
        dtype = _numpy_dtype(array.dtype)
        size = dtype.itemsize
        strides = tuple([size * stride for stride in array.stride()])
        spec = (dtype, tuple(array.shape), strides)
        if 0 in spec[1]:
            return 0, spec
        (start, room), offset = _storage(array), size * array.storage_offset()
        require_within(room, offset, spec)
        return start + offset, spec

    def address(self, array: Any) -> int:
        # Under FakeTensorMode a new tensor is fake, even if the arguments are real.
        return 0 if 0 in array.shape else _storage(array)[0]

    def stream(self, index: int) -> Any:
        return self._foreign_stream(self._torch.cuda.current_stream(index).cuda_stream)

    def _torch_spec(self, spec: ArraySpec) -> tuple[Any, tuple[int, ...]]:
        """Returns PyTorch's dtype, and the strides in elements."""
        dtype, _, strides = spec
        info = dtypes.lookup(dtype)
        if info is None or not info.builtin or not dtype.isnative:
            raise DTypeError(f"a PyTorch tensor cannot hold {dtypes.dtype_name(dtype)}")
        if any(stride < 0 or stride % dtype.itemsize for stride in strides):
            raise DeviceError(f"a PyTorch tensor cannot have the strides {strides}")
        return getattr(self._torch, info.name), tuple(s // dtype.itemsize for s in strides)

    def allocator(self, index: int, spec: ArraySpec) -> Callable[[], Any]:
        (dtype, strides), device = self._torch_spec(spec), self._torch.device("cuda", index)
        return lambda: self._torch.empty_strided(spec[1], strides, dtype=dtype, device=device)

    def view(self, array: DeviceArray) -> Any:
        dtype, strides = self._torch_spec((array.dtype, array.shape, array.strides))
        storage = array.owner.untyped_storage()
        first = (array.address - storage.data_ptr()) // array.dtype.itemsize if array.size else 0
        blank = self._torch.empty_strided((0,), (1,), dtype=dtype, device=array.owner.device)
        return blank.set_(storage, first, array.shape, strides)

    def note_written(self, array: Any) -> None:
        """Raises the tensor's version, so that autograd notices if it had saved the tensor."""
        self._torch.autograd.graph.increment_version(array)
