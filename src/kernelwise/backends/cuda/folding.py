"""Shares lines out among teams of threads, and plans a fold with them."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from kernelwise.backends.cuda import launches, speeds
from kernelwise.backends.cuda.addressing import Access
from kernelwise.backends.cuda.fold_code import Folding, fold_kernel
from kernelwise.backends.cuda.folds import Border, Fold
from kernelwise.backends.cuda.launches import Buffer, Draft, count, innermost_step, packed
from kernelwise.backends.cuda.line_code import MAX_TURNS, Lines, Team
from kernelwise.codegen.language.gpu import WARP, WIDEST_ACCESS, Late, LateDivisor
from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, power_of_two_from
from kernelwise.core.arrays.sweep import Axis
from kernelwise.ops.sweeps import instruction_count

_BLOCK = 256  # threads, where no candidate says
_SHORT_LINE = 16  # below this a thread takes a line alone, whichever way it lies
_TURNS = 4  # that a member of a team should have
_MAX_TEAM_TURNS = 8  # unrolled; each is a pack in registers
_MAX_LANES = 8
_MAX_UNROLLED_INSTRUCTIONS = 1200
_MIN_SHARE = 16  # turns, for which cutting a line into parts is worth a second launch


class Sharing(NamedTuple):
    lines: Lines
    accesses: tuple[Access, ...]
    blocks: int
    wide: bool


def shared_out(
    kept: Sequence[Axis],
    depth: Sequence[Axis],
    buffers: Sequence[Buffer],
    block: int,
    pack_bytes: int,
    instructions: float,
    lines_per_thread: int = _MAX_LANES,
) -> Sharing:
    """Neighbouring threads go the way in which the largest input lies together.

    Alignment only changes how a pack is moved, so it has no say in the order of a sum.
    """
    streams = len(buffers)

    def size(index: int) -> int:
        return count(axis for axis in (*kept, *depth) if axis.strides[index])

    lead, length, lines = max(range(streams - 1), key=size, default=0), count(depth), count(kept)
    long_rows = bool(depth) and depth[-1].extent >= _SHORT_LINE
    closer = innermost_step(depth, lead) < innermost_step(kept, lead)
    along = length >= _SHORT_LINE and (not kept or (long_rows and closer))
    axes = [*(depth if along else kept)]
    # A border is tested once for a pack.
    lanes = 1
    if axes and not any(axes[-1].strides[streams:]):
        itemsize = buffers[lead].dtype.itemsize
        widest = _MAX_LANES if along else lines_per_thread
        neighbours = axes[-1].strides[lead] in (0, itemsize)
        lanes = gcd(axes[-1].extent, widest, max(1, pack_bytes // itemsize)) if neighbours else 1
    steps = axes[-1].strides if axes else (0,) * streams
    axes[-1:] = [packed(axis, lanes) for axis in axes[-1:]]
    if along:
        depth, length = axes, length // lanes
        members = power_of_two_from(ceil_div(length, _TURNS))
    else:
        kept, lines = axes, lines // lanes
        spare = power_of_two_from(ceil_div(speeds.THREADS_TO_FILL, lines))
        abreast = min(WARP, power_of_two_from(lines))
        members = min(spare, power_of_two_from(length // _SHORT_LINE), block // abreast)
    members = min(members, block)
    turns = length if members == 1 else power_of_two_from(ceil_div(length, members))
    most = min(
        MAX_TURNS if members == 1 else _MAX_TEAM_TURNS,
        _MAX_UNROLLED_INSTRUCTIONS / (lanes * instructions),
    )
    team = Team(members, along, lanes, turns if turns <= most else None)
    exact = members == 1 and team.turns is not None
    walks = launches.loops(kept, buffers), launches.loops(depth if length else (), buffers, exact)
    return Sharing(
        Lines(team, *walks, Late(lines), Late(length), Late(members if along else block)),
        launches.accesses(buffers, (*kept, *depth), steps),
        ceil_div(lines, block // members),
        launches.needs_wide_indices(kept, depth),
    )


def late_borders(fold: Fold) -> tuple[Border, ...]:
    return tuple(
        border._replace(
            start=Late(border.start), extent=Late(border.extent), high=Late(border.high)
        )
        for border in fold.borders
    )


def read_on_demand(fold: Fold, accesses: Sequence[Access]) -> tuple[Access, ...]:
    """An only element is loaded ahead, but not that of a factor which may have none to give."""
    if count(fold.depth) and not fold.borders:
        return tuple(accesses)
    factors = (each._replace(uniform=False) for each in accesses[: fold.reads])
    return (*factors, *accesses[fold.reads :])


def _instructions(fold: Fold) -> float:
    return sum(map(instruction_count, fold.factors)) + 2 + 2 * len(fold.borders)


def _launched(
    fold: Fold, block: int, pack_bytes: int, parts: int = 1, part_stride: int = 0
) -> Draft:
    lines, accesses, blocks, wide = shared_out(
        fold.kept, fold.depth, fold.buffers, block, pack_bytes, _instructions(fold)
    )
    if parts > 1:
        share = Late(ceil_div(lines.length, parts))
        lines = lines._replace(share=share, blocks=LateDivisor(blocks))
    accesses = read_on_demand(fold, accesses)
    divisor = None if fold.divisor is None else Late(fold.divisor)
    formula = fold.how, fold.factors, fold.reads, fold.ending
    arguments = Folding(*formula, accesses, lines, late_borders(fold), divisor, Late(part_stride))
    launch = launches.launch(fold_kernel, arguments, fold.buffers, blocks * parts, block, wide)
    axes = (*fold.kept, *fold.depth)
    moved = sum(
        count(axis for axis in axes if axis.strides[index]) * buffer.dtype.itemsize
        for index, buffer in enumerate(fold.buffers)
    )
    if fold.borders:  # windows overlap, and the caches serve that
        moved = min(moved, 4 * count(fold.kept) * fold.buffers[0].dtype.itemsize)
    work = count(axes) * _instructions(fold) * len(fold.factors)
    return Draft((launch,), speeds.roofline(moved, work, blocks * parts * block * lines.team.lanes))


def fold_draft(
    fold: Fold, spare_slot: int, block: int = _BLOCK, pack_bytes: int = WIDEST_ACCESS
) -> Draft:
    """A few long lines are cut into parts, whose totals meet in a workspace at the spare slot."""
    if not count(fold.kept):
        return Draft()
    lines, _, blocks, _ = shared_out(
        fold.kept, fold.depth, fold.buffers, block, pack_bytes, _instructions(fold)
    )
    wanted = 4 * speeds.THREADS_TO_FILL // (blocks * block)
    parts = min(wanted, lines.length // (lines.team.size * _MIN_SHARE))
    if parts < 2 or fold.borders or lines.team.turns is not None:
        return _launched(fold, block, pack_bytes)

    dtype = dtypes.float64 if fold.how == "sum" and fold.dtype.kind == "f" else fold.dtype
    first, part_stride, joining = in_parts(fold, parts, Buffer(spare_slot, dtype))
    return _launched(first, block, pack_bytes, parts, part_stride) + joining


def in_parts(fold: Fold, parts: int, workspace: Buffer) -> tuple[Fold, int, Draft]:
    """The fold with its bare totals stored in a workspace, where each part has its own.

    Then the bytes from one part's to the next, and the pass that joins and ends them.
    """
    reads, arrays, total = fold.reads, len(fold.buffers), Expr.input(0, workspace.dtype)
    extents = (parts, *(axis.extent for axis in fold.kept))
    part_stride, *strides = shapes.dense_strides(extents, workspace.dtype.itemsize)

    def writing(axis: Axis, stride: int) -> Axis:
        return Axis(axis.extent, (*axis.strides[:reads], stride, *axis.strides[arrays:]))

    def reading(axis: Axis, stride: int) -> Axis:
        return Axis(axis.extent, (stride, *axis.strides[reads:arrays]))

    each_part = workspace._replace(alignment=gcd(workspace.alignment, part_stride))
    first = fold._replace(
        ending=total,
        buffers=(*fold.buffers[:reads], each_part),
        kept=[*map(writing, fold.kept, strides)],
        depth=[writing(axis, 0) for axis in fold.depth],
        divisor=None,
    )
    second = fold._replace(
        factors=(total,),
        reads=1,
        buffers=(workspace, *fold.buffers[reads:]),
        kept=[*map(reading, fold.kept, strides)],
        depth=[Axis(parts, (part_stride, *[0] * (arrays - reads)))],
        borders=(),
    )
    joining = _launched(second, _BLOCK, WIDEST_ACCESS) + Draft(extras=(parts * part_stride,))
    return first, part_stride, joining
