"""Functions that copy, join, repeat, shift or pad."""

import builtins
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from kernelwise.frontends.numpy.loops.definitions.common import (
    ALL,
    along,
    as_floats,
    axes_of,
    defines,
    diagonal_view,
    known,
    on_axis,
    order_of,
    positions,
    restored,
    short_roll,
    unsupported,
)


@defines(np.copy)
def _copy(a: Any, order: Any = "K") -> Any:
    return np.array(a, order=order)


@defines(np.ndarray.copy)
def _copy_method(a: Any, order: Any = "C") -> Any:
    return np.array(a, order=order) if isinstance(a, np.ndarray) else a


@defines(np.ascontiguousarray)
def _ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return np.asarray(np.atleast_1d(a), dtype, "C")


@defines(np.ndarray.fill)
def _fill(a: Any, value: Any) -> None:
    a[...] = value


@defines(np.copyto)
def _copyto(dst: Any, src: Any, *, where: Any = True) -> Any:
    if not np.can_cast(np.result_type(dst, src), dst.dtype, "same_kind"):
        return unsupported("np.copyto cannot cast this")
    dst[...] = src if where is True else np.where(where, np.asarray(src, dst.dtype), dst)
    return None


@defines(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if np.ndim(val):
        unsupported("it fills a diagonal from an array")
    diagonal_view(a)[:] = val


@defines(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    indices = np.asarray(indices)
    indices = indices.astype(np.intp) if indices.dtype == bool else indices
    found = (
        np.reshape(a, -1)[indices]
        if axis is None
        else a[on_axis(normalize_axis_index(known(axis), a.ndim), indices)]
    )
    return found.copy()


@defines(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    axis = normalize_axis_index(known(axis), arr.ndim)
    every = [along(positions(n), own, arr.ndim) for own, n in enumerate(arr.shape)]
    return arr[(*every[:axis], indices, *every[axis + 1 :])]


@defines(np.stack)
def _stack(arrays: Any, axis: Any = 0) -> Any:
    return np.concatenate([np.expand_dims(a, axis) for a in arrays], axis)


@defines(np.vstack)
def _vstack(tup: Any) -> Any:
    return np.concatenate([np.atleast_2d(a) for a in tup])


@defines(np.hstack)
def _hstack(tup: Any) -> Any:
    arrays = [np.atleast_1d(a) for a in tup]
    return np.concatenate(arrays, min(1, arrays[0].ndim - 1))


@defines(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return np.concatenate([a if np.ndim(a) > 1 else np.atleast_2d(a).T for a in tup], 1)


@defines(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate([arr, values], axis)


@defines(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    A, reps = np.asarray(A), tuple(reps) if isinstance(reps, tuple | list) else (reps,)
    A, reps = A[(*[None] * (len(reps) - A.ndim), ...)], (1,) * (A.ndim - len(reps)) + reps
    pairs = [*zip(reps, A.shape, strict=True)]
    spread = np.broadcast_to(A[(None, ALL) * A.ndim], [n for pair in pairs for n in pair])
    return spread.copy().reshape([count * n for count, n in pairs])


def _repeated_positions(counts: Any) -> Any:
    if np.any(counts < 0):
        raise ValueError("repeats may not contain negative values.")
    found, end = np.empty(np.sum(counts), np.intp), 0
    for position, count in enumerate(counts):
        found[end : end + int(count)] = position
        end += int(count)
    return found


@defines(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a = np.reshape(a, -1) if axis is None else np.asarray(a)
    axis = normalize_axis_index(0 if axis is None else known(axis), a.ndim)
    if np.ndim(repeats):
        return a[on_axis(axis, _repeated_positions(np.broadcast_to(repeats, a.shape[axis])))]
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    spread = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, length, repeats, *after))
    return spread.copy().reshape((*before, length * repeats, *after))


@defines(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = np.asarray(a)
    if axis is None:
        return np.roll(a.reshape(-1), shift, 0).reshape(a.shape)
    given, axes = [tuple(x) if isinstance(x, tuple | list) else (x,) for x in (shift, axis)]
    given, axes = (
        given * (len(axes) if len(given) == 1 else 1),
        axes * (len(given) if len(axes) == 1 else 1),
    )
    pairs = [
        (n, normalize_axis_index(known(own), a.ndim)) for n, own in zip(given, axes, strict=True)
    ]
    if order := order_of(a):
        moved = [order.index(own) for _, own in pairs]
        return restored(np.roll(a.transpose(order), given, moved), order)
    result = short_roll(
        a, [builtins.sum([n for n, own in pairs if own == each]) for each in range(a.ndim)]
    )
    if result is not None:
        return result
    for n, own in pairs:
        cut = -int(n) % max(1, a.shape[own])
        result = np.empty_like(a)
        result[on_axis(own, slice(a.shape[own] - cut))] = a[on_axis(own, slice(cut, None))]
        result[on_axis(own, slice(a.shape[own] - cut, None))] = a[on_axis(own, slice(cut))]
        a = result
    return a


def _padding_source(mode: str, line: Any, before: int, length: int, after: int) -> Any:
    """What goes before and after the middle of a line, which lies along the first axis."""
    middle = line[before : before + length]
    if mode == "edge":
        return middle[:1], middle[-1:]
    if mode == "wrap":
        return middle[length - before :], middle[:after]
    skipped = {"reflect": 1, "symmetric": 0}[mode]
    return middle[skipped : before + skipped][::-1], middle[::-1][skipped : after + skipped]


@defines(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if np.ndim(constant_values):
        return unsupported("it pads with several values")
    array = np.asarray(array)
    widths = [pad_width] if not isinstance(pad_width, tuple | list) else [*pad_width]
    widths = widths if isinstance(widths[0], tuple | list) else [widths]
    widths = [(*own, *own)[:2] for own in widths] * (array.ndim if len(widths) == 1 else 1)
    sides = [(int(b), n, int(a)) for (b, a), n in zip(widths, array.shape, strict=True)]
    for before, length, after in sides:
        if min(before, after) < 0 or (mode != "constant" and max(before, after) >= length):
            raise
    out = np.empty([builtins.sum(own) for own in sides], array.dtype)
    out[tuple([slice(before, before + length) for before, length, _ in sides])] = array
    for axis, (before, length, after) in enumerate(sides):
        line = np.moveaxis(out, axis, 0)
        ends = constant_values, constant_values
        if mode != "constant":
            ends = _padding_source(mode, line, before, length, after)
        line[:before] = ends[0]
        line[before + length :] = ends[1]
    return out


@defines(np.diff)
def _diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    a = np.asarray(a)
    axis = normalize_axis_index(known(axis), a.ndim)
    subtract = np.not_equal if a.dtype == bool else np.subtract
    if known(n) and not (prepend is None and append is None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        given = [x for x in (prepend, a, append) if x is not None]
        a = np.concatenate([x if np.ndim(x) else np.broadcast_to(x, edge) for x in given], axis)
    for _ in range(known(n)):
        a = subtract(a[on_axis(axis, slice(1, None))], a[on_axis(axis, slice(-1))])
    return a


@defines(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f, axes = as_floats(f), axes_of(f, axis)
    spacings = spacings * (len(axes) if len(spacings) == 1 else 1) or (1.0,) * len(axes)
    results: Any = []
    for own, step in zip(axes, spacings, strict=True):
        if np.ndim(step):
            return unsupported("np.gradient has uneven spacing")
        line = np.moveaxis(f, own, 0)
        out = np.moveaxis(result := np.empty_like(f), own, 0)
        out[1:-1] = (line[2:] - line[:-2]) / (2.0 * step)
        out[:1], out[-1:] = (line[1:2] - line[:1]) / step, (line[-1:] - line[-2:-1]) / step
        results = [*results, result]
    if builtins.min([f.shape[own] for own in axes]) < 2:
        raise ValueError("np.gradient needs two elements along each axis")
    return results[0] if len(results) == 1 else tuple(results)
