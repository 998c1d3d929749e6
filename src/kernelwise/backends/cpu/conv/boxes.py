"""What convolution and pooling share: the output is cut into boxes, one to a unit of work.

The inputs that a box sees are first copied to scratch, padded, converted, and with their channels
last. Nothing is copied twice within a box, so this is no im2col; and the loops that follow know
nothing of edges, strides or dtypes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import grid, offset
from kernelwise.backends.cpu.common.strided import Access, Block, Copying, Ending
from kernelwise.backends.cpu.gemm.microkernel import CROWDED, UNROLLED
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, even_block, power_of_two_within
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.system import hardware
from kernelwise.ops.windows import Slide
from kernelwise.runtime.parameters import Dynamic, Number, Static

_MAX_UNROLLED_TAPS = 9
_CROWDED_SUMS = 72  # over all taps of a crowded tile; with 120, LLVM still spilled
_MOST_FIXED_CHANNELS = 64  # up to which a loop over them gains by its length being in the code
_APART_FROM = 16  # the dilation from which the gaps between taps outweigh a small box
SLACK = 64  # elements after the staged box, which a last vector of padding may run into


class Image(NamedTuple):
    """A problem with a batch, channels and exactly three spatial axes, in that order.

    `strides`, `starts` and `slots` are those of x, the epilogue's operands and the output. For
    an array that has one of the `blocks`, the channels' stride is that of whole blocks.
    """

    batch: int
    slides: tuple[Slide, ...]
    strides: tuple[Strides, ...]
    starts: tuple[int, ...]
    slots: tuple[int, ...]
    dtypes: tuple[np.dtype, ...]
    blocks: tuple[Block | None, ...]

    @property
    def places(self) -> list[tuple[int, int]]:
        return list(zip(self.slots, self.starts, strict=True))

    @property
    def pixels(self) -> int:
        return prod(slide.out for slide in self.slides)

    def access(self, array: int) -> Access:
        """Along the channels."""
        return Access.of(self.dtypes[array], self.strides[array][1], self.blocks[array])

    def ending(self, expr: Expr, along_width: bool = False) -> Ending:
        if along_width:
            steps = (own[4] for own in self.strides[1:])
            return Ending(expr, tuple(map(Access.of, self.dtypes[1:], steps)))
        return Ending(expr, tuple(map(self.access, range(1, len(self.dtypes)))))

    def has_contiguous_channels(self, channels: int, dtype: np.dtype) -> bool:
        """Whether runs of so many channels of x can be used as they lie."""
        adjacent = channels == 1 or self.strides[0][1] == dtype.itemsize
        return self.dtypes[0] == dtype and adjacent and not self.blocks[0]

    def lanes_within_blocks(self, channels: int) -> int | None:
        """The widest vector that lies within a block wherever runs of so many channels put it."""
        sizes = [block.size for block in self.blocks[1:] if block]
        return gcd(channels, *sizes, 1 << 10) if sizes else None

    @property
    def fixed_strides(self) -> tuple[tuple[object, ...], ...]:
        """An operand that is the same for all pixels is known to be, so a tile reads it once."""
        x, *operands, output = self.strides
        still = (Static(0),) * 3
        return x, *(own if any(own[2:]) else (*own[:2], *still) for own in operands), output


def image_of(problem: Problem) -> Image:
    detail, x, output = problem.detail, problem.inputs[0], problem.output
    roles, missing = detail.roles, 3 - len(detail.slides)

    def standard(strides: Strides, shape: Shape) -> tuple[Strides, Block | None]:
        (batch, channel, *spatial), block = roles.standard(strides, 0), None
        if roles.block and (shape[roles.channel] == 1 or channel == shape[-1] * strides[-1]):
            channel = strides[-1]
        elif roles.block:
            block = Block(shape[-1], strides[-1])
        return (batch, channel, *[0] * missing, *spatial), block

    slots = (0, *(index for index, _ in detail.epilogue.operands), len(problem.inputs))
    written = (*(strides for _, strides in detail.epilogue.operands), output.strides)
    strides, blocks = zip(
        standard(x.strides, x.shape),
        *(standard(each, output.shape) for each in written),
        strict=True,
    )
    dtypes = tuple([(*problem.inputs, output)[slot].dtype for slot in slots])
    slides, batch = (*[Slide()] * missing, *detail.slides), roles.standard(x.shape, 1)[0]
    return Image(batch, slides, strides, (0,) * len(slots), slots, dtypes, blocks)


class Window(NamedTuple):
    """The part of a `Slide` that code is specialised on."""

    size: int
    stride: int
    dilation: int

    @property
    def apart(self) -> bool:
        """Whether each tap gets a run of its own in the staged box, leaving out what is between."""
        return self.dilation >= _APART_FROM

    def run(self, outputs: Index) -> Any:
        """How many neighbouring inputs are staged together for so many outputs."""
        reach = 1 if self.apart else max(0, (self.size - 1) * self.dilation + 1)
        return (outputs - 1) * self.stride + reach

    @property
    def runs(self) -> int:
        return self.size if self.apart else 1

    def span(self, outputs: Index) -> Any:
        return self.run(outputs) * self.runs

    def seen(self, outputs: int) -> list[int]:
        """The inputs that so many neighbouring outputs see, from the first."""
        taps = range(0, self.size * self.dilation, self.dilation)
        return sorted({at * self.stride + tap for at in range(outputs) for tap in taps})

    def readers(self, seen: int, outputs: int) -> Iterator[tuple[int, int]]:
        """Each of the outputs that sees an input, and by which tap."""
        for tap in range(self.size):
            output, between = divmod(seen - tap * self.dilation, self.stride)
            if not between and 0 <= output < outputs:
                yield output, tap

    def outputs_within(self, span: int) -> int:
        return int(span // max(1, self.runs) - self.run(1)) // self.stride + 1


class Boxes(NamedTuple):
    """Run-time sizes. A box is one plane deep; those at the far edges overlap their neighbours."""

    batch: Number
    extents: Dynamic[tuple[Any, ...]]
    outs: Dynamic[tuple[Any, ...]]
    befores: Dynamic[tuple[Any, ...]]
    afters: Dynamic[tuple[Any, ...]]
    box: Dynamic[tuple[Any, ...]]
    counts: Dynamic[tuple[Any, ...]]
    strides: Dynamic[tuple[Any, ...]]

    def origin(self, k: KernelBuilder, place: Sequence[Value]) -> list[Value]:
        return [
            k.min(at * size, out - size)
            for at, size, out in zip(place, self.box, self.outs, strict=True)
        ]


def boxes_of(
    image: Image, pixel_bytes: int, room: int, wanted: int, least_width: int = 1
) -> tuple[Boxes, int]:
    """At least `wanted` boxes, as large as `room` bytes of input allow; and the bytes taken."""
    extents, outs, _, _, _, befores, afters = zip(*image.slides, strict=True)
    (planes, rows, columns), (deep, down, across) = outs, windows_of(image)
    pixels = room // (pixel_bytes * max(1, deep.span(1)))
    widest = across.outputs_within(pixels // max(1, down.span(min(rows, 4))))
    width = even_block(columns, max(2 * least_width, 16 // across.stride, widest))
    height = max(1, down.outputs_within(pixels // max(1, across.span(width))))
    others = image.batch * planes * ceil_div(columns, width)
    bands = min(rows, max(ceil_div(rows, height), ceil_div(wanted, others)))
    if others * bands < wanted:
        width = max(min(width, 4 * least_width), even_block(columns, ceil_div(columns, wanted)))
    elif others * bands < 4 * wanted and others % wanted:
        bands = min(rows, ceil_div(bands, wanted) * wanted)
    box = (1, ceil_div(rows, bands), width)
    staged = deep.span(1) * down.span(box[1]) * across.span(width) * pixel_bytes
    counts = tuple(map(ceil_div, outs, box))
    return Boxes(
        image.batch, extents, outs, befores, afters, box, counts, image.fixed_strides
    ), staged


def staging_room(share: int) -> int:
    return hardware.host().l2_bytes // share


class Staging(NamedTuple):
    """`channels` of each pixel are staged, `pitch` elements from one pixel to the next."""

    windows: tuple[Window, ...]
    channels: Any  # in a kernel's code it may be a run-time value
    pitch: int
    copying: Copying
    padding: Any
    block: Block | None = None
    planar: bool = False  # each staged row holds one channel's pixels after another's instead
    seamless: bool = False  # a row's pixels follow each other without gaps, in x and staged

    @staticmethod
    def of(
        image: Image,
        dtypes: tuple[np.dtype, ...],
        channels: int,
        pitch: int,
        lanes: int,
        padding: Any = 0,
        planar: bool = False,
    ) -> Staging:
        """x is cast through `dtypes`. The first channel must be a multiple of `run`."""
        block, casts = image.blocks[0], (image.dtypes[0], *dtypes)
        _, per_channel, _, _, per_pixel = image.strides[0]
        run = gcd(channels, block.size) if block else channels
        seamless = (
            not (block or planar) and 1 < pitch == channels and per_pixel == channels * per_channel
        )
        per_channel = block.stride if block else per_channel
        if seamless:
            copying = Copying.of(casts, 0, per_channel, lanes)
        elif pitch == 1 or planar:
            copying = Copying.of(casts, per_channel * (run > 1), per_pixel, lanes)
        else:
            lanes = min(lanes, power_of_two_within(run))
            copying = Copying.of(casts, per_pixel, per_channel, lanes)
        return Staging(
            windows_of(image), channels, pitch, copying, padding, block, planar, seamless
        )

    def shared(self) -> Staging:
        """As part of the code, which is given the channels among its sizes."""
        return self._replace(channels=None)

    @property
    def run(self) -> Any:
        """How many channels lie evenly spaced in x."""
        return gcd(self.channels, self.block.size) if self.block else self.channels

    def steps(self, boxes: Boxes) -> list[Any]:
        """The elements from one staged plane, row and pixel to the next."""
        row = self.windows[2].span(boxes.box[2]) * self.pitch
        return [row * self.windows[1].span(boxes.box[1]), row, 1 if self.planar else self.pitch]

    def channel_step(self, boxes: Boxes) -> Any:
        return self.windows[2].span(boxes.box[2]) if self.planar else 1

    def output_steps(self, boxes: Boxes) -> list[Any]:
        """The same from one output's window to the next, down and across."""
        pairs = zip(self.steps(boxes), self.windows, strict=True)
        return [step * window.stride for step, window in pairs][1:]

    def stage(
        self, x: Pointer, channel: Value, staged: Pointer, boxes: Boxes, origin: Sequence[Value]
    ) -> None:
        """`x` points at the right image, and `channel` is the first to stage."""
        k = x.k
        sizes = list(zip(self.windows, boxes.box, strict=True))
        lengths, steps = [window.run(size) for window, size in sizes], self.steps(boxes)
        for runs in grid(k, [window.runs for window in self.windows]):
            firsts = [
                at * window.stride + run * window.dilation - before
                for at, window, run, before in zip(
                    origin, self.windows, runs, boxes.befores, strict=True
                )
            ]
            corner = staged + offset(
                k, [run * n for run, n in zip(runs, lengths, strict=True)], steps
            )
            for plane, row in grid(k, lengths[:2]):
                line = corner + offset(k, [plane, row], steps[:2])
                place = [channel, firsts[0] + plane, firsts[1] + row, firsts[2]]
                self._stage_row(k, x, line, boxes, place, lengths[2])

    def _stage_row(
        self,
        k: KernelBuilder,
        x: Pointer,
        line: Pointer,
        boxes: Boxes,
        place: list[Value],
        length: Value,
    ) -> None:
        (_, _, *strides), (channel, plane, row, first) = boxes.strides[0], place
        inside = (plane.bits < boxes.extents[0].bits) & (row.bits < boxes.extents[1].bits)
        left = k.where(inside, k.min(k.max(-first, 0), length), length)
        right = k.max(k.min(boxes.extents[2] - first, length), left)
        source = x.plus_bytes(offset(k, [plane, row, first + left], strides))
        pitch = 1 if self.planar else self.pitch
        for part in k.range(self.channels if self.planar else 1):
            own = line + part * self.channel_step(boxes)
            self._pad(k, own, left * pitch)
            self._pad(k, own + right * pitch, (length - right) * pitch)
        self._copy_pixels(source, channel, line + left * pitch, boxes, right - left)

    def _copy_pixels(
        self, source: Pointer, channel: Value, start: Pointer, boxes: Boxes, count: Value
    ) -> None:
        k, (_, per_channel, *_, per_pixel) = source.k, boxes.strides[0]
        along, step = Access(source.dtype, None, self.block), self.channel_step(boxes)
        within = self.block.stride if self.block else per_channel
        for done in k.range(0, self.channels, max(1, self.run)) if self.block else [k.index(0)]:
            run, place = along.advanced(source, per_channel, channel + done), start + done * step
            if self.seamless:
                self._copy_rows(run, (0, within), place, 0, 1, count * self.channels)
            elif self.planar or self.pitch == 1:
                self._copy_rows(run, (within, per_pixel), place, step, self.run, count)
            else:
                self.copying.copy(run, (per_pixel, within), place, self.pitch, count, self.run)

    def _pad(self, k: KernelBuilder, line: Pointer, elements: Value) -> None:
        """Whole vectors may run on into what is staged next, but not into another tap's run."""
        lanes = 1 if any(window.apart for window in self.windows) else k.lanes(line.dtype)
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
        """Vectors run along the rows, if those are long enough."""
        k, whole = source.k, count >= self.copying.lanes
        single = self.copying._replace(lanes=1, transposed=False)
        for copying, applies in ((self.copying, whole), (single, ~whole)):
            with k.when(applies):
                copying.copy(source, strides, line, pitch, k.index(rows), count)

    def taps(self, k: KernelBuilder, boxes: Boxes, sums: int) -> Any:
        """Loop over the window: each tap's number, and its distance in the staged box."""
        sizes = [window.size for window in self.windows]
        unrolled = _MAX_UNROLLED_TAPS if sums < CROWDED else _CROWDED_SUMS // sums
        looped = next(n for n in range(4) if prod(sizes[n:]) <= unrolled)
        steps = [
            step * (window.run(size) if window.apart else window.dilation)
            for step, window, size in zip(self.steps(boxes), self.windows, boxes.box, strict=True)
        ]
        numbering = [prod(sizes[n + 1 :]) for n in range(3)]
        for outer in grid(k, sizes[:looped]):
            for inner in np.ndindex(*sizes[looped:]):
                yield offset(k, [*outer, *inner], numbering), offset(k, [*outer, *inner], steps)


def windows_of(image: Image) -> tuple[Window, ...]:
    return tuple(Window(slide.window, slide.stride, slide.dilation) for slide in image.slides)


def padded_pitch(channels: int, itemsize: int) -> int:
    """Pixels a multiple of 256 bytes apart would crowd into a few cache sets."""
    return channels + 64 // itemsize if channels * itemsize % 256 == 0 else channels


def input_channels(channels: int, image: Image) -> int | Static:
    """A convolution's, as a size. Many are a run-time value, so that its layers share code."""
    many = channels > _MOST_FIXED_CHANNELS and channels % UNROLLED == 0 and not image.blocks[0]
    return channels if many else Static(channels)


def channel_room(channels: int, image: Image) -> int:
    """For a staged pixel. It is part of the code, so run-time counts round up to 2ⁿ or 3·2ⁿ."""
    if isinstance(input_channels(channels, image), Static):
        return channels
    step = power_of_two_within(channels) // 2
    return ceil_div(channels, step) * step
