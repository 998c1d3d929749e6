"""Products of vectors and matrices."""

from typing import Any

import numpy as np

from kernelwise.frontends.numpy.loops.definitions.common import (
    defines,
    into,
    known,
    unsupported,
)


def outer(ufunc: Any, a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    return ufunc(a[(..., *[None] * b.ndim)], b)


@defines(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return outer(np.multiply, np.reshape(a, -1), np.reshape(b, -1))


@defines(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    if a.ndim == 0 or b.ndim == 0:
        return into(a * b, out)
    return into(np.tensordot(a, b, (-1, -min(2, b.ndim))), out)


@defines(np.inner)
def _inner(a: Any, b: Any) -> Any:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return np.asarray(a) * np.asarray(b)
    return np.tensordot(a, b, (-1, -1))


@defines(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    a = np.reshape(a, -1)
    return np.dot(np.conj(a) if a.dtype.kind == "c" else a, np.reshape(b, -1))


@defines(np.cross)
def _cross(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    if known(a.shape[-1]) != 3 or known(b.shape[-1]) != 3:
        return unsupported("it takes a cross product of vectors that have no three elements")
    pairs = (1, 2), (2, 0), (0, 1)
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], -1)


@defines(np.kron)
def _kron(a: Any, b: Any) -> Any:
    (m, n), (p, q) = a.shape, b.shape
    return (a[:, None, :, None] * b[None, :, None, :]).reshape(m * p, n * q)


@defines(np.trace)
def _trace(a: Any, offset: int = 0) -> Any:
    return np.sum(np.diagonal(a, offset))
