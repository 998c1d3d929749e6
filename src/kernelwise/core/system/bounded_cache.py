"""An LRU cache, for uses where the key is not simply a function's arguments."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class BoundedCache(Generic[K, V]):
    """Drops the least recently used item. Threads that race at worst compute an item twice."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._items: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        try:
            self._items.move_to_end(key)
        except KeyError:
            return None
        return self._items.get(key)

    def put(self, key: K, value: V) -> V:
        self._items[key] = value
        if len(self._items) > self._limit:
            with suppress(KeyError):
                self._items.popitem(last=False)
        return value

    def discard(self, key: K) -> None:
        self._items.pop(key, None)

    def values(self) -> list[V]:
        return list(self._items.values())

    def clear(self) -> None:
        self._items.clear()

    def __len__(self) -> int:
        return len(self._items)
