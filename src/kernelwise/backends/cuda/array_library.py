"""The interface to an array library whose arrays are on a GPU, such as CuPy or PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from kernelwise.core.arrays.devices import ArraySpec, DeviceArray, byte_span_of
from kernelwise.core.errors import ArgumentError


def require_within(size: int, offset: int, spec: ArraySpec) -> None:
    """Checks that an array that starts `offset` bytes into `size` bytes of memory stays inside.

    An access out of bounds would overwrite other arrays, or end the process's use of the GPU.
    """
    dtype, shape, strides = spec
    low, high = byte_span_of(dtype.itemsize, shape, strides)
    if offset + low < 0 or offset + high > size:
        raise ArgumentError(
            f"an array of shape {shape} lies from byte {offset + low} to {offset + high} of its "
            f"memory, which has only {size}"
        )


class Library(ABC):
    name: str
    allows_negative_strides = True

    @abstractmethod
    def index_of(self, array: Any) -> int | None:
        """Returns the array's GPU, or None if it is not one of the library's GPU arrays."""

    @abstractmethod
    def describe(self, array: Any) -> tuple[int, ArraySpec]:
        """Returns the first element's address and the spec. Raises if kernels cannot take it."""

    @abstractmethod
    def address(self, array: Any) -> int:
        """Returns the address of an array that an `allocator` has just made."""

    @abstractmethod
    def stream(self, index: int) -> Any:
        """Returns the library's current stream on that GPU, as a CuPy stream."""

    @abstractmethod
    def allocator(self, index: int, spec: ArraySpec) -> Callable[[], Any]:
        """Makes dense arrays from the library's own pool, for use on its current stream."""

    @abstractmethod
    def view(self, array: DeviceArray) -> Any:
        """Returns an array of the library over part of the owner's memory."""

    def note_written(self, array: Any) -> None:  # noqa: B027
        """Tells the library that a kernel has written to the array."""
