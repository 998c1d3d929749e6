"""Kernel code for an int8 product or convolution. A unit is a block of rows times one panel.

x is read in place, through a table of addresses. The sums start at `-zero` times each column's sum
of weights, so the loop multiplies the bare bytes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelwise.backends.cpu.common.loops import each_unit
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.common.strided import EpilogueStore
from kernelwise.backends.cpu.gemm import row_tiles
from kernelwise.backends.cpu.gemm.microkernel import (
    Operands,
    WeightPrefetcher,
    along_depth,
    multiply_tile,
)
from kernelwise.backends.cpu.gemm.row_tiles import PanelWidths, ResultRows, Results
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.backends.cpu.integer.row_table import fill_table
from kernelwise.codegen.language import dot_products
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.dtypes import int8, int16, int32, int64, uint8
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.ops.integer_products import STEP
from kernelwise.runtime.parameters import Number

_UNROLL = 2  # steps


class IntegerStyle(NamedTuple):
    tile: RegisterTile
    heights: tuple[int, ...]
    widths: PanelWidths
    epilogue: EpilogueStore
    has_runs: bool
    has_list: bool  # With neither, every step is a `dot`.


class IntegerSizes(NamedTuple):
    rows: Number
    block_rows: Number
    groups: Number
    inputs: Number  # channels in a group
    outputs: Number
    taps: Number
    tap_steps: Number
    run: Number
    panel_words: Number
    padding_bytes: Number  # a multiple of a cache line
    pixels: Any  # a `Deferred` of `Pixels`
    pitch: Number
    results: ResultRows


def as_first_factor(words: Value) -> Value:
    """Activations as `dot` takes them. Where that is as int8, each is 128 less."""
    dtype = dot_products.first_byte_dtype(words.k.isa)
    return (words.view(uint8) ^ 0x80).view(int8) if dtype == int8 else words.view(uint8)


def starting_factor(zero: Value) -> Value:
    """What each column's sum of weights is multiplied by, to start its sums of `dot`s."""
    return 128 * (dot_products.first_byte_dtype(zero.k.isa) == int8) - zero.convert(int32)


def _dot(a: Value, b: Value, total: Value) -> Value:
    return dot_products.dot(total, as_first_factor(a), b.view(int8))


def _safe_dot(a: Value, b: Value, total: Value) -> Value:
    return total + dot_products.widened_sums(dot_products.pair_sums(a.view(uint8), b.view(int8)))


class _Tile:
    """One register tile's work. Its sums are kept in scratch, `tile.width` to a row."""

    def __init__(
        self,
        tile: RegisterTile,
        sizes: IntegerSizes,
        entries: Pointer,
        channel: Value,
        starts: Pointer,
        sums: Pointer,
    ) -> None:
        self._tile, self._sizes, self._entries, self._channel = tile, sizes, entries, channel
        self._sums, self._so_far = sums, sums.k.variable(starts.address)

    def _rows(self, tap: Value) -> Iterator[Pointer]:
        entries = self._entries + tap * self._sizes.pitch
        for row in range(self._tile.rows):
            yield Pointer.at(entries.scalar(row) + self._channel).view(int32)

    def _update(self) -> Iterator[tuple[int, int, Value, Pointer]]:
        """Each vector's row and number, its sums so far, and the place for its new ones."""
        tile, source = self._tile, Pointer.at(self._so_far.value).view(int32)
        for row in range(tile.rows):
            for v in range(tile.vectors):
                at = row * tile.width + v * tile.lanes
                yield row, v, source.load(at), self._sums + at
        self._so_far.value = self._sums.address

    def add_dots(self, k: KernelBuilder, weights: Pointer, prefetcher: WeightPrefetcher) -> None:
        tile, steps = self._tile, self._sizes.tap_steps

        def depth_loop() -> Iterator[Operands]:
            for tap in k.range(self._sizes.taps):
                b, rows = weights + tap * steps * tile.width, [*self._rows(tap)]
                yield from along_depth(rows, STEP, b, tile.width * STEP, steps, _UNROLL, prefetcher)

        self._add(multiply_tile(k, tile, int32, depth_loop(), prefetch=True, multiply_add=_dot))

    def _add(self, sums: Accumulators) -> None:
        for row, v, so_far, place in self._update():
            place.store(0, so_far + sums[row, v])

    def add_runs(self, k: KernelBuilder, weights: Pointer, prefetcher: WeightPrefetcher) -> None:
        """See `saturation`."""
        tile, sizes = self._tile, self._sizes
        pairs = k.accumulators(tile.rows, tile.vectors, int16)

        def multiply(rows: list[Pointer], panel: Pointer, step: Value, adds: bool) -> None:
            prefetcher.prefetch()
            b = self._columns(panel, step)
            for row, a in enumerate(rows):
                four = a.broadcast(step).view(uint8)
                for v in range(tile.vectors):
                    products = dot_products.pair_sums(four, b[v].view(int8))
                    pairs[row, v] = pairs[row, v] + products if adds else products

        for tap in k.range(sizes.taps):
            panel, rows = weights + tap * sizes.tap_steps * tile.width, [*self._rows(tap)]
            for first in k.range(0, sizes.tap_steps, sizes.run):
                multiply(rows, panel, first, False)
                for step in k.range(first + 1, k.min(first + sizes.run, sizes.tap_steps)):
                    multiply(rows, panel, step, True)
                for row, v, so_far, place in self._update():
                    place.store(0, so_far + dot_products.widened_sums(pairs[row, v]))

    def _columns(self, steps: Pointer, step: Index) -> list[Value]:
        tile, start = self._tile, steps + step * self._tile.width
        return [start.load(v * tile.lanes) for v in range(tile.vectors)]

    def add_listed_steps(self, k: KernelBuilder, panel: Value) -> None:
        tile, taps = self._tile, self._sizes.taps
        starts, places, steps = (
            k.array(3, int64) + panel * taps,
            k.array(4, int32),
            k.array(5, int32),
        )

        def depth_loop() -> Iterator[Operands]:
            for tap in k.range(taps):
                rows = [*self._rows(tap)]
                for number in k.range(starts.scalar(tap), starts.scalar(tap + 1)):
                    step, b = places.scalar(number).convert(int64), steps + number * tile.width
                    yield (row + step for row in rows), b

        with k.when(starts.scalar(0) < starts.scalar(taps)):
            self._add(multiply_tile(k, tile, int32, depth_loop(), multiply_add=_safe_dot))


