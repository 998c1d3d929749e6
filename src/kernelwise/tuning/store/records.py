"""A record holds the tuning results for one kind and size of problem on one kind of machine.

docs/tuning.md describes its JSON. It holds names, digests and numbers: never code, and
nothing that memory is sized by.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

FORMAT = 1
MAX_ROWS = 512  # of each table in a record; the oldest go first

Name: TypeAlias = tuple[str, int]  # a kernel's identifier and a thread count


class RecordKey(NamedTuple):
    machine: str
    op: str
    kind: str  # a digest of the problem's pattern and the caller's hints
    threads: int  # the limit
    size: tuple[int, ...]


class Measurement(NamedTuple):
    metric: str
    kernel: str
    threads: int
    code: str  # a digest of the kernel's code
    seconds: float
    score: float
    unit: str  # of the score
    work: float  # of the problem that was measured, to scale the time to other sizes
    problem: str
    time: float

    @property
    def rate(self) -> float:
        """The score for a unit of work."""
        return self.score / self.work ** (2 if self.metric == "balanced" else 1)


class Ranking(NamedTuple):
    metric: str
    order: tuple[Name, ...]  # the winner first
    time: float


class ValidationResult(NamedTuple):
    kernel: str
    threads: int
    case: str  # a digest of the class of problems that the check covers
    code: str
    fault: str | None
    trusted: bool  # it was accepted with no expected result to compare with
    seconds: float  # of one cold run, like the next field, so only good for rough estimates
    reference_seconds: float
    time: float


# By its key in the JSON, each table's row type and how many leading fields identify a row.
_TABLES: dict[str, tuple[Any, int]] = {
    "measurements": (Measurement, 3),
    "rankings": (Ranking, 1),
    "verdicts": (ValidationResult, 3),
}
_TABLE_OF = {row: name for name, (row, _) in _TABLES.items()}


@dataclass(eq=False)
class Record:
    key: RecordKey
    measurements: dict[tuple[str, str, int], Measurement] = field(default_factory=dict)
    rankings: dict[tuple[str], Ranking] = field(default_factory=dict)
    verdicts: dict[tuple[str, int, str], ValidationResult] = field(default_factory=dict)

    def add(self, rows: Iterable[Any]) -> None:
        """Merges rows in. Of two rows with the same key, the newer stays."""
        for row in rows:
            name = _TABLE_OF[type(row)]
            table, key = getattr(self, name), row[: _TABLES[name][1]]
            if key not in table or table[key].time <= row.time:
                table[key] = row
            if len(table) > MAX_ROWS:
                table.pop(min(list(table.items()), key=lambda item: item[1].time)[0], None)

    def rows(self) -> list[Any]:
        return [row for name in _TABLES for row in list(getattr(self, name).values())]

    def now(self) -> float:
        """A timestamp later than every row's, even if a row came from a clock that was ahead."""
        latest = max((row.time for row in self.rows()), default=0.0)
        return max(time.time(), math.nextafter(latest, math.inf))

    def order(self, metric: str) -> tuple[Name, ...]:
        ranking = self.rankings.get((metric,))
        return ranking.order if ranking else ()

    def to_json(self) -> dict[str, Any]:
        tables = {
            name: [row._asdict() for row in list(getattr(self, name).values())] for name in _TABLES
        }
        return self.key._asdict() | tables

    @staticmethod
    def from_json(data: Any) -> Record:
        """Raises ValueError, naming the field, for anything but a whole and well-formed record."""
        record = Record(_parsed(RecordKey, data, "recordkey"))
        for name, (row, _) in _TABLES.items():
            items = _list(data.get(name), name)
            record.add(_parsed(row, item, name.removesuffix("s")) for item in items)
        return record


def _fail(name: str, expected: str) -> Any:
    raise ValueError(f"`{name}` is not {expected}")


def _text(value: Any, name: str) -> Any:
    return value if isinstance(value, str) else _fail(name, "text")


def _digest(value: Any, name: str) -> Any:
    return value if re.fullmatch("[0-9a-f]{16}", _text(value, name)) else _fail(name, "a digest")


def _count(value: Any, name: str) -> Any:
    return value if type(value) is int and 0 <= value <= 2**63 else _fail(name, "a count")


def _amount(value: Any, name: str) -> Any:
    plausible = type(value) in (int, float) and 0 <= value < 1e100
    return float(value) if plausible else _fail(name, "a finite number from 0")


def _list(value: Any, name: str) -> Any:
    return value if isinstance(value, list) else _fail(name, "a list")


def _counts(value: Any, name: str) -> Any:
    return tuple(_count(item, name) for item in _list(value, name))


def _names(value: Any, name: str) -> Any:
    pairs = [
        item if len(_list(item, name)) == 2 else _fail(name, "a list of pairs")
        for item in _list(value, name)
    ]
    return tuple((_text(kernel, name), _count(threads, name)) for kernel, threads in pairs)


_FIELDS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("machine", "kind", "case"), _digest),
    **dict.fromkeys(("seconds", "reference_seconds", "score", "time"), _amount),
    "size": _counts,
    "threads": _count,
    "order": _names,
    "work": lambda value, name: value if _amount(value, name) >= 1 else _fail(name, "at least 1"),
    "fault": lambda value, name: None if value is None else _text(value, name),
    "trusted": lambda value, name: value if type(value) is bool else _fail(name, "true or false"),
}


def _parsed(row: Any, data: Any, label: str) -> Any:
    if not isinstance(data, dict):
        _fail(label, "an object")
    if missing := [name for name in row._fields if name not in data]:
        raise ValueError(f"`{missing[0]}` is missing")
    return row(*(_FIELDS.get(name, _text)(data[name], name) for name in row._fields))


def distance(a: tuple[int, ...], b: tuple[int, ...]) -> float:
    """The distance between two sizes, in doublings."""
    return sum(abs(math.log2((m or 1) / (n or 1))) for m, n in zip(a, b, strict=True))
