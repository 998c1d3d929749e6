"""NumPy's and Python's functions, written in terms of simpler ones. They are compiled, never run.

A bare `raise` has NumPy run the statements, and so
give its own error. Where a definition lacks one of the function's
parameters, a call that uses it is left to NumPy.
"""

# mypy: ignore-errors
import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

DEFINITIONS: dict[Any, Callable[..., Any]] = {}
ALL = slice(None)


def defines(*functions: Any) -> Callable[[Any], Any]:
    def register(definition: Any) -> Any:
        DEFINITIONS.update(dict.fromkeys(functions, definition))
        return definition

    return register


# These name primitives that NumPy has no function for. `table` has their code.
positions, short_roll, diagonal_view, unsupported, dtype_of, shape_of = (
    lambda: None for _ in range(6)
)
known, smaller, larger, nearest_int, natural_log = (lambda: None for _ in range(5))


def itemsize(a):
    return a.dtype.itemsize


def nbytes(a):
    return a.size * a.dtype.itemsize


def _axes(a, axis):
    return tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)


def _at(axis, item):
    return (*[ALL] * axis, item)


def _along(vector, axis, rank):
    return vector[(ALL, *[None] * (rank - axis - 1))]


def _result(value, out):
    return value if out is None else np.positive(value, out=out)


def _is_inexact(a):
    return a.dtype.kind in "fc"


def _as_floats(a):
    a = np.asarray(a)
    return a if _is_inexact(a) else a.astype(float)


# Python's own


@defines(builtins.sum)
def _sum(items, start=0):
    for item in items:
        start = start + item
    return start


def _extreme(pick, values):
    if len(values) > 1:
        best = values[0]
        for value in values[1:]:
            best = pick(best, value)
        return best
    if not isinstance(values[0], np.ndarray):
        return (
            _extreme(pick, [*values[0]] * (1 + (len([*values[0]]) == 1)))
            if isinstance(values[0], list | tuple)
            else unsupported("it takes the extreme of an iterator")
        )
    if len(values[0]) == 0:
        raise ValueError("the iterable argument is empty")
    best = values[0][0]
    for value in values[0]:
        best = pick(best, value)
    return best


@defines(builtins.min)
def _min(*values):
    return _extreme(smaller, values)


@defines(builtins.max)
def _max(*values):
    return _extreme(larger, values)


@defines(builtins.any)
def _any(items):
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


@defines(builtins.all)
def _all(items):
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


@defines(builtins.round)
def _round(number):
    return nearest_int(number)


@defines(builtins.divmod)
def _divmod(a, b):
    return a // b, a % b


@defines(builtins.pow)
def _pow(a, b):
    return a**b


@defines(math.log)
def _log(x, base=None):
    return natural_log(x) if base is None else natural_log(x) / natural_log(base)


@defines(math.prod)
def _product(items):
    total = 1
    for item in items:
        total = total * item
    return total


@defines(math.gcd)
def _gcd(a, b):
    return int(np.gcd(a, b))


# Elementwise


@defines(np.divmod)
def _array_divmod(a, b):
    return np.floor_divide(a, b), np.remainder(a, b)


@defines(np.clip)
def _clip(a, a_min=None, a_max=None, out=None, *, min=None, max=None):
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    result = np.positive(a) if low is None else np.maximum(a, low)
    return _result(result if high is None else np.minimum(result, high), out)


@defines(np.round, np.around)
def _array_round(a, decimals=0):
    decimals = known(decimals)
    if dtype_of(a).kind != "f":
        return (
            +a if decimals >= 0 and dtype_of(a).kind in "iu" else unsupported("it rounds no floats")
        )
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return np.rint(a)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@defines(np.isclose)
def _isclose(a, b, rtol=1e-5, atol=1e-8):
    b = b * 1.0
    return (np.abs(np.subtract(a, b)) <= atol + rtol * abs(b)) & np.isfinite(b) | np.equal(a, b)


@defines(np.allclose)
def _allclose(a, b, rtol=1e-5, atol=1e-8):
    return bool(np.all(np.isclose(a, b, rtol, atol)))


@defines(np.array_equal)
def _array_equal(a1, a2):
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.equal(a1, a2)))


