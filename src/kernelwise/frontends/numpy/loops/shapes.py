"""Views of a routine's arrays, and new arrays."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from kernelwise.codegen.maths.complex_numbers import part_dtype, parts
from kernelwise.core.arrays.dtypes import float64
from kernelwise.frontends.numpy.loops import assignments, elementwise, fusion, integers, memory
from kernelwise.frontends.numpy.loops.builder import Failure, RoutineBuilder
from kernelwise.frontends.numpy.loops.elementwise import as_int, broadcast_to
from kernelwise.frontends.numpy.loops.integers import Integer, product
from kernelwise.frontends.numpy.loops.joins import branches, by_cases
from kernelwise.frontends.numpy.loops.values import (
    Affine,
    Array,
    Either,
    Map,
    Memory,
    Number,
    Ramp,
    Shape,
    along,
    dtype_of,
    has_loops,
    is_number,
    is_python_number,
    leaves,
    same_axes,
    view,
)
from kernelwise.frontends.numpy.python.outside import Unsupported

_MOST_LISTED = 256  # elements of an array that is written out
_HALO = 2  # the longest shift that is a view of one wrapped copy


def known_dtype(dtype: Any) -> np.dtype:
    found: np.dtype = np.dtype(dtype)
    if not has_loops(found):
        raise Unsupported(f"there are no loops on {found}")
    return found


def as_shape(k: RoutineBuilder, shape: Any) -> Shape:
    extents = tuple(as_int(k, n) for n in (shape if isinstance(shape, tuple | list) else [shape]))
    for extent in extents:
        k.fail_if(
            integers.is_less(k, extent, 0),
            Failure(ValueError, "negative dimensions are not allowed"),
        )
    return tuple(integers.maximum(k, extent, 0) for extent in extents)


def _order(order: Any, rank: int) -> Sequence[int]:
    if order not in ("C", "F"):
        raise Unsupported(f"it asks for the order {order!r}")
    return range(rank)[:: 1 if order == "C" else -1]


def empty(k: RoutineBuilder, shape: Any, dtype: Any = None, order: str = "C") -> Array:
    shape = as_shape(k, shape)
    return memory.empty(k, known_dtype(dtype), shape, _order(order, len(shape)))


def full(
    k: RoutineBuilder, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C"
) -> Array:
    value = fill_value if is_number(fill_value) else as_array(k, fill_value)
    value = (
        elementwise.cast(k, value, known_dtype(dtype_of(value) if dtype is None else dtype))
        if not isinstance(value, int | float)
        else np.full((), value, dtype)[()]
    )
    axes = _order(order, len(shape := as_shape(k, shape)))
    result = fusion.copy_of(k, transpose(k, broadcast_to(k, value, shape), axes), "C")
    return result if order == "C" else transpose(k, result, axes)


def order_of(k: RoutineBuilder, arrays: Sequence[Array]) -> tuple[int, ...]:
    """The order in memory of a new array like these. It is empty for C's."""
    places = [x.node.place for x in arrays if x.has_memory]
    k.observed += (root for x in arrays if x.has_memory and x.ndim > 1 for root in x.node.roots)
    return (*fusion.memory_order(arrays[0].shape, places),) if len(places) == len(arrays) else ()


def like(k: RoutineBuilder, a: Array, dtype: Any, shape: Any, value: Any = None) -> Array:
    """As `np.full_like`, or with no value as `np.empty_like`."""
    dtype = known_dtype(a.dtype if dtype is None else dtype)
    order = order_of(k, [a]) if shape is None else ()
    if value is not None and not order:
        return full(k, a.shape if shape is None else shape, value, dtype)
    result = memory.empty(k, dtype, a.shape if shape is None else as_shape(k, shape), order)
    if value is not None:
        assignments.assign(k, result, full(k, a.shape, value, dtype))
    return result


def positions(k: RoutineBuilder, count: Any, start: Any = 0, step: Any = 1) -> Array:
    place = Affine(as_int(k, start), (as_int(k, step),))
    return fusion.ramp(k, (integers.maximum(k, as_int(k, count), 0),), place)


