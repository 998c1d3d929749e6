"""The kernels for softmax, layer_norm and batch_norm."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu import folding, geometry, speeds
from kernelwise.backends.cpu.declare import cpu_kernel, generated_dtypes, target
from kernelwise.backends.cpu.folding import Totals
from kernelwise.backends.cpu.geometry import (
    ceil_div,
    each_unit,
    offset,
    overlapping,
    power_of_two_within,
)
from kernelwise.backends.cpu.reduction_kernels import split_axes
from kernelwise.backends.cpu.rows import CACHE_LINE
from kernelwise.backends.cpu.strided import Access, Ending, converted
from kernelwise.backends.cpu.sweep_kernels import sweep_launch
from kernelwise.codegen import maths
from kernelwise.codegen.builder import KernelBuilder
from kernelwise.codegen.values import Index, Pointer, Value
from kernelwise.core.dtypes import float64, int64
from kernelwise.core.expressions import Expr
from kernelwise.core.plan import Plan
from kernelwise.core.problem import Problem
from kernelwise.core.sweep import Sweep
from kernelwise.ops.normalisations import Normalisation

_UNIT_ELEMENTS = 8192
_MAX_KEPT_BYTES = 256 << 10  # of exponentials; a longer line computes them twice


class _Style(NamedTuple):
    op: str
    names: tuple[str, ...]
    reads: tuple[Access, ...]
    ending: Ending
    dtype: np.dtype
    lanes: int
    along: bool
    keeps: bool


class _Sizes(NamedTuple):
    others: tuple[Any, ...]
    axes: tuple[Any, ...]
    block: Any  # of the last other axis
    blocks: Any
    depth: Any
    eps: Any  # the bits of a float64


class _Spot(NamedTuple):
    """A vector's place in each array, and in a dense copy of its line."""

    places: list[Pointer]
    index: Value


class _Line:
    """The elements that are normalised together; one such line in each lane, unless `along`."""

    def __init__(
        self, k: KernelBuilder, style: _Style, sizes: _Sizes, starts: Sequence[Pointer]
    ) -> None:
        self.k, self._style, self._axes, self._starts = k, style, sizes.axes, starts
        self._strides = (sizes.axes if style.along else sizes.others)[-1].strides

    def _runs(self) -> Iterator[Callable[[Value], _Spot]]:
        k, (*outer, inner), style = self.k, self._axes, self._style
        for at in folding.grid(k, [axis.extent for axis in outer]):
            starts = [
                p.plus_bytes(offset(k, at, [axis.strides[i] for axis in outer]))
                for i, p in enumerate(self._starts)
            ]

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
        return [
            folding.over_lanes(how, total) if self._style.along else total
            for total in totals.values
        ]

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


def _softmax(line: _Line, style: _Style, sizes: _Sizes) -> None:
    kept = line.k.array(len(style.reads) + 1, style.dtype)
    (peak,) = line.fold("max of numbers", lambda spot: [line.read(spot)])

    def exponential(spot: _Spot) -> Value:
        value = maths.exp(line.read(spot) - peak)
        if style.keeps:
            kept.store(spot.index, value)
        return value

    (total,) = line.fold("sum", lambda spot: [exponential(spot)], chains=2)
    scale = (1 / total).convert(style.dtype)
    line.write(
        lambda spot: (
            scale * (kept.load(spot.index, style.lanes) if style.keeps else exponential(spot))
        )
    )


def _layer_norm(line: _Line, style: _Style, sizes: _Sizes) -> None:
    k, share = line.k, 1 / sizes.depth.convert(float64)
    (total,) = line.fold("sum", lambda spot: [line.read(spot)])
    rough = (total * share).convert(style.dtype)

    def moments(spot: _Spot) -> list[Value]:
        centred = line.read(spot) - rough
        return [centred, centred * centred]

    # The rounded mean is a little off; by how much shows in the second pass.
    residue, squares = (total * share for total in line.fold("sum", moments, count=2))
    scale = (
        1 / maths.sqrt(k.max(0, squares - residue * residue) + sizes.eps.view(float64))
    ).convert(style.dtype)
    shift = residue.convert(style.dtype)

    def normalised(spot: _Spot) -> Value:
        value = (line.read(spot) - rough - shift) * scale
        value = value * line.read(spot, "weight") if "weight" in style.names else value
        return value + line.read(spot, "bias") if "bias" in style.names else value

    line.write(normalised)


