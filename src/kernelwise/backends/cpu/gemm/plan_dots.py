"""The kernel for a matrix times a few vectors. Each result is a dot product of two lines.

Tiles of them are computed at once. A few long ones are a reduction, which threads can split.
Vectors that are not contiguous are copied first.
"""

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.blocks import Blocking
from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.gemm.blocking import is_unstreamed_product
from kernelwise.backends.cpu.gemm.emit import ProductSizes
from kernelwise.backends.cpu.gemm.emit_dots import DotsStyle, DotsTile, dots_kernel
from kernelwise.backends.cpu.gemm.shapes import (
    OPS,
    Product,
    ProductProblem,
    product_of,
    typical_extent,
)
from kernelwise.backends.cpu.reduce.cost import fold_seconds, moved_bytes
from kernelwise.backends.cpu.reduce.fold import Fold
from kernelwise.backends.cpu.reduce.launch import fold_plan, threads_for_workspace
from kernelwise.backends.cpu.sweep.plan import sweep_launch, sweep_seconds
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, even_block, floor_power_of_two
from kernelwise.core.arrays.shapes import dense_strides
from kernelwise.core.arrays.sizes import is_symbolic, same
from kernelwise.core.arrays.sweep import Axis, Sweep
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan

_FEW_VECTORS = 48
_FEW_SYMBOLIC_VECTORS = 8  # Their tiles have one row, which serves any number.
_LONG_DEPTH = 8192  # Beyond it, a reduction is as fast for one vector, and more accurate.
# Memory serves several long streams faster than one. Shorter lines do not pay for storing their
# results one by one.
_SPREAD_FROM_BYTES = 80
_BLOCK_BYTES = 1 << 19  # of the matrix, so that each stream is several pages long


def _supports(problem: ProductProblem) -> object:
    if not (answer := is_unstreamed_product(problem)):
        return answer
    product = _vectors_as_rows(problem)
    if not _is_contiguous(product, 1) or not problem.detail.depth:
        return Unsupported("the matrix is not contiguous along the sum")
    most = _FEW_SYMBOLIC_VECTORS if is_symbolic(product.rows.extent) else _FEW_VECTORS
    if typical_extent(product.rows) > most:
        return Unsupported("neither factor is a few vectors")
    usable = _is_contiguous(product, 0) or (problem.output.size and _tile(product))
    return bool(usable) or Unsupported("the vectors are neither contiguous nor worth copying")


def _is_contiguous(product: Product, factor: int) -> bool:
    return same(product.depth.strides[factor], product.dtypes[factor].itemsize)


def _copied_vectors(product: Product, slot: int) -> tuple[Sweep, Product, int]:
    """A sweep that makes A contiguous in a workspace, the product of that copy, and its bytes."""
    dtype, axes = product.dtypes[0], [*product.batch, product.rows, product.depth]
    moves = [axis is product.depth or not same(axis.strides[0], 0) for axis in axes]
    shape = tuple(axis.extent if own else 1 for axis, own in zip(axes, moves, strict=True))
    size, *strides = dense_strides((1, *shape), dtype.itemsize)
    sweep = Sweep(Expr.input(0, dtype), shape, (tuple(x.strides[0] for x in axes), tuple(strides)))
    *batch, rows, depth = (
        Axis(axis.extent, (stride * own, *axis.strides[1:]))
        for axis, own, stride in zip(axes, moves, strides, strict=True)
    )
    slots = (slot, *product.slots[1:])
    return sweep, product._replace(batch=batch, rows=rows, depth=depth, slots=slots), size


def _vectors_as_rows(problem: ProductProblem) -> Product:
    product = product_of(problem)
    is_tall = typical_extent(product.rows) > typical_extent(product.columns)
    return product.transposed() if is_tall else product


