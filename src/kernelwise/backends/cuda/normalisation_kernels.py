"""The kernels for softmax, layer_norm and batch_norm."""

from kernelwise.backends.cuda import launches, speeds
from kernelwise.backends.cuda.folding import shared_out
from kernelwise.backends.cuda.folds import ordered
from kernelwise.backends.cuda.launches import Buffer, Draft, count
from kernelwise.backends.cuda.normalisation_code import Normalising, lines_kernel
from kernelwise.backends.cuda.sweep_kernels import best_sweep
from kernelwise.codegen.language.gpu import Late
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sweep import Axis, Sweep
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.normalisations import Normalisation

_INSTRUCTIONS = 30  # for an element
_LINE_WORDS_IN_A_BLOCK = 1024  # a block's threads share its registers; with more, ptxas spills


def cuda_lines(problem: Problem, block: int, pack_bytes: int) -> Draft:
    detail: Normalisation = problem.detail
    output, buffers = problem.output, launches.buffers_of(problem)
    launches.require_real(detail.epilogue.expr)
    if not output.size:
        return Draft()
    axes = [*map(Axis, output.shape, zip(*detail.strides, output.strides, strict=True))]
    kept = ordered((axis for n, axis in enumerate(axes) if n not in detail.axes), 0)
    depth = ordered((axes[n] for n in detail.axes), 0)
    # Numbers of 8 bytes take twice the registers, and each line has several of its own.
    words = detail.epilogue.accumulator.itemsize // 4
    lines_per_thread = min(4, _LINE_WORDS_IN_A_BLOCK // block) // words
    lines, accesses, blocks, wide = shared_out(
        kept, depth, buffers, block, pack_bytes, _INSTRUCTIONS * words, lines_per_thread
    )
    whole = Normalising(
        problem.op,
        problem.names,
        detail.epilogue.accumulator,
        detail.epilogue.expr,
        accesses,
        lines,
        Late(count(depth)),
        detail.eps,
    )
    moved = output.nbytes + problem.inputs[0].nbytes * (1 if lines.team.turns is not None else 2)
    threads = blocks * block * lines.team.lanes
    return Draft(
        (launches.launch(lines_kernel, whole, buffers, blocks, block, wide),),
        speeds.roofline(moved, output.size * _INSTRUCTIONS, threads),
    )


def cuda_scale(problem: Problem) -> Draft:
    """Each channel's scale into a workspace, then one sweep: (x - mean) * scale + bias."""
    detail: Normalisation = problem.detail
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
    spread = apply("sqrt", apply("add", reads["var"], Expr.constant(detail.eps, dtype)))
    scale = apply("divide", reads.get("weight", Expr.constant(1, dtype)), spread)
    per_channel = (*((strides[channel],) for strides in detail.strides), (dtype.itemsize,))
    first = Sweep(scale, (output.shape[channel],), per_channel)

    centred = apply("subtract", reads["x"], reads["mean"])
    value = apply("multiply", centred, Expr.input(len(inputs), dtype))
    value = apply("add", value, reads["bias"]) if "bias" in reads else value
    along = tuple(dtype.itemsize * (axis == channel) for axis in range(output.ndim))
    expr = detail.epilogue.expr.substitute([value])
    second = Sweep(expr, output.shape, (*detail.strides, along, output.strides))
    workspace = Draft(extras=(first.size * dtype.itemsize,))
    return (
        workspace
        + best_sweep(first, [*inputs, scales])
        + best_sweep(second, [*inputs, scales, result])
    )
