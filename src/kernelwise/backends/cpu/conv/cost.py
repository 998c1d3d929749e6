"""Predicts how long each convolution kernel takes over one phase, on one thread."""

from math import prod

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.backends.cpu.conv.emit import DirectSizes, DirectStyle
from kernelwise.backends.cpu.conv.emit_indirect import IndirectSizes, IndirectStyle
from kernelwise.backends.cpu.conv.emit_narrow import NarrowSizes, NarrowStyle
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.ops.convolutions import Convolution

_TILE_CYCLES = 45  # for the direct kernel to find a tile's pixels and store it
_SLICE_CYCLES = 12  # to fetch one group's part of a pixel, which no prefetcher foresees
_STALL_CYCLES = 0.06  # for each byte of a model's weights that is not prefetched


def store_cycles(tile: RegisterTile, epilogue: EpilogueStore, transposes: bool = False) -> float:
    """For a tile's epilogue. Strided vectors are stored lane by lane, unless it `transposes`."""
    *reads, write = (access.step in (0, 1) for access in epilogue.arrays)
    moves = reads.count(False) * tile.lanes + (1 if write else 5 if transposes else 2 * tile.lanes)
    return tile.rows * tile.width // tile.run * (moves + speeds.epilogue_cycles(epilogue.expr))


def _packing_cycles(detail: Convolution, depth: int, in_scratch: bool = False) -> float:
    """For a group's weights, on each call."""
    each = 0 if detail.weight is not None else 0.5 if in_scratch else 0.65
    return each * depth * detail.outputs


def _l2_wait(tile: RegisterTile) -> float:
    """Each tile reads its panel from L2, and one of few rows waits: 4×3 was 5% behind 6×2."""
    return 1 + 0.6 * max(0, 1 / tile.rows - 1 / 6)


def direct_seconds(detail: Convolution, style: DirectStyle, sizes: DirectSizes) -> float:
    tile, staging, copying = style.tile, style.staging, style.staging.copying
    pixels, depth = prod(sizes.boxes.box), detail.inputs * staging.taps
    staged, itemsize = ceil_div(staging.nbytes(sizes.boxes.box), 64) * 64, staging.dtype.itemsize
    storing = _TILE_CYCLES + store_cycles(tile, style.epilogue, style.adjacent)
    cycles = tile.cycles(pixels, detail.outputs, style.tail, _l2_wait(tile)) * depth
    cycles += tile.tiles_down(pixels) * sizes.panels.total * storing
    cycles *= speeds.l2_overflow_penalty(depth * tile.width * itemsize + staged / 2)
    reading = 4 if copying.transposed else 2 if copying.step is not None else 1.5 * copying.lanes
    cycles += staged / 4 * reading / copying.lanes + 100
    cycles += _SLICE_CYCLES * (detail.groups > 1) * staged / (staging.pitch * itemsize)
    packing = _packing_cycles(detail, depth, in_scratch=bool(style.packing))
    if detail.weight is not None:
        packing += _STALL_CYCLES * depth * detail.outputs * itemsize
    return speeds.roofline(detail.groups * (cycles * sizes.boxes.total + packing), 0)


def indirect_seconds(detail: Convolution, style: IndirectStyle, sizes: IndirectSizes) -> float:
    tile, depth, panels = style.tile, detail.depth, sizes.panels.total
    tiles, taps = tile.tiles_down(sizes.pixels), depth // detail.inputs
    cycles = tile.cycles(sizes.pixels, detail.outputs, style.tail, _l2_wait(tile)) * depth
    if style.dots:
        lanes, sums = target().isa.vector_bytes // style.dtype.itemsize, tile.rows * tile.lanes
        step = max(sums, speeds.SUMS_IN_FLIGHT, 1.5 * (tile.rows + tile.lanes)) / 2 + 1
        steps = ceil_div(detail.inputs, lanes) + bool(detail.inputs % lanes) / 2
        cycles = tiles * panels * (taps * steps * step + 2 * sums + 3 * tile.rows)
    cycles *= speeds.l2_overflow_penalty(depth * tile.width * style.dtype.itemsize)
    cycles += tiles * panels * (8 + 5 * taps + store_cycles(tile, style.epilogue))
    if style.windows:
        cycles += tiles * ceil_div(panels, sizes.resident) * (40 + 8 * style.table_pitch + 4 * taps)
    packing = _packing_cycles(detail, depth)
    return speeds.roofline(detail.groups * (cycles * sizes.images + packing), 0)


def narrow_seconds(detail: Convolution, style: NarrowStyle, sizes: NarrowSizes) -> float:
    (tile, staging, epilogue, _), (_, height, width) = style, sizes.boxes.box
    copying, dtype = staging.copying, staging.dtype
    stride = VectorAccess.of(dtype, staging.windows[2].stride * dtype.itemsize).step
    loads = tile.vectors * (1 if stride == 1 else 2 * stride if stride else 1.5 * tile.lanes)
    summing = max(tile.cycles(tile.rows, 1), loads + tile.rows / 2) * detail.inputs * staging.taps
    storing = 15 + store_cycles(tile, epilogue)
    cycles = height * ceil_div(width, tile.width) * sizes.panels * (summing + storing)
    reading = 2 if copying.step == 1 else 3.5 if copying.transposed or copying.step else 12
    cycles += staging.nbytes(sizes.boxes.box) / dtype.itemsize / copying.lanes * reading
    cycles += 15 * detail.inputs * staging.windows[1].span(height) + 100
    packing = _packing_cycles(detail, detail.inputs * staging.taps)
    return speeds.roofline(detail.groups * (cycles * sizes.boxes.total + packing), 0)