def _fold(product: Product) -> Fold:
    batch, rows, columns, depth, slots, dtypes, _, epilogue = product
    # The shorter side is the inner loop, so that each long vector is read from memory once.
    kept = [axis for axis in (*batch, columns, rows) if axis.extent != 1] or [rows]
    term = Expr("multiply", epilogue.accumulator, (product.read(0, 0), product.read(1, 1)))
    return Fold("sum", term, 2, kept, [depth], slots, dtypes, epilogue, along=True)


def _tile(product: Product) -> DotsTile | None:
    """None if the product is to be a reduction."""
    rows, columns, depth = map(typical_extent, product[1:4])
    if columns < 4 or (depth > _LONG_DEPTH and rows == 1):
        return None
    isa, rows = target().isa, 1 if is_symbolic(product.rows.extent) else rows
    run = min(isa.vector_bytes // product.epilogue.accumulator.itemsize, floor_power_of_two(depth))
    width = min(8 if rows == 1 else 4, floor_power_of_two(columns))
    # Registers hold each row's sums and its run of A, a run of B, and without FMA a product.
    tallest = min(4, (isa.registers - 1 - (not isa.fma)) // (width + 1))
    spread = depth * product.dtypes[1].itemsize >= _SPREAD_FROM_BYTES and rows <= 2 * tallest
    return DotsTile(even_block(rows, tallest), width, run, spread)


def _seconds(problem: ProductProblem) -> float:
    product = _vectors_as_rows(problem)
    if not problem.output.size or not (tile := _tile(product)):
        return fold_seconds(problem, _fold(product))
    rows, columns, depth = (axis.extent for axis in product[1:4])
    tiles = product.matrices * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    sums = tile.rows * tile.columns
    per_run = max(sums, tile.rows + tile.columns, speeds.SUMS_IN_FLIGHT) / 2
    by_lane = tile.spread or product.columns.strides[-1] != product.dtypes[-1].itemsize
    finishing = 1.2 + 1.9 * by_lane + speeds.epilogue_cycles(product.epilogue.expr) / tile.columns
    cycles = 1.1 * ceil_div(depth, tile.run) * per_run + sums * finishing
    copying = 0 if _is_contiguous(product, 0) else sweep_seconds(_copied_vectors(product, 0)[0])
    return speeds.roofline(tiles * cycles, moved_bytes(problem)) + copying


@cpu_kernel(OPS, supports=_supports, cost=_seconds)
def simd_dots(problem: ProductProblem, threads: int) -> Plan:
    product = _vectors_as_rows(problem)
    if not problem.output.size or not (tile := _tile(product)):
        return fold_plan(problem, _fold(product), threads)
    opening: tuple[Launch, ...] = ()
    extras: tuple[int, ...] = ()
    if not _is_contiguous(product, 0):
        source, slot = product.slots[0], len(problem.inputs) + 1
        sweep, product, size = _copied_vectors(product, slot)
        own = threads_for_workspace(size, threads)
        opening, extras = (sweep_launch(sweep, [(source, 0), (slot, 0)], own),), (size,)
    batch, rows, columns, depth = product[:4]
    blocks = ceil_div(columns.extent * depth.extent * product.dtypes[1].itemsize, _BLOCK_BYTES)
    blocks = ceil_div(ceil_div(blocks * product.matrices, threads) * threads, product.matrices)
    width = ceil_div(columns.extent, blocks * tile.columns) * tile.columns
    grid, units = Blocking(batch, rows, columns, depth, rows.extent, width, least=tile[:2]).grid()
    style = DotsStyle(
        tile,
        (product.casts(0), product.casts(1)),
        product.epilogue_store,
        not is_symbolic(rows.extent) and rows.extent == tile.rows,
        is_symbolic(columns.extent),
        is_symbolic(depth.extent),
    )
    sizes, places = ProductSizes(grid, depth.extent), [(slot, 0) for slot in product.slots]
    seconds = _seconds(problem.at_example)
    launch = make_launch(dots_kernel, style, sizes, places, units, seconds, threads)
    return Plan((*opening, launch), extras)
