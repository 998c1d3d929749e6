"""Kernel code that moves a head's matrices, of any strides and dtype, to scratch and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.codegen.language import shuffles
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths import casts


def is_fixed(stride: Index, value: int) -> bool:
    """Whether the code is specialised on this stride."""
    return isinstance(stride, int) and stride == value


def prefetch_past_l1(start: Pointer, elements: Index) -> None:
    """L1 can wait for too few lines at once to reach the memory's speed."""
    k, length = start.k, elements * start.dtype.itemsize
    loop: Any = range if isinstance(length, int) else k.range
    for offset in loop(0, length, CACHE_LINE):
        start.plus_bytes(offset).prefetch(level=3)


class Matrix(NamedTuple):
    """Some rows of a matrix. Strides are in bytes."""

    start: Pointer
    dtype: np.dtype
    down: Index
    across: Index
    rows: Value
    columns: Index

    def at(self, row: Index, column: Index = 0) -> Pointer:
        return self.start.plus_bytes(row * self.down).plus_bytes(column * self.across)

    def part(self, start: Index, stop: Value) -> Matrix:
        return self._replace(start=self.at(start), rows=stop - start)

    @property
    def is_column_major(self) -> bool:
        size = self.dtype.itemsize
        return is_fixed(self.down, size) and not is_fixed(self.across, size)

    def prefetch(self, row: Index) -> None:
        if is_fixed(self.across, self.dtype.itemsize):
            prefetch_past_l1(self.at(row), self.columns)

    def each_vector(self, dtype: np.dtype) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the elements, as `dtype`, in vectors along whichever axis is contiguous.

        It yields the row and column of a vector's first element, and the vector.
        """
        k, flipped = self.start.k, self.is_column_major
        lines, length = (self.columns, self.rows) if flipped else (self.rows, self.columns)
        lanes = k.lanes(dtype)
        whole = length & -lanes if flipped or is_fixed(self.across, self.dtype.itemsize) else 0
        for line in k.range(lines):
            for start, stop, step in (0, whole, lanes), (whole, length, 1):
                for at in k.range(start, stop, step):
                    row, column = (at, line) if flipped else (line, at)
                    vector = self.at(row, column).load(0, step)
                    yield row, column, casts.cast(vector, self.dtype, dtype)

    def converted(self, scratch: Pointer, most_rows: int) -> Matrix:
        """The matrix in the scratch's dtype. If that needs a copy, it keeps its orientation."""
        dtype, size = scratch.dtype, scratch.dtype.itemsize
        if dtype == self.dtype:
            return self
        strides = (size, most_rows * size) if self.is_column_major else (self.columns * size, size)
        copy = Matrix(scratch, dtype, *strides, self.rows, self.columns)
        for row, column, vector in self.each_vector(dtype):
            copy.at(row, column).store(0, vector)
        return copy


class Lines(NamedTuple):
    """One row of an array for each lane of a vector. `across` is the stride along the rows."""

    starts: Sequence[Pointer]
    dtype: np.dtype
    across: Index

    def _groups(
        self, columns: Index, dtype: np.dtype
    ) -> Iterator[tuple[Value, list[Pointer], int]]:
        """Loop over the columns, as many at once as one 16-byte segment can transpose."""
        k, side = self.starts[0].k, shuffles.SEGMENT_BYTES // dtype.itemsize
        whole = columns & -side if is_fixed(self.across, self.dtype.itemsize) else 0
        for start, stop, step in (0, whole, side), (whole, columns, 1):
            for column in k.range(start, stop, step):
                yield column, [x.plus_bytes(column * self.across) for x in self.starts], step

    def load_columns(self, columns: Index, dtype: np.dtype) -> Iterator[tuple[Value, Value]]:
        """Loop over the columns. It yields each one's number, and its elements as a vector."""
        for column, places, count in self._groups(columns, dtype):
            for number, vector in enumerate(shuffles.load_transposed(places, count)):
                yield column + number, casts.cast(vector, self.dtype, dtype)

    def store_columns(
        self, columns: Index, dtype: np.dtype, compute: Callable[[list[Value]], list[Value]]
    ) -> None:
        """`compute` takes the numbers of a few columns, and gives a vector of `dtype` for each."""
        for column, places, count in self._groups(columns, dtype):
            vectors = compute([column + number for number in range(count)])
            for first, vector in enumerate(shuffles.transpose_segments(vectors)):
                runs = casts.cast(vector, dtype, self.dtype).split(count)
                for place, run in zip(places[first::count], runs, strict=True):
                    place.store(0, run)
