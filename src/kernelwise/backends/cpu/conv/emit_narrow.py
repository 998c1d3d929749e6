"""Kernel code for convolution with too few output channels to fill vectors.

The register tile is transposed: its rows are output channels, and its vectors run along a row of
pixels. The box is staged with each channel's pixels together.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kernelwise.backends.cpu.common.loops import each_unit, pointers_at, strided_offset, tile_starts
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.backends.cpu.conv.boxes import Boxes
from kernelwise.backends.cpu.conv.staging import Staging
from kernelwise.backends.cpu.gemm.microkernel import Operands, multiply_tile
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.runtime.parameters import Number


class NarrowStyle(NamedTuple):
    tile: RegisterTile
    staging: Staging
    epilogue: EpilogueStore


class NarrowSizes(NamedTuple):
    boxes: Boxes
    groups: Number
    outputs: Number  # channels in a group
    panels: Number


def narrow_kernel(k: KernelBuilder, style: NarrowStyle, sizes: NarrowSizes) -> None:
    (tile, staging, epilogue), boxes, dtype = style, sizes.boxes, style.staging.dtype
    x = k.array(0, carrier(staging.copying.dtypes[0]))
    results = [access.array(k, 1 + i) for i, access in enumerate(epilogue.arrays)]
    filters, staged = (k.array(len(results) + i, dtype) for i in (1, 2))
    across = [each.column for each in boxes.results]
    panel_size = staging.channels * staging.taps * tile.rows

    def depth_loop(corner: Pointer, panel: Pointer) -> Iterator[Operands]:
        for channel in k.range(staging.channels):
            start = corner + channel * staging.channel_stride(boxes)
            for tap, distance in staging.each_tap(k, boxes, tile.rows * tile.vectors):
                weights = panel + (channel * staging.taps + tap) * tile.rows
                yield [weights + row for row in range(tile.rows)], start + distance

    def load_pixels(first: Pointer) -> list[Value]:
        stride = staging.windows[2].stride * dtype.itemsize
        starts = (first.plus_bytes(at * stride) for at in range(0, tile.width, tile.lanes))
        return [VectorAccess.of(dtype, stride).load(start, stride, tile.lanes) for start in starts]

    for image, *place, group in each_unit(k, [boxes.batch, *boxes.counts, sizes.groups]):
        plane, top, first = origin = boxes.origin(k, place)
        source = x.plus_bytes(image * boxes.x.image)
        staging.stage(source, group * staging.channels, staged, boxes, origin)
        for row in k.range(boxes.box[1]):
            for left in tile_starts(k, boxes.box[2], tile.width):
                corner = staged + strided_offset(k, [row, left], staging.window_strides(boxes))
                for panel in k.range(sizes.panels):
                    loop = depth_loop(corner, filters + (group * sizes.panels + panel) * panel_size)
                    sums = multiply_tile(k, tile, dtype, loop, load_pixels)
                    channel = k.min(panel * tile.rows, sizes.outputs - tile.rows)
                    at = [image, group * sizes.outputs + channel, plane, top + row, first + left]
                    corners = pointers_at(results, at, boxes.results)
                    for i, v in sums:
                        places = pointers_at(
                            corners, [i], [[each.channel] for each in boxes.results]
                        )
                        places = epilogue.advance(places, across, v * tile.lanes)
                        epilogue.store(sums[i, v], places, across)
