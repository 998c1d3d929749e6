"""Kernel code that computes an expression along the rows of a block.

A row is a run of columns, each with a few channels (usually one). Vectors follow the output: if it
interleaves the channels so do they, and otherwise each holds one channel. Inputs are gathered to
match, whatever their own order.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelwise.backends.cpu.common.blocks import BlockGrid, Plane, each_block
from kernelwise.backends.cpu.sweep.nest import Arithmetic
from kernelwise.codegen import lower_expression
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.shuffles import Gatherer, Run
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.runtime.parameters import Number

CACHE_LINE = 64

Elements: TypeAlias = tuple[tuple[int, int], ...]  # the (column, channel) in each lane


class Steps(NamedTuple):
    """An array's strides in elements, where they are part of the code; else None."""

    column: int | None
    channel: int | None = 0


class SweepSizes(NamedTuple):
    grid: BlockGrid
    in_place: Number  # if so, no element may be computed twice
    scratch_pitch: Number  # bytes between the rows of a transposed block in scratch
    tiles: tuple[Any, ...]


class RowStyle(NamedTuple):
    """All that the code is specialised on."""

    arithmetic: Arithmetic
    steps: tuple[Steps, ...]
    lanes: int
    unroll: int = 1
    channels: int = 1
    stream: bool = False
    flag: bool = False  # store nothing, but set the output word if the expression is ever true
    # If set, each run of so many lanes takes its columns from the same run of the inputs' vectors
    # and is stored apart, so that no shuffle crosses the segments of a register.
    segment: int = 0

    @property
    def interleaved(self) -> bool:
        return self.channels > 1 and self.steps[-1] == (self.channels, 1)

    @property
    def carriers(self) -> list[np.dtype]:
        return [carrier(dtype) for dtype in self.arithmetic.dtypes]

    def vectors(self, lanes: int) -> list[Elements]:
        """The vectors that cover `lanes` columns."""
        if self.interleaved:
            flat = [divmod(index, self.channels) for index in range(lanes * self.channels)]
            run = min(lanes, self.segment or lanes)
            runs = [flat[start : start + run] for start in range(0, len(flat), run)]
            return [tuple(chain(*runs[first :: self.channels])) for first in range(self.channels)]
        return [
            tuple((column, channel) for column in range(lanes)) for channel in range(self.channels)
        ]


class _Window:
    """One array's part of some neighbouring columns."""

    def __init__(
        self, plane: Plane, steps: Steps, column: Index, elements: Sequence[tuple[int, int]]
    ) -> None:
        self._steps = steps
        if steps.column is None:
            start = plane.start.plus_bytes(column * plane.column_stride)
        else:
            start = plane.start + column * steps.column
        offsets: dict[tuple[int, int], list[int]] = {}
        for element in elements:
            run, offset = self._locate(element)
            offsets.setdefault(run, []).append(offset)
        self._runs: dict[Hashable, Run] = {}
        for run, reached in offsets.items():
            columns, channels = run
            pointer = start.plus_bytes(columns and plane.column_stride * columns)
            pointer = pointer.plus_bytes(channels and plane.inner_stride * channels)
            self._runs[run] = Run(pointer, min(reached), max(reached))
        self._gatherer = Gatherer(start.k, self._runs)

    def _locate(self, element: tuple[int, int]) -> tuple[tuple[int, int], int]:
        """An element's run, named by the run-time strides that lead to it, and its offset."""
        (column, channel), steps = element, self._steps
        run = (column if steps.column is None else 0, channel if steps.channel is None else 0)
        return run, column * (steps.column or 0) + channel * (steps.channel or 0)

    def load(self, elements: Elements) -> Value:
        return self._gatherer.gather([self._locate(element) for element in elements])

    def pointer(self, element: tuple[int, int]) -> Pointer:
        run, offset = self._locate(element)
        return self._runs[run].pointer + offset


