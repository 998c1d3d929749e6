"""A fold describes a reduction for the CPU's loops: what is combined, and over which axes."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.arrays.sizes import at_least, example, minimum, typical
from kernelwise.core.arrays.sweep import Axis, merge_axes
from kernelwise.ops.epilogue import Epilogue

LINES_TOGETHER = 4  # main memory serves several streams faster than one
_SHORT_LINE = 16  # below this, a vector for each line costs more than gathering across lines


class Fold(NamedTuple):
    """Slots, dtypes and strides list the term's inputs, the epilogue's operands and the output."""

    how: str  # "sum", "prod", "max" or "min"
    term: Expr
    inputs: int  # how many the term has
    kept: list[Axis]
    reduced: list[Axis]
    slots: tuple[int, ...]
    dtypes: tuple[np.dtype, ...]
    epilogue: Epilogue
    # Horizontal: vectors run along the last reduced axis, not the last kept one. It is a formula
    # that gives 0 or 1 if that is decided at run time.
    along: int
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
    shape: Shape,
    strides: Sequence[Strides],
    reduced_axes: Sequence[int],
    lead: int = 0,
    same_bits: bool = False,
    merges: bool = True,
) -> tuple[list[Axis], list[Axis], int]:
    """The kept axes, the reduced axes, and whether a horizontal reduction suits them.

    Both lists are sorted into the memory order of array number `lead`, and merged if it `merges`.
    With `same_bits`, symbolic sizes give the loops and the direction that their values would.
    """

    def distance(stride: int) -> int:
        return abs(stride if same_bits else example(stride))

    def loops(reducing: bool) -> list[Axis]:
        chosen = [i for i, n in enumerate(shape) if (i in reduced_axes) == reducing]
        chosen = [i for i in chosen if (shape[i] if same_bits else typical(shape[i], 2)) != 1]
        chosen.sort(key=lambda i: -distance(strides[lead][i]))
        axes = [Axis(shape[i], tuple(own[i] for own in strides)) for i in chosen]
        axes = merge_axes(axes) if merges else axes
        for outer, inner in pairwise(axes if same_bits else ()):
            # The comparison records the guard that these two cannot be merged.
            _ = outer.strides == tuple(inner.extent * stride for stride in inner.strides)
        return axes or [Axis(1, (0,) * len(strides))]

    kept, reduced = loops(False), loops(True)
    line, other = (
        axes[-1].extent if same_bits else typical(axes[-1].extent, _SHORT_LINE)
        for axes in (reduced, kept)
    )
    if line <= 1 or other == 1:
        return kept, reduced, line > 1
    closer = distance(reduced[-1].strides[lead]) < distance(kept[-1].strides[lead])
    return kept, reduced, closer and at_least(line, minimum(_SHORT_LINE, other))
