"""A graph's constant arrays.

Equal constants are one array, so graphs for different shapes share them and their packed copies.
"""

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

_frozen: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
_copies: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()
_SAMPLED_BYTES = 256


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.ravel("K").view(np.uint8)


def _shared_copy(array: np.ndarray) -> np.ndarray:
    """An earlier copy with the same contents, if there is one."""
    if array.dtype.hasobject or not array.dtype.itemsize:
        return array.copy()
    if not array.flags.forc:
        array = np.array(array, order="K")
    contents = _bytes_of(array)
    sample = contents[:: len(contents) // _SAMPLED_BYTES | 1].tobytes()
    key = array.dtype, array.shape, array.strides, sample
    known = _copies.get(key)
    if known is None or not np.array_equal(_bytes_of(known), contents):
        known = _copies[key] = np.array(array, order="K")
    return known


def freeze(array: Any, copy: bool = True) -> np.ndarray:
    """A read-only copy that a graph may keep. Without `copy`, the caller gives the array up."""
    if is_frozen(array):
        return array  # type: ignore[no-any-return]
    own = np.asarray(array)
    if copy or not own.flags.forc:
        own = _shared_copy(own)
    own.flags.writeable = False
    _frozen[id(own)] = own
    return own


def is_frozen(array: Any) -> bool:
    return _frozen.get(id(array)) is array
