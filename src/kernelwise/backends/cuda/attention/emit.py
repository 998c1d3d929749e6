"""Attention with an online softmax, over tiles of keys and values in shared memory.

A block takes some rows of one key head: query positions, with the group's heads interleaved. Each
warp has a few of them. Its threads take a key each for the scores, and then columns of the values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernelwise.backends.cuda.common.addressing import Access, Pack, arrays_of
from kernelwise.codegen.attention_scores import INF, AttentionCall, HeadArray, lowest, weight
from kernelwise.codegen.language.gpu import WARP, WIDEST_ACCESS, GpuBuilder, Memory
from kernelwise.codegen.language.values import Index, Value, Variable
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.runtime.parameters import Number

WARPS = 4
THREADS = WARPS * WARP
_SLICE = 2 * WARP  # the columns of a tile of keys or values
_PITCH = _SLICE + 1  # Threads that read the same column of their own keys then use different banks.
_RUN = 4  # elements of a query or of its weights that are loaded together


class AttentionParameters(NamedTuple):
    """The call's widths are compiled in."""

    accesses: tuple[Access, ...]
    call: AttentionCall
    rows: int  # of each warp
    parts: Number  # the blocks of each key head: its panels of rows, or its sequences
    offsets_slot: int | None
    offsets_stride: Number


def _padded(width: int) -> int:
    return ceil_div(max(1, width), _RUN) * _RUN


def shared_elements(rows: int, width: int) -> tuple[int, int, int]:
    """The sizes of a block's queries, its weights and its tile."""
    return WARPS * rows * _padded(width), WARPS * rows * WARP, WARP * _PITCH


