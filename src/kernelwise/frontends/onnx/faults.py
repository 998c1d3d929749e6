"""Collects everything that is wrong with a model, so that one error can list it all."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kernelwise.core.errors import ModelError


class FollowsFault(Exception):
    """A node cannot be read because of a fault that has been noted already."""


class Faults:
    """A fault that repeats is listed once."""

    def __init__(self) -> None:
        self._places: dict[tuple[Any, str], list[str]] = defaultdict(list)

    def add(self, kind: Any, place: str, fault: str) -> None:
        self._places[kind, fault].append(place)

    @contextmanager
    def noted(self, kind: Any, place: str) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            self.add(kind, place, str(error))
        except FollowsFault:
            if not self._places:
                self.add(kind, place, "it reads a value that is left out")

    def raise_any(self) -> None:
        lines = [
            f"{places[0]}{f' and {len(places) - 1} more' if places[1:] else ''}: {fault}"
            for (_, fault), places in self._places.items()
        ]
        if lines:
            heading = [f"it has {len(lines)} problems:"] if lines[1:] else []
            raise ModelError("\n  ".join(heading + lines))
