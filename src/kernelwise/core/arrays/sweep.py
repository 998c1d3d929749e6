"""A sweep is one pass over a shape that stores an expression at every position."""

from typing import NamedTuple

from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.arrays.sizes import example, same


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # in bytes, for each input and then the output


def merge_axes(axes: list[Axis]) -> list[Axis]:
    """Merge each pair of neighbouring axes that every array can walk with a single stride."""
    result = axes[:1]
    for axis in axes[1:]:
        extent, strides = axis
        if same(result[-1].strides, tuple([extent * stride for stride in strides])):
            result[-1] = Axis(result[-1].extent * extent, strides)
        else:
            result.append(axis)
    return result


def reverse_axis(axis: Axis, offsets: tuple[int, ...]) -> tuple[Axis, tuple[int, ...]]:
    """Reverse an axis. Returns it with the byte offsets at which the arrays then start."""
    starts = [start + (axis.extent - 1) * s for start, s in zip(offsets, axis.strides, strict=True)]
    return Axis(axis.extent, tuple([-stride for stride in axis.strides])), tuple(starts)


class Sweep:
    """An expression over a shape. `strides` has an entry for each input, then one for the output.

    `axes` is the equivalent loop nest with the fewest loops, outermost first, which moves forward
    through the output's memory. It starts `offsets` bytes into each array.
    """

    __slots__ = ("axes", "expr", "offsets", "shape", "size", "strides")

    def __init__(self, expr: Expr, shape: Shape, strides: tuple[Strides, ...]) -> None:
        self.expr, self.shape, self.strides = expr, shape, strides
        self.offsets = (0,) * len(strides)
        self.size = 1
        axes = []
        for extent, along in zip(shape, zip(*strides, strict=True), strict=True):
            self.size *= extent
            if extent > 1:
                axis = Axis(extent, along)
                if along[-1] < 0:
                    axis, self.offsets = reverse_axis(axis, self.offsets)
                axes.append(axis)
        self.axes = merge_axes(sorted(axes, key=_outermost_first)) if len(axes) > 1 else axes


def _outermost_first(axis: Axis) -> int:
    return -example(axis.strides[-1])