def _across_warp(k: GpuBuilder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for step in range(WARP.bit_length() - 1):
        x = combine(x, k.shuffle_xor(x, 1 << step))
    return x


class Row(NamedTuple):
    """A query's place, and the state of its softmax. A thread has every 32nd of its columns."""

    number: Value  # within the block
    member: Index
    position: Value
    highest: Variable
    total: Variable
    means: list[Variable]  # of the finite values so far, which cannot overflow as a sum could
    specials: list[Variable]  # the sum of the values that are not finite


class Block:
    def __init__(self, k: GpuBuilder, p: AttentionParameters) -> None:
        self.k, self.p, self.call, self.dtype = k, p, p.call, p.call.dtype
        self.arrays, self.size = arrays_of(k, p.accesses), self.dtype.itemsize
        self.warp, self.lane = k.thread >> 5, k.thread & (WARP - 1)
        self.queries, self.weights, self.tile = (
            k.shared(elements * self.size) for elements in shared_elements(p.rows, p.call.width)
        )
        rest, self.part = k.block // p.parts, k.block % p.parts
        self.outer: list[Value] = []
        for extent in reversed(p.call.outer):
            rest, self.outer = rest // extent, [rest % extent, *self.outer]

    def _pack(self, x: HeadArray, member: Index, row: Index, column: Index) -> Pack:
        pairs = zip(
            (*self.outer, member, row, column), (*x.outer, x.group, x.down, x.across), strict=True
        )
        return Pack.at([sum(at * stride for at, stride in pairs)] * len(self.arrays))

    def _load(self, x: HeadArray, member: Index, row: Index, column: Index) -> Value:
        (value,) = self.arrays[x.slot].load(self._pack(x, member, row, column))
        return casts.cast(value, x.dtype, self.dtype)

    def _shared(self, memory: Memory, index: Index, count: int = 1) -> list[Value]:
        alignment = min(WIDEST_ACCESS, count * self.size)
        return memory.at(index * self.size).load(self.dtype, count, alignment)

    def _fill(
        self,
        memory: Memory,
        shape: tuple[int, int],
        pitch: int,
        width: int,
        read: Callable[[Value, Value], Value],
    ) -> None:
        """All threads copy a matrix to shared memory. Columns from `width` on are zero."""
        k, zero = self.k, self.k.constant(0, self.dtype)
        k.barrier()
        for element in k.range(k.thread, shape[0] * shape[1], THREADS):
            row, column = element // shape[1], element % shape[1]
            value = k.choose(column < width, lambda: read(row, column), lambda: zero)  # noqa: B023
            memory.at((row * pitch + column) * self.size).store([value], self.size)
        k.barrier()

    def _each_slice(self, x: HeadArray, width: int, start: Value, stop: Value) -> Iterator[range]:
        """Stage each slice of a tile in turn. Rows from `stop` on repeat the last."""
        k = self.k
        for first in range(0, width, _SLICE):
            columns = _padded(min(_SLICE, width - first))

            def read(row: Value, column: Value, first: int = first) -> Value:
                return self._load(x, 0, k.min(start + row, stop - 1), first + column)

            self._fill(self.tile, (WARP, columns), _PITCH, width - first, read)
            yield range(first, first + columns)

    def sequence(self) -> tuple[Value, Value]:
        """The positions between this block's offset and the next."""
        k, p = self.k, self.p
        assert p.offsets_slot is not None
        start, stop = k.variable(0), k.variable(0)
        for n in k.range(k.min(self.part + 1, p.parts - 1)):
            (given,) = self.arrays[p.offsets_slot].load(
                Pack.at([n * p.offsets_stride] * len(self.arrays))
            )
            start.value, stop.value = stop.value, k.max(stop.value, given.convert(n.dtype))
        last = self.part == p.parts - 1
        low, high = (
            k.where(last, stop.value, start.value),
            k.where(last, p.call.queries, stop.value),
        )
        return k.min(low, p.call.queries), k.min(high, p.call.queries)

    def start_rows(self, first: Value, stop: Value) -> list[Row]:
        """Rows from `stop` on repeat the last."""
        k, call, zero = self.k, self.call, self.k.constant(0, self.dtype)

        def place(number: Value) -> tuple[Value, Value]:
            row = k.min(first + number, stop - 1)
            return row % call.group, row // call.group

        def read(number: Value, column: Value) -> Value:
            return self._load(call.query, *place(number), column) * call.query_scale(k)

        def zeros() -> list[Variable]:
            return [k.variable(zero) for _ in range(0, call.value_width, WARP)]

        pitch = _padded(call.width)
        self._fill(self.queries, (WARPS * self.p.rows, pitch), pitch, call.width, read)
        numbers = [self.warp * self.p.rows + n for n in range(self.p.rows)]
        return [
            Row(n, *place(n), k.variable(lowest(k, self.dtype)), k.variable(zero), zeros(), zeros())
            for n in numbers
        ]

    def multiply_keys(self, rows: Sequence[Row], start: Value, stop: Value) -> list[Value]:
        """Each row's product with this thread's key."""
        k, call = self.k, self.call
        sums = [k.variable(k.constant(0, self.dtype)) for _ in rows]
        for columns in self._each_slice(call.key, call.width, start, stop):
            for at in k.range(0, len(columns), _RUN):
                key = [self._shared(self.tile, self.lane * _PITCH + at + n)[0] for n in range(_RUN)]
                for row, total in zip(rows, sums, strict=True):
                    index = row.number * _padded(call.width) + columns.start + at
                    for a, b in zip(self._shared(self.queries, index, _RUN), key, strict=True):
                        total.value = k.fma(a, b, total.value)
        return [total.value for total in sums]

    def make_weights(self, row: Row, product: Value, key: Value, stop: Value) -> None:
        """Store the key's share of the row's weight so far. A hidden key's is -0.0."""
        k, call, valid = self.k, self.call, self.k.min(key, stop - 1)
        masks = {n: self._load(x, row.member, row.position, valid) for n, x in call.masks.items()}
        low, high = call.key_range(row.position, row.position, 0, stop)
        score = call.score(product, *call.mask_terms(**masks))
        score = k.where((key >= low) & (key < high), score, -INF)
        highest = _across_warp(k, k.max(score, row.highest.value), k.max)
        own, earlier = (
            weight(score - highest),
            row.total.value * weight(row.highest.value - highest),
        )
        total = earlier + _across_warp(k, own, lambda a, b: a + b)
        factor = k.where(total == 0, total, 1 / total)
        row.highest.value, row.total.value = highest, total
        for mean in row.means:
            mean.value *= earlier * factor
        share = k.where(score == -INF, -0.0, own * factor)
        self.weights.at((row.number * WARP + self.lane) * self.size).store([share], self.size)

    def _add_value(
        self, rows: Sequence[Row], shares: Sequence[Value], value: Value, n: int
    ) -> None:
        k, finite = self.k, abs(value) < INF
        for row, share in zip(rows, shares, strict=True):
            row.means[n].value = k.fma(share, k.where(finite, value, 0), row.means[n].value)
        with k.when(~finite):
            for row, share in zip(rows, shares, strict=True):
                hidden = share.bits == k.constant(-0.0, self.dtype).bits
                row.specials[n].value += k.where(hidden, 0, value)

    def add_values(self, rows: Sequence[Row], start: Value, stop: Value) -> None:
        k, call = self.k, self.call
        for columns in self._each_slice(call.value, call.value_width, start, stop):
            for first in k.range(0, stop - start, _RUN):
                runs = [self._shared(self.weights, row.number * WARP + first, _RUN) for row in rows]
                for n, shares in enumerate(zip(*runs, strict=True)):
                    for at in range(0, len(columns), WARP):
                        column = k.min(at + self.lane, len(columns) - 1)
                        (value,) = self._shared(self.tile, (first + n) * _PITCH + column)
                        self._add_value(rows, shares, value, (columns.start + at) // WARP)

    def store(self, row: Row) -> None:
        k, call, out = self.k, self.call, self.call.out
        is_empty = call.is_empty(row.total.value)
        for n, (mean, special) in enumerate(zip(row.means, row.specials, strict=True)):
            result = k.where(is_empty, call.empty_result(k), mean.value + special.value)
            with k.when((column := n * WARP + self.lane) < call.value_width):
                pack = self._pack(out, row.member, row.position, column)
                self.arrays[out.slot].store(pack, [casts.cast(result, self.dtype, out.dtype)])


def attention_kernel(k: GpuBuilder, p: AttentionParameters) -> None:
    call, block, panel = p.call, Block(k, p), WARPS * p.rows
    packed = p.offsets_slot is not None
    start, stop = block.sequence() if packed else (k.index(0), call.queries)
    stop_row = stop * call.group
    for first in k.range(start * call.group, stop_row, panel) if packed else [block.part * panel]:
        rows, last = block.start_rows(first, stop_row), k.min(first + panel, stop_row) - 1
        keys = start, stop if packed else call.keys
        low, high = call.key_range(first // call.group, last // call.group, *keys)
        for key in k.range(low, high, WARP):
            end = k.min(key + WARP, high)
            for row, product in zip(rows, block.multiply_keys(rows, key, end), strict=True):
                block.make_weights(row, product, key + block.lane, end)
            block.add_values(rows, key, end)
        for row in rows:
            with k.when(first + row.number <= last):
                block.store(row)
