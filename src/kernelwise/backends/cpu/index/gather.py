"""The kernel that picks slices of an array by index."""

from math import prod
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import loops, speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.partial_vectors import by_length, has_masks, may_be_below
from kernelwise.backends.cpu.common.shares import shared_block
from kernelwise.backends.cpu.index.bounds import bounds_check, each_run, reporting_bounds, within
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.integers import ceil_div, floor_power_of_two
from kernelwise.core.arrays.sizes import example, same, typical
from kernelwise.core.arrays.sweep import Axis, merge_axes
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import STATUS, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Dynamic, Number, Static

_LEAST_PIECE = 4096  # elements


class GatherStyle(NamedTuple):
    word: np.dtype  # as wide as an element
    index_dtype: np.dtype
    lanes: int  # more than 1 if a line is contiguous on both sides
    indices_in_line: bool  # each element of a line has its own index, rather than the whole line
    may_be_short: bool  # a line may have fewer elements than lanes


class GatherSizes(NamedTuple):
    """Each axis has strides for x, the indices and the output. The indexed axis has 0 for x."""

    outer: Dynamic[tuple[Axis, ...]]
    line: Dynamic[Axis]
    last_index: Number  # larger indices are clamped to this
    index_stride: Number  # the bytes in x from one index to the next
    piece: Number  # of a line, in a unit of work. The last one is moved back to fit
    pieces: Number


def _gather_lines(k: KernelBuilder, style: GatherStyle, sizes: GatherSizes) -> None:
    arrays = [k.array(0, style.word), k.array(1, style.index_dtype), k.array(2, style.word)]
    line = sizes.line

    def offset_of(index: Value) -> Value:
        return within(index, sizes.last_index) * k.index(sizes.index_stride)

    def copy_line(places: list[Pointer], lanes: int) -> None:
        for start in loops.tile_starts(k, sizes.piece, lanes):
            source, index, place = loops.pointers_at(
                places, [start], loops.strides_by_array([line])
            )
            if style.indices_in_line:
                source = source.plus_bytes(offset_of(index.scalar()))
            place.store(0, source.load(0, lanes))

    counts = [k.index(n) for n in (*(axis.extent for axis in sizes.outer), sizes.pieces)]
    for *at, piece in loops.each_unit(k, counts):
        first = k.min(piece * sizes.piece, line.extent - sizes.piece)
        strides = loops.strides_by_array([*sizes.outer, line])
        x, indices, out = loops.pointers_at(arrays, [*at, first], strides)
        if not style.indices_in_line:
            x = x.plus_bytes(offset_of(indices.scalar()))
        for count in by_length(k, k.index(sizes.piece), style.lanes, style.may_be_short):
            if count is not None and has_masks(k.isa, style.word):
                mask = k.first_lanes(count, style.lanes)
                out.store(0, x.load(0, mask=mask), mask)
            else:
                copy_line([x, indices, out], style.lanes if count is None else 1)


def _gather_elements(k: KernelBuilder, style: GatherStyle, sizes: GatherSizes) -> None:
    """For contiguous arrays of one axis. The elements are the units, and it checks the indices."""
    x, indices, out = k.array(0, style.word), k.array(1, style.index_dtype), k.array(2, style.word)
    last, status = sizes.last_index, k.array(3, dtypes.uint8)
    for at, index, lanes in each_run(indices, k.begin, k.end, last, style.word, status):
        out.store(at, x.load(index, lanes))


def _fits(problem: Problem) -> object:
    size = problem.output.dtype.itemsize
    return size in dtypes.UNSIGNED or Unsupported(f"elements of {size} bytes are left to NumPy")


def _seconds(problem: Problem) -> float:
    output = problem.output.at_example()
    return speeds.roofline(output.size / 2, 2 * output.nbytes)


@cpu_kernel(("gather",), supports=_fits, cost=_seconds)
def simd_gather(problem: Problem[int], threads: int) -> Plan:
    """Copies one innermost line at a time, in the output's memory order."""
    (x, indices), output, picked = problem.inputs, problem.output, problem.detail
    if not output.size:
        return Plan(bounds_check(problem, 1, threads))
    walk = enumerate(zip(output.shape, x.strides, output.strides, strict=True))
    axes = [
        Axis(n, (0, indices.strides[0], written) if axis == picked else (read, 0, written))
        for axis, (n, read, written) in walk
        if typical(n, 2) > 1
    ]
    once = Axis(1, (0, 0, 0))
    axes.sort(key=lambda axis: -abs(example(axis.strides[-1])))
    *outer, line = merge_axes(axes) or [once]
    size = output.dtype.itemsize
    widest = target().isa.vector_bytes // size if same(line.strides, (size, 0, size)) else 1
    lanes = min(widest, floor_power_of_two(typical(line.extent, widest)))
    in_line, short = not same(line.strides[1], 0), lanes > 1 and may_be_below(line.extent, lanes)
    style = GatherStyle(dtypes.UNSIGNED[size], indices.dtype, lanes, in_line, short)
    piece, lines = line.extent, prod(axis.extent for axis in outer)
    if is_long := example(line.extent) >= 2 * _LEAST_PIECE:
        piece = shared_block(line.extent, lines, threads, _LEAST_PIECE, line.extent)
    pieces = ceil_div(line.extent, piece) if is_long else 1
    sizes = GatherSizes(
        *(tuple(outer or [once]), line, x.shape[picked] - 1, x.strides[picked]),
        *(piece, pieces if is_long else Static(1)),
    )
    places, units = [(slot, 0) for slot in range(3)], lines * pieces
    seconds = _seconds(problem) - speeds.CALL
    dense = (0, indices.dtype.itemsize, size), size
    if not outer and same((line.strides, x.strides[picked]), dense) and x.shape[picked] > 0:
        arrays = [*places, STATUS]
        copy = make_launch(_gather_elements, style, sizes, arrays, line.extent, seconds, threads)
        return Plan((reporting_bounds(copy, problem),))
    copy = make_launch(_gather_lines, style, sizes, places, units, seconds, threads)
    return Plan((*bounds_check(problem, 1, threads), copy))
