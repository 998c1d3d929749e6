"""Describes reductions, pooling, products and convolutions as one kind of loop nest.

A window may reach past its input. Each axis where it does has a coordinate, which the loops
advance like an array's offset, and a term counts only if all its coordinates are in bounds.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cuda.common import launches
from kernelwise.backends.cuda.common.launches import Buffer, loop_axes
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.shapes import Strides
from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.core.arrays.sweep import Axis, merge_axes
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.ops.pooling import Pooling
from kernelwise.ops.products import Contraction
from kernelwise.ops.reductions import Reduction
from kernelwise.ops.windows import WindowAxis
from kernelwise.runtime.parameters import Number, Static


class Border(NamedTuple):
    """A coordinate that begins at `start`, and is in bounds from 0 up to `extent`.

    An average divides by how many of the `window` taps lie from `low` up to `high`.
    """

    start: Number
    extent: Number
    window: int = 1
    low: Number = Static(0)
    high: Number = 0


class ReduceNest(NamedTuple):
    """Each index of the `kept` axes is an output, which combines terms over the `reduced` axes.

    An axis has a stride for each buffer, and then a step for each border's coordinate.
    """

    op: str  # sum, prod, max or min
    factors: tuple[Expr, ...]  # A term is their product. Borders mask the first one.
    inputs: int  # how many of the buffers the factors read
    epilogue: Expr  # Its input 0 is the total.
    buffers: tuple[Buffer, ...]  # the factors' inputs, the epilogue's other inputs, the output
    kept: list[Axis]
    reduced: list[Axis]  # in the order in which they are summed
    borders: tuple[Border, ...] = ()
    divisor: int | None = None  # An average divides the total by this and by the borders' counts.
    ordered: bool = False  # A general program must sum in the order of each size's exact one.

    @property
    def output(self) -> int:
        return len(self.buffers) - 1

    @property
    def dtype(self) -> np.dtype:
        return self.factors[0].dtype


def _epilogue_strides(problem: Problem) -> list[Strides]:
    """Returns the strides of the epilogue's other inputs, then those of the output."""
    return [*(strides for _, strides in problem.detail.epilogue.operands), problem.output.strides]


def _buffers(problem: Problem, inputs: int) -> tuple[Buffer, ...]:
    buffers, operands = launches.buffers_of(problem), problem.detail.epilogue.operands
    return (*buffers[:inputs], *(buffers[index] for index, _ in operands), buffers[-1])


def _factors(problem: Problem, count: int) -> tuple[Expr, ...]:
    dtype, accumulator = problem.detail.dtype, problem.detail.epilogue.accumulator
    inputs = enumerate(problem.inputs[:count])
    return tuple(Expr.input(i, x.dtype).cast(dtype).cast(accumulator) for i, x in inputs)


def _sum_of_products(
    problem: Problem, buffers: tuple[Buffer, ...], kept: Iterable[Axis], reduced: Iterable[Axis]
) -> ReduceNest:
    axes = loop_axes(kept, len(buffers) - 1), loop_axes(reduced)
    return ReduceNest("sum", _factors(problem, 2), 2, problem.detail.epilogue.expr, buffers, *axes)


def _ordered_axes(axes: Iterable[Axis], lead: int) -> list[Axis]:
    """As `loop_axes`, with guards that each size of a program would get these same loops."""
    moving = [axis for axis in axes if axis.extent != 1]
    merged = merge_axes(sorted(moving, key=lambda axis: -abs(axis.strides[lead])))
    for outer, (extent, strides) in pairwise(merged):
        # This comparison is made for its guard, which keeps the two loops apart.
        operator.eq(outer.strides, tuple(extent * stride for stride in strides))
    return merged


def reduction_nest(problem: Problem[Reduction]) -> ReduceNest:
    detail = problem.detail
    inputs, written = len(detail.strides), _epilogue_strides(problem)
    keeps_axes = problem.output.ndim == len(detail.shape)
    out_axes = [axis for axis in range(len(detail.shape)) if keeps_axes or axis not in detail.axes]
    kept, reduced = [], []
    for axis, extent in enumerate(detail.shape):
        read = [strides[axis] for strides in detail.strides]
        if axis in detail.axes:
            reduced.append(Axis(extent, (*read, *[0] * len(written))))
        else:
            kept.append(Axis(extent, (*read, *(s[out_axes.index(axis)] for s in written))))
    lead = max(range(inputs), key=lambda index: problem.inputs[index].distinct_bytes)
    ordered = problem.op in ("sum", "mean", "prod") and dtypes.is_float(detail.dtype)
    arrange = _ordered_axes if ordered else loop_axes
    return ReduceNest(
        "sum" if problem.op == "mean" else problem.op,
        (detail.term.cast(dtypes.working_dtype(detail.dtype)),),
        inputs,
        detail.epilogue.expr,
        _buffers(problem, inputs),
        arrange(kept, lead),
        arrange(reduced, lead),
        divisor=detail.depth if problem.op == "mean" else None,
        ordered=ordered,
    )


def contraction_nest(problem: Problem[Contraction]) -> ReduceNest:
    (a, b), written = problem.detail.factors, _epilogue_strides(problem)
    kept = map(Axis, problem.output.shape, zip(a.strides, b.strides, *written, strict=True))
    reduced = Axis(problem.detail.depth, (a.step, b.step, *[0] * len(written)))
    return _sum_of_products(problem, _buffers(problem, 2), kept, [reduced])


