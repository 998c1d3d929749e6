"""The kernel for the k best elements of each line."""

from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.partial_vectors import by_length, partial_accesses
from kernelwise.backends.cpu.common.strided import VectorAccess
from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel
from kernelwise.backends.cpu.index.lanes import lane_bits
from kernelwise.backends.cpu.order.keys import Order, position_dtype
from kernelwise.backends.cpu.order.select import Selection, select_best
from kernelwise.backends.cpu.order.sort import MAX_INSERTED, Entries, entries_bytes
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer
from kernelwise.core.arrays.dtypes import int64, uint8
from kernelwise.core.arrays.sizes import at_least, minimum, where
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.internal import Lines

_SPARE_ENTRIES = 64  # so that a short list is not sorted too often for the sort's fixed cost


class _Style(NamedTuple):
    order: Order
    position: np.dtype


def _rank(
    k: KernelBuilder, order: Order, line: Pointer, entries: Entries, sizes: Selection
) -> None:
    """For a line that one vector holds. Counting the better elements needs no branches."""
    (access,) = partial_accesses([VectorAccess(order.dtype, 1)], sizes.extent)
    keys = order.key(access.load(line, order.dtype.itemsize, k.lanes(order.key_dtype)))
    for index in k.range(sizes.extent):
        key = order.key(line.scalar(index))
        better = lane_bits(keys < key) & (1 << sizes.extent) - 1
        earlier = lane_bits(keys == key) & (1 << index) - 1
        entries.put(k.min(k.intrinsic("ctpop", better | earlier), sizes.wanted), key, index)


def _top_k(k: KernelBuilder, style: _Style, sizes: Selection) -> None:
    order = style.order
    x, values, indices = order.array(k, 0), order.array(k, 1), k.array(2, int64)
    entries = Entries(k, k.array(3, uint8), sizes.capacity, order.key_dtype, style.position)
    for unit in k.range(k.begin, k.end):
        line = x + unit * sizes.extent
        for short in by_length(k, sizes.extent, k.lanes(order.key_dtype) + 1, may_be_short=True):
            (select_best if short is None else _rank)(k, order, line, entries, sizes)
        for rank in k.range(sizes.wanted):
            position = entries.position(rank)
            values.store(unit * sizes.wanted + rank, line.scalar(position))
            indices.store(unit * sizes.wanted + rank, position)


@dense_kernel("top_k")
def simd_top_k(problem: Problem[Lines], plan: DensePlan) -> None:
    (outer, extent, _), wanted = problem.detail, problem.options["k"]
    largest = bool(problem.options["largest"])
    style = _Style(Order(problem.output.dtype, largest, largest), position_dtype(extent))
    # A short list takes each candidate by insertion, which also tightens the bound at once.
    spare = where(at_least(wanted, MAX_INSERTED), wanted + _SPARE_ENTRIES, 1)
    capacity = minimum(extent, wanted + spare)
    scratch = entries_bytes(capacity, style.order.key_dtype, style.position)
    plan.launch(_top_k, style, Selection(extent, wanted, capacity), outer, scratch)