@defines(np.nan_to_num)
def _nan_to_num(x, *, nan=0.0, posinf=None, neginf=None):
    if x.dtype.kind != "f":
        return unsupported("it calls np.nan_to_num on no floats")
    limits, kind = np.finfo(x.dtype), x.dtype.type
    high, low = (
        kind(limits.max if posinf is None else posinf),
        kind(limits.min if neginf is None else neginf),
    )
    return np.where(np.isnan(x), kind(nan), np.where(np.isinf(x), np.where(x > 0, high, low), x))[
        ()
    ]


@defines(np.angle)
def _angle(z):
    return np.arctan2(np.imag(z), np.real(z))


@defines(np.sinc)
def _sinc(x):
    y = np.pi * np.where(x == 0, 1e-20, x)
    return np.sin(y) / y


@defines(np.polyval)
def _polyval(p, x):
    total = np.zeros_like(x, np.result_type(np.asarray(p), np.asarray(x)))
    for coefficient in p:
        total = total * x + coefficient
    return total


@defines(np.select)
def _select(condlist, choicelist, default=0):
    result = default
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


# Reductions


@defines(np.size)
def _size(a, axis=None):
    a = np.asarray(a)
    return _product([a.shape[own] for own in _axes(a, axis)])


def _divided(total, count):
    """The result keeps the total's dtype."""
    return np.true_divide(total, np.float64(count)).astype(total.dtype)


@defines(np.mean)
def _mean(a, axis=None, dtype=None, out=None, keepdims=False, *, where=True):
    a = np.asarray(a)
    kept = dtype or (a.dtype if _is_inexact(a) else np.float64)
    total = np.sum(
        a, axis, np.float32 if kept == np.float16 else kept, keepdims=keepdims, where=where
    )
    if where is True:
        return _result(_divided(total, np.size(a, axis)).astype(kept), out)
    count = np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims)
    return _result(_divided(total, count).astype(kept), out)


def _squared(x):
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


@defines(np.var)
def _var(a, axis=None, dtype=None, out=None, ddof=0, keepdims=False, *, where=True):
    a = np.asarray(a)
    squares = _squared(a - np.mean(a, axis, dtype, keepdims=axis is not None, where=where))
    total = np.sum(squares, axis, dtype, keepdims=keepdims, where=where)
    count = (
        np.size(a, axis)
        if where is True
        else np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims)
    )
    return _result(_divided(total, np.maximum(count - ddof, 0)), out)


@defines(np.std)
def _std(a, axis=None, dtype=None, out=None, ddof=0, keepdims=False, *, where=True):
    return _result(np.sqrt(np.var(a, axis, dtype, None, ddof, keepdims, where=where)), out)


def _without_nan(a, value):
    a = np.asarray(a)
    return np.where(np.isnan(a), a.dtype.type(value), a) if _is_inexact(a) else a


@defines(np.nansum)
def _nansum(a, axis=None, dtype=None, out=None, keepdims=False):
    return np.sum(_without_nan(a, 0), axis, dtype, out, keepdims)


@defines(np.nanprod)
def _nanprod(a, axis=None, dtype=None, out=None, keepdims=False):
    return np.prod(_without_nan(a, 1), axis, dtype, out, keepdims)


@defines(np.nanmean)
def _nanmean(a, axis=None, dtype=None, out=None, keepdims=False):
    return np.mean(a, axis, dtype, out, keepdims, where=~np.isnan(a))


@defines(np.nanvar)
def _nanvar(a, axis=None, dtype=None, out=None, ddof=0, keepdims=False):
    known_ones = ~np.isnan(a)
    squares = _squared(a - np.mean(a, axis, dtype, keepdims=True, where=known_ones))
    total = np.sum(np.where(known_ones, squares, 0), axis, dtype, keepdims=keepdims)
    count = np.sum(known_ones, axis, keepdims=keepdims) - ddof
    return _result(_divided(total, np.where(count > 0, count, np.nan)[()]), out)


@defines(np.nanstd)
def _nanstd(a, axis=None, dtype=None, out=None, ddof=0, keepdims=False):
    return _result(np.sqrt(np.nanvar(a, axis, dtype, None, ddof, keepdims)), out)


