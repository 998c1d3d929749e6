"""Rewrites any convolution as one or more ordinary ones, which are called its phases.

A transposed convolution has a phase for each offset of an output within the stride, because the
outputs at one offset all use the same taps. Any other convolution is one phase.
"""

from itertools import product
from math import gcd
from operator import mul
from typing import NamedTuple

from kernelwise.backends.cpu.conv.geometry import Geometry, ImageStrides, geometry_of
from kernelwise.backends.cpu.gemm.pack import WeightAxis, Weights
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import always_equal, is_symbolic, pin
from kernelwise.core.kernels.memoise import once_per_problem
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.ops.windows import WindowAxis


class Phase(NamedTuple):
    geometry: Geometry
    weights: Weights  # Its depth is the input channels, and then the window.


def pin_channels(detail: Convolution) -> Convolution:
    """Tiles and packed filters depend on the channels, so only the batch and pixels may vary."""
    if not is_symbolic(detail.groups, detail.inputs, detail.outputs):
        return detail
    groups, inputs, outputs = pin((detail.groups, detail.inputs, detail.outputs))
    return detail._replace(groups=groups, inputs=inputs, outputs=outputs)


def _offsets_with_taps(slide: WindowAxis) -> list[int]:
    reached = {(tap * slide.dilation - slide.before) % slide.stride for tap in range(slide.window)}
    return sorted(at for at in reached if at < slide.out)


def _phase_along(slide: WindowAxis, at: int) -> tuple[WindowAxis, int, int]:
    """The convolution for every `stride`th output from `at`, its first tap, and its tap stride."""
    extent, out, window, stride, dilation, before, _ = slide
    taps = [tap for tap in range(window) if (at + before - tap * dilation) % stride == 0]
    out, shared = ceil_div(out - at, stride), gcd(stride, dilation)
    before = (taps[-1] * dilation - at - before) // stride
    return (
        WindowAxis(extent, out, len(taps), 1, dilation // shared, before),
        taps[-1],
        -stride // shared,
    )


def _skip_unread_inputs(geometry: Geometry) -> Geometry:
    """Where the window is one wide, its stride moves into x's, so that less is staged."""
    window_axes, (x, *results) = list(geometry.window_axes), geometry.strides
    spatial = list(x.spatial)
    for axis, slide in enumerate(window_axes):
        if slide.window == 1 and always_equal(slide.before, 0):
            window_axes[axis] = slide._replace(
                extent=ceil_div(slide.extent, slide.stride), stride=1
            )
            spatial[axis] *= slide.stride
    x = ImageStrides(x.image, x.channel, *spatial)
    return geometry._replace(window_axes=tuple(window_axes), strides=(x, *results))


@once_per_problem
def phases(problem: Problem[Convolution]) -> list[Phase]:
    detail, whole, weight = pin_channels(problem.detail), geometry_of(problem), problem.inputs[1]
    first, second, *per_tap = pin(weight.strides)
    per_tap = [0] * (3 - len(per_tap)) + per_tap
    groups = WeightAxis(
        detail.groups, first * (detail.inputs if detail.transposed else detail.outputs)
    )
    inputs = WeightAxis(detail.inputs, first if detail.transposed else second)
    outputs = WeightAxis(detail.outputs, second if detail.transposed else first)
    if not detail.transposed:
        window = map(WeightAxis, (slide.window for slide in whole.window_axes), per_tap)
        return [Phase(_skip_unread_inputs(whole), Weights(outputs, (inputs, *window), groups))]
    found, offsets = [], [_offsets_with_taps(slide) for slide in whole.window_axes]
    if any(
        len(each) < min(s.stride, s.out) for each, s in zip(offsets, whole.window_axes, strict=True)
    ):
        # Some outputs read no input. A first phase gives every output the epilogue of an empty sum.
        empty = whole._replace(
            window_axes=tuple(WindowAxis(s.extent, s.out, 0) for s in whole.window_axes)
        )
        found.append(Phase(empty, Weights(outputs, (WeightAxis(0),), groups)))
    (x, *results), spacing = whole.strides, [slide.stride for slide in whole.window_axes]
    spread = [ImageStrides(s.image, s.channel, *map(mul, s.spatial, spacing)) for s in results]
    for place in product(*offsets):
        window_axes, first_taps, tap_strides = zip(
            *map(_phase_along, whole.window_axes, place), strict=True
        )
        starts = [sum(map(mul, place, s.spatial)) for s in results]
        part = whole._replace(window_axes=window_axes, strides=(x, *spread), starts=(0, *starts))
        window = map(
            WeightAxis, (slide.window for slide in window_axes), map(mul, tap_strides, per_tap)
        )
        start = sum(map(mul, first_taps, per_tap))
        found.append(Phase(part, Weights(outputs, (inputs, *window), groups, start)))
    return found