def as_array(k: RoutineBuilder, value: Any, dtype: Any = None) -> Array:
    """As `np.asarray`."""
    if isinstance(value, range):
        return as_array(k, positions(k, len(value), value.start, value.step), dtype)
    if isinstance(value, Either):
        return by_cases(k, lambda x: as_array(k, x, dtype), value)  # type: ignore[no-any-return]
    if isinstance(value, Array):
        return value if dtype is None else elementwise.cast(k, value, known_dtype(dtype))
    found = [*leaves(value)]
    if len(found) > _MOST_LISTED or not all(is_number(x) or isinstance(x, Array) for x in found):
        raise Unsupported("it makes an array of a long list, or of values that are no numbers")
    dtypes = [np.asarray(x).dtype if type(x) is int else dtype_of(x) for x in found]
    dtype = known_dtype(np.result_type(*dtypes or [float64]) if dtype is None else dtype)
    if not isinstance(value, list | tuple):
        return broadcast_to(k, elementwise.as_element(k, value, dtype), ())

    def shape_of(item: Any) -> Shape:
        if not isinstance(item, list | tuple):
            return item.shape if isinstance(item, Array) else ()
        first, *others = [*map(shape_of, item)] or [()]
        for other in others:
            for a, b in zip(first, other, strict=True):
                elementwise.require_equal(
                    k, a, b, Failure(ValueError, "a list has rows of {} and {} items")
                )
        return len(item), *first

    def fill(target: Array, item: Any) -> None:
        if isinstance(item, list | tuple):
            for at, inner in enumerate(item):
                fill(row(k, target, at), inner)
        elif target.ndim:
            assignments.assign(k, target, item)
        else:
            assignments.assign_element(k, target, target.node.place.origin, item)

    fill(result := memory.empty(k, dtype, shape_of(value)), value)
    return result


def row(k: RoutineBuilder, array: Array, at: Integer) -> Array:
    rank = array.ndim - 1
    return view(k, array, array.shape[1:], [along(None, rank, at), *same_axes(rank)])


def part(k: RoutineBuilder, array: Array, axis: int, start: Integer, length: Integer) -> Array:
    index, shape = [*same_axes(array.ndim)], [*array.shape]
    index[axis], shape[axis] = along(axis, array.ndim, start), length
    return view(k, array, shape, index)


def transpose(k: RoutineBuilder, a: Array, axes: Any = None) -> Array:
    axes = (
        range(a.ndim)[::-1]
        if axes is None
        else np.lib.array_utils.normalize_axis_tuple(tuple(axes), a.ndim)
    )
    index = [along(axes.index(axis), a.ndim) for axis in range(a.ndim)]
    return view(k, a, [a.shape[axis] for axis in axes], index)


def _requested(k: RoutineBuilder, size: Integer, shape: Any) -> Shape:
    extents = [as_int(k, n) for n in (shape if isinstance(shape, tuple | list) else [shape])]
    failure = Failure(ValueError, "cannot reshape array of size {} into a shape of size {}")
    for extent in extents:
        k.retry_if(extent != -1 and integers.is_less(k, extent, 0))
    if extents.count(-1) == 1:
        rest = product([n for n in extents if n != -1])
        k.fail_if(integers.is_less(k, rest, 1), failure, integers.emit(k, size), 0)
        extents[extents.index(-1)] = integers.floor_divide(k, size, rest)
    elementwise.require_equal(k, size, product(extents := [*as_shape(k, extents)]), failure)
    return tuple(extents)


def _evenly_spaced(
    k: RoutineBuilder,
    a: Array,
    axes: Sequence[int],
    step: Integer | None = None,
    is_exact: bool = True,
) -> Array:
    """The array where these axes make one of that step, as NumPy finds. Otherwise a copy.

    Unless it `is_exact`, NumPy may have a view where this has a copy, so nothing may write to it.
    """
    (origin, strides), roots, writeable = fusion.give_memory(k, a)
    if step is None:
        step = strides[axes[0]]
        for axis in axes[1:]:
            step = integers.select(k, integers.differs(k, a.shape[axis], 1), strides[axis], step)
    even, gaps = [*strides], []
    for axis in reversed(axes):
        is_long = integers.differs(k, a.shape[axis], 1)
        gaps.append(integers.both(is_long, integers.differs(k, strides[axis], step)))
        even[axis], step = step, step * a.shape[axis]

    def itself() -> Array:
        return Array(k, a.dtype, a.shape, Memory(Affine(origin, (*even,)), roots, writeable))

    def copy() -> Array:
        own = fusion.copy_of(k, a, "C")
        own.node = fusion.give_memory(k, own)._replace(writeable=is_exact or None)
        return own

    if isinstance(has_gaps := integers.either(*gaps), bool):
        return copy() if has_gaps else itself()
    return branches(k, [(has_gaps, copy), (None, itself)])  # type: ignore[no-any-return]


