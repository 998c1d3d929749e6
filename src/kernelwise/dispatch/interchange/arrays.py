"""Turns whatever callers pass as an array into what the native core takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from kernelwise.core.arrays.devices import DeviceArray, on_host
from kernelwise.core.arrays.dtypes import dtype_name
from kernelwise.core.errors import ArgumentError, ArgumentTypeError, NoKernelError, ShapeError
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.interchange import foreign_arrays

if TYPE_CHECKING:
    from kernelwise.ops.definition import Op

_PLAIN = (np.ndarray, float, int, bool, type(None))


class Recordable(Protocol):
    """What a tracer needs from an op's function in order to record a call to it."""

    @property
    def op(self) -> Op: ...

    def split_arguments(
        self, arguments: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], list[Any], Mapping[str, Any]]: ...


Redirected: TypeAlias = tuple[Any, tuple[Any, ...], dict[str, Any]]
"""A function, with its arguments and keywords."""


class Packed:
    """An operand that is no array, such as a quantised weight. It names the call that serves it."""

    def redirect(self, op: str, arguments: Mapping[str, Any]) -> Redirected:
        raise NotImplementedError


class Traced(ABC):
    """Stands for an array while a function is traced. An op that is given one is only recorded."""

    __slots__ = ()

    @abstractmethod
    def _record(self, function: Recordable, arguments: Mapping[str, Any]) -> Any: ...

    def record_call(self, function: Recordable, arguments: Mapping[str, Any]) -> Any:
        """Add the call to the trace that this value belongs to, and return its traced result."""
        return self._record(function, arguments)

    def is_python_float(self) -> bool:
        return False


def is_plain(value: Any) -> bool:
    """Whether the native core takes the value without conversion."""
    return type(value) in _PLAIN or isinstance(value, np.generic)


def is_array_like(value: Any) -> bool:
    """Whether an argument of a jit function or a user's op stands for an array or a float."""
    if isinstance(value, int | str | tuple | type | np.dtype):
        return False
    return (
        isinstance(value, list | float | DeviceArray)
        or hasattr(value, "__array__")
        or hasattr(value, "__dlpack__")
    )


def belongs_to_numpy(value: Any) -> bool:
    """Whether the value has semantics of its own, like a masked array, that only NumPy respects."""
    if is_plain(value) or isinstance(value, np.memmap) or foreign_arrays.is_known(value):
        return False
    return isinstance(value, complex) or hasattr(type(value), "__array_ufunc__")


def to_host_array(op: str, value: Any) -> Any:
    """Convert to a host array. Only a traced function's constants are copied from a GPU here."""
    if is_plain(value):
        return value
    if (array := foreign_arrays.as_device_array(op, value)) is not None:
        return on_host(array)
    if loan := foreign_arrays.as_numpy_views(op, (value,), (0,), None):
        return loan.views[0]
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{op}: {error}") from None


def unwrapped_out(op: str, out: Any) -> Any:
    """Check the type of `out`, and unwrap it if it is in a tuple of one, as ufuncs allow."""
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    if out is None or isinstance(out, np.ndarray | Traced) or foreign_arrays.is_known(out):
        return out
    if isinstance(out, Packed) or not belongs_to_numpy(out):
        raise ArgumentTypeError(f"{op}: out must be an array, not {type(out).__name__}")
    return out


def describe_out(op: str, out: np.ndarray | DeviceArray) -> Operand:
    operand = Operand.of(out)
    flags = out.flags if isinstance(out, np.ndarray) else None
    if flags is not None and not flags.writeable:
        raise ArgumentError(
            f"{op}: out ({operand}) is read-only, but the result must be written to it"
        )
    if (flags is None or not flags.forc) and operand.may_overlap_itself:
        raise ArgumentError(f"{op}: out ({operand}) has elements that share memory")
    return operand


def require_host(op: str, values: Sequence[Any]) -> None:
    """Refuse to fall back to NumPy if any of the values is on a GPU."""
    given = [value for value in values if isinstance(value, DeviceArray)]
    if given:
        names = ", ".join(dict.fromkeys(dtype_name(array.dtype) for array in given))
        raise NoKernelError(f"{op}: only NumPy takes this call on {names}, and it is on a GPU")
