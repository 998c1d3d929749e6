"""The register-tile kernel for matmul, linear and pointwise convolution."""

from __future__ import annotations

from typing import Any, NamedTuple

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.blocks import Blocking
from kernelwise.backends.cpu.common.declare import cpu_kernel, generated_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.strided import Access, Copying, Ending
from kernelwise.backends.cpu.gemm import microkernel, pack
from kernelwise.backends.cpu.gemm.emit import (
    BAND_TILES,
    ASource,
    ProductSizes,
    ProductStyle,
    product_kernel,
)
from kernelwise.backends.cpu.gemm.microkernel import VECTOR_COUNTS, RegisterTile
from kernelwise.backends.cpu.gemm.shapes import Product, is_pointwise, product_of
from kernelwise.backends.cpu.gemm.split_k import Parts, in_parts
from kernelwise.backends.cpu.reduce.plan import fold_plan
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div, power_of_two_within
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.kernels.derived import once_per_problem
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.system import hardware
from kernelwise.ops.convolutions import Convolution

OPS = ("matmul", "linear", "conv", "conv_transpose")
_UNROLLED_DEPTH = 8
_SLAB = 384  # steps: a tile's rows of a take a third of L1
_STREAMING_SLAB = 8  # rows of an unpacked b at once; 16 were 1.5 times slower, past the ways of L1
_STREAMED_RUN_BYTES = 32768  # of each such row; less where many rows of sums wait in the cache
_BLOCK_ROWS = 512  # over which packing b is paid off
_THIN_SLAB, _WIDER_FOR_PACKED_A = 256, 4
_FEW_PANELS = 8  # with more, a narrower last one saves too little to be worth its own code
_TILE_CYCLES = 25  # to start and store one
_NEAR_BYTES = 512  # between the columns of an a that is read in place; at 1,024, packing is faster
_SAME_SET_BYTES = 4096  # rows of a that far apart share their sets of L1, and crowd out b


product_in = once_per_problem(product_of)


def is_product(problem: Problem) -> object:
    if not (answer := generated_dtypes(problem)):
        return answer
    pointwise = not isinstance(problem.detail, Convolution) or is_pointwise(problem.detail)
    return pointwise or Unsupported(
        "the convolution is not pointwise, or its channels are in blocks"
    )


@once_per_problem
def _parts(problem: Problem) -> Parts | None:
    whole = _packs_ahead(problem) or not problem.output.size
    return None if whole else in_parts(product_in(problem), len(problem.inputs) + 1)


def _tiled(problem: Problem) -> Product:
    """What the register tiles compute."""
    return parts.product if (parts := _parts(problem)) else product_in(problem)


class _Shape(NamedTuple):
    tile: RegisterTile
    slab: int
    block_rows: int
    block_columns: int


def _shape(product: Product, vectors: int, packed: bool, threads: int) -> _Shape:
    rows, columns, depth = product.rows.extent, product.columns.extent, product.depth.extent
    accumulator = product.epilogue.accumulator
    tile = microkernel.tile_within(target().isa, accumulator, vectors, rows, columns)
    room = hardware.host().l2_bytes // 2 // accumulator.itemsize
    streams = not packed and depth * columns > room and columns > 2 * tile.width
    # a is packed again for each block of columns, so those are wider: into L3, or by thinner slabs.
    repacks, near = not streams and not _reads_a_directly(product), speeds.last_cache_is_near()
    steps = _THIN_SLAB if repacks and not near else _SLAB
    slab = _STREAMING_SLAB if streams else steps * 4 // accumulator.itemsize
    if depth <= slab:
        slab = 0
    run = _STREAMED_RUN_BYTES // min(4, ceil_div(rows, 8))
    widest = run // accumulator.itemsize if streams else room // (slab or depth or 1)
    if repacks and near:
        widest *= _WIDER_FOR_PACKED_A
    tallest = _BLOCK_ROWS // 8 if streams else _BLOCK_ROWS if slab or packed else 8 * _BLOCK_ROWS
    down, across = ceil_div(rows, tallest), ceil_div(columns, max(widest, tile.width))
    # Cut further until the threads have equal shares. A cut across packs a twice, and one down b.
    squat = 4 if _reads_a_directly(product) else 2
    narrowest = tile.width * (1 + (rows > 4 * tile.rows))
    while (units := down * across * product.matrices) % threads and units < 6 * threads:
        if columns // (across + 1) >= max(narrowest, rows // down // squat):
            across += 1
        elif rows // (down + 1) >= tile.rows:
            down += 1
        else:
            break
    return _Shape(tile, slab, _block(rows, down, tile.rows), _block(columns, across, tile.width))


