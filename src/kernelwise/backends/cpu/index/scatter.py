"""The kernel that copies an array and then updates slices of it."""

from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import loops
from kernelwise.backends.cpu.index.bounds import bounds_check, each_run, within
from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel, word_of
from kernelwise.backends.cpu.index.lanes import each_once
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer
from kernelwise.codegen.maths import arithmetic
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.internal import Lines
from kernelwise.runtime.parameters import Number


class _Style(NamedTuple):
    dtype: np.dtype
    index_dtype: np.dtype
    reduction: str


class _Sizes(NamedTuple):
    count: Number  # of indices
    extent: Number
    inner: Number  # None if each index picks one element
    block: Number  # the columns of a unit. Threads share out columns, so updates keep their order


def _scatter(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    indices = k.array(0, style.index_dtype)
    updates, out = k.array(1, style.dtype), k.array(2, style.dtype)
    count, extent, inner, block = sizes

    def update(target: Pointer, source: Pointer, lanes: int) -> None:
        value = source.load(0, lanes)
        if style.reduction != "none":
            value = getattr(arithmetic, style.reduction)(target.load(0, lanes), value)
        target.store(0, value)

    if inner is None:
        for line in k.range(k.begin, k.end):
            target, source = out + line * extent, updates + line * count
            for at, index, lanes in each_run(indices, 0, count, extent - 1, style.dtype):
                update(target + index, source + at, lanes)
        return
    for line, number in loops.each_unit(k, [k.end, (inner + (block - 1)) // block]):
        start, stop = number * block, k.min(inner, (number + 1) * block)
        for at in k.range(count):
            target = out + (line * extent + within(indices.scalar(at), extent - 1)) * inner
            source = updates + (line * count + at) * inner
            for column, lanes in each_once(k, start, stop, k.lanes(style.dtype)):
                update(target + column, source + column, lanes)


@dense_kernel("scatter")
def simd_scatter(problem: Problem[Lines], plan: DensePlan) -> None:
    (x, indices, _), (outer, extent, inner) = problem.inputs, problem.detail
    plan.launches += bounds_check(problem, 1, plan.threads)
    plan.copy(0, 3)
    if indices.size:
        reduction = problem.options["reduction"]
        style = _Style(
            word_of(x.dtype) if reduction == "none" else x.dtype, indices.dtype, reduction
        )
        block = plan.column_block(problem.detail)
        sizes = _Sizes(indices.size, extent, None if inner == 1 else inner, block)
        plan.launch(_scatter, style, sizes, outer * ceil_div(inner, block), first_input=1)
