"""Winograd's convolution for 3×3 windows with constant weights. docs/layouts.md has its error."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, generated_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.conv import boxes
from kernelwise.backends.cpu.conv.boxes import Boxes, Image, Staging, padded_pitch
from kernelwise.backends.cpu.conv.phases import Phase
from kernelwise.backends.cpu.conv.plan import plan_phases, storing_cycles
from kernelwise.backends.cpu.gemm import microkernel
from kernelwise.backends.cpu.gemm.microkernel import VECTOR_COUNTS
from kernelwise.backends.cpu.winograd.emit import (
    WeightSizes,
    WeightStyle,
    WinogradSizes,
    WinogradStyle,
    weight_kernel,
    winograd_kernel,
)
from kernelwise.backends.cpu.winograd.transforms import RADII
from kernelwise.core import settings
from kernelwise.core.arrays.integers import ceil_div, power_of_two_within
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.system import hardware
from kernelwise.ops.convolutions import Convolution
from kernelwise.runtime.parameters import Static

_LEAST_CHANNELS = 8  # below which the transforms cost more than they save
_MAX_WEIGHT_BYTES = 24 << 20  # beyond this, the larger side gains little over the smaller
_LEAST_BAND = 28  # patches, over which fetching all the weights is paid off


def _layout(
    detail: Convolution, image: Image, side: int, threads: int
) -> tuple[WinogradStyle, WinogradSizes]:
    dtype, isa, positions = detail.epilogue.accumulator, target().isa, (side + 2) ** 2
    extents, outs, _, _, _, befores, afters = zip(*image.slides, strict=True)
    counts = (outs[0], ceil_div(outs[1], side), ceil_div(outs[2], side))
    room = boxes.channel_room(detail.inputs, image)
    patches, pitch = image.batch * prod(counts), padded_pitch(room, 1)
    roomy = max(_LEAST_BAND, hardware.host().l2_bytes // 3 // (positions * pitch * dtype.itemsize))
    # Threads share out the patches, or the filters if the patches are too few to pay for them all.
    bands = ceil_div(patches, roomy)
    if patches >= threads * _LEAST_BAND // 2:
        bands = ceil_div(bands, threads) * threads
    band, most_lanes = ceil_div(patches, bands), image.lanes_within_blocks(detail.outputs)
    # The weights are packed for the tile's width, which must not depend on the image's size.
    tiles = [
        microkernel.tile_within(isa, dtype, vectors, 1 << 10, detail.outputs, most_lanes)
        for vectors in VECTOR_COUNTS
    ]
    vectors = min(tiles, key=lambda tile: tile.cycles(24, detail.outputs)).vectors
    tile = microkernel.tile_within(isa, dtype, vectors, band, detail.outputs, most_lanes)
    band = ceil_div(band, tile.rows) * tile.rows
    lanes = min(isa.vector_bytes // dtype.itemsize, power_of_two_within(detail.inputs))
    staging = Staging.of(
        image,
        (detail.dtype, dtype),
        detail.inputs,
        padded_pitch(room, dtype.itemsize),
        lanes,
    )
    direct = image.has_contiguous_channels(detail.inputs, dtype)
    style = WinogradStyle(
        side, tile, staging, direct, lanes, pitch, image.ending(detail.epilogue.expr)
    )
    panels, bands = ceil_div(detail.outputs, tile.width), ceil_div(patches, band)
    part = ceil_div(panels, 1 if bands >= threads else threads)
    box = (Static(1), Static(side), Static(side))
    return style, WinogradSizes(
        Boxes(image.batch, extents, outs, befores, afters, box, counts, image.fixed_strides),
        patches,
        bands,
        band,
        boxes.input_channels(detail.inputs, image),
        detail.outputs,
        panels,
        ceil_div(panels, part),
        part,
        _odd_lines(band * pitch, dtype.itemsize),
        _odd_lines(band * tile.width, dtype.itemsize),
    )


def _odd_lines(elements: int, itemsize: int) -> int:
    """A patch's positions are used together, so they must not share their cache sets."""
    return (ceil_div(elements * itemsize, 64) | 1) * 64 // itemsize


