"""Kernel code that lists, for each tap and each row of a block, the address of its activations."""

from functools import reduce
from operator import and_
from typing import NamedTuple

from kernelwise.backends.cpu.common.loops import nested_loops, strided_offset, unravel_index
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays.dtypes import int64
from kernelwise.ops.windows import WindowAxis
from kernelwise.runtime.parameters import Dynamic, Number

SPARE_ROWS = 8
"""Each tap lists this many rows of padding after the block's, for a tile that is too tall."""


class Pixels(NamedTuple):
    axes: Dynamic[tuple[WindowAxis, ...]]
    strides: Dynamic[tuple[int, ...]]  # of x, between images and then along each axis
    pitch: Number  # between the table's taps


def fill_table(
    table: Pointer, pixels: Pixels, x: Value, padding: Value, first: Value, count: Value
) -> None:
    """List `count` rows from `first` on. `x` and `padding` are addresses.

    A vector of entries is made at once, along the last axis. The next overwrites its excess.
    """
    k, axes, last = table.k, pixels.axes, pixels.axes[-1]
    lanes, done = k.lanes(int64), k.variable(0)
    lane_columns = k.vector(range(lanes), int64) * last.stride
    lane_bytes = lane_columns * pixels.strides[-1]
    for _ in k.loop_while(lambda: done.value < count):
        image, *place = unravel_index(first + done.value, [axis.out for axis in axes])
        length, entry = k.min(last.out - place[-1], count - done.value), k.variable(done.value)
        for tap in nested_loops(k, [axis.window for axis in axes]):
            each = zip(place, tap, axes, strict=True)
            read = [at * axis.stride + t * axis.dilation - axis.before for at, t, axis in each]
            inside = (
                at.bits < k.index(a.extent).bits for at, a in zip(read[:-1], axes, strict=False)
            )
            end = k.where(reduce(and_, inside, length > 0), last.extent, 0)
            start = x + strided_offset(k, [image, *read], pixels.strides)
            for at in k.range(0, length, lanes):
                columns = read[-1] + at * last.stride + lane_columns
                there = start + at * last.stride * pixels.strides[-1] + lane_bytes
                table.store(
                    entry.value + at, k.where((columns >= 0) & (columns < end), there, padding)
                )
            table.store(entry.value + length, padding.spread(SPARE_ROWS))
            entry.value += pixels.pitch
        done.value += length