def contiguous(k: RoutineBuilder, a: Array) -> Array:
    """The array itself if it is in C's order with no gaps, and else such a copy."""
    if type(a.node) in (Map, Ramp) and a.ndim < 2:
        return a
    k.observed += fusion.give_memory(k, a).roots
    return a if memory.is_dense(a) else _evenly_spaced(k, a, range(a.ndim), a.dtype.itemsize)


def reshape(k: RoutineBuilder, a: Array, shape: Any, order: str = "C") -> Array:
    """Only the axes between those that stay as they are must lie together in memory."""
    if _order(order, 2)[0]:
        reverse = tuple(shape)[::-1] if isinstance(shape, tuple | list) else shape
        return transpose(k, reshape(k, transpose(k, a), reverse))
    new, rank = (shape := _requested(k, product(a.shape), shape)), len(shape)
    before, after = ([axis for axis, n in enumerate(own) if n != 1] for own in (a.shape, new))
    index = [along(None, rank)] * a.ndim
    for end in 0, -1:
        while (
            before
            and after
            and a.shape[before[end]] == new[after[end]]
            and (len(before) > 1 or len(after) == 1)
        ):
            index[before.pop(end)] = along(after.pop(end), rank)
    if len(before) > 1:
        (_, strides), roots, _ = fusion.give_memory(k, a)
        k.observed += roots
        if any(strides[x] != strides[y] * a.shape[y] for x, y in pairwise(before)):
            a = _evenly_spaced(k, a, before, is_exact=len(after) < 2)
    if before:
        steps = dict(
            zip(after, memory.dense_strides(tuple(new[axis] for axis in after), 1), strict=True)
        )
        index[before[-1]] = Affine(0, tuple(steps.get(axis, 0) for axis in range(rank)))
    return view(k, a, new, index)


def broadcast_view(k: RoutineBuilder, array: Any, shape: Any) -> Array:
    """As `np.broadcast_to`, which gives a view that is read-only."""
    array, shape = as_array(k, array), as_shape(k, shape)
    (use,) = broadcast_to(k, array, shape).node.args
    index = (
        Affine(0, (n,)).through([own], len(shape))
        for own, n in zip(use.axes, use.stretches, strict=True)
    )
    return view(k, array, shape, [*index], writeable=False)


def diagonal(k: RoutineBuilder, a: Array, offset: Any = 0, writeable: bool = False) -> Array:
    (rows, columns), offset = a.shape, as_int(k, offset)
    down, across = integers.maximum(k, -offset, 0), integers.maximum(k, offset, 0)
    length = integers.maximum(k, integers.minimum(k, rows - down, columns - across), 0)
    return view(k, a, [length], [along(0, 1, down), along(0, 1, across)], writeable)


