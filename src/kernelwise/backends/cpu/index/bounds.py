"""The check of indices that comes before a gather or a scatter, and their use after it."""

from functools import partial
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.index.lanes import each_once
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import example, same
from kernelwise.core.errors import ArgumentError
from kernelwise.core.kernels.plan import STATUS, Launch
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.gather import OUT_OF_BOUNDS
from kernelwise.runtime.parameters import Dynamic


class _CheckSizes(NamedTuple):
    stride: Dynamic[int | None]  # of the indices, unless they are contiguous


def within(index: Value, last: Value) -> Value:
    """An index that has passed the check, as an int64 no larger than `last`."""
    return index.k.min(index.convert(dtypes.uint64), last.bits).view(dtypes.int64)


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
    seconds = example(indices.size) * speeds.CYCLE / 4
    launch = make_launch(_flag_negatives, indices.dtype, sizes, places, indices.size, seconds, 1)
    return (launch._replace(failure=partial(ArgumentError, f"{problem.op}: {OUT_OF_BOUNDS}")),)
