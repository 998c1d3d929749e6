"""A graph's constants. Plans for different shapes share them, and all that is made from them."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

_frozen: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()


def frozen(array: Any, copy: bool = True) -> np.ndarray:
    """A read-only array that tracing takes as it is. With no `copy`, the caller gives it up."""
    if is_frozen(array):
        return array  # type: ignore[no-any-return]
    own = np.array(array, order="K", copy=copy or not array.flags.forc or None)
    own.flags.writeable = False
    _frozen[id(own)] = own
    return own


def is_frozen(array: Any) -> bool:
    return _frozen.get(id(array)) is array
