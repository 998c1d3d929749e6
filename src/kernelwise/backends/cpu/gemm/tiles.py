"""The register tile, which is the block of the result that the microkernel accumulates at once.

This file chooses a tile's shape for a matrix, and counts the cycles that its multiplications take.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.speeds import SUMS_IN_FLIGHT
from kernelwise.codegen.targets import InstructionSet
from kernelwise.core.arrays.integers import ceil_div, floor_power_of_two

VECTOR_COUNTS = (2, 3, 4)
UNROLL = 4  # iterations of the loop over the depth
MANY_ACCUMULATORS = 16  # If such a tile is unrolled far, LLVM hoists its loads and spills them.
_MAX_ROWS = 8  # Each row takes an address register.
_FEW_ROWS = 60


class RegisterTile(NamedTuple):
    """With `halves`, one vector holds the matrix's first and last columns, which overlap."""

    rows: int
    vectors: int
    lanes: int
    halves: bool = False

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def run(self) -> int:
        """How many of a vector's lanes hold adjacent columns."""
        return self.lanes // 2 if self.halves else self.lanes

    @property
    def chains(self) -> int:
        """How many sets of accumulators must take turns to hide the latency of an FMA."""
        return min(UNROLL, floor_power_of_two(SUMS_IN_FLIGHT // (self.rows * self.vectors)))

    def tiles_down(self, rows: int) -> float:
        """Tall matrices get a fractional count, so that similar sizes choose the same kernel."""
        return ceil_div(rows, self.rows) if rows <= _FEW_ROWS else rows / self.rows

    def tail(self, columns: int) -> int:
        """The vectors that the last panel needs, or 0 if it needs as many as the others."""
        return ceil_div(columns, self.lanes) % self.vectors

    def cycles(self, rows: int, columns: int, tail: int = 0, slowdown: float = 1) -> float:
        """For a whole matrix and a depth of one, with two FMAs and two loads a cycle.

        The last panel has `tail` vectors unless that is 0. `slowdown` applies to the other panels.
        """
        per_tile = max(self.rows * self.vectors, SUMS_IN_FLIGHT, self.rows + self.vectors) / 2
        panels = ceil_div(columns - tail * self.lanes, self.width)
        whole = self.tiles_down(rows) * panels * (per_tile + 0.25) * slowdown
        return whole + (self._replace(vectors=tail).cycles(rows, 1) if tail else 0)


def most_rows(isa: InstructionSet, vectors: int) -> int:
    """Registers hold the accumulators, a row of B, one element of A, and without FMA a product."""
    return min(_MAX_ROWS, (isa.registers - vectors - 1 - (not isa.fma)) // vectors)


@lru_cache(maxsize=1024)
def choose_tile(
    isa: InstructionSet,
    dtype: np.dtype,
    vectors: int,
    rows: int,
    columns: int,
    most_lanes: int | None = None,
) -> RegisterTile:
    """A tile no larger than the matrix, so that tiles at its edges can overlap and stay whole."""
    lanes = min(isa.vector_bytes // dtype.itemsize, floor_power_of_two(most_lanes or columns))
    vectors = min(vectors, columns // lanes)
    most = min(rows, most_rows(isa, vectors))
    tiles = [RegisterTile(n, vectors, lanes) for n in range(most, (most - 1) // 2, -1)]
    # With many rows the last tile's waste is small, and one tile serves all sizes.
    return tiles[0] if rows > _FEW_ROWS else min(tiles, key=lambda t: t.cycles(rows, columns))


def join_halves(
    tile: RegisterTile, isa: InstructionSet, dtype: np.dtype, columns: int
) -> RegisterTile:
    """Doubles the tile's lanes if the columns make just two panels, and one vector holds both."""
    two_fit = 2 * tile.width * dtype.itemsize <= isa.vector_bytes
    joined = two_fit and tile.width < columns < 2 * tile.width
    return tile._replace(lanes=2 * tile.lanes, halves=True) if joined else tile
