"""Gives arrays memory, and reads and writes single elements."""

from __future__ import annotations

from collections.abc import Sequence
from operator import mul

import numpy as np

from kernelwise.backends.cpu.nest import elements
from kernelwise.frontends.numpy.loops import integers
from kernelwise.frontends.numpy.loops.builder import Failure, RoutineBuilder, Walk
from kernelwise.frontends.numpy.loops.integers import Integer, emit
from kernelwise.frontends.numpy.loops.values import Affine, Array, Memory, Number, Shape
from kernelwise.runtime import routine

_TOO_BIG = Failure(ValueError, "array is too big")


def alive(k: RoutineBuilder) -> list[Array]:
    """The arrays that the compiler still refers to, and that exist on the current path."""
    return [array for array in k.arrays.values() if array.scope.is_open]


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int] = ()) -> tuple[Integer, ...]:
    """`order` lists the axes from the outermost, and is C's by default."""
    strides: list[Integer] = [0] * len(shape)
    size: Integer = itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis], size = size, size * shape[axis]
    return tuple(strides)


def is_dense(array: Array) -> bool:
    return bool(array.node.place.strides == dense_strides(array.shape, array.dtype.itemsize))


def allocate(k: RoutineBuilder, dtype: np.dtype, shape: Shape, order: Sequence[int] = ()) -> Memory:
    size: Integer = dtype.itemsize
    for extent in shape:
        size = integers.checked(k, mul, size, extent, lambda over: k.fail_if(over, _TOO_BIG))
    # Inputs have negative roots, and are not in the routine's blocks.
    held = (x.node for x in alive(k) if x.has_memory and max(x.node.roots) >= 0)
    needed = dict.fromkeys(node.place.origin for node in held)
    words = k.words([emit(k, origin) for origin in needed])
    start = k.checked_service(routine.ALLOCATE, emit(k, size), words, len(needed))
    k.roots += 1
    place = Affine(integers.address(start), dense_strides(shape, dtype.itemsize, order))
    return Memory(place, frozenset([k.roots]))


def empty(k: RoutineBuilder, dtype: np.dtype, shape: Shape, order: Sequence[int] = ()) -> Array:
    return Array(k, dtype, shape, allocate(k, dtype, shape, order))


def load(k: RoutineBuilder, dtype: np.dtype, address: Integer) -> Number:
    k.walks.append(Walk(address, (), k.trips))
    return Number(dtype, elements.load(integers.pointer(k, address), dtype))


def store(k: RoutineBuilder, address: Integer, number: Number) -> None:
    k.walks.append(Walk(address, (), k.trips))
    elements.store(integers.pointer(k, address), number.dtype, number.value)
