"""The kernels for softmax, layer_norm and batch_norm."""

from __future__ import annotations

from math import prod

import numpy as np

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, generated_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.strided import Access, Ending
from kernelwise.backends.cpu.norm.emit import LineSizes, LineStyle, lines_kernel
from kernelwise.backends.cpu.reduce.kernels import split_axes
from kernelwise.backends.cpu.sweep.blocked_layouts import clearing
from kernelwise.backends.cpu.sweep.emit_rows import CACHE_LINE
from kernelwise.backends.cpu.sweep.plan import sweep_launch
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, even_block, power_of_two_within
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.normalisations import Normalisation

_UNIT_ELEMENTS = 8192
_FEW_LINES, _LONG_LINE = 3, 64
_MAX_KEPT_BYTES = 256 << 10  # of exponentials; a longer line computes them twice


def _seconds(problem: Problem) -> float:
    per_vector = {"softmax": 16, "layer_norm": 6, "batch_norm": 2}[problem.op]
    return speeds.roofline(problem.output.nbytes / 32 * per_vector, 2 * problem.output.nbytes)


@cpu_kernel(("softmax", "layer_norm"), supports=generated_dtypes, cost=_seconds)
def simd_lines(problem: Problem, threads: int) -> Plan:
    detail: Normalisation = problem.detail
    output, dtype = problem.output, detail.epilogue.accumulator
    if not output.size:
        return Plan(())
    others, axes, along = split_axes(output.shape, [*detail.strides, output.strides], detail.axes)
    # Too few interleaved lines to fill vectors. They stay in one unit, as they share cache lines.
    few = not along and others[-1].extent <= _FEW_LINES and axes[-1].extent >= _LONG_LINE
    along |= few
    axis, depth = (axes if along else others)[-1], prod(axis.extent for axis in axes)
    # Across lines, whole cache lines are taken at a time.
    vector_bytes = target().isa.vector_bytes if along else CACHE_LINE
    lanes = min(vector_bytes // dtype.itemsize, power_of_two_within(axis.extent))
    *reads, write = map(
        Access.of, [operand.dtype for operand in (*problem.inputs, output)], axis.strides
    )
    kept_bytes = depth * dtype.itemsize * (1 if along else lanes)
    keeps = problem.op == "softmax" and len(axes) == 1 and kept_bytes <= _MAX_KEPT_BYTES
    style = LineStyle(
        problem.op,
        problem.names,
        tuple(reads),
        Ending(detail.epilogue.expr, (write,)),
        dtype,
        lanes,
        along,
        keeps,
    )
    wanted = max(_UNIT_ELEMENTS // depth, _FEW_LINES * few)
    block = even_block(others[-1].extent, wanted, 1 if along else lanes)
    blocks = ceil_div(others[-1].extent, block)
    sizes = LineSizes(
        tuple(others), tuple(axes), block, blocks, depth, int(np.array(detail.eps).view(int64))
    )
    units, seconds = prod(axis.extent for axis in others[:-1]) * blocks, _seconds(problem)
    places, scratch = [(slot, 0) for slot in range(len(reads) + 1)], kept_bytes * keeps
    launch = make_launch(lines_kernel, style, sizes, places, units, seconds, threads, scratch)
    return Plan((launch,))


@cpu_kernel(("batch_norm",), supports=generated_dtypes, cost=_seconds)
def simd_scale(problem: Problem, threads: int) -> Plan:
    """Each channel's scale into a workspace, then one sweep: (x - mean) * scale + bias."""
    detail: Normalisation = problem.detail
    output, dtype, (channel,) = problem.output, detail.epilogue.accumulator, detail.axes
    if not output.size:
        return Plan(())
    scales, channels = len(problem.inputs) + 1, problem.inputs[1].size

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
    assert detail.roles is not None
    walks = (
        *(detail.strides[slot] for slot in slots),
        detail.roles.per_channel(dtype.itemsize),
        output.strides,
    )
    blocks, rest = divmod(channels, detail.roles.block or 1)
    before, after = output.shape[:channel], output.shape[channel + 1 :]
    parts = [((*before, blocks, *after), 0)] * bool(blocks)
    parts += [((*before, 1, *after[:-1], rest), blocks)] * bool(rest)  # of a last block
    sweeps = [
        sweep_launch(
            Sweep(expr, shape, walks),
            [
                (slot, start * own[channel])
                for slot, own in zip((*slots, scales, scales - 1), walks, strict=True)
            ],
            threads,
        )
        for shape, start in parts
    ]
    return Plan(
        (first, *sweeps, *clearing(problem, channel, channels)), (channels * dtype.itemsize,)
    )