def _position(extreme, a, axis, keepdims):
    """The first position that holds the extreme. If there is a NaN, that is the extreme."""
    a = np.asarray(a)
    if axis is None:
        found = _position(extreme, a.ravel(), 0, False)
        return np.reshape(found, (1,) * a.ndim) if keepdims else found
    axis = normalize_axis_index(known(axis), a.ndim)
    holds = (a == extreme(a, axis, keepdims=True)) | (a != a)
    at = _along(positions(a.shape[axis]), axis, a.ndim)
    return np.min(np.where(holds, at, a.shape[axis]), axis, keepdims=keepdims)


@defines(np.argmax)
def _argmax(a, axis=None, *, keepdims=False):
    return _position(np.max, a, axis, keepdims)


@defines(np.argmin)
def _argmin(a, axis=None, *, keepdims=False):
    return _position(np.min, a, axis, keepdims)


def _nan_position(extreme, a, axis, keepdims, worst):
    if np.any(np.all(np.isnan(a), axis)):
        raise ValueError("All-NaN slice encountered")
    return _position(extreme, _without_nan(a, worst), axis, keepdims)


@defines(np.nanargmax)
def _nanargmax(a, axis=None, *, keepdims=False):
    return _nan_position(np.max, a, axis, keepdims, -np.inf)


@defines(np.nanargmin)
def _nanargmin(a, axis=None, *, keepdims=False):
    return _nan_position(np.min, a, axis, keepdims, np.inf)


@defines(np.ptp)
def _ptp(a, axis=None, *, keepdims=False):
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


_COUNTS_IN_PYTHON = type(np.count_nonzero(np.ones(1))) is int


@defines(np.count_nonzero)
def _count_nonzero(a, axis=None, *, keepdims=False):
    count = np.sum(np.asarray(a, bool), axis, keepdims=keepdims)
    return int(count) if _COUNTS_IN_PYTHON and axis is None and not keepdims else count


@defines(np.average)
def _average(a, axis=None, weights=None, *, keepdims=False):
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = _as_floats(a), np.asarray(weights)
    weights = weights.astype(np.result_type(a, weights))
    if weights.ndim != a.ndim:
        weights = _along(weights, normalize_axis_index(known(axis), a.ndim), a.ndim)
    elif weights.shape != a.shape:
        raise
    total = np.sum(np.broadcast_to(weights, a.shape), axis, keepdims=keepdims)
    if np.any(total == 0):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return np.sum(a * weights, axis, keepdims=keepdims) / total


@defines(np.linalg.norm)
def _norm(x, ord=None, axis=None, keepdims=False):
    x = _as_floats(x)
    is_vector = len(_axes(x, axis)) == 1
    ord = known(ord) if isinstance(ord, int) else ord
    if (
        ord is None
        or (is_vector and isinstance(ord, int) and ord == 2)
        or (isinstance(ord, str) and ord == "fro" and not is_vector)
    ):
        return np.sqrt(np.sum(_squared(x), axis, keepdims=keepdims))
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
def _trapezoid(y, x=None, dx=1.0, axis=-1):
    axis = normalize_axis_index(known(axis), y.ndim)
    if x is not None:
        dx = _along(np.diff(x), axis, y.ndim) if x.ndim == 1 else np.diff(x, axis=axis)
    return np.sum(dx * (y[_at(axis, slice(1, None))] + y[_at(axis, slice(-1))]) / 2.0, axis)


# Scans and counts


def accumulate(ufunc, array, axis=0, dtype=None):
    array = np.asarray(array)
    if dtype is None:
        is_total = ufunc is np.add or ufunc is np.multiply
        dtype = (
            np.sum(array.dtype.type(0)).dtype
            if is_total
            else ufunc(array.dtype.type(1), array.dtype.type(1)).dtype
        )
    axis = normalize_axis_index(known(axis), array.ndim)
    out = np.array(array, dtype, order="C")
    length, outer = out.shape[axis], _product(out.shape[:axis])
    if axis < out.ndim - 1:
        blocks = out.reshape(outer, length, _product(out.shape[axis + 1 :]))
        for at in range(1, length):
            blocks[:, at] = ufunc(blocks[:, at - 1], blocks[:, at])
    elif length > 0:
        for row in out.reshape(outer, length):
            total = row[0]
            for at in range(1, length):
                row[at] = total = ufunc(total, row[at])
    return out


@defines(np.cumsum)
def _cumsum(a, axis=None, dtype=None):
    return accumulate(
        np.add, np.ravel(a) if axis is None else a, 0 if axis is None else axis, dtype
    )


