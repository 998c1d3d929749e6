"""The GEMM microkernel under every product and convolution, and the loops that feed it.

It computes one register tile of A @ B. The depth is the axis that is summed over, and a panel is
the columns of B that one tile needs. Callers differ only in where they find A's and B's elements.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle, product
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.gemm.tiles import UNROLL, RegisterTile, most_rows
from kernelwise.backends.cpu.sweep.emit_rows import CACHE_LINE
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value

_PANEL_PREFETCH_BYTES = 512
_WEIGHT_PREFETCH_LINES = 2  # in each turn of the unrolled loop

Operands = tuple[Sequence[Pointer], Pointer]
"""At one index of the depth: an element of A for each of the tile's rows, and the row of B."""


def multiply_tile(
    k: KernelBuilder,
    tile: RegisterTile,
    dtype: np.dtype,
    depth_loop: Iterable[Operands],
    load_b: Callable[[Pointer], Sequence[Value]] | None = None,
    prefetch: bool = False,
    chains: int = 1,
) -> Accumulators:
    """Accumulate one register tile of A @ B. B is packed, unless `load_b` reads its rows."""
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
        for row in range(tile.rows):
            scale = a[row].broadcast(0, tile.lanes)
            for v in range(tile.vectors):
                sums[row, v] = k.fma(scale, vectors[v], sums[row, v])
    sums, *others = partial
    for other, place in product(others, sums):
        sums[place] += other[place]
    return sums


class WeightPrefetcher:
    """Prefetches the next weights, spread evenly over the `tiles` that use the current ones."""

    def __init__(self, tile: RegisterTile, dtype: np.dtype, tiles: Value) -> None:
        k, used = tiles.k, UNROLL * tile.width * dtype.itemsize
        self._address = k.variable(0)
        self._advance = k.min((tiles + (used - 1)) // tiles, _WEIGHT_PREFETCH_LINES * CACHE_LINE)

    def restart(self, weights: Pointer) -> None:
        self._address.value = weights.address

    def prefetch(self) -> None:
        place = Pointer.at(self._address.value)
        for line in range(_WEIGHT_PREFETCH_LINES):
            place.prefetch(line * CACHE_LINE)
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
) -> Iterator[Operands]:
    """Loop over the depth. It is unrolled, because advancing six rows costs as much as the loads.

    Strides are in bytes. `divisible` promises that a run-time depth is a multiple of `unroll`.
    """
    k, known = b.k, isinstance(depth, int)
    whole = depth if divisible and not known else depth & -unroll

    def operands(index: Index) -> Operands:
        return [row.plus_bytes(index * a_stride) for row in a], b.plus_bytes(index * b_stride)

    for first in k.range(0, whole, unroll):
        if prefetcher:
            prefetcher.prefetch()
        yield from (operands(first + index) for index in range(unroll))
    if isinstance(depth, int):
        yield from map(operands, range(depth & -unroll, depth))
    elif not divisible:
        yield from map(operands, k.range(whole, depth))


def along_channels(
    a: Sequence[Pointer], b: Pointer, width: int, channels: Index, prefetcher: WeightPrefetcher
) -> Iterator[Operands]:
    """`along_depth` for contiguous rows of A, and a panel of B that is packed `width` wide."""
    size = b.dtype.itemsize
    return along_depth(a, size, b, width * size, channels, UNROLL, prefetcher, divisible=True)


class Panel(NamedTuple):
    """The columns that one call of the microkernel computes."""

    number: Value
    tile: RegisterTile  # It has fewer vectors in a tail.
    skipped: int  # columns at the start of the packed panel that a tail leaves out
    column: Value  # the first that is computed
    offsets: Sequence[Index]  # from `column` to each run of `tile.run` adjacent columns

    def runs(self, sums: Accumulators, row: int) -> list[Value]:
        """One row of the result, as a vector for each of the `offsets`."""
        vectors = (sums[row, v] for v in range(self.tile.vectors))
        return [run for vector in vectors for run in vector.split(self.tile.run)]


def each_panel(
    tile: RegisterTile, tail: int, first: Index, stop: Value, columns: Value
) -> Iterator[Panel]:
    """Loop over panels `first` to `stop` of a matrix with so many `columns`.

    The matrix's last panel overlaps the one before. With a `tail`, only that many of its vectors
    are computed.
    """
    k = stop.k

    def panel(number: Value, own: RegisterTile) -> Panel:
        skipped = tile.width - own.width
        column = k.min(number * tile.width + skipped, columns - own.width)
        return Panel(number, own, skipped, column, range(0, own.width, own.lanes))

    if tile.halves:
        yield Panel(k.index(0), tile, 0, k.index(0), [0, columns - tile.run])
        return
    whole = columns // tile.width
    for number in k.range(first, k.min(stop, whole) if tail else stop):
        yield panel(number, tile)
    if tail:
        with k.when(stop > whole):
            yield panel(whole, tile._replace(vectors=tail))
