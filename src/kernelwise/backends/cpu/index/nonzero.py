"""The kernel that lists the coordinates at which a mask is set."""

from typing import NamedTuple

from kernelwise.backends.cpu.common import loops
from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel
from kernelwise.backends.cpu.index.lanes import lane_bits
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Value
from kernelwise.core.arrays.dtypes import boolean, int64
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Dynamic, Number

_GROUP = 64  # elements that become the bits of one word


class _Sizes(NamedTuple):
    size: Number
    count: Number
    extents: Dynamic[tuple[int, ...]]  # of all axes but the first


def _nonzero(k: KernelBuilder, _: None, sizes: _Sizes) -> None:
    mask, out = k.array(0, boolean), k.array(1, int64)
    size, count, extents = sizes
    found, row_start, row_stop = (k.variable(0) for _ in range(3))
    row = [k.variable(0) for _ in extents]  # the coordinates on all axes but the last

    def last_group(start: Value) -> Value:
        bits = k.variable(0)
        for at in k.range(size - start):
            bits.value |= mask.scalar(start + at).convert(int64) << at
        return bits.value

    def record(position: Value) -> None:
        if extents:
            with k.when(position >= row_stop.value):  # so it divides only once for each row
                *leading, column = loops.unravel_index(position, extents)
                row_start.value = position - column
                row_stop.value = row_start.value + extents[-1]
                for variable, coordinate in zip(row, leading, strict=True):
                    variable.value = coordinate
        for axis, coordinate in enumerate([*(x.value for x in row), position - row_start.value]):
            out.store(axis * count + found.value, coordinate)
        found.value += 1

    def scan(start: Value) -> None:
        whole = start + _GROUP <= size
        bits = k.variable(
            k.choose(whole, lambda: lane_bits(mask.load(start, _GROUP)), lambda: last_group(start))
        )
        for _ in k.loop_while(lambda: (bits.value != 0) & (found.value < count)):
            record(start + bits.value.trailing_zeros())
            bits.value &= bits.value - 1

    for start in k.range(0, size, _GROUP):
        scan(start)
    for at in k.range(found.value, count):
        for axis in range(len(extents) + 1):
            out.store(axis * count + at, k.index(0))


@dense_kernel("nonzero")
def simd_nonzero(problem: Problem[None], plan: DensePlan) -> None:
    (mask,) = problem.inputs
    plan.launch(_nonzero, None, _Sizes(mask.size, problem.options["count"], mask.shape[1:]), 1)
