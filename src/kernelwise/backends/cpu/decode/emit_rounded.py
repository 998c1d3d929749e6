"""Kernel code that rounds x to int8 in groups, and multiplies those by 4-bit codes as integers.

A rounded group is stored as its counts, then its step as a float32, then minus the counts' sum.
"""

from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.loops import each_unit
from kernelwise.backends.cpu.decode.codes import PREFETCHED_INPUTS, CodeSizes, CodeStyle, Columns
from kernelwise.backends.cpu.gemm import row_tiles
from kernelwise.backends.cpu.gemm.row_tiles import Results
from kernelwise.codegen.language import dot_products
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.shuffles import fold_lanes
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths.arithmetic import rint
from kernelwise.core.arrays.dtypes import float32, int8, int16, int32, uint8
from kernelwise.ops.packed_codes import PANEL, WORD
from kernelwise.ops.quantised_linear import ROUNDED_PEAK


def group_bytes(group: int) -> int:
    return group + float32.itemsize + int32.itemsize


class RoundingStyle(NamedTuple):
    group: int


def rounding_kernel(k: KernelBuilder, style: RoundingStyle, _: object) -> None:
    """A unit is a group."""
    for number in k.range(k.begin, k.end):
        values = k.array(0, float32).load(number * style.group, style.group)
        # Among the bits of magnitudes, a NaN's are the largest.
        step = fold_lanes(abs(values).view(int32), k.max).view(float32) / ROUNDED_PEAK
        ratios = values / k.max(step, np.finfo(float32).smallest_normal)
        counts = rint(k.min(k.max(ratios, -ROUNDED_PEAK), ROUNDED_PEAK)).convert(int32)
        place = k.array(1, int8) + number * group_bytes(style.group)
        place.store(0, counts.convert(int8))
        (place + style.group).view(float32).store(0, step + (step - step))  # Infinity becomes NaN.
        (place + style.group).view(int32).store(1, -fold_lanes(counts, Value.__add__))


def _add_group(
    k: KernelBuilder,
    style: CodeStyle,
    groups: list[Pointer],
    columns: list[Columns],
    at: Value,
    block: Value,
    sums: Pointer,
) -> None:
    """Add the products of one group in each row, which starts at input `at`."""
    in_pairs, tile = dot_products.has_pair_sums(k.isa), style.tile
    first_dtype = dot_products.first_byte_dtype(k.isa)
    counts = k.accumulators(len(groups), len(columns), int16 if in_pairs else int32)
    for word in range(style.rounded_group // WORD):
        for each in columns[:: PANEL // tile.lanes]:
            each.place(at + (word * WORD + PREFETCHED_INPUTS)).prefetch()
        for half in (0, 1):
            codes = [(x.word(at + word * WORD) >> 4 * half).view(uint8) & 15 for x in columns]
            for row, group in enumerate(groups):
                four = group.view(int32).broadcast(2 * word + half).view(int8)
                for v, own in enumerate(codes):
                    if not in_pairs:
                        counts[row, v] = dot_products.dot(
                            counts[row, v], own.view(first_dtype), four
                        )
                    else:  # 16 products of at most 15 * 127 fit a lane.
                        counts[row, v] += dot_products.pair_sums(own, four)
    for v, own_columns in enumerate(columns):
        scale, zero = own_columns.scale(block), own_columns.zero(block)
        for row, group in enumerate(groups):
            tail, place = group + style.rounded_group, sums + (row * tile.width + v * tile.lanes)
            total = dot_products.widened_sums(counts[row, v]) if in_pairs else counts[row, v]
            less = tail.view(int32).broadcast(1)
            if zero.known is None:  # Both fit 16 bits, and the zero's upper half is empty.
                total = dot_products.dot(total, zero.view(int16), less.view(int16))
            else:
                total += less * zero
            factor = scale * tail.view(float32).broadcast()
            place.store(0, k.fma(total.convert(float32), factor, place.load()))


def rounded_kernel(k: KernelBuilder, style: CodeStyle, sizes: CodeSizes) -> None:
    """Array 0 holds the rounded groups."""
    tile, results = style.tile, Results(k, style.epilogue, sizes.results, style.first_result)
    sums, group = k.array(results.scratch_number, float32), style.rounded_group
    row_bytes = sizes.depth // group * group_bytes(group)
    for number, unit in each_unit(
        k, [sizes.rows, (sizes.outputs + (tile.width - 1)) // tile.width]
    ):
        start, column = number * sizes.block_rows, unit * tile.width
        rows, panel = k.min(sizes.rows - start, sizes.block_rows), unit * (tile.width // PANEL)
        x = k.array(0, int8) + start * row_bytes
        columns = [Columns(k, style, sizes, panel, at) for at in range(0, tile.width, tile.lanes)]
        for _, first, height in row_tiles.each_tile(rows, row_tiles.tile_count(rows, tile.rows)):
            for known in row_tiles.by_height(height, style.heights):
                for at in range(0, known * tile.width, tile.lanes):
                    sums.store(at, k.constant(0, float32, tile.lanes))
                a = [x + k.min(first + row, rows - 1) * row_bytes for row in range(known)]
                offset = k.variable(0)
                for block in k.range(sizes.panel_blocks):
                    begin = block * sizes.block
                    for place in k.range(begin, k.min(begin + sizes.block, sizes.depth), group):
                        groups = [row + offset.value for row in a]
                        _add_group(k, style, groups, columns, place, block, sums)
                        offset.value += group_bytes(group)
            for width in style.widths.each(sizes.outputs - column):
                results.finish(sums, tile.width, start + first, height, column, width)
