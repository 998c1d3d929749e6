"""The values that a function reads but did not make, and the guards that notice a change."""

from __future__ import annotations

from enum import Enum
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

import numpy as np

from kernelwise.frontends.numpy.python import purity
from kernelwise.runtime import reads
from kernelwise.runtime.reads import EQUAL, IDENTICAL, ITEM, KNOWN, LENGTH, TYPE, Read

_COMPARABLE = (int, float, str, bytes, range)
_CONSTANT = (type, ModuleType, CodeType, Enum, np.dtype, np.generic, np.ufunc)
_SINGLE = (type(None), bool, complex, type(...), type(NotImplemented))


class Unsupported(Exception):
    """Something that must be left to Python. Nothing has been changed when this is raised."""

    node: Any = None  # the innermost expression or statement of the outermost function
    in_callee = False  # whether it happened within a function that this node calls
    place: tuple[str, int] | None = None  # the file and the line of the cause


class Outside:
    """An object that may be another in the next call, or may have changed."""

    __slots__ = ("read", "value")

    def __init__(self, read: int, value: Any) -> None:
        self.read, self.value = read, value


def is_constant(value: Any) -> bool:
    """Whether a guard on its identity says all that there is to say about the object."""
    if type(value) is BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, ModuleType | type)
    return type(value) in _SINGLE or isinstance(value, _CONSTANT) or purity.is_trusted(value)


class Reader:
    """Records the reads. A subclass says what arrays and numbers become."""

    longest = 4096  # of a container whose items are all read

    def __init__(self) -> None:
        self.reads: list[Read] = []
        self.values: list[Any] = []
        self._results: dict[tuple[int, int, Any], Any] = {}

    def read(self, source: int, parent: int, key: Any, value: Any) -> Any:
        """What the interpreter is to use for a value that it found there."""
        path = source, parent, id(key) if source == KNOWN else (type(key), key)
        if path not in self._results:
            self.reads.append(Read(source, parent, key, TYPE, type(value)))
            self.values.append(value)
            self._results[path] = self.admit(len(self.reads) - 1, value)
        return self._results[path]

    def expect(self, number: int, check: int, expected: Any) -> None:
        self.reads[number] = self.reads[number]._replace(check=check, expected=expected)

    def admit(self, number: int, value: Any) -> Any:
        is_known = self.reads[number].source == KNOWN
        if type(value) in _COMPARABLE or (is_constant(value) and not is_known):
            self.expect(number, EQUAL if type(value) in _COMPARABLE else IDENTICAL, value)
            return value
        if type(value) is slice:
            names = "start", "stop", "step"
            return slice(*(self.read(reads.ATTRIBUTE, number, n, getattr(value, n)) for n in names))
        is_tuple = type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))
        if is_tuple and len(value) <= self.longest:
            return getattr(value, "_make", tuple)(self._items(Outside(number, value)))
        return Outside(number, value)

    def known(self, value: Any) -> Outside:
        """An object that is the same in every call, such as a module, but whose parts are not."""
        found: Outside = self.read(KNOWN, 0, value, value)
        return found

    def fixed(self, source: int, parent: Outside, key: Any, value: Any) -> Any:
        """Read a value that must stay equal, even if it is a number."""
        if (path := (source, parent.read, key)) not in self._results:
            self.reads.append(Read(source, parent.read, key, EQUAL, value))
            self.values.append(value)
            self._results[path] = value
        return value

    def item(self, container: Outside, key: Any) -> Any:
        value = container.value
        found = value.get(key, reads.MISSING) if isinstance(value, dict) else value[key]
        return self.read(ITEM, container.read, key, found)

    def _items(self, sequence: Outside) -> list[Any]:
        length = self.fixed(LENGTH, sequence, None, len(sequence.value))
        return [self.item(sequence, at) for at in range(length)]

    def opened(self, outside: Outside) -> Any:
        """A copy of a list or a dict, whose items have all been read."""
        value, kind = outside.value, type(outside.value)
        if kind not in (list, dict):
            raise Unsupported(f"it uses an object of type {kind.__name__}")
        if len(value) > self.longest:
            raise Unsupported(f"it uses a {kind.__name__} of over {self.longest} items")
        if kind is list:
            return self._items(outside)
        if not all(type(key) in (str, int) for key in value):
            raise Unsupported("it uses a dict whose keys are neither strings nor ints")
        return {
            key: self.item(outside, key) for key in self.fixed(reads.KEYS, outside, 0, (*value,))
        }
