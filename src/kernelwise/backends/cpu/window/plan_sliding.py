"""The window kernel for a channels-last x: what it supports, its tile, and its launch."""

import numpy as np

from kernelwise.backends.cpu.common.declare import cpu_kernel
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.conv.geometry import Geometry, WindowProblem
from kernelwise.backends.cpu.window import cost, depthwise
from kernelwise.backends.cpu.window.emit import WindowStyle
from kernelwise.backends.cpu.window.emit_sliding import sliding_kernel
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example, minimum, typical
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan

_MAX_WIDTH = 11  # of a window, because the loop across it is unrolled


def _choose(problem: WindowProblem, threads: int) -> tuple[WindowStyle, tuple[int, ...]]:
    """A box is one row of the output, or a part of one."""
    (geometry,) = depthwise.geometries(problem)
    deep, down, across = geometry.window_axes
    lanes = depthwise.lanes_within(problem, depthwise.channels_of(problem))
    columns = typical(across.out, depthwise.TYPICAL_EXTENT)
    pixels = depthwise.tile_length(columns, across.window + 2)  # weights and inputs
    rows = geometry.batch * deep.out * down.out
    cuts = depthwise.cuts_for(rows, 8 * threads + 1, threads)
    box = 1, 1, minimum(across.out, ceil_div(ceil_div(across.out, cuts), pixels) * pixels)
    return depthwise.window_style(problem, geometry, box, lanes, pixels, by_width=False), box


def _seconds(problem: WindowProblem) -> float:
    style, box = _choose(problem, 1)
    return cost.sliding_seconds(problem, style, depthwise.bind_sizes(problem, box))


def _supports(problem: WindowProblem) -> object:
    if not (answer := depthwise.is_depthwise(problem)):
        return answer
    if not problem.output.size or problem.detail.window_axes[-1].window > _MAX_WIDTH:
        return Unsupported("the result is empty, or the window too wide")
    (geometry,), dtype = depthwise.geometries(problem), problem.detail.epilogue.accumulator
    contiguous = geometry.has_contiguous_channels(depthwise.channels_of(problem), dtype)
    if not contiguous or any(geometry.blocks):
        return Unsupported("x does not have adjacent channels of the dtype that is computed in")
    return True


@cpu_kernel(depthwise.OPS, supports=_supports, cost=_seconds)
def simd_sliding(problem: WindowProblem, threads: int) -> Plan:
    style, box = _choose(problem, threads)
    sizes = depthwise.bind_sizes(problem, box)
    units, seconds = sizes.boxes.total, cost.sliding_seconds(problem, style, example(sizes))
    table = style.windows[0].size * style.windows[1].size * len(style.inputs_read) * 8
    padding = np.full(sizes.channels, style.padding, style.dtype)

    def launch(_: Geometry, places: list[tuple[int, int]]) -> Launch:
        return make_launch(sliding_kernel, style, sizes, places, units, seconds, threads, table)

    return depthwise.plan_windows(problem, launch, threads, padding)
