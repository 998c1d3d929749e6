"""A fold describes a reduction for the CPU's loops: what is combined, and over which axes."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.arrays.sweep import Axis, merge_axes
from kernelwise.ops.epilogue import Epilogue

LINES_TOGETHER = 4  # main memory serves several streams faster than one
_SHORT_LINE = 16  # below this, a vector for each line costs more than gathering across lines


class Fold(NamedTuple):
    """Slots, dtypes and strides list the term's inputs, the epilogue's operands and the output."""

    how: str  # "sum", "max" or "min"
    term: Expr
    inputs: int  # how many the term has
    kept: list[Axis]
    reduced: list[Axis]
    slots: tuple[int, ...]
    dtypes: tuple[np.dtype, ...]
    epilogue: Epilogue
    along: bool  # horizontal: vectors run along the last reduced axis, not the last kept one
    divisor: int | None = None  # of a mean

    @property
    def outputs(self) -> int:
        return prod(axis.extent for axis in self.kept)

    @property
    def depth(self) -> int:
        return prod(axis.extent for axis in self.reduced)

    @property
    def vector_axis(self) -> Axis:
        return (self.reduced if self.along else self.kept)[-1]


def split_axes(
    shape: Shape, strides: Sequence[Strides], reduced_axes: Sequence[int], lead: int = 0
) -> tuple[list[Axis], list[Axis], bool]:
    """The kept axes, the reduced axes, and whether a horizontal reduction suits them.

    Both lists are merged, and sorted into the memory order of array number `lead`.
    """

    def loops(reducing: bool) -> list[Axis]:
        chosen = [i for i, n in enumerate(shape) if n != 1 and (i in reduced_axes) == reducing]
        chosen.sort(key=lambda i: -abs(strides[lead][i]))
        axes = [Axis(shape[i], tuple(own[i] for own in strides)) for i in chosen]
        return merge_axes(axes) or [Axis(1, (0,) * len(strides))]

    kept, reduced = loops(False), loops(True)
    line, other = reduced[-1], kept[-1]
    closer = abs(line.strides[lead]) < abs(other.strides[lead])
    long_enough = line.extent >= min(_SHORT_LINE, other.extent)
    return kept, reduced, line.extent > 1 and (other.extent == 1 or (closer and long_enough))
