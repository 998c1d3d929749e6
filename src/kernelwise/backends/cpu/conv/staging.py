"""Kernel code that stages a box: it copies the inputs that the box's windows read into scratch.

The copy is padded and converted, and normally has its channels last, so the loops that follow know
nothing of edges, strides or dtypes. Unlike im2col, it holds each input of a box only once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import nested_loops, strided_offset
from kernelwise.backends.cpu.common.strided import ChannelBlock, Packer, VectorAccess
from kernelwise.backends.cpu.conv.boxes import Boxes
from kernelwise.backends.cpu.conv.geometry import Geometry, Window
from kernelwise.backends.cpu.gemm.tiles import MANY_ACCUMULATORS, UNROLL
from kernelwise.codegen.language.values import Builder, Index, Pointer, Value
from kernelwise.core.arrays.integers import ceil_div, floor_power_of_two
from kernelwise.core.arrays.sizes import same
from kernelwise.runtime.parameters import Static

_MAX_UNROLLED_TAPS = 9
_MAX_UNROLLED_FMAS = 72  # for a tile of many accumulators; with 120, LLVM still spilled
_MAX_STATIC_CHANNELS = 64  # Up to here, a loop over channels gains from a compiled-in length.
SLACK = 64  # elements after the staged box, which the last vector of padding may overwrite


class Staging(NamedTuple):
    """`channels` of each pixel are staged, with `pitch` elements from one pixel to the next."""

    windows: tuple[Window, ...]
    channels: Any  # In a kernel's code it may be a run-time value.
    pitch: int
    copying: Packer
    padding: Any
    block: ChannelBlock | None = None
    planar: bool = False  # A staged row holds all the pixels of one channel, then of the next.
    dense: bool = False  # A row's pixels follow each other without gaps, both in x and staged.

    @staticmethod
    def of(
        geometry: Geometry,
        dtypes: tuple[np.dtype, ...],
        channels: int,
        pitch: int,
        lanes: int,
        padding: Any = 0,
        planar: bool = False,
    ) -> Staging:
        """x is cast through `dtypes`. The first channel staged must be a multiple of `run`."""
        block, casts = geometry.blocks[0], (geometry.dtypes[0], *dtypes)
        per_channel, per_pixel = geometry.strides[0].channel, geometry.strides[0].column
        run = gcd(channels, block.size) if block else channels
        dense = not (block or planar) and 1 < pitch == channels
        dense = dense and same(per_pixel, pitch * per_channel)
        per_channel = block.stride if block else per_channel
        if dense:
            copying = Packer.of(casts, 0, per_channel, lanes)
        elif pitch == 1 or planar:
            copying = Packer.of(casts, per_channel * (run > 1), per_pixel, lanes)
        else:
            lanes = min(lanes, floor_power_of_two(run))
            copying = Packer.of(casts, per_pixel, per_channel, lanes)
        return Staging(geometry.windows, channels, pitch, copying, padding, block, planar, dense)

    @property
    def dtype(self) -> np.dtype:
        return self.copying.dtypes[-1]

    @property
    def taps(self) -> int:
        return prod(window.size for window in self.windows)

    @property
    def run(self) -> Any:
        """How many channels are evenly spaced in x."""
        return gcd(self.channels, self.block.size) if self.block else self.channels

    def nbytes(self, box: Sequence[int]) -> int:
        """The scratch that a box takes, with its slack."""
        pixels: int = prod(map(Window.span, self.windows, box))
        return (pixels * self.pitch + SLACK) * self.dtype.itemsize

    def strides(self, boxes: Boxes) -> list[Any]:
        """The elements from one staged plane, row and pixel to the next."""
        row = self.windows[2].span(boxes.box[2]) * self.pitch
        return [row * self.windows[1].span(boxes.box[1]), row, 1 if self.planar else self.pitch]

    def channel_stride(self, boxes: Boxes) -> Any:
        return self.windows[2].span(boxes.box[2]) if self.planar else 1

    def window_strides(self, boxes: Boxes) -> list[Any]:
        """The elements from one output's window to the next one's, down and across."""
        pairs = zip(self.strides(boxes), self.windows, strict=True)
        return [stride * window.stride for stride, window in pairs][1:]

    def stage(
        self, x: Pointer, channel: Value, staged: Pointer, boxes: Boxes, origin: Sequence[Value]
    ) -> None:
        """`x` points at the box's image, and `channel` is the first to stage."""
        k = x.k
        lengths, strides = list(map(Window.run, self.windows, boxes.box)), self.strides(boxes)
        for runs in nested_loops(k, [window.runs for window in self.windows]):
            axes = zip(origin, self.windows, runs, boxes.pad_before, strict=True)
            firsts = [at * w.stride + run * w.dilation - before for at, w, run, before in axes]
            skipped = [run * length for run, length in zip(runs, lengths, strict=True)]
            corner = staged + strided_offset(k, skipped, strides)
            for plane, row in nested_loops(k, lengths[:2]):
                line = corner + strided_offset(k, [plane, row], strides[:2])
                place = [firsts[0] + plane, firsts[1] + row, firsts[2]]
                self._stage_row(x, channel, line, boxes, place, lengths[2])

    def _stage_row(
        self, x: Pointer, channel: Value, line: Pointer, boxes: Boxes, at: list[Value], count: Value
    ) -> None:
        k, (plane, row, first), (planes, rows, columns) = x.k, at, boxes.input_size
        inside = (plane.bits < planes.bits) & (row.bits < rows.bits)
        left = k.where(inside, k.min(k.max(-first, 0), count), count)
        right = k.max(k.min(columns - first, count), left)
        source = x.plus_bytes(strided_offset(k, [plane, row, first + left], boxes.x.spatial))
        pitch = 1 if self.planar else self.pitch
        for part in k.range(self.channels if self.planar else 1):
            own = line + part * self.channel_stride(boxes)
            self._pad(k, own, left * pitch)
            self._pad(k, own + right * pitch, (count - right) * pitch)
        self._copy_pixels(source, channel, line + left * pitch, boxes, right - left)

    def _copy_pixels(
        self, source: Pointer, channel: Value, start: Pointer, boxes: Boxes, count: Value
    ) -> None:
        k, per_channel, per_pixel = source.k, boxes.x.channel, boxes.x.column
        along, apart = VectorAccess(source.dtype, None, self.block), self.channel_stride(boxes)
        within = self.block.stride if self.block else per_channel
        for done in k.range(0, self.channels, max(1, self.run)) if self.block else [k.index(0)]:
            run, place = along.advance(source, per_channel, channel + done), start + done * apart
            if self.dense:
                self._copy_rows(run, (0, within), place, 0, 1, count * self.channels)
            elif self.planar or self.pitch == 1:
                self._copy_rows(run, (within, per_pixel), place, apart, self.run, count)
            else:
                self.copying.copy(run, (per_pixel, within), place, self.pitch, count, self.run)

    def _pad(self, k: Builder, line: Pointer, elements: Value) -> None:
        """A whole vector may overwrite what is staged next, but not another tap's finished run."""
        lanes = 1 if any(window.sparse for window in self.windows) else k.lanes(line.dtype)
        for at in k.range(0, elements, lanes):
            line.store(at, k.constant(self.padding, line.dtype, lanes))

    def _copy_rows(
        self,
        source: Pointer,
        strides: tuple[Index, Index],
        line: Pointer,
        pitch: Index,
        rows: int,
        count: Value,
    ) -> None:
        """Copies with vectors along the rows if those are long enough, and else by elements."""
        k, whole = source.k, count >= self.copying.lanes
        single = self.copying._replace(lanes=1, transposed=False)
        for copying, applies in ((self.copying, whole), (single, ~whole)):
            with k.when(applies):
                copying.copy(source, strides, line, pitch, k.index(rows), count)

    def each_tap(self, k: Builder, boxes: Boxes, sums: int) -> Iterator[tuple[Value, Value]]:
        """Loop over a window, for a tile of `sums`. Gives each tap's number and staged offset."""
        sizes = [window.size for window in self.windows]
        unrolled = _MAX_UNROLLED_TAPS if sums < MANY_ACCUMULATORS else _MAX_UNROLLED_FMAS // sums
        looped = next(n for n in range(4) if prod(sizes[n:]) <= unrolled)
        axes = zip(self.strides(boxes), self.windows, boxes.box, strict=True)
        strides = [stride * (w.run(size) if w.sparse else w.dilation) for stride, w, size in axes]
        numbering = [prod(sizes[n + 1 :]) for n in range(3)]
        for outer in nested_loops(k, sizes[:looped]):
            for inner in np.ndindex(*sizes[looped:]):
                yield (
                    strided_offset(k, [*outer, *inner], numbering),
                    strided_offset(k, [*outer, *inner], strides),
                )


def padded_pitch(channels: int, itemsize: int) -> int:
    """Adds a cache line if pixels would be a multiple of 256 bytes apart, and share few sets."""
    return channels + 64 // itemsize if channels * itemsize % 256 == 0 else channels


def channel_parameter(channels: int, geometry: Geometry) -> int | Static:
    """A large count of input channels is a run-time value, so that a model's layers share code."""
    many = channels > _MAX_STATIC_CHANNELS and channels % UNROLL == 0 and not geometry.blocks[0]
    return channels if many else Static(channels)


def channel_capacity(channels: int, geometry: Geometry) -> int:
    """A staged pixel's room is compiled in, so a run-time count is rounded up to 2ⁿ or 3·2ⁿ."""
    if isinstance(channel_parameter(channels, geometry), Static):
        return channels
    multiple = floor_power_of_two(channels) // 2
    return ceil_div(channels, multiple) * multiple
