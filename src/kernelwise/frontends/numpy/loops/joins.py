"""Where paths meet, it keeps what their values have in common, and puts the rest in variables."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from kernelwise.backends.cpu.nest import elements
from kernelwise.codegen.language.values import Value, Variable
from kernelwise.core.arrays.dtypes import int64
from kernelwise.frontends.numpy.loops import fusion, integers, memory
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder
from kernelwise.frontends.numpy.loops.integers import HIGHEST, LARGEST_EXTENT, LOWEST, Integer
from kernelwise.frontends.numpy.loops.values import (
    Affine,
    Array,
    Either,
    Memory,
    Number,
    dtype_of,
    is_dynamic,
    is_number,
    is_python_number,
    leaves,
)
from kernelwise.frontends.numpy.python.outside import Unsupported

_MOST_CHOICES = 5
# A loop's ints get the first of these bounds that holds. A count that starts below `_COUNT` would
# need days of steps of `_SMALL_STEP` to pass it by much.
_COUNT, _SMALL_STEP = 2**61, 2**16
_HIGHS, _LOWS = (2**32, _COUNT, HIGHEST), (0, -_COUNT, LOWEST)


def _kind(value: Any) -> Any:
    if isinstance(value, Array):
        return Array, value.dtype, value.ndim
    if isinstance(value, tuple):
        return type(value), len(value)
    if is_number(value) and (type(value) is not int or integers.fits(value)):
        return dtype_of(value), is_python_number(value)
    return (type(value), value) if isinstance(value, str | int | np.dtype) else id(value)


def _variable(k: RoutineBuilder, dtype: np.dtype) -> Variable:
    with k.prologue():
        return k.variable(elements.constant(k, 0, dtype))


class _Slot:
    """Values of one kind. It holds the value itself for as long as all paths agree on it."""

    def __init__(self, k: RoutineBuilder, value: Any, in_loop: bool) -> None:
        self.k, self.same, self.in_loop = k, value, in_loop
        self.variable: Variable | None = None

    def absorb(self, value: Any) -> bool:
        """Make room for the value, and say whether that changed anything."""
        return False

    def loosen(self, constants_too: bool) -> None:
        """Carry what is known only at run time in variables, even if it is the same."""

    def store(self, value: Any) -> None: ...

    def load(self) -> Any:
        return self.same


class _NumberSlot(_Slot):
    def absorb(self, value: Any) -> bool:
        is_same = value is self.same or (not is_dynamic(value) and repr(value) == repr(self.same))
        if changes := not self.variable and not is_same:
            self.loosen(True)
        return changes

    def loosen(self, constants_too: bool) -> None:
        if not self.variable and (constants_too or is_dynamic(self.same)):
            self.variable = _variable(self.k, dtype_of(self.same))

    def store(self, value: Any) -> None:
        if self.variable:
            is_known = not isinstance(value, Number)
            self.variable.value = (
                elements.constant(self.k, value, dtype_of(value)) if is_known else value.value
            )

    def load(self) -> Any:
        if not self.variable:
            return self.same
        return Number(dtype_of(self.same), self.variable.value, is_python_number(self.same))


class _IntSlot(_NumberSlot):
    def __init__(self, k: RoutineBuilder, value: Integer, in_loop: bool, role: str = "") -> None:
        super().__init__(k, value, in_loop)
        self._role, self._choices, (self._low, self._high) = role, [value], integers.bounds(value)

    def loosen(self, constants_too: bool) -> None:
        super().loosen(constants_too)
        if self.variable and self._role:
            self._low, self._high = (
                (0, LARGEST_EXTENT) if self._role == "extent" else (LOWEST, HIGHEST)
            )
        elif self.variable and self.in_loop:
            self._high = next(
                (n for n in _HIGHS if self._high <= n + _SMALL_STEP**2 * (n == _COUNT)), HIGHEST
            )
            self._low = next(
                (n for n in _LOWS if self._low >= n - _SMALL_STEP**2 * (n == -_COUNT)), LOWEST
            )

    def absorb(self, value: Integer) -> bool:
        if not self.variable and value == self.same:
            return False
        before, (low, high) = (bool(self.variable), self._low, self._high), integers.bounds(value)
        self._choices.append(value)
        if not (self.in_loop and self._high == _COUNT and high <= _COUNT + _SMALL_STEP):
            self._high = max(self._high, high if high < _COUNT or not self.in_loop else HIGHEST)
        if not (self.in_loop and self._low == -_COUNT and low >= -_COUNT - _SMALL_STEP):
            self._low = min(self._low, low if low > -_COUNT or not self.in_loop else LOWEST)
        self.loosen(True)
        return before != (True, self._low, self._high)

    def store(self, value: Integer) -> None:
        if self.variable:
            self.variable.value = integers.value_of(self.k, value)

    def load(self) -> Integer:
        if not self.variable:
            return self.same  # type: ignore[no-any-return]
        if self._role == "address":
            return integers.address(self.variable.value)
        limits = [] if self.in_loop else [tuple(self._choices)]
        guess = max(map(integers.typical, self._choices), key=abs)
        return integers.atom(self.variable.value, self._low, self._high, guess, limits, limits)


class _Composite(_Slot):
    parts: list[Any]

    def fields(self, value: Any) -> Sequence[Any]:
        return value  # type: ignore[no-any-return]

    def absorb(self, value: Any) -> bool:
        return any([part.absorb(x) for part, x in zip(self.parts, self.fields(value), strict=True)])  # noqa: C419

    def loosen(self, constants_too: bool) -> None:
        for part in self.parts:
            part.loosen(False)

    def store(self, value: Any) -> None:
        for part, field in zip(self.parts, self.fields(value), strict=True):
            part.store(field)


class _TupleSlot(_Composite):
    def __init__(self, k: RoutineBuilder, value: Any, in_loop: bool) -> None:
        self._make = getattr(value, "_make", tuple)
        self.parts = [Slot(k, item, in_loop) for item in value]

    def load(self) -> Any:
        return self._make(part.load() for part in self.parts)


class _ArraySlot(_Composite):
    def __init__(self, k: RoutineBuilder, value: Array, in_loop: bool) -> None:
        self.k, self._dtype, self._rank, self._memory = k, value.dtype, value.ndim, value.node
        roles = ["address", *["extent"] * value.ndim, *["stride"] * value.ndim]
        self.parts = [
            _IntSlot(k, x, in_loop, role) for x, role in zip(self.fields(value), roles, strict=True)
        ]
        self._is_dense = memory.is_dense(value)

    def fields(self, value: Array) -> Sequence[Integer]:
        return value.node.place.origin, *value.shape, *value.node.place.strides

    def absorb(self, value: Array) -> bool:
        before, own = (self._memory, self._is_dense), value.node
        writeable = self._memory.writeable if own.writeable == self._memory.writeable else None
        self._memory = self._memory._replace(
            roots=self._memory.roots | own.roots, writeable=writeable
        )
        self._is_dense &= memory.is_dense(value)
        return super().absorb(value) or before != (self._memory, self._is_dense)

    def load(self) -> Array:
        origin, *sizes = (part.load() for part in self.parts)
        shape, strides = tuple(sizes[: self._rank]), tuple(sizes[self._rank :])
        if self._is_dense:
            strides = memory.dense_strides(shape, self._dtype.itemsize)
        return Array(self.k, self._dtype, shape, Memory(Affine(origin, strides), *self._memory[1:]))


class Slot:
    """One variable's values, of any kinds."""

    def __init__(self, k: RoutineBuilder, value: Any, in_loop: bool) -> None:
        self._k, self._in_loop = k, in_loop
        self._slots: dict[Hashable, _Slot] = {}
        self._tag: Variable | None = None
        self.absorb(value)

    def _new(self, value: Any) -> _Slot:
        kind: type[_Slot] = _Slot
        if isinstance(value, Array | tuple):
            kind = _ArraySlot if isinstance(value, Array) else _TupleSlot
        elif is_number(value) and (type(value) is not int or integers.fits(value)):
            kind = _IntSlot if _kind(value) == (int64, True) else _NumberSlot
        return kind(self._k, value, self._in_loop)

    def absorb(self, value: Any) -> bool:
        changes = False
        for own in value.choices if isinstance(value, Either) else [value]:
            if (kind := _kind(own)) in self._slots:
                changes |= self._slots[kind].absorb(own)
            else:
                self._slots[kind], changes = self._new(own), True
        if len(self._slots) > _MOST_CHOICES:
            raise Unsupported("a variable has values of too many kinds")
        if len(self._slots) > 1:
            # What one path alone has computed does not exist on the others.
            self.loosen(False)
            if not self._tag:
                held = (getattr(slot, "same", None) for slot in self._slots.values())
                if any(isinstance(x, list | dict) and x for x in held):
                    raise Unsupported("a variable is one list or another, by the path taken")
                self._tag = _variable(self._k, int64)
        return changes

    def loosen(self, constants_too: bool) -> None:
        for slot in self._slots.values():
            slot.loosen(constants_too)

    def loosen_numbers(self) -> None:
        for slot in self._slots.values():
            if isinstance(slot, _NumberSlot):
                slot.loosen(True)

    def store(self, value: Any) -> None:
        k, kinds, tag = self._k, [*self._slots], None
        for number, own in enumerate(value.choices if isinstance(value, Either) else [value]):
            self._slots[_kind(own)].store(own)
            new = k.index(kinds.index(_kind(own)))
            tag = new if tag is None else k.where(value.tag == number, new, tag)
        if self._tag and tag is not None:
            self._tag.value = tag

    def load(self) -> Any:
        choices = [slot.load() for slot in self._slots.values()]
        return Either(self._tag.value, choices) if self._tag else choices[0]


