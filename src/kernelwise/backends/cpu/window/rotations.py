"""Lets a depthwise kernel run a convolution whose groups of channels fit within a vector.

Lane `l` of diagonal `d` holds the weight from input `l` to output `l - d`, counted round a group.
So each diagonal is a depthwise filter, whose sums lie `d` lanes from where they belong. By Horner's
rule, rotating the sums by one lane between diagonals brings them all home. Every lane does useful
work, and no input of one group meets a weight of another.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.loops import nested_loops, strided_offset
from kernelwise.backends.cpu.common.strided import cast_through
from kernelwise.backends.cpu.gemm.pack import Packing, Weights
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths.casts import carrier
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution
from kernelwise.runtime.parameters import Dynamic, Number

PACKING_CYCLES = 2.5  # for each weight


def rotate(sums: Value, group_size: int) -> Value:
    lanes = range(sums.lanes)
    return sums.shuffle([n // group_size * group_size + (n + 1) % group_size for n in lanes])


class _PackStyle(NamedTuple):
    group_size: int
    lanes: int
    dtypes: tuple[np.dtype, ...]  # that a weight is cast through


class _PackSizes(NamedTuple):
    channels: Number
    window: Dynamic[tuple[int, ...]]
    strides: Dynamic[tuple[int, ...]]  # by output, by input, and then along the window


def _pack_kernel(k: KernelBuilder, style: _PackStyle, sizes: _PackSizes) -> None:
    """Packs a vector of channels in each unit, by falling diagonal, then tap, then lane."""
    size, lanes, dtypes = style
    weight, packed = k.array(0, carrier(dtypes[0])), k.array(1, dtypes[-1])
    taps = prod(sizes.window, start=k.index(1))
    for vector in k.range(k.begin, k.end):
        first = k.min(vector * lanes, sizes.channels - lanes)
        for step, lane in nested_loops(k, [size, lanes]):
            output = first + (lane & -size) + ((lane + step + 1) & (size - 1))
            at = k.variable((vector * size + step) * taps * lanes + lane)
            for tap in nested_loops(k, sizes.window):
                place = strided_offset(k, [output, lane & (size - 1), *tap], sizes.strides)
                packed.store(at.value, cast_through(weight.plus_bytes(place).scalar(), *dtypes))
                at.value += lanes


def pack_diagonals(
    problem: Problem[Convolution], weights: Weights, lanes: int, at: int, threads: int
) -> Packing:
    outputs, (inputs, *window), groups, start = weights
    dtypes = problem.inputs[1].dtype, problem.detail.dtype, problem.detail.epilogue.accumulator
    channels, moving = groups.extent * outputs.extent, [axis for axis in window if axis.extent > 1]
    strides = tuple(axis.stride for axis in (outputs, inputs, *moving))
    sizes = _PackSizes(channels, tuple(axis.extent for axis in moving), strides)
    vectors = ceil_div(channels, lanes)
    count = vectors * lanes * inputs.extent * prod(sizes.window)
    style, seconds = (
        _PackStyle(inputs.extent, lanes, dtypes),
        speeds.cycle_seconds(PACKING_CYCLES * count),
    )
    places = [(0, start), (1, at)]
    launch = make_launch(_pack_kernel, style, sizes, places, vectors, seconds, threads)
    return Packing([launch], count * dtypes[-1].itemsize)
