"""Arrays that are made from constants, such as packed weights, are made once while in use."""

from collections.abc import Callable, Hashable, Sequence
from weakref import WeakValueDictionary

import numpy as np

_made: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()


class _Source:
    """Some of a constant's elements. It holds their memory, so the address stays theirs."""

    __slots__ = ("_array", "_place")

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._place = array.ctypes.data, array.dtype, array.shape, array.strides

    def __hash__(self) -> int:
        return hash(self._place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Source) and self._place == other._place


def derived(
    constants: Sequence[np.ndarray], recipe: Hashable, make: Callable[[], np.ndarray]
) -> np.ndarray:
    """What `make` gives. Nothing may ever change the constants, and `recipe` says all the rest."""
    key = (recipe, *map(_Source, constants))
    made = _made.get(key)
    if made is None:
        made = _made[key] = make()
    return made
