"""Orders a nest's loops, chooses the one that takes vectors, and launches it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.nest import elements
from kernelwise.backends.cpu.nest.emit import SHARES, Access, ByRows, Nest, Operand, emit_inline
from kernelwise.codegen.language.values import Index
from kernelwise.core.arrays.expressions import Expr
from kernelwise.frontends.numpy.loops import integers
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder
from kernelwise.frontends.numpy.loops.integers import Int, Integer, emit, typical
from kernelwise.frontends.numpy.loops.values import Affine, Shape
from kernelwise.ops.sweeps import instruction_count

_INLINE_ELEMENTS = 16
_HEAVY = 24  # instructions; the code of a wider vector then gains little
_SHORT_REDUCTION = 32  # elements; more are read a few rows at a time
_ROWS_AT_ONCE = 4
_BLOCK_ROWS, _BLOCK_BYTES = 8, 16384  # A block has so many rows, or more if they are short.
# These are in cycles: for starting a row, and for adding up a vector's lanes.
_ROW, _FOLD = 6, 10


class Leaf(NamedTuple):
    """An input or the output of a nest, along the axes of the nest's shape."""

    kind: Any  # as in `Access`
    dtype: np.dtype
    place: Affine  # For a number, the origin is its value.
    array: Any = None


class Job(NamedTuple):
    shape: Shape
    value: Expr
    leaves: Sequence[Leaf]  # The last is the output.
    reduced: Sequence[int] = ()
    shares: Integer | None = None  # of a whole reduction, whose output has an element for each
    more: dict[str, Any] = {}  # further fields of the `Nest`  # noqa: RUF012


class _Loop(NamedTuple):
    extent: Integer
    strides: tuple[Integer, ...]  # of each leaf
    is_reduced: bool


