"""The kernels for the softmaxes and the norms."""

from math import prod

import numpy as np

from kernelwise.backends.cpu.common.declare import cpu_kernel, supports_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.partial_vectors import may_be_below
from kernelwise.backends.cpu.common.shares import shared_block
from kernelwise.backends.cpu.common.speeds import CACHE_LINE, CALL
from kernelwise.backends.cpu.common.strided import EpilogueStore, VectorAccess
from kernelwise.backends.cpu.norm.cost import norm_seconds
from kernelwise.backends.cpu.norm.emit import NORMALISERS, LineSizes, LineStyle, lines_kernel
from kernelwise.backends.cpu.reduce.fold import split_axes
from kernelwise.backends.cpu.sweep.blocked_layouts import zero_padding_launches
from kernelwise.backends.cpu.sweep.plan import sweep_launch
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, even_block, floor_power_of_two
from kernelwise.core.arrays.sizes import at_least, is_symbolic, maximum, minimum, typical
from kernelwise.core.arrays.sweep import Axis, Sweep
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.normalisations import Normalisation

_LEAST_UNIT_ELEMENTS, _UNIT_ELEMENTS = 1024, 8192
_FEW_LINES, _LONG_LINE = 3, 64
_MAX_CACHED_BYTES = 256 << 10  # of exponentials; a longer line computes them twice


def _choose_lines(
    problem: Problem[Normalisation],
    kept: list[Axis],
    reduced: list[Axis],
    horizontal: bool,
    threads: int,
) -> tuple[LineStyle, int, int]:
    """The style, how many lines one unit normalises, and the longest line that scratch holds."""
    epilogue, length = problem.detail.epilogue, prod(axis.extent for axis in reduced)
    lines, line = (typical(axes[-1].extent, _LONG_LINE) for axes in (kept, reduced))
    # A few interleaved lines cannot fill vectors. They stay in one unit, as they share cache lines.
    few = not horizontal and lines <= _FEW_LINES and line >= _LONG_LINE
    horizontal |= few
    axis, dtype = (reduced if horizontal else kept)[-1], epilogue.accumulator
    # A vertical kernel takes whole cache lines at a time.
    vector_bytes = target().isa.vector_bytes if horizontal else CACHE_LINE
    lanes = min(vector_bytes // dtype.itemsize, floor_power_of_two(line if horizontal else lines))
    together = 1 if horizontal else lanes
    max_cached = _MAX_CACHED_BYTES // (together * dtype.itemsize)
    fits = problem.op == "softmax" and len(reduced) == 1 and at_least(max_cached, length)
    caches, short = None if is_symbolic(fits) else bool(fits), may_be_below(axis.extent, lanes)
    accesses = tuple(
        map(VectorAccess.of, [x.dtype for x in (*problem.inputs, problem.output)], axis.strides)
    )
    reads, store = accesses[:-1], EpilogueStore(epilogue.expr, accesses[-1:])
    style = LineStyle(
        problem.op, problem.names, reads, store, dtype, lanes, horizontal, caches, short
    )
    unit = shared_block(problem.output.size, 1, threads, _LEAST_UNIT_ELEMENTS, _UNIT_ELEMENTS)
    wanted = maximum(unit // length, _FEW_LINES * few)
    return style, even_block(kept[-1].extent, wanted, together), max_cached


@cpu_kernel(tuple(NORMALISERS), supports=supports_dtypes, cost=norm_seconds)
def simd_lines(problem: Problem[Normalisation], threads: int) -> Plan:
    detail, output = problem.detail, problem.output
    if not output.size:
        return Plan(())
    strides = [*detail.strides, output.strides]
    kept, reduced, horizontal = split_axes(output.shape, strides, detail.axes)
    style, block, max_cached = _choose_lines(problem, kept, reduced, bool(horizontal), threads)

    length, blocks = prod(axis.extent for axis in reduced), ceil_div(kept[-1].extent, block)
    eps_bits = int(np.array(detail.eps).view(int64))
    sizes = LineSizes(tuple(kept), tuple(reduced), block, blocks, length, eps_bits, max_cached)
    units, seconds = prod(axis.extent for axis in kept[:-1]) * blocks, norm_seconds(problem) - CALL
    cached = minimum(length, max_cached) * (1 if style.horizontal else style.lanes)
    scratch = maximum(cached, style.lanes) * style.dtype.itemsize * (style.caches_exp is not False)
    places = [(slot, 0) for slot in range(len(strides))]
    launch = make_launch(lines_kernel, style, sizes, places, units, seconds, threads, scratch)
    return Plan((launch,))


@cpu_kernel(("batch_norm",), supports=supports_dtypes, cost=norm_seconds)
def simd_scale(problem: Problem[Normalisation], threads: int) -> Plan:
    """Writes each channel's scale to a workspace, then sweeps (x - mean) * scale + bias."""
    detail, inputs, output = problem.detail, problem.inputs, problem.output
    if not output.size:
        return Plan(())
    dtype, (channel,), channels = detail.epilogue.accumulator, detail.axes, inputs[1].size
    output_slot, scale_slot = len(inputs), len(inputs) + 1

    def operands(*names: str) -> tuple[list[int], list[Expr]]:
        slots = [problem.names.index(name) for name in names if name in problem.names]
        return slots, [
            Expr.input(i, inputs[slot].dtype).cast(dtype) for i, slot in enumerate(slots)
        ]

    def apply(op: str, *args: Expr) -> Expr:
        return Expr(op, dtype, args)

    slots, (var, *weight) = operands("var", "weight")
    deviation = apply("sqrt", apply("add", var, Expr.constant(detail.eps, dtype)))
    scale = apply("divide", weight[0] if weight else Expr.constant(1, dtype), deviation)
    sweep = Sweep(scale, (channels,), (*(inputs[s].strides for s in slots), (dtype.itemsize,)))
    launches = [sweep_launch(sweep, [(slot, 0) for slot in (*slots, scale_slot)], 1)]

    slots, (x, mean, *bias) = operands("x", "mean", "bias")
    value = apply("multiply", apply("subtract", x, mean), Expr.input(len(slots), dtype))
    expr = detail.epilogue.expr.substitute([apply("add", value, *bias) if bias else value])
    assert detail.roles is not None
    strides = {slot: detail.strides[slot] for slot in slots}
    strides |= {scale_slot: detail.roles.per_channel(dtype.itemsize), output_slot: output.strides}
    # One sweep covers the full blocks of channels, and another a last block that is partly filled.
    blocks, rest = divmod(channels, detail.roles.block or 1)
    before, after = output.shape[:channel], output.shape[channel + 1 :]
    for shape, start in ((*before, blocks, *after), 0), ((*before, 1, *after[:-1], rest), blocks):
        if all(shape):
            places = [(slot, start * own[channel]) for slot, own in strides.items()]
            launches.append(sweep_launch(Sweep(expr, shape, (*strides.values(),)), places, threads))
    return Plan(
        (*launches, *zero_padding_launches(problem, channel, channels)),
        (channels * dtype.itemsize,),
    )
