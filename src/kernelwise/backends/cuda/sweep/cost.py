"""Predicts the times of the sweep kernels."""

from kernelwise.backends.cuda.common import speeds
from kernelwise.backends.cuda.common.launches import count
from kernelwise.backends.cuda.sweep.nest import SweepNest
from kernelwise.ops.sweeps import instruction_count

_TILE_OVERHEAD = 1.1


def rows_seconds(nest: SweepNest) -> float:
    steps = [min(abs(stride), speeds.SECTOR_BYTES) for stride in nest.axes[-1].strides]
    moved = sum(nest.distinct_bytes(i) * max(1, steps[i] / nest.itemsize(i)) for i in nest.varying)
    return speeds.roofline(moved, count(nest.axes) * instruction_count(nest.expr))


def tiles_seconds(nest: SweepNest, padded_size: int) -> float:
    moved = sum(map(nest.distinct_bytes, nest.varying)) * _TILE_OVERHEAD
    return speeds.roofline(moved, padded_size * (instruction_count(nest.expr) + 12))
