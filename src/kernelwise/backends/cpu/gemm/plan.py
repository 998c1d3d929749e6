"""The register-tile GEMM kernels for matmul, linear and pointwise convolution."""

from functools import partial
from typing import Any

from kernelwise.backends.cpu.common.blocks import Blocking
from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.strided import Packer, element_stride
from kernelwise.backends.cpu.gemm import emit, pack
from kernelwise.backends.cpu.gemm.bfloat16_pairs import PairPacker
from kernelwise.backends.cpu.gemm.blocking import (
    SLICE_BYTES,
    Tiling,
    can_prepack,
    choose_tiling,
    is_unstreamed_product,
)
from kernelwise.backends.cpu.gemm.cost import product_seconds
from kernelwise.backends.cpu.gemm.emit import ProductSizes, ProductStyle, product_kernel
from kernelwise.backends.cpu.gemm.shapes import (
    OPS,
    ProductProblem,
    product_of,
    typical_extent,
)
from kernelwise.backends.cpu.gemm.tiles import VECTOR_COUNTS, most_rows
from kernelwise.backends.cpu.reduce.launch import fold_plan, threads_for_workspace
from kernelwise.core.arrays.dtypes import float32, is_bfloat16
from kernelwise.core.arrays.integers import ceil_div, floor_power_of_two
from kernelwise.core.arrays.sizes import example, is_symbolic, same
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan


def _supports(problem: ProductProblem, packed: bool, vectors: int) -> object:
    if not (answer := is_unstreamed_product(problem)):
        return answer
    product, isa = product_of(problem), target().isa
    rows, columns = map(typical_extent, product[1:3])
    if vectors > VECTOR_COUNTS[0]:
        if most_rows(isa, vectors) < 3 and rows > 2:
            return Unsupported("the tile does not fit the registers")
        if columns * product.epilogue.accumulator.itemsize < vectors * isa.vector_bytes:
            return Unsupported("the tile is wider than the result")
    if not packed and is_symbolic(product.rows.extent) and can_prepack(problem):
        return Unsupported("packing a constant once pays for any number of rows but the fewest")
    contiguous = same(product.columns.strides[1], product.dtypes[1].itemsize) or columns == 1
    return packed or contiguous or Unsupported("the second factor's rows are not contiguous")


def _supports_pairs(problem: ProductProblem, vectors: int) -> object:
    if not target().isa.bfloat16_dot:
        return Unsupported("this CPU has no dot product of bfloat16")
    if not (answer := _supports(problem, True, vectors)):
        return answer
    product = product_of(problem)
    if not all(is_bfloat16(dtype) and dtype.isnative for dtype in product.dtypes[:2]):
        return Unsupported("the factors are not both bfloat16")
    if product.epilogue.accumulator != float32:
        return Unsupported("the sums are wider than float32")
    depth = product.depth.extent
    return (depth > 0 and depth % 2 == 0) or Unsupported("the terms do not come in pairs")


def _packer(tiling: Tiling, factor: int, lines: Axis, lanes: int) -> Packer:
    casts, along = tiling.product.casts(factor), tiling.product.depth.strides[factor]
    if tiling.paired and is_bfloat16(casts[0]):
        return PairPacker(casts[:1], element_stride(lines.strides[factor], 2), False, lanes)
    return Packer.of(casts, along, lines.strides[factor], lanes)


