"""The numbers and the arrays of a routine, while it is being compiled.

An array starts as a formula, and gets memory only when it needs some. So a chain of operations
becomes one nest of loops, even across statements. An array is dead once nothing in the compiler
refers to it, so a cycle of references that holds one costs a pass over memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.core.arrays.dtypes import boolean, float64, int64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder
from kernelwise.frontends.numpy.loops.integers import Int, Integer, needed

Shape: TypeAlias = tuple[Integer, ...]

PYTHON_DTYPES = {bool: boolean, int: int64, float: float64, complex: np.dtype(complex)}


class Number:
    """A NumPy scalar, or a Python bool, float or complex. A Python int is an `Int`."""

    __slots__ = ("dtype", "is_python", "reads", "value")

    def __init__(self, dtype: np.dtype, value: Value, is_python: bool = False) -> None:
        self.dtype, self.value, self.is_python = dtype, value, is_python
        self.reads: tuple[Hashable, ...] = ()  # as for an `Atom`

    def __index__(self) -> int:
        raise needed(getattr(self, "reads", ()))

    def __bool__(self) -> bool:
        raise needed(getattr(self, "reads", ()))


class Either:
    """A value whose type depends on the path taken. `tag` is the number of the one that holds."""

    def __init__(self, tag: Value, choices: Sequence[Any]) -> None:
        self.tag, self.choices = tag, choices

    __bool__ = Number.__bool__


class Affine(NamedTuple):
    """`origin + sum(index * strides)`: an element's address, or its index along another axis."""

    origin: Integer
    strides: tuple[Integer, ...]

    def through(self, index: Sequence[Affine], rank: int) -> Affine:
        """The same, in terms of the `rank` axes that each of its own axes is given by."""
        origin, strides = self.origin, list[Integer]([0] * rank)
        for stride, own in zip(self.strides, index, strict=True):
            if stride != 0:
                origin += stride * own.origin
                pairs = zip(strides, own.strides, strict=True)
                strides = [a if b == 0 else a + stride * b for a, b in pairs]
        return Affine(origin, tuple(strides))


Indexing: TypeAlias = tuple[Affine, ...]


def along(axis: int | None, rank: int, origin: Integer = 0, step: Integer = 1) -> Affine:
    """An index that follows one axis, or none."""
    return Affine(origin, tuple(step if own == axis else 0 for own in range(rank)))


def same_axes(rank: int) -> Indexing:
    return tuple(along(axis, rank) for axis in range(rank))


class Memory(NamedTuple):
    place: Affine
    roots: frozenset[int]  # Arrays share no memory unless they share a root.
    writeable: bool | None = True  # None for a copy where NumPy might have made a view


class Ramp(NamedTuple):
    """int64 elements that are the values of the function."""

    place: Affine


class Use(NamedTuple):
    """An array as an argument. A stretch is 0 where an axis turns out to be broadcast, else 1."""

    array: Array
    axes: Indexing
    stretches: tuple[Integer, ...]


class Map(NamedTuple):
    expr: Expr
    args: list[Use | Number]
    order: str = "K"  # of its memory, as in NumPy


class View(NamedTuple):
    """A view of an array that has no memory yet."""

    base: Array
    axes: Indexing
    writeable: bool = True


class Selection(NamedTuple):
    """`full[mask]`, where the mask has the shape of the leading axes."""

    full: Array
    mask: Array
    length: Callable[[], Integer]
    compress: Callable[[], Map]
    mask_for: Callable[[Array], Array]  # the mask, broadcast to the shape of such a full array
    again: Callable[[Array], Array]  # the same selection from another full array


class RowProducts(NamedTuple):
    """`matrix @ vector`, where both have memory. It waits for another pass over those rows."""

    matrix: Array
    vector: Array
    compute: Callable[[], Memory]


class Array:
    """It stands for one NumPy array. Its `node` changes when it gets memory."""

    read: int | None = None  # its number among the routine's reads, if it is an input itself

    def __init__(self, k: RoutineBuilder, dtype: np.dtype, shape: Shape, node: Any) -> None:
        self.dtype, self.ndim, self._shape, self._node = dtype, len(shape), shape, node
        self.scope = k.scopes[-1]
        self.derived: dict[Any, Any] = {}  # by name and by the count of writes at which it holds
        k.arrays[next(k.serials)] = self

    __bool__ = Number.__bool__

    @property
    def shape(self) -> Shape:
        """Counting a selection takes a pass, so that waits until it is needed."""
        if self._shape and self._shape[0] is None:
            self._shape = (self._node.length(), *self._shape[1:])
        return self._shape

    @property
    def node(self) -> Any:
        if type(view := self._node) is View and type(base := view.base.node) is Memory:
            place, writeable = base.place.through(view.axes, self.ndim), view.writeable
            self._node = Memory(place, base.roots, writeable and base.writeable)
        return self._node

    @node.setter
    def node(self, node: Any) -> None:
        self._shape, self._node = self.shape, node

    def become(self, source: Array) -> Array:
        """Stand for the source's values from now on. The result stands for the old ones."""
        old, self._node, self.derived = copy(self), source.node, {}
        if type(node := self._node) is Map:
            self._shape = old.shape
            self._node = Map(node.expr, [*node.args], getattr(old.node, "order", "C"))
        return old

    @property
    def has_memory(self) -> bool:
        return type(self.node) is Memory

    def sources(self) -> list[Array]:
        match self.node:
            case Map(args=args):
                return [use.array for use in args if type(use) is Use]
            case View(base=base):
                return [base]
            case Selection(full=full, mask=mask):
                return [full, mask]
            case RowProducts(matrix=matrix, vector=vector):
                return [matrix, vector]
        return []


def _visit(array: Array, found: dict[Array, None]) -> None:
    if array not in found:
        for source in array.sources():
            _visit(source, found)
        found[array] = None


def reachable(arrays: Sequence[Array]) -> dict[Array, None]:
    """These arrays and all that they are made from, each after its sources."""
    found: dict[Array, None] = {}
    for array in arrays:
        _visit(array, found)
    return found


def view(
    k: RoutineBuilder,
    array: Array,
    shape: Sequence[Integer],
    index: Sequence[Affine],
    writeable: bool = True,
) -> Array:
    if type(inner := array.node) is View:
        array, index = inner.base, [own.through(index, len(shape)) for own in inner.axes]
        writeable &= inner.writeable
    return Array(k, array.dtype, tuple(shape), View(array, tuple(index), writeable))


def leaves(value: Any) -> Iterator[Any]:
    """The values within containers and choices."""
    if isinstance(value, Either):
        value = [*value.choices]
    elif isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, tuple | list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def has_loops(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" and dtype.isnative and dtype.char not in "gG"


def is_dynamic(value: Any) -> bool:
    return isinstance(value, Int | Number | Array | Either)


def has_dynamic(value: Any) -> bool:
    if isinstance(value, dict):
        value = [*value.values()]
    elif isinstance(value, slice):
        value = value.start, value.stop, value.step
    return any(map(has_dynamic, value)) if isinstance(value, tuple | list) else is_dynamic(value)


def is_number(value: Any) -> bool:
    return isinstance(value, Int | Number | np.number | np.bool_) or type(value) in PYTHON_DTYPES


def is_python_number(value: Any) -> bool:
    return value.is_python if isinstance(value, Number) else type(value) in (Int, *PYTHON_DTYPES)


def dtype_of(value: Any) -> np.dtype:
    """Of an array or a number."""
    return int64 if isinstance(value, Int) else PYTHON_DTYPES.get(type(value)) or value.dtype
