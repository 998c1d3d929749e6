"""Kernel code for the softmaxes and the norms: a few passes over each line while it is cached.

A line is the elements that are normalised together. A horizontal kernel runs its vectors along
one line, and a vertical one has a different line in each lane.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import (
    each_unit,
    nested_loops,
    pointers_at,
    strides_by_array,
    tile_starts,
)
from kernelwise.backends.cpu.common.partial_vectors import (
    by_length,
    partial_accesses,
    partial_epilogue,
)
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess, cast_through
from kernelwise.backends.cpu.reduce.totals import Totals, reduce_lanes
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths import vector_maths
from kernelwise.codegen.maths.transcendental import lifted_exp
from kernelwise.core.arrays.dtypes import float64
from kernelwise.runtime.parameters import Dynamic, Number


class LineStyle(NamedTuple):
    op: str
    names: tuple[str, ...]  # of the inputs
    reads: tuple[VectorAccess, ...]
    epilogue: EpilogueStore
    dtype: np.dtype  # that is computed with
    lanes: int
    horizontal: bool
    # Softmax keeps its exponentials in scratch, and computes them only once. With None it does so
    # if the line is no longer than `LineSizes.max_cached`.
    caches_exp: bool | None
    may_be_short: bool  # the axis that the vectors run along may have fewer elements than lanes


class LineSizes(NamedTuple):
    kept: Dynamic[tuple[Any, ...]]
    reduced: Dynamic[tuple[Any, ...]]
    block: Number  # how many lines along the last kept axis one unit normalises
    blocks: Number
    length: Number  # of a line
    eps_bits: Number  # of a float64
    max_cached: Number


class _Cursor(NamedTuple):
    """Where one vector lies in each array, and in the line's copy in scratch."""

    places: list[Pointer]
    position: Value


class _Line:
    """Emits passes over a line. With a `count`, only so many lanes lie in the arrays."""

    def __init__(
        self,
        k: KernelBuilder,
        style: LineStyle,
        sizes: LineSizes,
        starts: Sequence[Pointer],
        count: Value | None,
    ) -> None:
        if count is not None:
            style = style._replace(
                reads=partial_accesses(style.reads, count),
                epilogue=partial_epilogue(style.epilogue, count),
            )
        self._count = count
        self.is_one_vector = count is not None and style.horizontal and len(sizes.reduced) == 1
        self.k, self._style, self._axes, self._starts = k, style, sizes.reduced, starts
        self._strides = (sizes.reduced if style.horizontal else sizes.kept)[-1].strides

    def _outer_loops(self) -> Iterator[Callable[[Value], _Cursor]]:
        """Loop over all reduced axes but the last, and yield the cursor for an index along it."""
        outer = self._axes[:-1]
        for at in nested_loops(self.k, [axis.extent for axis in outer]):
            yield partial(self._cursor, pointers_at(self._starts, at, strides_by_array(outer)))

    def _cursor(self, starts: list[Pointer], index: Value) -> _Cursor:
        style, strides = self._style, self._axes[-1].strides
        arrays = zip((*style.reads, *style.epilogue.arrays), starts, strides, strict=True)
        if style.horizontal:
            return _Cursor(
                [access.advance(p, stride, index) for access, p, stride in arrays], index
            )
        return _Cursor(
            [p.plus_bytes(index * stride) for _, p, stride in arrays], index * style.lanes
        )

    def read(self, at: _Cursor, name: str = "x") -> Value:
        i, style = self._style.names.index(name), self._style
        value = style.reads[i].load(at.places[i], self._strides[i], style.lanes)
        return cast_through(value, style.reads[i].dtype, style.dtype).spread(style.lanes)

    def without_unused_lanes(self, value: Value) -> Value:
        """Zeroes them, since arithmetic on arbitrary values may meet slow subnormals."""
        if self._count is None:
            return value
        return self.k.where(self.k.first_lanes(self._count, value.lanes), value, 0)

    def fold(
        self, how: str, terms: Callable[[_Cursor], Sequence[Value]], count: int = 1, chains: int = 4
    ) -> list[Value]:
        style, extent = self._style, self._axes[-1].extent
        totals = Totals(self.k, how, style.dtype, style.lanes, count)
        add = partial(totals.horizontal, chains=chains) if style.horizontal else totals.vertical
        for cursor in self._outer_loops():
            if style.horizontal and self._count is not None:
                totals.add_first(self._count, terms(cursor(self.k.index(0))))
            else:
                add(extent, lambda index: terms(cursor(index)))  # noqa: B023
        return [reduce_lanes(how, total) if style.horizontal else total for total in totals.values]

    def write(self, value: Callable[[_Cursor], Value]) -> None:
        k, style, extent = self.k, self._style, self._axes[-1].extent
        covered = extent if self._count is None else style.lanes
        for cursor in self._outer_loops():
            indices = tile_starts(k, covered, style.lanes) if style.horizontal else k.range(extent)
            for at in map(cursor, indices):
                style.epilogue.store(value(at), at.places[-1:], self._strides[-1:])


def _lift(dtype: np.dtype) -> int:
    """Exponentials are computed times 2 to this power, so that only their scaling can underflow."""
    return int(np.finfo(dtype).nmant) + 2


