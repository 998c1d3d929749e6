"""The tile of sums that matmul and convolution keep in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.speeds import SUMS_IN_FLIGHT
from kernelwise.backends.cpu.sweep.emit_rows import CACHE_LINE
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder, Variable
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.targets import InstructionSet
from kernelwise.core.arrays.integers import ceil_div, power_of_two_within

VECTOR_COUNTS = (2, 3, 4)
CROWDED = 16  # sums in a tile. Unrolled far, LLVM moves its loads ahead and spills them
_MAX_ROWS = 8  # each takes an address register
_FEW_ROWS = 60
UNROLLED = 4
_PANEL_AHEAD = 512  # bytes
_FETCHES = 2  # cache lines for each `UNROLLED` steps, at most


class RegisterTile(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    halves: bool = False  # its one vector holds the first and the last columns, which overlap

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def chains(self) -> int:
        """Copies of the sums that take steps in turn, so that few sums do not wait on each FMA."""
        return min(UNROLLED, power_of_two_within(SUMS_IN_FLIGHT // (self.rows * self.vectors)))

    def tiles_down(self, rows: int) -> float:
        """Not rounded if they are many, or each new size could flip a near tie."""
        return ceil_div(rows, self.rows) if rows <= _FEW_ROWS else rows / self.rows

    def tail(self, columns: int) -> int:
        """The vectors that a last panel needs, if they are fewer than the others have."""
        return ceil_div(columns, self.lanes) % self.vectors

    def panel_cycles(self, rows: int, columns: int) -> float:
        """As `cycles`, where the last panel is no wider than it needs to be."""
        tail = self.tail(columns)
        # A panel comes from L2 for each tile, so a flat tile waits for it: 4×3 was 5% behind 6×2.
        whole = self.cycles(rows, columns - tail * self.lanes) * (
            1 + 0.6 * max(0, 1 / self.rows - 1 / 6)
        )
        return whole + (self._replace(vectors=tail).cycles(rows, 1) if tail else 0)

    def cycles(self, rows: int, columns: int) -> float:
        """For one step of the sum over a whole matrix, with two FMAs and two loads a cycle."""
        sums = self.rows * self.vectors
        per_tile = max(sums, SUMS_IN_FLIGHT, self.rows + self.vectors) / 2 + 0.25
        return self.tiles_down(rows) * ceil_div(columns, self.width) * per_tile


def most_rows(isa: InstructionSet, vectors: int) -> int:
    """Registers hold the sums, a row of b, one element of a, and without FMA a product."""
    return min(_MAX_ROWS, (isa.registers - vectors - 1 - (not isa.fma)) // vectors)


@lru_cache(maxsize=1024)
def tile_within(
    isa: InstructionSet,
    dtype: np.dtype,
    vectors: int,
    rows: int,
    columns: int,
    most_lanes: int | None = None,
) -> RegisterTile:
    """Never larger than the matrix, so that tiles at its edges can overlap instead of being cut."""
    lanes = min(isa.vector_bytes // dtype.itemsize, power_of_two_within(most_lanes or columns))
    vectors = min(vectors, columns // lanes)
    most = min(rows, most_rows(isa, vectors))
    tiles = [RegisterTile(n, vectors, lanes) for n in range(most, (most - 1) // 2, -1)]
    # With many rows the last tile's waste is small, and one tile serves all sizes.
    return tiles[0] if rows > _FEW_ROWS else min(tiles, key=lambda t: t.cycles(rows, columns))


def in_halves(tile: RegisterTile, isa: InstructionSet, dtype: np.dtype, columns: int) -> bool:
    """Whether the columns fill more than half of a vector, but not all of it."""
    two_fit = 2 * tile.width * dtype.itemsize <= isa.vector_bytes
    return two_fit and tile.width < columns < 2 * tile.width


def each_panel(
    tile: RegisterTile, tail: int, first: Value, last: Value, panels: Value
) -> Iterator[tuple[Value, RegisterTile]]:
    """Loop over panels. The last of all overlaps the one before, so only its `tail` is done."""
    k = first.k
    for panel in k.range(first, k.min(last, panels - 1) if tail else last):
        yield panel, tile
    if tail:
        with k.when(last == panels):
            yield panels - 1, tile._replace(vectors=tail)


def multiply_step(
    k: KernelBuilder, sums: Accumulators, a: Sequence[Pointer], b: Sequence[Value]
) -> None:
    """Add the products of one element from each row of a with the vectors of one row of b."""
    for row, place in enumerate(a):
        scale = place.broadcast(0, b[0].lanes)
        for v, vector in enumerate(b):
            sums[row, v] = k.fma(scale, vector, sums[row, v])


def fetch_panel(tile: RegisterTile, line: Pointer) -> None:
    """At each step of a packed panel, because a cache line for each load outruns the hardware."""
    if tile.lanes * line.dtype.itemsize == CACHE_LINE:
        for v in range(tile.vectors):
            line.plus_bytes(_PANEL_AHEAD + v * CACHE_LINE).prefetch()


class Lookahead(NamedTuple):
    """Fetches the next weights into the cache, evenly over the tiles that use the present ones."""

    next: Variable
    pace: Value  # bytes for each `UNROLLED` steps

    @staticmethod
    def over(tile: RegisterTile, dtype: np.dtype, tiles: Value) -> Lookahead:
        k, used = tiles.k, UNROLLED * tile.width * dtype.itemsize
        return Lookahead(k.variable(0), k.min((tiles + (used - 1)) // tiles, _FETCHES * 64))

    def restart(self, weights: Pointer) -> None:
        self.next.value = weights.address

    def fetch(self) -> None:
        place = Pointer.at(self.next.value)
        for line in range(_FETCHES):
            place.prefetch(64 * line)
        self.next.value += self.pace


def multiply_run(
    tile: RegisterTile,
    sums: Accumulators,
    a: Sequence[Pointer],
    b: Pointer,
    pitch: int,
    depth: Index,
    ahead: Lookahead,
) -> None:
    """Add the products of `depth` adjacent elements of each row of a with a packed panel of b.

    A depth that is a run-time value must be a multiple of `UNROLLED`.
    """
    k, rest = b.k, depth % UNROLLED if isinstance(depth, int) else 0
    whole = depth - rest

    def steps(first: Index, count: int) -> None:
        rows, line = [row + first for row in a], b + first * pitch
        for step in range(count):
            fetch_panel(tile, line + step * pitch)
            vectors = [
                line.load(step * pitch + v * tile.lanes, tile.lanes) for v in range(tile.vectors)
            ]
            multiply_step(k, sums, [row + step for row in rows], vectors)

    for first in k.range(0, whole, UNROLLED):
        ahead.fetch()
        steps(first, UNROLLED)
    steps(whole, rest)
