"""Statistics, norms and the positions of extremes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from kernelwise.frontends.numpy.loops.definitions.common import (
    along,
    as_floats,
    axes_of,
    defines,
    into,
    is_inexact,
    known,
    on_axis,
    positions,
    unsupported,
    without_nan,
)


@defines(np.size)
def _size(a: Any, axis: Any = None) -> Any:
    a = np.asarray(a)
    return math.prod([a.shape[own] for own in axes_of(a, axis)])


def _divided(total: Any, count: Any) -> Any:
    """The result keeps the total's dtype."""
    return np.true_divide(total, np.float64(count)).astype(total.dtype)


@defines(np.mean)
def _mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    a = np.asarray(a)
    kept = dtype or (a.dtype if is_inexact(a) else np.float64)
    total = np.sum(
        a, axis, np.float32 if kept == np.float16 else kept, keepdims=keepdims, where=where
    )
    if where is True:
        return into(_divided(total, np.size(a, axis)).astype(kept), out)
    count = np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims)
    return into(_divided(total, count).astype(kept), out)


def _squared(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


@defines(np.var)
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    a = np.asarray(a)
    squares = _squared(a - np.mean(a, axis, dtype, keepdims=axis is not None, where=where))
    total = np.sum(squares, axis, dtype, keepdims=keepdims, where=where)
    count = (
        np.size(a, axis)
        if where is True
        else np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims)
    )
    return into(_divided(total, np.maximum(count - ddof, 0)), out)


def _root(
    variance: Any,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return into(np.sqrt(variance(a, axis, dtype, None, *args, **kwargs)), out)


@defines(np.std)
def _std(*args: Any, **kwargs: Any) -> Any:
    return _root(np.var, *args, **kwargs)


@defines(np.nansum)
def _nansum(a: Any, *args: Any, **kwargs: Any) -> Any:
    return np.sum(without_nan(a, 0), *args, **kwargs)


@defines(np.nanprod)
def _nanprod(a: Any, *args: Any, **kwargs: Any) -> Any:
    return np.prod(without_nan(a, 1), *args, **kwargs)


@defines(np.nanmean)
def _nanmean(a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Any:
    return np.mean(a, *args, where=~np.isnan(a) & where, **kwargs)


@defines(np.nanvar)
def _nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: int = 0,
    keepdims: bool = False,
) -> Any:
    known_ones = ~np.isnan(a)
    squares = _squared(a - np.mean(a, axis, dtype, keepdims=True, where=known_ones))
    total = np.sum(np.where(known_ones, squares, 0), axis, dtype, keepdims=keepdims)
    count = np.sum(known_ones, axis, keepdims=keepdims) - ddof
    return into(_divided(total, np.where(count > 0, count, np.nan)[()]), out)


@defines(np.nanstd)
def _nanstd(*args: Any, **kwargs: Any) -> Any:
    return _root(np.nanvar, *args, **kwargs)


def _position(extreme: Any, a: Any, axis: Any, keepdims: bool) -> Any:
    """The first position that holds the extreme. If there is a NaN, that is the extreme."""
    a = np.asarray(a)
    if axis is None:
        found = _position(extreme, a.reshape(-1), 0, False)
        return np.reshape(found, (1,) * a.ndim) if keepdims else found
    axis = normalize_axis_index(known(axis), a.ndim)
    holds = (a == extreme(a, axis, keepdims=True)) | (a != a)
    at = along(positions(a.shape[axis]), axis, a.ndim)
    return np.min(np.where(holds, at, a.shape[axis]), axis, keepdims=keepdims)


@defines(np.argmax)
def _argmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _position(np.max, a, axis, keepdims)


@defines(np.argmin)
def _argmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _position(np.min, a, axis, keepdims)


def _nan_position(extreme: Any, a: Any, axis: Any, keepdims: bool, worst: Any) -> Any:
    if np.any(np.all(np.isnan(a), axis)):
        raise ValueError("All-NaN slice encountered")
    return _position(extreme, without_nan(a, worst), axis, keepdims)


@defines(np.nanargmax)
def _nanargmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _nan_position(np.max, a, axis, keepdims, -np.inf)


@defines(np.nanargmin)
def _nanargmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _nan_position(np.min, a, axis, keepdims, np.inf)


@defines(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


_COUNTS_IN_PYTHON = not isinstance(np.count_nonzero(np.ones(1)), np.generic)


@defines(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    count = np.sum(np.asarray(a, bool), axis, keepdims=keepdims)
    return int(count) if _COUNTS_IN_PYTHON and axis is None and not keepdims else count


@defines(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = as_floats(a), np.asarray(weights)
    weights = weights.astype(np.result_type(a, weights))
    if weights.ndim != a.ndim:
        weights = along(weights, normalize_axis_index(known(axis), a.ndim), a.ndim)
    elif weights.shape != a.shape:
        raise
    total = np.sum(np.broadcast_to(weights, a.shape), axis, keepdims=keepdims)
    if np.any(total == 0):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return np.sum(a * weights, axis, keepdims=keepdims) / total


@defines(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_floats(x)
    is_vector = len(axes_of(x, axis)) == 1
    ord = known(ord) if isinstance(ord, int) else ord
    if (
        ord is None
        or (is_vector and isinstance(ord, int) and ord == 2)
        or (isinstance(ord, str) and ord == "fro" and not is_vector)
    ):
        return np.sqrt(np.sum(_squared(x), axis, keepdims=keepdims))
    if x.ndim == 2 and axis is None and not keepdims and (ord == 1 or ord == np.inf):
        return np.max(np.sum(np.abs(x), 0) if ord == 1 else np.sum(np.abs(x), 1))
    if not is_vector or (isinstance(ord, int) and ord < 1):
        return unsupported("it takes such a norm")
    if isinstance(ord, int) and ord == 1:
        return np.sum(np.abs(x), axis, keepdims=keepdims)
    if ord == np.inf:
        return np.max(np.abs(x), axis, keepdims=keepdims, initial=0)
    if ord <= 0:
        raise
    return np.sum(np.abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@defines(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    axis = normalize_axis_index(known(axis), y.ndim)
    if x is not None:
        dx = along(np.diff(x), axis, y.ndim) if x.ndim == 1 else np.diff(x, axis=axis)
    return np.sum(dx * (y[on_axis(axis, slice(1, None))] + y[on_axis(axis, slice(-1))]) / 2.0, axis)