def _softmax(line: _Line, style: LineStyle, sizes: LineSizes) -> None:
    k, cached = line.k, line.k.array(len(style.reads) + 1, style.dtype)
    caches = True if line.is_one_vector else style.caches_exp
    (peak,) = line.fold("nanmax", lambda at: [line.read(at)])

    def exponential(at: _Cursor) -> Value:
        return lifted_exp(line.without_unused_lanes(line.read(at) - peak), _lift(style.dtype))

    def kept_exponential(at: _Cursor) -> Value:
        value = exponential(at)
        if caches is None:  # a line that is too long overwrites the first vector of scratch
            cached.store(k.where(sizes.length <= sizes.max_cached, at.position, 0), value)
        elif caches:
            cached.store(at.position, value)
        return value

    (total,) = line.fold("sum", lambda at: [kept_exponential(at)], chains=2)
    scale = (1 / total).convert(style.dtype)

    def write(from_cache: bool) -> None:
        if from_cache:
            line.write(lambda at: scale * cached.load(at.position, style.lanes))
        else:
            line.write(lambda at: scale * exponential(at))

    if caches is not None:
        write(caches)
        return
    with k.when(sizes.length <= sizes.max_cached):
        write(True)
    with k.when(sizes.length > sizes.max_cached):
        write(False)


def _log_softmax(line: _Line, style: LineStyle, sizes: LineSizes) -> None:
    """It also sums without the largest term, so that a logarithm near 0 keeps its digits."""
    lift = _lift(style.dtype)
    (peak,) = line.fold("nanmax", lambda at: [line.read(at)])

    def terms(at: _Cursor) -> list[Value]:
        shifted = line.without_unused_lanes(line.read(at) - peak)
        term = lifted_exp(shifted, lift)
        return [line.k.where(shifted == 0, 0, term), term]

    smaller, total = (each * 2.0**-lift for each in line.fold("sum", terms, count=2, chains=2))
    excess = line.k.where(total < 2, smaller, total - 1)
    logarithm = vector_maths.log1p(excess.convert(style.dtype))
    line.write(lambda at: line.read(at) - peak - logarithm)


def _moments(
    line: _Line, style: LineStyle, sizes: LineSizes, factor: Value
) -> tuple[Value, Value, Value]:
    """The rounded mean, that mean's error, and the variance, of the line times `factor`.

    rms_norm takes the mean to be 0.
    """
    share = 1 / sizes.length.convert(float64)
    if style.op == "rms_norm":
        (squares,) = line.fold("sum", lambda at: [(x := line.read(at) * factor) * x])
        zero = line.k.constant(0, style.dtype)
        return zero, zero, squares * share
    (total,) = line.fold("sum", lambda at: [line.read(at) * factor])
    mean = (total * share).convert(style.dtype)

    def powers(at: _Cursor) -> list[Value]:
        centred = line.read(at) * factor - mean
        return [centred, centred * centred]

    residue, squares = (total * share for total in line.fold("sum", powers, count=2))
    return mean, residue.convert(style.dtype), line.k.max(0, squares - residue * residue)


def _standardise(line: _Line, style: LineStyle, sizes: LineSizes) -> None:
    k, limits = line.k, np.finfo(style.dtype)
    one = k.constant(1, style.dtype, 1 if style.horizontal else style.lanes)
    factor, mean, shift, scale = (k.variable(one) for _ in range(4))
    attempt = k.variable(0)
    # If the squares overflow or vanish, the moments are computed again, scaled by a power of two.
    for _ in k.loop_while(lambda: attempt.value < 2):
        mean.value, shift.value, variance = _moments(line, style, sizes, factor.value)
        wide = factor.value.convert(float64)
        variance += sizes.eps_bits.view(float64) * wide * wide
        scale.value = (1 / vector_maths.sqrt(variance)).convert(style.dtype)
        small, finite = variance < float(limits.tiny / limits.eps), variance < float(limits.max)
        again = (attempt.value == 0) & (small | ~finite).any()
        with k.when(again):
            step = 2.0 ** (limits.maxexp * 5 // 8)
            factor.value = k.where(small, step, k.where(finite, one, 1 / step))
        attempt.value = k.where(again, 1, 2)

    def normalised(at: _Cursor) -> Value:
        value = line.read(at) * factor.value
        value = (
            value if style.op == "rms_norm" else value - mean.value - shift.value
        ) * scale.value
        value = value * line.read(at, "weight") if "weight" in style.names else value
        return value + line.read(at, "bias") if "bias" in style.names else value

    line.write(normalised)


NORMALISERS = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "layer_norm": _standardise,
    "rms_norm": _standardise,
}


def lines_kernel(k: KernelBuilder, style: LineStyle, sizes: LineSizes) -> None:
    *outer, columns = sizes.kept
    extent = (sizes.reduced[-1] if style.horizontal else columns).extent
    normalise = NORMALISERS[style.op]
    arrays = [access.array(k, i) for i, access in enumerate((*style.reads, *style.epilogue.arrays))]
    for *place, block in each_unit(k, [*(axis.extent for axis in outer), sizes.blocks]):
        first = k.min(block * sizes.block, columns.extent - sizes.block)
        for count in by_length(k, extent, style.lanes, style.may_be_short):
            block_lines = sizes.block if style.horizontal or count is None else style.lanes
            for column in tile_starts(k, block_lines, 1 if style.horizontal else style.lanes):
                starts = pointers_at(arrays, [*place, first + column], strides_by_array(sizes.kept))
                normalise(_Line(k, style, sizes, starts, count), style, sizes)
