"""Kernel code for sweeps: along the output's rows, or through tiles in shared memory."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernelwise.backends.cuda.common import addressing
from kernelwise.backends.cuda.common.addressing import Access, Array, Loop, Pack, advance, arrays_of
from kernelwise.codegen.language.gpu import GpuBuilder, Memory
from kernelwise.codegen.language.values import Index, Value
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.runtime.parameters import Dynamic, Number


class RowsParameters(NamedTuple):
    """A thread takes `unroll` packs in the `full_blocks`, and one element in the tail blocks."""

    expr: Expr
    accesses: tuple[Access, ...]
    loops: tuple[Loop, ...]
    linear: tuple[bool, ...]  # which arrays are contiguous in the order of the loops
    lanes: int
    unroll: int
    full_blocks: Number
    size: Number


def rows_kernel(k: GpuBuilder, p: RowsParameters) -> None:
    arrays, per_block = arrays_of(k, p.accesses), k.threads * p.lanes * p.unroll

    def pack_at(first: Value, lanes: int) -> Pack:
        def find(lane: int) -> list[Index]:
            index = first + lane
            offsets = addressing.offsets_at(k, p.loops, index, [0] * len(arrays))
            each = zip(offsets, p.accesses, p.linear, strict=True)
            return [index * a.dtype.itemsize if linear else at for at, a, linear in each]

        return Pack(lanes, find)

    def sweep(packs: list[Pack], arrays: Sequence[Array]) -> None:
        # All the loads come first, so that they are in flight together.
        loaded = [addressing.load_inputs(p.expr, arrays, pack) for pack in packs]
        for pack, inputs in zip(packs, loaded, strict=True):
            arrays[-1].store(pack, addressing.eval_lanes(k, p.expr, inputs, pack.lanes))

    with k.when(k.block < p.full_blocks):
        first = k.block * per_block + k.thread * p.lanes
        starts = range(0, per_block, k.threads * p.lanes)
        sweep([pack_at(first + start, p.lanes) for start in starts], arrays)
    index = p.full_blocks * per_block + (k.block - p.full_blocks) * k.threads + k.thread
    with k.when((k.block >= p.full_blocks) & (index < p.size)):
        sweep([pack_at(index, 1)], arrays_of(k, [each.per_element for each in p.accesses]))


class TileAxis(NamedTuple):
    length: int  # in a tile
    extent: Number  # of the whole axis
    strides: Dynamic[tuple[Any, ...]]


class TilesParameters(NamedTuple):
    """The `staged` inputs go through shared memory, read down a tile's columns.

    Other arrays go along its rows. The loops give its offsets, first row and first column.
    """

    expr: Expr
    accesses: tuple[Access, ...]
    loops: tuple[Loop, ...]
    staged: tuple[int, ...]
    rows: TileAxis
    columns: TileAxis
    read_lanes: int
    write_lanes: int


def pitch(rows: int, itemsize: int) -> int:
    """Returns a tile column's bytes. An odd number of words avoids bank conflicts along a row."""
    word = max(4, itemsize)
    return (ceil_div(rows * itemsize, word) | 1) * word


class _TilePack(NamedTuple):
    """One of a thread's packs in a tile. If it is out of bounds, it points at the tile's corner."""

    pack: Pack
    valid: Value
    positions: list[tuple[Index, Index]]  # of its lanes, on the slow axis and the fast one


def _tile_packs(
    k: GpuBuilder, corner: Sequence[Index], axes: Sequence[tuple[TileAxis, Index]], lanes: int
) -> Iterator[_TilePack]:
    (slow, slow_start), (fast, fast_start) = axes
    area, per_pass = slow.length * fast.length, k.threads * lanes
    if per_pass % fast.length == 0:
        own = [k.divmod(k.thread * lanes + lane, fast.length) for lane in range(lanes)]
    for start in range(0, area, per_pass):
        if per_pass % fast.length == 0:
            positions = [(line + start // fast.length, along) for line, along in own]
        else:
            first = k.thread * lanes + start
            positions = [k.divmod(first + lane, fast.length) for lane in range(lanes)]
        line, along = map(k.index, positions[0])
        if fast.length % lanes == 0:
            positions = [(line, along + lane) for lane in range(lanes)]
        valid = (line + slow_start < slow.extent) & (along + fast_start < fast.extent)
        if start + per_pass > area:
            valid &= line < slow.length

        def find(lane: int, positions: Any = positions, valid: Value = valid) -> list[Index]:
            line, along = (k.where(valid, position, 0) for position in positions[lane])
            return advance(advance(corner, line, slow.strides), along, fast.strides)

        yield _TilePack(Pack(lanes, find), valid, positions)


def tiles_kernel(k: GpuBuilder, p: TilesParameters) -> None:
    arrays = arrays_of(k, p.accesses)
    origin = [0] * (len(arrays) + 2)
    *corner, first_row, first_column = addressing.offsets_at(k, p.loops, k.block, origin)
    rows, columns = (p.rows, first_row), (p.columns, first_column)
    carriers = {index: casts.carrier(p.accesses[index].dtype) for index in p.staged}
    pitches = {index: pitch(p.rows.length, d.itemsize) for index, d in carriers.items()}
    shared = {index: k.shared(p.columns.length * size) for index, size in pitches.items()}

    def cell(index: int, row: Index, column: Index) -> Memory:
        return shared[index].at(column * pitches[index] + row * carriers[index].itemsize)

    for index, carrier in carriers.items():
        items = list(_tile_packs(k, corner, (columns, rows), p.read_lanes))
        for item, values in [(item, arrays[index].load(item.pack)) for item in items]:
            with k.when(item.valid):
                for (column, row), value in zip(item.positions, values, strict=True):
                    cell(index, row, column).store([value], carrier.itemsize)
    k.barrier()
    for item in _tile_packs(k, corner, (rows, columns), p.write_lanes):
        with k.when(item.valid):
            inputs = {
                index: [cell(index, *at).load(dtype, 1, dtype.itemsize)[0] for at in item.positions]
                for index, dtype in carriers.items()
            }
            for node in p.expr.inputs():
                if node.value not in inputs:
                    inputs[node.value] = arrays[node.value].load(item.pack)
            arrays[-1].store(item.pack, addressing.eval_lanes(k, p.expr, inputs, p.write_lanes))
