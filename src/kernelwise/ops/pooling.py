"""max_pool and avg_pool, as PyTorch defines them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.sizes import is_symbolic, maximum
from kernelwise.core.errors import ArgumentError, DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops import windows
from kernelwise.ops.accumulation import AccumulatingOp, common_dtype, float_dtype, widened
from kernelwise.ops.definition import Sample, Work
from kernelwise.ops.epilogue import Epilogue
from kernelwise.ops.windows import LayoutAxes, WindowAxis


class Pooling(NamedTuple):
    dtype: np.dtype
    roles: LayoutAxes
    window_axes: tuple[WindowAxis, ...]
    count_padding: bool  # in an average
    epilogue: Epilogue
    ceil_mode: bool

    @property
    def depth(self) -> int:
        return prod(slide.window for slide in self.window_axes)

    def may_overhang(self, padded: bool) -> bool:
        """Whether a window may reach past x, or past the `padded` x. It records no guard."""
        for slide in self.window_axes:
            before, after = (0, 0) if padded else (slide.before, slide.after)
            beyond = slide.span(slide.out) - slide.before - slide.extent - slide.after + after
            if is_symbolic(beyond):  # only `ceil_mode` takes a window past the padding
                beyond = after + (slide.stride - 1) * self.ceil_mode
            if is_symbolic(before, beyond) or before or beyond > 0:
                return True
        return False


def lowest(dtype: np.dtype) -> Any:
    """What a maximum starts from, and what padding counts as."""
    return np.iinfo(dtype).min if dtype.kind in "iu" else False if dtype.kind == "b" else -np.inf


def highest(dtype: np.dtype) -> Any:
    """What a minimum starts from."""
    return np.iinfo(dtype).max if dtype.kind in "iu" else True if dtype.kind == "b" else np.inf


class Pool(AccumulatingOp):
    kind = "pooling"
    operands = ("x",)
    takes_layout = True

    def __init__(self, name: str) -> None:
        self.name = name

    def set_output_and_detail(self, problem: Problem[Pooling], out: Operand | None) -> None:
        (x,), options, op = problem.inputs, problem.options, self.name
        size = options["size"]
        rank = len(size) if isinstance(size, tuple | list) and len(size) > 1 else None
        roles = windows.layout_axes(op, options["layout"], x.shape, rank)
        (batch, _, *extents), channels = roles.standard(x.shape, 1), roles.channels(x.shape)
        window = windows.per_axis(op, "size", size, len(extents), 1)
        stride = window if options["stride"] is None else options["stride"]
        ceil_mode = shapes.as_flag(op, "ceil_mode", options["ceil_mode"])
        geometry = windows.window_axes(
            op, extents, window, stride, options.get("dilation", 1), options["padding"], ceil_mode
        )
        if 0 in extents:
            raise ShapeError(f"{op}: x (shape {x.shape}) has no elements along a spatial axis")
        if any(maximum(s.before, s.after) >= s.reach for s in geometry):
            raise ArgumentError(
                f"{op}: padding {options['padding']} must be less than the size {window}, "
                "or a window holds nothing"
            )
        flag = options.get("count_include_pad", False)
        count_padding = shapes.as_flag(op, "count_include_pad", flag)
        problem.layout = roles.layout
        self.set_output_shape(problem, roles.shape(batch, channels, [s.out for s in geometry]), out)
        dtype = float_dtype(op, [x]) if op == "avg_pool" else common_dtype([x])
        if dtype.kind == "c":
            raise DTypeError(f"{op}: not defined for {dtype}")
        problem.output = out or Operand(dtype, problem.output.shape)
        accumulator = dtypes.uint8 if dtype.kind == "b" else dtypes.working_dtype(dtype)
        epilogue = Epilogue.rounding(accumulator, dtype)
        problem.detail = Pooling(
            dtype, roles, geometry, count_padding, epilogue.into(op, out), ceil_mode
        )

    def _pooled(self, detail: Pooling, x: np.ndarray) -> np.ndarray:
        x = detail.roles.to_standard(x)
        if self.name == "max_pool":
            seen = (view for _, view in windows.taps(x, detail.window_axes, lowest(x.dtype)))
            return detail.roles.from_standard(reduce(np.maximum, seen))
        total = sum(view for _, view in windows.taps(x, detail.window_axes, 0))
        counts = []
        for s in detail.window_axes:
            low, high = (-s.before, s.extent + s.after) if detail.count_padding else (0, s.extent)
            starts = np.arange(s.out) * s.stride - s.before
            counts.append(np.minimum(starts + s.window, high) - np.maximum(starts, low))
        return detail.roles.from_standard(total / reduce(np.multiply.outer, counts))

    def before_epilogue(self, problem: Problem[Pooling], inputs: Sequence[Any]) -> np.ndarray:
        return self._pooled(problem.detail, widened(inputs[0], problem.detail.dtype))

    def allowed_error(
        self, problem: Problem[Pooling], inputs: Sequence[Any], expected: np.ndarray
    ) -> Any:
        return 0 if self.name == "max_pool" else super().allowed_error(problem, inputs, expected)

    def magnitude(self, problem: Problem[Pooling], inputs: Sequence[Any]) -> Any:
        detail = problem.detail
        return (detail.depth + 2) * self._pooled(detail, np.abs(widened(inputs[0], detail.dtype)))

    def work(self, problem: Problem[Pooling]) -> Work:
        depth = problem.detail.depth if problem.detail else 1
        return super().work(problem)._replace(flops=depth * problem.output.size)

    def samples(self) -> Iterator[Sample]:
        cases: list[tuple[tuple[int, ...], int, dict[str, Any]]] = [
            ((5,), 1, {"size": 2, "padding": 1, "ceil_mode": True}),
            ((20, 37), 11, {"size": (9, 18)}),
            ((9, 35), 3, {"size": 3, "stride": 1, "padding": "same"}),
            ((17, 19), 21, {"size": 3, "stride": 2, "padding": 1}),
            ((4, 5, 7), 9, {"size": (2, 3, 2), "ceil_mode": True}),
        ]
        for (extents, channels, options), last in product(cases, (False, True)):
            x, layout = windows.sample_input(extents, channels, last)
            yield Sample({"x": x}, options | {"layout": layout})
        yield Sample({"x": (2, 3, 7, 9, 8)}, {"size": 3, "padding": 1, "layout": "NCHW8c"})
