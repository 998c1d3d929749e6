"""Reductions, pooling, products and convolutions in one form: terms folded at every output.

A window may reach past its input. Each axis where it does has a coordinate, which the loops move
as they move an array's offset, and a term counts only if all its coordinates are inside.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cuda import launches
from kernelwise.backends.cuda.launches import Buffer
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Strides
from kernelwise.core.arrays.sweep import Axis, merged
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.ops.pooling import Pooling
from kernelwise.ops.products import Contraction
from kernelwise.ops.reductions import Reduction
from kernelwise.ops.windows import Roles, Slide


class Border(NamedTuple):
    """A coordinate. An average counts the `window` taps that lie from `low` up to `high`."""

    start: int
    extent: int
    window: int = 1
    low: int = 0
    high: int = 0


class Fold(NamedTuple):
    """A term is the product of the `factors`, which read the first `reads` buffers.

    Borders hide the first factor. Input 0 of `ending` is the total, divided by the `divisor` and
    the borders' counts if there is one; its other inputs are the next buffers, and the last is
    the output. An axis has a stride for each buffer and then for each border.
    """

    how: str  # sum, max or min
    factors: tuple[Expr, ...]
    reads: int
    ending: Expr
    buffers: tuple[Buffer, ...]
    kept: list[Axis]
    depth: list[Axis]  # in the order in which they are summed
    borders: tuple[Border, ...] = ()
    divisor: int | None = None

    @property
    def output(self) -> int:
        return len(self.buffers) - 1

    @property
    def dtype(self) -> np.dtype:
        return self.factors[0].dtype


def ordered(axes: Iterable[Axis], lead: int | None = None) -> list[Axis]:
    """As few as will do, in the memory order of the `lead` array if there is one."""
    moving = [axis for axis in axes if axis.extent != 1]
    if lead is not None:
        moving.sort(key=lambda axis: -abs(axis.strides[lead]))
    return merged(moving)


def _ending_arrays(problem: Problem) -> tuple[list[Buffer], list[Strides]]:
    buffers, operands = launches.buffers_of(problem), problem.detail.epilogue.operands
    return (
        [*(buffers[index] for index, _ in operands), buffers[-1]],
        [*(strides for _, strides in operands), problem.output.strides],
    )


def _factors(problem: Problem, count: int) -> tuple[Expr, ...]:
    dtype, accumulator = problem.detail.dtype, problem.detail.epilogue.accumulator
    inputs = enumerate(problem.inputs[:count])
    return tuple(Expr.input(i, x.dtype).cast(dtype).cast(accumulator) for i, x in inputs)


def of_reduction(problem: Problem) -> Fold:
    detail: Reduction = problem.detail
    reads, (buffers, written) = len(detail.strides), _ending_arrays(problem)
    keeps_axes = problem.output.ndim == len(detail.shape)
    places = [axis for axis in range(len(detail.shape)) if keeps_axes or axis not in detail.axes]
    kept, depth = [], []
    for axis, extent in enumerate(detail.shape):
        read = [strides[axis] for strides in detail.strides]
        if axis in detail.axes:
            depth.append(Axis(extent, (*read, *[0] * len(written))))
        else:
            kept.append(Axis(extent, (*read, *(s[places.index(axis)] for s in written))))
    lead = max(range(reads), key=lambda index: problem.inputs[index].distinct_bytes)
    return Fold(
        "sum" if problem.op == "mean" else problem.op,
        (detail.term.cast(dtypes.working_dtype(detail.dtype)),),
        reads,
        detail.epilogue.expr,
        (*launches.buffers_of(problem)[:reads], *buffers),
        ordered(kept, lead),
        ordered(depth, lead),
        divisor=detail.depth if problem.op == "mean" else None,
    )


def of_contraction(problem: Problem) -> Fold:
    detail: Contraction = problem.detail
    (a, b), (buffers, written) = detail.factors, _ending_arrays(problem)
    strides = zip(a.strides, b.strides, *written, strict=True)
    return Fold(
        "sum",
        _factors(problem, 2),
        2,
        detail.epilogue.expr,
        (*launches.buffers_of(problem)[:2], *buffers),
        ordered(map(Axis, problem.output.shape, strides), -1),
        ordered([Axis(detail.depth, (a.step, b.step, *[0] * len(written)))]),
    )


class _Window(NamedTuple):
    """Along one axis, output `i` sees input `start + i * stride + tap * dilation` for each tap.

    The outputs are every `out_step`th from `first_out`, and the weight's taps likewise.
    """

    extent: int
    outputs: int
    taps: int
    start: int
    stride: int
    dilation: int
    first_out: int = 0
    out_step: int = 1
    first_tap: int = 0
    tap_step: int = 1

    @staticmethod
    def of(s: Slide) -> _Window:
        return _Window(s.extent, s.out, s.window, -s.before, s.stride, s.dilation)

    @property
    def overhangs(self) -> bool:
        last, reach = (self.outputs - 1) * self.stride, (self.taps - 1) * self.dilation
        return self.start + min(0, reach) < 0 or self.start + last + max(0, reach) >= self.extent


def _phases(s: Slide) -> Iterator[_Window]:
    """A transposed convolution is a plain one for the outputs of each remainder by its stride."""
    common = gcd(s.stride, s.dilation)
    for phase in range(min(s.stride, s.out)):
        taps = [t for t in range(s.window) if (phase + s.before - t * s.dilation) % s.stride == 0]
        first = taps[0] if taps else 0
        start = (phase + s.before - first * s.dilation) // s.stride
        outputs, steps = len(range(phase, s.out, s.stride)), (1, -s.dilation // common)
        yield _Window(
            s.extent, outputs, len(taps), start, *steps, phase, s.stride, first, s.stride // common
        )


class _Sliding:
    """The axes of windows over x, whose buffer comes first. A weight may follow it."""

    def __init__(
        self,
        problem: Problem,
        windows: Sequence[_Window],
        weight: tuple[Buffer, Strides] | None = None,
    ) -> None:
        roles, (buffers, written) = problem.detail.roles, _ending_arrays(problem)
        weights = [weight[1]] if weight else []
        x, *ending = (roles.standard(s, 0) for s in (problem.inputs[0].strides, *written))
        self.buffers = [launches.buffers_of(problem)[0], *([weight[0]] if weight else []), *buffers]
        self.bordered = [place for place, window in enumerate(windows) if window.overhangs]
        self._x, self._weights, self._ending = x, weights, ending
        self.outputs = [self.axis(roles.standard(problem.output.shape, 1)[0], 0, 1, out=1)]
        self.taps = []
        for axis, window in enumerate(windows, 2):
            moves = self.axis(0, axis, window.start, (axis, window.first_tap), window.first_out)
            self.buffers = [*map(Buffer.moved, self.buffers, moves.strides)]
            self.outputs.append(self.axis(window.outputs, axis, window.stride, out=window.out_step))
            self.taps.append(self.axis(window.taps, axis, window.dilation, (axis, window.tap_step)))

    def axis(
        self, extent: int, along: int, x: int, weight: tuple[int, int] = (0, 0), out: int = 0
    ) -> Axis:
        """It moves x and the output by so many elements `along` their standard axis.

        `weight` is an axis of the weight and a number of elements.
        """
        return Axis(
            extent,
            (
                self._x[along] * x,
                *(strides[weight[0]] * weight[1] for strides in self._weights),
                *(strides[along] * out for strides in self._ending),
                *(x * (along == place + 2) for place in self.bordered),
            ),
        )


def of_pooling(problem: Problem) -> Fold:
    detail: Pooling = problem.detail
    sliding = _Sliding(problem, [*map(_Window.of, detail.slides)])
    channels = sliding.axis(problem.output.shape[detail.roles.channel], 1, 1, out=1)
    slides = [detail.slides[place] for place in sliding.bordered]
    padding = detail.count_padding
    borders = tuple(
        Border(-s.before, s.extent, s.window, -s.before * padding, s.extent + s.after * padding)
        for s in slides
    )
    averages = problem.op == "avg_pool"
    return Fold(
        "sum" if averages else "max",
        _factors(problem, 1),
        1,
        detail.epilogue.expr,
        tuple(sliding.buffers),
        ordered([*sliding.outputs, channels], len(sliding.buffers) - 1),
        ordered(sliding.taps),
        borders,
        detail.depth // prod(s.window for s in slides) if averages else None,
    )


def channels_are_innermost(problem: Problem) -> bool:
    x = problem.inputs[0]
    roles: Roles = problem.detail.roles
    moving = [axis for axis in (roles.channel, *roles.spatial) if x.shape[axis] > 1]
    return min(moving, key=lambda axis: abs(x.strides[axis]), default=None) == roles.channel


def of_convolution(problem: Problem, weight: Buffer, strides: Strides) -> list[Fold]:
    """One, or one for each phase if it is transposed. The weight may have been packed."""
    detail: Convolution = problem.detail
    inputs, outputs = detail.inputs, detail.outputs
    in_axis, out_axis = (0, 1) if detail.transposed else (1, 0)
    per_axis = [[*_phases(s)] if detail.transposed else [_Window.of(s)] for s in detail.slides]
    folds = []
    for windows in product(*per_axis):
        sliding = _Sliding(problem, windows, (weight, strides))
        per_group = inputs if detail.transposed else outputs
        groups = sliding.axis(detail.groups, 1, inputs, (0, per_group), outputs)
        filters = sliding.axis(outputs, 1, 0, (out_axis, 1), 1)
        channels = sliding.axis(inputs, 1, 1, (in_axis, 1))
        last = channels_are_innermost(problem)
        folds.append(
            Fold(
                "sum",
                _factors(problem, 2),
                2,
                detail.epilogue.expr,
                tuple(sliding.buffers),
                ordered([*sliding.outputs, groups, filters], len(sliding.buffers) - 1),
                ordered([*sliding.taps, channels] if last else [channels, *sliding.taps]),
                tuple(Border(windows[i].start, windows[i].extent) for i in sliding.bordered),
            )
        )
    return folds
