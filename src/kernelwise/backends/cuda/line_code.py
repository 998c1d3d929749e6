"""Kernel code in which a team of threads goes along a line: the common part of folds and norms.

Float sums are accurate at any length, because few terms meet in one accumulator before it is
added to a float64 total. The order of a sum depends on the problem alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cuda.addressing import Access, Loop, Pack, arrays_of, walk
from kernelwise.codegen.language.gpu import WARP, GpuBuilder
from kernelwise.codegen.language.values import Index, Value
from kernelwise.codegen.maths import vector_maths
from kernelwise.core.arrays.dtypes import float64
from kernelwise.ops.pooling import lowest
from kernelwise.ops.reductions import RUN

MAX_TURNS = RUN // 2  # in one accumulator; the rest of the bound is for joining the threads
_IN_FLIGHT = 4  # packs that a looping thread asks for together

COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": vector_maths.add,
    "max": vector_maths.maximum,
    "min": vector_maths.minimum,
}


def identity(how: str, dtype: np.dtype) -> Any:
    if how == "min":
        return np.iinfo(dtype).max if dtype.kind in "iu" else True if dtype.kind == "b" else np.inf
    return 0 if how == "sum" else lowest(dtype)


class Team(NamedTuple):
    """The threads that share a line. If `along`, they are neighbours and so are a pack's lanes.

    Otherwise each lane of a pack belongs to another line. With `turns`, each thread has at most
    so many packs and the code is unrolled; a team of one has exactly so many.
    """

    size: int
    along: bool
    lanes: int
    turns: int | None


class Lines(NamedTuple):
    """The loops count packs. A line may be cut into parts of `share` packs, a block for each."""

    team: Team
    kept: tuple[Loop, ...]
    depth: tuple[Loop, ...]
    count: Any
    length: Any
    spread: Any  # the threads over which a team lies; late, or ptxas would unroll the join
    share: Any = None
    blocks: Any = None  # for each part


class Spot(NamedTuple):
    """A pack of a line. `turn` is its number in unrolled code, and it counts only if `real`."""

    pack: Pack
    real: Value | None
    turn: int | None


Terms = Callable[[Spot, Sequence[Sequence[Value]]], Sequence[Sequence[Value]]]
"""Given a spot and each fold's running results by lane, the results with its terms folded in."""


