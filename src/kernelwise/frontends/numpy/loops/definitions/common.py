"""The registry of definitions, and what they are written with."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

DEFINITIONS: dict[Any, Callable[..., Any]] = {}
ALL = slice(None)


def defines(*functions: Any) -> Callable[[Any], Any]:
    def register(definition: Any) -> Any:
        DEFINITIONS.update(dict.fromkeys(functions, definition))
        return definition

    return register


def _primitive() -> Any:
    """The name of a primitive that NumPy has no function for. `table` has its code."""
    return lambda: None


positions = _primitive()  # (count, start=0, step=1): as np.arange, but it stays a formula
short_roll = _primitive()  # (array, shifts): None unless all the shifts are short
diagonal_view = _primitive()  # (array, offset=0): a view that can be written
totals_at = _primitive()  # (positions, values, length, dtype): np.bincount, with no checks
unsupported = _primitive()  # (reason): it leaves the call to NumPy
order_of = _primitive()  # (array): its axes from the outermost in memory, or none if that is C's
known = _primitive()  # (int): its value, which is then compiled in
dtype_of, shape_of = _primitive(), _primitive()  # of an array or a number
smaller, larger = _primitive(), _primitive()  # Python's min and max of two numbers
nearest_int, natural_log = _primitive(), _primitive()  # round and math.log of one


def axes_of(a: Any, axis: Any) -> Any:
    return tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)


def on_axis(axis: Any, item: Any) -> Any:
    return (*[ALL] * axis, item)


def along(vector: Any, axis: Any, rank: int) -> Any:
    return vector[(ALL, *[None] * (rank - axis - 1))]


def into(value: Any, out: Any) -> Any:
    return value if out is None else np.positive(value, out=out)


def is_inexact(a: Any) -> Any:
    return a.dtype.kind in "fc"


def as_floats(a: Any) -> Any:
    a = np.asarray(a)
    return a if is_inexact(a) else a.astype(float)


def without_nan(a: Any, value: Any) -> Any:
    a = np.asarray(a)
    return np.where(np.isnan(a), a.dtype.type(value), a) if is_inexact(a) else a


def restored(a: Any, order: Any) -> Any:
    """The inverse of `a.transpose(order)`."""
    return np.transpose(a, [order.index(axis) for axis in range(a.ndim)])