def _pairs_panels(product: Product, tile: RegisterTile) -> bool:
    dtype = product.epilogue.accumulator
    return microkernel.in_halves(tile, target().isa, dtype, product.columns.extent)


def _tail(problem: Problem, tile: RegisterTile) -> int:
    """In a graph only a weight's columns get one: others vary, and each tail is new code."""
    columns = _tiled(problem).columns.extent
    varies = problem.in_graph and not _packs_ahead(problem)
    return tile.tail(columns) if columns < _FEW_PANELS * tile.width and not varies else 0


def _block(extent: int, count: int, tile: int) -> int:
    """Whole tiles, and at most `count` blocks. The last also takes what is less than a tile."""
    return ceil_div(extent // tile, count) * tile if count > 1 else extent


def _seconds(problem: Problem, vectors: int, packed: bool) -> float:
    if not problem.output.size:
        return speeds.CALL
    product = _tiled(problem)
    tile, slab, block_rows, block_columns = _shape(product, vectors, packed, 1)
    rows, columns, depth = product.rows.extent, product.columns.extent, product.depth.extent
    accumulator = product.epilogue.accumulator
    tiles = tile.tiles_down(rows) * ceil_div(columns, tile.width)
    tail = _tail(problem, tile)
    cycles = tile.cycles(rows, columns - tail * tile.lanes)
    cycles += tile._replace(vectors=tail).cycles(rows, 1) if tail else 0
    cycles *= depth * (1 if accumulator.kind == "f" else 2)
    cycles /= tile.chains if depth > _UNROLLED_DEPTH else 1
    cycles *= 0.55 if _pairs_panels(product, tile) else 1
    cycles += (
        tiles * (_TILE_CYCLES + tile.rows * tile.vectors) * (ceil_div(depth, slab) if slab else 1)
    )
    cycles += tiles * tile.rows * tile.vectors * speeds.epilogue_cycles(product.epilogue.expr)
    if packed and not _packs_ahead(problem):
        contiguous = product.columns.strides[1] == product.dtypes[1].itemsize
        packings = ceil_div(rows - tile.rows + 1, block_rows)
        cycles += packings * depth * columns * (2 if contiguous else 4) / tile.lanes
    elif not packed and depth * abs(product.depth.strides[1]) > hardware.host().l1_bytes:
        cycles *= 1.05 if rows <= 2 * tile.rows else 1.2  # b's rows compete for the same cache sets
    if not _reads_a_directly(product):
        cycles += depth * rows * ceil_div(columns - tile.width + 1, block_columns) / 2
    elif product.rows.strides[0] % _SAME_SET_BYTES == 0:
        cycles *= 1 + 0.02 * max(0, tile.rows - 4)
    moved: float = problem.output.nbytes + sum(operand.distinct_bytes for operand in problem.inputs)
    if packed:  # in short runs, which main memory serves far worse than the caches do
        b_bytes = problem.inputs[product.slots[1]].distinct_bytes
        moved += b_bytes * (2 if speeds.beyond_caches(b_bytes) else 0.5)
    return speeds.roofline((cycles + 2 * _TILE_CYCLES) * product.matrices, moved)


def _a_source(product: Product) -> ASource:
    size = product.epilogue.accumulator.itemsize
    if product.dtypes[0] == product.epilogue.accumulator:
        if product.depth.strides[0] == size or product.depth.extent < 2:
            return "rows"
        near = abs(product.depth.strides[0]) <= _NEAR_BYTES
        if near and (product.rows.strides[0] == size or product.rows.extent == 1):
            return "columns"
    return "packed"


def _reads_a_directly(product: Product) -> bool:
    return _a_source(product) != "packed"


def _packs_ahead(problem: Problem) -> bool:
    product = product_in(problem)
    return (
        problem.detail.weight is not None
        and product.slots[1] == 1
        and not any(a.strides[1] for a in product.batch)
    )


def _fits(problem: Problem, packed: bool, vectors: int) -> object:
    if not (answer := is_product(problem)):
        return answer
    product, isa = product_in(problem), target().isa
    rows, columns = product.rows, product.columns
    if vectors > VECTOR_COUNTS[0]:
        if microkernel.most_rows(isa, vectors) < 3 and rows.extent > 2:
            return Unsupported("the tile does not fit the registers")
        if columns.extent * product.epilogue.accumulator.itemsize < vectors * isa.vector_bytes:
            return Unsupported("the tile is wider than the result")
    contiguous = columns.strides[1] == product.dtypes[1].itemsize or columns.extent == 1
    return packed or contiguous or Unsupported("the second factor's rows are not contiguous")


@cpu_kernel(
    OPS,
    supports=_fits,
    cost=_seconds,
    candidates=[{"packed": p, "vectors": n} for p in (True, False) for n in VECTOR_COUNTS],
)
def simd_product(problem: Problem, threads: int, packed: bool, vectors: int) -> Plan:
    """With `packed` panels of b it runs any product. Without, it suits small and flat ones."""
    if not problem.output.size:
        return Plan(())
    product = _tiled(problem)
    batch, rows, columns, depth = product[:4]
    tile, slab, block_rows, block_columns = _shape(product, vectors, packed, threads)
    accumulator, places = product.epilogue.accumulator, [(slot, 0) for slot in product.slots]
    extras: tuple[Any, ...] = ()
    a_casts, b_casts = ((dtype, product.dtype, accumulator) for dtype in product.dtypes[:2])
    source: Any = "direct" if not packed else "ahead" if _packs_ahead(problem) else "packed"
    if source == "ahead":
        read = Expr.input(0, b_casts[0]).cast(product.dtype).cast(accumulator)
        steps, size = pack.packing(
            read,
            0,
            (1, 0),
            (columns.extent, columns.strides[1]),
            ((depth.extent, depth.strides[1]),),
            tile.width,
            0,
            threads,
        )
        places[1] = (len(problem.inputs) + 1, 0)
        extras = (pack.supply(steps, size, problem.detail.weight, places[1][0])[1],)
        columns = Axis(
            columns.extent, (0, depth.extent * accumulator.itemsize, *columns.strides[2:])
        )

    least = (tile.rows, tile.width)
    blocking = Blocking(batch, rows, columns, depth, block_rows, block_columns, least=least)
    most_rows, most_columns = (
        ceil_div(n, side) * side for n, side in zip(blocking.largest_block, least, strict=True)
    )
    band = (_SLAB * 4 // accumulator.itemsize) * BAND_TILES * tile.rows
    panels = (slab or depth.extent) * most_columns * (source == "packed")
    waiting = most_rows * most_columns * bool(slab)
    a_lanes = min(target().isa.vector_bytes // accumulator.itemsize, power_of_two_within(tile.rows))
    style = ProductStyle(
        tile,
        _tail(problem, tile),
        _pairs_panels(product, tile),
        accumulator,
        Copying.of(a_casts, depth.strides[0], rows.strides[0], a_lanes),
        Copying.of(b_casts, depth.strides[1], product.columns.strides[1], tile.lanes),
        _a_source(product),
        source,
        Ending(
            product.epilogue.expr, tuple(map(Access.of, product.dtypes[2:], columns.strides[2:]))
        ),
        slab,
        depth.extent if depth.extent <= _UNROLLED_DEPTH else None,
        band,
    )
    grid, units = blocking.grid()
    sizes = ProductSizes(grid, depth.extent)
    scratch = (
        (band + panels + waiting) * accumulator.itemsize
        if panels or waiting or style.a_source == "packed"
        else 0
    )
    seconds = _seconds(problem, vectors, packed)
    launches = [make_launch(product_kernel, style, sizes, places, units, seconds, threads, scratch)]
    if parts := _parts(problem):
        if parts.rest:
            count, strides = batch[0]
            beyond = [
                (slot, count * step) for slot, step in zip(product.slots, strides, strict=True)
            ]
            grid, units = blocking._replace(outer=batch[1:]).grid()
            sizes = ProductSizes(grid, parts.rest)
            launches.append(make_launch(product_kernel, style, sizes, beyond, units, 0, 1, scratch))
        launches += fold_plan(problem, parts.total, 1).launches
        extras = (parts.workspace_bytes,)
    return Plan(tuple(launches), extras)
