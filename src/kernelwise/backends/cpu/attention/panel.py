"""A panel is the queries that the tile kernel works on at once, one in each lane of a few vectors.

Its rows are the positions of one key head's queries, with the heads of the group interleaved.
Everything about a panel lies in scratch with the lanes innermost. On AVX2 a product takes every
register, and LLVM spills its sums if any other vector outlives it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kernelwise.backends.cpu.attention.matrices import Lines, Matrix, is_fixed
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.codegen.attention_scores import AttentionCall, HeadArray
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays.dtypes import SIGNED, int64

KEY_BLOCK = 64  # With heads of 64, each product's two operands and its result then fit L1.


def scratch_layout(
    call: AttentionCall, tile: RegisterTile, width: Any, value_width: Any
) -> tuple[dict[str, Any], Any]:
    """The offset of each part of the scratch, and its whole size, in bytes."""
    size = call.dtype.itemsize
    line, converts = tile.width * size, (x.dtype != call.dtype for x in (call.key, call.value))
    parts = {f"{name} rows": tile.width * int64.itemsize for name in ("query", "out", *call.masks)}
    parts |= dict.fromkeys(("positions", "highest", "total", "factor", "addend", "largest"), line)
    parts |= dict.fromkeys(("scores", *call.masks), KEY_BLOCK * line)
    parts |= {"query": width * line, "sums": (value_width + tile.rows) * line}
    for name, columns, staged in zip(("key", "value"), (width, value_width), converts, strict=True):
        parts[name] = columns * KEY_BLOCK * size if staged else 0
    offsets, end = {}, 0
    for name, length in parts.items():
        offsets[name], end = end, end + (length + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    return offsets, end


def _is_shared(array: HeadArray) -> bool:
    """Whether a mask is the same for all of a panel's queries."""
    return is_fixed(array.down, 0) and is_fixed(array.group, 0)


class Panel:
    """Making one emits the code that finds its rows, and that packs its scaled queries."""

    def __init__(
        self,
        k: KernelBuilder,
        call: AttentionCall,
        tile: RegisterTile,
        scratch: Pointer,
        outer: list[Value],
        first_row: Value,
        stop_row: Value,
    ) -> None:
        self.k, self.call, self.tile = k, call, tile
        offsets, _ = scratch_layout(call, tile, call.width, call.value_width)
        self.scratch = {name: scratch.plus_bytes(at) for name, at in offsets.items()}
        self.vectors = (stop_row - first_row + (tile.lanes - 1)) // tile.lanes
        self.first_position = first_row // call.group
        self.last_position = (stop_row - 1) // call.group
        self._arrays = {name: getattr(call, name) for name in ("query", "key", "value", "out")}
        self._arrays |= call.masks
        self._matrices = {name: array.matrix(k, outer) for name, array in self._arrays.items()}
        self._find_rows(first_row, stop_row)
        scale = call.query_scale(k)
        for v in k.range(self.vectors):
            for column, vector in self.lines("query", v).load_columns(call.width, call.dtype):
                self.store("query", column, v, vector * scale)

    def _find_rows(self, first_row: Value, stop_row: Value) -> None:
        """Spare lanes repeat the last row, so they load valid memory and store equal results."""
        k, call = self.k, self.call
        own_masks = (name for name, array in call.masks.items() if not _is_shared(array))
        names, positions = ["query", "out", *own_masks], self.positions()
        for lane in k.range(self.vectors * self.tile.lanes):
            row = k.min(first_row + lane, stop_row - 1)
            position, member = row // call.group, row % call.group
            if call.has_band:
                positions.store(lane, (position - self.first_position).convert(positions.dtype))
            for name in names:
                start = self._arrays[name].row(self._matrices[name], member, position)
                self.scratch[f"{name} rows"].view(int64).store(lane, start.address)

    def positions(self) -> Pointer:
        """Each lane's position, counted from the first one's."""
        return self.scratch["positions"].view(SIGNED[self.call.dtype.itemsize])

    def load(self, name: str, row: Index, v: Index) -> Value:
        return self.scratch[name].load(row * self.tile.width + v * self.tile.lanes)

    def store(self, name: str, row: Index, v: Index, vector: Value) -> None:
        self.scratch[name].store(row * self.tile.width + v * self.tile.lanes, vector)

    def lines(self, name: str, v: Index, first_column: Index = 0) -> Lines:
        """The rows of the queries, the result or a mask that belong to one vector."""
        array, table = self._arrays[name], self.scratch[f"{name} rows"].view(int64)
        addresses = (table.scalar(v * self.tile.lanes + n) for n in range(self.tile.lanes))
        starts = [
            Pointer.at(x).view(casts.carrier(array.dtype)).plus_bytes(first_column * array.across)
            for x in addresses
        ]
        return Lines(starts, array.dtype, array.across)

    def keys_and_values(self, start: Value, stop: Value) -> Iterator[tuple[str, Matrix]]:
        for name, columns in ("key", self.call.width), ("value", self.call.value_width):
            x = self._arrays[name]
            whole = Matrix(self._matrices[name], x.dtype, x.down, x.across, stop, columns)
            yield name, whole.part(start, stop)

    def stage_masks(self, start: Value, count: Value) -> None:
        """Copy the mask and the bias of a block of keys to scratch, as floats."""
        k, dtype = self.k, self.call.dtype
        for name, array in self.call.masks.items():
            if _is_shared(array):
                row = Matrix(self._matrices[name], array.dtype, array.across, 0, start, 1)
                for key, _, vector in row.part(start, start + count).each_vector(dtype):
                    self.scratch[name].store(key, vector)
                continue
            for v in k.range(self.vectors):
                for key, vector in self.lines(name, v, start).load_columns(count, dtype):
                    self.store(name, key, v, vector)

    def mask_terms(self, key: Index, v: Index) -> tuple[Value | None, Value | None]:
        """`AttentionCall.mask_terms` for a key of the staged block."""
        staged = {
            name: self.scratch[name].broadcast(key) if _is_shared(x) else self.load(name, key, v)
            for name, x in self.call.masks.items()
        }
        return self.call.mask_terms(**staged)
