"""The kernel for a tiny depth, as in a colour transform or an outer product. It is one sweep."""

from functools import reduce

from kernelwise.backends.cpu.common.declare import cpu_kernel
from kernelwise.backends.cpu.gemm.shapes import ProductProblem, is_product, product_of
from kernelwise.backends.cpu.sweep.plan import sweep_launch, sweep_seconds
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan

_MAX_DEPTH = 4


def _sweep(problem: ProductProblem) -> tuple[Sweep, list[tuple[int, int]]]:
    """The sweep and its arrays' places. Each term's two factors are inputs of their own."""
    product = product_of(problem)
    depth, accumulator = product.depth, product.epilogue.accumulator
    factors = [(side, step) for step in range(depth.extent) for side in (0, 1)]
    reads = [product.read(side, number) for number, (side, _) in enumerate(factors)]
    pairs = zip(reads[::2], reads[1::2], strict=True)
    terms = [Expr("multiply", accumulator, pair) for pair in pairs]
    total = reduce(lambda a, b: Expr("add", accumulator, (a, b)), terms)
    extra = [Expr.input(len(factors) + n, dtype) for n, dtype in enumerate(product.dtypes[2:-1])]
    arrays = [*factors, *((array, 0) for array in range(2, len(product.slots)))]
    axes = [*product.batch, product.rows, product.columns]
    sweep = Sweep(
        product.epilogue.expr.substitute([total, *extra]),
        tuple(axis.extent for axis in axes),
        tuple(tuple(axis.strides[array] for axis in axes) for array, _ in arrays),
    )
    return sweep, [(product.slots[array], step * depth.strides[array]) for array, step in arrays]


def _supports(problem: ProductProblem) -> object:
    if not (answer := is_product(problem)):
        return answer
    depth = product_of(problem).depth.extent
    short = not is_symbolic(depth) and 0 < depth <= _MAX_DEPTH
    return (short and problem.output.size) or Unsupported("the sum is not short")


@cpu_kernel(("matmul", "linear"), supports=_supports, cost=lambda p: sweep_seconds(_sweep(p)[0]))
def simd_terms(problem: ProductProblem, threads: int) -> Plan:
    return Plan((sweep_launch(*_sweep(problem), threads),))
