"""Kernel code for convolution with too few output channels to fill vectors.

The register tile is transposed: its rows are output channels, and its vectors run along a row of
pixels. The box is staged with each channel's pixels together.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelwise.backends.cpu.common.loops import each_unit, pointers_at, strided_offset, tile_starts
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.backends.cpu.conv.boxes import Boxes
from kernelwise.backends.cpu.conv.staging import Staging
from kernelwise.backends.cpu.gemm.microkernel import Operands, multiply_tile
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.runtime.parameters import Number


class NarrowStyle(NamedTuple):
    tile: RegisterTile
    staging: Staging
    epilogue: EpilogueStore
    any_width: bool  # The width is symbolic, so a box may be narrower than a tile.

    @property
    def spilled(self) -> int:
        """The elements at the start of scratch through which a tile that is too wide is stored."""
        return self.tile.rows * self.tile.width * self.any_width

    @property
    def overrun(self) -> int:
        """The elements after the staged box that such a tile may read."""
        return self.tile.width * self.staging.windows[2].stride * self.any_width

    def nbytes(self, box: Sequence[int]) -> int:
        spare = (self.spilled + self.overrun) * self.staging.dtype.itemsize
        return self.staging.nbytes(box) + spare


class NarrowSizes(NamedTuple):
    boxes: Boxes
    groups: Number
    outputs: Number  # channels in a group
    panels: Number


def narrow_kernel(k: KernelBuilder, style: NarrowStyle, sizes: NarrowSizes) -> None:
    (tile, staging, epilogue, _), boxes, dtype = style, sizes.boxes, style.staging.dtype
    x = k.array(0, carrier(staging.copying.dtypes[0]))
    results = [access.array(k, 1 + i) for i, access in enumerate(epilogue.arrays)]
    filters, scratch = (k.array(len(results) + i, dtype) for i in (1, 2))
    staged, (_, height, width) = scratch + style.spilled if style.any_width else scratch, boxes.box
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

    def store(total: Value, corners: list[Pointer], row: Index, pixel: Index) -> None:
        places = pointers_at(corners, [row], [[each.channel] for each in boxes.results])
        epilogue.store(total, epilogue.advance(places, across, pixel), across)

    def store_tile(sums: Accumulators, corners: list[Pointer]) -> None:
        for i, v in sums:
            store(sums[i, v], corners, i, v * tile.lanes)

    def store_narrow_box(sums: Accumulators, corners: list[Pointer]) -> None:
        """Stores only the pixels of the box, as vectors if they fill one."""
        for i, v in sums:
            scratch.store(i * tile.width + v * tile.lanes, sums[i, v])
        for lanes, applies in ((tile.lanes, width >= tile.lanes), (1, width < tile.lanes)):
            for row in k.range(k.where(applies, tile.rows, 0)):
                for pixel in tile_starts(k, width, lanes):
                    store(scratch.load(row * tile.width + pixel, lanes), corners, row, pixel)

    if style.any_width:  # Stale bytes may be subnormal numbers, which are slow to multiply.
        end = staged + staging.strides(boxes)[0] * staging.windows[0].span(1)
        for spare in k.range(0, style.overrun, tile.lanes):
            end.store(spare, k.constant(0, dtype, tile.lanes))
    for image, *place, group in each_unit(k, [boxes.batch, *boxes.counts, sizes.groups]):
        plane, top, first = origin = boxes.origin(k, place)
        source = x.plus_bytes(image * boxes.x.image)
        staging.stage(source, group * staging.channels, staged, boxes, origin)
        for row in k.range(height):
            for left in tile_starts(
                k, k.max(width, tile.width) if style.any_width else width, tile.width
            ):
                corner = staged + strided_offset(k, [row, left], staging.window_strides(boxes))
                for panel in k.range(sizes.panels):
                    loop = depth_loop(corner, filters + (group * sizes.panels + panel) * panel_size)
                    sums = multiply_tile(k, tile, dtype, loop, load_pixels)
                    channel = k.min(panel * tile.rows, sizes.outputs - tile.rows)
                    at = [image, group * sizes.outputs + channel, plane, top + row, first + left]
                    corners = pointers_at(results, at, boxes.results)
                    if not style.any_width:
                        store_tile(sums, corners)
                        continue
                    with k.when(width >= tile.width):
                        store_tile(sums, corners)
                    with k.when(width < tile.width):
                        store_narrow_box(sums, corners)
