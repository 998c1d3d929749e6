"""The int8 depthwise convolution. A vector runs along the channels, and slides along a row.

Each 32-bit lane holds one channel's values from several rows of the window, so a dot product does
a column of taps at once. A column is put together once, and serves each output that it is under.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.loops import each_unit
from kernelwise.backends.cpu.common.shares import shared_block
from kernelwise.backends.cpu.common.strided import EpilogueStore
from kernelwise.backends.cpu.conv.geometry import Window
from kernelwise.backends.cpu.gemm.row_tiles import ResultRows, Results, describe_results
from kernelwise.backends.cpu.integer.emit import as_first_factor, starting_factor
from kernelwise.backends.cpu.integer.plan import has_plain_operands
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.dot_products import dot
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.targets import InstructionSet
from kernelwise.core.arrays.dtypes import int8, int16, int32, uint8
from kernelwise.core.arrays.integers import ceil_div, even_block, floor_power_of_two
from kernelwise.core.arrays.sizes import maximum
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.system.hardware import host
from kernelwise.ops.integer_products import MAX_DEPTHWISE_TAPS, IntegerProduct
from kernelwise.ops.windows import WindowAxis
from kernelwise.runtime.parameters import Dynamic, Number

_SHORTEST_SPAN = 16  # outputs; a span starts by putting together the columns of its first window
_LONGEST_SPAN = 64


class _Style(NamedTuple):
    height: int  # of the window
    across: Window
    lanes: int
    width: int  # the channels that go through the epilogue together
    epilogue: EpilogueStore


class _Sizes(NamedTuple):
    channels: Number
    down: Dynamic[WindowAxis]
    across: Dynamic[WindowAxis]
    spans: Number  # into which threads divide a row
    span: Number
    block: Number  # the channels of a unit
    results: ResultRows


def _element(isa: InstructionSet) -> np.dtype:
    """Without an instruction for bytes, a dot product of int16 is the fastest."""
    return int8 if isa.dot_product else int16


def _in_lanes(rows: Sequence[Value], element: np.dtype) -> list[Value]:
    """Puts the bytes of neighbouring rows side by side in each lane, as `dot` takes them."""
    count, words = int32.itemsize // element.itemsize, []
    for first in range(0, len(rows), count):
        own = enumerate(rows[first : first + count])
        word = reduce(or_, (row.convert(int32) << 8 * element.itemsize * at for at, row in own))
        words.append(word.view(int16) if element == int16 else as_first_factor(word))
    return words


def _kernel(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    x, zero, weights = k.array(0, uint8), k.array(1, uint8).scalar(), k.array(2, int32)
    results, element = Results(k, style.epilogue, sizes.results, 3), _element(k.isa)
    (window, stride, dilation), lanes, channels = style.across, style.lanes, sizes.channels
    down, across, totals = sizes.down, sizes.across, k.array(results.scratch_number, int32)
    padding = (totals + _LONGEST_SPAN * style.width).view(uint8)
    for at in k.range(0, channels, speeds.CACHE_LINE):
        padding.store(at, zero.spread(speeds.CACHE_LINE))
    outside = _in_lanes([zero.spread(lanes)] * style.height, element)
    taps = range(0, window * dilation, dilation)
    kept = [tap for tap in taps if tap + stride in taps]  # from one output to the next

    def column(rows: list[Pointer], moves: list[Value], at: Index) -> list[Value]:
        words = [k.variable(each) for each in outside]
        with k.when(k.index(at).bits < k.index(across.extent).bits):
            offset = at * channels
            loaded = [row.load(offset & on, lanes) for row, on in zip(rows, moves, strict=True)]
            for word, value in zip(words, _in_lanes(loaded, element), strict=True):
                word.value = value
        return [word.value for word in words]

    def slide(
        rows: list[Pointer],
        moves: list[Value],
        corner: Value,
        count: Value,
        panel: Value,
        at: Value,
    ) -> None:
        planes = range(1 + window * len(outside))
        total, *factors = (weights.load(n * channels + panel + at, lanes) for n in planes)
        total *= starting_factor(zero)
        held = {tap: [*map(k.variable, column(rows, moves, corner + tap))] for tap in kept}
        for done in k.range(count):
            columns = {
                tap: [word.value for word in held[tap]]
                if tap in held
                else column(rows, moves, corner + done * stride + tap)
                for tap in taps
            }
            sums, words = total, (word for tap in taps for word in columns[tap])
            for word, factor in zip(words, factors, strict=True):
                sums = dot(sums, word, factor.view(element))
            for tap in kept:
                for variable, word in zip(held[tap], columns[tap + stride], strict=True):
                    variable.value = word
            totals.store(done * style.width + at, sums)

    blocks = (channels + (sizes.block - 1)) // sizes.block
    for image, y, span, block in each_unit(k, [channels, k.index(down.out), sizes.spans, blocks]):
        first = span * sizes.span
        count, corner = k.min(across.out - first, sizes.span), first * stride - across.before
        starts, moves = [], []  # A row of padding has one pixel, and does not move along.
        for tap in range(style.height):
            line = y * down.stride + tap * down.dilation - down.before
            inside = line.bits < k.index(down.extent).bits
            there = x + (image * down.extent + line) * across.extent * channels
            starts.append(Pointer.at(k.where(inside, there.address, padding.address)))
            moves.append(k.where(inside, -1, 0))
        pixel = (image * down.out + y) * across.out + first
        stop = k.min((block + 1) * sizes.block, channels)
        for unmoved in k.range(block * sizes.block, stop, style.width):
            panel = k.min(unmoved, channels - style.width)
            for at in k.range(0, style.width, lanes):
                slide([start + panel + at for start in starts], moves, corner, count, panel, at)
            results.finish(totals, style.width, pixel, count, panel, style.width)


def _planes(weight: np.ndarray, element: np.dtype) -> np.ndarray:
    """Each channel's sum of weights, and then a plane of words for each that a window has."""
    channels, count = len(weight), int32.itemsize // element.itemsize
    columns = weight.reshape(channels, -1, weight.shape[-1]).mT
    padded = np.pad(columns, ((0, 0), (0, 0), (0, -columns.shape[-1] % count)))
    words = padded.astype(element, order="C").view(int32).reshape(channels, -1)
    return np.ascontiguousarray(np.vstack([columns.sum((1, 2), dtype=int32), words.T]))