@defines(np.cumprod)
def _cumprod(a, axis=None, dtype=None):
    return accumulate(
        np.multiply, np.ravel(a) if axis is None else a, 0 if axis is None else axis, dtype
    )


@defines(np.nancumsum)
def _nancumsum(a, axis=None, dtype=None):
    return np.cumsum(_without_nan(a, 0), axis, dtype)


@defines(np.bincount)
def _bincount(x, weights=None, minlength=0):
    if x.ndim != 1 or x.dtype.kind not in "iu" or (weights is not None and weights.ndim != 1):
        return unsupported("np.bincount takes integers along one axis")
    if minlength < 0 or np.any(x < 0) or (weights is not None and len(weights) != len(x)):
        raise ValueError("np.bincount needs no negative numbers, and as many weights as numbers")
    length = max(int(np.max(x, initial=0)) + 1 if len(x) else 0, int(minlength))
    counts = np.zeros(length, np.intp if weights is None else float)
    np.add.at(counts, x, 1 if weights is None else weights)
    return counts


@defines(np.histogram)
def _histogram(a, bins=10, range=None, *, weights=None):
    if a.dtype not in (np.float64, np.int64) or np.ndim(bins) or isinstance(bins, str):
        return unsupported("it takes a histogram with uneven bins, or of a narrow dtype")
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
    counts = np.zeros(bins, np.intp if weights is None else float)
    scale, amounts = bins / (high - low), None if weights is None else weights.ravel()
    for number, x in enumerate(a.ravel()):
        if (x >= low) & (x <= high):
            at = np.minimum(((x - low) * scale).astype(np.intp), bins - 1)
            at -= x < edges[at]
            at += (x >= edges[at + 1]) & (at < bins - 1)
            counts[at] += 1 if weights is None else amounts[number]
    return counts, edges


# Products


def outer(ufunc, a, b):
    a, b = np.asarray(a), np.asarray(b)
    return ufunc(a[(..., *[None] * b.ndim)], b)


@defines(np.outer)
def _outer(a, b):
    return outer(np.multiply, np.ravel(a), np.ravel(b))


@defines(np.dot)
def _dot(a, b, out=None):
    a, b = np.asarray(a), np.asarray(b)
    if a.ndim == 0 or b.ndim == 0:
        return _result(a * b, out)
    return _result(np.tensordot(a, b, (-1, -min(2, b.ndim))), out)


@defines(np.inner)
def _inner(a, b):
    return np.tensordot(a, b, (-1, -1))


@defines(np.vdot)
def _vdot(a, b):
    a = np.ravel(a)
    return np.dot(np.conj(a) if a.dtype.kind == "c" else a, np.ravel(b))


@defines(np.cross)
def _cross(a, b):
    a, b = np.asarray(a), np.asarray(b)
    if known(a.shape[-1]) != 3 or known(b.shape[-1]) != 3:
        return unsupported("it takes a cross product of vectors that have no three elements")
    pairs = (1, 2), (2, 0), (0, 1)
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], -1)


@defines(np.kron)
def _kron(a, b):
    (m, n), (p, q) = a.shape, b.shape
    return (a[:, None, :, None] * b[None, :, None, :]).reshape(m * p, n * q)


@defines(np.trace)
def _trace(a, offset=0):
    return np.sum(np.diagonal(a, offset))


# New arrays


@defines(np.arange)
def _arange(start, stop=None, step=1, dtype=None):
    start, stop = (0, start) if stop is None else (start, stop)
    own = np.result_type(np.int64, dtype_of(start), dtype_of(stop), dtype_of(step))
    if step == 0:
        raise ZeroDivisionError("division by zero")
    if own.kind == "i":
        return np.asarray(positions(len(range(start, stop, step)), start, step), dtype)
    if own.kind != "f" or (dtype is not None and np.dtype(dtype) != own):
        return unsupported("it counts in floats of a narrow dtype")
    first, count = float(start), math.ceil((stop - start) / step)
    return first + positions(count) * (float(start + step) - first)


