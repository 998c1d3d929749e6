"""Zero-copy conversion between NumPy's arrays and other libraries' arrays in host memory."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.devices import byte_span
from kernelwise.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    DTypeError,
    GradientError,
)


def type_name(array: Any) -> str:
    return f"{type(array).__module__}.{type(array).__name__}"


def _require_builtin(result: np.ndarray, holder: str) -> None:
    info = dtypes.lookup(result.dtype)
    if info is None or not info.builtin or not result.dtype.isnative:
        raise DTypeError(f"{holder} cannot hold {dtypes.dtype_name(result.dtype)}")


class HostLibrary:
    """Handles any DLPack producer. Results return through the array API's `from_dlpack`."""

    def owner(self, array: Any) -> object:
        """An object that identifies the array's library, or None if that cannot take a result."""
        return array.__array_namespace__() if hasattr(array, "__array_namespace__") else None

    def view(self, array: Any) -> np.ndarray:
        return self._exported(array)

    def _exported(self, array: Any, **options: Any) -> np.ndarray:
        try:
            with suppress(TypeError):  # an older producer takes no options
                return np.from_dlpack(array, **options)
            return np.from_dlpack(array)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            with suppress(RuntimeError, TypeError, ValueError):  # bfloat16 needs __array__
                return np.asarray(array, copy=False)
            raise ArgumentError(
                f"NumPy cannot share the memory of a {type_name(array)}: {error}"
            ) from None

    def view_for_writing(self, array: Any) -> np.ndarray:
        # Some producers ignore `copy=False`. Exporting twice reveals a copy, as the addresses
        # differ.
        view, again = self._exported(array, copy=False), self._exported(array, copy=False)
        if view.size and view.ctypes.data != again.ctypes.data:
            raise ArgumentError(
                f"out is a {type_name(array)} that exports only a copy of its memory, so the "
                "result could not reach it"
            )
        return view

    def wrap(self, result: np.ndarray, like: Any) -> Any:
        try:
            return like.__array_namespace__().from_dlpack(result)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise DTypeError(
                f"a {type_name(like)} cannot hold {dtypes.dtype_name(result.dtype)}: {error}"
            ) from None


class Torch(HostLibrary):
    """Handles PyTorch tensors through `numpy()`, which is faster than DLPack."""

    def owner(self, array: Any) -> object:
        return self

    def view(self, array: Any) -> np.ndarray:
        torch = sys.modules["torch"]
        if array.requires_grad and torch.is_grad_enabled():
            raise GradientError(
                "a tensor requires a gradient, and kernelwise has no autograd: detach() it, or "
                "use torch.no_grad()"
            )
        try:
            if array.dtype is torch.bfloat16 and not array.is_neg():
                view: np.ndarray = array.view(torch.int16).numpy().view(dtypes.bfloat16())
            else:
                view = array.numpy()
        except (RuntimeError, TypeError) as error:
            raise self._refusal(torch, array, error) from None
        # Sharded training frees a tensor's storage and keeps its shape, which `numpy()` allows.
        reach, held = byte_span(view)[1], array.untyped_storage().nbytes()
        if reach and array.storage_offset() * view.itemsize + reach > held:
            raise ArgumentError(f"a tensor's storage has been freed or cut down to {held} bytes")
        return view

    @staticmethod
    def _refusal(torch: Any, tensor: Any, error: Exception) -> Exception:
        if tensor.device.type != "cpu":
            return DeviceError(f"a tensor is on {tensor.device}, which has no kernels")
        if tensor.layout != torch.strided or tensor.is_nested:
            return ArgumentError("a tensor is sparse or nested, and kernels take only dense ones")
        if tensor.is_neg() or tensor.is_conj():
            return ArgumentError("a tensor has a pending sign: resolve_neg() or resolve_conj() it")
        info = dtypes.dtype_info(str(tensor.dtype).removeprefix("torch."))
        if info is None or not info.builtin:
            return DTypeError(f"no kernel takes {tensor.dtype}")
        return ArgumentError(f"a tensor has no memory of its own to read: {error}")

    def view_for_writing(self, array: Any) -> np.ndarray:
        view = self.view(array)
        sys.modules["torch"].autograd.graph.increment_version(array)  # autograd may have saved it
        return view

    def wrap(self, result: np.ndarray, like: Any) -> Any:
        torch = sys.modules["torch"]
        try:
            return torch.from_numpy(result)
        except (TypeError, ValueError):
            _require_builtin(result, "a PyTorch tensor")
        if dtypes.is_bfloat16(result.dtype):
            return self.wrap(result.view(np.int16), like).view(torch.bfloat16)
        return torch.from_numpy(result.copy())  # a user's op gave strides that no tensor has


class Jax(HostLibrary):
    def owner(self, array: Any) -> object:
        return self

    def view(self, array: Any) -> np.ndarray:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentTypeError(
                "an array is being traced by JAX and has no values; call through jax.pure_callback"
            )
        try:
            device, *others = array.devices()
            if not others and device.platform == "cpu":
                return np.asarray(array)
        except (RuntimeError, TypeError) as error:  # it is deleted, or holds random keys
            raise ArgumentError(f"a JAX array cannot be read: {error}") from None
        where = f"{len(others) + 1} devices" if others else device
        raise DeviceError(f"a JAX array is on {where}; jax.device_put it on one CPU device")

    def view_for_writing(self, array: Any) -> np.ndarray:
        raise ArgumentTypeError("out is a JAX array, which cannot be changed")

    def wrap(self, result: np.ndarray, like: Any) -> Any:
        _require_builtin(result, "a JAX array")
        jax = sys.modules["jax"]
        # By default JAX would silently truncate a 64-bit result to 32 bits.
        with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
            return jax.device_put(result, like.device)
