"""Launches a nest, or writes a tiny one into the routine itself."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod
from operator import mul
from typing import Any, NamedTuple

from kernelwise.backends.cpu.nest.emit import ByRows, Nest, Operand, emit_inline
from kernelwise.codegen.language.values import Index
from kernelwise.frontends.numpy.loops import integers, nest_plans
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder, Walk
from kernelwise.frontends.numpy.loops.integers import emit, typical
from kernelwise.frontends.numpy.loops.nest_plans import Job, Shares

_BLOCK_ROWS, _BLOCK_BYTES = 8, 16384  # A block has so many rows, or more if they are short.


class _Launch(NamedTuple):
    nest: Nest
    extents: list[Index]
    operands: list[Operand]

    def units(self) -> Index:
        (first, *others), rows = self.extents[: self.nest.spans], self.nest.rows
        return reduce(mul, others, first if rows == 1 else (first + rows - 1) // rows)

    def words(self) -> list[Any]:
        def unknown(sizes: Sequence[Index], known: Sequence[int | None]) -> list[Any]:
            return [size for size, own in zip(sizes, known, strict=True) if own is None]

        words = unknown(self.extents, self.nest.extents)
        for operand, access in zip(self.operands, self.nest.accesses, strict=True):
            words += [operand.origin, None, *unknown(operand.strides, access.strides)]
        return words


def _launch(k: RoutineBuilder, job: Job, is_inline: bool = False) -> _Launch:
    loops = nest_plans.loops_of(job)
    for place in (x.place for x in job.leaves if x.kind == "memory"):
        moves = [(n, x) for n, x in zip(job.shape, place.strides, strict=True) if n != 1 and x != 0]
        count = k.trips * prod(max(1, typical(extent)) for extent, _ in moves)
        k.walks.append(Walk(place.origin, tuple(stride for _, stride in moves), count))
    operands = []
    for number, leaf in enumerate(job.leaves):
        origin: Any = leaf.place.origin
        origin = origin if leaf.kind == "number" else integers.value_of(k, origin)
        operands.append(Operand(origin, [emit(k, x.strides[number]) for x in loops]))
    nest = nest_plans.plan(k.isa, job, loops, is_inline)
    return _Launch(nest, [emit(k, x.extent) for x in loops], operands)


def _nanoseconds(k: RoutineBuilder, job: Job) -> Index:
    return integers.value_of(k, integers.product(job.shape)) * nest_plans.element_time(job) >> 5


def run(k: RoutineBuilder, job: Job) -> None:
    if nest_plans.is_inline(job):
        emit_inline(k, *_launch(k, job, True))
    else:
        own = _launch(k, job)
        is_ordered = own.nest.offset and not job.shares  # Two threads could scatter to one place.
        k.launch(own.nest, own.words(), own.units(), 0 if is_ordered else _nanoseconds(k, job))


def run_by_rows(k: RoutineBuilder, jobs: Sequence[Job], shares: Shares) -> None:
    """As `ByRows` says. The last job reduces one axis."""
    last, launches = jobs[-1], [_launch(k, job) for job in jobs]
    row = typical(shares.pitch)
    rows = _BLOCK_ROWS * max(1, _BLOCK_BYTES // (_BLOCK_ROWS << row.bit_length()))
    *before, own = (x.nest for x in launches)
    work = ByRows((*before, own._replace(in_blocks=False, rows=1)), rows)
    words = [word for x in launches for word in x.words()]
    parts, pitch = (emit(k, n) for n in shares)
    k.launch(work, [*words, parts, pitch], parts, _nanoseconds(k, last) * len(jobs))
