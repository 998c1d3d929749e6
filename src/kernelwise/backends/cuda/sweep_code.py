"""Kernel code for sweeps: along the output's rows, or through tiles in shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernelwise.backends.cuda.addressing import (
    Access,
    Array,
    Loop,
    Pack,
    arrays_of,
    computed,
    loads,
    moved,
    walk,
)
from kernelwise.codegen.language.gpu import GpuBuilder
from kernelwise.codegen.language.values import Index, Value
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays.expressions import Expr


class Rows(NamedTuple):
    """The first `full` blocks take `unroll` packs a thread, and the others one element."""

    expr: Expr
    accesses: tuple[Access, ...]
    loops: tuple[Loop, ...]
    linear: tuple[bool, ...]  # the arrays whose elements lie in the order of the loops, gapless
    lanes: int
    unroll: int
    full: Any
    size: Any


def rows_kernel(k: GpuBuilder, rows: Rows) -> None:
    arrays, per_block = arrays_of(k, rows.accesses), k.threads * rows.lanes * rows.unroll

    def pack_at(first: Value, lanes: int) -> Pack:
        def find(lane: int) -> list[Index]:
            index = first + lane
            offsets = walk(k, rows.loops, index, [0] * len(arrays))
            each = zip(offsets, rows.accesses, rows.linear, strict=True)
            return [index * a.dtype.itemsize if linear else at for at, a, linear in each]

        return Pack(lanes, find)

    def sweep(packs: list[Pack], arrays: Sequence[Array]) -> None:
        # All the loads come first, so that they are in flight together.
        for pack, inputs in [(pack, loads(rows.expr, arrays, pack)) for pack in packs]:
            arrays[-1].store(pack, computed(k, rows.expr, inputs, pack.lanes))

    with k.when(k.block < rows.full):
        first = k.block * per_block + k.thread * rows.lanes
        starts = range(0, per_block, k.threads * rows.lanes)
        sweep([pack_at(first + start, rows.lanes) for start in starts], arrays)
    index = rows.full * per_block + (k.block - rows.full) * k.threads + k.thread
    with k.when((k.block >= rows.full) & (index < rows.size)):
        sweep([pack_at(index, 1)], arrays_of(k, [each.singly for each in rows.accesses]))


class Side(NamedTuple):
    """An axis of a tile."""

    length: int
    extent: Any  # of the whole axis
    strides: tuple[Any, ...]


class Tiles(NamedTuple):
    """The `staged` inputs are read down a tile's rows, and all else goes along its columns.

    The loops find a tile's offsets, and then its first row and its first column.
    """

    expr: Expr
    accesses: tuple[Access, ...]
    loops: tuple[Loop, ...]
    staged: tuple[int, ...]
    rows: Side
    columns: Side
    read_lanes: int
    write_lanes: int


def pitch(rows: int, itemsize: int) -> int:
    """The bytes of a tile's column: an odd number of words, so a row spreads over the banks."""
    word = max(4, itemsize)
    return (-(-rows * itemsize // word) | 1) * word


class _Part(NamedTuple):
    """One of a thread's packs in a tile. If it is not `real`, it stands on the tile's corner."""

    pack: Pack
    real: Value
    places: list[tuple[Index, Index]]  # of its elements, along the slow side and the fast one


def _parts(
    k: GpuBuilder, corner: Sequence[Index], sides: Sequence[tuple[Side, Index]], lanes: int
) -> Iterator[_Part]:
    (slow, slow_start), (fast, fast_start) = sides
    area, per_turn = slow.length * fast.length, k.threads * lanes
    if per_turn % fast.length == 0:
        own = [k.divmod(k.thread * lanes + lane, fast.length) for lane in range(lanes)]
    for start in range(0, area, per_turn):
        if per_turn % fast.length == 0:
            places = [(line + start // fast.length, along) for line, along in own]
        else:
            first = k.thread * lanes + start
            places = [k.divmod(first + lane, fast.length) for lane in range(lanes)]
        line, along = map(k.index, places[0])
        if fast.length % lanes == 0:
            places = [(line, along + lane) for lane in range(lanes)]
        real = (line + slow_start < slow.extent) & (along + fast_start < fast.extent)
        if start + per_turn > area:
            real &= line < slow.length

        def find(lane: int, places: Any = places, real: Value = real) -> list[Index]:
            line, along = (k.where(real, place, 0) for place in places[lane])
            return moved(moved(corner, line, slow.strides), along, fast.strides)

        yield _Part(Pack(lanes, find), real, places)


def tiles_kernel(k: GpuBuilder, tiles: Tiles) -> None:
    arrays = arrays_of(k, tiles.accesses)
    *corner, first_row, first_column = walk(k, tiles.loops, k.block, [0] * (len(arrays) + 2))
    rows, columns = (tiles.rows, first_row), (tiles.columns, first_column)
    carriers = {index: casts.carrier(tiles.accesses[index].dtype) for index in tiles.staged}
    pitches = {index: pitch(tiles.rows.length, d.itemsize) for index, d in carriers.items()}
    shared = {index: k.shared(tiles.columns.length * size) for index, size in pitches.items()}

    def cell(index: int, row: Index, column: Index) -> Any:
        return shared[index].at(column * pitches[index] + row * carriers[index].itemsize)

    for index, carrier in carriers.items():
        parts = list(_parts(k, corner, (columns, rows), tiles.read_lanes))
        for part, values in [(part, arrays[index].load(part.pack)) for part in parts]:
            with k.when(part.real):
                for (column, row), value in zip(part.places, values, strict=True):
                    cell(index, row, column).store([value], carrier.itemsize)
    k.barrier()
    for part in _parts(k, corner, (rows, columns), tiles.write_lanes):
        with k.when(part.real):
            inputs = {
                index: [
                    cell(index, *at).load(carrier, 1, carrier.itemsize)[0] for at in part.places
                ]
                for index, carrier in carriers.items()
            }
            for node in tiles.expr.inputs():
                if node.value not in inputs:
                    inputs[node.value] = arrays[node.value].load(part.pack)
            arrays[-1].store(part.pack, computed(k, tiles.expr, inputs, tiles.write_lanes))
