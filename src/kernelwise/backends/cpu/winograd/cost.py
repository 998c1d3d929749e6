"""Predicts how long Winograd convolution takes on one thread."""

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.conv.cost import store_cycles
from kernelwise.backends.cpu.winograd.emit import WinogradSizes, WinogradStyle
from kernelwise.backends.cpu.winograd.emit_1d import LineSizes, LineStyle
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.ops.convolutions import Convolution


def winograd_seconds(detail: Convolution, style: WinogradStyle, sizes: WinogradSizes) -> float:
    tile, positions, copying = style.tile, style.span**2, style.staging.copying
    patches, panels = sizes.patches, sizes.panels.total
    tiles = ceil_div(patches, tile.rows) * panels
    cycles = positions * (tile.cycles(patches, detail.outputs) * detail.inputs + 20 * tiles)
    reading = 0.5 if style.in_place else 2 if copying.step == 1 else 6 if copying.transposed else 12
    cycles += patches * (150 + ceil_div(detail.inputs, style.lanes) * positions * (4 + reading))
    storing = style.side**2 * store_cycles(tile._replace(rows=1), style.epilogue)
    cycles += patches * panels * (50 + tile.vectors * positions * 2.5 + 2 * storing)
    weights = positions * detail.inputs * detail.outputs * detail.epilogue.accumulator.itemsize
    return speeds.roofline_from_memory(cycles, weights)


def line_seconds(style: LineStyle, sizes: LineSizes) -> float:
    tile, points, panels, outputs = (
        style.tile,
        style.points,
        sizes.panels.total,
        sizes.panels.channels,
    )
    patches, depth = sizes.patches, sizes.segments * sizes.inputs
    tiles = ceil_div(patches, tile.rows) * panels
    cycles = points * (tile.cycles(patches, outputs) * depth + 20 * tiles)
    transformed = patches + sizes.bands * (sizes.segments - 1) * sizes.dilation
    cycles += transformed * points * (3 + ceil_div(sizes.inputs, style.lanes) * (1 + points / 4))
    storing = style.side * store_cycles(tile._replace(rows=1), style.epilogue)
    cycles += patches * panels * (20 + tile.vectors * points * (1 + style.side / 4) + 2 * storing)
    weights = points * depth * outputs * style.dtype.itemsize
    return speeds.roofline_from_memory(cycles * sizes.images, weights)
