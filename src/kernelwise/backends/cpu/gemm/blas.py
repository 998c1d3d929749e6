"""NumPy's BLAS, as one more candidate for matmul and linear."""

from functools import cache
from typing import Any

import numpy as np
import threadpoolctl

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, supports_dtypes, target
from kernelwise.backends.cpu.sweep.plan import sweep_launch
from kernelwise.core import settings
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan, python_plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.products import Contraction

_SPIN_SECONDS = 0.12
_CALL_SECONDS = 4e-6
_SHARE_OF_PEAK = 0.7  # It is low, so that BLAS is chosen only where it has been measured to win.
_PER_MATRIX_SECONDS = 2e-7
_PER_ELEMENT_SECONDS = 1e-9  # This matters where the depth is short.
# These matter where the result is small or narrow. They are the cost of each index of the depth,
# and of packing each row and column at that index.
_PER_DEPTH_SECONDS, _PER_PACKED_SECONDS = 8e-9, 1.5e-10


@cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _supports(problem: Problem[Contraction]) -> object:
    if problem.detail is None:
        return supports_dtypes(problem)
    dtype = problem.output.dtype
    mixed = any(x.dtype != dtype for x in problem.inputs[:2])
    if mixed or dtype not in (dtypes.float32, dtypes.float64, *dtypes.COMPLEX):
        return Unsupported("BLAS takes float32, float64 or complex numbers throughout")
    if problem.detail.epilogue.expr.op != "input" and not (answer := supports_dtypes(problem)):
        return answer
    limit, forced = settings.current().threads, settings.current().kernel is not None
    if problem.in_graph and limit > 1 and dtype.kind != "c" and not forced:
        return Unsupported("its threads would go on spinning while the graph's other steps run")
    if any(pool["num_threads"] > limit for pool in _libraries().info()):
        return Unsupported(f"BLAS would use more than {limit} threads")
    return True


def _seconds(problem: Problem[Contraction]) -> float:
    output, depth = problem.output, problem.detail.depth
    per_cycle = 2 * target().isa.vector_bytes / output.dtype.itemsize * _SHARE_OF_PEAK
    moved = output.nbytes + 2 * sum(operand.nbytes for operand in problem.inputs)
    seconds = speeds.roofline(output.size * depth / per_cycle, moved) / settings.current().threads
    sides = output.shape[-2:]
    packed = sum(sides) if len(sides) == 2 and min(sides) > 1 else 0
    per_matrix = _PER_MATRIX_SECONDS + depth * (_PER_DEPTH_SECONDS + packed * _PER_PACKED_SECONDS)
    matrices = float(np.prod(output.shape[:-2]))
    return _CALL_SECONDS + seconds + per_matrix * matrices + output.size * _PER_ELEMENT_SECONDS


@cpu_kernel(("matmul", "linear"), supports=_supports, cost=_seconds, spin_seconds=_SPIN_SECONDS)
def blas(problem: Problem[Contraction], threads: int) -> Plan:
    """The epilogue, if there is one, is a sweep over the result."""
    transposes = problem.op == "linear"

    def multiply(a: Any, b: Any, *others: Any) -> None:
        with np.errstate(all="ignore"):
            np.matmul(a, b.T if transposes else b, out=others[-1])

    plan, epilogue, output = python_plan(problem, multiply), problem.detail.epilogue, problem.output
    if epilogue.expr.op == "input" or not output.size:
        return plan
    strides = (output.strides, *(s for _, s in epilogue.operands), output.strides)
    sweep = Sweep(epilogue.expr, output.shape, strides)
    slots = [len(problem.inputs), *(index for index, _ in epilogue.operands), len(problem.inputs)]
    return Plan((*plan.launches, sweep_launch(sweep, [(slot, 0) for slot in slots], threads)))
