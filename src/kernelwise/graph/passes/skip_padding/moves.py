"""Moves values between the padded grid and the packed form.

A packed value has the same axes, with a batch of one and the number of real tokens as its length.
"""

from __future__ import annotations

from math import prod

import numpy as np

from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.arrays.sizes import example
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.passes.skip_padding.token_axes import Grid, TokenAxes, guard_equal


def _remainders(grid: Grid, shape: Shape, axes: TokenAxes) -> list[int]:
    """Each extent without the batch and the length. A guard holds each quotient."""
    remainders = list(shape)
    for axis in {axes.batch, axes.length} - {None}:
        assert axis is not None
        held = prod(grid.factors(axes, axis))
        remainders[axis] = example(shape[axis]) // example(held)
        guard_equal(shape[axis], remainders[axis] * held)
    return remainders


def packed_shape(grid: Grid, shape: Shape, axes: TokenAxes, count: int) -> Shape:
    rest = _remainders(grid, shape, axes)
    return composites.replace_axis(tuple(rest), axes.length, count * rest[axes.length])


def _apart(grid: Grid, shape: Shape, axes: TokenAxes) -> tuple[list[int], list[int], int]:
    """The shape with the batch and the length as axes of their own, and where those are.

    It also gives the order of those axes in which the batch stands just before the length.
    """
    extents: list[int] = []
    places: dict[str, int] = {}
    for axis, remainder in enumerate(_remainders(grid, shape, axes)):
        held = ["batch"] * (axis == (axes.length if axes.batch is None else axes.batch))
        held += ["length"] * (axis == axes.length)
        for name in held[::-1] if axes.length_first else held:
            places[name] = len(extents)
            extents.append(getattr(grid, name))
        extents.append(remainder)
    order = [n for n in range(len(extents)) if n != places["batch"]]
    order.insert(at := order.index(places["length"]), places["batch"])
    return extents, order, at


def pack(grid: Grid, x: Value, axes: TokenAxes, positions: Value) -> Value:
    """`positions` are those of the real tokens in the flattened grid."""
    extents, order, at = _apart(grid, x.shape, axes)
    moved = builder.transpose(reshape(x, extents), order)
    flat = reshape(moved, (*moved.shape[:at], grid.batch * grid.length, *moved.shape[at + 2 :]))
    taken = composites.take(flat, at, positions)
    return reshape(taken, packed_shape(grid, x.shape, axes, positions.shape[0]))


def pack_repeated(grid: Grid, x: Value, axes: TokenAxes, shape: Shape, positions: Value) -> Value:
    """As `pack`, for a value that varies along only one of the two axes of this larger shape."""
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    assert axes.batch is not None
    if example(x.shape[axes.length]) > 1:
        rest = _remainders(grid, shape, axes)[axes.length]
        lines = reshape(x, composites.replace_axis(x.shape, axes.length, grid.length, rest))
        taken = composites.take(
            lines, axes.length, composites.apply("remainder", positions, grid.length)
        )
        return reshape(
            taken, composites.replace_axis(x.shape, axes.length, positions.shape[0] * rest)
        )
    spread = composites.replace_axis(x.shape, axes.length, shape[axes.length])
    return pack(grid, builder.broadcast(x, spread), axes, positions)


def unpack(grid: Grid, x: Value, axes: TokenAxes, shape: Shape, rows: Value) -> Value:
    """`rows` has each position's token. A padded one has the count, which picks an added zero."""
    extents, order, at = _apart(grid, shape, axes)
    moved = [extents[n] for n in order]
    count = x.shape[axes.length] // moved[at + 2]
    lines = composites.pad(reshape(x, (*moved[:at], count, *moved[at + 2 :])), at, 0, 1)
    taken = reshape(composites.take(lines, at, rows), moved)
    return reshape(builder.transpose(taken, np.argsort(order).tolist()), shape)


def spread(grid: Grid, flags: Value, axes: TokenAxes, shape: Shape) -> Value:
    """A value for each (batch, length), made to broadcast against a value of this shape."""
    held = [axis for axis in axes[:2] if axis is not None]
    thin = tuple(extent if axis in held else 1 for axis, extent in enumerate(shape))
    extents, order, at = _apart(grid, thin, axes)
    moved = [extents[n] for n in order]
    placed = reshape(flags, [n if at <= axis <= at + 1 else 1 for axis, n in enumerate(moved)])
    return reshape(
        builder.transpose(builder.broadcast(placed, moved), np.argsort(order).tolist()), thin
    )