class Merge:
    """A block that several paths jump to, each with a list of values."""

    def __init__(self, k: RoutineBuilder, in_loop: bool = False) -> None:
        self._k, self._in_loop, self.label = k, in_loop, k.label()
        self.slots: list[Slot] = []
        self.edges: list[tuple[list[Any], Sequence[Any]]] = []

    def arrive(self, values: Sequence[Any]) -> None:
        """This ends the current block."""
        k = self._k
        for array in leaves(values):
            if isinstance(array, Array):
                roots = fusion.give_memory(k, array).roots
                k.observed += roots if array.ndim > 1 else ()  # The merged order is a guess.
        self.edges.append((k.hole(), values))
        k.jump(self.label)

    def make_room(self) -> bool:
        """For the values of every path so far. It says whether that changed anything."""
        self.slots = self.slots or [Slot(self._k, x, self._in_loop) for x in self.edges[0][1]]
        pairs = (pair for _, own in self.edges[1:] for pair in zip(self.slots, own, strict=True))
        return any([slot.absorb(value) for slot, value in pairs])  # noqa: C419

    def begin(self) -> list[Any]:
        self._k.begin_block(self.label)
        self._k.writes += 1
        values = [slot.load() for slot in self.slots]
        for array in leaves(values):
            if isinstance(array, Array):  # A list's arrays may come from the one path there was.
                array.scope = array.scope if array.scope.is_open else self._k.scopes[-1]
        return values

    def finish(self) -> None:
        for hole, values in self.edges:
            with self._k.writing(hole):
                for slot, value in zip(self.slots, values, strict=True):
                    slot.store(value)
        self.edges = []

    def close(self) -> list[Any] | None:
        """Go on from here with the merged values. None if no path has arrived."""
        if not self.edges:
            return None
        self.make_room()
        self.finish()
        return self.begin()


