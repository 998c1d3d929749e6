"""Conversions to and from layouts whose channels come in blocks, as a few sweeps."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from math import lcm
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.errors import ShapeError
from kernelwise.core.kernels.problem import Operand


class Piece(NamedTuple):
    sweep: Sweep
    starts: tuple[int, ...]  # in bytes, for x if it is read, and for the output


class Reblocking(NamedTuple):
    """A last block is padding beyond `channels`: dropped from x, and zero in the result."""

    source: Layout
    target: Layout
    channels: int
    expr: Expr

    def shape(self, given: Shape) -> Shape:
        extents = dict(zip(self.source.axes, given, strict=False))
        extents["C"] = ceil_div(self.channels, self.target.block or 1)
        shape = tuple(extents[letter] for letter in self.target.axes)
        return (*shape, self.target.block) if self.target.block else shape

    def in_numpy(self, x: np.ndarray) -> np.ndarray:
        source, target = self.source, self.target
        others = target.axes.replace("C", "")
        x = x.transpose([*map(source.axes.index, others + "C"), *range(len(source.axes), x.ndim)])
        kept = x.shape[: len(others)]
        flat = x.reshape(*kept, np.prod(x.shape[len(others) :]))[..., : self.channels]
        if target.block:
            blocks = ceil_div(self.channels, target.block)
            padded = np.zeros_like(flat, shape=(*kept, blocks * target.block), order="C")
            padded[..., : self.channels] = flat
            flat = padded.reshape(*kept, blocks, target.block)
        return flat.transpose(
            [*map((others + "C").index, target.axes), *range(len(target.axes), flat.ndim)]
        )

    def pieces(self, x: Operand, output: Operand) -> Iterator[Piece]:
        """One sweep for each run of channels that stays within a block of x and of the output."""
        others = self.target.axes.replace("C", "")
        sides = [_Side.of(self.source, x, others), _Side.of(self.target, output, others)]
        extents = tuple(x.shape[self.source.axes.index(letter)] for letter in others)
        blocks = [side.block for side in sides if side.block]
        period = lcm(*blocks)
        periods, rest = divmod(self.channels, period)
        for first, count, length in ((0, periods, period), (periods * period, 1, rest)):
            cuts = {length, *(cut for block in blocks for cut in range(0, length, block))}
            for start, stop in pairwise(sorted(cuts) if count else ()):
                strides = tuple((*side.others, side.offset(period), side.step) for side in sides)
                sweep = Sweep(self.expr, (*extents, count, stop - start), strides)
                yield Piece(sweep, tuple(side.offset(first + start) for side in sides))
        if padding := -self.channels % (self.target.block or 1):
            written, zero = sides[1], Expr.constant(0, dtypes.uint8)
            shape = (*extents, padding, output.dtype.itemsize)
            sweep = Sweep(zero, shape, ((*written.others, written.step, 1),))
            yield Piece(sweep, (written.offset(self.channels),))


class _Side(NamedTuple):
    others: Strides
    block: int | None
    per_block: int
    step: int  # from one channel to the next within a block

    @staticmethod
    def of(layout: Layout, array: Operand, others: str) -> _Side:
        strides = dict(zip(layout.axes, array.strides, strict=False))
        step = array.strides[-1] if layout.block else strides["C"]
        return _Side(tuple(strides[letter] for letter in others), layout.block, strides["C"], step)

    def offset(self, channel: int) -> int:
        block, within = divmod(channel, self.block or 1)
        return block * self.per_block + within * self.step


def channel_count(op: str, source: Layout, shape: Shape, stated: Any) -> int:
    """How many of the channels of x are real."""
    block = source.block or 1
    held = 0 if source.channel_axis is None else shape[source.channel_axis] * block
    count = held if stated is None else shapes.as_integer(op, "channels", stated)
    if not max(held - block, -1) < count <= held:
        raise ShapeError(
            f"{op}: channels={count} does not fit x, which has room for {held} "
            f"(shape {shape}, layout {source})"
        )
    return count