def windows(k: RoutineBuilder, x: Array, window_shape: Any, axis: Any = None) -> Array:
    """As `sliding_window_view`."""
    lengths = as_shape(k, window_shape)
    axes = range(x.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    rank, shape = x.ndim + len(lengths), [*x.shape]
    index = [along(own, rank) for own in range(x.ndim)]
    for new, (own, length) in enumerate(zip(axes, lengths, strict=True), x.ndim):
        k.fail_if(
            integers.is_less(k, shape[own], length),
            Failure(ValueError, "window shape cannot be larger than input array shape"),
        )
        shape[own] = integers.maximum(k, shape[own] - length + 1, 0)
        index[own] = Affine(0, tuple(int(n in (own, new)) for n in range(rank)))
    return view(k, x, [*shape, *lengths], index, writeable=False)


def reinterpret(k: RoutineBuilder, a: Array, dtype: np.dtype, offset: int = 0) -> Array:
    (origin, strides), roots, writeable = fusion.give_memory(k, a)
    return Array(k, dtype, a.shape, Memory(Affine(origin + offset, strides), roots, writeable))


def complex_part(number: int, k: RoutineBuilder, val: Any) -> Any:
    """The real part, or with a `number` of 1 the imaginary one."""
    if (dtype := dtype_of(val)).kind != "c":
        if number and isinstance(val, Array):
            return broadcast_view(k, dtype.type(0), val.shape)
        zero = dtype.type(0).item() if is_python_number(val) else dtype.type(0)
        return zero if number else val
    own = part_dtype(dtype)
    if isinstance(val, Array):
        return reinterpret(k, val, own, number * own.itemsize)
    return Number(own, parts(val.value)[number], val.is_python)


def concatenate(k: RoutineBuilder, arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Array:
    if isinstance(arrays, Array) or dtype is not None:
        raise Unsupported("it concatenates the rows of an array, or into another dtype")
    given = [as_array(k, x) if axis is not None else reshape(k, as_array(k, x), -1) for x in arrays]
    axis = np.lib.array_utils.normalize_axis_index(axis or 0, given[0].ndim)
    shape = [*given[0].shape]
    failure = Failure(
        ValueError, "the arrays to concatenate have the extents {} and {} beside the axis"
    )
    for other in given[1:]:
        for at, (a, b) in enumerate(zip(shape, other.shape, strict=True)):
            if at != axis:
                elementwise.require_equal(k, a, b, failure)
    shape[axis], start = sum(x.shape[axis] for x in given), 0
    result = memory.empty(
        k, np.result_type(*(x.dtype for x in given)), tuple(shape), order_of(k, given)
    )
    while given:
        length = (first := given.pop(0)).shape[axis]
        own = view(k, first, [*shape[:axis], length, *shape[axis + 1 :]], same_axes(first.ndim))
        k.later.append(given)
        assignments.assign(k, part(k, result, axis, start, length), own, is_new=True)
        k.later.pop()
        start += length
    return result


def _with_halo(k: RoutineBuilder, a: Array, halos: Sequence[int]) -> Array:
    whole = memory.empty(k, a.dtype, tuple(n + 2 * h for n, h in zip(a.shape, halos, strict=True)))
    inner = view(k, whole, a.shape, [along(axis, a.ndim, h) for axis, h in enumerate(halos)])
    fusion.prepare(k, a.shape, [a])
    fusion.write(k, a, inner.node.place)
    for axis, (extent, halo) in enumerate(zip(a.shape, halos, strict=True)):
        for target, source in [(0, extent), (extent + halo, halo)] if halo else ():
            fusion.write(
                k, part(k, whole, axis, source, halo), part(k, whole, axis, target, halo).node.place
            )
    return whole


def short_roll(k: RoutineBuilder, a: Array, shifts: Sequence[Any]) -> Array | None:
    """A stencil's rolls all read one copy of the array, which wraps around. None for others."""
    halos = [_HALO * integers.is_at_least(n, 2 * _HALO + 1) for n in a.shape]
    if not all(type(n) is int and abs(n) <= halo for n, halo in zip(shifts, halos, strict=True)):
        return None
    whole, before = a.derived.get(("halo", k.writes), (None, halos))
    starts = [at - shift for at, shift in zip(before, shifts, strict=True)]
    if whole is None or not all(
        0 <= at <= 2 * halo for at, halo in zip(starts, halos, strict=True)
    ):
        whole = _with_halo(k, a, halos)
        a.derived = {("halo", k.writes): (whole, halos)}
        starts = [halo - shift for halo, shift in zip(halos, shifts, strict=True)]
    index = [along(axis, a.ndim, at) for axis, at in enumerate(starts)]
    result = fusion.copy_of(k, view(k, whole, a.shape, index))
    result.derived = {("halo", k.writes): (whole, starts)}
    elementwise.spend(k, a.shape, a.dtype, 8)
    return result