class Unreachable(BaseException):
    """Every path through an expression has ended the routine."""


def branches(k: RoutineBuilder, ways: Sequence[tuple[Value | None, Callable[[], Any]]]) -> Any:
    """The value of the first way whose condition holds. The last has none."""
    merge = Merge(k)
    for condition, way in ways:
        otherwise = None if condition is None else k.branch(condition)
        with k.scope(), suppress(Unreachable):
            merge.arrive([way()])
        if otherwise:
            k.begin_block(otherwise)
    if (values := merge.close()) is None:
        raise Unreachable
    return values[0]


def by_cases(k: RoutineBuilder, function: Callable[..., Any], *values: Any) -> Any:
    """Call the function with each choice of every `Either`, in a branch of its own."""
    found = next((x for x in values if isinstance(x, Either)), None)
    if found is None:
        return function(*values)
    if any(isinstance(x, Array) for x in leaves(values)):
        fusion.settle(k)

    failures = list[Exception]()

    def way(choice: Any) -> Any:
        """A test has often ruled out a choice that cannot be compiled, such as None."""
        restore = k.checkpoint()
        try:
            return by_cases(k, function, *(choice if x is found else x for x in values))
        except Exception as error:
            failures.append(error)
            if len(failures) == len(found.choices):
                raise failures[0] from None
            restore()
            k.fail(k.retry())
            raise Unreachable from None

    tests = [*(found.tag == n for n in range(len(found.choices) - 1)), None]
    return branches(k, [(x, partial(way, y)) for x, y in zip(tests, found.choices, strict=True)])
