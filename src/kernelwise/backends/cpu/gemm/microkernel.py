"""The GEMM microkernel under every product and convolution, and the loops that feed it.

It computes one register tile of A @ B. The depth is the axis that is summed over, and a panel is
the columns of B that one tile needs. Callers differ only in where they find A's and B's elements.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle, product
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.gemm.tiles import UNROLL, RegisterTile, most_rows
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value

_PANEL_PREFETCH_BYTES = 512
_WEIGHT_PREFETCH_LINES = 2  # in each turn of the unrolled loop

Operands = tuple[Iterable[Pointer], Pointer]
"""At one index of the depth: an element of A for each of the tile's rows, and the row of B.

LLVM largely keeps the order of the code, so A's addresses come lazily, after B has been loaded.
"""


def multiply_tile(
    k: KernelBuilder,
    tile: RegisterTile,
    dtype: np.dtype,
    depth_loop: Iterable[Operands],
    load_b: Callable[[Pointer], Sequence[Value]] | None = None,
    prefetch: bool = False,
    chains: int = 1,
    multiply_add: Callable[[Value, Value, Value], Value] | None = None,
) -> Accumulators:
    """Accumulate one register tile of A @ B. B is packed, unless `load_b` reads its rows.

    `multiply_add(a, b, sum)` stands in for the FMA, as a dot product of the bytes in a lane does.
    """
    assert 1 <= tile.rows <= most_rows(k.isa, tile.vectors), "the tile must fit the registers"
    assert 1 <= tile.lanes <= k.lanes(dtype), "each vector must fit one register"
    assert tile.vectors == 1 or not tile.halves, "only a lone vector can hold two halves"
    assert 1 <= chains <= tile.chains, "further accumulators must fit the registers too"
    assert not (prefetch and load_b), "only a packed panel can be prefetched"
    starts = range(0, tile.width, tile.lanes)
    # The hardware prefetcher falls behind only where each load takes a whole cache line.
    prefetch &= tile.lanes * dtype.itemsize == CACHE_LINE

    partial = [k.accumulators(tile.rows, tile.vectors, dtype, tile.lanes) for _ in range(chains)]
    for (a, b), sums in zip(depth_loop, cycle(partial)):
        for start in starts if prefetch else ():
            b.plus_bytes(_PANEL_PREFETCH_BYTES + start * dtype.itemsize).prefetch()
        vectors = load_b(b) if load_b else [b.load(start, tile.lanes) for start in starts]
        for row, element in enumerate(list(a)):
            scale = element.broadcast(0, tile.lanes)
            for v in range(tile.vectors):
                sums[row, v] = (multiply_add or k.fma)(scale, vectors[v], sums[row, v])
    sums, *others = partial
    for other, place in product(others, sums):
        sums[place] += other[place]
    return sums


class WeightPrefetcher:
    """Prefetches the next weights, spread evenly over the `tiles` that use the current ones."""

    def __init__(
        self,
        tile: RegisterTile,
        dtype: np.dtype,
        tiles: Value,
        lines: int = _WEIGHT_PREFETCH_LINES,
        level: int = 1,
        unroll: int = UNROLL,
    ) -> None:
        """Each turn of the unrolled loop fetches up to `lines` into the cache of that `level`."""
        k, bytes_per_turn = tiles.k, unroll * tile.width * dtype.itemsize
        self._address, self._lines, self._level = k.variable(0), lines, level
        self._advance = k.min((tiles + (bytes_per_turn - 1)) // tiles, lines * CACHE_LINE)

    def restart(self, weights: Pointer) -> None:
        self._address.value = weights.address

    def prefetch(self) -> None:
        place = Pointer.at(self._address.value)
        for line in range(self._lines):
            place.prefetch(line * CACHE_LINE, level=self._level)
        self._address.value += self._advance


def along_depth(
    a: Sequence[Pointer],
    a_stride: Index,
    b: Pointer,
    b_stride: Index,
    depth: Index,
    unroll: int = UNROLL,
    prefetcher: WeightPrefetcher | None = None,
    divisible: bool = False,
    ahead: Sequence[Pointer] = (),
) -> Iterator[Operands]:
    """Loop over the depth. It is unrolled, because advancing six rows costs as much as the loads.

    Strides are in bytes. `divisible` promises that a run-time depth is a multiple of `unroll`.
    What lies `ahead` is prefetched into L2, an element for each index of the depth.
    """
    k, known = b.k, isinstance(depth, int)
    whole = depth if divisible and not known else depth & -unroll

    def advance(start: Pointer, stride: Index, first: Index, index: int) -> Pointer:
        if isinstance(stride, int):  # Then `index` becomes a displacement in the instruction.
            return start.plus_bytes(first * stride).plus_bytes(index * stride)
        return start.plus_bytes((first + index) * stride)

    def operands(first: Index, index: int = 0) -> Operands:
        elements = (advance(row, a_stride, first, index) for row in a)
        return elements, advance(b, b_stride, first, index)

    for first in k.range(0, whole, unroll):
        if prefetcher:
            prefetcher.prefetch()
        for place in ahead:
            place.prefetch(first, level=2)
        yield from (operands(first, index) for index in range(unroll))
    if isinstance(depth, int):
        yield from (operands(whole, index) for index in range(depth % unroll))
    elif not divisible:
        yield from map(operands, k.range(whole, depth))


def along_channels(
    a: Sequence[Pointer], b: Pointer, width: int, channels: Index, prefetcher: WeightPrefetcher
) -> Iterator[Operands]:
    """`along_depth` for contiguous rows of A, and a panel of B that is packed `width` wide."""
    size = b.dtype.itemsize
    return along_depth(a, size, b, width * size, channels, UNROLL, prefetcher, divisible=True)


class Location(NamedTuple):
    column: Value  # the panel's first column
    offsets: Sequence[Index]  # from there to each run of adjacent columns that is computed


class Panel(NamedTuple):
    """The columns that one call of the microkernel computes."""

    tile: RegisterTile  # It has fewer vectors in a tail.
    skipped: int  # columns at the panel's start that a tail leaves out
    nominal: Value  # the panel's first column, if it did not overlap the one before
    columns: Value  # of the whole matrix

    def locate(self) -> Location:
        k, width = self.columns.k, self.skipped + self.tile.width
        column = k.min(self.nominal, self.columns - width)
        if self.tile.halves:  # The panel is wider than the matrix, so `column` is negative.
            return Location(k.index(0), [0, column + self.tile.run])
        return Location(column, range(self.skipped, width, self.tile.lanes))

    def runs(self, sums: Accumulators) -> list[list[Value]]:
        """For each run of adjacent columns, the result's vector in each row."""
        rows, vectors = range(self.tile.rows), range(self.tile.vectors)
        split = [[run for v in vectors for run in sums[i, v].split(self.tile.run)] for i in rows]
        return [*map(list, zip(*split, strict=True))]


def each_panel(
    tile: RegisterTile, tail: int, columns: Value, start: Index = 0, stop: Value | None = None
) -> Iterator[Panel]:
    """Loop over the panels of a matrix with so many `columns`, or those from `start` to `stop`.

    The matrix's last panel overlaps the one before. With a `tail`, only that many of its vectors
    are computed. `stop` is a multiple of the width, so it may lie past the last column.
    """
    k, width = columns.k, tile.width
    end = 1 if tile.halves else columns - (width - 1) if tail else columns
    if stop is not None:
        end = k.min(stop, end) if tail else stop
    for nominal in k.range(start, end, width):
        yield Panel(tile, 0, nominal, columns)
    if tail:
        rest, narrower = columns % width, tile._replace(vectors=tail)
        with k.when(rest != 0 if stop is None else stop > columns):
            yield Panel(narrower, width - narrower.width, columns - rest, columns)
