"""Folds an expression over some axes. How the terms are grouped never depends on the threads."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu import folding, geometry, speeds
from kernelwise.backends.cpu.declare import target
from kernelwise.backends.cpu.folding import COMBINE, Totals
from kernelwise.backends.cpu.geometry import ceil_div, each_unit, offset, power_of_two_within
from kernelwise.backends.cpu.strided import Access, Ending
from kernelwise.codegen import lowering
from kernelwise.codegen.builder import KernelBuilder
from kernelwise.codegen.values import Pointer, Value
from kernelwise.core.expressions import Expr
from kernelwise.core.plan import Launch, Plan
from kernelwise.core.problem import Problem
from kernelwise.core.shapes import dense_strides
from kernelwise.core.sweep import Axis
from kernelwise.ops.epilogue import Epilogue

_UNIT_TERMS = 1 << 15
_BLOCK_COLUMNS = 2048  # whose float64 totals take half of L1
_ROWS_TOGETHER = 8  # streams that the hardware prefetches well
_ENOUGH_UNITS = 64  # below this, long folds are cut into parts
_MAX_PARTIAL_RESULTS = 1 << 16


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


class _Style(NamedTuple):
    how: str
    term: Expr
    reads: tuple[Access, ...]
    ending: Ending
    accumulator: np.dtype
    lanes: int
    along: bool
    divides: bool


class _Sizes(NamedTuple):
    """The kept axes start with the parts, each of which has `part` of the first reduced axis."""

    kept: tuple[Any, ...]
    reduced: tuple[Any, ...]
    part: Any
    block: Any  # of the last kept axis
    blocks: Any
    divisor: Any


def _fold_kernel(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    accesses, inputs, lanes = (*style.reads, *style.ending.arrays), len(style.reads), style.lanes
    *outer, columns = sizes.kept
    dtype = style.term.dtype

    def moved(
        places: Sequence[Pointer], at: Sequence[Value], axes: Sequence[Axis]
    ) -> list[Pointer]:
        return [
            p.plus_bytes(offset(k, at, [axis.strides[i] for axis in axes]))
            for i, p in enumerate(places)
        ]

    def term(places: Sequence[Pointer], axis: Axis, at: Value) -> Value:
        def read(i: int) -> Value:
            return style.reads[i].load(
                style.reads[i].advanced(places[i], axis.strides[i], at), axis.strides[i], lanes
            )

        return lowering.evaluate(k, style.term, read).spread(lanes)

    def finish(total: Value, places: Sequence[Pointer]) -> None:
        total = total / sizes.divisor.convert(total.dtype) if style.divides else total
        style.ending.store(
            total.convert(style.accumulator), places[inputs:], columns.strides[inputs:]
        )

    for *place, block in each_unit(k, [*(axis.extent for axis in outer), sizes.blocks]):
        first = k.min(block * sizes.block, columns.extent - sizes.block)
        corner = moved(
            [access.array(k, i) for i, access in enumerate(accesses)], [*place, first], sizes.kept
        )
        extents = [axis.extent for axis in sizes.reduced]
        last = place[0] == outer[0].extent - 1  # the last part takes the remainder
        extents[0] = k.where(last, extents[0] - place[0] * sizes.part, sizes.part)
        if style.along:
            for column in k.range(sizes.block):
                here, totals = (
                    moved(corner, [column], [columns]),
                    Totals(k, style.how, dtype, lanes),
                )
                for at in folding.grid(k, extents[:-1]):
                    line = moved(here[:inputs], at, sizes.reduced[:-1])
                    totals.along(extents[-1], lambda index: [term(line, sizes.reduced[-1], index)])  # noqa: B023
                finish(folding.over_lanes(style.how, totals.values[0]), here)
            continue

        kept = k.array(len(accesses), folding.total_dtype(style.how, dtype))
        for nominal in k.range(0, sizes.block, lanes):
            kept.store(nominal, k.constant(folding.identity(style.how, dtype), kept.dtype, lanes))
        for at in folding.grid(k, extents[:-1]):
            for top in k.range(0, extents[-1], _ROWS_TOGETHER):
                rows = k.min(extents[-1] - top, _ROWS_TOGETHER)
                line = moved(corner[:inputs], [*at, top], sizes.reduced)
                for count, whole in (
                    (_ROWS_TOGETHER, rows == _ROWS_TOGETHER),
                    (1, rows < _ROWS_TOGETHER),
                ):
                    with k.when(whole):
                        for nominal in k.range(0, sizes.block, lanes):
                            column = k.min(nominal, sizes.block - lanes)
                            run = k.variable(
                                k.constant(folding.identity(style.how, dtype), dtype, lanes)
                            )
                            for row in map(k.index, range(count)) if count > 1 else k.range(rows):
                                run.value = COMBINE[style.how](
                                    run.value,
                                    term(moved(line, [row], sizes.reduced[-1:]), columns, column),
                                )
                            kept.store(
                                nominal,
                                COMBINE[style.how](
                                    kept.load(nominal, lanes), run.value.convert(kept.dtype)
                                ),
                            )
        for nominal in k.range(0, sizes.block, lanes):
            finish(
                kept.load(nominal, lanes),
                moved(corner, [k.min(nominal, sizes.block - lanes)], [columns]),
            )


def seconds(problem: Problem, fold: Fold) -> float:
    outputs, depth = (prod(axis.extent for axis in axes) for axes in (fold.kept, fold.reduced))
    cycles = outputs * (
        depth * fold.inputs * fold.term.dtype.itemsize / 48 + (25 if fold.along else 1)
    )
    return speeds.roofline(
        cycles, problem.output.nbytes + sum(x.distinct_bytes for x in problem.inputs)
    )


def _cut(fold: Fold) -> tuple[int, int, int]:
    """The columns in a block, and the length and number of the parts."""
    columns, first = fold.kept[-1].extent, fold.reduced[0].extent
    outputs, depth = (prod(axis.extent for axis in axes) for axes in (fold.kept, fold.reduced))
    wanted = max(1, _UNIT_TERMS // max(1, depth))
    block = geometry.even_block(
        columns, wanted if fold.along else _BLOCK_COLUMNS, 1 if fold.along else 64
    )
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
    lanes = min(target().isa.vector_bytes // dtype.itemsize, power_of_two_within(axis.extent))
    accesses = tuple(map(Access.of, fold.dtypes, axis.strides))
    style = _Style(
        fold.how,
        fold.term,
        accesses[: fold.inputs],
        Ending(fold.epilogue.expr, accesses[fold.inputs :]),
        fold.epilogue.accumulator,
        lanes,
        fold.along,
        fold.divisor is not None,
    )
    by_part = Axis(
        parts, (*(part * stride for stride in fold.reduced[0].strides[:-1]), part_stride)
    )
    blocks = ceil_div(fold.kept[-1].extent, block)
    sizes = _Sizes(
        (by_part, *fold.kept), tuple(fold.reduced), part, block, blocks, fold.divisor or 0
    )
    units = parts * prod(axis.extent for axis in fold.kept[:-1]) * blocks
    scratch = 0 if fold.along else 8 * (block + lanes)
    return geometry.launch(
        _fold_kernel,
        style,
        sizes,
        [(slot, 0) for slot in fold.slots],
        units,
        duration,
        threads,
        scratch,
    )


def plan(problem: Problem, fold: Fold, threads: int) -> Plan:
    if not problem.output.size:
        return Plan(())
    duration, cut = seconds(problem, fold), _cut(fold)
    if cut[2] == 1:
        return Plan((_launch(fold, cut, 0, duration, threads),))

    # Each part leaves its totals in a workspace, and a second launch folds those.
    total, inputs, workspace = (
        folding.total_dtype(fold.how, fold.term.dtype),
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
    )
    whole = (min(fold.kept[-1].extent, _BLOCK_COLUMNS), cut[2], 1)
    launches = _launch(first, cut, part_stride, duration, threads), _launch(second, whole, 0, 0, 1)
    return Plan(launches, (cut[2] * part_stride,))
