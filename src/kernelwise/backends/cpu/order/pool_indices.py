"""The kernel that finds where each pooling window has its largest element."""

from math import prod
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import loops
from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel
from kernelwise.backends.cpu.order.keys import Order
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.pool_indices import PoolAxis
from kernelwise.runtime.parameters import Dynamic, Number, Static

_MAX_UNROLLED = 3  # taps along one axis


class _Sizes(NamedTuple):
    plane: Number  # the elements of one channel
    axes: Dynamic[tuple[PoolAxis, ...]]


def _best_in_window(
    k: KernelBuilder, order: Order, plane: Pointer, axes: tuple[PoolAxis, ...], place: list[Value]
) -> Value:
    worst = k.constant(np.iinfo(order.key_dtype).max, order.key_dtype)
    best, found = k.variable(worst), k.variable(-1)

    def visit(depth: int, offset: Value, index: Value) -> None:
        if depth == len(axes):
            key = order.key(plane.scalar(offset))
            found.value = k.where((key < best.value) | (found.value < 0), index, found.value)
            best.value = k.min(key, best.value)
            return
        axis = axes[depth]
        for tap in (range if axis.window <= _MAX_UNROLLED else k.range)(axis.window):
            at = place[depth] * axis.stride + tap * axis.dilation - axis.before
            with k.when(at.bits < k.index(axis.extent).bits):
                visit(depth + 1, offset * axis.extent + at, index + at * axis.step)

    visit(0, k.index(0), k.index(0))
    return found.value


def _pool_indices(k: KernelBuilder, order: Order, sizes: _Sizes) -> None:
    x, out, (*leading, last) = order.array(k, 0), k.array(1, int64), sizes.axes
    for unit in k.range(k.begin, k.end):
        plane, *row = loops.unravel_index(unit, [axis.out for axis in leading])
        start = plane * sizes.plane
        for column in k.range(last.out):
            found = _best_in_window(k, order, x + start, sizes.axes, [*row, column])
            out.store(unit * last.out + column, k.where(found < 0, found, start + found))


@dense_kernel("max_pool_indices")
def simd_pool_indices(problem: Problem[tuple[PoolAxis, ...]], plan: DensePlan) -> None:
    (x,), fixed = problem.inputs, ("window", "stride", "dilation")
    axes = tuple(a._replace(**{n: Static(getattr(a, n)) for n in fixed}) for a in problem.detail)  # type: ignore[arg-type]
    order, rows = Order(x.dtype, descending=True, nan_first=True), prod(problem.output.shape[:-1])
    plan.launch(_pool_indices, order, _Sizes(prod(x.shape[2:]), axes), rows)