class Line:
    """A thread's share of a line. Teams beyond the last line repeat it, and are not `real`."""

    def __init__(
        self, k: GpuBuilder, lines: Lines, accesses: Sequence[Access], starts: Sequence[Index] = ()
    ) -> None:
        self.k, self._lines, self.team = k, lines, lines.team
        self.arrays, teams = arrays_of(k, accesses), k.threads // self.team.size
        if self.team.along:
            own, member = k.divmod(k.thread, self.team.size)
        else:
            member, own = k.divmod(k.thread, teams)
        self.member = k.index(member)
        self.part, block = (0, k.block) if lines.share is None else k.divmod(k.block, lines.blocks)
        index = k.index(block) * teams + own
        self.real = index < lines.count
        origin = [*[0] * len(accesses), *starts]
        self.offsets = walk(k, lines.kept, k.min(index, lines.count - 1), origin)
        self.width = 1 if self.team.along else self.team.lanes
        """How many lines the thread has."""
        # The bits of a thread's number in which a team's members differ.
        self._flips = [
            (1 if self.team.along else teams) << bit
            for bit in range(self.team.size.bit_length() - 1)
        ]
        self._exchange = (
            k.shared(8 * k.threads * self.width) if max(self._flips, default=0) >= WARP else None
        )

    def _spot(self, index: Index, stop: Any, turn: int | None) -> Spot:
        k, real = self.k, None
        if not isinstance(index, int):
            real = index < stop
            index = k.where(real, index, 0)
        offsets = walk(k, self._lines.depth, index, self.offsets)
        return Spot(Pack(self.team.lanes, lambda lane: offsets), real, turn)

    def unrolled_spots(self) -> list[Spot]:
        team, length = self.team, self._lines.length
        assert team.turns is not None
        first = self.member if team.size > 1 else 0
        return [self._spot(first + turn * team.size, length, turn) for turn in range(team.turns)]

    def _bounds(self) -> tuple[Value, Any]:
        lines = self._lines
        if lines.share is None:
            return self.member, lines.length
        first = self.part * lines.share
        return first + self.member, self.k.min(first + lines.share, lines.length)

    def each(self, visit: Callable[[Spot], None]) -> None:
        """Visit the thread's spots of a real line."""
        k = self.k
        with k.when(self.real):
            if self.team.turns is None:
                first, stop = self._bounds()
                for index in k.range(first, stop, self.team.size):
                    visit(self._spot(index, stop, None))
                return
            for spot in self.unrolled_spots():
                with k.when(self.real if spot.real is None else spot.real):
                    visit(spot)

    def fold(self, how: str, dtype: np.dtype, terms: Terms, count: int = 1) -> list[list[Value]]:
        """For each of `count` folds, the result of each of the thread's lines, in every member."""
        k, team, combine = self.k, self.team, COMBINE[how]
        start = [[k.constant(identity(how, dtype), dtype)] * team.lanes] * count

        def folded(results: Sequence[Sequence[Value]], spots: Sequence[Spot]) -> Any:
            for spot in spots:
                new = terms(spot, results)
                if spot.real is not None:
                    new = [
                        [k.where(spot.real, *pair) for pair in zip(*each, strict=True)]
                        for each in zip(new, results, strict=True)
                    ]
                results = new
            return results

        if team.turns is not None:
            results = folded(start, self.unrolled_spots())
        else:
            results = self._looped(start, folded, combine, how == "sum" and dtype.kind == "f")
        if team.along:
            results = [[reduce(combine, lanes)] for lanes in results]
        return [self._joined(lanes, combine) for lanes in results]

    def _looped(
        self, start: Any, folded: Callable[..., Any], combine: Callable[..., Value], widens: bool
    ) -> list[list[Value]]:
        k, size, (first, stop) = self.k, self.team.size, self._bounds()
        wide = float64 if widens else start[0][0].dtype
        totals = [[k.variable(value.convert(wide)) for value in lanes] for lanes in start]
        for run_start in k.range(first, stop, size * MAX_TURNS):
            runs = [[k.variable(value) for value in lanes] for lanes in start]
            run_stop = k.min(run_start + size * MAX_TURNS, stop)
            for index in k.range(run_start, run_stop, size * _IN_FLIGHT):
                spots = [self._spot(index + size * n, stop, None) for n in range(_IN_FLIGHT)]
                results = folded([[run.value for run in lanes] for lanes in runs], spots)
                for lanes, values in zip(runs, results, strict=True):
                    for run, value in zip(lanes, values, strict=True):
                        run.value = value
            for lanes, finished in zip(totals, runs, strict=True):
                for total, run in zip(lanes, finished, strict=True):
                    total.value = combine(total.value, run.value.convert(wide))
        return [[total.value for total in lanes] for lanes in totals]

    def _joined(self, values: list[Value], combine: Callable[..., Value]) -> list[Value]:
        """Within a warp by shuffles, and between warps through shared memory."""
        k = self.k
        for flip in (flip for flip in self._flips if flip < WARP):
            values = [combine(value, k.exchanged(value, flip)) for value in values]
        if self._exchange is None:
            return values
        dtype, far = values[0].dtype, [flip for flip in self._flips if flip >= WARP]
        size = dtype.itemsize * len(values)
        self._exchange.at(k.thread * size).store(values, size)
        k.barrier()
        lowest_partner = self._exchange.at((k.thread & ~sum(far)) * size)
        joined = [*map(k.variable, lowest_partner.load(dtype, len(values), size))]
        # A loop, because all the partners' values at once would not fit the registers.
        for partner in k.range(far[0], self._lines.spread, far[0]):
            shares = lowest_partner.at(partner * size).load(dtype, len(values), size)
            for total, share in zip(joined, shares, strict=True):
                total.value = combine(total.value, share)
        k.barrier()  # the next fold overwrites it
        return [total.value for total in joined]
