"""Plans a fold over some axes. How the terms are grouped never depends on the threads."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.strided import Access, Ending
from kernelwise.backends.cpu.reduce.emit import ROWS_TOGETHER, FoldSizes, FoldStyle, fold_kernel
from kernelwise.backends.cpu.reduce.totals import total_dtype
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, even_block, power_of_two_within
from kernelwise.core.arrays.shapes import dense_strides
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.epilogue import Epilogue
from kernelwise.ops.sweeps import instruction_count, operation_count

_UNIT_TERMS = 1 << 15
_BLOCK_COLUMNS = 2048  # whose float64 totals take half of L1
_LINES_TOGETHER = 4  # main memory serves several streams faster than one
_ENOUGH_UNITS = 64  # below this, long folds are cut into parts
_MAX_PARTIAL_RESULTS = 1 << 16
# A dozen copies of a longer term would be slow to compile, and too far apart to overlap in the
# core. It is computed on a few vectors at once instead, which interleaves their instructions.
_MAX_UNROLLED_INSTRUCTIONS, _INTERLEAVED = 80, 2


class Fold(NamedTuple):
    """Strides are those of the term's inputs, the epilogue's operands and the output: `slots`.

    Vectors run `along` the last reduced axis, or else across the last kept one.
    """

    how: str
    term: Expr
    inputs: int
    kept: list[Axis]
    reduced: list[Axis]
    slots: tuple[int, ...]
    dtypes: tuple[np.dtype, ...]
    epilogue: Epilogue
    along: bool
    divisor: int | None = None  # of a mean
    of_parts: bool = False  # whose number follows the size, and so stays out of the code


def fold_seconds(problem: Problem, fold: Fold) -> float:
    outputs, depth = (prod(axis.extent for axis in axes) for axes in (fold.kept, fold.reduced))
    if not outputs:
        return speeds.CALL
    axis = (fold.reduced if fold.along else fold.kept)[-1]
    lanes = min(32 // fold.term.dtype.itemsize, power_of_two_within(axis.extent))
    steps = [Access.of(fold.dtypes[i], axis.strides[i]).step for i in range(fold.inputs)]
    terms = outputs * depth * sum(0.7 / lanes if step in (0, 1) else 1 for step in steps)
    if operation_count(fold.term) > 1:  # one operation hides behind the loads
        terms += outputs * depth * instruction_count(fold.term) / (2 * lanes)
    # Each innermost run of terms is started, and added to a total, apart.
    runs = outputs * depth / max(1, fold.reduced[-1].extent)
    if fold.along:
        overlap = 2 if fold.kept[-1].extent >= _LINES_TOGETHER else 1
        cycles = terms + (15 * runs + 10 * outputs) / overlap
    else:
        per_run = 3 * (1 + fold.reduced[-1].extent % 8) / lanes + 30 / axis.extent
        cycles = terms + runs * per_run + outputs
    return speeds.roofline(
        cycles, problem.output.nbytes + sum(x.distinct_bytes for x in problem.inputs)
    )


def _cut(fold: Fold) -> tuple[int, int, int]:
    """The columns in a block, and the length and number of the parts."""
    columns, first = fold.kept[-1].extent, fold.reduced[0].extent
    outputs, depth = (prod(axis.extent for axis in axes) for axes in (fold.kept, fold.reduced))
    wanted = max(_LINES_TOGETHER, _UNIT_TERMS // max(1, depth))
    block = even_block(columns, wanted if fold.along else _BLOCK_COLUMNS, 1 if fold.along else 64)
    units = outputs // block
    parts = min(
        block * depth // _UNIT_TERMS,
        first // 64 if len(fold.reduced) == 1 else first,
        _MAX_PARTIAL_RESULTS // outputs,
    )
    parts = (
        min(parts, max(ceil_div(_ENOUGH_UNITS, units), block * depth // (64 * _UNIT_TERMS)))
        if units < _ENOUGH_UNITS
        else 1
    )
    return (block, first // parts, parts) if parts > 1 else (block, first, 1)


def _launch(
    fold: Fold, cut: tuple[int, int, int], part_stride: int, duration: float, threads: int
) -> Launch:
    block, part, parts = cut
    axis, dtype = (fold.reduced if fold.along else fold.kept)[-1], fold.term.dtype
    brief = instruction_count(fold.term) <= _MAX_UNROLLED_INSTRUCTIONS
    vector_bytes = target().isa.vector_bytes * (1 if brief else _INTERLEAVED)
    lanes = min(vector_bytes // dtype.itemsize, power_of_two_within(axis.extent))
    accesses = tuple(map(Access.of, fold.dtypes, axis.strides))
    unrolled = (
        brief and not fold.along and len(fold.reduced) == parts == 1 and part <= ROWS_TOGETHER
    )
    style = FoldStyle(
        fold.how,
        fold.term,
        accesses[: fold.inputs],
        Ending(fold.epilogue.expr, accesses[fold.inputs :]),
        fold.epilogue.accumulator,
        lanes,
        fold.along,
        fold.divisor is not None,
        min(block, _LINES_TOGETHER) if fold.along and brief else 1,
        part if unrolled and not fold.of_parts else 0,
        brief,
    )
    by_part = Axis(
        parts, (*(part * stride for stride in fold.reduced[0].strides[:-1]), part_stride)
    )
    blocks = ceil_div(fold.kept[-1].extent, block)
    sizes = FoldSizes(
        (by_part, *fold.kept), tuple(fold.reduced), part, block, blocks, fold.divisor or 0
    )
    units = parts * prod(axis.extent for axis in fold.kept[:-1]) * blocks
    scratch = 0 if fold.along else 8 * (block + lanes)
    return make_launch(
        fold_kernel,
        style,
        sizes,
        [(slot, 0) for slot in fold.slots],
        units,
        duration,
        threads,
        scratch,
    )


def fold_plan(problem: Problem, fold: Fold, threads: int) -> Plan:
    if not problem.output.size:
        return Plan(())
    duration, cut = fold_seconds(problem, fold), _cut(fold)
    if cut[2] == 1:
        return Plan((_launch(fold, cut, 0, duration, threads),))

    # Each part leaves its totals in a workspace, and a second launch folds those.
    total, inputs, workspace = (
        total_dtype(fold.how, fold.term.dtype),
        fold.inputs,
        len(problem.inputs) + 1,
    )
    part_stride, *strides = dense_strides(
        (cut[2], *(axis.extent for axis in fold.kept)), total.itemsize
    )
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
        reduced=[Axis(cut[2], (part_stride, *[0] * (len(fold.slots) - inputs)))],
        slots=(workspace, *fold.slots[inputs:]),
        dtypes=(total, *fold.dtypes[inputs:]),
        along=False,
        of_parts=True,
    )
    whole = (min(fold.kept[-1].extent, _BLOCK_COLUMNS), cut[2], 1)
    launches = _launch(first, cut, part_stride, duration, threads), _launch(second, whole, 0, 0, 1)
    return Plan(launches, (cut[2] * part_stride,))