def _style(tiling: Tiling) -> ProductStyle:
    product, tile, dtype = tiling.product, tiling.tile, tiling.product.epilogue.accumulator
    _, rows, columns, depth = product[:4]
    a_lanes = min(target().isa.vector_bytes // dtype.itemsize, floor_power_of_two(tile.rows))
    return ProductStyle(
        tile,
        tiling.tail,
        dtype,
        _packer(tiling, 0, rows, a_lanes),
        _packer(tiling, 1, columns, tile.run),
        tiling.a_source,
        tiling.b_source,
        product.epilogue_store,
        tiling.slice_depth,
        None if is_symbolic(depth.extent) or depth.extent > emit.SHORT_DEPTH else depth.extent,
        SLICE_BYTES // dtype.itemsize * emit.A_TILES_PACKED * tile.rows,
        is_symbolic(rows.extent),
        is_symbolic(columns.extent),
        tiling.product.has_adjacent_rows,
        tiling.paired,
    )


def _scratch_bytes(style: ProductStyle, blocks: Blocking) -> int:
    (rows, columns), tile = blocks.largest_block, style.tile
    rows, columns = (
        ceil_div(rows, tile.rows) * tile.rows,
        ceil_div(columns, tile.width) * tile.width,
    )
    staged = columns if style.b_source == "packed" else tile.width * style.any_columns
    panels = (style.slice_depth or blocks.inner.extent) * staged
    partial_sums = rows * columns * bool(style.slice_depth)
    needed = example(panels) or style.slice_depth or style.a_source == "packed"
    return (style.a_scratch + panels + partial_sums) * style.accumulator.itemsize if needed else 0


def _plan(problem: ProductProblem, threads: int, vectors: int, packed: bool, paired: bool) -> Plan:
    if not problem.output.size:
        return Plan(())
    tiling = choose_tiling(problem, vectors, packed, threads, paired)
    product, tile, style = tiling.product, tiling.tile, _style(tiling)
    batch, rows, columns, depth = product[:4]
    places = [(slot, 0) for slot in product.slots]
    opening: tuple[Launch, ...] = ()
    extras: tuple[Any, ...] = ()
    if style.b_source == "prepacked":
        slot = len(problem.inputs) + 1
        opening, panels = pack.supply_panels(problem, product, tile.width, slot)
        places[1], extras = (slot, 0), (panels,)
        per_column = depth.extent * style.accumulator.itemsize
        columns = Axis(columns.extent, (0, per_column, *columns.strides[2:]))

    size, least = (tiling.block_rows, tiling.block_columns), (tile.rows, tile.width)
    blocks = Blocking(batch, rows, columns, depth, *size, least=least)
    (grid, units), scratch = blocks.grid(), _scratch_bytes(style, blocks)
    sizes = ProductSizes(grid, depth.extent)
    seconds = product_seconds(problem.at_example, vectors, packed, paired)
    launches = [make_launch(product_kernel, style, sizes, places, units, seconds, threads, scratch)]
    if split := tiling.split:
        own = threads_for_workspace(split.workspace_bytes, threads)
        if is_symbolic(split.remainder) or split.remainder:
            count, strides = batch[0]
            places = [(slot, count * n) for slot, n in zip(product.slots, strides, strict=True)]
            grid, units = blocks._replace(outer=batch[1:]).grid()
            sizes = ProductSizes(grid, split.remainder)
            seconds *= example(split.remainder) / example(problem.detail.depth)
            launches.append(
                make_launch(product_kernel, style, sizes, places, units, seconds, own, scratch)
            )
        launches += fold_plan(problem, split.total, own).launches
        extras = (split.workspace_bytes,)
    return Plan((*opening, *launches), extras)


@cpu_kernel(
    OPS,
    supports=_supports,
    cost=product_seconds,
    candidates=[{"packed": p, "vectors": n} for p in (True, False) for n in VECTOR_COUNTS],
)
def simd_product(problem: ProductProblem, threads: int, packed: bool, vectors: int) -> Plan:
    """With `packed` panels of b it runs any product. Without, it suits small and flat ones."""
    return _plan(problem, threads, vectors, packed, paired=False)


@cpu_kernel(
    OPS,
    supports=_supports_pairs,
    cost=partial(product_seconds, packed=True, paired=True),
    candidates=[{"vectors": n} for n in VECTOR_COUNTS],
)
def simd_pairs(problem: ProductProblem, threads: int, vectors: int) -> Plan:
    """`simd_product` on the CPU's dot product of bfloat16 pairs."""
    return _plan(problem, threads, vectors, packed=True, paired=True)
