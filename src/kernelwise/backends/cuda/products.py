"""A product or a convolution as folds, with a convolution's weight packed where that pays."""

from functools import partial
from math import prod

import numpy as np

from kernelwise.backends.cuda import folds, launches
from kernelwise.backends.cuda.folds import Fold
from kernelwise.backends.cuda.launches import Buffer, Draft
from kernelwise.backends.cuda.sweep_kernels import best_sweep
from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sweep import Axis, Sweep
from kernelwise.core.kernels.derived import derived
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution


def as_folds(problem: Problem) -> tuple[Draft, list[Fold]]:
    """What must come first, and the folds."""
    detail = problem.detail
    if not problem.output.size:
        return Draft(), []
    if not isinstance(detail, Convolution):
        return Draft(), [folds.of_contraction(problem)]
    weight, buffers = problem.inputs[1], launches.buffers_of(problem)
    # Otherwise the sum runs along the weight's own order, and it is read as it is.
    scattered = detail.transposed or folds.channels_are_innermost(problem)
    if not weight.size or (
        detail.weight is None and not (scattered and prod(weight.shape[2:]) > 1)
    ):
        return Draft(), folds.of_convolution(problem, buffers[1], weight.strides)
    # Neighbouring output channels lie together.
    order = [*range(2, weight.ndim), *((0, 1) if detail.transposed else (1, 0))]
    strides = shapes.dense_strides(weight.shape, weight.dtype.itemsize, order)
    packed = Buffer(len(buffers), weight.dtype)
    if detail.weight is not None:
        make = partial(np.ascontiguousarray, detail.weight.transpose(order))
        packing = Draft(extras=(partial(derived, [detail.weight], ("cuda", *order), make),))
    else:
        copy = Sweep(Expr.input(0, weight.dtype), weight.shape, (weight.strides, strides))
        packing = best_sweep(copy, [buffers[1], packed]) + Draft(extras=(weight.nbytes,))
    return packing, folds.of_convolution(problem, packed, strides)


def by_factor(fold: Fold) -> tuple[list[Axis], tuple[list[Axis], list[Axis]], int]:
    """The kept axes along which both factors vary, and those of each factor alone.

    Last comes the factor along whose own axes the output lies together.
    """
    batch: list[Axis] = []
    own: tuple[list[Axis], list[Axis]] = [], []
    for axis in fold.kept:
        first, second = axis.strides[0] or any(axis.strides[len(fold.buffers) :]), axis.strides[1]
        (batch if first and second else own[bool(second)]).append(axis)
    return batch, own, int(not own[0] or own[1][-1:] == fold.kept[-1:])
