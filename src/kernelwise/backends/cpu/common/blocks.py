"""Cuts a nest into blocks of rows and columns, which are the units that threads share.

Both halves of one agreement are here: `Blocking` gives a launch's parameters, and `each_block` is
the kernel code that reads them. Extents, strides and even the rank are run-time values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.sweep import Axis
from kernelwise.runtime.parameters import Dynamic, Number, Table


class Side(NamedTuple):
    """The rows or the columns that are cut into blocks."""

    extent: Number
    block: Number
    least: Number  # a shorter remainder joins the last block
    strides: Dynamic[tuple[Any, ...]]  # of each array


class BlockLoop(NamedTuple):
    """A loop over blocks or over an outer axis, and how far each of its turns moves."""

    turns: Number
    rows: Number
    columns: Number
    strides: Dynamic[tuple[Any, ...]]


class BlockGrid(NamedTuple):
    rows: Side
    columns: Side
    inner_strides: Dynamic[tuple[Any, ...]]
    loops: Any  # a table of `BlockLoop`, the innermost first


class Blocking(NamedTuple):
    """A remainder of under `least` rows or columns, by default a block's, joins the last block."""

    outer: Sequence[Axis]  # outermost first
    rows: Axis
    columns: Axis
    inner: Axis  # the kernel walks all of it in each block: a sweep's channels, a product's depth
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

    def grid(self) -> tuple[BlockGrid, int]:
        """The parameters for `each_block`, and the launch's number of units."""
        outer, rows, columns, inner, block_rows, block_columns, inside, rows_first, least = self
        least_rows, least_columns = least or (block_rows, block_columns)
        loops = []
        if more := max(0, columns.extent - least_columns) // block_columns:
            steps = tuple([stride * block_columns for stride in columns.strides])
            loops.append(BlockLoop(1 + more, 0, block_columns, steps))
        if more := max(0, rows.extent - least_rows) // block_rows:
            steps = tuple([stride * block_rows for stride in rows.strides])
            loops.append(BlockLoop(1 + more, block_rows, 0, steps))
        if rows_first:
            loops.reverse()
        others = [BlockLoop(extent, 0, 0, strides) for extent, strides in reversed(outer)]
        loops = others[:inside] + loops + others[inside:] or [BlockLoop(1, 0, 0, rows.strides)]
        grid = BlockGrid(
            Side(rows.extent, block_rows, least_rows, rows.strides),
            Side(columns.extent, block_columns, least_columns, columns.strides),
            inner.strides,
            Table(tuple(loops)),
        )
        return grid, prod([loop.turns for loop in loops])


class Plane(NamedTuple):
    """One array within a block. Strides are in bytes."""

    start: Pointer
    row_stride: Value
    column_stride: Value
    inner_stride: Value
    following: Value  # from the start to that of the next block, as a rule

    def row(self, index: Value) -> Plane:
        return self._replace(start=self.start.plus_bytes(index * self.row_stride))


class Block(NamedTuple):
    planes: list[Plane]  # each input, then the output
    rows: Value
    columns: Value


def each_block(k: KernelBuilder, grid: BlockGrid, dtypes: Sequence[np.dtype]) -> Iterator[Block]:
    """Loop over the launch's units."""
    innermost = grid.loops.row(0)

    def extent(side: Side, start: Value) -> Value:
        remaining = side.extent - start
        return k.where(remaining < side.block + side.least, remaining, side.block)

    def moves(loop: BlockLoop) -> tuple[Value, ...]:
        return loop.rows, loop.columns, *loop.strides

    unit = k.variable(k.begin)
    for _ in k.loop_while(lambda: unit.value < k.end):
        # Division finds a unit's place, once for each run of the innermost loop.
        places = [k.variable(0) for _ in moves(innermost)]
        rest = k.variable(unit.value.bits)
        for depth in k.range(grid.loops.length):
            loop = grid.loops.row(depth)
            turn = (rest.value % loop.turns.bits).view(depth.dtype)
            rest.value //= loop.turns.bits
            for place, move in zip(places, moves(loop), strict=True):
                place.value += turn * move
        run = k.min(innermost.turns - unit.value % innermost.turns, k.end - unit.value)
        for _ in k.range(run):
            row, column, *offsets = (place.value for place in places)
            strides = grid.rows.strides, grid.columns.strides, grid.inner_strides, innermost.strides
            planes = [
                Plane(k.array(index, dtype).plus_bytes(offset), *own)
                for index, (dtype, offset, *own) in enumerate(
                    zip(dtypes, offsets, *strides, strict=True)
                )
            ]
            yield Block(planes, extent(grid.rows, row), extent(grid.columns, column))
            for place, move in zip(places, moves(innermost), strict=True):
                place.value += move
        unit.value += run
