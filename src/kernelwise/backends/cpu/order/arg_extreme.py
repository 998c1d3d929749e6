"""The kernel for argmax and argmin."""

from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import loops
from kernelwise.backends.cpu.index.dense_plan import MOST_COLUMNS, DensePlan, dense_kernel
from kernelwise.backends.cpu.index.lanes import with_overlap
from kernelwise.backends.cpu.order.keys import Order, find_first, position_dtype
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.shuffles import fold_lanes
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.internal import Lines
from kernelwise.runtime.parameters import Number

_BLOCK = 1024  # elements, which stay in L1


class _Style(NamedTuple):
    order: Order
    last: bool
    position: np.dtype


class _Sizes(NamedTuple):
    extent: Number
    inner: Number
    block: Number  # the columns of a unit


def _best_in_line(k: KernelBuilder, style: _Style, line: Pointer, extent: Value) -> Value:
    """One pass finds the best key and its block, and a second searches only that block."""
    width = k.lanes(style.order.key_dtype)

    def keys(at: Index, lanes: int) -> Value:
        if style.last:
            return style.order.key(
                line.load(extent - lanes - at, lanes).shuffle(range(lanes)[::-1])
            )
        return style.order.key(line.load(at, lanes))

    best, found = k.variable(keys(0, 1)), k.variable(0)

    def offer(key: Value, at: Value) -> None:
        found.value = k.where(key < best.value, at, found.value)
        best.value = k.min(key, best.value)

    with k.when(extent < width):
        for at in k.range(1, extent):
            offer(keys(at, 1), at)
    with k.when(extent >= width):
        for start in k.range(0, extent, _BLOCK):
            least = k.variable(best.value.spread(width))
            for at in k.range(start, k.min(start + _BLOCK, extent), width):
                least.value = k.min(least.value, keys(k.min(at, extent - width), width))
            offer(fold_lanes(least.value, k.min), start)
        found.value = find_first(k, found.value, extent, width, lambda *at: keys(*at) == best.value)
    return extent - 1 - found.value if style.last else found.value


def _along_lines(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    x, out = style.order.array(k, 0), k.array(1, int64)
    for line in k.range(k.begin, k.end):
        out.store(line, _best_in_line(k, style, x + line * sizes.extent, sizes.extent))


def _down_columns(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    (order, last, position), (extent, inner, block) = style, sizes
    best, found = k.on_stack(order.key_dtype, MOST_COLUMNS), k.on_stack(position, MOST_COLUMNS)
    width = k.lanes(order.key_dtype)
    for line, number in loops.each_unit(k, [k.end, (inner + (block - 1)) // block]):
        start = number * block
        x, out = order.array(k, 0) + (line * extent * inner + start), k.array(1, int64) + start
        count = k.min(inner - start, block)
        for at, lanes in with_overlap(k, 0, count, width):
            best.store(at, order.key(x.load(at, lanes)))
            found.store(at, k.constant(0, position, lanes))
        for row in k.range(1, extent):
            for at, lanes in with_overlap(k, 0, count, width):
                key, held = order.key(x.load(row * inner + at, lanes)), best.load(at, lanes)
                wins = key <= held if last else key < held
                found.store(at, k.where(wins, row.convert(position), found.load(at, lanes)))
                best.store(at, k.min(key, held))
        for at, lanes in with_overlap(k, 0, count, width):
            out.store(line * inner + at, found.load(at, lanes).convert(int64))


@dense_kernel("arg_extreme")
def simd_arg_extreme(problem: Problem[Lines], plan: DensePlan) -> None:
    (outer, extent, inner), options = problem.detail, problem.options
    order = Order(problem.inputs[0].dtype, bool(options["largest"]), nan_first=True)
    style = _Style(order, bool(options["last"]), position_dtype(extent))
    kernel = _along_lines if inner == 1 else _down_columns
    block = plan.column_block(problem.detail)
    plan.launch(kernel, style, _Sizes(extent, inner, block), outer * ceil_div(inner, block))
