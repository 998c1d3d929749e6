"""What is asked of an array library whose arrays are on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from kernelwise.core.arrays.devices import ArraySpec, DeviceArray, span_of
from kernelwise.core.errors import ArgumentError


def require_within(size: int, offset: int, spec: ArraySpec) -> None:
    """Of an array whose first element is `offset` bytes into memory of that `size`.

    A kernel that strays writes over other arrays, or ends the process's use of the GPU.
    """
    dtype, shape, strides = spec
    low, high = span_of(dtype.itemsize, shape, strides)
    if offset + low < 0 or offset + high > size:
        raise ArgumentError(
            f"an array of shape {shape} lies from byte {offset + low} to {offset + high} of its "
            f"memory, which has only {size}"
        )


class Library(ABC):
    name: str
    reverses = True  # its arrays may have negative strides

    @abstractmethod
    def index_of(self, array: Any) -> int | None:
        """The GPU that it is on, or None if it is not one of the library's GPU arrays."""

    @abstractmethod
    def describe(self, array: Any) -> tuple[int, ArraySpec]:
        """With the address of its first element. Raises for one that kernels cannot take."""

    @abstractmethod
    def address(self, array: Any) -> int:
        """Of an array that an `allocator` has just made."""

    @abstractmethod
    def stream(self, index: int) -> Any:
        """The library's current stream on that GPU, as a CuPy stream."""

    @abstractmethod
    def allocator(self, index: int, spec: ArraySpec) -> Callable[[], Any]:
        """Makes dense arrays from the library's own pool, for use on its current stream."""

    @abstractmethod
    def view(self, array: DeviceArray) -> Any:
        """An array of the library over part of the owner's memory."""

    def note_written(self, array: Any) -> None:  # noqa: B027
        """The array has been an `out`."""