@defines(np.linspace)
def _linspace(start, stop, num=50, endpoint=True, retstep=False, dtype=None):
    if np.ndim(start) or np.ndim(stop) or (dtype is not None and np.dtype(dtype).kind in "iu"):
        return unsupported("it calls np.linspace on arrays, or for integers")
    if num < 0:
        raise ValueError("Number of samples must be non-negative.")
    kind, steps = np.result_type(start, stop, 0.0).type, num - 1 if endpoint else num
    at, span = positions(num), kind(stop) - kind(start)
    values = at.astype(kind) * (span / max(steps, 1)) + kind(start)
    if endpoint:
        values = np.where((at == steps) & (steps > 0), kind(stop), values)
    values = np.asarray(values, dtype)
    return (values, span / steps if steps > 0 else np.nan) if retstep else values


@defines(np.logspace)
def _logspace(start, stop, num=50, endpoint=True, base=10.0):
    return np.power(base, np.linspace(start, stop, num, endpoint))


def _below(rows, columns):
    """Each element's distance above the diagonal."""
    return positions(columns) - positions(rows)[:, None]


@defines(np.eye)
def _eye(N, M=None, k=0, dtype=float):
    return np.zeros((N, N if M is None else M), dtype) + (_below(N, N if M is None else M) == k)


@defines(np.identity)
def _identity(n, dtype=float):
    return np.eye(n, dtype=dtype)


@defines(np.tri)
def _tri(N, M=None, k=0, dtype=float):
    return np.zeros((N, N if M is None else M), dtype) + (_below(N, N if M is None else M) <= k)


@defines(np.tril)
def _tril(m, k=0):
    return np.where(_below(*m.shape[-2:]) <= k, m, m.dtype.type(0))


@defines(np.triu)
def _triu(m, k=0):
    return np.where(_below(*m.shape[-2:]) >= k, m, m.dtype.type(0))


@defines(np.diag)
def _diag(v, k=0):
    if np.ndim(v) == 2:
        return np.diagonal(v, k)
    (length,) = np.shape(v)
    out = np.zeros((length + abs(k), length + abs(k)), np.asarray(v).dtype)
    diagonal_view(out, k)[:] = v
    return out


@defines(np.meshgrid)
def _meshgrid(*xi, indexing="xy", sparse=False):
    rank, axes = len(xi), [*range(len(xi))]
    if {"xy": True, "ij": False}[indexing] and rank > 1:
        axes = [1, 0, *axes[2:]]
    grids = [
        _along(np.ravel(x), axis, rank)[(None,) * axis] for x, axis in zip(xi, axes, strict=True)
    ]
    shape = [np.size(xi[axis]) for axis in axes]
    return tuple([np.array(x if sparse else np.broadcast_to(x, shape), order="C") for x in grids])


def _grid_axes(key):
    ranges = [
        np.arange(0 if x.start is None else x.start, x.stop, 1 if x.step is None else x.step)
        for x in key
    ]
    return [x.astype(np.result_type(*ranges)) for x in ranges]


def dense_grid(key):
    return np.stack(np.meshgrid(*_grid_axes(key), indexing="ij"))


def open_grid(key):
    return np.meshgrid(*_grid_axes(key), indexing="ij", sparse=True)


@defines(np.indices)
def _indices(dimensions):
    return dense_grid([slice(n) for n in dimensions])


@defines(np.fromfunction)
def _fromfunction(function, shape, *, dtype=float):
    return function(*np.meshgrid(*[np.arange(n).astype(dtype) for n in shape], indexing="ij"))


# Copies and assignments


@defines(np.copy)
def _copy(a, order="K"):
    return np.array(a, order=order)


@defines(np.ndarray.copy)
def _copy_method(a, order="C"):
    return np.array(a, order=order) if isinstance(a, np.ndarray) else a


@defines(np.ascontiguousarray)
def _ascontiguousarray(a, dtype=None):
    return np.asarray(np.atleast_1d(a), dtype, "C")


@defines(np.ndarray.fill)
def _fill(a, value):
    a[...] = value


@defines(np.copyto)
def _copyto(dst, src, *, where=True):
    if not np.can_cast(np.result_type(dst, src), dst.dtype, "same_kind"):
        return unsupported("np.copyto cannot cast this")
    dst[...] = src if where is True else np.where(where, np.asarray(src, dst.dtype), dst)
    return None


@defines(np.fill_diagonal)
def _fill_diagonal(a, val):
    diagonal_view(a)[:] = (
        val if np.ndim(val) == 0 else unsupported("it fills a diagonal from an array")
    )


