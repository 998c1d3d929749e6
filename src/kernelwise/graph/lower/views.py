"""Memory as a lowered graph sees it: buffers, and strided views of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.devices import HOST, Device
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.kernels.problem import Operand
from kernelwise.graph.ir.nodes import Node


@dataclass(eq=False, slots=True)
class Buffer:
    """Never changed once made.

    `role` is `input`, `constant`, `result`, or `temporary` for one that lives in the arena.
    """

    role: str
    operand: Operand
    index: int = 0  # of an input
    array: np.ndarray | None = None  # of a constant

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
        """A host's plan is reused for arrays at any address, and another device's is not."""
        base = self.buffer.operand
        if base.scalar is not None:
            return base
        known = base.dtype.alignment if site is HOST else base.alignment
        start = self.offset | (64 if self.buffer.role == "temporary" else known)
        return Operand(self.dtype, self.shape, self.strides, start & -start)

    def of_constant(self) -> np.ndarray | None:
        """Its values, if they are a constant's."""
        array = self.buffer.array
        if array is None or not array.size:
            return None
        memory = array.ravel("K").view(np.uint8)
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)

    def broadcast(self, shape: Shape) -> View:
        strides = shapes.broadcast_strides(self.shape, self.strides, shape)
        return View(self.buffer, self.offset, self.dtype, shape, strides)

    def transposed(self, axes: Sequence[int | None]) -> View:
        """None adds an axis of one, and such an axis may be left out."""
        shape = tuple([1 if axis is None else self.shape[axis] for axis in axes])
        strides = tuple([0 if axis is None else self.strides[axis] for axis in axes])
        return View(self.buffer, self.offset, self.dtype, shape, strides)

    def part(self, axis: int, start: int, extent: int) -> View:
        shape = (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        return self._replace(offset=self.offset + start * self.strides[axis], shape=shape)

    def through(self, node: Node) -> View | None:
        """This view after a transpose, slice or reshape; None if that needs a copy."""
        if node.kind == "transpose":
            return self.transposed(node.detail)
        offset, strides = self.offset, self.strides
        if node.kind == "slice":
            pairs = list(zip(node.detail, strides, strict=True))
            offset += sum(start * stride for (start, _), stride in pairs) if prod(node.shape) else 0
            strides = tuple(step * stride for (_, step), stride in pairs)
        elif (reshaped := shapes.reshaped_strides(self.shape, strides, node.shape)) is not None:
            strides = reshaped
        else:
            return None
        return View(self.buffer, offset, self.dtype, node.shape, strides)


def new_buffer(role: str, dtype: np.dtype, shape: Shape, order: list[int] | None = None) -> Buffer:
    return Buffer(role, Operand(dtype, shape, shapes.dense_strides(shape, dtype.itemsize, order)))


def constant_buffer(array: np.ndarray) -> Buffer:
    return Buffer("constant", Operand.of(array), array=array)
