"""Plans `cuda_direct`. Each output reads its own terms, and the caches serve the overlap."""

from kernelwise.backends.cuda.common import launches
from kernelwise.backends.cuda.common.launches import CostedPlan
from kernelwise.backends.cuda.gemm.operands import product_nests
from kernelwise.backends.cuda.reduce.nest import pooling_nest
from kernelwise.backends.cuda.reduce.plan import plan_reduction
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.pooling import Pooling


def cuda_direct(problem: Problem, block: int, pack_bytes: int) -> CostedPlan:
    launches.require_plain_layout(problem)
    launches.require_real(problem.detail.epilogue.expr)
    pools = isinstance(problem.detail, Pooling)
    plan, nests = (CostedPlan(), [pooling_nest(problem)]) if pools else product_nests(problem)
    for nest in nests:
        plan += plan_reduction(nest, plan.spare_slot(problem), block, pack_bytes)
    return plan