@defines(np.take)
def _take(a, indices, axis=None):
    found = (
        np.ravel(a)[indices]
        if axis is None
        else a[_at(normalize_axis_index(known(axis), a.ndim), indices)]
    )
    return found.copy()


@defines(np.take_along_axis)
def _take_along_axis(arr, indices, axis=-1):
    axis = normalize_axis_index(known(axis), arr.ndim)
    every = [_along(positions(n), own, arr.ndim) for own, n in enumerate(arr.shape)]
    return arr[(*every[:axis], indices, *every[axis + 1 :])]


@defines(np.stack)
def _stack(arrays, axis=0):
    return np.concatenate([np.expand_dims(a, axis) for a in arrays], axis)


@defines(np.vstack)
def _vstack(tup):
    return np.concatenate([np.atleast_2d(a) for a in tup])


@defines(np.hstack)
def _hstack(tup):
    arrays = [np.atleast_1d(a) for a in tup]
    return np.concatenate(arrays, min(1, arrays[0].ndim - 1))


@defines(np.column_stack)
def _column_stack(tup):
    return np.concatenate([a if np.ndim(a) > 1 else np.atleast_2d(a).T for a in tup], 1)


@defines(np.append)
def _append(arr, values, axis=None):
    return np.concatenate([arr, values], axis)


@defines(np.tile)
def _tile(A, reps):
    A, reps = np.asarray(A), tuple(reps) if isinstance(reps, tuple | list) else (reps,)
    A, reps = A[(*[None] * (len(reps) - A.ndim), ...)], (1,) * (A.ndim - len(reps)) + reps
    pairs = [*zip(reps, A.shape, strict=True)]
    spread = np.broadcast_to(A[(None, ALL) * A.ndim], [n for pair in pairs for n in pair])
    return spread.copy().reshape([count * n for count, n in pairs])


@defines(np.repeat)
def _repeat(a, repeats, axis=None):
    if np.ndim(repeats):
        return unsupported("it repeats each element another number of times")
    a = np.ravel(a) if axis is None else np.asarray(a)
    axis = normalize_axis_index(0 if axis is None else known(axis), a.ndim)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    spread = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, length, repeats, *after))
    return spread.copy().reshape((*before, length * repeats, *after))


@defines(np.roll)
def _roll(a, shift, axis=None):
    a = np.asarray(a)
    if axis is None:
        return np.roll(a.ravel(), shift, 0).reshape(a.shape)
    given, axes = [tuple(x) if isinstance(x, tuple | list) else (x,) for x in (shift, axis)]
    given, axes = (
        given * (len(axes) if len(given) == 1 else 1),
        axes * (len(given) if len(axes) == 1 else 1),
    )
    pairs = [
        (n, normalize_axis_index(known(own), a.ndim)) for n, own in zip(given, axes, strict=True)
    ]
    result = short_roll(a, [_sum([n for n, own in pairs if own == each]) for each in range(a.ndim)])
    if result is not None:
        return result
    for n, own in pairs:
        cut = -int(n) % max(1, a.shape[own])
        result = np.empty_like(a)
        result[_at(own, slice(a.shape[own] - cut))] = a[_at(own, slice(cut, None))]
        result[_at(own, slice(a.shape[own] - cut, None))] = a[_at(own, slice(cut))]
        a = result
    return a


def _padding_source(mode, line, before, length, after):
    """What goes before and after the middle of a line, which lies along the first axis."""
    middle = line[before : before + length]
    if mode == "edge":
        return middle[:1], middle[-1:]
    if mode == "wrap":
        return middle[length - before :], middle[:after]
    skipped = {"reflect": 1, "symmetric": 0}[mode]
    return middle[skipped : before + skipped][::-1], middle[::-1][skipped : after + skipped]


@defines(np.pad)
def _pad(array, pad_width, mode="constant", *, constant_values=0):
    array = np.asarray(array)
    widths = [pad_width] if not isinstance(pad_width, tuple | list) else [*pad_width]
    widths = widths if isinstance(widths[0], tuple | list) else [widths]
    widths = [(*own, *own)[:2] for own in widths] * (array.ndim if len(widths) == 1 else 1)
    sides = [(int(b), n, int(a)) for (b, a), n in zip(widths, array.shape, strict=True)]
    for before, length, after in sides:
        if min(before, after) < 0 or (mode != "constant" and max(before, after) >= length):
            raise
    out = np.empty([_sum(own) for own in sides], array.dtype)
    out[tuple([slice(before, before + length) for before, length, _ in sides])] = array
    for axis, (before, length, after) in enumerate(sides):
        line = np.moveaxis(out, axis, 0)
        ends = (
            (constant_values,) * 2
            if mode == "constant"
            else _padding_source(mode, line, before, length, after)
        )
        line[:before] = (
            ends[0]
            if mode != "constant" or np.ndim(ends[0]) == 0
            else unsupported("it pads with several values")
        )
        line[before + length :] = ends[1]
    return out


