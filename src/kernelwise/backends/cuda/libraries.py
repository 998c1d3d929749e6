"""What is asked of an array library whose arrays are on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from kernelwise.core.devices import ArraySpec, DeviceArray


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
    def address(self, array: Any) -> int: ...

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
