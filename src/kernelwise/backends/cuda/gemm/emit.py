"""Kernel code for a tiled product whose factors are gathered: an implicit GEMM.

A block computes one tile of the output, `tile_depth` terms at a time. Shared memory is double
buffered: while one slice of each factor is multiplied, the next is prefetched into registers.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from kernelwise.backends.cuda.common import addressing
from kernelwise.backends.cuda.common.addressing import Access, Array, Loop, Pack, offsets_at
from kernelwise.backends.cuda.reduce.emit import factor_values, in_bounds
from kernelwise.backends.cuda.reduce.nest import Border
from kernelwise.codegen.language.gpu import WIDEST_ACCESS, GpuBuilder
from kernelwise.codegen.language.values import Index, Value
from kernelwise.core.arrays.expressions import Expr
from kernelwise.runtime.parameters import Number

GROUP = 4  # consecutive rows or columns that a thread reads from shared memory at once


class GemmAxis(NamedTuple):
    """The output's rows or its columns, and the factor that varies along them."""

    factor: int
    loops: tuple[Loop, ...]
    count: Number
    tile: int
    by_depth: bool  # consecutive threads load consecutive terms, not consecutive rows or columns

    @property
    def per_thread(self) -> int:
        return 2 * GROUP if self.tile >= 128 else GROUP

    @property
    def threads(self) -> int:
        return self.tile // self.per_thread

    @property
    def indices(self) -> list[int]:
        """Thread 0's rows or columns. Consecutive threads take consecutive groups."""
        return [at + n for at in range(0, self.tile, self.threads * GROUP) for n in range(GROUP)]

    @property
    def pitch(self) -> int:
        """The stride in elements between terms in shared memory, padded against bank conflicts."""
        return self.tile + GROUP


class GemmParameters(NamedTuple):
    """The `tiles` loops give a block's offsets, coordinates, first row, first column and part."""

    factors: tuple[Expr, ...]
    epilogue: Expr
    accesses: tuple[Access, ...]
    borders: tuple[Border, ...]
    tiles: tuple[Loop, ...]
    rows: GemmAxis
    columns: GemmAxis
    reduced: tuple[Loop, ...]
    depth: Number  # terms in a whole sum
    part_depth: Number  # terms in each part of a split sum
    tile_depth: int
    lanes: int  # of the output, along the columns


class _FactorLoader:
    """Moves one factor from global memory, through one half of a shared buffer, to a thread."""

    def __init__(
        self,
        k: GpuBuilder,
        p: GemmParameters,
        axis: GemmAxis,
        arrays: Sequence[Array],
        corner: Sequence[Index],
        first: Index,
    ) -> None:
        self._k, self._p, self._axis, self._arrays = k, p, axis, arrays
        self._expr = p.factors[axis.factor]
        self._size = self._expr.dtype.itemsize
        self._half_bytes = p.tile_depth * axis.pitch * self._size
        self._shared = k.shared(2 * self._half_bytes)
        if axis.by_depth:
            self._index, self._term = k.divmod(k.thread, p.tile_depth)
            self._steps = [(n, 0) for n in range(0, axis.tile, k.threads // p.tile_depth)]
        else:
            self._term, self._index = k.divmod(k.thread, axis.tile)
            self._steps = [(0, n) for n in range(0, p.tile_depth, k.threads // axis.tile)]
        # Rows or columns past the last repeat it, and their sums are never stored.
        self._starts = {
            n: offsets_at(k, axis.loops, k.min(first + self._index + n, axis.count - 1), corner)
            for n in dict.fromkeys(index_step for index_step, _ in self._steps)
        }

    def fetch(self, start: Index, stop: Index) -> list[Value]:
        """Loads the thread's elements of a slice into registers. Terms from `stop` on are zeros."""
        k, p, values = self._k, self._p, []
        for index_step, term_step in self._steps:
            term = k.index(start + self._term + term_step)
            offsets = offsets_at(k, p.reduced, term, self._starts[index_step])
            tests = [term < stop]
            if self._axis.factor == 0:
                tests += in_bounds(k, p.borders, offsets[len(self._arrays) :])
            values += factor_values(k, self._expr, self._arrays, Pack.at(offsets), tests, 0)
        return values

    def store_shared(self, values: Sequence[Value], half: Index) -> None:
        pitch = self._axis.pitch
        start = half * self._half_bytes + (self._term * pitch + self._index) * self._size
        own = self._shared.at(start)
        for (index_step, term_step), value in zip(self._steps, values, strict=True):
            own.at((term_step * pitch + index_step) * self._size).store([value], self._size)

    def load_shared(self, half: Index, term: int, thread: Index) -> list[Value]:
        axis, size = self._axis, self._size
        own = self._shared.at(half * self._half_bytes + thread * (GROUP * size))
        groups = (own.at((term * axis.pitch + start) * size) for start in axis.indices[::GROUP])
        return [v for group in groups for v in group.load(self._expr.dtype, GROUP, WIDEST_ACCESS)]


def gemm_kernel(k: GpuBuilder, p: GemmParameters) -> None:
    arrays, rows, columns = addressing.arrays_of(k, p.accesses), p.rows, p.columns
    origin = [*[0] * len(arrays), *(border.start for border in p.borders), 0, 0, 0]
    *corner, first_row, first_column, part = offsets_at(k, p.tiles, k.block, origin)
    first_term = p.part_depth * part
    stop = k.min(first_term + p.part_depth, p.depth)
    left = _FactorLoader(k, p, rows, arrays, corner, first_row)
    right = _FactorLoader(k, p, columns, arrays, corner, first_column)
    thread_row, thread_column = k.divmod(k.thread, columns.threads)
    sums = k.accumulators(rows.per_thread, columns.per_thread, p.factors[0].dtype, lanes=1)

    for loader, values in [(loader, loader.fetch(first_term, stop)) for loader in (left, right)]:
        loader.store_shared(values, 0)
    k.barrier()
    for start in k.range(first_term, stop, p.tile_depth):
        half = (start - first_term) // p.tile_depth & 1
        fetched = [loader.fetch(start + p.tile_depth, stop) for loader in (left, right)]
        running = {cell: sums[cell] for cell in sums}
        for term in range(p.tile_depth):
            a = left.load_shared(half, term, thread_row)
            b = right.load_shared(half, term, thread_column)
            running = {(i, j): k.fma(a[i], b[j], total) for (i, j), total in running.items()}
        for cell, total in running.items():
            sums[cell] = total
        for loader, values in zip((left, right), fetched, strict=True):
            loader.store_shared(values, half ^ 1)
        k.barrier()

    row = k.index(first_row + GROUP * thread_row)
    column = k.index(first_column + GROUP * thread_column)
    down = [(row + n, offsets_at(k, rows.loops, row + n, corner)) for n in rows.indices]
    across = [
        (j, column + n, offsets_at(k, columns.loops, column + n, [0] * len(corner)))
        for j, n in [*enumerate(columns.indices)][:: p.lanes]
    ]
    for (i, (row, starts)), (j, column, steps) in product(enumerate(down), across):
        with k.when((row < rows.count) & (column < columns.count)):
            offsets = [start + step for start, step in zip(starts, steps, strict=True)]
            totals = [sums[i, j + lane] for lane in range(p.lanes)]
            addressing.store_epilogue(k, p.epilogue, totals, arrays[2:], Pack.at(offsets, p.lanes))
