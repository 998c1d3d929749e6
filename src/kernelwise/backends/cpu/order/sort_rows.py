"""The kernel that sorts a matrix's rows: a stable sort by each column, from the last."""

from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel
from kernelwise.backends.cpu.order.keys import Order, find_first, position_dtype
from kernelwise.backends.cpu.order.sort import Entries, entries_bytes
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Value
from kernelwise.core.arrays.dtypes import boolean, int64, uint8
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Number


class _Style(NamedTuple):
    order: Order
    position: np.dtype


class _Sizes(NamedTuple):
    rows: Number
    columns: Number


def _sort_rows(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    (order, position), (rows, columns) = style, sizes
    x, out, is_new = order.array(k, 0), k.array(1, int64), k.array(2, boolean)
    entries = Entries(k, k.array(3, uint8), rows, order.key_dtype, position)

    def keys(place: Value, column: Value, lanes: int = 1) -> Value:
        return order.key(x.load(entries.position(place) * columns + column, lanes))

    def differs(place: Value) -> Value:
        def test(column: Value, lanes: int) -> Value:
            return (keys(place, column, lanes) ^ keys(place - 1, column, lanes)).convert(boolean)

        # The entries still hold the first column's keys.
        first = (entries.keys.scalar(place) ^ entries.keys.scalar(place - 1)).convert(boolean)
        later = find_first(k, k.index(1), columns, k.lanes(order.key_dtype), test)
        return k.where(first, True, later < columns)

    for at in k.range(rows):
        entries.put(at, k.constant(0, order.key_dtype), at)
    for done in k.range(columns):
        for at in k.range(rows):
            entries.keys.store(at, keys(at, columns - 1 - done))
        entries.sort(rows)
    for at in k.range(rows):
        out.store(at, entries.position(at))
    is_new.store(0, k.constant(True, boolean))
    for at in k.range(1, rows):
        is_new.store(at, differs(at))


@dense_kernel("sort_rows")
def simd_sort_rows(problem: Problem[None], plan: DensePlan) -> None:
    (x,) = problem.inputs
    style = _Style(Order(x.dtype), position_dtype(x.shape[0]))
    scratch = entries_bytes(x.shape[0], style.order.key_dtype, style.position)
    plan.launch(_sort_rows, style, _Sizes(*x.shape), 1, scratch)
