"""The kernel for a dense layer of a model: any number of rows times a large constant weight.

Its panels depend on the weight alone, so all programs of a model share one packed copy.
"""

from math import gcd

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.blocks import Blocking
from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.gemm import pack
from kernelwise.backends.cpu.gemm.blocking import streams_weight
from kernelwise.backends.cpu.gemm.emit_streamed import StreamedSizes, StreamedStyle, streamed_kernel
from kernelwise.backends.cpu.gemm.shapes import Product, ProductProblem, is_product, product_of
from kernelwise.backends.cpu.gemm.tiles import UNROLL, RegisterTile, most_rows
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import maximum, minimum, same
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan

_TILE_ROWS = 6  # Each height has its own code, and more rows of A can collide in one set of L1.
_SLICES_IN_L2 = 8  # A thread waits for its first slice, but thin ones cost up to 4% in saved sums.
# Each panel reads the block's rows of A, so they should stay in L2. But each block reads the whole
# weight, which is a few percent of the larger number of rows' time.
_BLOCK_ROWS = 132, 264
_MANY_PANELS = 16  # for each thread; one more or less then hardly matters


def _supports(problem: ProductProblem) -> object:
    return is_product(problem) and (
        streams_weight(problem) or Unsupported("it takes rows times a large constant weight")
    )


def _tile(product: Product) -> RegisterTile:
    isa = target().isa
    lanes = isa.vector_bytes // product.epilogue.accumulator.itemsize
    tiles = [RegisterTile(min(_TILE_ROWS, most_rows(isa, n)), n, lanes) for n in (4, 3, 2)]
    tiles = [tile for tile in tiles if tile.rows == _TILE_ROWS][:2]
    # For one row the panels are all that threads can share, so an even number of them is best.
    return min(tiles, key=lambda t: ceil_div(product.columns.extent, 2 * t.width) * t.width)


def _seconds(problem: ProductProblem) -> float:
    product = product_of(problem)
    tile, (rows, columns, depth) = _tile(product), (axis.extent for axis in product[1:4])
    vectors = product.matrices * rows * ceil_div(columns, tile.width) * tile.vectors
    cycles = vectors * (depth / 2 + speeds.epilogue_cycles(product.epilogue.expr))
    return speeds.roofline_from_memory(cycles, problem.inputs[1].distinct_bytes)


def _block_rows(product: Product, tile: RegisterTile, threads: int) -> int:
    """Blocks are as tall as they may be, unless the threads then have unequal numbers of panels."""
    rows, panels = product.rows.extent, product.columns.extent // tile.width
    uneven = threads // gcd(threads, panels) if panels < _MANY_PANELS * threads else 1
    blocks = minimum(uneven, maximum(1, rows // (4 * tile.rows)))
    row_bytes = product.depth.extent * product.epilogue.accumulator.itemsize
    least, most = _BLOCK_ROWS
    tallest = min(most, max(least, speeds.l2_bytes() // 2 // row_bytes))
    return ceil_div(rows, blocks * ceil_div(rows, blocks * tallest))


@cpu_kernel(("matmul", "linear"), supports=_supports, cost=_seconds)
def simd_streamed(problem: ProductProblem, threads: int) -> Plan:
    product = product_of(problem)
    (batch, rows, columns, depth), tile = product[:4], _tile(product)
    dtype, slot = product.epilogue.accumulator, len(problem.inputs) + 1
    opening, panels = pack.supply_panels(problem, product, tile.width, slot)
    places = [(own, 0) for own in (product.slots[0], slot, *product.slots[2:])]
    columns = Axis(columns.extent, (0, depth.extent * dtype.itemsize, *columns.strides[2:]))
    size = _block_rows(product, tile, threads), tile.width
    grid, units = Blocking(batch, rows, columns, depth, *size, least=(1, tile.width)).grid()

    panel_bytes = depth.extent * tile.width * dtype.itemsize
    slices = ceil_div(panel_bytes, speeds.l2_bytes() // _SLICES_IN_L2)
    sizes = StreamedSizes(grid, depth.extent, ceil_div(depth.extent, slices * UNROLL) * UNROLL)
    scratch = max(_BLOCK_ROWS) * tile.width * dtype.itemsize
    tallest = tile._replace(rows=1) if same(rows.extent, 1) else tile
    style = StreamedStyle(tallest, dtype, product.epilogue_store, depth.extent % UNROLL == 0)
    seconds = _seconds(problem.at_example)
    launch = make_launch(streamed_kernel, style, sizes, places, units, seconds, threads, scratch)
    return Plan((*opening, launch), (panels,), serves_all_sizes=True)
