"""Ways to pick and update elements by index, written in terms of `gather` and `scatter`.

An index may count from the end. One that is out of bounds is an error when the graph runs, and the
error starts with `label`. The indices become offsets in one sweep, which also marks the bad ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.shapes import Shape, dense_strides
from kernelwise.core.arrays.sizes import always_equal
from kernelwise.core.errors import DTypeError, ShapeError
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply, call
from kernelwise.graph.ir.size_arrays import from_formulas

_BAD = -(2**56)  # it stays negative when an offset is added, or one such mark for each axis


def marked(offsets: Value, valid: Value) -> Value:
    """The offsets, with a value that `gather` and `scatter` refuse where they are not valid."""
    return apply("where", valid, offsets, _BAD)


def between(x: Value, low: int, high: int) -> Value:
    """Whether `low <= x < high`."""
    above, below = (
        apply("greater_equal", x, from_formulas(low)),
        apply("less", x, from_formulas(high)),
    )
    return apply("bitwise_and", above, below)


def checked(indices: Value, extent: int, stride: int = 1) -> Value:
    """The indices counted from the start, times `stride`, and marked if they are out of bounds."""
    indices = builder.cast(indices, dtypes.int64)
    counted = apply(
        "add", indices, apply("where", apply("less", indices, 0), from_formulas(extent), 0)
    )
    if not always_equal(stride, 1):
        counted = apply("multiply", counted, from_formulas(stride))
    return marked(counted, between(indices, -extent, extent))


def _plus_positions(offsets: Value, strides: dict[int, int]) -> Value:
    """Add each element's own position along these axes, times their strides."""
    for axis, stride in strides.items():
        positions = composites.arange(offsets.shape[axis], 0, stride)
        offsets = apply("add", offsets, composites.along_axis(positions, axis, len(offsets.shape)))
    return offsets


def _as_list(offsets: Value, extent: int) -> Value:
    """Narrow offsets halve the memory that they pass through."""
    if extent < 2**31:
        offsets = builder.cast(apply("maximum", offsets, -1), dtypes.int32)
    return reshape(offsets, [prod(offsets.shape)])


def gather_slices(x: Value, axes: int, offsets: Value, label: str | None = None) -> Value:
    """The slices of x at offsets that count through its first `axes` axes in C order."""
    extent, rest = prod(x.shape[:axes]), x.shape[axes:]
    picked = call("gather", reshape(x, (extent, *rest)), _as_list(offsets, extent), label=label)
    return reshape(picked, (*offsets.shape, *rest))


def _scatter_mean(x: Value, indices: Value, updates: Value, label: str | None) -> Value:
    """The mean of each slice and its updates. That of integers is rounded down."""

    def sums(first: Value, terms: Value) -> Value:
        return call("scatter", first, indices, terms, reduction="add", label=label)

    if x.dtype == dtypes.boolean:
        raise DTypeError("bools have no mean")
    wide = dtypes.float64 if x.dtype.kind == "f" else np.dtype(f"{x.dtype.kind}8")
    dtype, x, updates = x.dtype, builder.cast(x, wide), builder.cast(updates, wide)
    ones = (composites.filled(1, each.shape[:1], each) for each in (x, updates))
    counts = composites.along_axis(sums(*ones), 0, len(x.shape))
    if wide.kind == "f":
        return builder.cast(apply("divide", sums(x, updates), counts), dtype)
    # Quotients and remainders are summed apart, so that nothing overflows.
    own = call("gather", counts, indices, label=label)
    whole, rest = (
        sums(apply(row, x, counts), apply(row, updates, own))
        for row in ("floor_divide", "remainder")
    )
    return builder.cast(apply("add", whole, apply("floor_divide", rest, counts)), dtype)


def scatter_slices(
    x: Value,
    axes: int,
    offsets: Value,
    updates: Value,
    reduction: str = "none",
    label: str | None = None,
) -> Value:
    """x with the slices that `gather_slices` would pick updated, in the order of the offsets."""
    extent, rest = prod(x.shape[:axes]), x.shape[axes:]
    if updates.shape != (*offsets.shape, *rest):
        raise ShapeError(
            f"the updates have shape {updates.shape}, and not {(*offsets.shape, *rest)}"
        )
    if reduction != "none":
        x, updates = composites.widen(x), composites.widen(updates)
    indices, updates = _as_list(offsets, extent), reshape(updates, (prod(offsets.shape), *rest))
    if reduction == "mean":
        rows = reshape(x, (extent, *rest))
        return reshape(_scatter_mean(rows, indices, updates, label), x.shape)
    return call("scatter", x, indices, updates, reduction=reduction, span=axes, label=label)


def offsets_along_axis(shape: Shape, indices: Value, axis: int) -> Value:
    """Offsets for indices that replace one coordinate, as in `np.take_along_axis`."""
    strides = dict(enumerate(dense_strides(shape, 1)))
    step = strides.pop(axis)
    if len(indices.shape) != len(shape) or any(indices.shape[a] > shape[a] for a in strides):
        raise ShapeError(f"indices of shape {indices.shape} do not fit {shape} beside axis {axis}")
    return _plus_positions(checked(indices, shape[axis], step), strides)


def offsets_of_coordinates(shape: Shape, indices: Value, batch_axes: int = 0) -> tuple[int, Value]:
    """For indices whose last axis holds coordinates: how many axes they cover, and the offsets."""
    if len(indices.shape) <= batch_axes or indices.shape[:batch_axes] != shape[:batch_axes]:
        raise ShapeError(
            f"indices of shape {indices.shape} do not share {batch_axes} axes with {shape}"
        )
    if (axes := batch_axes + int(indices.shape[-1])) > len(shape):
        raise ShapeError(f"indices of shape {indices.shape} have too many coordinates for {shape}")
    strides = dense_strides(shape[:axes], 1)
    indices = builder.cast(indices, dtypes.int64)
    offsets = composites.filled(0, indices.shape[:-1], indices)
    for axis in range(batch_axes, axes):
        coordinate = builder.index(indices, (..., axis - batch_axes))
        offsets = apply("add", offsets, checked(coordinate, shape[axis], strides[axis]))
    return axes, _plus_positions(offsets, dict(enumerate(strides[:batch_axes])))


def offsets_in_lines(shape: Sequence[int], positions: Value) -> Value:
    """Offsets for marked positions along the last axis, which broadcast over the other axes."""
    positions = builder.broadcast(positions, (*shape[:-1], positions.shape[-1]))
    return _plus_positions(positions, dict(enumerate(dense_strides(tuple(shape), 1)[:-1])))


def count_set(mask: Value) -> Value:
    """How many elements of a bool array are set, as an int64 with no axes."""
    return call("sum", mask)


def set_positions(mask: Value, count: int) -> Value:
    """As `np.flatnonzero`, given the `count_set` of the mask."""
    return reshape(call("nonzero", reshape(mask, [prod(mask.shape)]), count=count), [count])
