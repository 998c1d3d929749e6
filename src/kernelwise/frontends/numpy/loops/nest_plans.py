"""Orders a nest's loops, and chooses its vectors, its tile and how threads share it out."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.nest import elements
from kernelwise.backends.cpu.nest.emit import Access, Nest
from kernelwise.codegen.targets import InstructionSet
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.frontends.numpy.loops import integers
from kernelwise.frontends.numpy.loops.integers import Int, Integer, typical
from kernelwise.frontends.numpy.loops.values import Affine, Shape
from kernelwise.ops.sweeps import instruction_count

_INLINE_ELEMENTS = 16
_HEAVY = 24  # instructions; the code of a wider vector then gains little
_SHORT_REDUCTION = 32  # elements; more are read a few rows at a time
_ROWS_AT_ONCE = 4
_TOTALS = 8  # vectors; so many keep two adders with a latency of four cycles busy
PIECES = 256  # of a large nest, which gives each of 64 threads four
_PIECE_NS = 8000  # Shorter pieces gain less than counting several loops together costs.
# These are in cycles: for starting a row, and for adding up a vector's lanes.
_ROW, _FOLD = 6, 10
_SCATTER = 32  # 32nds of a nanosecond, for an element


class Leaf(NamedTuple):
    """An input or the output of a nest, along the axes of the nest's shape."""

    kind: Any  # as in `Access`
    dtype: np.dtype
    place: Affine  # For a number, the origin is its value.
    array: Any = None


class Shares(NamedTuple):
    """A reduction or a scatter is cut into parts, each of which has an output of its own."""

    parts: Integer
    pitch: Integer  # the bytes from one part's output to the next


class Job(NamedTuple):
    shape: Shape
    value: Expr
    leaves: Sequence[Leaf]  # The last is the output.
    reduced: Sequence[int] = ()
    shares: Shares | None = None
    more: dict[str, Any] = {}  # further fields of the `Nest`  # noqa: RUF012


class Loop(NamedTuple):
    extent: Integer
    strides: tuple[Integer, ...]  # of each leaf
    is_reduced: bool


def _trips(loops: Sequence[Loop]) -> int:
    return prod(max(1, typical(x.extent)) for x in loops)


def _merged_loops(job: Job) -> list[Loop]:
    """In the order of memory. Loops that follow on from each other there become one."""
    loops = [
        Loop(extent, tuple(x.place.strides[axis] for x in job.leaves), axis in job.reduced)
        for axis, extent in enumerate(job.shape)
        if extent != 1
    ]
    stored = [n for n, leaf in enumerate(job.leaves) if leaf.kind == "memory"]

    def size(number: int) -> int:
        return prod(typical(x.extent) for x in loops if x.strides[number] != 0)

    if "offset" not in job.more:  # A scatter's order decides which of two equal indices wins.
        leading = max(stored[::-1], key=size)
        loops.sort(key=lambda x: (x.is_reduced, -abs(typical(x.strides[leading]) or 2**62)))
    merged = loops[:1]
    for inner in loops[1:]:
        outer = merged[-1]
        follows = outer.strides == tuple(stride * inner.extent for stride in inner.strides)
        if follows and outer.is_reduced == inner.is_reduced:
            merged[-1] = inner._replace(extent=outer.extent * inner.extent)
        else:
            merged.append(inner)
    return merged


def loops_of(job: Job) -> list[Loop]:
    """The first is never reduced, and counts the shares if there are any."""
    loops, nothing = _merged_loops(job), (0,) * len(job.leaves)
    if not any(x.is_reduced == bool(job.reduced) for x in loops):
        loops.append(Loop(1, nothing, bool(job.reduced)))
    if job.shares:
        loops.insert(0, Loop(job.shares.parts, (*nothing[1:], job.shares.pitch), False))
    elif loops[0].is_reduced:
        loops.insert(0, Loop(1, nothing, False))
    return loops


def element_time(job: Job) -> int:
    """In 32nds of a nanosecond."""
    moved = sum(x.dtype.itemsize for x in job.leaves if x.kind == "memory")
    return max(1, round(instruction_count(job.value) + moved / 4)) + _SCATTER * (
        "offset" in job.more
    )


def _has_half_vector(job: Job, extent: int, lanes: int) -> bool:
    """Whether a short row's last elements are worth the code for a narrower vector."""
    is_short = extent < 4 * lanes and extent % lanes >= lanes // 2 > 1
    return is_short and instruction_count(job.value) <= _HEAVY


def _cycles(job: Job, loops: list[Loop], axis: int, lanes: int) -> float:
    """A guess at the time for each element, if this loop takes the vectors."""
    loop, arithmetic, moves = loops[axis], instruction_count(job.value) / 3, 0.0
    for leaf, stride in zip(job.leaves, loop.strides, strict=True):
        steps = abs(typical(stride)) / leaf.dtype.itemsize
        if leaf.kind == "memory" and stride != 0:
            is_shuffled = isinstance(stride, int) and steps <= 4 and leaf is not job.leaves[-1]
            moves += 0.5 if steps == 1 else 2 if is_shuffled else lanes * (1 + (steps > 32))
    whole, rest = divmod(extent := max(1, typical(loop.extent)), lanes)
    if _has_half_vector(job, extent, lanes):
        whole, rest = whole + 1, rest - lanes // 2
    row = _ROW + whole * (arithmetic + moves) + rest * (arithmetic + len(job.leaves) / 2)
    inside, fold = _trips(loops[axis + 1 :]), _FOLD / _trips([x for x in loops if x.is_reduced])
    return row / extent + fold * loop.is_reduced + (axis + 1 < len(loops)) * 2 / inside / lanes


