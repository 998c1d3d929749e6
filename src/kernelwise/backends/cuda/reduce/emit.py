"""Kernel code for a `ReduceNest` whose threads share no loads: reductions and direct kernels."""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from kernelwise.backends.cuda.common import addressing
from kernelwise.backends.cuda.common.addressing import Access, Array, Pack, eval_lanes
from kernelwise.backends.cuda.reduce.emit_lines import (
    COMBINE,
    LinePack,
    Lines,
    TeamMember,
    identity,
)
from kernelwise.backends.cuda.reduce.nest import Border
from kernelwise.codegen.language.gpu import GpuBuilder
from kernelwise.codegen.language.values import Index, Value
from kernelwise.core.arrays.expressions import Expr
from kernelwise.runtime.parameters import Number


class ReduceParameters(NamedTuple):
    """The fields that a `ReduceNest` also has mean the same here."""

    op: str
    factors: tuple[Expr, ...]
    inputs: int
    epilogue: Expr
    accesses: tuple[Access, ...]
    lines: Lines
    borders: tuple[Border, ...]
    divisor: Number
    part_stride: Number  # bytes between the outputs of the parts of a split line


def in_bounds(k: GpuBuilder, borders: Sequence[Border], position: Sequence[Index]) -> list[Value]:
    """Tests each border's coordinate. The comparison is unsigned, so a negative one fails too."""
    pairs = zip(position, borders, strict=True)
    return [k.index(at).bits < k.index(border.extent).bits for at, border in pairs]


def factor_values(
    k: GpuBuilder, expr: Expr, arrays: Sequence[Array], pack: Pack, tests: list[Value], padding: Any
) -> list[Value]:
    """Evaluates a factor. If any test fails, it reads nothing and returns the padding."""
    if not tests:
        return eval_lanes(k, expr, addressing.load_inputs(expr, arrays, pack), pack.lanes)
    results = [k.variable(k.constant(padding, expr.dtype)) for _ in range(pack.lanes)]
    with k.when(reduce(and_, tests)):
        values = factor_values(k, expr, arrays, pack, [], padding)
        for result, value in zip(results, values, strict=True):
            result.value = value
    return [result.value for result in results]


def _average_divisor(k: GpuBuilder, p: ReduceParameters, position: Sequence[Index]) -> Value:
    count = k.index(p.divisor)
    for at, border in zip(map(k.index, position), p.borders, strict=True):
        count *= k.min(at + border.window, border.high) - k.max(at, border.low)
    return count


def reduce_kernel(k: GpuBuilder, p: ReduceParameters) -> None:
    member = TeamMember(k, p.lines, p.accesses, [border.start for border in p.borders])
    (first, *second), arrays = p.factors, member.arrays

    def accumulate(item: LinePack, results: Sequence[Sequence[Value]]) -> list[list[Value]]:
        position = [item.pack.offset(len(arrays) + n) for n in range(len(p.borders))]
        tests, padding = in_bounds(k, p.borders, position), identity(p.op, first.dtype)
        values = factor_values(k, first, arrays, item.pack, tests, padding)
        if not second:
            return [[*map(COMBINE[p.op], results[0], values)]]
        weights = factor_values(k, second[0], arrays, item.pack, [], 0)
        return [[*map(k.fma, values, weights, results[0])]]

    (totals,) = member.reduce(p.op, first.dtype, accumulate)
    with k.when(member.active & (member.rank == 0)):
        dtype = next((n.dtype for n in p.epilogue.inputs() if n.value == 0), first.dtype)
        totals = [total.convert(dtype) for total in totals]
        if p.divisor is not None:
            count = _average_divisor(k, p, member.offsets[len(arrays) :]).convert(dtype)
            totals = [total / count for total in totals]
        offsets = member.offsets[: len(arrays)]
        offsets[-1] += member.part * p.part_stride
        pack = Pack.at(offsets, member.line_count)
        addressing.store_epilogue(k, p.epilogue, totals, arrays[p.inputs :], pack)
