"""Describes a product or convolution as loop nests, and packs a weight where that pays."""

from collections.abc import Iterable
from functools import partial
from math import prod

import numpy as np

from kernelwise.backends.cuda.common import launches
from kernelwise.backends.cuda.common.launches import Buffer, CostedPlan
from kernelwise.backends.cuda.reduce import nest as nests
from kernelwise.backends.cuda.reduce.nest import ReduceNest
from kernelwise.backends.cuda.sweep.plan import best_sweep
from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import example
from kernelwise.core.arrays.sweep import Axis, Sweep
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution


def product_nests(problem: Problem) -> tuple[CostedPlan, Iterable[ReduceNest]]:
    """Returns a plan that packs the weight if need be, and the nests that must run after it."""
    detail = problem.detail
    if not problem.output.size:
        return CostedPlan(), []
    if not isinstance(detail, Convolution):
        return CostedPlan(), [nests.contraction_nest(problem)]
    weight, buffers = problem.inputs[1], launches.buffers_of(problem)
    # In the other cases the sum runs in the weight's own order.
    scattered = detail.transposed or nests.channels_are_innermost(problem)
    worth_packing = detail.weight is not None or (scattered and prod(example(weight.shape[2:])) > 1)
    if not weight.size or not worth_packing:
        return CostedPlan(), nests.convolution_nests(problem, buffers[1], weight.strides)
    # The packed weight has its output channels innermost.
    order = [*range(2, weight.ndim), *((0, 1) if detail.transposed else (1, 0))]
    strides = shapes.dense_strides(weight.shape, weight.dtype.itemsize, order)
    packed = Buffer(len(buffers), weight.dtype)
    if detail.weight is not None:
        make = partial(np.ascontiguousarray, detail.weight.transpose(order))
        packing = CostedPlan(
            extras=(partial(cached_from_constants, [detail.weight], ("cuda", *order), make),)
        )
    else:
        copy = Sweep(Expr.input(0, weight.dtype), weight.shape, (weight.strides, strides))
        packing = best_sweep(copy, [buffers[1], packed]) + CostedPlan(extras=(weight.nbytes,))
    return packing, nests.convolution_nests(problem, packed, strides)


def gemm_axes(nest: ReduceNest) -> tuple[list[Axis], tuple[list[Axis], list[Axis]], int]:
    """Returns the batch axes, along which both factors vary, and each factor's own kept axes.

    The third result is the factor whose own axes are innermost in the output.
    """
    batch: list[Axis] = []
    own: tuple[list[Axis], list[Axis]] = [], []
    for axis in nest.kept:
        first, second = axis.strides[0] or any(axis.strides[len(nest.buffers) :]), axis.strides[1]
        (batch if first and second else own[bool(second)]).append(axis)
    return batch, own, int(not own[0] or any(axis is nest.kept[-1] for axis in own[1]))
