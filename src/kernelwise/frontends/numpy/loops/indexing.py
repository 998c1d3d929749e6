"""NumPy's indexing of a routine's arrays, for reading and for assignment."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.nest.emit import GATHER
from kernelwise.core.arrays.dtypes import boolean, int64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.frontends.numpy.loops import (
    assignments,
    elementwise,
    fusion,
    integers,
    memory,
    shapes,
)
from kernelwise.frontends.numpy.loops.builder import Failure, RoutineBuilder
from kernelwise.frontends.numpy.loops.elementwise import apply, as_int
from kernelwise.frontends.numpy.loops.integers import Integer, emit, is_at_least, is_less
from kernelwise.frontends.numpy.loops.nest_plans import Shares
from kernelwise.frontends.numpy.loops.reductions import any_of, count_shares, reduction
from kernelwise.frontends.numpy.loops.values import (
    Affine,
    Array,
    Either,
    Map,
    Selection,
    along,
    dtype_of,
    is_number,
    leaves,
    same_axes,
    view,
)
from kernelwise.frontends.numpy.python.outside import Unsupported

_SHARED_COUNTS = 16384  # From so many positions on, threads count into totals of their own.
_MASK_MISMATCH = Failure(
    IndexError,
    "boolean index did not match indexed array: the axis has size {} but the index has {}",
)


def position(k: RoutineBuilder, at: Integer, extent: Integer, axis: int) -> Integer:
    """The checked position of an index, which counts from the end if it is negative."""

    def make() -> Integer:
        wrapped = integers.select(k, is_less(k, at, 0), at + extent, at)
        failure = Failure(IndexError, f"index {{}} is out of bounds for axis {axis} with size {{}}")
        if not (is_at_least(wrapped, 0) and is_at_least(extent - 1, wrapped)):
            outside = integers.value_of(k, wrapped).bits >= integers.value_of(k, extent).bits
            k.fail_if(outside, failure, emit(k, at), emit(k, extent))
        return wrapped

    return k.once(("position", at, extent), make)


def trips(k: RoutineBuilder, distance: Integer, step: Integer) -> Integer:
    """How many positive steps lie within a distance. It is negative if the distance is."""
    return distance if step == 1 else integers.floor_divide(k, distance + step - 1, step)


def _sliced(k: RoutineBuilder, item: slice, extent: Integer) -> tuple[Integer, Integer, Integer]:
    """The start, the step and the length."""
    step = 1 if item.step is None else as_int(k, item.step)
    is_forward = not is_at_least(-1, step)
    if is_forward:
        k.retry_if(is_less(k, step, 1))
        step = integers.maximum(k, step, 1)
    low, high = (0, extent) if is_forward else (-1, extent - 1)

    def bound(given: Any, default: Integer) -> Integer:
        def make() -> Integer:
            if is_at_least(at, 0):
                return integers.minimum(k, at, high)
            from_end = integers.maximum(k, at + extent, low)
            if is_at_least(-1, at):
                return from_end
            is_negative = k.as_condition(is_less(k, at, 0))
            from_start = integers.value_of(k, integers.minimum(k, at, high))
            chosen = k.where(is_negative, emit(k, from_end), from_start)
            most = integers.bounds(high)[1]
            return integers.atom(chosen, low, most, integers.typical(at), highs=[(high,)])

        return (
            default if given is None else k.once(("bound", at := as_int(k, given), low, high), make)
        )

    start, stop = map(bound, (item.start, item.stop), (low, high) if is_forward else (high, low))
    count = trips(k, stop - start, step) if is_forward else trips(k, start - stop, -step)
    return start, step, integers.maximum(k, count, 0)


class _Indexed(NamedTuple):
    shape: list[Integer]
    axes: list[Affine]  # An axis that an array indexes stays at 0.
    arrays: dict[int, Array]  # by the axis that each indexes
    place: int  # of the axes that those arrays give


def _items(k: RoutineBuilder, array: Array, key: Any) -> list[Any]:
    """One item for each axis, with the Nones between them."""
    items = list[Any]()
    for item in key if type(key) is tuple else [key]:
        if hasattr(item, "range_arguments"):
            start, _, step = item.range_arguments
            item = shapes.positions(k, item.length(k), start, step)
        elif isinstance(item, list | tuple | range):
            item = shapes.as_array(k, item, None if len(item) else int64)
        is_array = isinstance(item, Array) and item.ndim
        if not is_array and any(
            (is_number(x) or isinstance(x, Array)) and dtype_of(x) == boolean
            for x in ([*leaves(item)] if isinstance(item, Either) else [item])
        ):
            raise Unsupported("it indexes with a bool")
        items.append(item)
    used = sum(
        x.ndim if isinstance(x, Array) and x.dtype == boolean else x is not None and x is not ...
        for x in items
    )
    if used > array.ndim or sum(x is ... for x in items) > 1:
        raise Unsupported("an index has too many parts")
    at = next((n for n, x in enumerate(items) if x is ...), len(items))
    return [*items[:at], *[slice(None)] * (array.ndim - used), ..., *items[at + 1 :]]


def _parse(k: RoutineBuilder, array: Array, items: list[Any]) -> _Indexed:
    shape, picks, arrays, places = list[Integer](), list[Any](), dict[int, Array](), set[Any]()
    gaps = 0
    for item in items:
        axis = len(picks)
        if item is None or item is ...:
            shape += [1] * (item is None)
            gaps += 1
        elif isinstance(item, slice):
            start, step, length = _sliced(k, item, array.shape[axis])
            picks.append((len(shape), start, step))
            shape.append(length)
        elif isinstance(item, Array) and item.ndim:
            for own in (
                _true_positions(k, item, array.shape[axis:])
                if item.dtype == boolean
                else [_checked(k, item, array.shape[axis], axis)]
            ):
                arrays[len(picks)] = own
                picks.append((None, 0, 0))
            places.add((len(shape), gaps))
        else:
            picks.append((None, position(k, as_int(k, item), array.shape[axis], axis), 0))
            places.add((len(shape), gaps))
    index = [along(axis, len(shape), start, step) for axis, start, step in picks]
    return _Indexed(shape, index, arrays, places.pop()[0] if len(places) == 1 else 0)


def _checked(k: RoutineBuilder, indices: Array, extent: Integer, axis: int) -> Array:
    """The positions that an array of indices stands for."""
    if indices.dtype.kind not in "iu":
        raise Unsupported(f"it indexes with an array of {indices.dtype}")

    def check() -> None:
        k.later.append(at)
        sides = apply(k, "less", at, -extent), apply(k, "greater_equal", at, extent)
        failure = Failure(IndexError, f"an index is out of bounds for axis {axis} with size {{}}")
        k.fail_if(any_of(k, apply(k, "bitwise_or", *sides)), failure, emit(k, extent))
        k.later.pop()

    at = elementwise.cast(k, indices, int64)
    _derived(k, indices, ("checked", extent), check)
    if indices.dtype.kind == "u":
        return fusion.copy_of(k, at)
    return apply(k, "where", apply(k, "less", at, 0), apply(k, "add", at, extent), at)  # type: ignore[no-any-return]


def _derived(k: RoutineBuilder, array: Array, name: Any, make: Any) -> Any:
    """It is made once, for as long as the array cannot have changed."""
    if (name, k.writes) not in array.derived:
        made = make()
        array.derived = {key: x for key, x in array.derived.items() if key[-1] == k.writes}
        array.derived[name, k.writes] = made
    return array.derived[name, k.writes]


def count_true(k: RoutineBuilder, mask: Array) -> Integer:
    def make() -> Integer:
        size, total = integers.product(mask.shape), reduction("add", k, mask).value
        guess = integers.typical(size) // 2
        return integers.atom(total, 0, integers.LARGEST_EXTENT, guess, highs=[(size,)])

    return _derived(k, mask, "count", make)  # type: ignore[no-any-return]


def flat_nonzero(k: RoutineBuilder, mask: Array) -> Array:
    """It stores every position and moves on only past the true ones, and so has no branch."""
    flat = shapes.reshape(k, mask, -1)
    (start, (stride,)), count = fusion.give_memory(k, flat).place, count_true(k, mask)
    found = memory.empty(k, int64, (count + 1,))
    flags, out = (integers.pointer(k, x) for x in (start, found.node.place.origin))
    length, step, done = emit(k, flat.shape[0]), emit(k, stride), k.variable(0)
    for at in k.range(length):
        out.view(int64).store(done.value, at)
        done.value += flags.view(boolean).scalar(at * step).convert(int64)
    elementwise.spend(k, flat.shape, int64)
    return shapes.part(k, found, 0, 0, count)


def nonzero(k: RoutineBuilder, mask: Array) -> tuple[Array, ...]:
    rest, found = flat_nonzero(k, mask), list[Array]()
    for extent in mask.shape[:0:-1]:
        found.append(apply(k, "remainder", rest, extent))
        rest = apply(k, "floor_divide", rest, extent)
    return rest, *found[::-1]


def _true_positions(k: RoutineBuilder, mask: Array, extents: Any) -> list[Array]:
    for extent, own in zip(extents, mask.shape, strict=False):
        elementwise.require_equal(k, extent, own, _MASK_MISMATCH)
    return [*nonzero(k, mask)]


def _scattered(k: RoutineBuilder, array: Array, indexed: _Indexed) -> tuple[Array, Array]:
    """The elements at index 0 of the axes that arrays index, and the offsets from there."""
    strides = fusion.give_memory(k, array).place.strides
    terms = (apply(k, "multiply", own, strides[axis]) for axis, own in indexed.arrays.items())
    offsets = reduce(partial(apply, k, "add"), terms)
    at, rank = indexed.place, len(indexed.shape) + offsets.ndim
    shape = [*indexed.shape[:at], *offsets.shape, *indexed.shape[at:]]
    moved = [along(axis + offsets.ndim * (axis >= at), rank) for axis in range(len(indexed.shape))]
    start = view(k, array, shape, [own.through(moved, rank) for own in indexed.axes])
    return start, fusion.copy_of(
        k, view(k, offsets, shape, same_axes(rank)[at : at + offsets.ndim])
    )


def _gather(start: Array, offsets: Array) -> Map:
    expr = Expr(GATHER, start.dtype, (Expr.input(0, start.dtype), Expr.input(1, int64)))
    return Map(expr, [fusion.as_use(start), fusion.as_use(offsets)], "C")


def _leading_mask(k: RoutineBuilder, array: Array, items: list[Any]) -> Array | None:
    mask, *others = items
    is_whole = all(
        x is ... or (isinstance(x, slice) and x.start is x.stop is x.step is None) for x in others
    )
    if not (isinstance(mask, Array) and mask.dtype == boolean and is_whole):
        return None
    for extent, own in zip(array.shape, mask.shape, strict=False):
        elementwise.require_equal(k, extent, own, _MASK_MISMATCH)
    return mask


def _by_mask(k: RoutineBuilder, array: Array, mask: Array) -> tuple[Array, Array]:
    """As `_scattered`. Dense axes need no position along each."""
    strides, found = fusion.give_memory(k, array).place.strides, mask.ndim
    if not all(strides[n] == strides[n + 1] * array.shape[n + 1] for n in range(found - 1)):
        return _scattered(k, array, _parse(k, array, _items(k, array, mask)))
    rank = array.ndim - found
    index = [*[along(None, rank)] * found, *same_axes(rank)]
    flat = _derived(k, mask, "positions", lambda: flat_nonzero(k, mask))
    return _scattered(k, array, _Indexed([*array.shape[found:]], index, {found - 1: flat}, 0))


def _selection(k: RoutineBuilder, mask: Array, full: Array) -> Array:
    def mask_for(array: Array) -> Array:
        return view(k, mask, array.shape, same_axes(array.ndim)[: mask.ndim])

    def compress() -> Map:
        return _gather(*_by_mask(k, full, mask))

    # A copy keeps the values, if the array itself comes to stand for others.
    full = full if full.has_memory else fusion.copy_of(k, full)
    node = Selection(
        full, mask, partial(count_true, k, mask), compress, mask_for, partial(_selection, k, mask)
    )
    return Array(k, full.dtype, (None, *full.shape[mask.ndim :]), node)  # type: ignore[arg-type]


def _is_element(key: Any, indexed: _Indexed) -> bool:
    has_ellipsis = any(x is ... for x in (key if type(key) is tuple else [key]))
    return not (indexed.shape or indexed.arrays or has_ellipsis)


def _address(k: RoutineBuilder, array: Array, indexed: _Indexed) -> Integer:
    return fusion.give_memory(k, array).place.through(indexed.axes, 0).origin


def get(k: RoutineBuilder, array: Array, key: Any) -> Any:
    items = _items(k, array, key)
    if (mask := _leading_mask(k, array, items)) is not None:
        elementwise.spend(k, array.shape, array.dtype, 16)
        return _selection(k, mask, array)
    indexed = _parse(k, array, items)
    if _is_element(key, indexed):
        return memory.load(k, array.dtype, _address(k, array, indexed))
    if not indexed.arrays:
        found = view(k, array, indexed.shape, indexed.axes)
        return fusion.copy_of(k, found) if any(isinstance(x, Array) for x in items) else found
    start, offsets = _scattered(k, array, indexed)
    elementwise.spend(k, start.shape, array.dtype, 8)
    return Array(k, array.dtype, start.shape, _gather(start, offsets))


def _put_by_mask(k: RoutineBuilder, array: Array, mask: Array, value: Any) -> None:
    spent = [value] if isinstance(value, Array) else []
    selected: Any = getattr(value, "node", None)
    is_same = (
        type(selected) is Selection and selected.mask is mask and selected.full.ndim == array.ndim
    )
    if is_same or getattr(value, "ndim", 0) <= array.ndim - mask.ndim:
        whole = view(k, mask, array.shape, same_axes(array.ndim)[: mask.ndim])
        elementwise.spend(k, array.shape, array.dtype, 16)
        assignments.assign(k, array, selected.full if is_same else value, whole, spent)
    elif mask.ndim == array.ndim and value.ndim > 1:
        raise Unsupported("it assigns an array of several axes through a mask")
    else:
        assignments.scatter(k, *_by_mask(k, array, mask), value)


def put(k: RoutineBuilder, array: Array, key: Any, value: Any, row: str = "") -> None:
    """`array[key] = value`. With a row, it is that ufunc's `at`."""
    if isinstance(value, list | tuple | range):
        value = shapes.as_array(k, value, array.dtype)
    items = _items(k, array, key)
    if not row and (mask := _leading_mask(k, array, items)) is not None:
        return _put_by_mask(k, array, mask, value)
    indexed = _parse(k, array, items)
    if indexed.arrays:
        return assignments.scatter(k, *_scattered(k, array, indexed), value, row)
    if row:
        value = apply(k, row, get(k, array, key), value)
    if _is_element(key, indexed):
        return assignments.assign_element(k, array, _address(k, array, indexed), value)
    while isinstance(value, Array) and value.ndim > len(indexed.shape) and value.shape[0] == 1:
        value = shapes.row(k, value, 0)
    is_whole = (tuple(indexed.shape), tuple(indexed.axes)) == (array.shape, same_axes(array.ndim))
    return assignments.assign(
        k, array if is_whole else view(k, array, indexed.shape, indexed.axes), value
    )


def totals_at(k: RoutineBuilder, positions: Array, values: Any, length: Any, dtype: Any) -> Array:
    """As `np.bincount`, for positions that are known to lie within the length."""
    dtype, length = np.dtype(dtype), integers.maximum(k, as_int(k, length), 0)
    is_long = integers.typical(positions.shape[0]) >= _SHARED_COUNTS
    shares = count_shares(k, positions.shape[0], length) if is_long else 1
    totals = elementwise.broadcast_to(k, dtype.type(0), (shares, length))
    pitch = fusion.give_memory(k, totals).place.strides[0]
    indexed = _Indexed([], [along(None, 0)] * 2, {1: elementwise.cast(k, positions, int64)}, 0)
    own = Shares(shares, pitch) if is_long else None
    assignments.scatter(k, *_scattered(k, totals, indexed), values, "add", own)
    return reduction("add", k, totals, 0) if is_long else shapes.row(k, totals, 0)
