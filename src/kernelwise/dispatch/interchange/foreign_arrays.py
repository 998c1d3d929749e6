"""Other libraries' arrays: which device they are on, and the form in which kernels take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays.devices import Device, DeviceArray
from kernelwise.core.errors import DeviceError, Error
from kernelwise.dispatch.interchange.host_libraries import HostLibrary, Jax, Torch, type_name

_DLPACK_GPUS = (2, 10, 13)  # CUDA, ROCm and CUDA's managed memory
_NUMBERS = (float, int, np.generic, type(None))


def _refuse_if_on_gpu(array: Any) -> bool:
    """Raises for an unsupported GPU array, which NumPy might silently copy to the host."""
    try:
        on_gpu = array.__dlpack_device__()[0] in _DLPACK_GPUS
    except Exception:  # it has no such method, or it is spread over several devices
        on_gpu = hasattr(array, "__cuda_array_interface__")
    if on_gpu:
        raise DeviceError(
            f"a {type_name(array)} is on a GPU, where only CuPy arrays and PyTorch tensors are "
            "taken; cupy.from_dlpack makes one without a copy"
        )
    return False


class _ArrayKind(NamedTuple):
    package: str
    on_gpu: Callable[[Any], bool]
    host: HostLibrary | None = None  # handles the library's arrays that are not on a GPU


_JAX = _ArrayKind("jax", _refuse_if_on_gpu, Jax())
# The keys are package and class names, so that no library is imported before a caller has used it.
_KINDS = {
    ("cupy", "ndarray"): _ArrayKind("cupy", lambda array: True),
    ("torch", "Tensor"): _ArrayKind("torch", lambda tensor: tensor.is_cuda, Torch()),
    ("jax", "PRNGKeyArray"): _JAX,
    ("jax", "Tracer"): _JAX,
    ("jaxlib", "ArrayImpl"): _JAX,
}
_DLPACK = _ArrayKind("", _refuse_if_on_gpu, HostLibrary())
_UNKNOWN = _ArrayKind("", _refuse_if_on_gpu)


@lru_cache(maxsize=256)
def _kind_of(cls: Any) -> _ArrayKind | None:
    for base in cls.__mro__:
        if found := _KINDS.get((base.__module__.partition(".")[0], base.__name__)):
            return found
    if issubclass(cls, np.ndarray | np.generic):
        return None
    if hasattr(cls, "__dlpack__"):
        return _DLPACK
    protocols = hasattr(cls, "__dlpack_device__") or hasattr(cls, "__cuda_array_interface__")
    return _UNKNOWN if protocols else None


@cache
def _cuda() -> Callable[[str, Any], DeviceArray]:
    from kernelwise.backends.cuda.device import adopt

    return adopt


def current_gpu() -> Device:
    from kernelwise.backends.cuda import device

    return device.current_gpu()


def is_known(value: Any) -> bool:
    """Whether it is another library's array that kernels can be given, on a GPU or the host."""
    kind = _kind_of(value.__class__)
    return kind is not None and (kind.on_gpu(value) or kind.host is not None)


def _with_op_name(op: str, error: Error) -> Error:
    return type(error)(f"{op}: {error}")


def as_device_array(op: str, value: Any) -> DeviceArray | None:
    """Wrap a GPU's array as a `DeviceArray`, without a copy. None for any other value."""
    kind = _kind_of(value.__class__)
    try:
        return _cuda()(kind.package, value) if kind and kind.on_gpu(value) else None
    except Error as error:
        raise _with_op_name(op, error) from error.__cause__


def on_accelerator(
    op: str, values: Sequence[Any], positions: Sequence[int], out: int | None
) -> tuple[Any, ...] | None:
    """The values with those at `positions` wrapped as `DeviceArray`s; None if none is on a GPU.

    Numbers may be mixed with any device's arrays. Arrays are never copied between devices.
    """
    converted, arrays = list(values), []
    for position in positions:
        value = values[position]
        if _kind_of(value.__class__) and (array := as_device_array(op, value)):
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


class NumpyViews:
    """A call's values, with another library's host arrays replaced by NumPy views in `views`."""

    __slots__ = ("_given", "_library", "_like", "_op", "views")

    def __init__(self, op: str, given: Sequence[Any]) -> None:
        self._op, self._given, self.views = op, given, list(given)
        self._library: HostLibrary | None = None
        self._like: Any = None

    def return_in_library_of(self, array: Any, library: HostLibrary) -> None:
        if (owner := library.owner(array)) is None:
            return
        if self._library is None:
            self._library, self._like = library, array
        elif owner is not self._library.owner(self._like):
            raise DeviceError(
                f"one argument is a {type_name(self._like)} and another a {type_name(array)}, so "
                "the result could be either; convert one, or pass out="
            )

    def returned(self, result: Any) -> Any:
        """Convert a NumPy result to the caller's array library. Anything else is left as it is."""
        if type(result) is not np.ndarray:
            if not isinstance(result, np.generic):
                return result
            result = np.asarray(result)
        for view, given in zip(self.views, self._given, strict=True):
            if result is view and view is not given:
                return given
        try:
            return self._library.wrap(result, self._like) if self._library else result
        except Error as error:
            raise _with_op_name(self._op, error) from None


def as_numpy_views(
    op: str, values: Sequence[Any], positions: Sequence[int], out: int | None
) -> NumpyViews | None:
    """View other libraries' arrays at `positions`. None if there are none or one is on a GPU."""
    loan, writes = None, out is not None and values[out] is not None
    try:
        for position in positions:
            value = values[position]
            if (kind := _kind_of(value.__class__)) is None:
                continue
            if kind.on_gpu(value):
                return None
            if (library := kind.host) is None:
                continue
            loan = loan or NumpyViews(op, values)
            view = library.view_for_writing if position == out else library.view
            loan.views[position] = view(value)
            if not writes:
                loan.return_in_library_of(value, library)
    except Error as error:
        raise _with_op_name(op, error) from None
    return loan
