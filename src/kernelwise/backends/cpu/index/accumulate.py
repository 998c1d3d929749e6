"""The kernel for running sums and products."""

from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import loops
from kernelwise.backends.cpu.common.partial_vectors import partial_accesses
from kernelwise.backends.cpu.common.strided import VectorAccess
from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths import vector_maths
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import typical
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.internal import Lines
from kernelwise.runtime.parameters import Number

_LINES = 4  # in a unit of work. Their totals do not wait for each other


class _Style(NamedTuple):
    dtype: np.dtype
    operation: str
    exclusive: bool
    lines: int

    def first(self, term: Value) -> Value:
        identity = getattr(np, self.operation).identity
        return term.k.constant(identity, self.dtype, term.lanes) if self.exclusive else term

    def combine(self, total: Value, term: Value) -> Value:
        return getattr(vector_maths, self.operation)(total, term)  # type: ignore[no-any-return]


class _Sizes(NamedTuple):
    outer: Number
    extent: Number
    inner: Number
    first: Number  # the offset of the row at which the totals start, in elements
    step: Number  # from one row to the next, in elements
    block: Number  # the columns of a unit


def _along_lines(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    x, out = (k.array(index, style.dtype) + sizes.first for index in range(2))
    for unit in k.range(k.begin, k.end):
        lines = [k.min(unit * style.lines + n, sizes.outer - 1) for n in range(style.lines)]
        starts = [line * sizes.extent for line in lines]
        totals = [k.variable(style.first(x.scalar(start))) for start in starts]
        for start, total in zip(starts, totals, strict=True):
            out.store(start, total.value)
        for at in k.range(1, sizes.extent):
            read, written = (at - int(style.exclusive)) * sizes.step, at * sizes.step
            terms = [x.scalar(start + read) for start in starts]
            for start, total, term in zip(starts, totals, terms, strict=True):
                total.value = style.combine(total.value, term)
                out.store(start + written, total.value)


def _in_register(style: _Style, sizes: _Sizes, x: Pointer, out: Pointer, columns: Value) -> None:
    """For columns that one vector holds. Their totals need not be read back from memory."""
    k, size, lanes = x.k, style.dtype.itemsize, x.k.lanes(style.dtype)
    (access,) = partial_accesses([VectorAccess(style.dtype, 1)], columns)
    total = k.variable(style.first(access.load(x, size, lanes)))
    access.store(out, size, total.value)
    for row in k.range(1, sizes.extent):
        term = access.load(x + (row - int(style.exclusive)) * sizes.step, size, lanes)
        total.value = style.combine(total.value, term)
        access.store(out + row * sizes.step, size, total.value)


def _row_by_row(style: _Style, sizes: _Sizes, x: Pointer, out: Pointer, columns: Value) -> None:
    k, step, lanes = x.k, sizes.step, x.k.lanes(style.dtype)
    for at in loops.tile_starts(k, columns, lanes):
        out.store(at, style.first(x.load(at)))
    for row in k.range(1, sizes.extent):
        before, terms = out + (row - 1) * step, x + (row - int(style.exclusive)) * step
        for at in loops.tile_starts(k, columns, lanes):
            before.store(step + at, style.combine(before.load(at), terms.load(at)))


def _down_columns(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    outer, extent, inner, first, _, block = sizes
    for line, number in loops.each_unit(k, [outer, (inner + (block - 1)) // block]):
        start = line * extent * inner + first + number * block
        x, out = (k.array(index, style.dtype) + start for index in range(2))
        columns = k.min(inner - number * block, block)
        with k.when(columns <= k.lanes(style.dtype)):
            _in_register(style, sizes, x, out, columns)
        with k.when(columns > k.lanes(style.dtype)):
            _row_by_row(style, sizes, x, out, columns)


@dense_kernel("accumulate")
def simd_accumulate(problem: Problem[Lines], plan: DensePlan) -> None:
    (outer, extent, inner), options = problem.detail, problem.options
    walk = ((extent - 1) * inner, -inner) if options["reverse"] else (0, inner)
    style = _Style(problem.output.dtype, options["operation"], bool(options["exclusive"]), 1)
    block = plan.column_block(problem.detail)
    sizes = _Sizes(outer, extent, inner, *walk, block)
    if inner == 1:
        lines = _LINES if typical(outer, _LINES) > 1 else 1
        plan.launch(_along_lines, style._replace(lines=lines), sizes, ceil_div(outer, lines))
    else:
        plan.launch(_down_columns, style, sizes, outer * ceil_div(inner, block))
