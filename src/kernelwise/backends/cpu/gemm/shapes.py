"""Sees a matmul, a linear layer or a pointwise convolution as a batch of matrix products."""

from __future__ import annotations

from math import prod
from operator import eq
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays.sweep import Axis, merged
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.ops.epilogue import Epilogue

# Vectors leave the output's innermost axis for a far longer one that a factor is contiguous along,
# if the sum is long enough to pay for storing them lane by lane.
_LONG, _FAR_LONGER = 32, 4


class Product(NamedTuple):
    """Strides are those of a, b, the epilogue's operands and the output: the arrays in `slots`.

    The columns are normally the output's innermost axis, so a and b may have changed places.
    """

    batch: list[Axis]
    rows: Axis
    columns: Axis
    depth: Axis
    slots: tuple[int, ...]
    dtypes: tuple[np.dtype, ...]
    dtype: np.dtype
    epilogue: Epilogue

    @property
    def matrices(self) -> int:
        return prod(axis.extent for axis in self.batch)


def is_pointwise(detail: Convolution) -> bool:
    """Whether each output sees one pixel, as it also does if transposed windows just tile it."""
    tiling = all(
        s.out == s.extent * s.window and s.window == s.stride and 1 in (s.window, s.dilation)
        if detail.transposed
        else s.window == 1
        for s in detail.slides
    )
    padded = any(s.before or s.after for s in detail.slides)
    return tiling and not padded and not detail.roles.block


def _pointwise_axes(
    problem: Problem, results: list[tuple[int, ...]]
) -> tuple[list[Axis], int, tuple[int, int]]:
    detail: Convolution = problem.detail
    (x, weight), roles = problem.inputs[:2], detail.roles
    channel, along = x.strides[roles.channel], results[roles.channel]
    per_output, per_input = weight.strides[1::-1] if detail.transposed else weight.strides[:2]
    per_group = weight.strides[0] * (weight.shape[0] // detail.groups)
    axes = [
        Axis(x.shape[at], (x.strides[at], 0, *results[at]))
        for at in [roles.batch]
        if at is not None
    ]
    for at, slide, per_tap in zip(roles.spatial, detail.slides, weight.strides[2:], strict=True):
        if detail.transposed:
            axes.append(
                Axis(slide.extent, (x.strides[at], 0, *(s * slide.window for s in results[at])))
            )
            axes.append(Axis(slide.window, (0, per_tap, *results[at])))
        else:
            axes.append(Axis(slide.out, (x.strides[at] * slide.stride, 0, *results[at])))
    axes.append(
        Axis(
            detail.groups,
            (channel * detail.inputs, per_group, *(s * detail.outputs for s in along)),
        )
    )
    axes.append(Axis(detail.outputs, (0, per_output, *along)))
    return axes, detail.inputs, (channel, per_input)


def product_of(problem: Problem) -> Product:
    detail, output = problem.detail, problem.output
    operands = detail.epilogue.operands
    results = list(zip(*(strides for _, strides in operands), output.strides, strict=True))
    if isinstance(detail, Convolution):
        axes, depth, steps = _pointwise_axes(problem, results)
    else:
        (a, b), depth = detail.factors, detail.depth
        axes = [
            Axis(n, (a.strides[i], b.strides[i], *results[i])) for i, n in enumerate(output.shape)
        ]
        steps = (a.step, b.step)
    slots = [0, 1, *(index for index, _ in operands), len(problem.inputs)]
    axes = merged(
        sorted((axis for axis in axes if axis.extent > 1), key=lambda axis: -abs(axis.strides[-1]))
    )
    along = Axis(depth, (*steps, *[0] * (len(slots) - 2)))
    unit = Axis(1, (0,) * len(slots))

    free = [axis for axis in reversed(axes) if 0 in axis.strides[:2]]
    columns, itemsizes = free[0] if free else unit, [x.dtype.itemsize for x in problem.inputs[:2]]
    if depth >= (long := max(_LONG, _FAR_LONGER * columns.extent)):
        lying = (axis for axis in free if any(map(eq, axis.strides, itemsizes)))
        columns = next((axis for axis in lying if axis.extent >= long), columns)
    batch = [axis for axis in axes if axis is not columns]
    if columns.strides[0]:

        def swapped(axis: Axis) -> Axis:
            return Axis(axis.extent, (*axis.strides[1::-1], *axis.strides[2:]))

        batch, columns, along, slots[:2] = (
            [*map(swapped, batch)],
            swapped(columns),
            swapped(along),
            [1, 0],
        )
    rows = max(
        (axis for axis in batch if not axis.strides[1]), key=lambda axis: axis.extent, default=unit
    )
    arrays = (*problem.inputs, output)
    dtypes = tuple(arrays[slot].dtype for slot in slots)
    return Product(
        [axis for axis in batch if axis is not rows],
        rows,
        columns,
        along,
        tuple(slots),
        dtypes,
        detail.dtype,
        detail.epilogue,
    )
