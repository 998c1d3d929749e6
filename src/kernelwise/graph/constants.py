"""A graph's constants. Plans for different shapes share them, and all that is made from them."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

_frozen: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
_copies: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()  # by the id of the original


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.ravel("K").view(np.uint8)


def _is_copy_of(copy: np.ndarray, array: Any) -> bool:
    """An id only says where to look: the array may have changed, or be another one."""
    return (
        isinstance(array, np.ndarray)
        and not array.dtype.hasobject
        and (copy.dtype, copy.shape, copy.strides) == (array.dtype, array.shape, array.strides)
        and np.array_equal(_bytes_of(copy), _bytes_of(array))
    )


def frozen(array: Any, copy: bool = True) -> np.ndarray:
    """A read-only array that tracing takes as it is. With no `copy`, the caller gives it up."""
    if is_frozen(array):
        return array  # type: ignore[no-any-return]
    own = _copies.get(id(array))
    if own is None or not _is_copy_of(own, array):
        own = np.array(array, order="K", copy=copy or not array.flags.forc or None)
        own.flags.writeable = False
        _frozen[id(own)] = _copies[id(array)] = own
    return own


def is_frozen(array: Any) -> bool:
    return _frozen.get(id(array)) is array
