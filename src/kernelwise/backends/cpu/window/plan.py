"""The kernels for depthwise convolution, max pooling and average pooling.

Vectors run across channels, or for channels-first arrays along the width.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import Any

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, generated_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.conv import boxes as staging
from kernelwise.backends.cpu.conv.boxes import Image, Staging
from kernelwise.backends.cpu.conv.phases import Phase, phases
from kernelwise.backends.cpu.conv.plan import OPS, plan_phases, weight_reader
from kernelwise.backends.cpu.gemm import pack
from kernelwise.backends.cpu.window.emit import WindowSizes, WindowStyle, window_kernel
from kernelwise.core.arrays.integers import ceil_div, even_block, power_of_two_within
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.pooling import lowest

_TOGETHER = 4  # vectors of sums, which share each tap's weights
_CHANNEL_BYTES = 256  # of each pixel that a unit takes


def channels_of(problem: Problem) -> int:
    detail, convolves = problem.detail, problem.op in OPS
    return int(detail.groups if convolves else detail.roles.channels(problem.output.shape))


def padding_of(problem: Problem) -> Any:
    return lowest(problem.detail.epilogue.accumulator) if problem.op == "max_pool" else 0


def counts_of(problem: Problem, image: Image) -> str:
    """What an average divides by."""
    padded = problem.op == "avg_pool" and problem.detail.count_padding
    cut = problem.op == "avg_pool" and any(
        s.span(s.out) - s.before > s.extent + s.after * padded or (s.before and not padded)
        for s in image.slides
    )
    return "window" if not cut else "padded" if padded else "inside"


def sums_along(extent: int, other_registers: int) -> int:
    """How many neighbouring outputs a tile holds. A short extent is cut evenly."""
    most = max(2, min(speeds.SUMS_IN_FLIGHT, target().isa.registers - other_registers))
    return most if extent > 4 * most else even_block(extent, most)


def _layout(
    problem: Problem, image: Image, by_width: bool, threads: int
) -> tuple[WindowStyle, WindowSizes, int]:
    detail, channels = problem.detail, channels_of(problem)
    dtype, op = detail.epilogue.accumulator, problem.op.removesuffix("_transpose")
    full = target().isa.vector_bytes // dtype.itemsize
    run = gcd(channels, *(each.size for each in image.blocks if each))
    lanes = min(full, power_of_two_within(image.slides[2].out if by_width else run))
    block = 1 if by_width else even_block(run, _CHANNEL_BYTES // dtype.itemsize, lanes)
    if any(image.blocks):  # units must not straddle blocks
        block = gcd(block, run)
        lanes = min(lanes, power_of_two_within(block))
    blocks = ceil_div(channels, block)
    wanted = 1 if blocks * image.batch >= 4 * threads or blocks % threads == 0 else threads
    boxes, staged = staging.boxes_of(
        image, block * dtype.itemsize, staging.staging_room(4), wanted, lanes if by_width else 1
    )
    copied = min(full, power_of_two_within(image.slides[2].extent)) if block == 1 else lanes
    stager = Staging.of(image, (detail.dtype, dtype), block, block, copied, padding_of(problem))
    ending = image.ending(detail.epilogue.expr, by_width)
    adjacent = not by_width and image.strides[-1][4] == image.dtypes[-1].itemsize
    together = min(_TOGETHER, power_of_two_within(boxes.box[1 if by_width else 2]))
    style = WindowStyle(
        op,
        stager,
        ending,
        lanes,
        together,
        by_width,
        adjacent,
        counts_of(problem, image),
    )
    return style, WindowSizes(boxes, channels, blocks), staged + staging.SLACK * dtype.itemsize


def _images(problem: Problem) -> list[Image]:
    return (
        [phase.image for phase in phases(problem)]
        if problem.op in OPS
        else [staging.image_of(problem)]
    )


def only_image(problem: Problem) -> Image:
    """Of an op that has no phases."""
    return _images(problem)[0]


def _image_seconds(problem: Problem, image: Image, by_width: bool) -> float:
    style, sizes, staged = _layout(problem, image, by_width, 1)
    copying, (_, height, width), last = style.staging.copying, sizes.boxes.box, image.slides[2]
    vectors = height * (
        ceil_div(width, style.lanes)
        if by_width
        else width * ceil_div(style.staging.channels, style.lanes)
    )
    per_tap = (1.5 if style.op == "max_pool" else 0.9) * (2 * last.stride - 1 if by_width else 1)
    storing = 2 if style.ending.arrays[-1].step == 1 else 5 if style.adjacent else 1.5 * style.lanes
    reading = 4 if copying.transposed else 2.5 if copying.step == 1 else 1.5 * copying.lanes
    cycles = vectors * (
        prod(s.window for s in image.slides) * per_tap
        + storing
        + speeds.epilogue_cycles(style.ending.expr)
    )
    cycles += (
        staged / copying.dtypes[-1].itemsize / copying.lanes * reading
        + 15 * image.slides[1].span(height)
        + 60
    )
    cycles += staged / 8 * (staged > staging.staging_room(1))  # staged beyond the cache
    units = image.batch * prod(sizes.boxes.counts) * sizes.blocks
    return speeds.roofline(cycles * units, problem.output.nbytes + problem.inputs[0].nbytes)


def _seconds(problem: Problem, vectors: str) -> float:
    if not problem.output.size:
        return speeds.CALL
    return sum(_image_seconds(problem, image, vectors == "width") for image in _images(problem))


def _launch(
    problem: Problem, image: Image, vectors: str, threads: int, *extra: tuple[int, int]
) -> Launch:
    style, sizes, scratch = _layout(problem, image, vectors == "width", threads)
    units = image.batch * prod(sizes.boxes.counts) * sizes.blocks
    seconds = _image_seconds(problem, image, style.by_width)
    return make_launch(
        window_kernel, style, sizes, [*image.places, *extra], units, seconds, threads, scratch
    )


def packing(problem: Problem, phase: Phase, at: int, threads: int) -> tuple[Sequence[Launch], int]:
    """One panel as wide as all the channels: tap after tap, each with a weight per channel."""
    read, channels = weight_reader(problem), phase.groups
    return pack.packing(read, phase.start, (1, 0), channels, phase.depth, channels[0], at, threads)


def plan_in_place(
    problem: Problem, launch: Callable[..., Launch], padding: np.ndarray, threads: int
) -> Plan:
    """`launch` is given the place of the `padding`, and for a convolution that of its weights."""
    slot = len(problem.inputs) + 1
    if problem.op != "conv":
        return Plan((launch((slot, 0)),), (padding,))

    def make(phase: Phase, packed: tuple[int, int]) -> tuple[Launch, Sequence[Launch], int]:
        return launch((slot + 1, 0), packed), *packing(problem, phase, packed[1], threads)

    launches, extras = plan_phases(problem, make)
    return Plan(launches, (*extras, padding))


def on_each_channel(problem: Problem) -> object:
    if not (answer := generated_dtypes(problem)) or problem.op not in OPS:
        return answer
    return problem.detail.inputs == problem.detail.outputs == 1 or Unsupported(
        "a group has more than one channel"
    )


def _fits(problem: Problem, vectors: str) -> object:
    if not (answer := on_each_channel(problem)) or vectors == "channels":
        return answer
    return not problem.detail.roles.block or Unsupported("the channels are in blocks")


@cpu_kernel(
    (*OPS, "max_pool", "avg_pool"),
    supports=_fits,
    cost=_seconds,
    candidates=[{"vectors": "channels"}, {"vectors": "width"}],
)
def simd_stencil(problem: Problem, threads: int, vectors: str) -> Plan:
    def make(phase: Phase, packed: tuple[int, int]) -> tuple[Launch, Sequence[Launch], int]:
        launch = _launch(problem, phase.image, vectors, threads, packed)
        return launch, *packing(problem, phase, packed[1], threads)

    if problem.op in OPS or not problem.output.size:
        return plan_phases(problem, make)
    return Plan((_launch(problem, staging.image_of(problem), vectors, threads),))
