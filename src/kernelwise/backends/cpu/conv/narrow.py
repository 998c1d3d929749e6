"""Convolution into too few channels to fill vectors.

The register tile is turned: its rows are output channels, and its vectors run along a row of
pixels, in a box that is staged with each channel's pixels together.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, generated_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.loops import each_unit, moved, offset, overlapping
from kernelwise.backends.cpu.common.strided import Access, Ending
from kernelwise.backends.cpu.conv import boxes as staging
from kernelwise.backends.cpu.conv.boxes import Boxes, Staging
from kernelwise.backends.cpu.conv.phases import Phase, phases
from kernelwise.backends.cpu.conv.plan import (
    OPS,
    packing_cycles,
    plan_phases,
    storing_cycles,
    weight_reader,
)
from kernelwise.backends.cpu.gemm import microkernel, pack
from kernelwise.backends.cpu.gemm.microkernel import VECTOR_COUNTS, RegisterTile, multiply_step
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.values import Pointer
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.runtime.parameters import Number

_WIDE = 192  # pixels, from which one tile serves every width


class _Style(NamedTuple):
    tile: RegisterTile
    staging: Staging
    ending: Ending

    @property
    def taps(self) -> int:
        return prod(window.size for window in self.staging.windows)

    @property
    def inputs(self) -> Access:
        dtype = self.staging.copying.dtypes[-1]
        return Access.of(dtype, self.staging.windows[2].stride * dtype.itemsize)


class _Sizes(NamedTuple):
    boxes: Boxes
    groups: Number
    outputs: Number  # channels in a group
    panels: Number


def _convolve_tile(style: _Style, boxes: Boxes, corner: Pointer, panel: Pointer) -> Accumulators:
    k, tile, stager = panel.k, style.tile, style.staging
    stride = stager.windows[2].stride * panel.dtype.itemsize
    sums = k.accumulators(tile.rows, tile.vectors, panel.dtype, tile.lanes)
    for channel in k.range(stager.channels):
        start = corner + channel * stager.channel_step(boxes)
        for tap, distance in stager.taps(k, boxes, tile.rows * tile.vectors):
            line = panel + (channel * style.taps + tap) * tile.rows
            vectors = [
                style.inputs.load((start + distance).plus_bytes(at * stride), stride, tile.lanes)
                for at in range(0, tile.width, tile.lanes)
            ]
            multiply_step(k, sums, [line + row for row in range(tile.rows)], vectors)
    return sums


def _kernel(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    tile, stager, boxes, ending = style.tile, style.staging, sizes.boxes, style.ending
    x = k.array(0, carrier(stager.copying.dtypes[0]))
    results = [access.array(k, 1 + i) for i, access in enumerate(ending.arrays)]
    filters, staged = (k.array(len(results) + i, style.inputs.dtype) for i in (1, 2))
    x_strides, *strides = boxes.strides
    lane_strides, panel_size = [s[4] for s in strides], stager.channels * style.taps * tile.rows

    for image, *place, group in each_unit(k, [boxes.batch, *boxes.counts, sizes.groups]):
        plane, top, first = origin = boxes.origin(k, place)
        source = x.plus_bytes(image * x_strides[0])
        stager.stage(source, group * stager.channels, staged, boxes, origin)
        for row in k.range(boxes.box[1]):
            for left in overlapping(k, boxes.box[2], tile.width):
                corner = staged + offset(k, [row, left], stager.output_steps(boxes))
                for panel in k.range(sizes.panels):
                    line = filters + (group * sizes.panels + panel) * panel_size
                    sums = _convolve_tile(style, boxes, corner, line)
                    channel = k.min(panel * tile.rows, sizes.outputs - tile.rows)
                    at = [image, group * sizes.outputs + channel, plane, top + row, first + left]
                    corners = moved(results, at, strides)
                    for i, v in sums:
                        places = moved(corners, [i], [s[1:2] for s in strides])
                        places = ending.advanced(places, lane_strides, v * tile.lanes)
                        ending.store(sums[i, v], places, lane_strides)


def _layout(detail: Convolution, phase: Phase, threads: int) -> tuple[_Style, _Sizes, int]:
    image, dtype, isa = phase.image, detail.epilogue.accumulator, target().isa
    lanes, pitch = isa.vector_bytes // dtype.itemsize, max(1, detail.inputs)
    wanted = 1 if detail.groups >= 4 * threads else threads
    boxes, staged = staging.boxes_of(
        image, pitch * dtype.itemsize, staging.staging_room(3), wanted, VECTOR_COUNTS[-1] * lanes
    )
    width = min(boxes.box[2], _WIDE)
    tiles = (
        microkernel.tile_within(isa, dtype, vectors, detail.outputs, width)
        for vectors in VECTOR_COUNTS
    )
    tile = min(tiles, key=lambda tile: tile.cycles(detail.outputs, width))
    stager = Staging.of(image, (detail.dtype, dtype), detail.inputs, pitch, lanes, planar=True)
    return (
        _Style(tile, stager, image.ending(detail.epilogue.expr, along_width=True)),
        _Sizes(boxes, detail.groups, detail.outputs, ceil_div(detail.outputs, tile.rows)),
        staged + staging.SLACK * dtype.itemsize,
    )


def _phase_seconds(detail: Convolution, phase: Phase) -> float:
    style, (boxes, groups, _, panels), staged = _layout(detail, phase, 1)
    tile, copying, (_, height, width) = style.tile, style.staging.copying, boxes.box
    step = style.inputs.step
    loads = tile.vectors * (1 if step == 1 else 2 * step if step else 1.5 * tile.lanes)
    summing = max(tile.cycles(tile.rows, 1), loads + tile.rows / 2) * detail.inputs * style.taps
    storing = 15 + storing_cycles(tile, style.ending)
    cycles = height * ceil_div(width, tile.width) * panels * (summing + storing)
    reading = 2 if copying.step == 1 else 3.5 if copying.transposed or copying.step else 12
    cycles += staged / style.inputs.dtype.itemsize / copying.lanes * reading
    cycles += 15 * detail.inputs * style.staging.windows[1].span(height) + 100
    packing = packing_cycles(detail, detail.inputs * style.taps)
    return speeds.roofline(groups * (cycles * boxes.batch * prod(boxes.counts) + packing), 0)


def _seconds(problem: Problem) -> float:
    return sum(_phase_seconds(problem.detail, phase) for phase in phases(problem))


def _fits(problem: Problem) -> object:
    if not (answer := generated_dtypes(problem)):
        return answer
    detail: Convolution = problem.detail
    if detail.outputs * detail.epilogue.accumulator.itemsize >= 2 * target().isa.vector_bytes:
        return Unsupported("a group's channels fill two vectors")
    if detail.inputs == detail.outputs == 1:
        return Unsupported("it is depthwise")
    plain = problem.output.size and not detail.roles.block
    return plain or Unsupported("the result is empty, or its channels are in blocks")


@cpu_kernel(OPS, supports=_fits, cost=_seconds)
def simd_narrow(problem: Problem, threads: int) -> Plan:
    def make(phase: Phase, packed: tuple[int, int]) -> tuple[Launch, Sequence[Launch], int]:
        style, sizes, scratch = _layout(problem.detail, phase, threads)
        units = sizes.groups * phase.image.batch * prod(sizes.boxes.counts)
        seconds, places = _phase_seconds(problem.detail, phase), [*phase.image.places, packed]
        launch = make_launch(_kernel, style, sizes, places, units, seconds, threads, scratch)
        read = weight_reader(problem)
        return launch, *pack.packing(read, *phase[1:], style.tile.rows, packed[1], threads)

    return plan_phases(problem, make)
