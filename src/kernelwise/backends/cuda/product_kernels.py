"""The tiled kernel for convolutions, and for the products that cuBLAS does not take."""

from __future__ import annotations

from math import gcd

import numpy as np

from kernelwise.backends.cuda import launches, speeds
from kernelwise.backends.cuda.folding import fold_draft, in_parts, late_borders, read_on_demand
from kernelwise.backends.cuda.folds import Fold
from kernelwise.backends.cuda.launches import Buffer, Draft, count, innermost_step, packed
from kernelwise.backends.cuda.product_code import GROUP, Edge, Product, product_kernel
from kernelwise.backends.cuda.products import as_folds, by_factor
from kernelwise.codegen.language.gpu import Late
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.sweeps import instruction_count

_MAX_UNROLLED_INSTRUCTIONS = 4000  # of the epilogue, over a thread's sums
_FETCH_INSTRUCTIONS = 12  # to find, test, load and stash one element
_THREADS_TO_HIDE_LATENCY = 256  # on each processor
_BLOCKS_PER_PROCESSOR = 2
_MIN_SHARE = 128  # terms, for which another part is worth its workspace


def _edge(fold: Fold, factor: int, axes: list[Axis], tile: int) -> Edge:
    by_depth = innermost_step(fold.depth, factor) < innermost_step(axes, factor)
    return Edge(factor, launches.loops(axes, fold.buffers), Late(count(axes)), tile, by_depth)


def _tiled(fold: Fold, row_tile: int, column_tile: int, parts: int = 1, apart: int = 0) -> Draft:
    """Each of the `parts` of the sums has its own output, and those are `apart` bytes."""
    batch, own, last = by_factor(fold)
    down, across = own[1 - last], own[last]
    rows, columns = _edge(fold, 1 - last, down, row_tile), _edge(fold, last, across, column_tile)
    threads, slab = rows.threads * columns.threads, 16 if row_tile == column_tile == 64 else 8

    nowhere = (0,) * (len(fold.buffers) + len(fold.borders))
    next_part = tuple(apart * (index == fold.output) for index in range(len(nowhere)))
    tiles = [
        Axis(parts, (*next_part, 0, 0, 1)),
        *(Axis(extent, (*strides, 0, 0, 0)) for extent, strides in batch),
        Axis(ceil_div(rows.count, row_tile), (*nowhere, row_tile, 0, 0)),
        Axis(ceil_div(columns.count, column_tile), (*nowhere, 0, column_tile, 0)),
    ]
    lanes = gcd(GROUP, across[-1].extent) if across else 1
    steps = across[-1].strides if across else nowhere
    in_packs = [*batch, *down, *across[:-1], *(packed(axis, lanes) for axis in across[-1:])]
    accesses = (
        *launches.accesses(fold.buffers[:2], (*fold.kept, *fold.depth), (None, None)),
        *launches.accesses(fold.buffers, in_packs, steps)[2:],
    )
    length = count(fold.depth)
    share = ceil_div(length, parts * slab) * slab
    whole = Product(
        fold.factors,
        fold.ending,
        read_on_demand(fold, accesses),
        late_borders(fold),
        launches.loops([axis for axis in tiles if axis.extent > 1], fold.buffers),
        rows,
        columns,
        launches.loops(fold.depth if length else (), fold.buffers, fixed=True),
        Late(length),
        Late(share),
        slab,
        lanes,
    )
    blocks, wide = count(tiles), launches.needs_wide_indices(fold.kept, fold.depth)
    launch = launches.launch(product_kernel, whole, fold.buffers, blocks, threads, wide)

    # A group from shared memory takes as long as four multiplications.
    per_term = row_tile * column_tile + (row_tile + column_tile) * _FETCH_INSTRUCTIONS
    per_term += threads * (rows.per_thread + columns.per_thread)
    per_block = per_term * (share + 2 * slab)
    at_once = speeds.PROCESSORS * ceil_div(_THREADS_TO_HIDE_LATENCY, threads)
    instructions = per_block * ceil_div(blocks, at_once) * at_once
    written = parts * count(fold.kept) * fold.buffers[-1].dtype.itemsize
    return Draft((launch,), speeds.roofline(2 * written, instructions))


def _filling(fold: Fold, rows: int, columns: int, spare_slot: int) -> Draft:
    """With too few tiles for the processors, long sums are cut into parts."""
    whole = _tiled(fold, rows, columns)
    wanted = _BLOCKS_PER_PROCESSOR * speeds.PROCESSORS // whole.launches[0].units
    parts = min(wanted, count(fold.depth) // _MIN_SHARE)
    if parts < 2:
        return whole
    first, apart, joining = in_parts(fold, parts, Buffer(spare_slot, fold.dtype))
    return min(whole, _tiled(first, rows, columns, parts, apart) + joining, key=lambda d: d.seconds)


def _fits_registers(rows: int, columns: int, accumulator: np.dtype) -> bool:
    return max(rows, columns) <= 64 or accumulator.itemsize <= 4


def best_product(fold: Fold, spare_slot: int) -> Draft:
    """Of one with no epilogue, by the cost model alone."""
    sides = [side for side in (128, 64, 32) if _fits_registers(side, side, fold.dtype)]
    tiled = [_filling(fold, side, side, spare_slot) for side in sides]
    return min(fold_draft(fold, spare_slot), *tiled, key=lambda draft: draft.seconds)


def cuda_gemm(problem: Problem, rows: int, columns: int) -> Draft:
    epilogue = problem.detail.epilogue
    launches.require_plain_layout(problem)
    launches.require_real(epilogue.expr)
    if not _fits_registers(rows, columns, epilogue.accumulator):
        raise NoKernelError("so many sums of 8 bytes do not fit the registers")
    unrolled = instruction_count(epilogue.expr) * rows * columns / 256
    if max(rows, columns) > 64 and unrolled > _MAX_UNROLLED_INSTRUCTIONS:
        raise NoKernelError("the epilogue is too long to unroll over so large a tile")
    draft, phases = as_folds(problem)
    for fold in phases:
        draft += _filling(fold, rows, columns, draft.spare_slot(problem))
    return draft
