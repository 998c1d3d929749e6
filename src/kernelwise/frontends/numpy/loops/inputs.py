"""A routine's inputs: what is assumed of their types and sizes, and the guards that check it.

An assumption is made for as long as every call so far has borne it out. So a short extent starts
as a constant, and equal extents as one unknown.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import combinations
from typing import Any

import numpy as np

from kernelwise.backends.cpu.nest import elements
from kernelwise.codegen.language.values import Value
from kernelwise.frontends.numpy.loops import integers, memory
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder
from kernelwise.frontends.numpy.loops.integers import HIGHEST, LARGEST_EXTENT, LOWEST, Integer
from kernelwise.frontends.numpy.loops.values import (
    Affine,
    Array,
    Memory,
    Number,
    dtype_of,
    has_loops,
)
from kernelwise.frontends.numpy.python.outside import Outside, Reader, Unsupported
from kernelwise.runtime.reads import (
    ARRAY,
    EQUAL,
    IDENTICAL,
    ITEM,
    KEYS,
    KNOWN,
    MISSING,
    NUMBER,
    VARIABLE,
)

_SHORT = 4  # the longest extent that is worth compiling in
_RANGES = [
    (_SHORT + 1, 2**31),
    (1, 2**31),
    (0, 2**31),
    (-(2**31), 2**31),
    (0, LARGEST_EXTENT),
    (LOWEST, HIGHEST),
]
_LARGEST_PINNED = 64


class History:
    """What the earlier routines for the same statements were compiled for."""

    def __init__(self) -> None:
        self.values: dict[Hashable, list[Any]] = {}
        self.pinned: set[Hashable] = set()  # the ints that must be known


class Inputs(Reader):
    longest = 64

    def __init__(
        self, k: RoutineBuilder, frame: dict[str, Any], own: frozenset[str], history: History
    ) -> None:
        super().__init__()
        self._k, self.frame, self._own, self._history = k, frame, own, history
        self.seen: dict[Hashable, Any] = {}
        self.arrays: dict[int, frozenset[int]] = {}  # each one's roots, by its read
        self.appended: dict[int, int] = {}  # the reads of the lists that are appended to, by id
        self._looked_into: set[int] = set()
        self._ints: dict[tuple[int, ...], Integer] = {}
        self._items_of_lists: set[Hashable] = set()
        self._words = 0

    def variable(self, name: str) -> Any:
        try:
            value = self.frame[name].cell_contents if name in self.frame else MISSING
        except ValueError:
            value = MISSING
        return self.read(VARIABLE, 0, name, value)

    def _path(self, number: int) -> tuple[Any, ...]:
        source, parent, key, *_ = self.reads[number]
        if source in (KNOWN, VARIABLE):
            return (key if source == VARIABLE else id(key),)
        return *self._path(parent), key

    def _so_far(self, path: Hashable, value: Any) -> tuple[Any, ...]:
        self.seen[path] = value
        return *self._history.values.get(path, ()), value

    def _expect(self, condition: Value) -> None:
        self._k.return_if(~condition)

    def _word(self) -> Value:
        self._words += 1
        return self._k.parameters.scalar(self._words - 1)

    def _int(self, path: Hashable, value: int, word: Value, may_be_constant: bool) -> Integer:
        values = self._so_far(path, value)
        if path in self._history.pinned or (may_be_constant and len({*values}) == 1):
            self._expect(word == value)
            return value
        # A list's ints are data. Neither their range nor their being equal is likely to last.
        is_data = path in self._items_of_lists
        values = (*values, 0, -1) if is_data else values
        if values in self._ints and not is_data:
            self._expect(word == integers.emit(self._k, known := self._ints[values]))
            return known
        low, high = next(x for x in _RANGES if x[0] <= min(values) and max(values) <= x[1])
        self._expect((word >= low) & (word <= high))
        made = integers.atom(word, low, high, max(values))
        self._ints |= {} if is_data else {values: made}
        for each in made.atoms():
            each.reads = (path,)
        return made

    def pin(self, paths: tuple[Hashable, ...]) -> bool:
        """Make these ints constants from now on, unless they are large and so likely to vary."""
        if small := all(abs(self.seen[path]) <= _LARGEST_PINNED for path in paths):
            self._history.pinned.update(paths)
        return small

    def _array(self, number: int, array: np.ndarray) -> Array:
        k, path, flags = self._k, self._path(number), array.flags
        self.expect(number, ARRAY, (array.dtype, array.ndim, flags.writeable))
        start, each = integers.address(self._word()), enumerate(array.shape)
        shape = tuple(
            self._int((*path, axis), n, self._word(), 0 < n <= _SHORT) for axis, n in each
        )
        orders = self._so_far(
            (*path, "order"), "C" if flags.c_contiguous else "F" * flags.f_contiguous
        )
        order = range(array.ndim)[:: 1 if orders[-1] == "C" else -1]
        dense, strides = memory.dense_strides(shape, array.itemsize, order), list[Integer]()
        for axis, (extent, stride) in enumerate(zip(shape, array.strides, strict=True)):
            word, is_unit = (
                self._word(),
                self._so_far((*path, "unit", axis), stride == array.itemsize),
            )
            if (orders[-1] and len({*orders}) == 1) or all(is_unit) or extent == 1:
                strides.append(array.itemsize if all(is_unit) and not orders[-1] else dense[axis])
                is_short = integers.value_of(k, extent) < 2
                self._expect(
                    (word == integers.emit(k, strides[-1]))
                    | is_short
                    | (integers.value_of(k, integers.product(shape)) == 0)
                )
            else:
                strides.append(integers.atom(word, guess=stride))
        others = (n for n in self.arrays if np.may_share_memory(array, self.values[n]))
        self.arrays[number] = roots = frozenset(-1 - n for n in (number, *others))
        place = Affine(start, tuple(strides))
        made = Array(k, array.dtype, shape, Memory(place, roots, flags.writeable))
        made.read = number
        return made

    def _number(self, number: int, value: Any) -> Any:
        path, dtype = self._path(number), dtype_of(value)
        is_argument = path[0] in self._own  # Globals seldom change, and constants simplify code.
        is_pinned = isinstance(value, np.integer) and path in self._history.pinned
        if is_pinned or (
            type(value) is float and not is_argument and len({*self._so_far(path, value)}) == 1
        ):
            self.expect(number, EQUAL, value)
            return value
        self.expect(number, NUMBER, type(value))
        place, word, _ = self._k.parameters + self._words, self._word(), self._word()
        if type(value) is int:
            read = self.reads[number]
            if read.source == ITEM and type(self.values[read.parent]) is list:
                self._items_of_lists.add(path)
            return self._int(path, value, word, not is_argument)
        result = Number(dtype, elements.load(place, dtype), not isinstance(value, np.generic))
        if dtype.kind in "iu":
            result.reads, self.seen[path] = (path,), int(value)
        return result

    def admit(self, number: int, value: Any) -> Any:
        is_number = type(value) in (float, complex) or (type(value) is int and integers.fits(value))
        with self._k.prologue():
            if type(value) is np.ndarray and has_loops(value.dtype):
                return self._array(number, value)
            if is_number or (isinstance(value, np.generic) and has_loops(value.dtype)):
                return self._number(number, value)
        if value is MISSING:
            self.expect(number, IDENTICAL, value)
        return super().admit(number, value)

    def _look_into(self, container: Outside) -> None:
        self._looked_into.add(id(container.value))
        if id(container.value) in self.appended:
            raise Unsupported("it reads a list that it has appended to")

    def fixed(self, source: int, parent: Outside, key: Any, value: Any) -> Any:
        self._look_into(parent)
        if source != KEYS and len({*self._so_far((*self._path(parent.read), len), value)}) > 2:
            raise Unsupported("it reads a list whose length keeps changing")
        return super().fixed(source, parent, key, value)

    def read(self, source: int, parent: int, key: Any, value: Any) -> Any:
        if source == ITEM and type(self.values[parent]) is list:
            self._look_into(Outside(parent, self.values[parent]))
        return super().read(source, parent, key, value)

    def will_append(self, container: Outside) -> None:
        if id(container.value) in self._looked_into:
            raise Unsupported("it appends to a list that it has read")
        self.appended[id(container.value)] = container.read

    def written(self) -> list[int]:
        return [number for number, roots in self.arrays.items() if roots & {*self._k.written}]

    def apart(self) -> tuple[int, ...]:
        """The pairs of arrays that the code takes to be disjoint."""
        written, pairs = {*self.written()}, combinations(self.arrays, 2)
        kept = (x for x in pairs if written & {*x} and not self.arrays[x[0]] & self.arrays[x[1]])
        return tuple(number for pair in kept for number in pair)
