"""The check of indices that comes before a gather or a scatter, and their use after it."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.index.lanes import each_once
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import example, same
from kernelwise.core.errors import ArgumentError
from kernelwise.core.kernels.plan import STATUS, Launch
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.gather import OUT_OF_BOUNDS
from kernelwise.runtime.parameters import Dynamic

_MAX_RUN = 16  # lanes, each of which is also unrolled


class _CheckSizes(NamedTuple):
    stride: Dynamic[int | None]  # of the indices, unless they are contiguous


def within(index: Value, last: Value) -> Value:
    """An index that has passed the check, as an int64 no larger than `last`."""
    return index.k.min(index.convert(dtypes.uint64), last.bits).view(dtypes.int64)


def each_run(
    indices: Pointer, start: Index, stop: Value, last: Value, dtype: np.dtype
) -> Iterator[tuple[Value, Value, int]]:
    """Loop over contiguous indices. It yields a position, its index and a number of lanes.

    Indices that count up by one come as a vector of `dtype`. They are common, because a model often
    repeats an index along an axis to pick whole rows.
    """
    k = indices.k
    lanes = min(_MAX_RUN, k.lanes(dtype))
    wide = dtypes.int32 if indices.dtype == dtypes.int32 else dtypes.int64
    for at, count in each_once(k, start, stop, lanes):
        first = within(indices.scalar(at), last)
        if count == 1:
            yield at, first, 1
            continue
        steps = indices.load(at, lanes).convert(wide) - k.vector(range(lanes), wide)
        broken = (steps != first.convert(wide)).any() | (first + (lanes - 1) > last)
        with k.when(~broken):
            yield at, first, lanes
        with k.when(broken):
            for lane in range(lanes):
                yield at + lane, within(indices.scalar(at + lane), last), 1


def _flag_negatives(k: KernelBuilder, dtype: np.dtype, sizes: _CheckSizes) -> None:
    indices, status = k.array(0, casts.carrier(dtype)), k.array(1, dtypes.uint8)

    def check(loaded: Value) -> None:
        with k.when((casts.widen(loaded, dtype) < 0).any()):
            status.store(0, k.constant(1, dtypes.uint8))

    if sizes.stride is None:
        for at, lanes in each_once(k, k.begin, k.end, k.lanes(dtype)):
            check(indices.load(at, lanes))
    else:
        for at in k.range(k.begin, k.end):
            check(indices.plus_bytes(at * sizes.stride).scalar())


def bounds_check(problem: Problem, slot: int) -> tuple[Launch, ...]:
    """Look for negative indices first, so that the error comes before anything is written."""
    indices = problem.inputs[slot]
    if not indices.size:
        return ()
    (stride,), places = indices.strides, [(slot, 0), STATUS]
    sizes = _CheckSizes(None if same(stride, indices.dtype.itemsize) else stride)
    seconds = speeds.cycle_seconds(example(indices.size) / 4)
    launch = make_launch(_flag_negatives, indices.dtype, sizes, places, indices.size, seconds, 1)
    return (launch._replace(failure=partial(ArgumentError, f"{problem.op}: {OUT_OF_BOUNDS}")),)
