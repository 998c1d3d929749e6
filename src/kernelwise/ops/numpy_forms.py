"""Elementwise ops in NumPy, where it has no ufunc or its ufunc does not keep our promises.

They call ufuncs by name, because a subclass may redefine an operator: `*` multiplies matrices, and
widens a masked array.
"""

import math
from functools import reduce
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes

ROUNDER = 1.5 * 2**23
"""A float32 near this has no fraction, and its bits count up with it."""


def minimum(a: Any, b: Any) -> Any:
    # NumPy's own gives either zero of a tie, depending on the position in the array.
    return np.where(a == b, b, np.minimum(a, b))


def maximum(a: Any, b: Any) -> Any:
    return np.where(a == b, b, np.maximum(a, b))


def quantise(ratio: Any, origin: Any) -> Any:
    """`rint(ratio) + zero` as a saturated uint8, given `ROUNDER - zero`. NaN gives 0."""
    whole = np.add(np.rint(ratio), np.subtract(ROUNDER, origin))
    return np.fmin(np.fmax(whole, 0), 255).astype(np.uint8)


def power(a: Any, b: Any) -> Any:
    result = np.power(a, b)
    if result.dtype.kind != "f":
        return result
    # NumPy takes the square root for a scalar 0.5, which differs at -0 and -inf.
    return np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), result)


def reciprocal(x: Any) -> Any:
    # For the integer 0, NumPy converts an infinity, and the result depends on the machine.
    return np.where(np.abs(x) == 1, x, 0) if x.dtype.kind in "iu" else np.reciprocal(x)


def real(x: Any) -> Any:
    return np.array(np.real(x), subok=True)  # NumPy's own is a view


def imag(x: Any) -> Any:
    return np.array(np.imag(x), subok=True)


def relu(x: Any) -> Any:
    if isinstance(x, np.ma.MaskedArray):
        return np.maximum(x, 0)
    result = np.array(x, subok=True)
    result[result < 0] = 0
    return result


def _each(function: Any, x: Any) -> Any:
    x = np.asanyarray(x)
    result = np.frompyfunc(function, 1, 1)(x)
    return np.asanyarray(result).astype(np.result_type(x.dtype, np.float16))


def erf(x: Any) -> Any:
    return _each(math.erf, x)


def sigmoid(x: Any) -> Any:
    x = np.multiply(x, 1.0)
    return np.divide(np.exp(np.minimum(x, 0)), np.add(1, np.exp(-np.abs(x))))


def silu(x: Any) -> Any:
    return np.multiply(x, sigmoid(x))


def gelu(x: Any) -> Any:
    return np.multiply(x, np.divide(_each(math.erfc, np.multiply(x, -math.sqrt(0.5))), 2))


def gelu_tanh(x: Any) -> Any:
    cubic = np.add(x, reduce(np.multiply, (0.044715, x, x, x)))
    return np.multiply(x, sigmoid(np.multiply(math.sqrt(8 / math.pi), cubic)))


def softplus(x: Any) -> Any:
    return np.add(np.maximum(x, 0.0), np.log1p(np.exp(np.negative(np.abs(x)))))


def mish(x: Any) -> Any:
    return np.multiply(x, np.tanh(softplus(x)))


def hardswish(x: Any) -> Any:
    return np.multiply(x, np.divide(np.clip(np.add(x, 3.0), 0, 6), 6))


def astype(x: Any, dtype: np.dtype) -> Any:
    """NumPy's cast, except that a float saturates as an integer and NaN becomes 0."""
    if x.dtype.kind == "c" and (dtype.kind in "iuf" or dtypes.is_bfloat16(dtype)):
        x = x.real  # NumPy would warn
    if not dtypes.is_float(dtypes.native(x.dtype)) or dtype.kind not in "iu":
        return x.astype(dtype)
    limits, wide = np.iinfo(dtype), x.astype(np.float64)
    too_large = wide >= float(limits.max + 1)
    bounded = np.where(too_large | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(dtype)
    return np.where(too_large, dtype.type(limits.max), bounded).astype(dtype, copy=False)