class _Window(NamedTuple):
    """Along one axis, output `i` sees input `start + i * stride + tap * dilation` for each tap.

    It covers every `out_step`th output from `first_out`, and likewise the weight's taps.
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
    def of(s: WindowAxis) -> _Window:
        return _Window(s.extent, s.out, s.window, -s.before, s.stride, s.dilation)

    @property
    def overhangs(self) -> bool:
        """Whether it may reach past its input, as it is taken to if that depends on a size."""
        last, reach = (self.outputs - 1) * self.stride, (self.taps - 1) * self.dilation
        margins = self.start + min(0, reach), self.extent - 1 - self.start - last - max(0, reach)
        return is_symbolic(margins) or min(margins) < 0


def _phases(s: WindowAxis) -> Iterator[_Window]:
    """Splits a transposed convolution into a plain one for each output index modulo the stride."""
    common = gcd(s.stride, s.dilation)
    for phase in range(min(s.stride, s.out)):
        taps = [t for t in range(s.window) if (phase + s.before - t * s.dilation) % s.stride == 0]
        first = taps[0] if taps else 0
        start = (phase + s.before - first * s.dilation) // s.stride
        outputs, steps = ceil_div(s.out - phase, s.stride), (1, -s.dilation // common)
        yield _Window(
            s.extent, outputs, len(taps), start, *steps, phase, s.stride, first, s.stride // common
        )


class _WindowAxes:
    """The output axes and tap axes of windows over x. Its buffers begin with x and any weight."""

    def __init__(
        self,
        problem: Problem[Convolution] | Problem[Pooling],
        windows: Sequence[_Window],
        weight: tuple[Buffer, Strides] | None = None,
    ) -> None:
        roles, (x, *others) = problem.detail.roles, _buffers(problem, 1)
        self.buffers = (x, weight[0], *others) if weight else (x, *others)
        self.bordered = [number for number, window in enumerate(windows) if window.overhangs]
        self._x = roles.standard(problem.inputs[0].strides, 0)
        self._weights = [weight[1]] if weight else []
        self._epilogue = [roles.standard(strides, 0) for strides in _epilogue_strides(problem)]
        self.outputs = [self.axis(roles.standard(problem.output.shape, 1)[0], 0, 1, out=1)]
        self.taps = []
        for axis, window in enumerate(windows, 2):
            origin = self.axis(0, axis, window.start, (axis, window.first_tap), window.first_out)
            self.buffers = tuple(map(Buffer.advanced, self.buffers, origin.strides))
            self.outputs.append(self.axis(window.outputs, axis, window.stride, out=window.out_step))
            self.taps.append(self.axis(window.taps, axis, window.dilation, (axis, window.tap_step)))

    def axis(
        self, extent: int, along: int, x: int, weight: tuple[int, int] = (0, 0), out: int = 0
    ) -> Axis:
        """Makes an axis whose step is `x` elements of x and `out` elements of the output.

        Both move on axis `along` of the standard order. `weight` gives the weight's axis and step.
        """
        return Axis(
            extent,
            (
                self._x[along] * x,
                *(strides[weight[0]] * weight[1] for strides in self._weights),
                *(strides[along] * out for strides in self._epilogue),
                *(x * (along == number + 2) for number in self.bordered),
            ),
        )


def pooling_nest(problem: Problem[Pooling]) -> ReduceNest:
    detail = problem.detail
    axes = _WindowAxes(problem, [*map(_Window.of, detail.window_axes)])
    channels = axes.axis(problem.output.shape[detail.roles.channel], 1, 1, out=1)
    window_axes = [detail.window_axes[number] for number in axes.bordered]
    padding = detail.count_padding
    lows = [launches.static_if_int(-s.before * padding) for s in window_axes]
    borders = tuple(
        Border(-s.before, s.extent, s.window, low, s.extent + s.after * padding)
        for s, low in zip(window_axes, lows, strict=True)
    )
    averages = problem.op == "avg_pool"
    return ReduceNest(
        "sum" if averages else "max",
        _factors(problem, 1),
        1,
        detail.epilogue.expr,
        axes.buffers,
        loop_axes([*axes.outputs, channels], len(axes.buffers) - 1),
        loop_axes(axes.taps),
        borders,
        detail.depth // prod(s.window for s in window_axes) if averages else None,
    )


def channels_are_innermost(problem: Problem[Convolution]) -> bool:
    x, roles = problem.inputs[0].at_example(), problem.detail.roles
    moving = [axis for axis in (roles.channel, *roles.spatial) if x.shape[axis] > 1]
    return min(moving, key=lambda axis: abs(x.strides[axis]), default=None) == roles.channel


def convolution_nests(
    problem: Problem[Convolution], weight: Buffer, strides: Strides
) -> Iterator[ReduceNest]:
    """Yields one nest, or one for each phase if it is transposed. The weight may be packed."""
    detail = problem.detail
    inputs, outputs = detail.inputs, detail.outputs
    in_axis, out_axis = (0, 1) if detail.transposed else (1, 0)
    per_group, last = inputs if detail.transposed else outputs, channels_are_innermost(problem)
    per_axis = [[*_phases(s)] if detail.transposed else [_Window.of(s)] for s in detail.window_axes]
    for windows in product(*per_axis):
        axes = _WindowAxes(problem, windows, (weight, strides))
        groups = axes.axis(detail.groups, 1, inputs, (0, per_group), outputs)
        filters = axes.axis(outputs, 1, 0, (out_axis, 1), 1)
        channels = axes.axis(inputs, 1, 1, (in_axis, 1))
        reduced = [*axes.taps, channels] if last else [channels, *axes.taps]
        nest = _sum_of_products(problem, axes.buffers, [*axes.outputs, groups, filters], reduced)
        borders = tuple(Border(windows[i].start, windows[i].extent) for i in axes.bordered)
        yield nest._replace(borders=borders)