class _Row:
    def __init__(self, k: KernelBuilder, style: RowStyle, planes: Sequence[Plane]) -> None:
        self.k, self.style, self.planes = k, style, planes
        self._expr = style.arithmetic.expr
        self._fixed = [index for index in style.arithmetic.used if style.steps[index].column == 0]
        self._hoisted: dict[Hashable, dict[Expr, Value]] = {}
        for vector in style.vectors(style.lanes) + style.vectors(1):
            if self._channels_in(vector) not in self._hoisted:
                fixed = {
                    i: _Window(planes[i], style.steps[i], 0, vector).load(vector)
                    for i in self._fixed
                }
                self._hoisted[self._channels_in(vector)] = lower_expression.hoist(
                    k, self._expr, fixed
                )

    def _channels_in(self, vector: Elements) -> tuple[int, ...]:
        channels = tuple(channel for _, channel in vector)
        return channels if len(set(channels)) > 1 else channels[:1]

    def _windows(self, column: Index, vectors: Sequence[Elements]) -> dict[int, _Window]:
        elements = [element for vector in vectors for element in vector]
        varying = [index for index in (*self.style.arithmetic.used, -1) if index not in self._fixed]
        return {i: _Window(self.planes[i], self.style.steps[i], column, elements) for i in varying}

    def _evaluate(self, windows: dict[int, _Window], vector: Elements) -> Value:
        known = self._hoisted[self._channels_in(vector)]
        return lower_expression.evaluate(
            self.k, self._expr, lambda i: windows[i].load(vector), known
        )

    def compute(self, column: Value, lanes: int, unroll: int = 1, stream: bool = False) -> None:
        """Compute and store `unroll` times `lanes` columns."""
        vectors, results = self.style.vectors(lanes), []
        for copy in range(unroll):
            windows = self._windows(column + copy * lanes, vectors)
            for vector in vectors:
                value = self._evaluate(windows, vector)
                results.append((vector, windows[-1], value))
        if not self.style.interleaved:
            results.sort(key=lambda result: result[0])  # finish one channel's cache line first
        for vector, output, value in results:
            self._store(output, vector, value.spread(lanes), stream)

    def _store(self, output: _Window, vector: Elements, value: Value, stream: bool) -> None:
        if self.style.flag:
            with self.k.when(value.any()):
                self.planes[-1].start.view(int64).store(0, self.k.index(1))
        elif stream:
            output.pointer(vector[0]).stream(0, value)
        elif 0 < (run := self.style.segment) < value.lanes:
            for element, part in zip(vector[::run], value.split(run), strict=True):
                output.pointer(element).store(0, part)
        elif self.style.interleaved or self.style.steps[-1].column == 1:
            output.pointer(vector[0]).store(0, value)
        else:
            for lane, element in enumerate(vector):
                output.pointer(element).store(0, value.lane(lane))

    def aligned_from(self, columns: Value) -> Value:
        """The first column at which every output channel starts a cache line, else `columns`."""
        k, output = self.k, self.planes[-1]
        width = output.start.dtype.itemsize * (self.style.steps[-1].column or 1)
        # With three channels to a column, the distance to a line's start is divided modulo 64.
        even = width & -width
        distance = (-output.start.address & (CACHE_LINE - 1)) >> (even.bit_length() - 1)
        first = distance * pow(width // even, -1, CACHE_LINE) & (max(CACHE_LINE // even, 1) - 1)
        address = output.start.address + first * width
        if not self.style.interleaved and self.style.channels > 1:
            address |= output.inner_stride
        return k.where((address & (CACHE_LINE - 1)) == 0, k.min(first, columns), columns)


def compute_row(
    k: KernelBuilder, style: RowStyle, planes: Sequence[Plane], columns: Value, in_place: Value
) -> None:
    row, lanes = _Row(k, style, planes), style.lanes

    def by_single_vectors(start: Value, stop: Value, floor: Index) -> None:
        """The last vector overlaps the one before, as far back as `floor`, where it may."""
        exact = (in_place != 0) | (stop - floor < lanes)
        vectors_stop = k.where(exact, stop - ((stop - start) & (lanes - 1)), stop)
        for column in k.range(start, vectors_stop, lanes):
            row.compute(k.min(column, stop - lanes), lanes)
        if lanes > 1:
            for column in k.range(vectors_stop, stop):
                row.compute(column, 1)

    step = lanes * style.unroll
    if step == lanes and not style.stream:
        by_single_vectors(k.index(0), columns, 0)
        return
    first = row.aligned_from(columns) if style.stream else k.index(0)
    last = columns - ((columns - first) & (step - 1))
    for column in k.range(first, last, step):
        row.compute(column, lanes, style.unroll, style.stream)
    if not style.stream:
        by_single_vectors(last, columns, 0)
        return
    # An ordinary store into a streamed line costs a trip to memory, so the edges do not overlap.
    for edge in k.range(2):
        start = k.where(edge == 0, 0, last)
        by_single_vectors(start, k.where(edge == 0, first, columns), start)


def rows_kernel(k: KernelBuilder, style: RowStyle, sizes: SweepSizes) -> None:
    for block in each_block(k, sizes.grid, style.carriers):
        for row in k.range(block.rows):
            compute_row(
                k, style, [plane.row(row) for plane in block.planes], block.columns, sizes.in_place
            )
