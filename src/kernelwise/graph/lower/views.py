"""Memory as a lowered graph sees it: buffers, and strided views of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from operator import mul
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.devices import HOST, Device
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.arrays.sizes import is_symbolic, known_factor
from kernelwise.core.kernels.problem import Operand
from kernelwise.graph.ir.nodes import Reindex, Slice, Transpose

Role: TypeAlias = Literal["input", "constant", "sizes", "result", "temporary"]


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory. A temporary lives in the arena. A buffer is never changed once made."""

    role: Role
    operand: Operand
    index: int = 0  # of an input
    array: np.ndarray | None = None  # of a constant
    sizes: tuple[int, ...] = ()  # of a `SizeArray`

    @property
    def whole(self) -> View:
        return View(self, 0, self.operand.dtype, self.operand.shape, self.operand.strides)


class View(NamedTuple):
    buffer: Buffer
    offset: int
    dtype: np.dtype
    shape: Shape
    strides: Strides

    @property
    def operand(self) -> Operand:
        return self.operand_on(HOST)

    def operand_on(self, site: Device) -> Operand:
        """Its alignment depends on the device, since a CPU's plan is reused at any address."""
        base = self.buffer.operand
        if base.scalar is not None:
            return base
        known = base.dtype.alignment if site is HOST else base.alignment
        start = known_factor(self.offset) | (64 if self.buffer.role == "temporary" else known)
        return Operand(self.dtype, self.shape, self.strides, start & -start)

    def constant_values(self) -> np.ndarray | None:
        """The elements, if the buffer is a constant."""
        array = self.buffer.array
        if array is None or not array.size or is_symbolic(self.offset, self.shape, self.strides):
            return None
        memory = array.ravel("K").view(np.uint8)
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)

    def broadcast(self, shape: Shape) -> View:
        strides = shapes.broadcast_strides(self.shape, self.strides, shape)
        return View(self.buffer, self.offset, self.dtype, shape, strides)

    def transposed(self, axes: Sequence[int | None]) -> View:
        """None in `axes` adds an axis of extent 1. Such an axis may also be left out."""
        shape = tuple([1 if axis is None else self.shape[axis] for axis in axes])
        strides = tuple([0 if axis is None else self.strides[axis] for axis in axes])
        return View(self.buffer, self.offset, self.dtype, shape, strides)

    def part(self, axis: int, start: int, extent: int) -> View:
        shape = (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        return self._replace(offset=self.offset + start * self.strides[axis], shape=shape)

    def reindex(self, node: Reindex) -> View | None:
        """This view after a transpose, slice or reshape; None if that needs a copy."""
        if isinstance(node, Transpose):
            return self.transposed(node.axes)
        if isinstance(node, Slice):
            skipped = sum(map(mul, node.starts, self.strides)) if prod(node.shape) else 0
            steps = tuple(map(mul, node.steps, self.strides))
            return View(self.buffer, self.offset + skipped, self.dtype, node.shape, steps)
        strides = shapes.reshaped_strides(self.shape, self.strides, node.shape)
        return None if strides is None else self._replace(shape=node.shape, strides=strides)


def new_buffer(role: Role, dtype: np.dtype, shape: Shape, order: list[int] | None = None) -> Buffer:
    return Buffer(role, Operand(dtype, shape, shapes.dense_strides(shape, dtype.itemsize, order)))


def constant_buffer(array: np.ndarray) -> Buffer:
    return Buffer("constant", Operand.of(array), array=array)
