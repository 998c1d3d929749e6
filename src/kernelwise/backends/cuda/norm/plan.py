"""Plans `cuda_scale` for batch_norm, and `cuda_lines` for the softmaxes and the other norms."""

from kernelwise.backends.cuda.common import launches
from kernelwise.backends.cuda.common.launches import Buffer, CostedPlan, count, loop_axes
from kernelwise.backends.cuda.norm import cost
from kernelwise.backends.cuda.norm.emit import NormParameters, norm_kernel
from kernelwise.backends.cuda.reduce.emit_lines import Team
from kernelwise.backends.cuda.reduce.teams import LineAxes, bind_lines, choose_team, unrolled_team
from kernelwise.backends.cuda.sweep.plan import best_sweep
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.core.arrays.sweep import Axis, Sweep
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.normalisations import Normalisation

_LINE_WORDS_IN_A_BLOCK = 1024  # A block's threads share its registers. With more, ptxas spills.


def cuda_lines(problem: Problem[Normalisation], block: int, pack_bytes: int) -> CostedPlan:
    detail, output, buffers = problem.detail, problem.output, launches.buffers_of(problem)
    epilogue, dtype = detail.epilogue.expr, detail.epilogue.accumulator
    launches.require_real(epilogue)
    if not output.size:
        return CostedPlan()
    every = [*map(Axis, output.shape, zip(*detail.strides, output.strides, strict=True))]
    kept = loop_axes((axis for n, axis in enumerate(every) if n not in detail.axes), 0)
    axes = LineAxes(kept, loop_axes((every[n] for n in detail.axes), 0), buffers)
    # Numbers of 8 bytes take twice the registers, and each line has several of its own.
    words = dtype.itemsize // 4
    max_lines = min(4, _LINE_WORDS_IN_A_BLOCK // block) // words
    team = choose_team(axes, block, pack_bytes, cost.INSTRUCTIONS_PER_ELEMENT * words, max_lines)
    formula, length = (problem.op, problem.names, dtype, epilogue), count(axes.reduced)

    def planned(team: Team) -> CostedPlan:
        lines, accesses, blocks, wide = bind_lines(axes, team, block)
        parameters = NormParameters(*formula, accesses, lines, length, detail.eps)
        launch = launches.launch(norm_kernel, parameters, buffers, blocks, block, wide)
        return CostedPlan((launch,), cost.seconds(problem, team, blocks * block))

    if not team.along or not is_symbolic(length):
        return planned(team)
    unrolled, fits = unrolled_team(team, length, block)
    return planned(unrolled).only_if(fits) + planned(team).only_if(1 - fits)


def cuda_scale(problem: Problem[Normalisation]) -> CostedPlan:
    """Writes each channel's scale to a workspace, then sweeps (x - mean) * scale + bias."""
    detail = problem.detail
    output, dtype = problem.output, detail.epilogue.accumulator
    launches.require_plain_layout(problem)
    launches.require_real(detail.epilogue.expr)
    *inputs, result = launches.buffers_of(problem)
    reads = {
        name: Expr.input(buffer.slot, buffer.dtype).cast(dtype)
        for name, buffer in zip(problem.names, inputs, strict=True)
    }

    def apply(op: str, *args: Expr) -> Expr:
        return Expr(op, dtype, args)

    (channel,), scales = detail.axes, Buffer(len(inputs) + 1, dtype)
    deviation = apply("sqrt", apply("add", reads["var"], Expr.constant(detail.eps, dtype)))
    scale = apply("divide", reads.get("weight", Expr.constant(1, dtype)), deviation)
    per_channel = (*((strides[channel],) for strides in detail.strides), (dtype.itemsize,))
    first = Sweep(scale, (output.shape[channel],), per_channel)

    centred = apply("subtract", reads["x"], reads["mean"])
    value = apply("multiply", centred, Expr.input(len(inputs), dtype))
    value = apply("add", value, reads["bias"]) if "bias" in reads else value
    along = tuple(dtype.itemsize * (axis == channel) for axis in range(output.ndim))
    expr = detail.epilogue.expr.substitute([value])
    second = Sweep(expr, output.shape, (*detail.strides, along, output.strides))
    plan = CostedPlan(extras=(first.size * dtype.itemsize,)) + best_sweep(first, [*inputs, scales])
    return plan + best_sweep(second, [*inputs, scales, result])
