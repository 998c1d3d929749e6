"""Describes a matmul, a linear layer or a pointwise convolution as a batch of matrix products."""

from __future__ import annotations

from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.declare import supports_dtypes
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import example, is_symbolic, same, typical
from kernelwise.core.arrays.sweep import Axis, merge_axes
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.memoise import once_per_problem
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.ops.epilogue import Epilogue
from kernelwise.ops.products import Contraction

OPS = ("matmul", "linear", "conv", "conv_transpose")
# Vectors normally run along the output's innermost axis. They take a far longer axis, along which a
# factor is contiguous, if the depth is long enough to pay for storing them lane by lane.
_LONG, _FAR_LONGER = 32, 4
_TYPICAL_EXTENT = 64  # A symbolic extent gets the tiles of at least this one, the widest tile's.

ProductProblem = Problem[Contraction | Convolution]


class Product(NamedTuple):
    """`slots`, `dtypes` and each axis's strides list A, B, the epilogue's operands and the output.

    The columns are normally the output's innermost axis, so A may be the problem's second input.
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

    @property
    def has_adjacent_rows(self) -> bool:
        """Whether the output is contiguous down a known number of rows."""
        extent, strides = self.rows
        return not is_symbolic(extent) and same(strides[-1], self.dtypes[-1].itemsize)

    @property
    def epilogue_store(self) -> EpilogueStore:
        """It stores vectors that run along the columns."""
        arrays = map(VectorAccess.of, self.dtypes[2:], self.columns.strides[2:])
        return EpilogueStore(self.epilogue.expr, tuple(arrays))

    def casts(self, factor: int) -> tuple[np.dtype, ...]:
        """The dtypes that factor 0 (A) or 1 (B) goes through, from its own to the accumulator's."""
        return self.dtypes[factor], self.dtype, self.epilogue.accumulator

    def transposed(self) -> Product:
        """The same product, with A and B, and so the rows and the columns, changing places."""
        columns, rows, depth, *batch = map(_swap_factors, (*self[1:4], *self.batch))
        slots, dtypes = ((*own[1::-1], *own[2:]) for own in self[4:6])
        return Product(batch, rows, columns, depth, slots, dtypes, *self[6:])

    def read(self, factor: int, number: int) -> Expr:
        """Factor 0 (A) or 1 (B) as input `number` of an expression, in the accumulator's dtype."""
        own, *others = self.casts(factor)
        return reduce(Expr.cast, others, Expr.input(number, own))


def _is_pointwise(detail: Convolution) -> bool:
    """Whether each output reads one pixel. It does if transposed windows tile the output."""
    tiling = all(
        s.window == s.stride and 1 in (s.window, s.dilation) and s.out == s.extent * s.window
        if detail.transposed
        else s.window == 1
        for s in detail.window_axes
    )
    padded = any(s.before or s.after for s in detail.window_axes)
    return tiling and not padded and not detail.roles.block


def is_product(problem: ProductProblem) -> object:
    if not (answer := supports_dtypes(problem)):
        return answer
    if isinstance(problem.detail, Convolution) and not _is_pointwise(problem.detail):
        return Unsupported("the convolution is not pointwise, or its channels are in blocks")
    return True


def _pointwise_axes(
    problem: ProductProblem, detail: Convolution, results: list[tuple[int, ...]]
) -> tuple[list[Axis], int, tuple[int, int]]:
    """The output's axes, the depth, and the two inputs' strides along the depth."""
    (x, weight), roles = problem.inputs[:2], detail.roles
    channel, along = x.strides[roles.channel], results[roles.channel]
    per_output, per_input = weight.strides[1::-1] if detail.transposed else weight.strides[:2]
    per_group = weight.strides[0] * (weight.shape[0] // detail.groups)
    at = roles.batch
    axes = [] if at is None else [Axis(x.shape[at], (x.strides[at], 0, *results[at]))]
    for at, slide, per_tap in zip(
        roles.spatial, detail.window_axes, weight.strides[2:], strict=True
    ):
        if detail.transposed:
            per_window = (stride * slide.window for stride in results[at])
            axes.append(Axis(slide.extent, (x.strides[at], 0, *per_window)))
            axes.append(Axis(slide.window, (0, per_tap, *results[at])))
        else:
            axes.append(Axis(slide.out, (x.strides[at] * slide.stride, 0, *results[at])))
    group_strides = (channel * detail.inputs, per_group, *(s * detail.outputs for s in along))
    axes += [Axis(detail.groups, group_strides), Axis(detail.outputs, (0, per_output, *along))]
    return axes, detail.inputs, (channel, per_input)


def _swap_factors(axis: Axis) -> Axis:
    return Axis(axis.extent, (*axis.strides[1::-1], *axis.strides[2:]))


def typical_extent(axis: Axis) -> int:
    return typical(axis.extent, _TYPICAL_EXTENT)


def _outermost_first(axis: Axis) -> int:
    return -abs(example(axis.strides[-1]))


@once_per_problem
def product_of(problem: ProductProblem) -> Product:
    detail, output = problem.detail, problem.output
    operands = detail.epilogue.operands
    results = list(zip(*(strides for _, strides in operands), output.strides, strict=True))
    if isinstance(detail, Convolution):
        axes, depth, steps = _pointwise_axes(problem, detail, results)
    else:
        (a, b), depth = detail.factors, detail.depth
        axes = [
            Axis(n, (a.strides[i], b.strides[i], *results[i])) for i, n in enumerate(output.shape)
        ]
        steps = (a.step, b.step)
    slots = [0, 1, *(index for index, _ in operands), len(problem.inputs)]
    axes = merge_axes(sorted((x for x in axes if x.extent > 1), key=_outermost_first))
    along = Axis(depth, (*steps, *[0] * (len(slots) - 2)))
    unit = Axis(1, (0,) * len(slots))

    free = [axis for axis in reversed(axes) if 0 in axis.strides[:2]]
    columns, itemsizes = free[0] if free else unit, [x.dtype.itemsize for x in problem.inputs[:2]]
    if example(depth) >= (long := max(_LONG, _FAR_LONGER * typical_extent(columns))):
        contiguous = (axis for axis in free if any(map(same, axis.strides, itemsizes)))
        columns = next((axis for axis in contiguous if typical_extent(axis) >= long), columns)
    batch = [axis for axis in axes if axis is not columns]
    if columns.strides[0]:
        columns, along, *batch = map(_swap_factors, (columns, along, *batch))
        slots[:2] = 1, 0
    rows = max((x for x in batch if not x.strides[1]), key=typical_extent, default=unit)
    batch = [axis for axis in batch if axis is not rows]
    dtypes = tuple((*problem.inputs, output)[slot].dtype for slot in slots)
    return Product(batch, rows, columns, along, tuple(slots), dtypes, detail.dtype, detail.epilogue)
