"""Kernel code that computes an expression along the rows of a block.

A row is a run of columns, each with a few channels (usually one). Lanes follow the output's order:
a vector interleaves the channels if the output does, and otherwise holds one channel. The inputs
are shuffled to match, whatever their own order.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np

from kernelwise.backends.cpu.common.blocks import BlockGrid, BlockOperand, each_block
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.sweep.nest import ExprSummary
from kernelwise.codegen import lower_expression
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.shuffles import Span, VectorLoader
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.runtime.parameters import Number

Elements: TypeAlias = tuple[tuple[int, int], ...]  # the (column, channel) in each lane


class ElementStrides(NamedTuple):
    """An array's compiled-in strides, in elements. None stands for one that is read at run time."""

    column: int | None
    channel: int | None = 0


class Tile(NamedTuple):
    """The register tile in which one input is transposed. Each row is `vectors` of `lanes`."""

    input: int
    rows: int
    lanes: int
    vectors: int
    any_size: bool  # whether a block may be smaller than the tile
    # If the whole axis is shorter than the tile, its extent; else 0. The tile then runs over into
    # the next column of the input, or the next row of the output, which must follow without a gap.
    short_rows: int = 0
    short_columns: int = 0

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors


class SweepSizes(NamedTuple):
    grid: BlockGrid
    in_place: Number  # if so, no element may be computed twice
    scratch_pitch: Number  # bytes between the rows of a transposed block in scratch


class SweepStyle(NamedTuple):
    """What is compiled into a sweep's code."""

    summary: ExprSummary
    strides: tuple[ElementStrides, ...]
    lanes: int
    unroll: int = 1
    channels: int = 1
    stream: bool = False  # use non-temporal stores
    only_checks: bool = False  # store no result, but set the output word if any result is true
    # If not 0, this many lanes fill a 16-byte segment. Each segment of a result is then computed
    # from the same segment of the inputs and stored separately, so no shuffle crosses segments.
    segment: int = 0
    tiles: tuple[Tile, ...] = ()  # for the kernels that transpose
    prefetch_input: bool = False
    prefetch_output: bool = False
    flat: bool = False  # a block's rows follow each other in every array, and are computed as one

    @property
    def interleaved(self) -> bool:
        return self.channels > 1 and self.strides[-1] == (self.channels, 1)

    @property
    def carriers(self) -> list[np.dtype]:
        return [carrier(dtype) for dtype in self.summary.dtypes]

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


class _ArraySlice:
    """Loads and addresses one array's elements in a few neighbouring columns."""

    def __init__(
        self, plane: BlockOperand, strides: ElementStrides, column: Index, elements: Elements
    ) -> None:
        self._strides = strides
        if strides.column is None:
            start = plane.start.plus_bytes(column * plane.column_stride)
        else:
            start = plane.start + column * strides.column
        offsets: dict[tuple[int, int], list[int]] = {}
        for element in elements:
            span, offset = self._locate(element)
            offsets.setdefault(span, []).append(offset)
        self._spans: dict[Hashable, Span] = {}
        for span, reached in offsets.items():
            columns, channels = span
            pointer = start.plus_bytes(columns and plane.column_stride * columns)
            pointer = pointer.plus_bytes(channels and plane.inner_stride * channels)
            self._spans[span] = Span(pointer, min(reached), max(reached))
        self._loader = VectorLoader(start.k, self._spans)

    def _locate(self, element: tuple[int, int]) -> tuple[tuple[int, int], int]:
        """An element's span, as its counts of run-time strides, and its offset in that span."""
        (column, channel), strides = element, self._strides
        span = (column if strides.column is None else 0, channel if strides.channel is None else 0)
        return span, column * (strides.column or 0) + channel * (strides.channel or 0)

    def load(self, elements: Elements) -> Value:
        return self._loader.gather([self._locate(element) for element in elements])

    def pointer(self, element: tuple[int, int]) -> Pointer:
        span, offset = self._locate(element)
        return self._spans[span].pointer + offset


