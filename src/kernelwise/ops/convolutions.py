"""conv and conv_transpose, as PyTorch defines them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.arrays.sizes import pin
from kernelwise.core.errors import ArgumentError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops import windows
from kernelwise.ops.accumulation import float_dtype
from kernelwise.ops.definition import AxisRoles, Options, ProblemKey, Sample, WeightScaler
from kernelwise.ops.epilogue import Epilogue
from kernelwise.ops.products import SumOfProducts, bias_epilogue, scale_first_axis
from kernelwise.ops.windows import LayoutAxes, WindowAxis, spatial


class Convolution(NamedTuple):
    """If `transposed`, a slide's input and output swap: input `i` adds to an output per tap."""

    dtype: np.dtype
    roles: LayoutAxes
    window_axes: tuple[WindowAxis, ...]
    groups: int
    inputs: int  # channels in each group
    outputs: int
    transposed: bool
    epilogue: Epilogue
    weight: np.ndarray | None = None  # its values, if they never change

    @property
    def depth(self) -> int:
        """The products in each sum; for a transposed convolution, on average."""
        return self.inputs * prod(
            -(-s.window // s.stride) if self.transposed else s.window for s in self.window_axes
        )


def result_roles(problem: Problem[Convolution]) -> LayoutAxes:
    roles = problem.detail.roles
    return roles._replace(block=problem.output.shape[-1]) if roles.block else roles


class Conv(SumOfProducts):
    name = "conv"
    kind = "convolution"
    operands = ("x", "weight", "bias")
    takes_layout = True
    transposed = False

    def window_axes(
        self, extents: list[int], window: Shape, options: Options
    ) -> tuple[WindowAxis, ...]:
        return windows.window_axes(
            self.name, extents, window, options["stride"], options["dilation"], options["padding"]
        )

    def set_output_and_detail(self, problem: Problem[Convolution], out: Operand | None) -> None:
        (x, weight), options, op = problem.inputs[:2], problem.options, self.name
        if not 3 <= weight.ndim <= 5 or 0 in weight.shape[2:]:
            raise ShapeError(
                f"{op}: weight has shape {weight.shape} but needs two channel axes and a "
                "window of 1 to 3 axes"
            )
        roles = windows.layout_axes(op, options["layout"], x.shape, weight.ndim - 2)
        batch, _, *extents = roles.standard(x.shape, 1)
        groups = shapes.as_integer(op, "groups", options["groups"])
        channels = roles.channels(
            x.shape, weight.shape[0] if self.transposed else weight.shape[1] * groups
        )
        if groups < 1 or channels % groups or weight.shape[0] % groups:
            raise (ArgumentError if groups < 1 else ShapeError)(
                f"{op}: groups={groups} must divide both the {channels} channels of x and "
                f"the first axis of weight (shape {weight.shape})"
            )
        first, second = weight.shape[0] // groups, weight.shape[1]
        inputs, outputs = (first, second) if self.transposed else (second, first)
        if channels != inputs * groups:
            raise ShapeError(
                f"{op}: x has {channels} channels (shape {x.shape}, layout {roles.layout}) "
                f"but weight expects {inputs * groups}"
            )
        geometry = self.window_axes(extents, weight.shape[2:], options)
        problem.layout = roles.layout
        # Only the planner gives the result another block than x has.
        written = roles._replace(block=options.get("result_block", roles.block))
        self.set_output_shape(
            problem, written.shape(batch, outputs * groups, [s.out for s in geometry]), out
        )
        dtype = float_dtype(op, problem.inputs)
        problem.output = out or Operand(dtype, problem.output.shape)
        epilogue = bias_epilogue(op, problem, dtype, outputs * groups, written.per_channel(1))
        problem.detail = Convolution(
            dtype, roles, geometry, groups, inputs, outputs, self.transposed, epilogue.into(op, out)
        )

    def axis_roles(self, problem: Problem[Convolution]) -> AxisRoles:
        return AxisRoles(problem.layout, new_channels=True)

    def epilogue_lanes(self, problem: Problem[Convolution]) -> float:
        """Vectors run along the channels of a pixel."""
        return problem.detail.groups * problem.detail.outputs

    def with_padding(
        self, problem: Problem[Convolution], axis: int, before: int, after: int
    ) -> Options | None:
        detail = problem.detail
        if self.transposed or not detail or axis not in detail.roles.spatial:
            return None
        padding = tuple(
            (s.before + before, s.after + after) if own == axis else (s.before, s.after)
            for own, s in zip(detail.roles.spatial, detail.window_axes, strict=True)
        )
        return {**problem.options, "padding": padding}

    def scale_weight(self, problem: Problem[Convolution], axis: int) -> WeightScaler | None:
        detail = problem.detail
        if detail.roles.block or axis != detail.roles.channel:
            return None
        if not self.transposed:
            return scale_first_axis
        # The outputs of a group lie along the second axis of a transposed weight.
        return lambda weight, factors: scale_first_axis(
            weight, factors.reshape(detail.groups, detail.outputs).repeat(detail.inputs, axis=0)
        )

    def profile(self, problem: Problem[Convolution]) -> ProblemKey:
        """Channel counts decide which tiles fit, so they count exactly."""
        pattern, _ = super().profile(problem)
        return ProblemKey((*pattern, problem.inputs[1].shape), problem.inputs[0].shape)

    def reference(self, problem: Problem[Convolution], inputs: Sequence[Any]) -> np.ndarray:
        detail = problem.detail
        if detail.groups * detail.outputs == result_roles(problem).channels(problem.output.shape):
            return super().reference(problem, inputs)
        # The bias stops short of the last block's padding, so this is done channels first.
        x = detail.roles.to_standard(np.asarray(inputs[0]), detail.groups * detail.inputs)
        plain, options = [x, *inputs[1:]], {**problem.options, "layout": None}
        shape = (len(x), detail.groups * detail.outputs, *(s.out for s in detail.window_axes))
        out = Operand(problem.output.dtype, shape)
        call = self.problem(problem.names, tuple(map(Operand.of, plain)), options, out)
        return detail.roles.from_standard(super().reference(call, plain))

    def sums(self, problem: Problem[Convolution], a: np.ndarray, b: np.ndarray) -> np.ndarray:
        detail = problem.detail
        x = detail.roles.to_standard(a, detail.groups * detail.inputs)
        return result_roles(problem).from_standard(self.channels_first_sums(detail, x, b))

    def channels_first_sums(self, detail: Convolution, x: np.ndarray, b: np.ndarray) -> np.ndarray:
        extents = [s.out for s in detail.window_axes]
        total = np.zeros((len(x), detail.groups, detail.outputs, prod(extents)))
        for tap, seen in windows.taps(x, detail.window_axes, 0):
            mix = b[spatial(tap)].reshape(detail.groups, detail.outputs, detail.inputs)
            total += mix @ seen.reshape(len(x), detail.groups, detail.inputs, prod(extents))
        return total.reshape(len(x), detail.groups * detail.outputs, *extents)

    def samples(self) -> Iterator[Sample]:
        for case, last in product(_SAMPLES, (False, True)):
            extents, window, inputs, outputs, groups, options = case
            x, layout = windows.sample_input(extents, inputs * groups, last)
            channels = (inputs * groups, outputs) if self.transposed else (outputs * groups, inputs)
            given = {"x": x, "weight": (*channels, *window)}
            given |= {"bias": (outputs * groups,)} if last else {}
            yield Sample(given, options | {"groups": groups, "layout": layout})
        for inputs, outputs, groups in ((16, 32, 1), (1, 1, 24), (3, 6, 2)):
            channels = (inputs * groups, outputs) if self.transposed else (outputs * groups, inputs)
            given = {"x": (2, -(-inputs * groups // 8), 6, 7, 8), "weight": (*channels, 3, 3)}
            options = {"groups": groups, "padding": 1, "layout": "NCHW8c"}
            yield Sample(given | {"bias": (outputs * groups,)}, options)


class ConvTranspose(Conv):
    name = "conv_transpose"
    transposed = True

    def window_axes(
        self, extents: list[int], window: Shape, options: Options
    ) -> tuple[WindowAxis, ...]:
        op, rank = self.name, len(extents)
        strides, dilations = (
            pin(windows.per_axis(op, name, options[name], rank, 1))
            for name in ("stride", "dilation")
        )
        extras = windows.per_axis(op, "output_padding", options["output_padding"], rank, 0)
        if 0 in extents:
            raise ShapeError(f"{op}: x has no elements along a spatial axis of {tuple(extents)}")
        fields = zip(extents, pin(window), strides, dilations, strict=True)
        bare = [WindowAxis(extent, 0, *rest) for extent, *rest in fields]
        same = [max(0, s.reach - s.stride) for s in bare]  # for `stride` times the input
        paddings, result = windows.paddings(op, options["padding"], same), []
        for slide, (before, after), extra in zip(bare, paddings, extras, strict=True):
            if extra >= max(slide.stride, slide.dilation):
                raise ArgumentError(
                    f"{op}: output_padding {extras} must be below the stride or the dilation"
                )
            out = slide.span(slide.extent) - before - after + extra
            if options["padding"] == "same":
                out = slide.extent * slide.stride + extra
            if out < 1:
                raise ShapeError(
                    f"{op}: padding {options['padding']} leaves no output for the spatial "
                    f"shape {tuple(extents)} of x"
                )
            result.append(slide._replace(out=out, before=pin(before), after=after))
        return tuple(result)

    def channels_first_sums(self, detail: Convolution, x: np.ndarray, b: np.ndarray) -> np.ndarray:
        geometry = detail.window_axes
        grouped = x.reshape(len(x), detail.groups, detail.inputs, prod(x.shape[2:]))
        channels = detail.groups * detail.outputs
        total = np.zeros(
            (len(x), channels, *(max(s.span(s.extent), s.before + s.out) for s in geometry))
        )
        for tap in product(*(range(s.window) for s in geometry)):
            mix = b[spatial(tap)].reshape(detail.groups, detail.inputs, detail.outputs).mT
            places = [s.tap_slice(t, s.extent) for t, s in zip(tap, geometry, strict=True)]
            total[spatial(places)] += (mix @ grouped).reshape(len(x), channels, *x.shape[2:])
        return total[spatial(slice(s.before, s.before + s.out) for s in geometry)]  # type: ignore[no-any-return]


# extents, window, input and output channels in a group, groups, options
_SAMPLES: list[tuple[Shape, Shape, int, int, int, dict[str, Any]]] = [
    ((4,), (3,), 1, 1, 1, {}),
    ((33,), (5,), 3, 17, 2, {"dilation": 2, "padding": ((3, 1),)}),
    ((21,), (7,), 9, 8, 1, {"dilation": 2, "padding": ((5, 2),)}),
    ((1, 1), (1, 1), 70, 9, 1, {}),
    ((1,), (1,), 33, 1, 1, {}),
    ((7, 9), (1, 1), 19, 35, 1, {}),
    ((9, 11), (3, 3), 1, 1, 21, {"padding": 1}),
    ((9, 11), (3, 3), 19, 35, 1, {"padding": 1}),
    ((15, 18), (3, 3), 3, 26, 1, {"stride": 2, "padding": 1}),
    ((4, 5, 6), (2, 3, 2), 5, 9, 1, {"stride": (1, 2, 1), "padding": "same"}),
]
