"""Predicts how long the register-tile kernel takes over a product, on one thread."""

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.gemm.blocking import Tiling, choose_tiling
from kernelwise.backends.cpu.gemm.emit import SHORT_DEPTH
from kernelwise.backends.cpu.gemm.shapes import ProductProblem
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.system import hardware

_TILE_CYCLES = 25  # to start and store one
_SAME_SET_BYTES = 4096  # Rows of A that far apart share their sets of L1, and evict B.


def _instruction_cost(tiling: Tiling) -> float:
    """The time to multiply and add one vector, in FMAs."""
    if not tiling.paired:
        return 1 if tiling.product.epilogue.accumulator.kind == "f" else 2
    # Cores with VBMI but no float16 arithmetic (Zen 4 and 5) are known to run it as fast as an FMA.
    # Emerald Rapids takes four times as long, so elsewhere it serves only if it wins a race.
    features = hardware.host().features
    return 1 if "avx512vbmi" in features and "avx512fp16" not in features else 4


def product_seconds(
    problem: ProductProblem, vectors: int, packed: bool, paired: bool = False
) -> float:
    if not problem.output.size:
        return speeds.CALL
    tiling = choose_tiling(problem, vectors, packed, 1, paired)
    product, tile = tiling.product, tiling.tile
    rows, columns, depth = product.rows.extent, product.columns.extent, product.depth.extent
    cycles = tile.cycles(rows, columns, tiling.tail)
    cycles *= depth * _instruction_cost(tiling)
    cycles /= tile.chains if depth > SHORT_DEPTH else 1
    cycles *= 1.1 if tile.halves else 1
    stores = tile.tiles_down(rows) * ceil_div(columns, tile.vectors * tile.run)
    slices = ceil_div(depth, tiling.slice_depth) if tiling.slice_depth else 1
    cycles += stores * (_TILE_CYCLES + tile.rows * tile.vectors) * slices
    cycles += stores * tile.rows * tile.vectors * speeds.epilogue_cycles(product.epilogue.expr)
    if tiling.b_source == "packed":
        contiguous = product.columns.strides[1] == product.dtypes[1].itemsize
        packings = ceil_div(rows - tile.rows + 1, tiling.block_rows)
        cycles += packings * depth * columns * (2 if contiguous else 4) / tile.run
    elif not packed and depth * abs(product.depth.strides[1]) > hardware.host().l1_bytes:
        cycles *= 1.05 if rows <= 2 * tile.rows else 1.2  # B's rows compete for the same cache sets
    if tiling.a_source == "packed":
        cycles += (
            depth * rows * max(1, ceil_div(columns - tile.width + 1, tiling.block_columns)) / 2
        )
    elif product.rows.strides[0] % _SAME_SET_BYTES == 0:
        cycles *= 1 + 0.02 * max(0, tile.rows - 4)
    moved: float = problem.output.nbytes + sum(operand.distinct_bytes for operand in problem.inputs)
    if packed:  # Packing reads short runs, which main memory serves far worse than the caches do.
        b_bytes = problem.inputs[product.slots[1]].distinct_bytes
        moved += b_bytes * (2 if speeds.beyond_caches(b_bytes) else 0.5)
    return speeds.roofline((cycles + 2 * _TILE_CYCLES) * product.matrices, moved)
