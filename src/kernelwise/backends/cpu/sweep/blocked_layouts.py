"""The kernel that converts to and from layouts with blocks of channels."""

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, supports_dtypes
from kernelwise.backends.cpu.sweep.plan import sweep_launch
from kernelwise.core.arrays.dtypes import uint8
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.blocked_layouts import Reblocking


def zero_padding_launches(problem: Problem, axis: int, channels: int) -> list[Launch]:
    """The launch that zeroes the padding in a blocked output's last block, if it has any."""
    output = problem.output
    blocks, rest = divmod(channels, output.shape[-1] if problem.detail.roles.block else 1)
    if not rest:
        return []
    shape = (*output.shape[:axis], 1, *output.shape[axis + 1 : -1], output.shape[-1] - rest)
    sweep = Sweep(Expr.constant(0, uint8), (*shape, output.dtype.itemsize), ((*output.strides, 1),))
    start = blocks * output.strides[axis] + rest * output.strides[-1]
    return [sweep_launch(sweep, [(len(problem.inputs), start)], 1)]


def _fits(problem: Problem) -> object:
    if not isinstance(problem.detail, Reblocking):
        return Unsupported("the blocks of channels stay as they are")
    return problem.detail.expr.op == "input" or supports_dtypes(problem)


def _seconds(problem: Problem) -> float:
    moved = problem.output.nbytes + problem.inputs[0].nbytes
    return speeds.roofline(problem.output.size / 4, moved)


@cpu_kernel(("convert_layout",), supports=_fits, cost=_seconds)
def simd_blocks(problem: Problem[Reblocking], threads: int) -> Plan:
    launches = [
        sweep_launch(sweep, list(enumerate(starts, start=2 - len(starts))), threads)
        for sweep, starts in problem.detail.pieces(problem.inputs[0], problem.output)
        if sweep.size
    ]
    return Plan(tuple(launches))
