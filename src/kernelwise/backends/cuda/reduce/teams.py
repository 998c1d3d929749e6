"""Chooses the team of threads that shares each line, and binds the loops that it runs."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from kernelwise.backends.cuda.common import launches, speeds
from kernelwise.backends.cuda.common.addressing import Access
from kernelwise.backends.cuda.common.launches import Buffer, count, is_always, static_if_int
from kernelwise.backends.cuda.reduce.emit_lines import MAX_PACKS, Lines, Team
from kernelwise.codegen.language.gpu import WARP
from kernelwise.core.arrays.integers import ceil_div, ceil_power_of_two
from kernelwise.core.arrays.sizes import (
    at_least,
    example,
    is_symbolic,
    maximum,
    minimum,
    typical,
    where,
)
from kernelwise.core.arrays.sweep import Axis
from kernelwise.runtime.parameters import Static

_SHORT_LINE = 16  # One thread takes a shorter line alone, whatever its strides.
_PACKS_PER_MEMBER = 4
_MAX_TEAM_UNROLL = 8  # Each unrolled pack stays in registers.
_UNROLLED_ELEMENTS = 16  # for each member, if a line's length is symbolic
_MAX_LANES = 8
_MAX_UNROLLED_INSTRUCTIONS = 1200


class LineAxes(NamedTuple):
    """There is a line at each index of the `kept` axes, and it runs over the `reduced` ones."""

    kept: Sequence[Axis]
    reduced: Sequence[Axis]
    buffers: Sequence[Buffer]
    ordered: bool = False  # as in a `ReduceNest`


class BoundLines(NamedTuple):
    lines: Lines
    accesses: tuple[Access, ...]
    blocks: int
    wide: bool


def _power_of_two(n: int, most: int) -> int:
    """Rounds up to a power of two with no guard, but not beyond `most`, which is one too."""
    if not is_symbolic(n):
        return min(ceil_power_of_two(n), most)
    powers = [1 << bit for bit in range(most.bit_length() - 1)]
    return minimum(most, 1 + sum(power * at_least(n, power + 1) for power in powers))


def _width(extent: int, most: int) -> int:
    """`gcd` with no guard, where `most` is a power of two."""
    powers = [1 << bit for bit in range(most.bit_length() - 1)]
    return minimum(most, 1 + sum(p * (1 - minimum(1, extent % (2 * p))) for p in powers))


def _direction(axes: LineAxes) -> tuple[int, bool]:
    """Returns the largest input, and whether it is denser along a line than across the lines.

    Both decide a sum's order. Where that may vary, the example decides, with no guard.
    """
    kept, reduced = (each if axes.ordered else [*map(example, each)] for each in axes[:2])
    inputs = range(len(axes.buffers) - 1)
    sizes = [count(axis for axis in (*kept, *reduced) if axis.strides[i]) for i in inputs]
    lead = max(inputs, key=sizes.__getitem__, default=0)
    along, across = (abs(each[-1].strides[lead]) if each else 0 for each in (reduced, kept))
    return lead, not kept or bool(along and (not across or along < across))


def _team_across(lines: int, length: int, threads: int) -> int:
    """Returns the size of a team whose neighbouring threads take different lines."""
    if is_always(useful := _power_of_two(length // _SHORT_LINE, threads), 1):
        return 1
    to_fill = _power_of_two(ceil_div(speeds.THREADS_TO_FILL, lines), threads)
    return minimum(to_fill, useful, maximum(1, threads // _power_of_two(lines, WARP)))


def choose_team(
    axes: LineAxes, threads: int, pack_bytes: int, instructions: float, max_lines: int = _MAX_LANES
) -> Team:
    """Lays consecutive threads along the direction in which the largest input is contiguous.

    A thread takes at most `max_lines`. Alignment is ignored, so it cannot change a sum's order.
    """
    kept, reduced, buffers, ordered = axes
    (lead, along), length = _direction(axes), count(reduced)
    row, is_long = reduced[-1].extent if reduced else 0, 1
    if along and ordered and is_symbolic(length) and len(reduced) == 1:
        is_long = at_least(length, _SHORT_LINE)  # One thread sums alike in either direction.
    elif along:
        extents = (length, row) if kept else (length,)
        along = all((n if ordered else typical(n, _SHORT_LINE)) >= _SHORT_LINE for n in extents)

    lanes, width, itemsize = 1, 1, buffers[lead].dtype.itemsize
    for extent, strides in (reduced if along else kept)[-1:]:
        # A border is tested once for a whole pack, so no coordinate may vary within one.
        if is_always(strides[lead], 0, itemsize) and not any(strides[len(buffers) :]):
            most = gcd(_MAX_LANES if along else max_lines, max(1, pack_bytes // itemsize))
            lanes = width = launches.common_factor(extent, most)
            if ordered and is_symbolic(extent):
                width = where(is_long, most if lanes == most else _width(extent, most), 1)
                lanes = most if along else lanes
    if along:
        length //= width
        size = where(is_long, _power_of_two(ceil_div(length, _PACKS_PER_MEMBER), threads), 1)
    else:
        size = _team_across(count(kept) // width, length, threads)

    alone, budget = 1 - at_least(size, 2), int(_MAX_UNROLLED_INSTRUCTIONS / instructions)
    unroll = where(alone, length, _power_of_two(ceil_div(length, size), 2 * _MAX_TEAM_UNROLL))
    fits = at_least(minimum(where(alone, MAX_PACKS, _MAX_TEAM_UNROLL), budget // width), unroll)
    if not is_symbolic(size, length, fits):
        return Team(size, along, lanes, unroll if fits else None, width)
    return Team(size, along, lanes, None, width, fits if ordered else None)


def unrolled_team(team: Team, length: int, threads: int) -> tuple[Team, int]:
    """Returns a team that keeps a line of symbolic length in registers, and 1 where it can."""
    unroll = _UNROLLED_ELEMENTS // team.lanes
    members = ceil_div(length // team.lanes, unroll)
    size = _power_of_two(members, threads)
    return team._replace(size=size, unroll=unroll), at_least(threads, members)


def bind_lines(axes: LineAxes, team: Team, threads: int) -> BoundLines:
    kept, reduced, buffers = [*axes.kept], [*axes.reduced], axes.buffers
    packed = reduced if team.along else kept
    width = team.width if team.along and is_symbolic(team.width) else None
    if width is None:
        steps: Sequence[int | None] = packed[-1].strides if packed else (0,) * len(buffers)
        packed[-1:] = [launches.in_packs(axis, team.lanes) for axis in packed[-1:]]
        length = count(reduced)
    else:
        steps, length = [None] * len(buffers), count(reduced) // width
    exact, teams = team.unroll is not None and is_always(team.size, 1), threads // team.size
    neighbours = team.size if team.along else teams
    lines = Lines(
        team._replace(size=static_if_int(team.size), width=width),
        launches.loops(kept, buffers),
        launches.loops(reduced if count(reduced) else (), buffers, exact),
        count(kept),
        length,
        team.size if team.along else threads,
        static_if_int(teams),
        launches.divisor(neighbours) if is_symbolic(neighbours) else Static(neighbours),
    )
    return BoundLines(
        lines,
        launches.accesses(buffers, (*kept, *reduced), steps),
        ceil_div(count(kept), teams),
        launches.needs_wide_indices(kept, reduced),
    )
