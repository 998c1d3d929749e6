"""The kernel for a matrix times a few vectors: each result is a fold of products."""

from __future__ import annotations

from kernelwise.backends.cpu.common.declare import cpu_kernel
from kernelwise.backends.cpu.gemm.plan import OPS, is_product, product_in
from kernelwise.backends.cpu.reduce.plan import Fold, fold_plan, fold_seconds
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem

_FEW = 8


def _fits(problem: Problem) -> object:
    if not (answer := is_product(problem)):
        return answer
    product = product_in(problem)
    if (
        product.depth.strides[:2] != tuple(dtype.itemsize for dtype in product.dtypes[:2])
        or not problem.detail.depth
    ):
        return Unsupported("the factors are not both contiguous along the sum")
    return min(product.rows.extent, product.columns.extent) <= _FEW or Unsupported(
        "neither factor is a few vectors"
    )


def _fold(problem: Problem) -> Fold:
    product = product_in(problem)
    accumulator = product.epilogue.accumulator
    a, b = (
        Expr.input(i, product.dtypes[i]).cast(product.dtype).cast(accumulator) for i in range(2)
    )
    # The shorter side runs inside, so that each long vector is read from memory once.
    kept = [*product.batch, *sorted((product.rows, product.columns), key=lambda axis: -axis.extent)]
    kept = [axis for axis in kept if axis.extent != 1] or kept[-1:]
    term = Expr("multiply", accumulator, (a, b))
    return Fold(
        "sum",
        term,
        2,
        kept,
        [product.depth],
        product.slots,
        product.dtypes,
        product.epilogue,
        along=True,
    )


@cpu_kernel(OPS, supports=_fits, cost=lambda problem: fold_seconds(problem, _fold(problem)))
def simd_dots(problem: Problem, threads: int) -> Plan:
    return fold_plan(problem, _fold(problem), threads)
