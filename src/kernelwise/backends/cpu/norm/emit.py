"""Kernel code for softmax and layer_norm: three passes over each line while it is cached."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import along, each_unit, grid, moved, overlapping
from kernelwise.backends.cpu.common.strided import Access, Ending, converted
from kernelwise.backends.cpu.reduce.totals import Totals, over_lanes
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths import vector_maths
from kernelwise.core.arrays.dtypes import float64
from kernelwise.runtime.parameters import Dynamic, Number


class LineStyle(NamedTuple):
    op: str
    names: tuple[str, ...]
    reads: tuple[Access, ...]
    ending: Ending
    dtype: np.dtype
    lanes: int
    along: bool
    keeps: bool


class LineSizes(NamedTuple):
    others: Dynamic[tuple[Any, ...]]
    axes: Dynamic[tuple[Any, ...]]
    block: Number  # of the last other axis
    blocks: Number
    depth: Number
    eps: Number  # the bits of a float64


class _Spot(NamedTuple):
    """A vector's place in each array, and in a dense copy of its line."""

    places: list[Pointer]
    position: Value


class _Line:
    """The elements that are normalised together; one such line in each lane, unless `along`."""

    def __init__(
        self, k: KernelBuilder, style: LineStyle, sizes: LineSizes, starts: Sequence[Pointer]
    ) -> None:
        self.k, self._style, self._axes, self._starts = k, style, sizes.axes, starts
        self._strides = (sizes.axes if style.along else sizes.others)[-1].strides

    def _runs(self) -> Iterator[Callable[[Value], _Spot]]:
        k, (*outer, inner), style = self.k, self._axes, self._style
        for at in grid(k, [axis.extent for axis in outer]):
            starts = moved(self._starts, at, along(outer))

            def spot(index: Value, starts: list[Pointer] = starts) -> _Spot:
                pairs = zip(
                    (*style.reads, *style.ending.arrays), starts, inner.strides, strict=True
                )
                places = [
                    a.advanced(p, s, index) if style.along else p.plus_bytes(index * s)
                    for a, p, s in pairs
                ]
                return _Spot(places, index if style.along else index * style.lanes)

            yield spot

    def read(self, spot: _Spot, name: str = "x") -> Value:
        i, style = self._style.names.index(name), self._style
        value = style.reads[i].load(spot.places[i], self._strides[i], style.lanes)
        return converted(value, style.reads[i].dtype, style.dtype).spread(style.lanes)

    def fold(
        self, how: str, terms: Callable[[_Spot], Sequence[Value]], count: int = 1, chains: int = 4
    ) -> list[Value]:
        totals, extent = (
            Totals(self.k, how, self._style.dtype, self._style.lanes, count),
            self._axes[-1].extent,
        )
        for spot in self._runs():
            if self._style.along:
                totals.along(extent, lambda index: terms(spot(index)), chains)  # noqa: B023
            else:
                totals.across(extent, lambda index: terms(spot(index)))  # noqa: B023
        return [over_lanes(how, total) if self._style.along else total for total in totals.values]

    def write(self, value: Callable[[_Spot], Value]) -> None:
        for spot in self._runs():
            extent = self._axes[-1].extent
            for index in (
                overlapping(self.k, extent, self._style.lanes)
                if self._style.along
                else self.k.range(extent)
            ):
                here = spot(index)
                self._style.ending.store(value(here), here.places[-1:], self._strides[-1:])


def _softmax(line: _Line, style: LineStyle, sizes: LineSizes) -> None:
    kept = line.k.array(len(style.reads) + 1, style.dtype)
    (peak,) = line.fold("max of numbers", lambda spot: [line.read(spot)])

    def exponential(spot: _Spot) -> Value:
        value = vector_maths.exp_of_nonpositive(line.read(spot) - peak)
        if style.keeps:
            kept.store(spot.position, value)
        return value

    (total,) = line.fold("sum", lambda spot: [exponential(spot)], chains=2)
    scale = (1 / total).convert(style.dtype)
    line.write(
        lambda spot: (
            scale * (kept.load(spot.position, style.lanes) if style.keeps else exponential(spot))
        )
    )


def _moments(
    line: _Line, style: LineStyle, sizes: LineSizes, factor: Value
) -> tuple[Value, Value, Value]:
    """Of the line times a factor: its rounded mean, what that is off by, and the variance."""
    share = 1 / sizes.depth.convert(float64)
    (total,) = line.fold("sum", lambda spot: [line.read(spot) * factor])
    rough = (total * share).convert(style.dtype)

    def powers(spot: _Spot) -> list[Value]:
        centred = line.read(spot) * factor - rough
        return [centred, centred * centred]

    residue, squares = (total * share for total in line.fold("sum", powers, count=2))
    return rough, residue.convert(style.dtype), line.k.max(0, squares - residue * residue)


def _layer_norm(line: _Line, style: LineStyle, sizes: LineSizes) -> None:
    k, limits = line.k, np.finfo(style.dtype)
    one = k.constant(1, style.dtype, 1 if style.along else style.lanes)
    factor, rough, shift, scale = (k.variable(one) for _ in range(4))
    attempt = k.variable(0)
    # If the squares overflow or vanish, the line is measured once more, scaled by a power of two.
    for _ in k.loop_while(lambda: attempt.value < 2):
        rough.value, shift.value, variance = _moments(line, style, sizes, factor.value)
        wide = factor.value.convert(float64)
        variance += sizes.eps.view(float64) * wide * wide
        scale.value = (1 / vector_maths.sqrt(variance)).convert(style.dtype)
        small, finite = variance < float(limits.tiny / limits.eps), variance < float(limits.max)
        again = (attempt.value == 0) & (small | ~finite).any()
        with k.when(again):
            step = 2.0 ** (limits.maxexp * 5 // 8)
            factor.value = k.where(small, step, k.where(finite, one, 1 / step))
        attempt.value = k.where(again, 1, 2)

    def normalised(spot: _Spot) -> Value:
        value: Value = (line.read(spot) * factor.value - rough.value - shift.value) * scale.value
        value = value * line.read(spot, "weight") if "weight" in style.names else value
        return value + line.read(spot, "bias") if "bias" in style.names else value

    line.write(normalised)


def lines_kernel(k: KernelBuilder, style: LineStyle, sizes: LineSizes) -> None:
    *outer, columns = sizes.others
    normalise = _softmax if style.op == "softmax" else _layer_norm
    arrays = [access.array(k, i) for i, access in enumerate((*style.reads, *style.ending.arrays))]
    for *place, block in each_unit(k, [*(axis.extent for axis in outer), sizes.blocks]):
        first = k.min(block * sizes.block, columns.extent - sizes.block)
        for column in overlapping(k, sizes.block, 1 if style.along else style.lanes):
            starts = moved(arrays, [*place, first + column], along(sizes.others))
            normalise(_Line(k, style, sizes, starts), style, sizes)
