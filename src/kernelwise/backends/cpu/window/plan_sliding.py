"""The window kernel for a channels-last x: what it supports, its tile, and its launch."""

from typing import cast

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, supports_dtypes
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.shares import cuts_for
from kernelwise.backends.cpu.conv.boxes import Boxes
from kernelwise.backends.cpu.conv.emit import Panels
from kernelwise.backends.cpu.conv.geometry import Geometry, WindowProblem
from kernelwise.backends.cpu.gemm.pack import Packing, Weights
from kernelwise.backends.cpu.window import cost, depthwise
from kernelwise.backends.cpu.window.emit import WindowStyle
from kernelwise.backends.cpu.window.emit_sliding import SlidingSizes, scratch_bytes, sliding_kernel
from kernelwise.backends.cpu.window.rotations import pack_diagonals
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example, minimum, pin, typical
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution

_MAX_WIDTH = 11  # of a window, because the loop across it is unrolled
_MOST_ROTATED_SUMS = 14  # More than usual are in flight, because a rotation lengthens each chain.
_COPIED_FROM, _CROWDED_BYTES = 8, 1024


def _group_size(problem: WindowProblem) -> int:
    return pin(problem.detail.inputs) if isinstance(problem.detail, Convolution) else 1


def _choose(problem: WindowProblem, threads: int) -> tuple[WindowStyle, SlidingSizes]:
    (geometry,), channels = depthwise.geometries(problem), depthwise.channels_of(problem)
    deep, down, across = geometry.window_axes
    lanes, size = depthwise.lanes_within(problem, channels), _group_size(problem)
    columns = typical(across.out, depthwise.TYPICAL_EXTENT)
    most = speeds.SUMS_IN_FLIGHT if size == 1 else _MOST_ROTATED_SUMS
    pixels = depthwise.tile_length(columns, across.window + 2, most)  # weights and inputs
    # Groups read each input many times. That pays for a copy, above all if x's pixels share a few
    # sets of L1.
    crowded = example(geometry.strides[0].column) * across.stride % _CROWDED_BYTES == 0
    copies = size >= _COPIED_FROM or (size > 1 and crowded)
    # Threads share out the rows. If those are few they are cut, first by width and then by channel.
    rows = geometry.batch * deep.out * down.out
    cuts = cuts_for(rows, threads, 17)
    box = 1, 1, minimum(across.out, ceil_div(ceil_div(across.out, cuts), pixels) * pixels)
    boxes = Boxes.of(geometry, box)
    style = depthwise.window_style(problem, geometry, box, lanes, pixels, by_width=False)
    shares = cuts_for(boxes.total, threads)
    return style, SlidingSizes(boxes, Panels.of(channels, lanes, shares), size, copies)


def _seconds(problem: WindowProblem) -> float:
    return cost.sliding_seconds(problem, *_choose(problem, 1))


def _supports(problem: WindowProblem) -> object:
    if not (answer := supports_dtypes(problem)):
        return answer
    if not problem.output.size or problem.detail.window_axes[-1].window > _MAX_WIDTH:
        return Unsupported("the result is empty, or the window too wide")
    detail, channels = problem.detail, depthwise.channels_of(problem)
    if isinstance(detail, Convolution) and not (
        detail.inputs == detail.outputs
        and depthwise.lanes_within(problem, channels) % _group_size(problem) == 0
    ):
        return Unsupported("a group's inputs and outputs differ, or do not divide a vector")
    (geometry,), dtype = depthwise.geometries(problem), detail.epilogue.accumulator
    if not geometry.has_contiguous_channels(channels, dtype) or any(geometry.blocks):
        return Unsupported("x does not have adjacent channels of the dtype that is computed in")
    return True


@cpu_kernel(depthwise.OPS, supports=_supports, cost=_seconds)
def simd_sliding(problem: WindowProblem, threads: int) -> Plan:
    style, sizes = _choose(problem, threads)
    units, scratch = sizes.boxes.total * sizes.panels.parts, scratch_bytes(style, sizes.copies)
    seconds = cost.sliding_seconds(problem, style, example(sizes))
    padding = np.full(sizes.panels.channels, style.padding, style.dtype)

    def launch(_: Geometry, places: list[tuple[int, int]]) -> Launch:
        return make_launch(sliding_kernel, style, sizes, places, units, seconds, threads, scratch)

    def pack_groups(weights: Weights, at: int) -> Packing:
        convolution = cast(Problem[Convolution], problem)
        return pack_diagonals(convolution, weights, style.lanes, at, threads)

    pack = pack_groups if sizes.group_size > 1 else depthwise.packer(problem, threads, style.lanes)
    return depthwise.plan_windows(problem, launch, pack, padding)
