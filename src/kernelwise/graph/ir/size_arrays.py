"""Small arrays of symbolic sizes, such as a shape, and the arithmetic that keeps them formulas.

A model computes its shapes with ordinary ops. Folding those here gives a reshape or a slice its
extents as formulas. Whatever is not folded runs as a kernel, on values that the program fills in.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import is_symbolic, maximum, minimum
from kernelwise.graph.ir.nodes import Node, SizeArray

_MAX_ELEMENTS = 128

# What these rows of the elementwise table do to whole numbers. A comparison records a guard.
_ROWS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "add": operator.add,
    "clamp": lambda x, low, high: minimum(maximum(x, low), high),
    "divide": lambda a, b: None if not b or a % b else a // b,
    "equal": operator.eq,
    "floor": lambda x: x,
    "floor_divide": lambda a, b: a // b if b else None,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "maximum": maximum,
    "minimum": minimum,
    "multiply": operator.mul,
    "negative": operator.neg,
    "not_equal": operator.ne,
    "remainder": lambda a, b: a % b if b else None,
    "rint": lambda x: x,
    "subtract": operator.sub,
    "where": lambda condition, a, b: a if condition else b,
}


def formulas(value: Any) -> np.ndarray | None:
    """The elements as ints and sizes in an array of objects, if they are few, whole and known."""
    if isinstance(value, SizeArray):
        return np.array(value.sizes, object).reshape(value.shape)
    if isinstance(value, Node) or np.size(value) > _MAX_ELEMENTS:
        return None
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not all(float(n).is_integer() for n in array.flat):
        return None
    return np.array([int(n) for n in array.flat], object).reshape(array.shape)


def _holds(dtype: np.dtype, number: Any) -> bool:
    """Whether the dtype has the number exactly. Overflow of an int64 is checked in each call."""
    if number is None or dtype.kind not in "biuf":
        return False
    if dtype.kind == "f":
        # A float's zero has a sign, which a formula would lose.
        return bool(0 < abs(number) <= 2 ** np.finfo(dtype).nmant)
    if is_symbolic(number) and dtype == dtypes.int64:
        return True
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(
        low <= number and ((dtype == dtypes.uint64 and is_symbolic(number)) or number <= high)
    )


def from_formulas(elements: Any, dtype: np.dtype = dtypes.int64) -> Node | np.ndarray:
    """The value with these elements, which the dtype must hold. Without sizes it is an array."""
    array = np.asarray(elements, object)
    if not is_symbolic(*array.flat):
        return array.astype(dtype)
    return SizeArray(array.shape, dtype, (), tuple(array.flat))


def fold(function: Callable[..., Any], arguments: Sequence[Any], result: Node) -> Node | np.ndarray:
    """`result` as formulas, if `function` of the arguments' formulas gives it. Otherwise itself."""
    if not any(isinstance(x, SizeArray) for x in arguments) or is_symbolic(result.shape):
        return result
    given = [*map(formulas, arguments)]
    if prod(result.shape) > _MAX_ELEMENTS or any(x is None for x in given):
        return result
    elements = np.asarray(function(*given), object).reshape(result.shape)
    exact = all(map(partial(_holds, result.dtype), elements.flat))
    return from_formulas(elements, result.dtype) if exact else result


def fold_row(row: str, arguments: Sequence[Any], result: Node) -> Node | np.ndarray:
    if row not in _ROWS:
        return result
    return fold(np.frompyfunc(_ROWS[row], len(arguments), 1), arguments, result)
