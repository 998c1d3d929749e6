"""The control flow of a model that is more than one graph, as data that the cache can hold."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class RegionCall(NamedTuple):
    number: int
    arrays: tuple[str, ...]
    sizes: tuple[str, ...]


class PythonCall(NamedTuple):
    label: str
    function: str
    options: Mapping[str, Any]


class Flow(NamedTuple):
    """`block` is as `runtime.control_flow` describes. Its calls name the `callees` by position."""

    registers: int
    block: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...]
    callees: tuple[RegionCall | PythonCall, ...]

    def as_tuples(self) -> tuple[Any, ...]:
        return *self[:-1], [*map(tuple, self.callees)]

    @staticmethod
    def from_tuples(stored: tuple[Any, ...]) -> "Flow":
        calls = [(RegionCall if type(call[0]) is int else PythonCall)(*call) for call in stored[-1]]
        return Flow(*stored[:-1], tuple(calls))  # type: ignore[call-arg]
