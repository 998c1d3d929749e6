"""The kernel for running sums and products."""

from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import loops
from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel
from kernelwise.backends.cpu.index.lanes import with_overlap
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths import vector_maths
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import typical
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.internal import Lines
from kernelwise.runtime.parameters import Number

_COLUMNS = 1024  # in a unit of work, so that the row before is still in L1
_LINES = 4  # in a unit of work. Their totals do not wait for each other


class _Style(NamedTuple):
    dtype: np.dtype
    operation: str
    exclusive: bool
    lines: int

    def first(self, x: Pointer, lanes: int) -> Value:
        identity = getattr(np, self.operation).identity
        return x.k.constant(identity, self.dtype, lanes) if self.exclusive else x.load(0, lanes)


class _Sizes(NamedTuple):
    outer: Number
    extent: Number
    inner: Number
    first: Number  # the offset of the row at which the totals start, in elements
    step: Number  # from one row to the next, in elements


def _along_lines(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    x, out = (k.array(index, style.dtype) + sizes.first for index in range(2))
    combine = getattr(vector_maths, style.operation)
    for unit in k.range(k.begin, k.end):
        lines = [k.min(unit * style.lines + n, sizes.outer - 1) for n in range(style.lines)]
        starts = [line * sizes.extent for line in lines]
        totals = [k.variable(style.first(x + start, 1)) for start in starts]
        for start, total in zip(starts, totals, strict=True):
            out.store(start, total.value)
        for at in k.range(1, sizes.extent):
            read, written = (at - int(style.exclusive)) * sizes.step, at * sizes.step
            terms = [x.scalar(start + read) for start in starts]
            for start, total, term in zip(starts, totals, terms, strict=True):
                total.value = combine(total.value, term)
                out.store(start + written, total.value)


def _down_columns(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    combine, width = getattr(vector_maths, style.operation), k.lanes(style.dtype)
    _, extent, inner, first, step = sizes
    for line, block in loops.each_unit(k, [sizes.outer, (inner + (_COLUMNS - 1)) // _COLUMNS]):
        x, out = (k.array(n, style.dtype) + (line * extent * inner + first) for n in range(2))
        start, stop = block * _COLUMNS, k.min(inner, (block + 1) * _COLUMNS)
        for at, lanes in with_overlap(k, start, stop, width):
            out.store(at, style.first(x + at, lanes))
        for row in k.range(1, extent):
            before, terms = out + (row - 1) * step, x + (row - int(style.exclusive)) * step
            for at, lanes in with_overlap(k, start, stop, width):
                before.store(step + at, combine(before.load(at, lanes), terms.load(at, lanes)))


@dense_kernel("accumulate")
def simd_accumulate(problem: Problem[Lines], plan: DensePlan) -> None:
    (outer, extent, inner), options = problem.detail, problem.options
    walk = ((extent - 1) * inner, -inner) if options["reverse"] else (0, inner)
    style = _Style(problem.output.dtype, options["operation"], bool(options["exclusive"]), 1)
    sizes = _Sizes(outer, extent, inner, *walk)
    if inner == 1:
        lines = _LINES if typical(outer, _LINES) > 1 else 1
        plan.launch(_along_lines, style._replace(lines=lines), sizes, ceil_div(outer, lines))
    else:
        plan.launch(_down_columns, style, sizes, outer * ceil_div(inner, _COLUMNS))