def _lines_kernel(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    *outer, columns = sizes.others
    arrays = [access.array(k, i) for i, access in enumerate((*style.reads, *style.ending.arrays))]
    for *place, block in each_unit(k, [*(axis.extent for axis in outer), sizes.blocks]):
        first = k.min(block * sizes.block, columns.extent - sizes.block)
        for column in overlapping(k, sizes.block, 1 if style.along else style.lanes):
            at: list[Index] = [*place, first + column]
            starts = [
                p.plus_bytes(offset(k, at, [axis.strides[i] for axis in sizes.others]))
                for i, p in enumerate(arrays)
            ]
            (_softmax if style.op == "softmax" else _layer_norm)(
                _Line(k, style, sizes, starts), style, sizes
            )


def _seconds(problem: Problem) -> float:
    per_vector = {"softmax": 16, "layer_norm": 6, "batch_norm": 2}[problem.op]
    return speeds.roofline(problem.output.nbytes / 32 * per_vector, 2 * problem.output.nbytes)


@cpu_kernel(("softmax", "layer_norm"), supports=generated_dtypes, cost=_seconds)
def simd_lines(problem: Problem, threads: int) -> Plan:
    """Three passes over each line while it is in the cache."""
    detail: Normalisation = problem.detail
    output, dtype = problem.output, detail.epilogue.accumulator
    if not output.size:
        return Plan(())
    others, axes, along = split_axes(output.shape, [*detail.strides, output.strides], detail.axes)
    axis, depth = (axes if along else others)[-1], prod(axis.extent for axis in axes)
    # Across lines, whole cache lines are taken at a time.
    vector_bytes = target().isa.vector_bytes if along else CACHE_LINE
    lanes = min(vector_bytes // dtype.itemsize, power_of_two_within(axis.extent))
    *reads, write = map(
        Access.of, [operand.dtype for operand in (*problem.inputs, output)], axis.strides
    )
    kept_bytes = depth * dtype.itemsize * (1 if along else lanes)
    keeps = problem.op == "softmax" and len(axes) == 1 and kept_bytes <= _MAX_KEPT_BYTES
    style = _Style(
        problem.op,
        problem.names,
        tuple(reads),
        Ending(detail.epilogue.expr, (write,)),
        dtype,
        lanes,
        along,
        keeps,
    )
    block = geometry.even_block(others[-1].extent, _UNIT_ELEMENTS // depth, 1 if along else lanes)
    blocks = ceil_div(others[-1].extent, block)
    sizes = _Sizes(
        tuple(others), tuple(axes), block, blocks, depth, int(np.array(detail.eps).view(int64))
    )
    units, places = (
        prod(axis.extent for axis in others[:-1]) * blocks,
        [(slot, 0) for slot in range(len(reads) + 1)],
    )
    return Plan(
        (
            geometry.launch(
                _lines_kernel,
                style,
                sizes,
                places,
                units,
                _seconds(problem),
                threads,
                kept_bytes * keeps,
            ),
        )
    )


@cpu_kernel(("batch_norm",), supports=generated_dtypes, cost=_seconds)
def simd_scale(problem: Problem, threads: int) -> Plan:
    """Each channel's scale into a workspace, then one sweep: (x - mean) * scale + bias."""
    detail: Normalisation = problem.detail
    output, dtype, (channel,) = problem.output, detail.epilogue.accumulator, detail.axes
    if not output.size:
        return Plan(())
    scales, channels = len(problem.inputs) + 1, output.shape[channel]

    def reading(*names: str) -> tuple[list[int], list[Expr]]:
        slots = [problem.names.index(name) for name in names if name in problem.names]
        return slots, [
            Expr.input(i, problem.inputs[slot].dtype).cast(dtype) for i, slot in enumerate(slots)
        ]

    def apply(op: str, *args: Expr) -> Expr:
        return Expr(op, dtype, args)

    slots, (var, *weight) = reading("var", "weight")
    spread = apply("sqrt", apply("add", var, Expr.constant(detail.eps, dtype)))
    scale = apply("divide", weight[0] if weight else Expr.constant(1, dtype), spread)
    strides = [problem.inputs[slot].strides for slot in slots]
    first = sweep_launch(
        Sweep(scale, (channels,), (*strides, (dtype.itemsize,))),
        [(slot, 0) for slot in (*slots, scales)],
        1,
    )

    slots, (x, mean, *bias) = reading("x", "mean", "bias")
    value = apply("multiply", apply("subtract", x, mean), Expr.input(len(slots), dtype))
    expr = detail.epilogue.expr.substitute([apply("add", value, *bias) if bias else value])
    per_channel = tuple(dtype.itemsize * (axis == channel) for axis in range(output.ndim))
    sweep = Sweep(
        expr, output.shape, (*(detail.strides[slot] for slot in slots), per_channel, output.strides)
    )
    second = sweep_launch(sweep, [(slot, 0) for slot in (*slots, scales, scales - 1)], threads)
    return Plan((first, second), (channels * dtype.itemsize,))
