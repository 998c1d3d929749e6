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
from kernelwise.core.arrays.sizes import example, is_symbolic, same
from kernelwise.core.errors import ArgumentError
from kernelwise.core.kernels.plan import STATUS, Launch
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.gather import OUT_OF_BOUNDS
from kernelwise.runtime.parameters import Dynamic

_MAX_RUN = 16  # lanes, each of which is also unrolled
_THREADED_INDICES = 1 << 15


class _CheckSizes(NamedTuple):
    stride: Dynamic[int | None]  # of the indices, unless they are contiguous


def within(index: Value, last: Value) -> Value:
    """An index that has passed the check, as an int64 no larger than `last`."""
    return index.k.min(index.convert(dtypes.uint64), last.bits).view(dtypes.int64)


def each_run(
    indices: Pointer,
    start: Index,
    stop: Value,
    last: Value,
    dtype: np.dtype,
    status: Pointer | None = None,
) -> Iterator[tuple[Value, Value, int]]:
    """Loop over contiguous indices. It yields a position, its index and a number of lanes.

    Indices that count up by one come as a vector of `dtype`. They are common, because a model often
    repeats an index along an axis to pick whole rows. With a `status`, the indices have not been
    checked, and a negative one sets it.
    """
    k = indices.k
    lanes = min(_MAX_RUN, k.lanes(dtype))
    wide = dtypes.int32 if indices.dtype == dtypes.int32 else dtypes.int64
    largest = k.min(last, np.iinfo(wide).max).convert(wide).bits

    def clamped(at: Value) -> tuple[Value, Value, int]:
        if status is not None:
            _flag_if_negative(indices.scalar(at), status)
        return at, within(indices.scalar(at), last), 1

    for at, count in each_once(k, start, stop, lanes):
        if count == 1:
            yield clamped(at)
            continue
        loaded = indices.load(at, lanes).convert(wide)
        outside, first = (loaded.bits > largest).any(), indices.scalar(at).convert(wide)
        with k.when(outside, rarely=True):
            yield from map(clamped, k.range(at, at + lanes))
        with k.when(~outside):
            broken = (loaded - k.vector(range(lanes), wide) != first).any()
            with k.when(~broken):
                yield at, first.convert(dtypes.int64), lanes
            with k.when(broken):
                for lane in range(lanes):
                    yield at + lane, indices.scalar(at + lane).convert(dtypes.int64), 1


def _flag_if_negative(indices: Value, status: Pointer) -> None:
    with status.k.when((indices < 0).any()):
        status.store(0, status.k.constant(1, status.dtype))


def reporting_bounds(launch: Launch, problem: Problem) -> Launch:
    """The launch, with the error that its status stands for."""
    return launch._replace(failure=partial(ArgumentError, f"{problem.op}: {OUT_OF_BOUNDS}"))


def _flag_negatives(k: KernelBuilder, dtype: np.dtype, sizes: _CheckSizes) -> None:
    indices, status = k.array(0, casts.carrier(dtype)), k.array(1, dtypes.uint8)

    def check(loaded: Value) -> None:
        _flag_if_negative(casts.widen(loaded, dtype), status)

    if sizes.stride is None:
        for at, lanes in each_once(k, k.begin, k.end, k.lanes(dtype)):
            check(indices.load(at, lanes))
    else:
        for at in k.range(k.begin, k.end):
            check(indices.plus_bytes(at * sizes.stride).scalar())


def bounds_check(problem: Problem, slot: int, threads: int = 1) -> tuple[Launch, ...]:
    """Look for negative indices first, so that the error comes before anything is written."""
    indices = problem.inputs[slot]
    if not indices.size:
        return ()
    (stride,), places = indices.strides, [(slot, 0), STATUS]
    sizes = _CheckSizes(None if same(stride, indices.dtype.itemsize) else stride)
    seconds = speeds.cycle_seconds(example(indices.size) / 4)
    if not is_symbolic(indices.size) and indices.size < _THREADED_INDICES:
        threads = 1
    launch = make_launch(
        _flag_negatives, indices.dtype, sizes, places, indices.size, seconds, threads
    )
    return (reporting_bounds(launch, problem),)
