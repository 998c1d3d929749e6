"""The kernel for a matrix times a few vectors. It computes each dot product as a reduction."""

from kernelwise.backends.cpu.common.declare import cpu_kernel
from kernelwise.backends.cpu.gemm.blocking import LEFT_TO_STREAMED, streams_weight
from kernelwise.backends.cpu.gemm.shapes import (
    OPS,
    TYPICAL_EXTENT,
    ProductProblem,
    is_product,
    product_of,
)
from kernelwise.backends.cpu.reduce.cost import fold_seconds
from kernelwise.backends.cpu.reduce.fold import Fold
from kernelwise.backends.cpu.reduce.launch import fold_plan
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import same, typical
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan

_FEW_VECTORS = 8


def _supports(problem: ProductProblem) -> object:
    if not (answer := is_product(problem)):
        return answer
    if streams_weight(problem):
        return LEFT_TO_STREAMED
    product = product_of(problem)
    itemsizes = tuple(dtype.itemsize for dtype in product.dtypes[:2])
    if not same(product.depth.strides[:2], itemsizes) or not problem.detail.depth:
        return Unsupported("the factors are not both contiguous along the sum")
    few = min(typical(axis.extent, TYPICAL_EXTENT) for axis in product[1:3]) <= _FEW_VECTORS
    return few or Unsupported("neither factor is a few vectors")


def _fold(problem: ProductProblem) -> Fold:
    batch, rows, columns, depth, slots, dtypes, _, epilogue = product = product_of(problem)
    # The shorter side is the inner loop, so that each long vector is read from memory once.
    kept = [
        *batch,
        *sorted((rows, columns), key=lambda axis: -typical(axis.extent, TYPICAL_EXTENT)),
    ]
    kept = [axis for axis in kept if axis.extent != 1] or kept[-1:]
    term = Expr("multiply", epilogue.accumulator, (product.read(0, 0), product.read(1, 1)))
    return Fold("sum", term, 2, kept, [depth], slots, dtypes, epilogue, along=True)


@cpu_kernel(OPS, supports=_supports, cost=lambda problem: fold_seconds(problem, _fold(problem)))
def simd_dots(problem: ProductProblem, threads: int) -> Plan:
    return fold_plan(problem, _fold(problem), threads)
