"""Arithmetic on shapes and strides, by NumPy's rules. Strides are in bytes."""

import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from kernelwise.core.arrays.sizes import Size, same
from kernelwise.core.errors import ArgumentTypeError, AxisError, ShapeError

Shape: TypeAlias = tuple[int, ...]
Strides: TypeAlias = tuple[int, ...]


def broadcast_shapes(op: str, shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if not shape or (len(shape) <= len(result) and result[-len(shape) :] == shape):
            continue
        rank = max(len(shape), len(result))
        pairs = list(zip(_padded(result, rank), _padded(shape, rank), strict=True))
        if any(a != b and a != 1 and b != 1 for a, b in pairs):
            listed = " and ".join(map(str, shapes))
            raise ShapeError(f"{op}: shapes {listed} do not broadcast together")
        result = tuple([b if a == 1 else a for a, b in pairs])
    return result


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


@lru_cache(maxsize=1024)
def broadcast_strides(shape: Shape, strides: Strides, target: Shape) -> Strides:
    """The strides that read an array as if it had the shape `target`."""
    # A one-element array keeps its stride, so that it uses the same generated code as a longer one.
    if 1 in shape and target != (1,):
        strides = tuple([0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)])
    return (0,) * (len(target) - len(shape)) + strides


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int] | None = None) -> Strides:
    """The strides of a new array whose axes lie in `order`, outermost first; by default C order."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= shape[axis] or 1
    return tuple(strides)


def is_contiguous(shape: Shape, strides: Strides, itemsize: int) -> bool:
    """Whether the array is C-contiguous, by the rules of NumPy's flag."""
    for axis in range(len(shape) - 1, -1, -1):
        if not same(strides[axis], itemsize) and shape[axis] != 1:
            return 0 in shape
        itemsize *= shape[axis]
    return True


def ufunc_result_order(operands: Sequence[Strides]) -> list[int] | None:
    """The axis order of a ufunc's result, from its inputs' broadcast strides; None for C order.

    This is NumPy's order="K": an axis moves inside another only if every input that varies along
    both agrees.
    """
    rank = len(operands[0])
    return _kept_order(tuple(operands), rank) if rank > 1 else None


@lru_cache(maxsize=1024)
def _kept_order(operands: tuple[Strides, ...], rank: int) -> list[int] | None:
    inner_first = list(range(rank - 1, -1, -1))
    moved = False
    for position in range(1, rank):
        axis, destination = inner_first[position], position
        for earlier in range(position - 1, -1, -1):
            other = inner_first[earlier]
            votes = [abs(s[other]) > abs(s[axis]) for s in operands if s[axis] and s[other]]
            if not all(votes):
                break
            if votes:
                destination = earlier
        if destination != position:
            inner_first.insert(destination, inner_first.pop(position))
            moved = True
    return inner_first[::-1] if moved else None


def order_by_stride(shape: Shape, strides: Strides, itemsize: int) -> list[int] | None:
    """The axis order of `np.empty_like`; None for C order."""
    if is_contiguous(shape, strides, itemsize):
        return None
    return sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))


def reshaped_strides(shape: Shape, strides: Strides, target: Shape) -> Strides | None:
    """The strides of a C-order reshape, or None if it needs a copy."""
    if 0 in shape:
        return (0,) * len(target)
    runs: list[tuple[int, int]] = []  # of evenly spaced elements, as their count and stride
    for n, stride in zip(shape, strides, strict=True):
        if runs and n != 1 and same(runs[-1][1], n * stride):
            runs[-1] = runs[-1][0] * n, stride
        elif n != 1:
            runs.append((n, stride))
    result: list[int] = []
    available, step = 1, 0  # what is left of the run that is being handed out
    for extent in reversed(target):
        if extent != 1 and runs and available == 1:
            available, step = runs.pop()
        # The last run holds all the elements that are left, so it needs no test.
        if runs and available % extent:
            return None
        result.append(step if extent > 1 else 0)
        available, step = available // extent if runs else 0, step * extent
    return tuple(reversed(result))


def as_integer(op: str, name: str, value: Any) -> int:
    """A symbolic size stays as it is."""
    try:
        return value if type(value) is Size else operator.index(value)  # type: ignore[return-value]
    except TypeError:
        raise ArgumentTypeError(f"{op}: {name} must be made of integers, not {value!r}") from None


def normalise_axes(op: str, name: str, axes: Any, rank: int) -> tuple[int, ...]:
    """One axis or several, as a tuple of non-negative numbers. A repeated axis is an error."""
    several = isinstance(axes, Iterable) and getattr(axes, "ndim", 1) > 0
    given = [int(as_integer(op, name, axis)) for axis in (axes if several else [axes])]
    for axis in given:
        if not -rank <= axis < rank:
            raise AxisError(f"{op}: {name} names axis {axis} but x has {rank} axes")
    result = tuple(axis % rank for axis in given)
    if len(set(result)) < len(result):
        raise ShapeError(f"{op}: {name} {tuple(given)} repeats an axis")
    return result


def permutation(op: str, axes: Any, shape: Shape) -> tuple[int, ...]:
    """The axes of a transpose. None reverses them."""
    if axes is None:
        return tuple(reversed(range(len(shape))))
    order = normalise_axes(op, "axes", axes, len(shape))
    if len(order) != len(shape):
        raise ShapeError(f"{op}: axes {order} must name all {len(shape)} axes of x (shape {shape})")
    return order


def as_flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_) and not (isinstance(value, int) and value in (0, 1)):
        raise ArgumentTypeError(f"{op}: {name} must be True or False, not {value!r}")
    return bool(value)