def _widths(job: Job, loop: Loop, lanes: int) -> tuple[int, ...]:
    """Several vectors at once hide the latency of a total, and fill a register with bytes."""
    is_light, extent = instruction_count(job.value) <= _HEAVY, typical(loop.extent)
    is_narrow = job.leaves[-1].dtype.itemsize == 1 and lanes < 16
    wide = 4 if extent >= 16 * lanes else 2 if extent >= 4 * lanes else 1
    if is_light and (job.reduced or is_narrow) and wide > 1:
        return wide * lanes, lanes, 1
    if _has_half_vector(job, extent, lanes):
        return lanes, lanes // 2, 1
    return (lanes, 1) if lanes > 1 else (1,)


def _known(sizes: Sequence[Integer], most: int = 2**31) -> tuple[int | None, ...]:
    return tuple(None if isinstance(n, Int) or abs(n) > most else n for n in sizes)


def _tile(
    job: Job, loops: list[Loop], kept: int, vector: int, lanes: int
) -> tuple[int, tuple[int, ...]]:
    """How many rows of the first loop are reduced side by side, and the widths of the vectors."""
    widths = _widths(job, loops[vector], lanes)
    is_light = instruction_count(job.value) <= _HEAVY // 3
    rows, length = typical(loops[0].extent), typical(loops[vector].extent)
    if not (job.reduced and is_light and vector) or job.shares:
        return 1, widths
    if vector >= kept:  # Memory streams best with several long rows at once.
        is_large = len(loops) == 2 and rows >= 8 * _ROWS_AT_ONCE and length >= 16 * lanes
        return (_ROWS_AT_ONCE, (2 * lanes, lanes, 1)) if is_large else (1, widths)
    # Each addition to a total waits for the one before, so the adders need several totals.
    if _trips(loops[kept:]) < 2 * _TOTALS:
        return 1, widths
    widths = (min(widths[0], 2 * lanes), *widths[1:])
    rows = max(1, rows)
    return ceil_div(rows, ceil_div(rows, _TOTALS * lanes // widths[0])), widths


def _spans(job: Job, loops: list[Loop], rows: int, most: int) -> int:
    """How many of the first loops it takes to cut the nest into enough pieces."""
    wanted = min(PIECES // 2, (_trips(loops) * element_time(job) >> 5) // _PIECE_NS)
    return next((n for n in range(1, most) if _trips(loops[:n]) >= wanted * rows), most)


def _cut(job: Job, loops: list[Loop]) -> int:
    """The loop that is shared out: the outermost that is long enough, or else the longest."""
    if not job.shares:
        return 0
    axes = [n for n, x in enumerate(loops) if n and x.is_reduced == bool(job.reduced)]
    return max(axes, key=lambda axis: min(typical(loops[axis].extent), 4 * PIECES))


def _widest(job: Job) -> int:
    """The bytes of a lane. A constant takes the width of what it is used with."""

    def is_constant(x: Expr) -> bool:
        return x.op == "constant" or (x.op == "cast" and x.args[0].op == "constant")

    nodes = (node for x in (job.value, *job.more.values()) for node in x.nodes())
    return max(
        elements.carrier(x.dtype).itemsize for x in nodes if x is job.value or not is_constant(x)
    )


def plan(isa: InstructionSet, job: Job, loops: list[Loop], inlines: bool) -> Nest:
    lanes, kept = isa.vector_bytes // _widest(job), sum(not x.is_reduced for x in loops)
    axes = range(job.shares is not None, len(loops))
    vector = len(loops) - 1
    if "offset" not in job.more:
        vector = min(axes[::-1], key=lambda axis: _cycles(job, loops, axis, lanes))
    is_deep = len(loops) == kept + 1 and _trips(loops[kept:]) > _SHORT_REDUCTION
    is_wide = vector < kept and typical(loops[vector].extent) >= 16 * lanes
    in_blocks, rows, spans = is_deep and is_wide and not job.shares, 1, 1
    if inlines or in_blocks:
        widths = (1,) if inlines else _widths(job, loops[vector], lanes)
    else:
        rows, widths = _tile(job, loops, kept, vector, lanes)
    if not (inlines or job.shares or "offset" in job.more):
        spans = _spans(job, loops, rows, min(kept, vector + 1))
    strides = zip(*(x.strides for x in loops), strict=True)
    accesses = (
        Access(x.kind, x.dtype, _known(own, 64)) for x, own in zip(job.leaves, strides, strict=True)
    )
    return Nest(
        *(_known([x.extent for x in loops], _INLINE_ELEMENTS), kept, vector, widths),
        *(job.value, tuple(accesses)),
        in_blocks=in_blocks,
        rows=rows,
        spans=spans,
        cut=_cut(job, loops),
        **job.more,
    )


def is_inline(job: Job) -> bool:
    """Whether it is so small that the routine's own code is quicker than a launch."""
    size, is_light = integers.product(job.shape), instruction_count(job.value) <= 4 * _HEAVY
    return isinstance(size, int) and size <= _INLINE_ELEMENTS and is_light