def _supports(problem: Problem[IntegerProduct]) -> object:
    detail = problem.detail
    if not detail.inputs == detail.outputs == 1:
        return Unsupported("a group has more than one channel")
    if len(detail.window_axes) > 2 or detail.taps > MAX_DEPTHWISE_TAPS:
        return Unsupported("the window is too large")
    return has_plain_operands(problem)


def _lanes(detail: IntegerProduct) -> int:
    return min(target().isa.vector_bytes // int32.itemsize, floor_power_of_two(detail.groups))


def _seconds(problem: Problem[IntegerProduct]) -> float:
    detail = problem.detail
    per_vector = 0.7 * detail.taps + speeds.epilogue_cycles(detail.epilogue.expr)
    moved = problem.inputs[0].nbytes + problem.output.nbytes
    return speeds.roofline(problem.output.size / _lanes(detail) * per_vector, moved)


@cpu_kernel(("integer_conv",), supports=_supports, cost=_seconds)
def simd_integer_depthwise(problem: Problem[IntegerProduct], threads: int) -> Plan:
    detail, element, weight = problem.detail, _element(target().isa), problem.detail.weight
    assert weight is not None
    planes = cached_from_constants([weight], (__name__, element), lambda: _planes(weight, element))
    down, across = (WindowAxis(), *detail.window_axes)[-2:]
    epilogue, results, places = describe_results(problem)
    # Each vector of channels goes over the span's inputs again, so they should stay in L1.
    fitting = host().l1_bytes // 2 // (detail.groups * (down.window * across.stride + 1))
    span = even_block(maximum(1, across.out), min(max(_SHORTEST_SPAN, fitting), _LONGEST_SPAN))
    spans = ceil_div(across.out, span)
    strips = detail.images * down.out * spans
    block = shared_block(detail.groups, strips, threads, speeds.CACHE_LINE, detail.groups)
    sizes = _Sizes(detail.groups, down, across, spans, span, block, results)
    window = Window(across.window, across.stride, across.dilation)
    lanes = _lanes(detail)
    width = min(2 * lanes, floor_power_of_two(detail.groups))
    style = _Style(down.window, window, lanes, width, epilogue)
    places = [(0, 0), (2, 0), (len(problem.inputs) + 1, 0), *places]
    units, seconds = strips * ceil_div(detail.groups, block), _seconds(problem.at_example)
    scratch = _LONGEST_SPAN * width * int32.itemsize + detail.groups + speeds.CACHE_LINE
    launch = make_launch(_kernel, style, sizes, places, units, seconds, threads, scratch)
    return Plan((launch,), (planes,), serves_all_sizes=True)
