"""NumPy's BLAS, as one more candidate for matmul and linear."""

from functools import cache
from typing import Any

import numpy as np
import threadpoolctl

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, generated_dtypes, target
from kernelwise.backends.cpu.sweep.plan import sweep_launch
from kernelwise.core import settings
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan, python_plan
from kernelwise.core.kernels.problem import Problem

_SPIN_SECONDS = 0.12
_CALL_SECONDS = 4e-6
_SHARE_OF_PEAK = 0.7  # low, so that it serves only where it has been measured to be better
_PER_MATRIX_SECONDS = 2e-7
_PER_ELEMENT_SECONDS = 1e-9  # shows where the sums are short
# These show where the result is small or narrow: the cost of each step of the sum, and of packing
# each row and column in that step.
_PER_STEP_SECONDS, _PER_PACKED_SECONDS = 8e-9, 1.5e-10


@cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _fits(problem: Problem) -> object:
    if problem.detail is None:
        return generated_dtypes(problem)
    dtype = problem.output.dtype
    if dtype not in (dtypes.float32, dtypes.float64, *dtypes.COMPLEX) or any(
        x.dtype != dtype for x in problem.inputs[:2]
    ):
        return Unsupported("BLAS takes float32, float64 or complex numbers throughout")
    if problem.detail.epilogue.expr.op != "input" and not (answer := generated_dtypes(problem)):
        return answer
    limit, forced = settings.current().threads, settings.current().kernel is not None
    if problem.in_graph and limit > 1 and dtype.kind != "c" and not forced:
        return Unsupported("its threads would go on spinning while the graph's other steps run")
    if any(pool["num_threads"] > limit for pool in _libraries().info()):
        return Unsupported(f"BLAS would use more than {limit} threads")
    return True


def _seconds(problem: Problem) -> float:
    output, depth = problem.output, int(problem.detail.depth)
    per_cycle = 2 * target().isa.vector_bytes / output.dtype.itemsize * _SHARE_OF_PEAK
    moved = output.nbytes + 2 * sum(operand.nbytes for operand in problem.inputs)
    seconds = speeds.roofline(output.size * depth / per_cycle, moved) / settings.current().threads
    sides = output.shape[-2:]
    packed = sum(sides) if len(sides) == 2 and min(sides) > 1 else 0
    per_matrix = _PER_MATRIX_SECONDS + depth * (_PER_STEP_SECONDS + packed * _PER_PACKED_SECONDS)
    return (
        _CALL_SECONDS
        + seconds
        + per_matrix * float(np.prod(output.shape[:-2]))
        + output.size * _PER_ELEMENT_SECONDS
    )


@cpu_kernel(("matmul", "linear"), supports=_fits, cost=_seconds, lingers=_SPIN_SECONDS)
def blas(problem: Problem, threads: int) -> Plan:
    """The epilogue, if there is one, is a sweep over the result."""
    transposes = problem.op == "linear"

    def multiply(a: Any, b: Any, *others: Any) -> None:
        with np.errstate(all="ignore"):
            np.matmul(a, b.T if transposes else b, out=others[-1])

    plan, epilogue, output = python_plan(problem, multiply), problem.detail.epilogue, problem.output
    if epilogue.expr.op == "input" or not output.size:
        return plan
    sweep = Sweep(
        epilogue.expr,
        output.shape,
        (output.strides, *(s for _, s in epilogue.operands), output.strides),
    )
    slots = [len(problem.inputs), *(index for index, _ in epilogue.operands), len(problem.inputs)]
    return Plan((*plan.launches, sweep_launch(sweep, [(slot, 0) for slot in slots], threads)))
