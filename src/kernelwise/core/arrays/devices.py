"""A device is where arrays live. All that differs between devices is asked of this interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import lru_cache
from math import prod
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.errors import DeviceError
from kernelwise.core.system import digests, hardware
from kernelwise.core.system.locks import cached_property

ArraySpec: TypeAlias = tuple[np.dtype, Shape, Strides]

SAME_START, OVERLAPPING = 1, 2  # the answers of `overlap`, beside 0


class Device(ABC):
    kind: str  # as in a kernel's key
    index = 0
    capability: tuple[int, int] | None = None
    uuid = b""  # a GPU's, or as many of its first bytes as are known

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """The kind of machine, so that results carry over to its twins."""

    @abstractmethod
    def threads(self, limit: int) -> int:
        """How many of the host's threads a kernel may use."""

    def can_hold(self, operand: Any) -> bool:
        """Whether its array library would ever make an array that is laid out so."""
        return True

    def capturing(self) -> bool:
        """Whether work is being recorded into a CUDA graph, so that it does not run yet."""
        return False

    def require_no_capture(self, waits_to: str) -> None:
        """Before a wait, which would spoil the caller's whole capture."""
        if self.capturing():
            raise DeviceError(
                f"a call cannot wait for {self} during CUDA graph capture, and this one waits to "
                f"{waits_to}"
            )

    @abstractmethod
    def program(self, *description: Any) -> Callable[..., Any]:
        """What `_kwnative.Program` makes of the same arguments, for this device."""

    @abstractmethod
    def mark(self) -> Any:
        """The moment at which all the work that has been asked for is done."""

    @abstractmethod
    def seconds_since(self, mark: Any) -> float:
        """Waits for the work that has been asked for since."""


class _Host(Device):
    kind = "cpu"

    @cached_property
    def fingerprint(self) -> str:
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
"""The devices that this process has met."""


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
        """Within this, the array library works on this device."""

    @abstractmethod
    def adopt(self, array: Any) -> DeviceArray | None:
        """None unless it is the library's array, on this device."""

    @abstractmethod
    def note_written(self, array: DeviceArray) -> None:
        """Tells its library, which may keep track."""

    @abstractmethod
    def library_array(self, array: DeviceArray) -> Any:
        """The same memory, as users' code takes it."""

    @abstractmethod
    def upload(self, array: np.ndarray, misalignment: int = 0) -> DeviceArray:
        """A copy with the same strides, whose address leaves this remainder by 64."""

    @abstractmethod
    def download(self, array: DeviceArray, into: np.ndarray | None = None) -> np.ndarray:
        """A copy with the same strides, once the work on the array is done."""

    @abstractmethod
    def copy(self, source: Any, target: Any) -> DeviceArray:
        """Into the target, which is returned. They have one shape, and do not overlap."""


class DeviceArray:
    """An array in an accelerator's memory: all of `owner`, an array of its library, or a part.

    The call cache knows it by `key`, which is set once it is known how it overlaps `out`.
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
        self.key = (self.device, self.dtype, self.shape, self.strides, self.alignment, shared)


_kwnative.set_keyed_type(DeviceArray)


def span(array: Any) -> tuple[int, int]:
    """Where the bytes of an array or operand begin and end, from its first element."""
    return span_of(array.dtype.itemsize, array.shape, array.strides)


@lru_cache(maxsize=1024)
def span_of(itemsize: int, shape: Shape, strides: Strides) -> tuple[int, int]:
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
    (low, high), (out_low, out_high), gap = span(value), span(out), out.address - value.address
    if max(low, gap + out_low) >= min(high, gap + out_high):
        return 0
    return OVERLAPPING if gap else SAME_START


def device_of(values: Any) -> Device:
    """Of a call's values, which are never on several."""
    for value in values:
        if isinstance(value, DeviceArray):
            return value.device
    return HOST


def on_host(value: Any) -> Any:
    return value.device.download(value) if isinstance(value, DeviceArray) else value


def for_users(value: Any) -> Any:
    return value.device.library_array(value) if isinstance(value, DeviceArray) else value
