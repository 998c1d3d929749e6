"""Kernel code for arrays of any stride: vector loads and stores, epilogues, and packing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.lifted_constants import load_constants
from kernelwise.backends.cpu.common.loops import tile_starts
from kernelwise.codegen import lower_expression
from kernelwise.codegen.language import shuffles
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import floor_power_of_two
from kernelwise.core.arrays.sizes import is_symbolic, same

MAX_SHUFFLED_STRIDE = 4  # in elements; beyond this, loading them one by one is as fast


def element_stride(stride: int, itemsize: int, limit: int = MAX_SHUFFLED_STRIDE) -> int | None:
    """A byte stride in elements, or None if it is fractional, too large or symbolic."""
    if is_symbolic(stride):
        return None
    elements, remainder = divmod(stride, itemsize)
    return None if remainder or abs(elements) > limit else elements


class ChannelBlock(NamedTuple):
    """A blocked layout's block: `size` channels that lie `stride` bytes apart."""

    size: int
    stride: int


class VectorAccess(NamedTuple):
    """How vectors are loaded from an array and stored to it.

    `step` is the stride between lanes in elements. If it is None, the methods use the run-time byte
    `stride`. With a `block`, `stride` leads to the next block, and a vector must lie within one.
    """

    dtype: np.dtype
    step: int | None
    block: ChannelBlock | None = None

    @staticmethod
    def of(dtype: np.dtype, stride: int, block: ChannelBlock | None = None) -> VectorAccess:
        return VectorAccess(
            dtype, element_stride(block.stride if block else stride, dtype.itemsize), block
        )

    def array(self, k: KernelBuilder, index: int) -> Pointer:
        return k.array(index, casts.carrier(self.dtype))

    def advance(self, start: Pointer, stride: Index, lanes: Index) -> Pointer:
        if self.block:
            size, within = self.block
            return start.plus_bytes(lanes // size * stride + lanes % size * within)
        return start.plus_bytes(stride * lanes) if self.step is None else start + lanes * self.step

    def load(self, start: Pointer, stride: Index, lanes: int) -> Value:
        """The vector has the `casts.carrier` dtype. A broadcast array gives a single lane."""
        stride = self.block.stride if self.block else stride
        if self.step is None:
            return start.k.join([start.plus_bytes(stride * lane).scalar() for lane in range(lanes)])
        offsets = [lane * self.step for lane in range(lanes)]
        span = shuffles.Span(start, min(offsets), max(offsets))
        return shuffles.VectorLoader(start.k, {0: span}).gather([(0, at) for at in offsets])

    def store(self, start: Pointer, stride: Index, value: Value) -> None:
        if self.step == 1:
            start.store(0, value)
            return
        stride = self.block.stride if self.block else stride
        for lane in range(value.lanes):
            start.plus_bytes(stride * lane).store(0, value.lane(lane))


def cast_through(value: Value, *dtypes: np.dtype) -> Value:
    """Cast from the first dtype through each of the others."""
    for source, target in pairwise(dtypes):
        value = casts.cast(value, source, target)
    return value


class EpilogueStore(NamedTuple):
    """Applies an epilogue and stores the result. `arrays` are its operands, then the output."""

    expr: Expr
    arrays: tuple[VectorAccess, ...]

    def advance(
        self, places: Sequence[Pointer], strides: Sequence[Index], lanes: Index
    ) -> list[Pointer]:
        """Each array's pointer, advanced by `lanes` elements."""
        return [
            access.advance(place, stride, lanes)
            for access, place, stride in zip(self.arrays, places, strides, strict=True)
        ]

    def value(self, total: Value, places: Sequence[Pointer], strides: Sequence[Index]) -> Value:
        def read(index: int) -> Value:
            if index == 0:
                return total
            return self.arrays[index - 1].load(places[index - 1], strides[index - 1], total.lanes)

        constants = load_constants(total.k, self.expr)
        return lower_expression.evaluate(total.k, self.expr, read, constants).spread(total.lanes)

    def store(self, total: Value, places: Sequence[Pointer], strides: Sequence[Index]) -> None:
        self.arrays[-1].store(places[-1], strides[-1], self.value(total, places, strides))

    def store_rows(
        self,
        totals: Sequence[Value],
        places: Sequence[Sequence[Pointer]],
        strides: Sequence[Index],
        adjacent: bool,
    ) -> None:
        """Store a vector per row. Rows that are `adjacent` in memory are stored transposed."""
        values = [
            self.value(total, row, strides) for total, row in zip(totals, places, strict=True)
        ]
        output, stride = self.arrays[-1], strides[-1]
        segment_lanes = shuffles.SEGMENT_BYTES // values[0].dtype.itemsize
        side = min(segment_lanes, values[0].lanes, floor_power_of_two(len(values)))
        if not adjacent or side == 1 or output.step == 1 or output.block:
            for value, row in zip(values, places, strict=True):
                output.store(row[-1], stride, value)
            return
        for first in sorted({min(row, len(values) - side) for row in range(0, len(values), side)}):
            for lane, vector in enumerate(
                shuffles.transpose_segments(values[first : first + side])
            ):
                for segment, run in enumerate(vector.split(side)):
                    places[first][-1].plus_bytes(stride * (segment * side + lane)).store(0, run)


class Packer(NamedTuple):
    """Packs a strided matrix into contiguous rows, `lanes` at a time, cast through `dtypes`."""

    dtypes: tuple[np.dtype, ...]
    step: int | None  # the source's stride along a row, as in `VectorAccess`
    transposed: bool  # the source is contiguous down the rows instead
    lanes: int

    @staticmethod
    def of(dtypes: tuple[np.dtype, ...], row_stride: int, column_stride: int, lanes: int) -> Packer:
        step = VectorAccess.of(dtypes[0], column_stride).step
        transposed = step is None and same(row_stride, dtypes[0].itemsize) and lanes > 1
        return Packer(dtypes, step, transposed, lanes)

    def copy(
        self,
        source: Pointer,
        strides: tuple[Index, Index],
        destination: Pointer,
        pitch: Index,
        rows: Value,
        columns: Index,
    ) -> None:
        """`strides` are in bytes and `pitch` in elements. It needs at least `lanes` columns."""
        k, (down, across) = source.k, strides
        side = min(shuffles.SEGMENT_BYTES // self.dtypes[0].itemsize, self.lanes)
        done = k.where(rows < side, 0, rows) if self.transposed else k.index(0)
        if self.transposed:
            for column in tile_starts(k, columns, self.lanes):
                for row in tile_starts(k, done, side):
                    first = (source + row).plus_bytes(column * across)
                    lines = [first.plus_bytes(k.index(across) * lane) for lane in range(self.lanes)]
                    for number, vector in enumerate(shuffles.load_transposed(lines, side)):
                        at = (row + number) * pitch + column
                        destination.store(at, cast_through(vector, *self.dtypes))
        access = VectorAccess(self.dtypes[0], self.step)
        for row in k.range(done, rows):
            for column in tile_starts(k, columns, self.lanes):
                start = access.advance(source.plus_bytes(row * down), across, column)
                vector = cast_through(access.load(start, across, self.lanes), *self.dtypes)
                destination.store(row * pitch + column, vector.spread(self.lanes))
