"""Small arrays of symbolic sizes, such as a shape, and the arithmetic that keeps them formulas.

A model computes its shapes with ordinary ops. Folding those here gives a reshape or a slice its
extents as formulas. Whatever is not folded runs as a kernel, on values that the program fills in.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import isfinite, prod
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import always_equal, is_symbolic, maximum, minimum
from kernelwise.graph.ir.nodes import Constant, Map, Node, SizeArray

_MAX_ELEMENTS = 128
_MAX_DEPTH = 8  # of the float arithmetic under a floor

# What these rows of the elementwise table do to whole numbers. A comparison records a guard.
_ROWS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "add": operator.add,
    "clamp": lambda x, low, high: minimum(maximum(x, low), high),
    "divide": lambda a, b: a // b if b and always_equal(a % b, 0) else None,
    "equal": operator.eq,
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


def folds(row: str) -> bool:
    return row in _ROWS


def fold_row(row: str, arguments: Sequence[Any], result: Node) -> Node | np.ndarray:
    if row == "floor":
        return fold_rounding(arguments[0], result)
    if row not in _ROWS:
        return result
    return fold(np.frompyfunc(_ROWS[row], len(arguments), 1), arguments, result)


# Floats that are not whole, as in `floor(height * 0.5)`

Ratio = tuple[int, int]
"""A numerator, which may be symbolic, and a constant denominator above 0."""

_RATIO_ROWS: dict[str, Callable[..., Ratio]] = {
    "add": lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]),
    "divide": lambda a, b: (a[0] * b[1], a[1] * b[0]),
    "multiply": lambda a, b: (a[0] * b[0], a[1] * b[1]),
    "negative": lambda a: (-a[0], a[1]),
    "subtract": lambda a, b: (a[0] * b[1] - b[0] * a[1], a[1] * b[1]),
}


def floor_as_float(numerator: int, denominator: int, dtype: np.dtype) -> int | None:
    """The floor of the float that is nearest to the quotient. None if no formula gives it."""
    bits, magnitude = np.finfo(dtype).nmant + 1, abs(numerator)
    if magnitude // denominator >= 2 ** (bits - 1):
        return None
    if magnitude < 2**bits:
        return numerator // denominator
    # A quotient within half a unit in the last place rounds up. These two bound that distance.
    low, high = ((numerator + magnitude // 2**n) // denominator for n in (bits + 1, bits))
    return low if low == high else None


def _is_exact(ratio: Ratio, dtype: np.dtype) -> bool:
    numerator, denominator = ratio
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    return denominator.bit_count() == 1 and denominator <= limit and abs(numerator) <= limit


def _ratio(value: Any, at: tuple[int, ...], depth: int = 0) -> Ratio | None:
    """An element of a float value before its last rounding, if nothing else was rounded."""
    at = tuple(i % n for i, n in zip(at[len(at) - len(value.shape) :], value.shape, strict=True))
    if isinstance(value, SizeArray):
        return np.array(value.sizes, object).reshape(value.shape)[at], 1
    if isinstance(value, Constant | np.generic):
        number = float(value.array[at] if isinstance(value, Constant) else value)
        return number.as_integer_ratio() if isfinite(number) else None
    if not isinstance(value, Map) or value.expr.op not in _RATIO_ROWS or depth > _MAX_DEPTH:
        return None
    row, ratios = value.expr.op, []
    for leaf in value.expr.args:
        if leaf.args or leaf.dtype != value.dtype:
            return None
        argument = value.args[leaf.value] if leaf.op == "input" else leaf.number
        if (ratio := _ratio(argument, at, depth + 1)) is None:
            return None
        # Rounding is the same on both sides of zero, so it may come after a negation.
        if isinstance(argument, Map) and row != "negative" and not _is_exact(ratio, value.dtype):
            return None
        ratios.append(ratio)
    numerator, denominator = _RATIO_ROWS[row](*ratios)
    return None if is_symbolic(denominator) or denominator <= 0 else (numerator, denominator)


def fold_rounding(x: Any, result: Node, truncates: bool = False) -> Node | np.ndarray:
    """`result` as formulas, if there are any for it. It is x rounded down, or towards zero."""
    if isinstance(x, SizeArray):
        return fold(np.asarray, [x], result)
    if not isinstance(x, Map) or x.dtype not in (dtypes.float32, dtypes.float64):
        return result
    if is_symbolic(x.shape) or prod(x.shape) > _MAX_ELEMENTS:
        return result
    elements = np.empty(x.shape, object)
    for at in np.ndindex(x.shape):
        if (ratio := _ratio(x, at)) is None:
            return result
        sign = -1 if truncates and ratio[0] < 0 else 1
        whole = floor_as_float(sign * ratio[0], ratio[1], x.dtype)
        if whole is None or not _holds(result.dtype, sign * whole):
            return result
        elements[at] = sign * whole
    return from_formulas(elements, result.dtype) if is_symbolic(*elements.flat) else result
