"""Kernel code that turns elements into signed integer keys, of which the smallest is the best.

So one comparison serves every dtype and direction, and NaN has a definite place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.index.lanes import lane_bits
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays.dtypes import boolean, int32, int64


def position_dtype(extent: int) -> np.dtype:
    return int32 if extent < 2**31 else int64


class Order(NamedTuple):
    dtype: np.dtype  # of the elements
    descending: bool = False
    nan_first: bool = False

    @property
    def key_dtype(self) -> np.dtype:
        return int64 if self.dtype.itemsize == 8 else int32

    def array(self, k: KernelBuilder, index: int) -> Pointer:
        return k.array(index, casts.carrier(self.dtype))

    def key(self, loaded: Value) -> Value:
        k, x, limits = loaded.k, casts.widen(loaded, self.dtype), np.iinfo(self.key_dtype)
        key = x.view(self.key_dtype) if x.is_float else x.convert(self.key_dtype)
        if not x.is_float:
            if x.dtype.kind == "u" and x.dtype.itemsize >= 4:
                key ^= limits.min
            return ~key if self.descending else key
        magnitude = key & limits.max
        key = k.where(key >= 0 if self.descending else key < 0, -magnitude, magnitude)
        return k.where(x != x, limits.min if self.nan_first else limits.max, key)


def find_first(
    k: KernelBuilder, start: Value, stop: Value, lanes: int, test: Callable[[Value, int], Value]
) -> Value:
    """The first position that passes, or `stop`. `test` takes a position and a number of lanes."""
    at, no = k.variable(start), k.constant(False, boolean)

    def skip(step: int) -> None:
        def fails() -> Value:
            fits = at.value + step <= stop
            return k.choose(fits, lambda: ~test(at.value, step).any(), lambda: no)

        for _ in k.loop_while(fails):
            at.value += step

    def in_vector() -> Value:
        return at.value + lane_bits(test(at.value, lanes)).trailing_zeros()

    def in_tail() -> Value:
        skip(1)
        return at.value

    skip(lanes)
    return k.choose(at.value + lanes <= stop, in_vector, in_tail)
