"""The schema of a kernel's parameters, on every device.

Parameters are a tree of named tuples. A field that is annotated `Dynamic` holds a number, or tuples
of numbers, that the kernel reads at run time. Every other field is compiled into the code. A
None is compiled in too, even in a `Dynamic` field. `Dynamic` must be the outermost annotation:
write `Dynamic[int | None]`.

`split` turns the planner's tree into a signature and a row of 64-bit words. The code depends on
the signature alone, and each launch carries its own words. `bind` gives the kernel the same tree
back, with a value of the kernel language in place of each word.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from itertools import accumulate, repeat
from typing import Annotated, Any, Generic, TypeAlias, TypeVar, get_type_hints

from kernelwise.core.arrays.sizes import Size, pin

T = TypeVar("T")


class _Placeholder(Enum):
    WORD = "word"


Dynamic: TypeAlias = Annotated[T, _Placeholder.WORD]
Number: TypeAlias = Dynamic[Any]
"""One run-time number: an int while a launch is planned, and a `Value` inside the kernel."""


@dataclass(frozen=True, slots=True)
class Static:
    """A number in a `Dynamic` field that the code is specialised on. The kernel gets the int."""

    value: int


@dataclass(frozen=True, slots=True)
class Table(Generic[T]):
    """One or more rows of the same form. How many there are is not part of the code.

    Its words come after all the others, so a tree can hold only one table.
    """

    rows: tuple[T, ...]


@dataclass(frozen=True, slots=True)
class Deferred:
    """Parameters that the kernel loads where it needs them, by calling this field.

    All others are loaded on entry, and so compete for registers throughout the kernel.
    """

    parameters: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class _TableSignature:
    row: Hashable
    width: int  # words in a row


@dataclass(frozen=True, slots=True)
class BoundTable(Generic[T]):
    """A `Table` as the kernel sees it. `row` takes an int or a run-time value."""

    length: Any
    row: Callable[[Any], T]


@cache
def _dynamic_fields(record: Any) -> tuple[bool, ...]:
    hints = get_type_hints(record, include_extras=True)
    marks = (getattr(hints.get(name), "__metadata__", ()) for name in record._fields)
    return tuple(_Placeholder.WORD in own for own in marks)


def _signature(
    tree: tuple[Any, ...], dynamic: bool, words: list[int], table_words: list[int]
) -> Any:
    kind = type(tree)
    items: list[Any] = []
    fields = repeat(dynamic) if dynamic or kind is tuple else _dynamic_fields(kind)
    for item, is_dynamic in zip(tree, fields, strict=False):
        if isinstance(item, tuple):
            item = _signature(item, is_dynamic, words, table_words)
        elif type(item) is Static:
            item = pin(item.value)
        elif type(item) is Deferred:
            item = Deferred(_signature(item.parameters, is_dynamic, words, table_words))
        elif type(item) is Table:
            assert not table_words and words is not table_words, (
                "a kernel's parameters can hold only one table"
            )
            forms = {_signature(row, is_dynamic, table_words, table_words) for row in item.rows}
            assert len(forms) == 1, "a table needs rows, and all must compile to the same code"
            words.append(len(item.rows))
            item = _TableSignature(forms.pop(), len(table_words) // len(item.rows))
        elif is_dynamic and item is not None:
            words.append(item)
            item = _Placeholder.WORD
        elif type(item) is Size:
            item = pin(item)
        items.append(item)
    return tuple.__new__(kind, items)


def split(parameters: tuple[Any, ...]) -> tuple[Hashable, tuple[int, ...]]:
    """The signature that the code is generated from, and the words that a launch passes to it."""
    words: list[int] = []
    table: list[int] = []
    return _signature(parameters, False, words, table), (*words, *table)


def _word_count(signature: Any) -> int:
    """A table counts as one word, its length, since its rows come after all other words."""
    if isinstance(signature, Deferred):
        return _word_count(signature.parameters)
    if isinstance(signature, tuple):
        return sum(map(_word_count, signature))
    return signature is _Placeholder.WORD or isinstance(signature, _TableSignature)


def bind(signature: Hashable, read: Callable[[Any], Any], start: Any = 0) -> Any:
    """The parameters as a kernel sees them. `read(position)` loads one of the launch's words."""

    def bound(item: Any, position: int) -> Any:
        if isinstance(item, tuple):
            positions = accumulate(map(_word_count, item), initial=position)
            return tuple.__new__(type(item), map(bound, item, positions))
        if isinstance(item, Deferred):
            return partial(bound, item.parameters, position)
        if isinstance(item, _TableSignature):
            first = _word_count(signature)
            return BoundTable(
                read(position), lambda i: bind(item.row, read, first + i * item.width)
            )
        return read(start + position) if item is _Placeholder.WORD else item

    return bound(signature, 0)
