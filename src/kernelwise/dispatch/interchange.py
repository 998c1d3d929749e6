"""Other libraries' arrays: which device they are on, and the form in which kernels take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.devices import Device, DeviceArray
from kernelwise.core.errors import DeviceError, Error

_DLPACK_GPUS = (2, 10, 13)  # CUDA, ROCm and CUDA's managed memory
_NUMBERS = (float, int, np.generic, type(None))


def _refuse_if_on_gpu(array: Any) -> bool:
    """NumPy would copy some of these to the host without a word."""
    try:
        on_gpu = array.__dlpack_device__()[0] in _DLPACK_GPUS
    except Exception:  # it does not say, or it is spread over several devices
        on_gpu = hasattr(array, "__cuda_array_interface__")
    if on_gpu:
        raise DeviceError(
            f"a {type(array).__module__}.{type(array).__name__} is on a GPU, where only CuPy "
            "arrays and PyTorch tensors are taken; cupy.from_dlpack makes one without a copy"
        )
    return False


class _Kind(NamedTuple):
    package: str
    on_gpu: Callable[[Any], bool]


# By the names of their classes, so that no library is imported before a caller has used it.
_KINDS = {
    ("cupy", "ndarray"): _Kind("cupy", lambda array: True),
    ("torch", "Tensor"): _Kind("torch", lambda tensor: tensor.is_cuda),
}
_UNKNOWN = _Kind("", _refuse_if_on_gpu)


@lru_cache(maxsize=256)
def _kind_of(cls: Any) -> _Kind | None:
    for base in cls.__mro__:
        if found := _KINDS.get((base.__module__, base.__name__)):
            return found
    protocols = hasattr(cls, "__dlpack_device__") or hasattr(cls, "__cuda_array_interface__")
    return _UNKNOWN if protocols and not issubclass(cls, np.ndarray) else None


@cache
def _cuda() -> Callable[[str, Any], DeviceArray]:
    from kernelwise.backends.cuda.device import adopt

    return adopt


def current_gpu() -> Device:
    from kernelwise.backends.cuda import device

    return device.current_gpu()


def is_on_gpu(value: Any) -> bool:
    kind = _kind_of(value.__class__)
    return kind is not None and kind.on_gpu(value)


def adopted(op: str, value: Any) -> DeviceArray | None:
    """None unless it is an array on a GPU."""
    kind = _kind_of(value.__class__)
    try:
        return _cuda()(kind.package, value) if kind and kind.on_gpu(value) else None
    except Error as error:
        raise type(error)(f"{op}: {error}") from error.__cause__


def on_accelerator(
    op: str, values: Sequence[Any], positions: Sequence[int], out: int | None
) -> tuple[Any, ...] | None:
    """The values with the arrays at `positions` adopted, or None if they are all on the host.

    Numbers go anywhere. Arrays are never copied from one device to another.
    """
    converted, arrays = list(values), []
    for position in positions:
        value = values[position]
        if _kind_of(value.__class__) and (array := adopted(op, value)):
            converted[position] = array
            arrays.append(array)
    if not arrays:
        return None
    device, written = arrays[0].device, None if out is None else converted[out]
    for position in positions if len(arrays) < len(positions) else ():
        if converted[position] is values[position] and not isinstance(values[position], _NUMBERS):
            raise DeviceError(
                f"{op}: one argument is on {device} and another, a "
                f"{type(values[position]).__name__}, is on the host; move one of them, or pass "
                "a Python float or int"
            )
    for array in arrays:
        if array.device is not device:
            raise DeviceError(
                f"{op}: one argument is on {device} and another on {array.device}; "
                "all must be on one GPU, and from one library"
            )
        array.set_key(written)
    return tuple(converted)
