"""`OrtValue`: a C-contiguous NumPy array behind ONNX Runtime's interface."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelwise.frontends.onnx.ports import type_name
from kernelwise.onnxruntime import real_package

# ONNX's numbers for element types. Reading them from the onnx package would slow a warm start.
_ELEMENT_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}
_NAMES = {number: name for name, number in _ELEMENT_TYPES.items()}


def dtype_of(element_type: Any) -> np.dtype:
    """For a NumPy type, or for ONNX's number."""
    name = (
        _NAMES.get(element_type) if isinstance(element_type, int) else np.dtype(element_type).name
    )
    if name not in _ELEMENT_TYPES:
        raise RuntimeError(f"the element type {element_type} is not supported")
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  # It gives NumPy the name.
    return np.dtype(name)


def _real_class(device_type: str) -> Any:
    """Only ONNX Runtime has values on other devices."""
    if not real_package.offers_accelerators():
        raise RuntimeError(f"an OrtValue can only be on the device 'cpu', not on {device_type!r}")
    return real_package.load().OrtValue


class _Capsule:
    """NumPy takes an object that gives a DLPack capsule, and not the capsule itself."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


class OrtValue:
    """A tensor on the CPU. Its class methods make one."""

    _real: Any = None  # ONNX Runtime's own value on the same memory, after a fallback

    def __init__(self, array: np.ndarray, /) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.name not in _ELEMENT_TYPES:
            raise RuntimeError("an OrtValue is made from a NumPy array of numbers or bools")
        self._array = np.asarray(array, array.dtype.newbyteorder("="), "C")

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, **more: Any
    ) -> Any:
        """It shares the array's memory if that is C-contiguous."""
        if device_type == "cpu":
            return cls(numpy_obj)
        real = _real_class(device_type)
        return real.ortvalue_from_numpy(numpy_obj, device_type, device_id, **more)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: np.ndarray, /, onnx_element_type: int
    ) -> OrtValue:
        if (dtype := dtype_of(onnx_element_type)).itemsize != data.itemsize:
            raise RuntimeError(f"an array of {data.dtype} cannot be read as {dtype}")
        return cls(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        **more: Any,
    ) -> Any:
        if device_type == "cpu":
            return cls(np.zeros(shape, dtype_of(element_type)))
        make = _real_class(device_type).ortvalue_from_shape_and_type
        return make(shape, element_type, device_type, device_id, **more)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Any:
        if not hasattr(data, "__dlpack__"):
            return cls(np.from_dlpack(_Capsule(data)))
        if (device := data.__dlpack_device__())[0] != 1:  # DLPack's number for the CPU
            return _real_class(str(device)).from_dlpack(data)
        return cls(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        return self._array.view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        if not isinstance(data, np.ndarray) and not is_value(data):
            raise TypeError("data must be a numpy.ndarray or an OrtValue")
        array = data if isinstance(data, np.ndarray) else data.numpy()
        if (array.size, array.dtype) != (self._array.size, self._array.dtype):
            raise RuntimeError(
                f"an OrtValue of {self._array.dtype}{self.shape()} cannot take "
                f"{array.dtype}{list(array.shape)}"
            )
        self._array[...] = array.reshape(self._array.shape)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        return _ELEMENT_TYPES[self._array.dtype.name]

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False


def is_value(value: object) -> bool:
    return isinstance(value, OrtValue) or real_package.is_own(value, "OrtValue")


class _Memory:
    def __init__(self, pointer: int, size: int, owner: object) -> None:
        self._owner = owner
        self.__array_interface__ = {"data": (pointer, False), "shape": (size,), "typestr": "|u1"}


def array_at(pointer: int, element_type: Any, shape: Sequence[int], owner: object) -> np.ndarray:
    """An array on memory that the caller vouches for."""
    dtype, extents = dtype_of(element_type), [int(extent) for extent in shape]
    if min(extents, default=0) < 0:
        raise RuntimeError(f"the shape {extents} has a negative extent")
    if 0 in extents:
        return np.empty(extents, dtype)
    if not pointer:
        raise RuntimeError(f"the buffer for a tensor of shape {extents} is a null pointer")
    size = int(np.prod(extents, dtype=object)) * dtype.itemsize
    return np.asarray(_Memory(pointer, size, owner)).view(dtype).reshape(extents)


def array_of(value: Any) -> np.ndarray:
    """The memory of an `OrtValue`, which may be ONNX Runtime's own."""
    if isinstance(value, OrtValue):
        return value.numpy()
    if not is_value(value) or not value.is_tensor() or value.device_name() != "cpu":
        raise RuntimeError(f"expected an OrtValue with a tensor on the CPU, not {value!r}")
    pointer = value.data_ptr() if all(value.shape()) else 0
    return array_at(pointer, value.element_type(), value.shape(), value)


def for_real(value: Any) -> Any:
    """An argument as ONNX Runtime takes it."""
    if type(value) is list and value and isinstance(value[0], OrtValue):
        return [*map(for_real, value)]
    if not isinstance(value, OrtValue):
        return value
    if value._real is None:  # It is kept, because ONNX Runtime holds only its address.
        real, array = real_package.load().OrtValue, value.numpy()
        if array.dtype.name == "bfloat16":
            number = value.element_type()
            value._real = real.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), number)
        else:
            value._real = real.ortvalue_from_numpy(array)
    return value._real
