"""The schema of a kernel's parameters, on every device.

Parameters are a tree of named tuples. A field that is annotated `Dynamic` holds a number, or tuples
of numbers, that the kernel reads at run time. Every other field is compiled into the code.

`split` turns the planner's tree into a signature and a row of 64-bit words. The code depends on
the signature alone, and each launch carries its own words. `bind` gives the kernel the same tree
back, with a value of the kernel language in place of each word.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from functools import cache
from itertools import count, repeat
from typing import Annotated, Any, Generic, TypeAlias, TypeVar, get_type_hints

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
class _TableSignature:
    row: Hashable
    width: int  # words in a row


@dataclass(frozen=True, slots=True)
class BoundTable(Generic[T]):
    """A `Table` as the kernel sees it. `row` takes an int or a run-time value."""

    length: Any
    row: Callable[[Any], T]


@cache
def _dynamic_fields(record: type) -> tuple[bool, ...]:
    hints = get_type_hints(record, include_extras=True).values()
    return tuple(_Placeholder.WORD in getattr(hint, "__metadata__", ()) for hint in hints)


def _signature(tree: tuple[Any, ...], dynamic: bool, words: list[int], tail: list[int]) -> Any:
    kind = type(tree)
    items: list[Any] = []
    fields = repeat(dynamic) if dynamic or kind is tuple else _dynamic_fields(kind)
    for item, is_dynamic in zip(tree, fields, strict=False):
        if isinstance(item, tuple):
            item = _signature(item, is_dynamic, words, tail)
        elif type(item) is Static:
            item = item.value
        elif type(item) is Table:
            assert not tail, "a kernel's parameters can hold only one table"
            (row,) = {_signature(row, is_dynamic, tail, tail) for row in item.rows}
            words.append(len(item.rows))
            item = _TableSignature(row, len(tail) // len(item.rows))
        elif is_dynamic and item is not None:
            words.append(item)
            item = _Placeholder.WORD
        items.append(item)
    return tuple.__new__(kind, items)


def split(parameters: tuple[Any, ...]) -> tuple[Hashable, tuple[int, ...]]:
    """The signature that the code is generated from, and the words that a launch passes to it."""
    words: list[int] = []
    table: list[int] = []
    return _signature(parameters, False, words, table), (*words, *table)


def _word_count(signature: Any) -> int:
    """Without a table's rows."""
    if isinstance(signature, tuple):
        return sum(map(_word_count, signature))
    return signature is _Placeholder.WORD or isinstance(signature, _TableSignature)


def bind(signature: Hashable, read: Callable[[Any], Any], start: Any = 0) -> Any:
    """The parameters as a kernel sees them. `read(position)` loads one of the launch's words."""
    positions = count()

    def bound(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple.__new__(type(item), map(bound, item))
        if isinstance(item, _TableSignature):
            first = _word_count(signature)
            return BoundTable(
                read(next(positions)),
                lambda index: bind(item.row, read, first + index * item.width),
            )
        return read(start + next(positions)) if item is _Placeholder.WORD else item

    return bound(signature)
