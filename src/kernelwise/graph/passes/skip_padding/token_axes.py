"""Finds the batch and the length among a value's axes, and among those of its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import NamedTuple

from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.arrays.sizes import example
from kernelwise.graph.ir import nodes
from kernelwise.graph.ir.nodes import Node


class TokenAxes(NamedTuple):
    """The axes that hold the batch and the length. A batch of one has no axis.

    Each is the outermost factor of its axis, as the batch is in `batch * heads`. Where both share
    an axis, they are its two outermost factors.
    """

    batch: int | None
    length: int
    length_first: bool = False  # within a shared axis


Sources = list[TokenAxes | None]
"""For each argument of a node, its token axes. None if it is the same for every token."""


def guard_equal(a: object, b: object) -> None:
    """Sizes that are equal in the example are compared, which records that they must stay so."""
    if a != b:
        raise AssertionError(f"{a} differs from {b}")


class Grid:
    """The padded batch. Its methods answer for the example sizes, and record no guard."""

    def __init__(self, batch: int, length: int) -> None:
        self.batch, self.length = batch, length
        self.has_batch = batch > 1

    def factors(self, axes: TokenAxes, axis: int) -> list[int]:
        """Which of the batch and the length an axis holds, from the outermost."""
        held = [self.batch] * (axis == axes.batch) + [self.length] * (axis == axes.length)
        return held[::-1] if axes.length_first else held

    def fits(self, shape: Shape, axes: TokenAxes) -> bool:
        return all(
            example(extent) > 0
            and example(extent) % prod(example((*self.factors(axes, axis),))) == 0
            for axis, extent in enumerate(shape)
        )

    def candidates(self, shape: Shape) -> Iterator[TokenAxes]:
        every = range(len(shape))
        for batch, length in product(every if self.has_batch else [None], every):
            for first in (False, True)[: 1 + (batch == length)]:
                if self.fits(shape, axes := TokenAxes(batch, length, first)):
                    yield axes

    def positions(self, shape: Shape, axes: TokenAxes) -> tuple[int, int]:
        """The product of the extents outside the batch, and the length. A reshape keeps both."""
        length = prod(shape[: axes.length])
        if axes.batch != axes.length:
            return prod(shape[: axes.batch or 0]), length
        return (
            (length * self.length, length) if axes.length_first else (length, length * self.batch)
        )

    def _before_reshape(self, node: Node, axes: TokenAxes) -> TokenAxes | None:
        source = node.args[0].shape
        wanted, outside = example(self.positions(node.shape, axes)), example(source)
        ends = [*accumulate(outside, mul)]
        batch, length = (
            next(n for n, end in enumerate(ends) if end > x or n == len(ends) - 1) for x in wanted
        )
        shared = self.has_batch and batch == length
        found = TokenAxes(
            batch if self.has_batch else None, length, shared and wanted[1] < wanted[0]
        )
        fits = self.fits(source, found) and example(self.positions(source, found)) == wanted
        return found if fits else None

    def sources(self, node: Node, axes: TokenAxes) -> Sources | None:
        """None unless a token's part of the node comes from its own parts of the arguments."""
        held = [axis for axis in axes[:2] if axis is not None]
        match node:
            case nodes.Map():
                return [_broadcast(axes, len(node.shape), arg.shape) for arg in node.args]
            case nodes.Copy():
                return [axes]
            case nodes.Concatenate() if node.axis not in held:
                return [axes] * len(node.args)
            case nodes.Transpose():
                return [_moved(axes, node.axes)]
            case nodes.Slice():
                before = node.args[0].shape
                whole = [
                    example((node.shape[n], node.steps[n])) == (example(before[n]), 1) for n in held
                ]
                return [axes] if all(whole) else None
            case nodes.Reshape() if node.args[0].shape:
                found = self._before_reshape(node, axes)
                return found and [found]
            case nodes.Call() if not node.problem.later_outputs:
                number, read = node.op.batch_axes(node.problem)
                if all(axis in read for axis in held):
                    return [
                        _moved(axes, read) if n == number else None for n in range(len(node.args))
                    ]
        return None


def _moved(axes: TokenAxes, sources: Sequence[int] | Mapping[int, int]) -> TokenAxes:
    batch = None if axes.batch is None else sources[axes.batch]
    return TokenAxes(batch, sources[axes.length], axes.length_first)


def _broadcast(axes: TokenAxes, rank: int, shape: Shape) -> TokenAxes | None:
    """An axis that the argument lacks is negative here. One that it repeats has the extent 1."""
    missing = rank - len(shape)
    batch, length = (None if axis is None else axis - missing for axis in axes[:2])
    assert length is not None
    varies = [
        axis is not None and axis >= 0 and example(shape[axis]) > 1 for axis in (batch, length)
    ]
    return TokenAxes(batch, length, axes.length_first) if any(varies) else None


def is_whole(shape: Shape, axes: TokenAxes) -> bool:
    """Whether a value has a part for each token, and is not repeated along one of the two axes."""
    return all(axis is None or (axis >= 0 and example(shape[axis]) > 1) for axis in axes[:2])
