"""max_pool_indices: where each pooling window has its largest element."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.errors import ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import Sample, Work
from kernelwise.ops.internal import InternalOp


class PoolAxis(NamedTuple):
    out: int
    window: int
    stride: int
    dilation: int
    before: int
    extent: int
    step: int  # what a pixel along this axis adds to an index


class MaxPoolIndices(InternalOp):
    """An index counts through all of x, which is channels-first. The first NaN or maximum wins.

    `windows` has the first five fields of a `PoolAxis` for each spatial axis. A window that holds
    only padding gives -1.
    """

    name = "max_pool_indices"
    operands = ("x",)

    def describe(self, problem: Problem[tuple[PoolAxis, ...]], out: Operand | None) -> None:
        (x,), windows = problem.inputs, problem.options["windows"]
        self.require_real(x)
        if not windows or x.ndim != len(windows) + 2 or 0 in x.shape[2:]:
            raise ShapeError(f"max_pool_indices: the windows {windows} do not suit {x}")
        order = range(len(windows))[:: -1 if problem.options["column_major"] else 1]
        rest = zip(windows, x.shape[2:], shapes.dense_strides(x.shape[2:], 1, order), strict=True)
        problem.detail = tuple(PoolAxis._make((*own, n, step)) for own, n, step in rest)
        shape = (*x.shape[:2], *(axis.out for axis in problem.detail))
        self.set_output(problem, out, Operand(dtypes.int64, shape))

    def reference(self, problem: Problem[tuple[PoolAxis, ...]], inputs: Sequence[Any]) -> Any:
        x, axes = inputs[0].astype(dtypes.working_dtype(inputs[0].dtype)), problem.detail
        planes = np.arange(prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(axes))
        found, best = np.full(problem.output.shape, -1), np.zeros(problem.output.shape, x.dtype)
        for tap in product(*(range(axis.window) for axis in axes)):
            pairs = zip(axes, tap, strict=True)
            at = np.ix_(
                *(np.arange(a.out) * a.stride + t * a.dilation - a.before for a, t in pairs)
            )
            within = [own.clip(0, axis.extent - 1) for own, axis in zip(at, axes, strict=True)]
            value, inside = x[(..., *within)], reduce(np.logical_and, map(np.equal, at, within))
            wins = inside & ((found < 0) | (~(value <= best) & (best == best)))
            index = sum(own * axis.step for own, axis in zip(at, axes, strict=True))
            found = np.where(wins, planes * prod(x.shape[2:]) + index, found)
            best = np.where(wins, value, best)
        return found

    def work(self, problem: Problem[tuple[PoolAxis, ...]]) -> Work:
        taps = prod(axis.window for axis in problem.detail)
        return Work(4 * taps * problem.output.size, super().work(problem).bytes)

    def samples(self) -> Iterator[Sample]:
        yield Sample({"x": (2, 3, 9)}, {"windows": ((6, 2, 2, 3, 2),)})
        for n in (1, 4, 35):
            windows = ((4, 3, 2, 1, 1), ((n + 1) // 2, 2, 2, 1, 0))
            yield Sample({"x": (2, 3, 7, n)}, {"windows": windows, "column_major": n > 4})
