"""Devices, which are where arrays live, and the arrays of devices other than the host."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import lru_cache
from math import prod
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.errors import DeviceError
from kernelwise.core.system import hardware
from kernelwise.core.system.locks import cached_property

if TYPE_CHECKING:
    from kernelwise.core.arrays.shapes import Shape, Strides

ArraySpec: TypeAlias = tuple[np.dtype, tuple[int, ...], tuple[int, ...]]

SAME_START, OVERLAPPING = 1, 2  # what `overlap` returns, besides 0


class Device(ABC):
    """Everything that differs between devices goes through this interface."""

    kind: str  # "cpu" or "cuda", as in a kernel's key
    index = 0
    capability: tuple[int, int] | None = None
    uuid = b""  # a GPU's UUID, or as many of its first bytes as are known

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the hardware model, so that identical machines can share tuning results."""

    @abstractmethod
    def threads(self, limit: int) -> int:
        """How many of the host's threads a kernel may use."""

    def can_hold(self, operand: Any) -> bool:
        """Whether the device's array library can make an array with these strides and alignment."""
        return True

    def capturing(self) -> bool:
        """Whether work is being recorded into a CUDA graph, so that it does not run yet."""
        return False

    def require_no_capture(self, waits_to: str) -> None:
        """Call this before waiting for the device: a wait would invalidate the caller's capture."""
        if self.capturing():
            raise DeviceError(
                f"a call cannot wait for {self} during CUDA graph capture, and this one waits to "
                f"{waits_to}"
            )

    @abstractmethod
    def program(self, *description: Any) -> Callable[..., Any]:
        """Build this device's equivalent of `_kwnative.Program`, from the same arguments."""

    @abstractmethod
    def mark(self) -> Any:
        """A timestamp for the moment at which all the work queued so far has finished."""

    @abstractmethod
    def seconds_since(self, mark: Any) -> float:
        """Wait for the work queued since the mark, and return how long it took."""


class _Host(Device):
    kind = "cpu"

    @cached_property
    def fingerprint(self) -> str:
        from kernelwise.core.system import digests

        machine = hardware.host()
        caches = (machine.l1_bytes, machine.l2_bytes, machine.l3_bytes)
        traits = (machine.architecture, machine.model, machine.instruction_features, caches)
        return digests.of_text(repr(traits))

    def threads(self, limit: int) -> int:
        return limit

    def program(self, *description: Any) -> Callable[..., Any]:
        return _kwnative.Program(*description)

    def mark(self) -> float:
        return perf_counter()

    def seconds_since(self, mark: float) -> float:
        return perf_counter() - mark


HOST: Device = _Host()

in_use: list[Device] = [HOST]
"""The devices that this process has used."""


class Accelerator(Device):
    """A device with memory of its own, as one array library uses it.

    Its programs take `DeviceArray`s and numbers, and return that library's arrays.
    """

    def __init__(self) -> None:
        in_use.append(self)

    def threads(self, limit: int) -> int:
        return 1

    @abstractmethod
    def current(self) -> AbstractContextManager[Any]:
        """A context manager that makes this the array library's current device."""

    @abstractmethod
    def adopt(self, array: Any) -> DeviceArray | None:
        """Wrap the library's array without a copy. None if it is not one on this device."""

    @abstractmethod
    def note_written(self, array: DeviceArray) -> None:
        """Tell the library that the array was modified, as PyTorch's autograd needs to know."""

    @abstractmethod
    def library_array(self, array: DeviceArray) -> Any:
        """The same memory as an array of the library, to pass to users' code."""

    @abstractmethod
    def upload(self, array: np.ndarray, misalignment: int = 0) -> DeviceArray:
        """Copy to the device, with the same strides and an address of `misalignment` modulo 64."""

    @abstractmethod
    def download(self, array: DeviceArray, into: np.ndarray | None = None) -> np.ndarray:
        """Copy to the host with the same strides, once the array's queued work has finished."""

    @abstractmethod
    def copy(self, source: Any, target: Any) -> DeviceArray:
        """Copy `source` into `target` and return it. They have one shape and do not overlap."""


class DeviceArray:
    """An array in an accelerator's memory: the library's array `owner`, or a view into it.

    Its `key` is all that a program may assume of it besides its sizes. `set_key` fills that in once
    the call's `out` is known.
    """

    __slots__ = ("address", "device", "dtype", "key", "owner", "shape", "strides", "whole")

    key: Hashable

    def __init__(
        self, device: Accelerator, owner: Any, address: int, spec: ArraySpec, whole: bool = True
    ) -> None:
        self.device, self.owner, self.address, self.whole = device, owner, address, whole
        self.dtype, self.shape, self.strides = spec

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 64, that divides its address."""
        address = self.address | 64
        return address & -address

    def view(self, offset: int, spec: ArraySpec) -> DeviceArray:
        return DeviceArray(self.device, self.owner, self.address + offset, spec, whole=False)

    def set_key(self, out: Any) -> None:
        shared = 0 if out is None else overlap(self, out)
        self.key = (self.device, self.dtype, self.alignment, shared)


_kwnative.set_keyed_type(DeviceArray)


def byte_span(array: Any) -> tuple[int, int]:
    """The byte range of an array or operand, as offsets from its first element."""
    return byte_span_of(array.dtype.itemsize, array.shape, array.strides)


@lru_cache(maxsize=1024)
def byte_span_of(itemsize: int, shape: Shape, strides: Strides) -> tuple[int, int]:
    low, high = 0, itemsize
    for extent, stride in zip(shape, strides, strict=True):
        if not extent:
            return 0, 0
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    return low, high


def overlap(value: Any, out: Any) -> int:
    """0 if their bytes are disjoint or `value` is no array, else `SAME_START` or `OVERLAPPING`."""
    if isinstance(value, np.ndarray):
        return _kwnative.overlap(value, out)
    if not isinstance(value, DeviceArray):
        return 0
    (low, high), (out_low, out_high), gap = (
        byte_span(value),
        byte_span(out),
        out.address - value.address,
    )
    if max(low, gap + out_low) >= min(high, gap + out_high):
        return 0
    return OVERLAPPING if gap else SAME_START


def device_of(values: Any) -> Device:
    """The device of a call's arrays, which must all be on the same one."""
    for value in values:
        if isinstance(value, DeviceArray):
            return value.device
    return HOST


def on_host(value: Any) -> Any:
    return value.device.download(value) if isinstance(value, DeviceArray) else value


def to_library_array(value: Any) -> Any:
    """The value as users' code takes it: a `DeviceArray` becomes an array of its library."""
    return value.device.library_array(value) if isinstance(value, DeviceArray) else value
