"""The code of a recurrent layer's time loop.

A unit of work is one direction of a group of batch rows, from the first step to the last. A step
multiplies the rows' states by the packed weights, and then computes all gates in one pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import strided_offset, tile_starts
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.common.strided import VectorAccess
from kernelwise.backends.cpu.gemm.microkernel import along_depth, multiply_tile
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths import vector_maths
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.integers import ceil_div, floor_power_of_two
from kernelwise.ops.cells import Cell, Stage, Terms
from kernelwise.runtime.parameters import Dynamic, Number


class RecurrentStyle(NamedTuple):
    """The launch's arrays are those that `arrays` names, then the packed weights and scratch."""

    dtype: np.dtype
    hidden: int
    stages: tuple[Stage, ...]
    cells: tuple[Cell, ...]
    backwards: tuple[bool, ...]
    tiles: tuple[RegisterTile, ...]  # for each stage
    tile_heights: tuple[int, ...]  # those that a group's rows may need, the tallest first
    arrays: tuple[str, ...]
    accesses: tuple[VectorAccess, ...]  # along each array's last axis
    vectors: int  # how many the array `vectors` has for each direction

    @property
    def pitch(self) -> int:
        """The elements from one of a row's values in scratch to the next."""
        return ceil_div(self.hidden * self.dtype.itemsize, CACHE_LINE) * self._line

    @property
    def _line(self) -> int:
        return CACHE_LINE // self.dtype.itemsize

    @property
    def values(self) -> list[str]:
        """A row's values in scratch. A state has two places, which the steps write by turns."""
        *earlier, last = self.stages
        return [*last.writes, *last.writes, *(name for stage in earlier for name in stage.writes)]

    @property
    def row_pitch(self) -> int:
        """The values, the sums, and a line that keeps the rows in different sets of the cache."""
        return (len(self.values) + self.stages[-1].gates.stop) * self.pitch + self._line

    def panels(self, stage: int) -> int:
        return ceil_div(len(self.stages[stage].gates) * self.hidden, self.tiles[stage].width)

    def packed_start(self, stage: int) -> int:
        """In elements. The order is stage, direction, panel, depth, column."""
        columns = sum(self.panels(n) * self.tiles[n].width for n in range(stage))
        return columns * self.hidden * len(self.backwards)


class RecurrentSizes(NamedTuple):
    steps: Number
    batch: Number
    group_rows: Number
    strides: Dynamic[tuple[tuple[int, ...], ...]]  # of each array


