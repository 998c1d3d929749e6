"""Kernel code for a tiled product whose factors are gathered: an implicit GEMM.

A block makes a tile of rows by columns, a slab of the sum at a time. While one slab of each factor
is multiplied out of shared memory, the next is on its way into registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from kernelwise.backends.cuda.addressing import Access, Array, Loop, Pack, arrays_of, finish, walk
from kernelwise.backends.cuda.fold_code import factor_values, inside
from kernelwise.backends.cuda.folds import Border
from kernelwise.codegen.language.gpu import WIDEST_ACCESS, GpuBuilder
from kernelwise.codegen.language.values import Index, Value
from kernelwise.core.arrays.expressions import Expr

GROUP = 4  # neighbouring rows or columns that a thread reads from shared memory at once


class Edge(NamedTuple):
    """The rows or the columns, and the factor that varies along them."""

    factor: int
    loops: tuple[Loop, ...]
    count: Any
    tile: int
    by_depth: bool  # neighbouring threads fetch neighbouring terms, not neighbouring places

    @property
    def per_thread(self) -> int:
        return 2 * GROUP if self.tile >= 128 else GROUP

    @property
    def threads(self) -> int:
        return self.tile // self.per_thread

    @property
    def pitch(self) -> int:
        """In elements. The padding spreads a place's terms over the banks."""
        return self.tile + GROUP


class Product(NamedTuple):
    """The `tiles` loops find a block's offsets and coordinates, then its first row and column.

    Last they find its part of the sum, which is `share` terms of the `length`.
    """

    factors: tuple[Expr, ...]
    ending: Expr
    accesses: tuple[Access, ...]
    borders: tuple[Border, ...]
    tiles: tuple[Loop, ...]
    rows: Edge
    columns: Edge
    depth: tuple[Loop, ...]
    length: Any
    share: Any
    slab: int
    lanes: int  # of the output, along the columns


class _Feed:
    """One factor on its way from global memory, through one of two slabs, to a thread."""

    def __init__(
        self,
        k: GpuBuilder,
        whole: Product,
        edge: Edge,
        arrays: Sequence[Array],
        corner: Sequence[Index],
        first: Index,
    ) -> None:
        self._k, self._whole, self._edge, self._arrays = k, whole, edge, arrays
        self._expr = whole.factors[edge.factor]
        self._size = self._expr.dtype.itemsize
        self._slab_bytes = whole.slab * edge.pitch * self._size
        self._shared = k.shared(2 * self._slab_bytes)
        if edge.by_depth:
            self._place, self._term = k.divmod(k.thread, whole.slab)
            self._steps = [(n, 0) for n in range(0, edge.tile, k.threads // whole.slab)]
        else:
            self._term, self._place = k.divmod(k.thread, edge.tile)
            self._steps = [(0, n) for n in range(0, whole.slab, k.threads // edge.tile)]
        # Places beyond the last repeat it, and their sums are never stored.
        self._starts = {
            step: walk(k, edge.loops, k.min(first + self._place + step, edge.count - 1), corner)
            for step in dict.fromkeys(step for step, _ in self._steps)
        }

    def fetch(self, start: Index, stop: Index) -> list[Value]:
        """Terms beyond the last are zeros."""
        k, whole, values = self._k, self._whole, []
        for place_step, term_step in self._steps:
            term = k.index(start + self._term + term_step)
            offsets = walk(k, whole.depth, term, self._starts[place_step])
            tests = [term < stop]
            if self._edge.factor == 0:
                tests += inside(k, whole.borders, offsets[len(self._arrays) :])
            pack = Pack(1, lambda _: offsets)  # noqa: B023
            values += factor_values(k, self._expr, self._arrays, pack, tests, 0)
        return values

    def stash(self, values: Sequence[Value], half: Index) -> None:
        pitch = self._edge.pitch
        own = self._shared.at(
            half * self._slab_bytes + (self._term * pitch + self._place) * self._size
        )
        for (place_step, term_step), value in zip(self._steps, values, strict=True):
            own.at((term_step * pitch + place_step) * self._size).store([value], self._size)

    def read(self, half: Index, term: int, member: Index) -> list[Value]:
        edge, size = self._edge, self._size
        own = self._shared.at(half * self._slab_bytes + member * (GROUP * size))
        places = (own.at((term * edge.pitch + start) * size) for start in _group_starts(edge))
        return [v for place in places for v in place.load(self._expr.dtype, GROUP, WIDEST_ACCESS)]


def _group_starts(edge: Edge) -> range:
    """A thread's groups lie apart, so that neighbouring threads read neighbouring groups."""
    return range(0, edge.tile, edge.threads * GROUP)


def _places(edge: Edge) -> list[int]:
    return [start + n for start in _group_starts(edge) for n in range(GROUP)]


def product_kernel(k: GpuBuilder, whole: Product) -> None:
    arrays, rows, columns = arrays_of(k, whole.accesses), whole.rows, whole.columns
    origin = [*[0] * len(arrays), *(border.start for border in whole.borders), 0, 0, 0]
    *corner, first_row, first_column, part = walk(k, whole.tiles, k.block, origin)
    first_term = whole.share * part
    stop = k.min(first_term + whole.share, whole.length)
    feeds = [
        _Feed(k, whole, edge, arrays, corner, first)
        for edge, first in ((rows, first_row), (columns, first_column))
    ]
    members = k.divmod(k.thread, columns.threads)
    sums = k.accumulators(rows.per_thread, columns.per_thread, whole.factors[0].dtype, lanes=1)

    for feed, values in [(feed, feed.fetch(first_term, stop)) for feed in feeds]:
        feed.stash(values, 0)
    k.barrier()
    for start in k.range(first_term, stop, whole.slab):
        half = (start - first_term) // whole.slab & 1
        fetched = [feed.fetch(start + whole.slab, stop) for feed in feeds]
        running = {place: sums[place] for place in sums}
        for term in range(whole.slab):
            a, b = (feed.read(half, term, m) for feed, m in zip(feeds, members, strict=True))
            running = {(i, j): k.fma(a[i], b[j], total) for (i, j), total in running.items()}
        for place, total in running.items():
            sums[place] = total
        for feed, values in zip(feeds, fetched, strict=True):
            feed.stash(values, half ^ 1)
        k.barrier()

    row, column = (
        k.index(first + GROUP * m)
        for first, m in zip((first_row, first_column), members, strict=True)
    )
    down = [(row + n, walk(k, rows.loops, row + n, corner)) for n in _places(rows)]
    across = [
        (j, column + n, walk(k, columns.loops, column + n, [0] * len(corner)))
        for j, n in [*enumerate(_places(columns))][:: whole.lanes]
    ]
    for (i, (row, starts)), (j, column, steps) in product(enumerate(down), across):
        with k.when((row < rows.count) & (column < columns.count)):
            offsets = [start + step for start, step in zip(starts, steps, strict=True)]
            totals = [sums[i, j + lane] for lane in range(whole.lanes)]
            finish(k, whole.ending, totals, arrays[2:], Pack(whole.lanes, lambda _: offsets))  # noqa: B023
