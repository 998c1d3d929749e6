"""Cuts a loop nest into blocks of rows and columns, which are the units that threads share.

`Blocking` gives a launch's parameters, and `each_block` is the kernel code that reads them.
Extents, strides and even the rank are run-time values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value, Variable
from kernelwise.core.arrays.sizes import at_least, is_symbolic, maximum, minimum, where
from kernelwise.core.arrays.sweep import Axis
from kernelwise.runtime.parameters import Deferred, Dynamic, Number, Table


class BlockedAxis(NamedTuple):
    """The rows or the columns that are cut into blocks."""

    extent: Number
    block: Number
    least: Number  # a remainder shorter than this joins the last block
    strides: Dynamic[tuple[Any, ...]]  # of each array


class BlockLoop(NamedTuple):
    """A loop over blocks or over an outer axis, and how far each of its iterations advances."""

    iterations: Number
    rows: Number
    columns: Number
    strides: Dynamic[tuple[Any, ...]]


class BlockAxes(NamedTuple):
    rows: BlockedAxis
    columns: BlockedAxis
    inner_strides: Dynamic[tuple[Any, ...]]


class BlockGrid(NamedTuple):
    # The axes are loaded for each block. Held in registers from entry, they would make the loop
    # over rows spill its strides.
    axes: Any  # a `Deferred` of `BlockAxes`
    loops: Any  # a table of `BlockLoop`, the innermost first


class Blocking(NamedTuple):
    """A loop nest, and the size and order of the blocks that its rows and columns are cut into."""

    outer: Sequence[Axis]  # outermost first
    rows: Axis
    columns: Axis
    inner: Axis  # the kernel walks all of it in each block: a sweep's channels, a product's depth
    block_rows: int
    block_columns: int
    inside: int = 0  # how many of the last outer axes run inside the loops over blocks
    rows_first: bool = False  # whether consecutive blocks go down rather than across
    # A remainder of fewer (rows, columns) than this joins the last block. The default is a block.
    least: tuple[int, int] | None = None

    @property
    def largest_block(self) -> tuple[int, int]:
        def largest(extent: int, block: int, least: int) -> int:
            rest = extent % block
            return minimum(extent, block + where(at_least(rest, least), 0, rest))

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
        if is_symbolic(more := maximum(0, columns.extent - least_columns) // block_columns) or more:
            steps = tuple([stride * block_columns for stride in columns.strides])
            loops.append(BlockLoop(1 + more, 0, block_columns, steps))
        if is_symbolic(more := maximum(0, rows.extent - least_rows) // block_rows) or more:
            steps = tuple([stride * block_rows for stride in rows.strides])
            loops.append(BlockLoop(1 + more, block_rows, 0, steps))
        if rows_first:
            loops.reverse()
        others = [BlockLoop(extent, 0, 0, strides) for extent, strides in reversed(outer)]
        loops = others[:inside] + loops + others[inside:] or [BlockLoop(1, 0, 0, rows.strides)]
        axes = BlockAxes(
            BlockedAxis(rows.extent, block_rows, least_rows, rows.strides),
            BlockedAxis(columns.extent, block_columns, least_columns, columns.strides),
            inner.strides,
        )
        grid = BlockGrid(Deferred(axes), Table(tuple(loops)))
        return grid, prod([loop.iterations for loop in loops])


class BlockOperand(NamedTuple):
    """One array's part of a block. Strides are in bytes."""

    start: Pointer
    row_stride: Value
    column_stride: Value
    inner_stride: Value
    next_block: Value  # the offset of the next block's start, unless the innermost loop ends here

    def row(self, index: Value) -> BlockOperand:
        return self._replace(start=self.start.plus_bytes(index * self.row_stride))

    def column(self, index: Value) -> BlockOperand:
        return self._replace(start=self.start.plus_bytes(index * self.column_stride))


class MatrixBlock(NamedTuple):
    """One block as the kernel sees it."""

    operands: list[BlockOperand]  # each input, then the output
    rows: Value
    columns: Value


def each_block(
    k: KernelBuilder, grid: BlockGrid, dtypes: Sequence[np.dtype]
) -> Iterator[MatrixBlock]:
    """Loop over the launch's blocks, from `k.begin` to `k.end`."""

    def extent(axis: BlockedAxis, start: Value) -> Value:
        remaining = axis.extent - start
        return k.where(remaining < axis.block + axis.least, remaining, axis.block)

    def advance(places: list[Variable], loop: BlockLoop, times: Index = 1) -> None:
        for place, move in zip(places, (loop.rows, loop.columns, *loop.strides), strict=True):
            place.value += times * move

    unit = k.variable(k.begin)
    for _ in k.loop_while(lambda: unit.value < k.end):
        # Dividing is slow, so a unit's position is found once per pass of the innermost loop.
        row, column, *offsets = places = [k.variable(0) for _ in range(2 + len(dtypes))]
        rest = k.variable(unit.value.bits)
        for depth in k.range(grid.loops.length):
            loop = grid.loops.row(depth)
            advance(places, loop, (rest.value % loop.iterations.bits).view(depth.dtype))
            rest.value //= loop.iterations.bits
        iterations = grid.loops.row(0).iterations
        run = k.min(iterations - unit.value % iterations, k.end - unit.value)
        for _ in k.range(run):
            rows, columns, inner_strides = grid.axes()
            strides = rows.strides, columns.strides, inner_strides, grid.loops.row(0).strides
            operands = [
                BlockOperand(
                    k.array(i, dtype).plus_bytes(offsets[i].value), *(own[i] for own in strides)
                )
                for i, dtype in enumerate(dtypes)
            ]
            yield MatrixBlock(operands, extent(rows, row.value), extent(columns, column.value))
            advance(places, grid.loops.row(0))
        unit.value += run
