"""Partitions the output of a convolution or a pooling into boxes of pixels, for threads to share.

A box is one plane deep. Those at the far edges overlap their neighbours, so all have one size.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.conv.geometry import Geometry, ImageStrides
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Value
from kernelwise.core.arrays.integers import ceil_div, even_block
from kernelwise.core.arrays.sizes import (
    always_equal,
    at_least,
    is_symbolic,
    maximum,
    minimum,
    where,
)
from kernelwise.runtime.parameters import Dynamic, Number, Static

Spatial = Dynamic[tuple[Any, ...]]
"""A run-time number for each of the planes, the rows and the columns."""


class Boxes(NamedTuple):
    """The geometry and its partition, as a kernel's parameters."""

    batch: Number
    input_size: Spatial
    output_size: Spatial
    pad_before: Spatial
    pad_after: Spatial
    box: Spatial
    counts: Spatial
    x: Dynamic[ImageStrides]
    results: Dynamic[tuple[ImageStrides, ...]]  # of the epilogue's operands, then of the output

    @staticmethod
    def of(geometry: Geometry, box: tuple[int, ...]) -> Boxes:
        extents, outs, _, _, _, before, after = zip(*geometry.window_axes, strict=True)
        counts, (x, *operands, output) = tuple(map(ceil_div, outs, box)), geometry.strides
        # An epilogue operand such as a bias gets compiled-in zero strides, so a tile reads it once.
        zeros = (Static(0),) * 3
        operands = [
            s if is_symbolic(s.spatial) or any(s.spatial) else ImageStrides(*s[:2], *zeros)
            for s in operands
        ]
        return Boxes(
            geometry.batch, extents, outs, before, after, box, counts, x, (*operands, output)
        )

    @property
    def total(self) -> Any:
        return self.batch * prod(self.counts)

    def origin(self, k: KernelBuilder, place: Sequence[Value]) -> list[Value]:
        """The first output pixel of the box that has these coordinates among the boxes."""
        axes = zip(place, self.box, self.output_size, strict=True)
        return [k.min(at * size, out - size) for at, size, out in axes]


def l2_share(divisor: int) -> int:
    return speeds.l2_bytes() // divisor


def choose_box(
    geometry: Geometry, pixel_bytes: int, room: int, wanted: int, least_width: int = 1
) -> tuple[int, int, int]:
    """The largest box whose inputs fit `room` bytes, and that gives at least `wanted` boxes.

    It is no larger than the output, and is at least `least_width` wide if the output is. Where the
    geometry or `wanted` is symbolic, so is the box, and it may then be as small as one pixel.
    """
    planes, rows, columns = (slide.out for slide in geometry.window_axes)
    deep, down, across = geometry.windows
    pixels = room // (pixel_bytes * max(1, deep.span(1)))
    widest = across.outputs_within(pixels // maximum(1, down.span(minimum(rows, 4))))
    width = even_block(columns, maximum(2 * least_width, 16 // across.stride, widest))
    height = maximum(1, down.outputs_within(pixels // maximum(1, across.span(width))))
    bands = ceil_div(rows, height)
    if not always_equal(wanted, 1):
        others = geometry.batch * planes * ceil_div(columns, width)
        bands = minimum(rows, maximum(bands, ceil_div(wanted, others)))
        # If there are too few rows, the columns are cut too. A few boxes must share out evenly.
        enough = at_least(others * bands, wanted)
        cut = even_block(columns, ceil_div(columns, wanted))
        width = where(enough, width, maximum(minimum(width, 4 * least_width), cut))
        uneven = at_least(4 * wanted - 1, others * bands) * minimum(enough, others % wanted)
        bands = where(uneven, minimum(rows, ceil_div(bands, wanted) * wanted), bands)
    return 1, ceil_div(rows, bands), width
