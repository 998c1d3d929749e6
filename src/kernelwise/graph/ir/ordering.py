"""The best elements along any axis, and the distinct slices of an array."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from kernelwise.core.arrays import dtypes
from kernelwise.graph.ir import builder, composites, indexing
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply, call, call_all, filled, move_axis


def top_k(x: Value, k: int, axis: int, largest: bool) -> list[Value]:
    """The values and their indices."""
    last = len(x.shape) - 1
    results = call_all("top_k", move_axis(x, axis, last), k=k, largest=largest)
    return [move_axis(result, last, axis) for result in results]


def sort_slices(x: Value, axis: int) -> list[Value]:
    """The stable order of the slices along an axis, and where in it a distinct slice starts."""
    slices = move_axis(x, axis, 0)
    return call_all("sort_rows", reshape(slices, (x.shape[axis], prod(slices.shape[1:]))))


class Distinct(NamedTuple):
    """The index, inverse and counts of `np.unique`."""

    first: Value
    inverse: Value
    counts: Value


def distinct(order: Value, is_new: Value, count: int, by_value: bool) -> Distinct:
    """It takes the results of `sort_slices`, and how many of `is_new` are set.

    Unless they are `by_value`, the distinct slices come in the order in which they first occur.
    """
    (size,), first = order.shape, call("gather", order, indexing.set_positions(is_new, count))
    groups = apply("subtract", call("accumulate", builder.cast(is_new, dtypes.int64)), 1)
    if not by_value:
        by_occurrence, _ = sort_slices(first, 0)
        ranks = call("scatter", filled(0, [count], order), by_occurrence, composites.arange(count))
        first, groups = call("gather", first, by_occurrence), call("gather", ranks, groups)
    inverse = call("scatter", filled(0, [size], order), order, groups)
    counts = call(
        "scatter", filled(0, [count], order), groups, filled(1, [size], order), reduction="add"
    )
    return Distinct(first, inverse, counts)
