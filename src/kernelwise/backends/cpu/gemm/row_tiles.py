"""Cuts rows into register tiles, and finishes their sums from scratch through the epilogue.

It serves kernels whose rows are a result's leading axes, and whose last panel is padded. The
epilogue is compiled once, however many heights the tiles have.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernelwise.backends.cpu.common.loops import pointers_at, tile_starts, unravel_index
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Builder, Index, Pointer, Value
from kernelwise.core.arrays.integers import floor_power_of_two
from kernelwise.core.arrays.sizes import always_equal
from kernelwise.core.arrays.sweep import Axis, merge_axes
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Dynamic, Static


class ResultRows(NamedTuple):
    """Where the rows of the epilogue's operands and of the output lie. Strides are in bytes."""

    extents: Dynamic[tuple[Any, ...]]  # of the axes that number the rows, but for the first
    strides: Dynamic[tuple[tuple[Any, ...], ...]]  # of each array, along those axes
    across: Dynamic[tuple[Any, ...]]  # of each array, from one column to the next

    def starts(self, arrays: Sequence[Pointer], row: Value) -> list[Pointer]:
        return pointers_at(arrays, unravel_index(row, self.extents), self.strides)


def describe_results(problem: Problem) -> tuple[EpilogueStore, ResultRows, list[tuple[int, int]]]:
    """Also gives the places of those arrays."""
    epilogue, output = problem.detail.epilogue, problem.output
    slots = [*(slot for slot, _ in epilogue.operands), len(problem.inputs)]
    *leading, across = zip(*(own for _, own in epilogue.operands), output.strides, strict=True)
    axes = [Axis(*x) for x in zip(output.shape, leading, strict=False) if not always_equal(x[0], 1)]
    extents, strides = zip(*merge_axes(axes) or [Axis(1, (0,) * len(slots))], strict=True)
    known = [[Static(0) if always_equal(n, 0) else n for n in along] for along in strides]
    dtypes = [(*problem.inputs, output)[slot].dtype for slot in slots]
    store = EpilogueStore(epilogue.expr, tuple(map(VectorAccess.of, dtypes, across)))
    rows = ResultRows(extents[1:], tuple(zip(*known, strict=True)), across)
    return store, rows, [(slot, 0) for slot in slots]


class PanelWidths(NamedTuple):
    """How many of a panel's columns lie in the result. 0 means that there is no such panel."""

    whole: int
    last: int

    @staticmethod
    def of(columns: int, width: int) -> PanelWidths:
        return PanelWidths(width * (columns >= width), columns % width)

    def each(self, remaining: Value) -> Iterator[int]:
        """Emit a branch for each width, given the columns from the panel's first to the end."""
        if not all(self):
            yield max(self)
            return
        with remaining.k.when(remaining >= self.whole):
            yield self.whole
        with remaining.k.when(remaining < self.whole):
            yield self.last


def _vectors(k: Builder, width: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """The start and the lanes of each vector in a row. More than two make a loop."""
    if width > 2 * lanes:
        yield from ((at, lanes) for at in tile_starts(k, width, lanes))
        return
    yield 0, lanes
    if rest := width - lanes:
        last = 1 << (rest - 1).bit_length()
        yield width - last, last


class Results:
    """The result's arrays inside a kernel. They are the launch's last, from number `first` on."""

    def __init__(
        self, k: KernelBuilder, epilogue: EpilogueStore, rows: ResultRows, first: int
    ) -> None:
        self.epilogue, self.rows = epilogue, rows
        self.arrays = [access.array(k, n) for n, access in enumerate(epilogue.arrays, first)]
        self.scratch_number = first + len(self.arrays)

    def at_column(self, column: Value) -> list[Pointer]:
        return self.epilogue.advance(self.arrays, self.rows.across, column)

    def finish(
        self, sums: Pointer, pitch: int, row: Value, count: Value, column: Value, width: int
    ) -> None:
        """Store `count` rows of `width` sums, whose first is at this row and column."""
        k, epilogue, across = sums.k, self.epilogue, self.rows.across
        # Two registers hide each other's latency, and narrow to bytes as cheaply as one.
        lanes = min(2 * k.lanes(sums.dtype), floor_power_of_two(width))
        arrays = self.at_column(column)
        for done in k.range(count):
            places = self.rows.starts(arrays, row + done)
            for at, own in _vectors(k, width, lanes):
                total = sums.load(done * pitch + at, own)
                epilogue.store(total, epilogue.advance(places, across, at), across)


def tile_count(rows: Value, tallest: int) -> Value:
    return (rows + (tallest - 1)) // tallest


def each_tile(rows: Value, tiles: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over each tile's number, first row and height. The heights differ by one at most."""
    k, lowest, taller = rows.k, rows // tiles, rows % tiles
    for number in k.range(tiles):
        first = number * lowest + k.min(number, taller)
        yield number, first, k.where(number < taller, lowest + 1, lowest)


def tile_heights(tallest: int, rows: int) -> tuple[int, ...]:
    """The heights that get code, tallest first. Only a block of few rows has other heights."""
    if always_equal(rows, 1):
        return (1,)
    return tuple(sorted({tallest, tallest - 1, tallest // 2} - {0}, reverse=True))


def by_height(height: Value, heights: Sequence[int]) -> Iterator[int]:
    """Emit a branch for each of the `heights`. A tile takes the lowest that holds it."""
    for known, lower in zip(heights, (*heights[1:], 0), strict=True):
        with height.k.when((height <= known) & (height > lower)):
            yield known
