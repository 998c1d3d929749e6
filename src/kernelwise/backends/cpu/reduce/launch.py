"""Turns a `Fold` into launches, for the reductions and for other families' sums.

How the terms are grouped never depends on the number of threads, so neither do the result's bits.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.backends.cpu.reduce.cost import fold_seconds
from kernelwise.backends.cpu.reduce.emit import ROWS_TOGETHER, FoldSizes, FoldStyle, fold_kernel
from kernelwise.backends.cpu.reduce.fold import LINES_TOGETHER, Fold
from kernelwise.backends.cpu.reduce.totals import total_dtype
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, even_block, floor_power_of_two
from kernelwise.core.arrays.shapes import dense_strides
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.epilogue import Epilogue
from kernelwise.ops.sweeps import instruction_count

_UNIT_TERMS = 1 << 15
_BLOCK_COLUMNS = 2048  # their float64 totals take half of L1
_ENOUGH_UNITS = 64  # with fewer units than this, long folds are split into parts
_MAX_PARTIAL_RESULTS = 1 << 16
# A dozen copies of a longer term would be slow to compile, and too far apart to overlap in the
# core. It is computed on a few vectors at once instead, which interleaves their instructions.
_MAX_UNROLLED_INSTRUCTIONS, _INTERLEAVED = 80, 2


class _Partition(NamedTuple):
    """A unit computes `block` results over one of `parts` pieces of the first reduced axis."""

    block: int
    parts: int


def _choose_partition(fold: Fold) -> _Partition:
    columns, first, depth = fold.kept[-1].extent, fold.reduced[0].extent, fold.depth
    if fold.along:
        block = even_block(columns, max(LINES_TOGETHER, _UNIT_TERMS // max(1, depth)))
    else:
        block = even_block(columns, _BLOCK_COLUMNS, 64)
    if (units := fold.outputs // block) >= _ENOUGH_UNITS:
        return _Partition(block, 1)
    parts = min(
        max(ceil_div(_ENOUGH_UNITS, units), block * depth // (64 * _UNIT_TERMS)),
        block * depth // _UNIT_TERMS,
        first // 64 if len(fold.reduced) == 1 else first,
        _MAX_PARTIAL_RESULTS // fold.outputs,
    )
    return _Partition(block, max(1, parts))


def _choose_style(fold: Fold, block: int, may_unroll: bool) -> FoldStyle:
    axis, short = fold.vector_axis, instruction_count(fold.term) <= _MAX_UNROLLED_INSTRUCTIONS
    vector_bytes = target().isa.vector_bytes * (1 if short else _INTERLEAVED)
    accesses = tuple(map(VectorAccess.of, fold.dtypes, axis.strides))
    few_terms = not fold.along and len(fold.reduced) == 1 and fold.depth <= ROWS_TOGETHER
    return FoldStyle(
        fold.how,
        fold.term,
        reads=accesses[: fold.inputs],
        epilogue=EpilogueStore(fold.epilogue.expr, accesses[fold.inputs :]),
        accumulator=fold.epilogue.accumulator,
        lanes=min(vector_bytes // fold.term.dtype.itemsize, floor_power_of_two(axis.extent)),
        horizontal=bool(fold.along),
        divides=fold.divisor is not None,
        lines=min(block, LINES_TOGETHER) if fold.along and short else 1,
        unrolled_terms=fold.depth if may_unroll and short and few_terms else 0,
        short_term=short,
    )


def _launch(
    fold: Fold,
    style: FoldStyle,
    partition: _Partition,
    seconds: float,
    threads: int,
    pitch: int = 0,
) -> Launch:
    """`pitch` is the number of bytes from one part's results to the next's."""
    (block, parts), first = partition, fold.reduced[0]
    length, blocks = first.extent // parts, ceil_div(fold.kept[-1].extent, block)
    by_part = Axis(parts, (*(length * stride for stride in first.strides[:-1]), pitch))
    divisor = fold.divisor or 0
    sizes = FoldSizes(
        by_part, tuple(fold.kept), tuple(fold.reduced), length, block, blocks, divisor
    )
    units = parts * prod(axis.extent for axis in fold.kept[:-1]) * blocks
    scratch = 0 if fold.along else 8 * (block + style.lanes)
    places = [(slot, 0) for slot in fold.slots]
    return make_launch(fold_kernel, style, sizes, places, units, seconds, threads, scratch)


def _two_passes(fold: Fold, parts: int, workspace: int) -> tuple[Fold, Fold, int]:
    """A fold of each part into a workspace, a fold of those totals, and the bytes of each part."""
    total, inputs = total_dtype(fold.how, fold.term.dtype), fold.inputs
    pitch, *strides = dense_strides((parts, *(axis.extent for axis in fold.kept)), total.itemsize)
    pairs = list(zip(fold.kept, strides, strict=True))
    first = fold._replace(
        kept=[Axis(axis.extent, (*axis.strides[:inputs], stride)) for axis, stride in pairs],
        reduced=[Axis(axis.extent, (*axis.strides[:inputs], 0)) for axis in fold.reduced],
        slots=(*fold.slots[:inputs], workspace),
        dtypes=(*fold.dtypes[:inputs], total),
        epilogue=Epilogue.rounding(total, total),
        divisor=None,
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
    if not problem.output.size:
        return Plan(())
    seconds, partition = fold_seconds(problem, fold), _choose_partition(fold)
    if partition.parts == 1:
        style = _choose_style(fold, partition.block, may_unroll=True)
        return Plan((_launch(fold, style, partition, seconds, threads),))

    # The number of parts follows the size, so unrolling them would compile again for each size.
    first, second, pitch = _two_passes(fold, partition.parts, workspace=len(problem.inputs) + 1)
    style = _choose_style(first, partition.block, may_unroll=False)
    partials = _launch(first, style, partition, seconds, threads, pitch)
    whole = _Partition(min(fold.kept[-1].extent, _BLOCK_COLUMNS), parts=1)
    style = _choose_style(second, whole.block, may_unroll=False)
    return Plan((partials, _launch(second, style, whole, 0, 1)), (partition.parts * pitch,))