def scratch_bytes(tile: RegisterTile, padding_bytes: int, entries: int) -> int:
    return 2 * tile.rows * tile.width * int32.itemsize + padding_bytes + entries * int64.itemsize


def integer_kernel(k: KernelBuilder, style: IntegerStyle, sizes: IntegerSizes) -> None:
    """The arrays are x, the zero, the packed weight's parts, and then the results."""
    tile, width = style.tile, style.tile.width
    x, zero, panels = k.array(0, uint8), k.array(1, uint8).scalar(), k.array(2, int32)
    results = Results(k, style.epilogue, sizes.results, 6 if style.has_list else 3)
    starts = k.array(results.scratch_number, int32)
    sums = starts + tile.rows * width
    padding = (sums + tile.rows * width).view(uint8)
    table, listed = (padding + sizes.padding_bytes).view(int64), k.variable(-1)
    for at in k.range(0, sizes.padding_bytes, CACHE_LINE):
        padding.store(at, zero.spread(CACHE_LINE))

    unroll = 1 if style.has_list else _UNROLL
    lines = ceil_div(unroll * width * STEP, 2 * CACHE_LINE)  # Two tiles fetch a panel between them.
    group_panels = (sizes.outputs + (width - 1)) // width
    for block, group, number in each_unit(k, [sizes.rows, sizes.groups, group_panels]):
        start, panel = block * sizes.block_rows, group * group_panels + number
        rows = k.min(sizes.rows - start, sizes.block_rows)
        with k.when(listed.value != block):
            fill_table(table, sizes.pixels(), x.address, padding.address, start, rows)
            listed.value = block
        weights = panels + panel * sizes.panel_words
        first_sums = weights.load(0, width) * starting_factor(zero)
        for row in range(tile.rows):
            starts.store(row * width, first_sums)
        tiles = row_tiles.tile_count(rows, tile.rows)
        prefetcher = WeightPrefetcher(tile, int32, tiles, lines, level=2, unroll=unroll)
        prefetcher.restart(weights + k.where(tiles > 1, sizes.panel_words, 0))
        for _, first, height in row_tiles.each_tile(rows, tiles):
            for known in row_tiles.by_height(height, style.heights):
                own, channel = tile._replace(rows=known), group * sizes.inputs
                work = _Tile(own, sizes, table + first, channel, starts, sums)
                if style.has_runs:
                    work.add_runs(k, weights + width, prefetcher)
                if style.has_list:
                    work.add_listed_steps(k, panel)
                else:
                    work.add_dots(k, weights + width, prefetcher)
            column = group * sizes.outputs + number * width
            for columns in style.widths.each(sizes.outputs - number * width):
                results.finish(sums, width, start + first, height, column, columns)
