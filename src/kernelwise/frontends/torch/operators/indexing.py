"""Ops that pick or update elements at the indices that a tensor holds. All are checked."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.sizes import always_equal
from kernelwise.frontends.torch.operators.declare import (
    Types,
    as_dtype,
    axis_of,
    operator,
    require,
    row,
    with_axis,
)
from kernelwise.graph.ir import builder, composites, indexing
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import replace_axis

_REDUCTIONS = {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


def _from_the_start(indices: Value, extent: int) -> Value:
    """Only subscripts may count from the end. Other ops refuse a negative index."""
    indices = as_dtype(indices, dtypes.int64)
    return indexing.marked(indices, indexing.between(indices, 0, extent))


def _take(x: Value, axis: int, positions: Value) -> Value:
    """The positions are marked where they are out of bounds."""
    flat = reshape(positions, [prod(positions.shape)])
    require(not isinstance(flat, np.ndarray) or (flat >= 0).all(), "an index is out of bounds")
    return reshape(composites.take(x, axis, flat), replace_axis(x.shape, axis, *positions.shape))


@operator("embedding")
def embedding(types: Types, weight: Value, indices: Value, *for_training: Any) -> Value:
    return _take(weight, 0, _from_the_start(indices, weight.shape[0]))


@operator("index_select")
def index_select(types: Types, x: Value, dim: int, index: Value) -> Value:
    require(x.shape, "its tensor has no axes")
    return _take(x, axis_of(dim, x), _from_the_start(with_axis(index), x.shape[dim]))


def _offsets_along(x: Value, dim: int, index: Value) -> Value:
    axis = axis_of(dim, x)
    positions = _from_the_start(with_axis(index), x.shape[axis])
    return indexing.offsets_along_axis(x.shape, positions, axis)


@operator("gather")
def gather(types: Types, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if 0 in index.shape:
        return builder.broadcast(as_dtype(0, x.dtype), index.shape)
    x = with_axis(x)
    found = indexing.gather_slices(x, len(x.shape), _offsets_along(x, dim, index))
    return reshape(found, index.shape)


def _scatter(reduction: str, types: Types, x: Value, dim: int, index: Value, src: Any) -> Value:
    if 0 in index.shape:
        return x
    whole, updates = with_axis(x), as_dtype(src, x.dtype)
    offsets = _offsets_along(whole, dim, index)
    if updates.shape:
        updates = builder.index(updates, tuple(slice(n) for n in offsets.shape))
    updates = builder.broadcast(updates, offsets.shape)
    found = indexing.scatter_slices(whole, len(whole.shape), offsets, updates, reduction)
    return reshape(found, x.shape)


operator("scatter.src scatter.value")(partial(_scatter, "none"))
operator("scatter_add")(partial(_scatter, "add"))


@operator("scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter_reduce(
    types: Types, x: Value, dim: int, index: Value, src: Any, reduce: str, include_self: bool = True
) -> Value:
    require(include_self and reduce != "mean", "it takes a mean, or leaves out the old elements")
    return _scatter(_REDUCTIONS.get(reduce, reduce), types, x, dim, index, src)


def _subscripts(x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.dtype.kind == "i" for each in given.values()), "it indexes by a mask")
    return given


def _leading(x: Value, given: dict[int, Value]) -> tuple[Value, Value, list[int], list[int]]:
    """x with the indexed axes first, the offsets through those, and that order of its axes.

    The last list orders the axes of the picked slices as in PyTorch's result.
    """
    order = [*given, *(axis for axis in range(len(x.shape)) if axis not in given)]
    x = builder.transpose(x, order)
    strides = shapes.dense_strides(x.shape[: len(given)], 1)
    parts = map(indexing.checked, given.values(), x.shape, strides)
    offsets = reduce(partial(row, "add"), parts)
    rank, first = len(offsets.shape), min(given) if max(given) - min(given) < len(given) else 0
    others = range(rank, rank + len(x.shape) - len(given))
    return x, offsets, order, [*others[:first], *range(rank), *others[first:]]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _is_grid(given: dict[int, Value]) -> bool:
    """Whether the axes are neighbours, and each index varies along one alone, as in a resize."""
    last = max(given)
    return last - min(given) < len(given) and all(
        len(each.shape) == last - axis + 1 and all(always_equal(n, 1) for n in each.shape[1:])
        for axis, each in given.items()
    )


@operator("index.Tensor _unsafe_index.Tensor")
def index(types: Types, x: Value, indices: Sequence[Value | None]) -> Value:
    given = _subscripts(x, indices)
    if len(given) == 1:
        ((axis, only),) = given.items()
        return _take(x, axis, indexing.checked(only, x.shape[axis]))
    if _is_grid(given):
        for axis, each in given.items():
            x = _take(x, axis, indexing.checked(reshape(each, [-1]), x.shape[axis]))
        return x
    x, offsets, _, axes = _leading(x, given)
    return builder.transpose(indexing.gather_slices(x, len(given), offsets), axes)


@operator("index_put _unsafe_index_put")
def index_put(
    types: Types, x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False
) -> Value:
    values, mask = as_dtype(values, x.dtype), indices[0]
    if len(indices) == 1 and mask.dtype == dtypes.boolean and not (values.shape or accumulate):
        return row(
            "where", composites.along_axis(mask, len(mask.shape) - 1, len(x.shape)), values, x
        )
    x, offsets, order, axes = _leading(x, given := _subscripts(x, indices))
    shape = (*offsets.shape, *x.shape[len(given) :])
    updates = builder.broadcast(values, [shape[axis] for axis in axes])
    updates, reduction = builder.transpose(updates, _inverse(axes)), "add" if accumulate else "none"
    changed = indexing.scatter_slices(x, len(given), offsets, updates, reduction)
    return builder.transpose(changed, _inverse(order))
