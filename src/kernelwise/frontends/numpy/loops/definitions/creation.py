"""Ranges, grids and triangles."""

import math
from typing import Any

import numpy as np

from kernelwise.frontends.numpy.loops.definitions.common import (
    along,
    defines,
    diagonal_view,
    dtype_of,
    positions,
    unsupported,
)


@defines(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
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
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
) -> Any:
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
def _logspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0) -> Any:
    return np.power(base, np.linspace(start, stop, num, endpoint))


def _below(rows: Any, columns: Any) -> Any:
    """Each element's distance above the diagonal."""
    return positions(columns) - positions(rows)[:, None]


@defines(np.eye)
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return np.zeros((N, N if M is None else M), dtype) + (_below(N, N if M is None else M) == k)


@defines(np.identity)
def _identity(n: Any, dtype: Any = float) -> Any:
    return np.eye(n, dtype=dtype)


@defines(np.tri)
def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return np.zeros((N, N if M is None else M), dtype) + (_below(N, N if M is None else M) <= k)


@defines(np.tril)
def _tril(m: Any, k: Any = 0) -> Any:
    return np.where(_below(*(m.shape[:1] + m.shape)[-2:]) <= k, m, m.dtype.type(0))


@defines(np.triu)
def _triu(m: Any, k: Any = 0) -> Any:
    return np.where(_below(*(m.shape[:1] + m.shape)[-2:]) >= k, m, m.dtype.type(0))


@defines(np.diag)
def _diag(v: Any, k: Any = 0) -> Any:
    if np.ndim(v) == 2:
        return np.diagonal(v, k)
    (length,) = np.shape(v)
    out = np.zeros((length + abs(k), length + abs(k)), np.asarray(v).dtype)
    diagonal_view(out, k)[:] = v
    return out


@defines(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> Any:
    rank, axes = len(xi), [*range(len(xi))]
    if {"xy": True, "ij": False}[indexing] and rank > 1:
        axes = [1, 0, *axes[2:]]
    grids = [
        along(np.reshape(x, -1), axis, rank)[(None,) * axis]
        for x, axis in zip(xi, axes, strict=True)
    ]
    shape = [np.size(xi[axis]) for axis in axes]
    return tuple([np.array(x if sparse else np.broadcast_to(x, shape), order="C") for x in grids])


def _grid_axes(key: Any) -> Any:
    ranges = [
        np.arange(0 if x.start is None else x.start, x.stop, 1 if x.step is None else x.step)
        for x in key
    ]
    return [x.astype(np.result_type(*ranges)) for x in ranges]


def dense_grid(key: Any) -> Any:
    return np.stack(np.meshgrid(*_grid_axes(key), indexing="ij"))


def open_grid(key: Any) -> Any:
    return np.meshgrid(*_grid_axes(key), indexing="ij", sparse=True)


@defines(np.indices)
def _indices(dimensions: Any) -> Any:
    return dense_grid([slice(n) for n in dimensions])


@defines(np.fromfunction)
def _fromfunction(function: Any, shape: Any, *, dtype: Any = float) -> Any:
    return function(*np.meshgrid(*[np.arange(n).astype(dtype) for n in shape], indexing="ij"))
