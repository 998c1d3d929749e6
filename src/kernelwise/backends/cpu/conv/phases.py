"""Sees any convolution as one or more plain ones: a transposed one has one for each phase."""

from collections.abc import Iterator
from itertools import product
from math import gcd
from typing import NamedTuple

from kernelwise.backends.cpu.conv.boxes import Image, image_of
from kernelwise.backends.cpu.gemm.pack import Extent
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.kernels.derived import once_per_problem
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.ops.windows import Slide


class Phase(NamedTuple):
    """The rest says where its weights are."""

    image: Image
    start: int
    groups: Extent
    outputs: Extent
    depth: tuple[Extent, ...]  # the input channels, then the window


def _reached_phases(slide: Slide) -> list[int]:
    reached = {(tap * slide.dilation - slide.before) % slide.stride for tap in range(slide.window)}
    return sorted(phase for phase in reached if phase < slide.out)


def _phase_along(slide: Slide, phase: int) -> tuple[Slide, int, int]:
    """The convolution for every `stride`th output, its first tap, and its step in taps."""
    taps = [
        tap
        for tap in range(slide.window)
        if (phase + slide.before - tap * slide.dilation) % slide.stride == 0
    ]
    out, shared = ceil_div(slide.out - phase, slide.stride), gcd(slide.stride, slide.dilation)
    before = (taps[-1] * slide.dilation - phase - slide.before) // slide.stride
    return (
        Slide(slide.extent, out, len(taps), 1, slide.dilation // shared, before),
        taps[-1],
        -(slide.stride // shared),
    )


def _skipping(image: Image) -> Image:
    """Where the window is one wide, the inputs between its places need not be staged."""
    slides, strides = list(image.slides), list(image.strides[0])
    for axis, slide in enumerate(slides):
        if slide.window == 1 and not slide.before:
            slides[axis] = slide._replace(extent=ceil_div(slide.extent, slide.stride), stride=1)
            strides[2 + axis] *= slide.stride
    return image._replace(slides=tuple(slides), strides=(tuple(strides), *image.strides[1:]))


@once_per_problem
def phases(problem: Problem) -> list[Phase]:
    return list(_phases(problem))


def _phases(problem: Problem) -> Iterator[Phase]:
    detail: Convolution = problem.detail
    image, weight = image_of(problem), problem.inputs[1]
    first, second, *taps = weight.strides
    taps = [0] * (3 - len(taps)) + taps
    groups = (detail.groups, first * (weight.shape[0] // detail.groups))
    if not detail.transposed:
        window = [(slide.window, stride) for slide, stride in zip(image.slides, taps, strict=True)]
        yield Phase(
            _skipping(image), 0, groups, (detail.outputs, first), ((detail.inputs, second), *window)
        )
        return
    reached = [_reached_phases(slide) for slide in image.slides]
    if any(len(each) < min(s.stride, s.out) for each, s in zip(reached, image.slides, strict=True)):
        # Some outputs see no input. One launch gives them all the epilogue of an empty sum.
        empty = image._replace(slides=tuple(Slide(s.extent, s.out, 0) for s in image.slides))
        yield Phase(empty, 0, groups, (detail.outputs, second), ((0, 0),))
    for place in product(*reached):
        slides, firsts, steps = zip(*map(_phase_along, image.slides, place), strict=True)
        spread = [
            (*s[:2], *(n * slide.stride for n, slide in zip(s[2:], image.slides, strict=True)))
            for s in image.strides[1:]
        ]
        starts = [
            sum(at * n for at, n in zip(place, s[2:], strict=True)) for s in image.strides[1:]
        ]
        part = image._replace(
            slides=slides, strides=(image.strides[0], *spread), starts=(0, *starts)
        )
        window = [
            (slide.window, step * stride)
            for slide, step, stride in zip(slides, steps, taps, strict=True)
        ]
        start = sum(tap * stride for tap, stride in zip(firsts, taps, strict=True))
        yield Phase(
            part, start, groups, (detail.outputs, second), ((detail.inputs, first), *window)
        )
