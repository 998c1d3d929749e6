"""Chooses the team of threads that shares each line, and binds the loops that it runs."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from kernelwise.backends.cuda.common import launches, speeds
from kernelwise.backends.cuda.common.addressing import Access
from kernelwise.backends.cuda.common.launches import Buffer, count, innermost_stride
from kernelwise.backends.cuda.reduce.emit_lines import MAX_PACKS, Lines, Team
from kernelwise.codegen.language.gpu import WARP
from kernelwise.core.arrays.integers import ceil_div, ceil_power_of_two
from kernelwise.core.arrays.sweep import Axis

_SHORT_LINE = 16  # One thread takes a shorter line alone, whatever its strides.
_PACKS_PER_MEMBER = 4
_MAX_TEAM_UNROLL = 8  # Each unrolled pack stays in registers.
_MAX_LANES = 8
_MAX_UNROLLED_INSTRUCTIONS = 1200


class LineAxes(NamedTuple):
    """There is a line at each index of the `kept` axes, and it runs over the `reduced` ones."""

    kept: Sequence[Axis]
    reduced: Sequence[Axis]
    buffers: Sequence[Buffer]


class BoundLines(NamedTuple):
    lines: Lines
    accesses: tuple[Access, ...]
    blocks: int
    wide: bool


def choose_team(
    axes: LineAxes, threads: int, pack_bytes: int, instructions: float, max_lines: int = _MAX_LANES
) -> Team:
    """Lays consecutive threads along the direction in which the largest input is contiguous.

    A thread takes at most `max_lines`. Alignment is ignored, so it cannot change a sum's order.
    """
    kept, reduced, buffers = axes
    sizes = [launches.distinct_elements((*kept, *reduced), i) for i in range(len(buffers) - 1)]
    lead, length = sizes.index(max(sizes)) if sizes else 0, count(reduced)
    long_rows = bool(reduced) and reduced[-1].extent >= _SHORT_LINE
    closer = innermost_stride(reduced, lead) < innermost_stride(kept, lead)
    along = length >= _SHORT_LINE and (not kept or (long_rows and closer))
    lanes, itemsize = 1, buffers[lead].dtype.itemsize
    for extent, strides in (reduced if along else kept)[-1:]:
        # A border is tested once for a whole pack, so no coordinate may vary within one.
        if strides[lead] in (0, itemsize) and not any(strides[len(buffers) :]):
            lanes = gcd(extent, _MAX_LANES if along else max_lines, max(1, pack_bytes // itemsize))
    if along:
        length //= lanes
        size = min(ceil_power_of_two(ceil_div(length, _PACKS_PER_MEMBER)), threads)
    else:
        lines = count(kept) // lanes
        to_fill = ceil_power_of_two(ceil_div(speeds.THREADS_TO_FILL, lines))
        min_teams = min(WARP, ceil_power_of_two(lines))
        size = min(to_fill, ceil_power_of_two(length // _SHORT_LINE), threads // min_teams)
    unroll = length if size == 1 else ceil_power_of_two(ceil_div(length, size))
    max_packs = MAX_PACKS if size == 1 else _MAX_TEAM_UNROLL
    fits = unroll <= min(max_packs, _MAX_UNROLLED_INSTRUCTIONS / (lanes * instructions))
    return Team(size, along, lanes, unroll if fits else None)


def bind_lines(axes: LineAxes, team: Team, threads: int) -> BoundLines:
    kept, reduced, buffers = [*axes.kept], [*axes.reduced], axes.buffers
    packed = reduced if team.along else kept
    steps = packed[-1].strides if packed else (0,) * len(buffers)
    packed[-1:] = [launches.in_packs(axis, team.lanes) for axis in packed[-1:]]
    length, exact = count(reduced), team.size == 1 and team.unroll is not None
    loops = launches.loops(kept, buffers), launches.loops(reduced if length else (), buffers, exact)
    return BoundLines(
        Lines(team, *loops, count(kept), length, team.size if team.along else threads),
        launches.accesses(buffers, (*kept, *reduced), steps),
        ceil_div(count(kept), threads // team.size),
        launches.needs_wide_indices(kept, reduced),
    )
