"""The geometry of a convolution or a pooling, in one standard form whatever its layout and rank."""

from collections.abc import Iterator
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.strided import ChannelBlock, EpilogueStore, VectorAccess
from kernelwise.codegen.language.values import Index
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.arrays.sizes import always_equal, pin
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.ops.pooling import Pooling
from kernelwise.ops.windows import WindowAxis

# To stage a box of outputs is to copy the inputs that it reads into scratch. From this dilation
# on, most of a small box's copy would be the gaps between taps.
_SPARSE_DILATION = 16

WindowProblem = Problem[Convolution | Pooling]


class Window(NamedTuple):
    """The part of a `WindowAxis` that is compiled in. A tap is one position in a window."""

    size: int
    stride: int
    dilation: int

    @property
    def sparse(self) -> bool:
        """Whether each tap's inputs are staged as a run of their own, leaving out the gaps."""
        return self.dilation >= _SPARSE_DILATION

    @property
    def runs(self) -> int:
        return self.size if self.sparse else 1

    def run(self, outputs: Index) -> Any:
        """How many neighbouring inputs are staged together for so many outputs."""
        reach = 1 if self.sparse else max(0, (self.size - 1) * self.dilation + 1)
        return (outputs - 1) * self.stride + reach

    def span(self, outputs: Index) -> Any:
        """How many inputs are staged in all for so many outputs."""
        return self.run(outputs) * self.runs

    def outputs_within(self, span: int) -> int:
        reach: int = self.run(1)
        return (span // max(1, self.runs) - reach) // self.stride + 1

    def inputs_read(self, outputs: int) -> list[int]:
        """The inputs that so many neighbouring outputs read, counted from the first."""
        taps = range(0, self.size * self.dilation, self.dilation)
        return sorted({at * self.stride + tap for at in range(outputs) for tap in taps})

    def readers(self, position: int, outputs: int) -> Iterator[tuple[int, int]]:
        """Each output that reads the input at `position`, with the tap through which it does."""
        for tap in range(self.size):
            output, between = divmod(position - tap * self.dilation, self.stride)
            if not between and 0 <= output < outputs:
                yield output, tap


class ImageStrides(NamedTuple):
    """One array's strides in bytes. In a blocked layout, `channel` is the stride between blocks."""

    image: Any
    channel: Any
    plane: Any
    row: Any
    column: Any

    @property
    def spatial(self) -> tuple[Any, ...]:
        return self.plane, self.row, self.column


class Geometry(NamedTuple):
    """A problem with a batch, channels and exactly three spatial axes.

    The fields from `strides` on list x, then the results: the epilogue's operands and the output.
    """

    batch: int
    window_axes: tuple[WindowAxis, ...]
    strides: tuple[ImageStrides, ...]
    starts: tuple[int, ...]  # byte offsets, which are 0 except in a transposed convolution's phases
    slots: tuple[int, ...]  # positions among the problem's inputs, which the output follows
    dtypes: tuple[np.dtype, ...]
    blocks: tuple[ChannelBlock | None, ...]

    @property
    def places(self) -> list[tuple[int, int]]:
        return list(zip(self.slots, self.starts, strict=True))

    @property
    def pixels(self) -> int:
        return prod(slide.out for slide in self.window_axes)

    @property
    def windows(self) -> tuple[Window, ...]:
        return tuple(
            Window(slide.window, slide.stride, slide.dilation) for slide in self.window_axes
        )

    def epilogue_store(self, expr: Expr, along_width: bool = False) -> EpilogueStore:
        """For vectors that run along the channels, or else along the width."""
        strides = [own.column if along_width else own.channel for own in self.strides]
        blocks = [None if along_width else block for block in self.blocks]
        return EpilogueStore(
            expr, tuple(map(VectorAccess.of, self.dtypes[1:], strides[1:], blocks[1:]))
        )

    def has_contiguous_channels(self, channels: int, dtype: np.dtype) -> bool:
        """Whether runs of so many channels of x can be read in place as `dtype`."""
        adjacent = channels == 1 or always_equal(self.strides[0].channel, dtype.itemsize)
        return self.dtypes[0] == dtype and adjacent and not self.blocks[0]

    def lanes_within_blocks(self, channels: int) -> int | None:
        """The widest vector that straddles no block of a result, if each group has `channels`."""
        sizes = [block.size for block in self.blocks[1:] if block]
        return gcd(channels, *sizes, 1 << 10) if sizes else None


def geometry_of(problem: Problem[Convolution] | WindowProblem) -> Geometry:
    detail, x, output = problem.detail, problem.inputs[0], problem.output
    roles, missing = detail.roles, 3 - len(detail.window_axes)

    def standard(strides: Strides, shape: Shape) -> tuple[ImageStrides, ChannelBlock | None]:
        (batch, channel, *spatial), block = roles.standard(strides, 0), None
        if roles.block and (
            shape[roles.channel] == 1 or always_equal(channel, shape[-1] * strides[-1])
        ):
            channel = strides[-1]
        elif roles.block:
            block = pin(ChannelBlock(shape[-1], strides[-1]))
        return ImageStrides(batch, channel, *[0] * missing, *spatial), block

    slots = (0, *(index for index, _ in detail.epilogue.operands), len(problem.inputs))
    results = (*(strides for _, strides in detail.epilogue.operands), output.strides)
    arrays = standard(x.strides, x.shape), *(standard(each, output.shape) for each in results)
    strides, blocks = zip(*arrays, strict=True)
    dtypes = tuple([(*problem.inputs, output)[slot].dtype for slot in slots])
    window_axes, batch = (
        (*[WindowAxis()] * missing, *detail.window_axes),
        roles.standard(x.shape, 1)[0],
    )
    return Geometry(batch, window_axes, strides, (0,) * len(slots), slots, dtypes, blocks)
