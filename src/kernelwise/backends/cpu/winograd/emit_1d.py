"""Kernel code for Winograd convolution along one axis, on a channels-last x.

A patch is the inputs that `side` outputs read, all a dilation apart. Patches are numbered so that
the next one along is a dilation further on. A window that is too long for a patch is cut into
segments, `side` taps apart. Each segment then reads the next patch along, so a transformed patch
serves them all, and their products are summed before they are transformed back.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import each_unit, pointers_at, tile_starts
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.common.strided import EpilogueStore
from kernelwise.backends.cpu.conv.emit import Panels
from kernelwise.backends.cpu.conv.emit_indirect import FlatStrides
from kernelwise.backends.cpu.gemm import microkernel
from kernelwise.backends.cpu.gemm.tiles import UNROLL, RegisterTile
from kernelwise.backends.cpu.winograd import transforms
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.runtime.parameters import Dynamic, Number


class LineStyle(NamedTuple):
    points: int  # the inputs in a patch
    side: int  # its outputs
    tile: RegisterTile
    dtype: np.dtype
    lanes: int  # of x's channels
    divisible: bool  # x's channels are a multiple of the microkernel's unrolling
    epilogue: EpilogueStore


class LineSizes(NamedTuple):
    images: Number
    extent: Number
    out: Number
    before: Number
    dilation: Number
    segments: Number
    patches: Number  # in each image
    bands: Number
    band: Number  # patches in a unit of work, a multiple of the tile's rows
    inputs: Number
    panels: Panels
    pitch: Number  # elements from one transformed patch to the next
    inputs_stride: Number  # elements from one point's matrix of inputs to the next
    products_stride: Number  # the same for the products
    x: Dynamic[FlatStrides]
    results: Dynamic[tuple[FlatStrides, ...]]
    prefetched: Number  # cache lines of each array that are prefetched before each tile


def _each_patch(
    style: LineStyle, sizes: LineSizes, first: Value, count: Value
) -> Iterator[tuple[Value, Value]]:
    """Loop over patches, counted from `first`. It gives each one's first output too."""
    k, dilation = first.k, sizes.dilation
    within, start = k.variable(first % dilation), k.variable(first // dilation * dilation)
    for number in k.range(count):
        yield number, start.value * style.side + within.value
        wraps = within.value + 1 == dilation
        start.value += k.where(wraps, dilation, 0)
        within.value = k.where(wraps, 0, within.value + 1)


def _transform_patch(
    style: LineStyle, sizes: LineSizes, x: Pointer, zeros: Pointer, output: Value, to: Pointer
) -> None:
    k, padding = x.k, zeros.address - x.address
    read = [output - sizes.before + sizes.dilation * n for n in range(style.points)]
    offsets = [k.where(at.bits < sizes.extent.bits, at * sizes.x.pixel, padding) for at in read]
    for channel in tile_starts(k, sizes.inputs, style.lanes):
        loaded = [x.plus_bytes(offset).load(channel, style.lanes) for offset in offsets]
        for point, value in enumerate(transforms.transform_inputs(loaded)):
            to.store(sizes.inputs_stride * point + channel, value)


def _store_patch(
    style: LineStyle,
    sizes: LineSizes,
    products: Pointer,
    results: list[Pointer],
    output: Value,
    channel: Value,
) -> None:
    k, tile, across = output.k, style.tile, [each.channel for each in sizes.results]
    for lane in k.range(0, tile.width, tile.lanes):
        places = (sizes.products_stride * point + lane for point in range(style.points))
        loaded = [products.load(at, tile.lanes) for at in places]
        values = transforms.transform_products(loaded, style.points + 1 - style.side)
        start = style.epilogue.advance(results, across, channel + lane)
        for number, value in enumerate(values):
            at = output + sizes.dilation * number
            with k.when(at < sizes.out):
                style.epilogue.store(value, pointers_at(start, [0, 0, at], sizes.results), across)


def line_kernel(k: KernelBuilder, style: LineStyle, sizes: LineSizes) -> None:
    tile, dtype, size = style.tile, style.dtype, style.dtype.itemsize
    results = [access.array(k, 1 + i) for i, access in enumerate(style.epilogue.arrays)]
    x, filters, zeros, inputs = (k.array(i and len(results) + i, dtype) for i in range(4))
    products = inputs + sizes.inputs_stride * style.points
    segment_size = sizes.inputs * tile.width
    panel_size = segment_size * sizes.segments

    def depth_loop(
        a: Pointer, b: Pointer, prefetcher: microkernel.WeightPrefetcher
    ) -> Iterator[microkernel.Operands]:
        for segment in k.range(sizes.segments):
            rows = [a + (segment * sizes.dilation + n) * sizes.pitch for n in range(tile.rows)]
            panel, loop = b + segment * segment_size, (UNROLL, prefetcher, style.divisible)
            yield from microkernel.along_depth(
                rows, size, panel, tile.width * size, sizes.inputs, *loop
            )

    for part, image, band in each_unit(k, [sizes.panels.parts, sizes.images, sizes.bands]):
        first, source = band * sizes.band, x.plus_bytes(image * sizes.x.image)
        count = k.min(sizes.band, sizes.patches - first)
        tiles = (count + (tile.rows - 1)) // tile.rows
        read = tiles * tile.rows + (sizes.segments - 1) * sizes.dilation
        for n, output in _each_patch(style, sizes, first, read):
            _transform_patch(style, sizes, source, zeros, output, inputs + n * sizes.pitch)
        prefetcher = microkernel.WeightPrefetcher(tile, dtype, tiles)
        own, done = pointers_at(results, [image, 0, 0], sizes.results), k.variable(0)
        # The transforms would wait for memory, so the products fetch what they will need.
        ahead = pointers_at(own, [0, 0, first * style.side], sizes.results)
        ahead = [p for p, s in zip(ahead, sizes.results, strict=True) if isinstance(s.pixel, Value)]
        ahead.append(source.plus_bytes((first + read) * style.side * sizes.x.pixel))
        for panel in k.range(*sizes.panels.bounds(part)):
            for point in k.range(style.points):
                b = filters + (panel * style.points + point) * panel_size
                prefetcher.restart(b + panel_size)
                for n in k.range(0, count, tile.rows):
                    for _ in k.range(sizes.prefetched):
                        for array in ahead:
                            array.plus_bytes(done.value).prefetch()
                        done.value += CACHE_LINE
                    a = inputs + (point * sizes.inputs_stride + n * sizes.pitch)
                    loop = depth_loop(a, b, prefetcher)
                    sums = microkernel.multiply_tile(k, tile, dtype, loop, prefetch=True)
                    saved = products + (point * sizes.products_stride + n * tile.width)
                    for row, v in sums:
                        saved.store(row * tile.width + v * tile.lanes, sums[row, v])
            channel = k.min(panel * tile.width, sizes.panels.channels - tile.width)
            for n, output in _each_patch(style, sizes, first, count):
                _store_patch(style, sizes, products + n * tile.width, own, output, channel)
