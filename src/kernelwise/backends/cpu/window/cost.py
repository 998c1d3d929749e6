"""Predicts how long each window kernel takes on one thread."""

from math import prod
from typing import cast

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.conv.boxes import l2_share
from kernelwise.backends.cpu.conv.geometry import Geometry, WindowProblem
from kernelwise.backends.cpu.window.emit import StencilStyle, WindowSizes, WindowStyle
from kernelwise.backends.cpu.window.emit_sliding import SlidingSizes
from kernelwise.backends.cpu.window.rotations import PACKING_CYCLES
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example
from kernelwise.ops.convolutions import Convolution


def _seconds(problem: WindowProblem, cycles: float) -> float:
    return speeds.roofline(cycles, example(problem.output.nbytes + problem.inputs[0].nbytes))


def stencil_seconds(
    problem: WindowProblem, geometry: Geometry, stencil: StencilStyle, sizes: WindowSizes
) -> float:
    (style, staging, adjacent), (_, height, width) = stencil, sizes.boxes.box
    copying, staged, lanes = staging.copying, staging.nbytes(sizes.boxes.box), style.lanes
    per_row = (
        ceil_div(width, lanes) if style.by_width else width * ceil_div(staging.channels, lanes)
    )
    per_tap = 1.5 if style.op == "max_pool" else 0.9
    per_tap *= 2 * style.windows[2].stride - 1 if style.by_width else 1
    storing = 2 if style.epilogue.arrays[-1].step == 1 else 5 if adjacent else 1.5 * lanes
    reading = 4 if copying.transposed else 2.5 if copying.step == 1 else 1.5 * copying.lanes
    epilogue = speeds.epilogue_cycles(style.epilogue.expr)
    cycles = height * per_row * (staging.taps * per_tap + storing + epilogue)
    copies = staged / style.dtype.itemsize / copying.lanes
    cycles += copies * reading + 15 * geometry.window_axes[1].span(height) + 60
    cycles += staged / 8 * (staged > l2_share(1))  # The staged box overflows the cache.
    return _seconds(problem, cycles * (sizes.boxes.total * sizes.blocks))


def planes_seconds(problem: WindowProblem, style: WindowStyle, sizes: WindowSizes) -> float:
    (deep, down, across), (_, height, width) = style.windows, sizes.boxes.box
    arithmetic = style.vectors * down.size * (1.2 if style.op == "max_pool" else 0.5)
    column = max(1.2 * arithmetic, len(style.inputs_read) * across.stride) + 4
    storing = speeds.epilogue_cycles(style.epilogue.expr)
    storing += 1.5 if style.epilogue.arrays[-1].step == 1 else 2 * style.lanes
    tile = deep.size * across.size * column + style.vectors * storing + 5
    box = ceil_div(height, style.vectors) * (30 + tile * ceil_div(width, style.lanes)) + 40
    return _seconds(problem, box * sizes.channels * sizes.boxes.total)


def sliding_seconds(problem: WindowProblem, style: WindowStyle, sizes: SlidingSizes) -> float:
    (deep, down, across), (*outer, width) = style.windows, sizes.boxes.output_size
    rows, columns, size = deep.size * down.size, len(style.inputs_read), sizes.group_size
    arithmetic = style.vectors * across.size * (1.2 if style.op == "max_pool" else 0.5)
    storing = speeds.epilogue_cycles(style.epilogue.expr)
    storing += 1 if style.epilogue.arrays[-1].step == 1 else 2 * style.lanes
    summing = rows * (max(1.2 * arithmetic, 0.7 * columns) + 1)
    if size > 1:  # Each diagonal waits for the last one's sums.
        row = max(arithmetic, speeds.SUMS_IN_FLIGHT * across.size / 2, (columns + across.size) / 2)
        summing = size * (rows * (row + 1) + speeds.SUMS_IN_FLIGHT / 2)
        summing += 1.5 * rows * columns * sizes.copies
    tile = rows * (6 + columns / 2) + 15 + (summing + style.vectors * storing) * sizes.panels.total
    cycles = sizes.boxes.batch * prod(outer) * ceil_div(width, style.vectors) * tile
    if size > 1 and cast(Convolution, problem.detail).weight is None:
        cycles += PACKING_CYCLES * example(problem.inputs[1].size)
    return _seconds(problem, cycles)