def _loops(job: Job) -> list[_Loop]:
    """In the order of memory. Loops that follow on from each other there become one."""
    loops = [
        _Loop(extent, tuple(x.place.strides[axis] for x in job.leaves), axis in job.reduced)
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


def _cycles(job: Job, loops: list[_Loop], axis: int, lanes: int) -> float:
    """A guess at the time for each element, if this loop takes the vectors."""
    loop, arithmetic, moves = loops[axis], instruction_count(job.value) / 3, 0.0
    for leaf, stride in zip(job.leaves, loop.strides, strict=True):
        steps = abs(typical(stride)) / leaf.dtype.itemsize
        if leaf.kind == "memory" and stride != 0:
            is_shuffled = isinstance(stride, int) and steps <= 4 and leaf is not job.leaves[-1]
            moves += 0.5 if steps == 1 else 2 if is_shuffled else lanes * (1 + (steps > 32))
    whole, rest = divmod(extent := max(1, typical(loop.extent)), lanes)
    row = _ROW + whole * (arithmetic + moves) + rest * (arithmetic + len(job.leaves) / 2)
    inside = prod(max(1, typical(x.extent)) for x in loops[axis + 1 :])
    fold = _FOLD / prod(max(1, typical(x.extent)) for x in loops if x.is_reduced)
    return row / extent + fold * loop.is_reduced + (axis + 1 < len(loops)) * 2 / inside / lanes


def _widths(job: Job, loop: _Loop, lanes: int) -> tuple[int, ...]:
    """Several vectors at once hide the latency of a total, and fill a register with bytes."""
    is_light, extent = instruction_count(job.value) <= _HEAVY, typical(loop.extent)
    is_narrow = job.leaves[-1].dtype.itemsize == 1 and lanes < 16
    wide = 4 if extent >= 16 * lanes else 2 if extent >= 4 * lanes else 1
    if is_light and (job.reduced or is_narrow) and wide > 1:
        return wide * lanes, lanes, 1
    return (lanes, 1) if lanes > 1 else (1,)


def _known(sizes: Sequence[Integer], most: int = 2**31) -> tuple[int | None, ...]:
    return tuple(None if isinstance(n, Int) or abs(n) > most else n for n in sizes)


def _has_long_rows(job: Job, loops: list[_Loop], lanes: int) -> bool:
    rows, length = (typical(x.extent) for x in loops)
    is_light = instruction_count(job.value) <= _HEAVY // 3
    return is_light and job.shares is None and rows >= 8 * _ROWS_AT_ONCE and length >= 16 * lanes


def _widest(job: Job) -> int:
    """The bytes of a lane. A constant takes the width of what it is used with."""

    def is_constant(x: Expr) -> bool:
        return x.op == "constant" or (x.op == "cast" and x.args[0].op == "constant")

    nodes = (node for x in (job.value, *job.more.values()) for node in x.nodes())
    return max(
        elements.carrier(x.dtype).itemsize for x in nodes if x is job.value or not is_constant(x)
    )


def _plan(k: RoutineBuilder, job: Job, loops: list[_Loop], is_inline: bool) -> Nest:
    lanes, kept = k.isa.vector_bytes // _widest(job), sum(not x.is_reduced for x in loops)
    axes = range(job.shares is not None, len(loops))
    vector = len(loops) - 1
    if "offset" not in job.more:
        vector = min(axes[::-1], key=lambda axis: _cycles(job, loops, axis, lanes))
    depth = prod(typical(x.extent) for x in loops[kept:])
    in_blocks = vector < kept < len(loops) and depth > _SHORT_REDUCTION and len(loops) == kept + 1
    in_blocks = in_blocks and typical(loops[vector].extent) >= 16 * lanes
    strides = zip(*(x.strides for x in loops), strict=True)
    accesses = (
        Access(x.kind, x.dtype, _known(own, 64)) for x, own in zip(job.leaves, strides, strict=True)
    )
    widths = (1,) if is_inline else _widths(job, loops[vector], lanes)
    rows = 1
    if (kept, vector, len(loops)) == (1, 1, 2) and _has_long_rows(job, loops, lanes):
        rows, widths = _ROWS_AT_ONCE, (2 * lanes, lanes, 1)
    return Nest(
        *(_known([x.extent for x in loops], _INLINE_ELEMENTS), kept, vector, widths),
        *(job.value, tuple(accesses)),
        in_blocks=in_blocks,
        rows=rows,
        in_shares=job.shares is not None,
        **job.more,
    )


class _Launch(NamedTuple):
    nest: Nest
    extents: list[Index]
    operands: list[Operand]

    def words(self) -> list[Any]:
        def unknown(sizes: Sequence[Index], known: Sequence[int | None]) -> list[Any]:
            return [size for size, own in zip(sizes, known, strict=True) if own is None]

        words = unknown(self.extents, self.nest.extents)
        for operand, access in zip(self.operands, self.nest.accesses, strict=True):
            words += [operand.origin, None, *unknown(operand.strides, access.strides)]
        return words


def _launch(k: RoutineBuilder, job: Job, is_inline: bool = False) -> _Launch:
    loops, nothing = _loops(job), (0,) * len(job.leaves)
    if job.reduced and not any(x.is_reduced for x in loops):
        loops.append(_Loop(1, nothing, True))
    if job.shares is not None:
        loops.insert(0, _Loop(job.shares, (*nothing[1:], job.leaves[-1].dtype.itemsize), False))
    elif not loops or loops[0].is_reduced:
        loops.insert(0, _Loop(1, nothing, False))
    operands = []
    for number, leaf in enumerate(job.leaves):
        origin: Any = leaf.place.origin
        origin = origin if leaf.kind == "number" else integers.value_of(k, origin)
        operands.append(Operand(origin, [emit(k, x.strides[number]) for x in loops]))
    return _Launch(_plan(k, job, loops, is_inline), [emit(k, x.extent) for x in loops], operands)


def _nanoseconds(k: RoutineBuilder, job: Job) -> Index:
    moved = sum(x.dtype.itemsize for x in job.leaves if x.kind == "memory")
    per_element = max(1, round(instruction_count(job.value) + moved / 4))  # in 32nds of one
    return integers.value_of(k, integers.product(job.shape)) * per_element >> 5


def run(k: RoutineBuilder, job: Job) -> None:
    size, is_light = integers.product(job.shape), instruction_count(job.value) <= 4 * _HEAVY
    if isinstance(size, int) and size <= _INLINE_ELEMENTS and is_light:
        emit_inline(k, *_launch(k, job, True))
    else:
        own = _launch(k, job)
        ns = 0 if own.nest.offset else _nanoseconds(k, job)  # A scatter takes no threads.
        k.launch(own.nest, own.words(), own.extents[0], ns)


def run_by_rows(k: RoutineBuilder, jobs: Sequence[Job], pitch: Integer) -> None:
    """As `ByRows` says. The last job reduces one axis, and its shares' totals are `pitch` apart."""
    last, launches = jobs[-1], [_launch(k, job) for job in jobs]
    row = typical(pitch)
    rows = _BLOCK_ROWS * max(1, _BLOCK_BYTES // (_BLOCK_ROWS << row.bit_length()))
    *before, own = (x.nest for x in launches)
    work = ByRows((*before, own._replace(in_blocks=False, rows=1)), rows)
    words = [word for x in launches for word in x.words()]
    k.launch(work, [*words, emit(k, pitch)], SHARES, _nanoseconds(k, last) * len(jobs))