@defines(np.diff)
def _diff(a, n=1, axis=-1):
    a = np.asarray(a)
    axis, subtract = (
        normalize_axis_index(known(axis), a.ndim),
        np.not_equal if a.dtype == bool else np.subtract,
    )
    for _ in range(known(n)):
        a = subtract(a[_at(axis, slice(1, None))], a[_at(axis, slice(-1))])
    return a


@defines(np.gradient)
def _gradient(f, *spacings, axis=None):
    f, axes = _as_floats(f), _axes(f, axis)
    spacings, results = (
        spacings * (len(axes) if len(spacings) == 1 else 1) or (1.0,) * len(axes),
        [],
    )
    for own, step in zip(axes, spacings, strict=True):
        if np.ndim(step):
            return unsupported("np.gradient has uneven spacing")
        line = np.moveaxis(f, own, 0)
        out = np.moveaxis(result := np.empty_like(f), own, 0)
        out[1:-1] = (line[2:] - line[:-2]) / (2.0 * step)
        out[:1], out[-1:] = (line[1:2] - line[:1]) / step, (line[-1:] - line[-2:-1]) / step
        results = [*results, result]
    if min([f.shape[own] for own in axes] * 2) < 2:
        raise ValueError("np.gradient needs two elements along each axis")
    return results[0] if len(results) == 1 else tuple(results)


# Views


@defines(np.ndarray.reshape)
def _reshape(a, *shape, order="C"):
    return np.reshape(a, shape[0] if len(shape) == 1 else shape, order)


@defines(np.ndarray.transpose)
def _transpose(a, *axes):
    return np.transpose(
        a, axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None
    )


@defines(np.ravel)
def _ravel(a):
    return np.reshape(a, -1)


@defines(np.ndarray.flatten)
def _flatten(a):
    return a.copy().reshape(-1)


@defines(np.moveaxis)
def _moveaxis(a, source, destination):
    source, destination = (
        normalize_axis_index(known(source), a.ndim),
        normalize_axis_index(known(destination), a.ndim),
    )
    others = [axis for axis in range(a.ndim) if axis != source]
    return np.transpose(a, [*others[:destination], source, *others[destination:]])


@defines(np.swapaxes)
def _swapaxes(a, axis1, axis2):
    axes = [*range(a.ndim)]
    axes[known(axis1)], axes[known(axis2)] = axes[known(axis2)], axes[known(axis1)]
    return np.transpose(a, axes)


@defines(np.matrix_transpose)
def _matrix_transpose(x):
    return np.swapaxes(x, -1, -2)


@defines(np.expand_dims)
def _expand_dims(a, axis):
    a = np.asarray(a)
    rank = a.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new = normalize_axis_tuple(axis, rank)
    return a[(*[None if own in new else ALL for own in range(rank)], ...)]


@defines(np.squeeze)
def _squeeze(a, axis=None):
    gone = [own for own in _axes(a, axis) if known(min(a.shape[own], 2)) == 1]
    if axis is not None and len(gone) != len(_axes(a, axis)):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return a[(*[0 if own in gone else ALL for own in range(a.ndim)], ...)]


@defines(np.atleast_1d)
def _atleast_1d(a):
    return np.asarray(a) if np.ndim(a) else np.reshape(a, 1)


@defines(np.atleast_2d)
def _atleast_2d(a):
    return np.asarray(a) if np.ndim(a) > 1 else np.atleast_1d(a)[None]


@defines(np.flip)
def _flip(m, axis=None):
    return m[
        tuple([slice(None, None, -1) if own in _axes(m, axis) else ALL for own in range(m.ndim)])
    ]


@defines(np.flipud)
def _flipud(m):
    return np.flip(m, 0)


@defines(np.fliplr)
def _fliplr(m):
    return np.flip(m, 1)
