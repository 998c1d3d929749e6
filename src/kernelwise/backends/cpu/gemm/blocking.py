"""Chooses how a product is run: its register tile, its cache blocks, and what is packed."""

from functools import lru_cache
from typing import NamedTuple

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.gemm.bfloat16_pairs import in_pairs
from kernelwise.backends.cpu.gemm.emit import ASource, BSource
from kernelwise.backends.cpu.gemm.shapes import (
    Product,
    ProductProblem,
    is_product,
    product_of,
    typical_extent,
)
from kernelwise.backends.cpu.gemm.split_k import SplitK, split_depth
from kernelwise.backends.cpu.gemm.tiles import RegisterTile, choose_tile, join_halves
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example, is_symbolic, known_factor, maximum, same
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.memoise import once_per_problem
from kernelwise.core.system import hardware

SLICE_BYTES = 384 * 4  # of each row of A, so that a tile's rows take a third of L1
_THIN_SLICE_BYTES, _WIDER_FOR_PACKED_A = 256 * 4, 4
# An unpacked B that is too large for L2 is streamed, this many rows at a time. 16 rows exceed the
# ways of L1, and were 1.5 times slower.
_STREAMED_ROWS = 8
_STREAMED_RUN_BYTES = 32768  # of each such row; less if many rows of partial sums need the cache
_BLOCK_ROWS = 512  # enough to pay for packing B
# What it costs to bring an element of a factor to a thread, in multiplications by it.
_READING, _PACKING = 8, 32
_SHARED_LINE = 8192  # the same for a cache line that comes from another core
_FEW_PANELS = 8  # With more, a narrower last one saves too little to be worth its own code.
_NEAR_BYTES = 512  # between the columns of an A that is read in place; at 1,024, packing is faster
# Of L1, for each column of such an A in a slice: a tile touches up to two lines, and B passes too.
_COLUMN_BYTES = 4 * speeds.CACHE_LINE
_STREAMED_SIDE, _STREAMED_ELEMENTS = 64, 65536


class Tiling(NamedTuple):
    product: Product  # what the tiles compute: with split-K, the partial products
    tile: RegisterTile
    tail: int
    a_source: ASource
    b_source: BSource
    slice_depth: int
    block_rows: int
    block_columns: int
    split: SplitK | None
    paired: bool


def can_prepack(problem: ProductProblem) -> bool:
    product = product_of(problem)
    one_matrix = not any(axis.strides[1] for axis in product.batch)
    return problem.detail.weight is not None and product.slots[1] == 1 and one_matrix


def _split(problem: ProductProblem, product: Product) -> SplitK | None:
    return split_depth(product, len(problem.inputs) + 1) if problem.output.size else None


@once_per_problem
def _plain_split(problem: ProductProblem) -> SplitK | None:
    return None if can_prepack(problem) else _split(problem, product_of(problem))


def _a_source(product: Product) -> ASource:
    size = product.epilogue.accumulator.itemsize
    if product.dtypes[0] == product.epilogue.accumulator:
        if same(product.depth.strides[0], size) or product.depth.extent < 2:
            return "rows"
        near = abs(example(product.depth.strides[0])) <= _NEAR_BYTES
        if near and (same(product.rows.strides[0], size) or same(product.rows.extent, 1)):
            return "columns"
    return "packed"


@once_per_problem
def streams_weight(problem: ProductProblem) -> bool:
    """Whether `simd_streamed` runs it."""
    if problem.op not in ("matmul", "linear") or not can_prepack(problem):
        return False
    product = product_of(problem)
    columns, depth, dtype = (
        product.columns.extent,
        product.depth.extent,
        product.epilogue.accumulator,
    )
    if is_symbolic(columns) or is_symbolic(depth) or dtype.kind != "f" or not problem.output.size:
        return False
    large = min(columns, depth) >= _STREAMED_SIDE and columns * depth >= _STREAMED_ELEMENTS
    return large and product.dtype == dtype and _a_source(product) == "rows"


def is_unstreamed_product(problem: ProductProblem) -> object:
    if not (answer := is_product(problem)):
        return answer
    return not streams_weight(problem) or Unsupported(
        "simd_streamed runs it; a race would find the weight cached, and would pack it again"
    )


