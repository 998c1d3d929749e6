"""Turns a `Fold` into launches, for the reductions and for other families' sums.

How the terms are grouped never depends on the number of threads, so neither do the result's bits.
Whatever decides the grouping is a formula, so a general program has the bits of an exact one.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.partial_vectors import may_be_below
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.backends.cpu.reduce.cost import work_seconds
from kernelwise.backends.cpu.reduce.emit import ROWS_TOGETHER, FoldSizes, FoldStyle, fold_kernel
from kernelwise.backends.cpu.reduce.fold import LINES_TOGETHER, Fold
from kernelwise.backends.cpu.reduce.totals import total_dtype
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, even_block, floor_power_of_two
from kernelwise.core.arrays.shapes import dense_strides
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
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.sweeps import instruction_count

_UNIT_TERMS = 1 << 15
_BLOCK_COLUMNS = 2048  # their float64 totals take half of L1
_FEWEST_COLUMNS = 512  # in a block that is narrowed for the threads' sake
# With fewer units than this, long folds are split into parts. A vertical fold has many more totals
# to add up in each part, and its blocks can be narrowed instead.
_ENOUGH_UNITS = {"horizontal": 128, "vertical": 64}
_THREADED_WORKSPACE_BYTES = 1 << 18
_MAX_PARTIAL_RESULTS = 1 << 16
# A dozen copies of a longer term would be slow to compile, and too far apart to overlap in the
# core. It is computed on a few vectors at once instead, which interleaves their instructions.
_MAX_UNROLLED_INSTRUCTIONS, _INTERLEAVED = 80, 2


class _Partition(NamedTuple):
    """A unit computes `block` results over one of `parts` pieces of the first reduced axis."""

    block: int
    parts: int


def _splits(parts: int) -> bool:
    return is_symbolic(parts) or parts > 1


def _choose_partition(fold: Fold) -> _Partition:
    columns, first, depth = fold.kept[-1].extent, fold.reduced[0].extent, fold.depth
    if fold.along:
        largest = maximum(LINES_TOGETHER, _UNIT_TERMS // maximum(1, depth))
        block = even_block(columns, largest)
    else:
        largest, block = _BLOCK_COLUMNS, even_block(columns, _BLOCK_COLUMNS, 64)
    units = fold.outputs // block
    limits = (
        block * depth // _UNIT_TERMS,
        first // 64 if len(fold.reduced) == 1 else first,
        _MAX_PARTIAL_RESULTS // fold.outputs,
    )
    # Where an int rules out a split at every size, the plan needs no second launch.
    if not all(map(_splits, (*limits, largest * depth // _UNIT_TERMS))):
        return _Partition(block, 1)
    enough = _ENOUGH_UNITS["horizontal" if fold.along else "vertical"]
    wanted = maximum(ceil_div(enough, units), block * depth // (64 * _UNIT_TERMS))
    parts = maximum(1, minimum(wanted, *limits))
    return _Partition(block, where(at_least(units, enough), 1, parts))


def _narrowed(fold: Fold, partition: _Partition, threads: int) -> _Partition:
    """Narrower blocks, if a vertical fold has too few for the threads. They change no bits."""
    (block, parts), columns = partition, fold.kept[-1].extent
    if fold.along or threads == 1:
        return partition
    others = parts * prod(axis.extent for axis in fold.kept[:-1])
    width = maximum(_FEWEST_COLUMNS, ceil_div(columns, 64 * ceil_div(threads, others)) * 64)
    return _Partition(minimum(block, width), parts)


def threads_for_workspace(size: int, threads: int) -> int:
    """One thread goes through a small workspace sooner than all can meet again."""
    return threads if example(size) >= _THREADED_WORKSPACE_BYTES else 1


def _choose_style(fold: Fold, block: int, splits: bool, may_unroll: bool) -> FoldStyle:
    """If it `splits`, the fold's last array takes the parts' totals."""
    axis, short = fold.vector_axis, instruction_count(fold.term) <= _MAX_UNROLLED_INSTRUCTIONS
    lanes = target().isa.vector_bytes * (1 if short else _INTERLEAVED) // fold.term.dtype.itemsize
    if not is_symbolic(axis.extent):
        lanes = min(lanes, floor_power_of_two(axis.extent))
    accesses = tuple(map(VectorAccess.of, fold.dtypes, axis.strides))
    written = len(accesses) - splits
    lines = typical(fold.kept[-1].extent, LINES_TOGETHER) if is_symbolic(block) else block
    unrolls = may_unroll and short and not fold.along and len(fold.reduced) == 1
    few_terms = unrolls and not is_symbolic(fold.depth) and fold.depth <= ROWS_TOGETHER
    return FoldStyle(
        fold.how,
        fold.term,
        reads=accesses[: fold.inputs],
        epilogue=EpilogueStore(fold.epilogue.expr, accesses[fold.inputs : written]),
        accumulator=fold.epilogue.accumulator,
        lanes=lanes,
        horizontal=bool(fold.along),
        divides=fold.divisor is not None,
        lines=min(lines, LINES_TOGETHER) if fold.along and short else 1,
        unrolled_terms=fold.depth if few_terms else 0,
        short_term=short,
        may_be_short=may_be_below(axis.extent, lanes),
        partials=accesses[written:],
    )


def _launch(
    fold: Fold,
    style: FoldStyle,
    partition: _Partition,
    runs: int,
    seconds: float,
    threads: int,
    pitch: int = 0,
) -> Launch:
    """It has no units if `runs` is 0. `pitch` is the bytes from one part's totals to the next's."""
    (block, parts), first = _narrowed(fold, partition, threads), fold.reduced[0]
    length, blocks = first.extent // parts, ceil_div(fold.kept[-1].extent, block)
    by_part = Axis(parts, (*(length * stride for stride in first.strides[:-1]), pitch))
    divisor = 0 if fold.divisor is None else fold.divisor
    sizes = FoldSizes(
        by_part, tuple(fold.kept), tuple(fold.reduced), length, block, blocks, divisor
    )
    units = runs * parts * prod(axis.extent for axis in fold.kept[:-1]) * blocks
    scratch = 0 if fold.along else 8 * (block + style.lanes)
    places = [(slot, 0) for slot in fold.slots]
    return make_launch(fold_kernel, style, sizes, places, units, seconds, threads, scratch)


def _two_passes(fold: Fold, parts: int, workspace: int) -> tuple[Fold, Fold, int]:
    """A fold of each part into a workspace, a fold of those totals, and the bytes of each part."""
    total, inputs = total_dtype(fold.how, fold.term.dtype), fold.inputs
    pitch, *strides = dense_strides((1, *(axis.extent for axis in fold.kept)), total.itemsize)
    pairs = list(zip(fold.kept, strides, strict=True))
    first = fold._replace(
        kept=[Axis(axis.extent, (*axis.strides, stride)) for axis, stride in pairs],
        reduced=[Axis(axis.extent, (*axis.strides, 0)) for axis in fold.reduced],
        slots=(*fold.slots, workspace),
        dtypes=(*fold.dtypes, total),
    )
    second = fold._replace(
        term=Expr.input(0, total),
        inputs=1,
        kept=[Axis(axis.extent, (stride, *axis.strides[inputs:])) for axis, stride in pairs],
        reduced=[Axis(parts, (pitch, *[0] * (len(fold.slots) - inputs)))],
        slots=(workspace, *fold.slots[inputs:]),
        dtypes=(total, *fold.dtypes[inputs:]),
        along=False,
    )
    return first, second, pitch


def fold_plan(problem: Problem, fold: Fold, threads: int) -> Plan:
    """A launch that only some sizes need has no units at the others."""
    if not problem.output.size:
        return Plan(())
    choices = [(fold.along, 1)]
    if is_symbolic(fold.along):
        choices = [(True, fold.along), (False, 1 - fold.along)]
    partitions = [_choose_partition(fold._replace(along=along)) for along, _ in choices]
    parts = 1 + sum(
        runs * (each.parts - 1) for (_, runs), each in zip(choices, partitions, strict=True)
    )
    if not _splits(parts):
        first, second, pitch = fold, None, 0
    else:
        first, second, pitch = _two_passes(fold, parts, workspace=len(problem.inputs) + 1)
    launches = []
    for (along, runs), partition in zip(choices, partitions, strict=True):
        splits = _splits(partition.parts)
        own = (first if splits else fold)._replace(along=along)
        style = _choose_style(own, partition.block, splits, may_unroll=not splits)
        seconds = work_seconds(problem, own)
        launches.append(_launch(own, style, partition, runs, seconds, threads, pitch * splits))
    if second is None:
        return Plan(tuple(launches))

    # The number of parts follows the size, so unrolling them would compile again for each size.
    whole, runs = _Partition(minimum(fold.kept[-1].extent, _BLOCK_COLUMNS), 1), at_least(parts, 2)
    style = _choose_style(second, whole.block, splits=False, may_unroll=False)
    workspace = maximum(1, runs * parts * pitch)  # a graph would guard whether it is empty
    threads, size = threads_for_workspace(workspace, threads), example(workspace)
    seconds = speeds.transfer_seconds(size, size) if threads > 1 else 0
    return Plan((*launches, _launch(second, style, whole, runs, seconds, threads)), (workspace,))