def _seconds(problem: Problem, side: int) -> float:
    detail: Convolution = problem.detail
    style, sizes = _layout(detail, boxes.image_of(problem), side, 1)
    tile, positions, copying = style.tile, style.span**2, style.staging.copying
    tiles = ceil_div(sizes.patches, tile.rows) * sizes.panels
    cycles = positions * (tile.cycles(sizes.patches, detail.outputs) * detail.inputs + 20 * tiles)
    reading = 0.5 if style.direct else 2 if copying.step == 1 else 6 if copying.transposed else 12
    cycles += sizes.patches * (
        150 + ceil_div(detail.inputs, style.lanes) * positions * (4 + reading)
    )
    storing = side**2 * storing_cycles(tile._replace(rows=1), style.ending, False)
    cycles += sizes.patches * sizes.panels * (50 + tile.vectors * positions * 2.5 + 2 * storing)
    weights = positions * detail.inputs * detail.outputs * detail.epilogue.accumulator.itemsize
    return speeds.streaming(cycles, weights)


def _fits(problem: Problem, side: int) -> object:
    if not (answer := generated_dtypes(problem)):
        return answer
    detail: Convolution = problem.detail
    windows = [(s.window, s.stride, s.dilation) for s in detail.slides]
    if (
        windows[-2:] != [(3, 1, 1)] * 2
        or windows[:-2] not in ([], [(1, 1, 1)])
        or detail.groups > 1
    ):
        return Unsupported("it takes 3×3 windows with no stride, dilation or groups")
    if min(detail.inputs, detail.outputs) < _LEAST_CHANNELS or not problem.output.size:
        return Unsupported(f"it needs {_LEAST_CHANNELS} channels on each side, and a result")
    if detail.weight is None:
        return Unsupported("the weight is not a constant of a graph")
    packed = (side + 2) ** 2 * detail.inputs * detail.outputs * detail.epilogue.accumulator.itemsize
    if side > min(RADII) and packed > _MAX_WEIGHT_BYTES:
        return Unsupported("its weights would take too much memory")
    return not settings.current().validate or Unsupported(
        "validate holds conv to the direct sum's bound"
    )


@cpu_kernel(("conv",), supports=_fits, cost=_seconds, candidates=[{"side": side} for side in RADII])
def simd_winograd(problem: Problem, threads: int, side: int) -> Plan:
    detail, weight = problem.detail, problem.inputs[1]
    dtype, image = detail.epilogue.accumulator, boxes.image_of(problem)
    style, sizes = _layout(detail, image, side, threads)
    positions = style.span**2

    def make(_: Phase, packed: tuple[int, int]) -> tuple[Launch, Sequence[Launch], int]:
        spare = positions * max(style.staging.pitch, style.tile.lanes) + boxes.SLACK
        scratch = (positions * (sizes.matrix + sizes.products) + spare) * dtype.itemsize
        units, places = sizes.parts * sizes.bands, [*image.places, packed]
        shared = style._replace(staging=style.staging.shared())
        launch = make_launch(
            winograd_kernel, shared, sizes, places, units, _seconds(problem, side), threads, scratch
        )
        size = sizes.panels * positions * detail.inputs * style.tile.width * dtype.itemsize
        packing = make_launch(
            weight_kernel,
            WeightStyle(side, style.tile._replace(rows=1), (weight.dtype, detail.dtype, dtype)),
            WeightSizes(detail.outputs, detail.inputs, (*weight.strides[:2], *weight.strides[-2:])),
            [(0, 0), (1, packed[1])],
            sizes.panels,
            speeds.roofline(size / 2, size),
            threads,
        )
        return launch, [packing], size

    return plan_phases(problem, make)
