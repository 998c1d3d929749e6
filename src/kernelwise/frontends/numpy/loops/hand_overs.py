"""Hands a routine's values to Python, and puts them back into their tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernelwise.codegen.language.values import Value
from kernelwise.frontends.numpy.loops import elementwise, fusion, integers
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder
from kernelwise.frontends.numpy.loops.integers import Int
from kernelwise.frontends.numpy.loops.values import (
    Array,
    Either,
    Number,
    is_dynamic,
    is_python_number,
    leaves,
)
from kernelwise.frontends.numpy.python.outside import Outside, Unsupported, is_constant
from kernelwise.runtime import routine
from kernelwise.runtime.routine import Form, HandOver

Step = Callable[[list[Any]], Any]


class Parcel:
    """The values' words, and the steps that make Python's objects from what the native core gives.

    Each step adds an object to the list, so the objects are numbered from the end.
    """

    def __init__(self, k: RoutineBuilder, values: Sequence[Any]) -> None:
        self._k, self.forms, self.words = k, list[Form](), list[Any]()
        self._steps: list[Step] = []
        self._known: dict[int, tuple[Any, Step]] = {}
        k.later.append(waiting := [x for x in leaves(values) if isinstance(x, Array)])
        while waiting:
            fusion.give_memory(k, waiting.pop(0))
        k.later.pop()
        self._getters = [self._add(value, None) for value in values]
        self._known.clear()

    @staticmethod
    def takes(value: Any) -> bool:
        plain = Outside, int, float, str, bytes, range, frozenset, set
        return all(
            isinstance(x, plain) or is_dynamic(x) or is_constant(x) or hasattr(x, "range_arguments")
            for x in leaves(value)
        )

    def unpack(self, given: list[Any]) -> list[Any]:
        for step in self._steps:
            given.append(step(given))
        return [getter(given) for getter in self._getters]

    def _form(self, form: Form, tag: int, is_active: Value | None, *words: Any) -> Step:
        if not isinstance(form, int):
            self.words += [
                tag if is_active is None else self._k.where(is_active, tag, routine.UNBOUND),
                *words,
            ]
        self.forms.append(form)
        number = len(self.forms) - 1
        return lambda given: given[number]

    def _container(
        self, value: Any, make: Callable[[Any], Any], items: Any, is_active: Any
    ) -> Step:
        """One that two variables refer to is made once."""
        if id(value) not in self._known:
            parts, number = [self._add(item, is_active) for item in items], len(self._steps)
            self._steps.append(lambda given: make([part(given) for part in parts]))
            self._known[id(value)] = value, lambda given: given[len(self.forms) + number]
        return self._known[id(value)][1]

    def _add(self, value: Any, is_active: Value | None) -> Step:
        k = self._k
        if isinstance(value, Array):
            k.observed += value.node.roots
            k.handed_over += value.node.roots
        if isinstance(value, Outside | Array) and value.read is not None:
            return self._form(value.read, 0, None)
        if isinstance(value, Array) and id(value) in self._known:
            return self._known[id(value)][1]
        if isinstance(value, Array):
            (origin, strides), _, writeable = value.node
            words = (integers.emit(k, n) for n in (origin, *value.shape, *strides))
            made = self._form((value.dtype, value.ndim), writeable is not False, is_active, *words)
            if is_active is None:
                self._known[id(value)] = value, made
            return made
        if isinstance(value, Either):
            tag = self._add(integers.atom(value.tag), is_active)
            holds = [value.tag == n for n in range(len(value.choices))]
            flags = [x if is_active is None else x & is_active for x in holds]
            choices = [*map(self._add, value.choices, flags)]
            return lambda given: (
                None if tag(given) is NotImplemented else choices[tag(given)](given)
            )
        if is_dynamic(value):
            number, is_python = elementwise.as_number(k, value), is_python_number(value)
            return self._form((number.dtype, -1), int(is_python), is_active, number.value, None)
        if type(value) is dict:
            keys = [*value]
            return self._container(
                value, lambda x: dict(zip(keys, x, strict=True)), value.values(), is_active
            )
        if isinstance(value, tuple) or type(value) in (list, set):
            return self._container(value, getattr(value, "_make", type(value)), value, is_active)
        if type(value) is slice or hasattr(value, "range_arguments"):
            kind = slice if type(value) is slice else range
            given = (
                (value.start, value.stop, value.step) if kind is slice else value.range_arguments
            )
            return self._container(value, lambda x: kind(*x), given, is_active)
        if Parcel.takes(value):
            return lambda _: value
        raise Unsupported("a function, an iterator or an object that it makes is needed in Python")


def call_python(
    k: RoutineBuilder, receiver: Callable[[list[Any]], object], values: Sequence[Any]
) -> None:
    parcel = Parcel(k, values)
    is_flat = all(isinstance(x, Outside | Array | Int | Number) for x in values)
    is_flat &= len(parcel.forms) == len(values)  # The native core then gives just these values.
    own = receiver if is_flat else lambda given: receiver(parcel.unpack(given))
    what = HandOver(tuple(parcel.forms), own)
    k.hand_over(what, parcel.words)