def _block_size(extent: int, count: int, tile: int) -> int:
    """A size in whole tiles that gives at most `count` blocks. A partial tile joins the last."""
    return (
        extent
        if not is_symbolic(count) and count == 1
        else maximum(1, ceil_div(extent // tile, count)) * tile
    )


def _largest_block(extent: int, count: int, tile: int) -> tuple[int, int]:
    """Its size in whole tiles, and the number of blocks that `_block_size` gives."""
    size = _block_size(extent, count, tile)
    blocks = 1 + max(0, extent - tile) // size
    return ceil_div(max(size, extent - (blocks - 1) * size), tile) * tile, blocks


@lru_cache(maxsize=1024)
def _shared_out(
    tile: RegisterTile,
    rows: int,
    columns: int,
    down: int,
    across: int,
    matrices: int,
    threads: int,
    a_cost: int,
    b_cost: int,
    edge_cost: int,
) -> tuple[int, int]:
    """Raise the numbers of blocks `down` and `across` so that the last thread ends soonest.

    Splitting rows reads B again. Splitting columns reads A again, and gives each row of the result
    an edge, whose cache line two threads write. The costs are for one index of the depth.
    """

    def time(counts: tuple[int, int]) -> int:
        height, tall = _largest_block(rows, counts[0], tile.rows)
        width, wide = _largest_block(columns, counts[1], tile.width)
        per_block = height * width + height * a_cost + width * b_cost
        shares_rows = wide > 1 and tall * matrices % threads != 0
        return (
            ceil_div(tall * wide * matrices, threads) * per_block + shares_rows * height * edge_cost
        )

    options = [(down, across)]
    for cut in range(down, min(down + threads, rows // tile.rows) + 1):
        rounds = ceil_div(cut * across * matrices, threads)
        options += [(cut, n * threads // (cut * matrices)) for n in range(rounds, rounds + 3)]
    return min(options, key=time)


def _cache_blocks(
    product: Product, tile: RegisterTile, a_source: ASource, packs_b: bool, threads: int
) -> tuple[int, int, int]:
    """The depth of a slice (0 if the depth is not cut), and the rows and columns of a block."""
    rows, columns, depth = map(typical_extent, product[1:4])
    itemsize = product.epilogue.accumulator.itemsize
    room = speeds.l2_bytes() // 2 // itemsize
    packs_a = a_source == "packed"
    streams = not packs_b and depth * columns > room and columns > 2 * tile.width
    # A is repacked for each block of columns, so those are made wider: they reach into L3 if that
    # is fast, and otherwise their slices are thinner.
    repacks, fast_l3 = not streams and packs_a, speeds.last_cache_is_fast()
    slice_bytes = _THIN_SLICE_BYTES if repacks and not fast_l3 else SLICE_BYTES
    slice_depth = _STREAMED_ROWS if streams else slice_bytes // itemsize
    if a_source == "columns":
        slice_depth = min(slice_depth, hardware.host().l1_bytes // _COLUMN_BYTES)
    if depth <= slice_depth and not is_symbolic(product.depth.extent):
        slice_depth = 0
    run = _STREAMED_RUN_BYTES // min(4, ceil_div(rows, 8))
    widest = run // itemsize if streams else room // (slice_depth or depth or 1)
    if repacks and fast_l3:
        widest *= _WIDER_FOR_PACKED_A
    # Vectors of 64 bytes multiply twice as fast as those of 32, but pack no faster.
    tallest = _BLOCK_ROWS * max(1, target().isa.vector_bytes // 32)
    tallest = _BLOCK_ROWS // 8 if streams else tallest if slice_depth or packs_b else 8 * tallest
    widest = max(widest, tile.width)
    # A symbolic extent is planned as one block, and is then cut into a multiple of that count.
    rows = min(rows, tallest) if is_symbolic(product.rows.extent) else rows
    columns = min(columns, widest) if is_symbolic(product.columns.extent) else columns
    down, across = ceil_div(rows, tallest), ceil_div(columns, widest)
    if threads > 1:
        costs = [_PACKING if packs else _READING for packs in (packs_a, packs_b)]
        costs.append(_SHARED_LINE // max(1, depth))
        matrices = known_factor(product.matrices)
        down, across = _shared_out(tile, rows, columns, down, across, matrices, threads, *costs)
    rows, columns = product.rows.extent, product.columns.extent
    down *= ceil_div(rows, down * tallest)
    across *= ceil_div(columns, across * widest)
    return slice_depth, _block_size(rows, down, tile.rows), _block_size(columns, across, tile.width)


def choose_tiling(
    problem: ProductProblem, vectors: int, packed: bool, threads: int, paired: bool = False
) -> Tiling:
    """A product that is `paired` packs even a constant B on each call, to search it."""
    product = in_pairs(product_of(problem)) if paired else product_of(problem)
    split = _split(problem, product) if paired else _plain_split(problem)
    product = split.product if split else product
    isa, dtype, columns = target().isa, product.epilogue.accumulator, product.columns.extent
    extents = map(typical_extent, product[1:3])
    tile, fixed = choose_tile(isa, dtype, vectors, *extents), not is_symbolic(columns)
    tile = join_halves(tile, isa, dtype, columns) if fixed else tile
    a_source, constant = _a_source(product), can_prepack(problem) and not paired
    b_source: BSource = "in place" if not packed else "prepacked" if constant else "packed"
    # A tail is a narrower last panel, and each tail width compiles another kernel. So in a graph
    # only a constant B gets one, since the width of any other B may vary from call to call.
    has_tail = fixed and columns < _FEW_PANELS * tile.width and (constant or not problem.in_graph)
    blocks = _cache_blocks(product, tile, a_source, packed, threads)
    tail = tile.tail(columns) if has_tail else 0
    return Tiling(product, tile, tail, a_source, b_source, *blocks, split, paired)