class _Row:
    """Computes one row. What depends only on inputs that are constant along it is hoisted."""

    def __init__(self, k: KernelBuilder, style: SweepStyle, planes: Sequence[BlockOperand]) -> None:
        self.k, self.style, self.planes = k, style, planes
        self._expr = style.summary.expr
        self._invariant = [i for i in style.summary.used if style.strides[i].column == 0]
        self._hoisted: dict[Hashable, dict[Expr, Value]] = {}
        for vector in style.vectors(style.lanes) + style.vectors(1):
            if (key := self._channels_in(vector)) not in self._hoisted:
                fixed = {i: self._slice(i, 0, vector).load(vector) for i in self._invariant}
                self._hoisted[key] = lower_expression.hoist(k, self._expr, fixed)

    def _channels_in(self, vector: Elements) -> tuple[int, ...]:
        channels = tuple(channel for _, channel in vector)
        return channels if len(set(channels)) > 1 else channels[:1]

    def _slice(self, array: int, column: Index, elements: Elements) -> _ArraySlice:
        return _ArraySlice(self.planes[array], self.style.strides[array], column, elements)

    def _slices(self, column: Index, vectors: Sequence[Elements]) -> dict[int, _ArraySlice]:
        elements = tuple(chain(*vectors))
        varying = [i for i in (*self.style.summary.used, -1) if i not in self._invariant]
        return {i: self._slice(i, column, elements) for i in varying}

    def _evaluate(self, slices: dict[int, _ArraySlice], vector: Elements) -> Value:
        k, known = self.k, self._hoisted[self._channels_in(vector)]
        return lower_expression.evaluate(k, self._expr, lambda i: slices[i].load(vector), known)

    def compute(self, column: Value, lanes: int, unroll: int = 1, stream: bool = False) -> None:
        """Compute and store `unroll` times `lanes` columns."""
        vectors, results = self.style.vectors(lanes), []
        for copy in range(unroll):
            slices = self._slices(column + copy * lanes, vectors)
            for vector in vectors:
                value = self._evaluate(slices, vector)
                results.append((vector, slices[-1], value))
        if not self.style.interleaved:
            results.sort(key=lambda result: result[0])  # finish one channel's cache line first
        for vector, output, value in results:
            self._store(output, vector, value.spread(lanes), stream)

    def _store(self, output: _ArraySlice, vector: Elements, value: Value, stream: bool) -> None:
        if self.style.only_checks:
            with self.k.when(value.any()):
                self.planes[-1].start.view(int64).store(0, self.k.index(1))
        elif stream:
            output.pointer(vector[0]).stream(0, value)
        elif 0 < (run := self.style.segment) < value.lanes:
            for element, part in zip(vector[::run], value.split(run), strict=True):
                output.pointer(element).store(0, part)
        elif self.style.interleaved or self.style.strides[-1].column == 1:
            output.pointer(vector[0]).store(0, value)
        else:
            for lane, element in enumerate(vector):
                output.pointer(element).store(0, value.lane(lane))

    def first_aligned_column(self, columns: Value) -> Value:
        """The first column at which every output channel starts a cache line, else `columns`."""
        k, output = self.k, self.planes[-1]
        width = output.start.dtype.itemsize * (self.style.strides[-1].column or 1)
        # With three channels to a column, the distance to a line's start is divided modulo 64.
        even = width & -width
        distance = (-output.start.address & (CACHE_LINE - 1)) >> (even.bit_length() - 1)
        first = distance * pow(width // even, -1, CACHE_LINE) & (max(CACHE_LINE // even, 1) - 1)
        address = output.start.address + first * width
        if not self.style.interleaved and self.style.channels > 1:
            address |= output.inner_stride
        return k.where((address & (CACHE_LINE - 1)) == 0, k.min(first, columns), columns)


def compute_row(
    k: KernelBuilder,
    style: SweepStyle,
    planes: Sequence[BlockOperand],
    columns: Value,
    in_place: Value,
) -> None:
    row, lanes = _Row(k, style, planes), style.lanes

    def by_single_vectors(start: Value, stop: Value, earliest: Index) -> None:
        """The tail is one overlapping vector, unless in place or it starts before `earliest`."""
        exact = (in_place != 0) | (stop - earliest < lanes)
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
    first = row.first_aligned_column(columns) if style.stream else k.index(0)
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


def rows_kernel(k: KernelBuilder, style: SweepStyle, sizes: SweepSizes) -> None:
    for block in each_block(k, sizes.grid, style.carriers):
        for row in k.range(block.rows):
            planes = [plane.row(row) for plane in block.operands]
            compute_row(k, style, planes, block.columns, sizes.in_place)
