"""Kernel code that finds the best elements of a line, in time that is linear in its length.

It skips, a vector at a time, whatever is no better than the worst that it keeps so far, and appends
the rest to a list. When the list is full, it is sorted and cut back.
"""

from typing import NamedTuple

from kernelwise.backends.cpu.order.keys import Order, find_first
from kernelwise.backends.cpu.order.sort import Entries
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.dtypes import boolean
from kernelwise.runtime.parameters import Number


class Selection(NamedTuple):
    extent: Number
    wanted: Number  # at least 1
    capacity: Number  # of the list. It is more than `wanted`, unless it is the whole line


def select_best(
    k: KernelBuilder,
    order: Order,
    line: Pointer,
    entries: Entries,
    sizes: Selection,
    below: Value | None = None,
) -> Value:
    """Leave the best in order in `entries`, and return their number. `below` limits their keys."""
    extent, wanted, capacity = sizes
    at, count, in_order = k.variable(0), k.variable(0), k.variable(0)
    bound = k.variable(k.constant(0, order.key_dtype) if below is None else below)
    if below is None:
        for index in k.range(capacity):
            entries.put(index, order.key(line.scalar(index)), index)
        at.value = count.value = capacity

    def is_better(start: Value, lanes: int) -> Value:
        return order.key(line.load(start, lanes)) < bound.value

    more = k.variable(k.constant(True, boolean))
    for _ in k.loop_while(lambda: more.value):
        for _ in k.loop_while(lambda: (at.value < extent) & (count.value < capacity)):
            found = find_first(k, at.value, extent, k.lanes(order.key_dtype), is_better)
            with k.when(found < extent):
                entries.put(count.value, order.key(line.scalar(found)), found)
                count.value += 1
            at.value = found + 1
        entries.sort(count.value, in_order.value)
        count.value = in_order.value = k.min(count.value, wanted)
        more.value = at.value < extent
        with k.when(more.value):
            bound.value = entries.keys.scalar(wanted - 1)
    return count.value
