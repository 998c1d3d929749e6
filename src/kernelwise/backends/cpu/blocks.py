"""Cuts a nest into blocks of rows and columns, which are the units that threads share.

Both halves of one agreement are here: `Blocking` writes the geometry, and `each_block` is the
kernel code that reads it. Extents, strides and even the rank are run-time values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelwise.codegen.builder import KernelBuilder
from kernelwise.codegen.values import Pointer, Value
from kernelwise.core.sweep import Axis

_ROWS, _COLUMNS, _IN_PLACE, _PITCH, _RANK, _STRIDES = 0, 3, 6, 7, 8, 9


class Blocking(NamedTuple):
    """A remainder of under `least` rows or columns, by default a block's, joins the last block."""

    outer: Sequence[Axis]  # outermost first
    rows: Axis
    columns: Axis
    channels: Axis  # a short axis that the kernel unrolls
    block_rows: int
    block_columns: int
    inside: int = 0  # how many of the last outer axes run inside the loops over blocks
    rows_first: bool = False  # whether consecutive blocks go down rather than across
    least: tuple[int, int] | None = None

    @property
    def largest_block(self) -> tuple[int, int]:
        def largest(extent: int, block: int, least: int) -> int:
            return min(extent, block + (extent % block if extent % block < least else 0))

        rows, columns = self.least or (self.block_rows, self.block_columns)
        return (
            largest(self.rows.extent, self.block_rows, rows),
            largest(self.columns.extent, self.block_columns, columns),
        )

    def geometry(self, in_place: bool, pitch: int = 0) -> tuple[tuple[int, ...], int]:
        """The launch's geometry, and its number of units."""
        outer, rows, columns, channels, block_rows, block_columns, inside, rows_first, least = self
        least_rows, least_columns = least or (block_rows, block_columns)
        # A loop is its count, its step in rows and in columns, and its step through each array.
        loops = []
        if more := max(0, columns.extent - least_columns) // block_columns:
            steps = [stride * block_columns for stride in columns.strides]
            loops.append((1 + more, 0, block_columns, *steps))
        if more := max(0, rows.extent - least_rows) // block_rows:
            steps = [stride * block_rows for stride in rows.strides]
            loops.append((1 + more, block_rows, 0, *steps))
        if rows_first:
            loops.reverse()
        if outer:
            others = [(extent, 0, 0, *strides) for extent, strides in reversed(outer)]
            loops = others[:inside] + loops + others[inside:]
        loops = loops or [(1, 0, 0, *rows.strides)]
        geometry: tuple[int, ...] = (
            *(rows.extent, block_rows, least_rows),
            *(columns.extent, block_columns, least_columns),
            *(in_place, pitch, len(loops)),
            *rows.strides,
            *columns.strides,
            *channels.strides,
        )
        units = 1
        for loop in loops:
            geometry += loop
            units *= loop[0]
        return geometry, units


class Plane(NamedTuple):
    """One array within a block. Strides are in bytes."""

    start: Pointer
    row_stride: Value
    column_stride: Value
    channel_stride: Value
    following: Value  # from the start to that of the next block, as a rule

    def row(self, index: Value) -> Plane:
        return self._replace(start=self.start.plus_bytes(index * self.row_stride))


class Block(NamedTuple):
    planes: list[Plane]  # each input, then the output
    rows: Value
    columns: Value
    in_place: Value  # if so, no element may be computed twice
    pitch: Value  # bytes between the rows of a copy in scratch


def each_block(k: KernelBuilder, dtypes: Sequence[np.dtype]) -> Iterator[Block]:
    """Loop over the launch's units."""
    geometry, count = k.geometry, len(dtypes)
    loops, loop_size = geometry + (_STRIDES + 3 * count), 3 + count

    def extent(field: int, start: Value) -> Value:
        remaining, block = geometry.scalar(field) - start, geometry.scalar(field + 1)
        return k.where(remaining < block + geometry.scalar(field + 2), remaining, block)

    unit = k.variable(k.begin)
    for _ in k.loop_while(lambda: unit.value < k.end):
        # Division finds a unit's place, once for each run of the innermost loop.
        places = [k.variable(0) for _ in range(2 + count)]
        rest = k.variable(unit.value.bits)
        for depth in k.range(geometry.scalar(_RANK)):
            loop = loops + depth * loop_size
            turn = (rest.value % loop.scalar().bits).view(depth.dtype)
            rest.value //= loop.scalar().bits
            for field, place in enumerate(places, start=1):
                place.value += turn * loop.scalar(field)
        run = k.min(loops.scalar() - unit.value % loops.scalar(), k.end - unit.value)
        for _ in k.range(run):
            row, column, *offsets = (place.value for place in places)
            planes = []
            for index, dtype in enumerate(dtypes):
                start = k.array(index, dtype).plus_bytes(offsets[index])
                down, across, deep = (
                    geometry.scalar(_STRIDES + n * count + index) for n in range(3)
                )
                planes.append(Plane(start, down, across, deep, loops.scalar(3 + index)))
            in_place = geometry.scalar(_IN_PLACE) != 0
            yield Block(
                planes,
                extent(_ROWS, row),
                extent(_COLUMNS, column),
                in_place,
                geometry.scalar(_PITCH),
            )
            for field, place in enumerate(places, start=1):
                place.value += loops.scalar(field)
        unit.value += run
