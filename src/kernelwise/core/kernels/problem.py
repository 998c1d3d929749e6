"""A problem is one call's dtypes, shapes, strides and options: everything but the values."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Mapping
from math import prod
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.devices import HOST, DeviceArray
from kernelwise.core.arrays.shapes import Shape, Strides, dense_strides, is_contiguous
from kernelwise.core.arrays.sizes import example, is_symbolic
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.errors import ShapeError

NOTHING: Mapping[str, Any] = MappingProxyType({})
_ALLOCATOR_ALIGNMENT = 16
# Python ints between two neighbouring bounds fit the same dtypes, and so share a cached call.
_INTEGER_BOUNDS = [-(2**n) for n in (63, 31, 15, 7)] + [0]
_INTEGER_BOUNDS += [2**n for n in (7, 8, 15, 16, 31, 32, 63, 64)]


class Operand:
    """Describes an array. A Python scalar has shape () and keeps its value in `scalar`.

    A plan is reused for other scalars of the same `kind`, so it must not depend on the value.
    """

    __slots__ = ("alignment", "dtype", "kind", "scalar", "shape", "size", "strides")

    def __init__(
        self,
        dtype: np.dtype,
        shape: Shape,
        strides: Strides | None = None,
        alignment: int = _ALLOCATOR_ALIGNMENT,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.strides = dense_strides(shape, dtype.itemsize) if strides is None else strides
        self.alignment = alignment
        self.size = prod(shape)
        if example(self.size) * dtype.itemsize >> 63:
            raise ShapeError(f"a result of shape {shape} is too large for any array")
        self.scalar: float | None = None
        self.kind: Hashable = dtype

    @staticmethod
    def of(value: Any) -> Operand:
        if isinstance(value, np.ndarray):
            return Operand(value.dtype, value.shape, value.strides, _kwnative.alignment(value))
        if isinstance(value, Operand):  # an array whose sizes are symbolic
            return value
        if isinstance(value, np.generic):
            return Operand(value.dtype, ())
        if isinstance(value, DeviceArray):
            return Operand(value.dtype, value.shape, value.strides, value.alignment)
        # A Python scalar gets the dtype in which the plan runner passes it to kernels.
        operand = Operand(dtypes.float64, (), (), 8)
        operand.scalar, operand.kind = value, type(value).__name__
        if isinstance(value, bool):
            operand.dtype = dtypes.boolean
        elif isinstance(value, int):
            operand.kind = bisect_right(_INTEGER_BOUNDS, value)
            if -(2**63) <= value < 2**64:
                operand.dtype = dtypes.int64 if value < 2**63 else dtypes.uint64
        # The tuple keeps this kind from equalling an array's: to NumPy, float64 equals "float".
        operand.kind = (operand.kind,)
        return operand

    def at_example(self) -> Operand:
        """The operand with each symbolic size as its example."""
        if not is_symbolic(self.shape, self.strides):
            return self
        return Operand(self.dtype, example(self.shape), example(self.strides), self.alignment)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def distinct_bytes(self) -> int:
        """The size in bytes, counting each broadcast element once."""
        extents = [n for n, stride in zip(self.shape, self.strides, strict=True) if stride or not n]
        return prod(extents) * self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        """Whether the array is C-contiguous."""
        return is_contiguous(self.shape, self.strides, self.dtype.itemsize)

    @property
    def repeats(self) -> bool:
        """Whether it is broadcast: a stride of zero puts one element in several places."""
        return 0 in self.strides and self.distinct_bytes < self.nbytes

    @property
    def may_overlap_itself(self) -> bool:
        """False if each stride clears the span of the axes with smaller ones, as in any slice."""
        reach = self.dtype.itemsize
        for stride, n in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if n > 1 and stride < reach:
                return self.size > 0
            reach += (n - 1) * stride
        return False

    def __repr__(self) -> str:
        if self.scalar is not None:
            return type(self.scalar).__name__
        text = f"{dtypes.dtype_name(self.dtype)}{list(self.shape)}"
        return text if self.contiguous else f"{text} strides {self.strides}"


if TYPE_CHECKING:
    from typing_extensions import TypeVar as DefaultedTypeVar

    Detail = DefaultedTypeVar("Detail", default=Any)
else:
    Detail = TypeVar("Detail")

UNKNOWN = Operand(dtypes.boolean, (0,))
"""Stands for the output of a user's op until the op has been run to find its shape and dtype."""


class Problem(Generic[Detail]):
    """The description of a call, which a kernel's `supports` and `cost` receive.

    `inputs` are the array and scalar arguments that were given, in the op's order, and `names` are
    their parameters' names. `options` holds the other arguments. For built-in kernels, `detail` is
    the op's parsed form of all that, and `derived` is the cache of `once_per_problem`.
    """

    __slots__ = (
        "_at_example",
        "data_hints",
        "derived",
        "detail",
        "flushes",
        "in_graph",
        "in_place",
        "inputs",
        "later_outputs",
        "layout",
        "names",
        "op",
        "options",
        "output",
        "site",
    )

    def __init__(
        self,
        op: str,
        names: tuple[str, ...],
        inputs: tuple[Operand, ...],
        output: Operand,
        options: Mapping[str, Any] = NOTHING,
        detail: Any = None,
    ) -> None:
        self.op = op
        self.names = names
        self.inputs = inputs
        self.output = output
        self.later_outputs: tuple[Operand, ...] = ()  # further results, which are C-contiguous
        self.options = options
        self.detail: Detail = detail
        self.derived: Any = None
        self._at_example: Problem[Detail] | None = None
        self.site = HOST
        self.layout: str | None = None  # of the first array, if the call states one
        self.data_hints = NOTHING
        self.in_graph = False  # it is a step of a graph, so other steps may follow at once
        self.flushes = False  # generated kernels treat subnormals as zero
        self.in_place: tuple[int, ...] = ()  # the inputs that alias the output exactly

    @property
    def device(self) -> str:
        """The kind of device that the arrays are on, such as `cpu`. `site` is the device itself."""
        return self.site.kind

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.output, *self.later_outputs

    @property
    def is_symbolic(self) -> bool:
        """Whether its plan must serve many sizes."""
        arrays = [(each.shape, each.strides) for each in (*self.inputs, *self.outputs)]
        return is_symbolic(*arrays, *self.options.values())

    @property
    def at_example(self) -> Problem[Detail]:
        """The problem with each symbolic size as its example, which is what a cost is asked for."""
        return self._at_example or self

    @at_example.setter
    def at_example(self, problem: Problem[Detail]) -> None:
        self._at_example = problem

    @property
    def arrays(self) -> list[Operand]:
        return [operand for operand in self.inputs if operand.scalar is None]

    @property
    def access(self) -> str:
        """How the inputs are read: `contiguous`, `strided` or `broadcast`."""
        arrays = self.arrays
        elementwise = isinstance(self.detail, Sweep)
        stretched = elementwise and any(array.size < self.output.size for array in arrays)
        if stretched or any(array.repeats for array in arrays):
            return "broadcast"
        return "contiguous" if all(array.contiguous for array in arrays) else "strided"

    def __repr__(self) -> str:
        options = [f"{name}={value}" for name, value in self.options.items() if value is not None]
        return f"{self.op}({', '.join([*map(repr, self.inputs), *options])})"
