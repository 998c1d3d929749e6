"""Predicts how long the register-tile kernel takes over a product, on one thread.

The cycle counts are fitted to some 300 drawn shapes on a Zen 3 core.
"""

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.gemm.blocking import Tiling, choose_tiling
from kernelwise.backends.cpu.gemm.emit import SHORT_DEPTH
from kernelwise.backends.cpu.gemm.shapes import ProductProblem
from kernelwise.backends.cpu.reduce.cost import moved_bytes
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.system import hardware

_TILE_CYCLES, _MATRIX_CYCLES = 6, 60
_SAME_SET_BYTES = 4096  # Rows that far apart share their sets of L1.


def _instruction_cost(tiling: Tiling) -> float:
    """The time to multiply and add one vector, in FMAs."""
    if not tiling.paired:
        return 1 if tiling.product.epilogue.accumulator.kind == "f" else 2
    # Cores with VBMI but no float16 arithmetic (Zen 4 and 5) are known to run it as fast as an FMA.
    # Emerald Rapids takes four times as long, so elsewhere it serves only if it wins a race.
    features = hardware.host().features
    return 1 if "avx512vbmi" in features and "avx512fp16" not in features else 4


def _multiplying_cycles(tiling: Tiling) -> float:
    product, tile = tiling.product, tiling.tile
    rows, columns, depth = (axis.extent for axis in product[1:4])
    cycles = tile.cycles(rows, columns, tiling.tail) * depth * _instruction_cost(tiling)
    cycles /= tile.chains if depth > SHORT_DEPTH else 1
    cycles *= (1.2 if tiling.b_source == "in place" else 1.1) if tile.halves else 1
    if tiling.a_source == "rows" and product.rows.strides[0] % _SAME_SET_BYTES == 0:
        cycles *= 1 + 0.02 * max(0, tile.rows - 4)
    stride, run_bytes = abs(product.depth.strides[1]), tile.run * product.dtypes[1].itemsize
    if tiling.b_source == "in place" and rows > tile.rows:
        unaligned = 0.03 * (tile.vectors - 1) * (stride % run_bytes != 0)
        cycles *= 1 + unaligned
        if (tiling.slice_depth or depth) * stride > hardware.host().l1_bytes:
            cycles *= 1.25 if stride % (_SAME_SET_BYTES // 8) == 0 else 1.08 + unaligned
    return cycles


def _storing_cycles(tiling: Tiling) -> float:
    """To start each tile, to save its sums between slices, and to finish it."""
    product, tile = tiling.product, tiling.tile
    rows, columns, depth = (axis.extent for axis in product[1:4])
    tiles = tile.tiles_down(rows) * ceil_div(columns, tile.vectors * tile.run)
    slices = ceil_div(depth, tiling.slice_depth) if tiling.slice_depth else 1
    per_sum = 1.5 * slices if depth > SHORT_DEPTH else 1
    per_sum += speeds.epilogue_cycles(product.epilogue.expr)
    by_lane = product.columns.strides[-1] != product.dtypes[-1].itemsize
    scattering = by_lane * rows * columns / (2 if product.has_adjacent_rows and rows > 3 else 1)
    return tiles * (_TILE_CYCLES + tile.rows * tile.vectors * per_sum) + scattering


def _packing_cycles(tiling: Tiling) -> float:
    tile, (rows, columns, depth) = tiling.tile, (axis.extent for axis in tiling.product[1:4])
    cycles = 0.0
    if tiling.b_source == "packed":
        cycles += 3 * ceil_div(rows - tile.rows + 1, tiling.block_rows) * columns / tile.run
    if tiling.a_source == "packed":
        packings = max(1, ceil_div(columns - tile.width + 1, tiling.block_columns))
        cycles += 3 * packings * tile.tiles_down(rows)
    return cycles * depth


def product_seconds(
    problem: ProductProblem, vectors: int, packed: bool, paired: bool = False
) -> float:
    if not problem.output.size:
        return speeds.CALL
    tiling = choose_tiling(problem, vectors, packed, 1, paired)
    cycles = _multiplying_cycles(tiling) + _storing_cycles(tiling) + _packing_cycles(tiling)
    moved: float = moved_bytes(problem)
    if packed:  # Packing reads short runs, which main memory serves far worse than the caches do.
        b_bytes = problem.inputs[tiling.product.slots[1]].distinct_bytes
        moved += b_bytes * (2 if speeds.beyond_caches(b_bytes) else 0.5)
    return speeds.roofline((cycles + _MATRIX_CYCLES) * tiling.product.matrices, moved)
