"""Views, and the attributes of arrays."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from kernelwise.frontends.numpy.loops.definitions.common import (
    ALL,
    axes_of,
    defines,
    dtype_of,
    known,
)


@defines(np.ndarray.reshape)
def _reshape(a: Any, *shape: Any, order: Any = "C") -> Any:
    return np.reshape(a, shape[0] if len(shape) == 1 else shape, order)


@defines(np.ndarray.transpose)
def _transpose(a: Any, *axes: Any) -> Any:
    return np.transpose(
        a, axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None
    )


@defines(np.ravel)
def _ravel(a: Any) -> Any:
    return np.asarray(a, order="C").reshape(-1)


@defines(np.ndarray.flatten)
def _flatten(a: Any) -> Any:
    return a.copy().reshape(-1)


@defines(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    source = normalize_axis_index(known(source), a.ndim)
    destination = normalize_axis_index(known(destination), a.ndim)
    others = [axis for axis in range(a.ndim) if axis != source]
    return np.transpose(a, [*others[:destination], source, *others[destination:]])


@defines(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    axes = [*range(a.ndim)]
    axes[known(axis1)], axes[known(axis2)] = axes[known(axis2)], axes[known(axis1)]
    return np.transpose(a, axes)


@defines(np.matrix_transpose)
def _matrix_transpose(x: Any) -> Any:
    return np.swapaxes(x, -1, -2)


@defines(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Any:
    a = np.asarray(a)
    rank = a.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new = normalize_axis_tuple(axis, rank)
    return a[(*[None if own in new else ALL for own in range(rank)], ...)]


@defines(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Any:
    gone = [own for own in axes_of(a, axis) if known(min(a.shape[own], 2)) == 1]
    if axis is not None and len(gone) != len(axes_of(a, axis)):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return a[(*[0 if own in gone else ALL for own in range(a.ndim)], ...)]


@defines(np.atleast_1d)
def _atleast_1d(a: Any) -> Any:
    return np.asarray(a) if np.ndim(a) else np.reshape(a, 1)


@defines(np.atleast_2d)
def _atleast_2d(a: Any) -> Any:
    return np.asarray(a) if np.ndim(a) > 1 else np.atleast_1d(a)[None]


@defines(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    return m[
        tuple([slice(None, None, -1) if own in axes_of(m, axis) else ALL for own in range(m.ndim)])
    ]


@defines(np.flipud)
def _flipud(m: Any) -> Any:
    return np.flip(m, 0)


@defines(np.fliplr)
def _fliplr(m: Any) -> Any:
    return np.flip(m, 1)


def itemsize(a: Any) -> Any:
    return a.dtype.itemsize


def nbytes(a: Any) -> Any:
    return a.size * a.dtype.itemsize


def conjugate(a: Any) -> Any:
    """The method, unlike the function, leaves real numbers as they are."""
    if dtype_of(a).kind != "c":
        return a
    return complex(a.real, -a.imag) if type(a) is complex else np.conj(a)