class _Group:
    """The code for one unit of work."""

    def __init__(
        self, k: KernelBuilder, style: RecurrentStyle, sizes: RecurrentSizes, unit: Value
    ) -> None:
        self.k, self.style, self.sizes = k, style, sizes
        directions, count = len(style.backwards), len(style.arrays)
        self.direction = unit % directions
        self.first = unit // directions * sizes.group_rows
        self.rows = k.min(sizes.group_rows, sizes.batch - self.first)
        self.packed, self.scratch = (k.array(count + n, style.dtype) for n in range(2))
        self.lanes = min(k.lanes(style.dtype), floor_power_of_two(style.hidden))
        self.states = style.stages[-1].writes

    def _locate(self, name: str, at: list[Index]) -> tuple[VectorAccess, Pointer, Index]:
        number = self.style.arrays.index(name)
        access, (*outer, last) = self.style.accesses[number], self.sizes.strides[number]
        start = access.array(self.k, number).plus_bytes(strided_offset(self.k, at[:-1], outer))
        return access, access.advance(start, last, at[-1]), last

    def _load(self, name: str, *at: Index) -> Value:
        access, place, stride = self._locate(name, [*at])
        return access.load(place, stride, self.lanes).spread(self.lanes)

    def _store(self, name: str, value: Value, *at: Index) -> None:
        access, place, stride = self._locate(name, [*at])
        access.store(place, stride, value)

    def _length(self, row: Value) -> Value:
        if "lengths" not in self.style.arrays:
            return self.k.index(self.sizes.steps)
        _, place, _ = self._locate("lengths", [self.first + row])
        return self.k.min(place.scalar().convert(dtypes.int64), self.sizes.steps)

    def _value(self, name: str, row: Index, step: Index) -> Pointer:
        """Where a row has this value before the step."""
        style = self.style
        turn = (step & 1) * len(self.states) if name in self.states else 0
        return (
            self.scratch + row * style.row_pitch + (turn + style.values.index(name)) * style.pitch
        )

    def _sums(self, row: Value) -> Pointer:
        style = self.style
        return self.scratch + row * style.row_pitch + len(style.values) * style.pitch

    def _columns(self) -> Iterator[Value]:
        return tile_starts(self.k, self.style.hidden, self.lanes)

    def _zero(self) -> Value:
        return self.k.constant(0, self.style.dtype, self.lanes)

    def start(self) -> Value:
        """Sets the initial states, and gives the longest row's length."""
        k, longest = self.k, self.k.variable(0)
        for row in k.range(self.rows):
            longest.value = k.max(longest.value, self._length(row))
            for column in self._columns():
                for name in self.states:
                    given, at = name in self.style.arrays, (self.first + row, column)
                    value = self._load(name, self.direction, *at) if given else self._zero()
                    for turn in range(2):  # a row without steps is still multiplied
                        self._value(name, row, turn).store(column, value)
        return longest.value

    def _row_tiles(self) -> Iterator[tuple[Value, int]]:
        tallest, *others = self.style.tile_heights
        rest = self.rows % tallest
        for row in self.k.range(0, self.rows - rest, tallest):
            yield row, tallest
        for height in others:
            with self.k.when(rest == height):
                yield self.rows - rest, height

    def multiply(self, number: int, step: Value) -> None:
        k, style = self.k, self.style
        stage, tile, panels = style.stages[number], style.tiles[number], style.panels(number)
        size, columns = style.dtype.itemsize, len(stage.gates) * style.hidden
        for turn in k.range(panels):
            # Each step starts with the panels that the one before left in the caches.
            panel = k.where((step & 1) == 0, turn, panels - 1 - turn)
            at = (self.direction * panels + panel) * (style.hidden * tile.width)
            b = self.packed + style.packed_start(number) + at
            column = k.min(panel * tile.width, columns - tile.width)
            for row, height in self._row_tiles():
                a = [self._value(stage.factor, row + n, step) for n in range(height)]
                part = tile._replace(rows=height)
                depth = along_depth(a, size, b, tile.width * size, style.hidden)
                sums = multiply_tile(k, part, style.dtype, depth, None, height > 2, part.chains)
                for n, v in sums:
                    self._sums(row + n).store(column + v * tile.lanes, sums[n, v])

    def _cells(self) -> Iterator[Cell]:
        distinct = dict.fromkeys(self.style.cells)
        for number, cell in enumerate(distinct):
            with self.k.when(self.direction == number) if len(distinct) > 1 else nullcontext():
                yield cell

    def _gates(self, stage: Stage, cell: Cell, row: Value, step: Value, time: Value) -> None:
        style, hidden, lanes = self.style, self.style.hidden, self.lanes
        at = time, self.first + row, self.direction
        for column in self._columns():
            terms = Terms(
                [self._load("x", *at, column + n * hidden) for n in stage.gates],
                [self._sums(row).load(column + n * hidden, lanes) for n in range(len(stage.gates))],
                [self._load("vectors", at[2], column + n * hidden) for n in range(style.vectors)],
                {name: self._value(name, row, step).load(column, lanes) for name in stage.reads},
            )
            results = stage.compute(vector_maths, cell, terms)
            for name, value in zip(stage.writes, results, strict=True):
                self._value(name, row, step + 1).store(column, value)
                if name == "h":
                    self._store("y", value, *at, column)

    def compute_gates(self, stage: Stage, step: Value) -> None:
        k, backwards = self.k, self.style.backwards
        first_backwards = backwards.index(True) if any(backwards) else len(backwards)
        for row in k.range(self.rows):
            length = self._length(row)
            with k.when(step < length):
                time = k.where(self.direction >= first_backwards, length - 1 - step, step)
                for cell in self._cells():
                    self._gates(stage, cell, row, step, time)

    def finish(self) -> None:
        k = self.k
        for row in k.range(self.rows):
            length, at = self._length(row), self.first + row
            for column in self._columns():
                for name in self.states:
                    value = self._value(name, row, length).load(column, self.lanes)
                    value = k.where(length > 0, value, 0)
                    self._store(f"final {name}", value, self.direction, at, column)
            for time in k.range(length, self.sizes.steps) if "lengths" in self.style.arrays else ():
                for column in self._columns():
                    self._store("y", self._zero(), time, at, self.direction, column)


def recurrent_kernel(k: KernelBuilder, style: RecurrentStyle, sizes: RecurrentSizes) -> None:
    for unit in k.range(k.begin, k.end):
        group = _Group(k, style, sizes, unit)
        for step in k.range(group.start()):
            for number, stage in enumerate(style.stages):
                group.multiply(number, step)
                group.compute_gates(stage, step)
        group.finish()
