"""Kernel code in which a team of threads reduces a line. Reductions and norms share it.

A line is the elements that combine into one result, such as a row of a softmax.

Float sums are accurate at any length, because few terms meet in one accumulator before it is
added to a float64 total. The order of a sum depends on the problem alone.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cuda.common.addressing import (
    Access,
    Loop,
    Pack,
    advance,
    arrays_of,
    offsets_at,
)
from kernelwise.codegen.language.gpu import WARP, Divisor, GpuBuilder
from kernelwise.codegen.language.values import Index, Value
from kernelwise.codegen.maths import vector_maths
from kernelwise.core.arrays.dtypes import float64
from kernelwise.ops.pooling import highest, lowest
from kernelwise.ops.reductions import MAX_PARTIAL_SUM_TERMS
from kernelwise.runtime.parameters import Number

# An accumulator takes this many packs. The rest of the bound is for merging the threads.
MAX_PACKS = MAX_PARTIAL_SUM_TERMS // 2
_IN_FLIGHT = 4  # packs that a thread loads together in a loop

COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": vector_maths.add,
    "prod": vector_maths.multiply,
    "max": vector_maths.maximum,
    "min": vector_maths.minimum,
}


def identity(op: str, dtype: np.dtype) -> Any:
    if op == "min":
        return highest(dtype)
    return 0 if op == "sum" else 1 if op == "prod" else lowest(dtype)


class Team(NamedTuple):
    """The threads that share a line.

    If `along`, its members are consecutive threads, and a pack's lanes lie along the line.
    Otherwise each lane belongs to a different line.

    With symbolic sizes, the `size` may be known only at run time. The `width` and `unrolls` then
    let the kernel round as the one for those exact sizes does.
    """

    size: Number
    along: bool
    lanes: int
    unroll: int | None  # the most packs a member has (exact for a team of one); None to loop
    width: Number = None  # the exact kernel's lanes. Along a line, the others are left out.
    unrolls: Number = None  # 1 if the exact kernel is unrolled, and so has no float64 totals


class Lines(NamedTuple):
    """The loops over lines and within a line. They, the `count` and the lengths are in packs."""

    team: Team
    kept: tuple[Loop, ...]
    reduced: tuple[Loop, ...]
    count: Number
    length: Number
    span: Number  # the threads that a team is spread over; if static, ptxas would unroll the merge
    teams: Number  # in a block
    neighbours: Number  # a team's size if it is along a line, else the teams; as a divisor
    part_length: Number = None  # set if each line is split into parts, which different blocks take
    part_blocks: Divisor | None = None  # the blocks for each part


class LinePack(NamedTuple):
    pack: Pack
    in_bounds: Value | None  # None if it always is
    number: int | None  # among the thread's packs, in unrolled code


Results = list[list[Value]]  # for each of several reductions, a value for each lane
Accumulate = Callable[[LinePack, Results], Results]  # adds a pack's terms to the running results


class TeamMember:
    """One thread's work on a line. A team past the last line repeats it, and is not `active`."""

    def __init__(
        self, k: GpuBuilder, lines: Lines, accesses: Sequence[Access], starts: Sequence[Index] = ()
    ) -> None:
        self.k, self._lines, self.team = k, lines, lines.team
        self.arrays, teams = arrays_of(k, accesses), lines.teams
        if self.team.along:
            team, rank = k.divmod(k.thread, lines.neighbours)
        else:
            rank, team = k.divmod(k.thread, lines.neighbours)
        self.rank = k.index(rank)
        blocks = lines.part_blocks
        self.part, block = (0, k.block) if blocks is None else k.divmod(k.block, blocks)
        index = k.index(block) * teams + team
        self.active = index < lines.count
        origin = [*[0] * len(accesses), *starts]
        self.offsets = offsets_at(k, lines.kept, k.min(index, lines.count - 1), origin)
        self.line_count = 1 if self.team.along else self.team.lanes
        # These are the bits of the thread number in which a team's members differ.
        self._lowest_bit = 1 if self.team.along else teams
        self._bits = (self.team.size - 1) * self._lowest_bit
        spans_warps = not isinstance(self._bits, int) or self._bits >= WARP
        self._shared = k.shared(8 * k.threads * self.line_count) if spans_warps else None

    def _pack(self, index: Index, stop: Any, number: int | None) -> LinePack:
        k, in_bounds = self.k, None
        if not isinstance(index, int):
            in_bounds = index < stop
            index = k.where(in_bounds, index, 0)
        loops, lanes, width = self._lines.reduced, self.team.lanes, self.team.width
        if width is None:
            pack = Pack.at(offsets_at(k, loops, index, self.offsets), lanes)
        else:  # The loops count elements, and lanes past the width repeat the last one.
            first = offsets_at(k, loops, index * width, self.offsets)
            pack = Pack(
                lanes, lambda n: advance(first, n and k.min(n, width - 1), loops[-1].strides)
            )
        return LinePack(pack, in_bounds, number)

    def unrolled_packs(self) -> list[LinePack]:
        team, length = self.team, self._lines.length
        assert team.unroll is not None
        first = 0 if isinstance(team.size, int) and team.size == 1 else self.rank
        return [self._pack(first + n * team.size, length, n) for n in range(team.unroll)]

    def _bounds(self) -> tuple[Value, Any]:
        lines = self._lines
        if lines.part_length is None:
            return self.rank, lines.length
        first = self.part * lines.part_length
        return first + self.rank, self.k.min(first + lines.part_length, lines.length)

    def for_each_pack(self, visit: Callable[[LinePack], None]) -> None:
        """Visits each of the thread's packs that is in bounds, if the thread is active."""
        k = self.k
        with k.when(self.active):
            if self.team.unroll is None:
                first, stop = self._bounds()
                for index in k.range(first, stop, self.team.size):
                    visit(self._pack(index, stop, None))
                return
            for item in self.unrolled_packs():
                with k.when(self.active if item.in_bounds is None else item.in_bounds):
                    visit(item)

    def reduce(self, op: str, dtype: np.dtype, add: Accumulate, count: int = 1) -> Results:
        """Runs `count` reductions at once. Every member gets each one's result for its lines."""
        k, team = self.k, self.team
        start = [[k.constant(identity(op, dtype), dtype)] * team.lanes] * count

        def accumulate(results: Results, items: Sequence[LinePack]) -> Results:
            for item in items:
                new = add(item, results)
                if item.in_bounds is not None:
                    new = [
                        [k.where(item.in_bounds, *pair) for pair in zip(*each, strict=True)]
                        for each in zip(new, results, strict=True)
                    ]
                results = new
            return results

        if team.unroll is not None:
            results = accumulate(start, self.unrolled_packs())
        else:
            results = self._reduce_in_loop(op, start, accumulate)
        if team.width is not None:
            nothing = identity(op, dtype)
            results = [
                [k.where(n < team.width, value, nothing) for n, value in enumerate(lanes)]
                for lanes in results
            ]

        def combine(a: Value, b: Value) -> Value:
            total = COMBINE[op](a, b)
            if team.unrolls is None or total.dtype == dtype:
                return total
            # A float64 sum of two float32 numbers rounds to their float32 sum.
            return k.where(team.unrolls != 0, total.convert(dtype).convert(total.dtype), total)

        if team.along:
            results = [[reduce(combine, lanes)] for lanes in results]
        return [self._merge_team(lanes, combine) for lanes in results]

    def _reduce_in_loop(self, op: str, start: Results, accumulate: Callable[..., Any]) -> Results:
        k, size, (first, stop) = self.k, self.team.size, self._bounds()
        dtype = start[0][0].dtype
        wide = float64 if op == "sum" and dtype.kind == "f" else dtype
        totals = [[k.variable(value.convert(wide)) for value in lanes] for lanes in start]
        for run_start in k.range(first, stop, size * MAX_PACKS):
            runs = [[k.variable(value) for value in lanes] for lanes in start]
            run_stop = k.min(run_start + size * MAX_PACKS, stop)
            for index in k.range(run_start, run_stop, size * _IN_FLIGHT):
                items = [self._pack(index + size * n, stop, None) for n in range(_IN_FLIGHT)]
                results = accumulate([[run.value for run in lanes] for lanes in runs], items)
                for lanes, values in zip(runs, results, strict=True):
                    for run, value in zip(lanes, values, strict=True):
                        run.value = value
            for lanes, finished in zip(totals, runs, strict=True):
                for total, run in zip(lanes, finished, strict=True):
                    total.value = COMBINE[op](total.value, run.value.convert(wide))
        return [[total.value for total in lanes] for lanes in totals]

    def _merge_team(self, values: list[Value], combine: Callable[..., Value]) -> list[Value]:
        """Combines the members' values: by shuffles in a warp, then through shared memory."""
        k, far = self.k, self._bits & -WARP

        def shuffle(mask: int, values: list[Value]) -> list[Value]:
            return [combine(value, k.shuffle_xor(value, mask)) for value in values]

        def share(values: list[Value]) -> list[Value]:
            assert self._shared is not None
            dtype, lowest_bit = values[0].dtype, self._lowest_bit
            size = dtype.itemsize * len(values)
            step = max(WARP, lowest_bit) if isinstance(lowest_bit, int) else k.max(WARP, lowest_bit)
            self._shared.at(k.thread * size).store(values, size)
            k.barrier()
            lowest_partner = self._shared.at((k.thread & ~far) * size)
            merged = [*map(k.variable, lowest_partner.load(dtype, len(values), size))]
            # This is a loop because all the partners' values at once would not fit the registers.
            for partner in k.range(step, self._lines.span, step):
                theirs = lowest_partner.at(partner * size).load(dtype, len(values), size)
                for total, value in zip(merged, theirs, strict=True):
                    total.value = combine(total.value, value)
            k.barrier()  # The next reduction overwrites the shared memory.
            return [total.value for total in merged]

        for mask in (1 << bit for bit in range(WARP.bit_length() - 1)):
            values = self._if_any(self._bits & mask, partial(shuffle, mask), values)
        return self._if_any(far, share, values)

    def _if_any(
        self, bits: Index, change: Callable[[list[Value]], list[Value]], values: list[Value]
    ) -> list[Value]:
        """Changes the values unless the `bits`, which a whole block agrees on, are zero."""
        if isinstance(bits, int):
            return change(values) if bits else values
        results = [*map(self.k.variable, values)]
        with self.k.when(bits != 0):
            for result, value in zip(results, change(values), strict=True):
                result.value = value
        return [result.value for result in results]
