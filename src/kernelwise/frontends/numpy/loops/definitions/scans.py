"""Running totals and histograms."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from kernelwise.frontends.numpy.loops.definitions.common import (
    defines,
    into,
    known,
    order_of,
    restored,
    totals_at,
    unsupported,
    without_nan,
)


def accumulate(ufunc: Any, array: Any, axis: Any = 0, dtype: Any = None) -> Any:
    array = np.asarray(array)
    if dtype is None:
        is_total = ufunc is np.add or ufunc is np.multiply
        dtype = (
            np.sum(array.dtype.type(0)).dtype
            if is_total
            else ufunc(array.dtype.type(1), array.dtype.type(1)).dtype
        )
    axis = normalize_axis_index(known(axis), array.ndim)
    if order := order_of(array):
        return restored(accumulate(ufunc, array.transpose(order), order.index(axis), dtype), order)
    out = np.array(array, dtype, order="C")
    length, outer = out.shape[axis], math.prod(out.shape[:axis])
    if axis < out.ndim - 1:
        blocks = out.reshape(outer, length, math.prod(out.shape[axis + 1 :]))
        for at in range(1, length):
            blocks[:, at] = ufunc(blocks[:, at - 1], blocks[:, at])
    elif length > 0:
        for row in out.reshape(outer, length):
            total = row[0]
            for at in range(1, length):
                row[at] = total = ufunc(total, row[at])
    return out


def _scan(ufunc: Any, a: Any, axis: Any, dtype: Any, out: Any) -> Any:
    totals = accumulate(
        ufunc, np.reshape(a, -1) if axis is None else a, 0 if axis is None else axis, dtype
    )
    if out is not None and (out.dtype != totals.dtype or out.shape != totals.shape):
        raise
    return into(totals, out)


@defines(np.cumsum)
def _cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return _scan(np.add, a, axis, dtype, out)


@defines(np.cumprod)
def _cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return _scan(np.multiply, a, axis, dtype, out)


@defines(np.nancumsum)
def _nancumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return np.cumsum(without_nan(a, 0), axis, dtype)


def _counts(at: Any, weights: Any, length: Any) -> Any:
    if weights is None:
        return totals_at(at, 1, length, np.intp)
    return totals_at(at, weights.reshape(-1), length, float)


@defines(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    if x.ndim != 1 or x.dtype.kind not in "iu" or (weights is not None and weights.ndim != 1):
        return unsupported("np.bincount takes integers along one axis")
    if weights is not None and not np.can_cast(weights.dtype, float):
        return unsupported("np.bincount takes real weights")
    largest = np.max(x.astype(np.uint64), initial=0).astype(np.int64)  # negative if any is
    if minlength < 0 or largest < 0 or (weights is not None and len(weights) != len(x)):
        raise ValueError("np.bincount needs no negative numbers, and as many weights as numbers")
    if weights is not None and len(x) == 0:  # NumPy then gives integers.
        raise
    length = max(int(largest) + 1 if len(x) else 0, int(minlength))
    return _counts(x, weights, length)


@defines(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    ends = () if range is None else range
    is_wide = np.result_type(a, *ends, 0.0) == np.float64 and a.dtype.kind in "iuf"
    if not is_wide or np.ndim(bins) or isinstance(bins, str):
        return unsupported("it takes a histogram with uneven bins, or of narrow floats")
    if bins >= 2**31 - 1:
        raise
    if weights is not None and (weights.dtype != np.float64 or weights.ndim != a.ndim):
        return unsupported("a histogram has weights that are not float64")
    low, high = (float(a.min()), float(a.max())) if range is None and a.size else (0.0, 1.0)
    low, high = (low, high) if range is None else (float(range[0]), float(range[1]))
    low, high = (low - 0.5, high + 0.5) if low == high else (low, high)
    edges = np.linspace(low, high, bins + 1)
    if (
        bins < 1
        or not low < high
        or not math.isfinite(high - low)
        or np.any(edges[1:] <= edges[:-1])
    ):
        raise ValueError("np.histogram needs some bins, over a range that is finite and rising")
    if weights is not None and weights.shape != a.shape:
        raise ValueError("weights should have the same shape as a.")
    x, step = a.reshape(-1).astype(float), (high - low) / bins
    at = np.minimum(np.floor((x - low) * (bins / (high - low))), bins - 1)
    # Rounding may leave a value one bin from where the edges put it.
    at = at - (x < at * step + low)
    at = at + ((x >= (at + 1) * step + low) & (at < bins - 1))
    at = np.where((x >= low) & (x <= high), at, bins).astype(np.int32)  # Outliers get one more bin.
    return _counts(at, weights, bins + 1)[:bins].copy(), edges
