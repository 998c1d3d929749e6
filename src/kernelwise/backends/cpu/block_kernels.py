"""The kernel that converts to and from layouts with blocks of channels."""

from kernelwise.backends.cpu import speeds
from kernelwise.backends.cpu.declare import cpu_kernel, generated_dtypes
from kernelwise.backends.cpu.sweep_kernels import sweep_launch
from kernelwise.core.kernel import Unsupported
from kernelwise.core.plan import Plan
from kernelwise.core.problem import Problem
from kernelwise.ops.reblocking import Reblocking


def _fits(problem: Problem) -> object:
    if not isinstance(problem.detail, Reblocking):
        return Unsupported("the blocks of channels stay as they are")
    return problem.detail.expr.op == "input" or generated_dtypes(problem)


def _seconds(problem: Problem) -> float:
    moved = problem.output.nbytes + problem.inputs[0].nbytes
    return speeds.roofline(problem.output.size / 4, moved)


@cpu_kernel(("convert_layout",), supports=_fits, cost=_seconds)
def simd_blocks(problem: Problem, threads: int) -> Plan:
    launches = [
        sweep_launch(sweep, list(enumerate(starts, start=2 - len(starts))), threads)
        for sweep, starts in problem.detail.pieces(problem.inputs[0], problem.output)
        if sweep.size
    ]
    return Plan(tuple(launches))
