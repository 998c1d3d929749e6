"""Attention for a few queries, as in decoding. Reading the cache is nearly all of its time.

A unit of the first launch is one chunk of one key head's cache, for all the queries of its group.
It leaves each query's result for that chunk in a workspace, and a second launch merges those. The
chunks do not depend on the number of threads, so neither do the bits.

Memory must never wait for the arithmetic. So each key's products prefetch its value, and each value
prefetches a key of the next chunk.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelwise.backends.cpu.attention.matrices import Matrix, prefetch_past_l1
from kernelwise.backends.cpu.common.loops import each_unit, strided_offset, unravel_index
from kernelwise.backends.cpu.common.partial_vectors import partial_accesses
from kernelwise.backends.cpu.common.strided import VectorAccess
from kernelwise.backends.cpu.gemm.microkernel import along_depth, multiply_tile
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.codegen.attention_scores import (
    INF,
    AttentionCall,
    HeadArray,
    careful_term,
    lowest,
    weight,
)
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.shuffles import fold_lanes
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.maths import casts
from kernelwise.core.arrays.dtypes import boolean, int32
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.runtime.parameters import Dynamic, Number

CHUNK = 128  # keys; a chunk's results are then a few percent of the bytes that it reads
SUMMARY = 2  # A chunk's result is followed by its highest score and its total weight.


class Cache(NamedTuple):
    """The past and the new array of the keys, and then of the values."""

    past_keys: Number
    sources: tuple[tuple[HeadArray, HeadArray], ...]


class DecodeSizes(NamedTuple):
    """The call's group, queries and widths are all compiled in."""

    call: AttentionCall
    chunks: Number
    cache: Cache | None
    workspace_slot: int
    workspace_strides: Dynamic[tuple[int, ...]]  # along the batch axes and key heads, in elements


def scratch_elements(rows: int, width: int) -> int:
    """Each row has its scores, its weights and its scaled query."""
    return rows * (2 * CHUNK + width)


def _access(array: HeadArray | Matrix) -> VectorAccess:
    known = isinstance(array.across, int)
    return VectorAccess(array.dtype, array.across // array.dtype.itemsize if known else None)  # type: ignore[arg-type]


def _records(k: KernelBuilder, sizes: DecodeSizes, outer: Sequence[Value], chunk: Index) -> Pointer:
    """Where a chunk's results lie in the workspace."""
    call = sizes.call
    start = k.array(sizes.workspace_slot, call.dtype)
    start += strided_offset(k, outer, sizes.workspace_strides)
    length: int = call.group * call.queries * (call.value_width + SUMMARY)
    return start + chunk * length


def _sum_each(vectors: list[Value]) -> Value:
    """Lane i of the result is the sum of vector i's lanes. There is a vector for each lane."""
    lanes, step = len(vectors), 1
    while len(vectors) > 1:
        kept = [lane + lanes * bool(lane & step) for lane in range(lanes)]
        moved = [pick ^ step for pick in kept]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, step = [a.shuffle(kept, b) + a.shuffle(moved, b) for a, b in pairs], 2 * step
    return vectors[0]


class Stream(NamedTuple):
    """A chunk's keys or values. With a cache, `rows` is the result, which `fetch` writes."""

    rows: Matrix
    sources: Sequence[Matrix] = ()  # the past and the new rows, numbered from the chunk's first
    past_rows: Index = 0

    def fetch(self, key: Value, lanes: int) -> list[Value]:
        """Load a row from where it comes from."""
        k, source, target = key.k, self.rows.at(key), self.rows.at(key)
        if self.sources:
            addresses = (matrix.at(key).address for matrix in self.sources)
            source = Pointer.at(k.where(key < self.past_rows, *addresses)).view(source.dtype)
        assert isinstance(self.rows.columns, int)
        vectors = [source.load(column, lanes) for column in range(0, self.rows.columns, lanes)]
        for number, vector in enumerate(vectors if self.sources else ()):
            target.store(number * lanes, vector)
        return vectors

    def prefetch(self, key: Value, part: Index = 0, parts: int = 1) -> None:
        """Prefetch a row, or one of several parts of it."""
        assert isinstance(self.rows.columns, int)
        share, source = ceil_div(self.rows.columns, parts), (self.sources or [self.rows])[0]
        prefetch_past_l1(source.at(key) + part * share, share)


class Chunk:
    """The code for one unit. A row is a query of one head of the group."""

    def __init__(
        self, k: KernelBuilder, tile: RegisterTile, sizes: DecodeSizes, place: list[Value]
    ) -> None:
        *self.outer, number = place
        call = self.call = sizes.call
        self.k, self.tile, self.lanes, self.cache = k, tile, tile.lanes, sizes.cache
        self.rows, self.start = call.group * call.queries, number * CHUNK
        self.count = k.min(call.keys - self.start, CHUNK)
        self.keys, self.values = (
            self._stream(0, call.key, call.width),
            self._stream(1, call.value, call.value_width),
        )
        self.scores = k.array(sizes.workspace_slot + 1, call.dtype)
        self.weights = self.scores + self.rows * CHUNK
        self.queries = self.weights + self.rows * CHUNK
        self._records = _records(k, sizes, self.outer, number)

    def _stream(self, number: int, array: HeadArray, width: int) -> Stream:
        def rows_from(x: HeadArray, first: Value) -> Matrix:
            start = x.row(x.matrix(self.k, self.outer), 0, first)
            return Matrix(start, x.dtype, x.down, x.across, self.count, width)

        if self.cache is None:
            return Stream(rows_from(array, self.start))
        (past, new), past_rows = self.cache.sources[number], self.cache.past_keys - self.start
        sources = rows_from(past, self.start), rows_from(new, -past_rows)
        return Stream(rows_from(array, self.start), sources, past_rows)

    def _record(self, row: Index) -> Pointer:
        length: int = self.call.value_width + SUMMARY
        return self._records + row * length

    def _load(
        self, array: HeadArray | Matrix, start: Pointer, active: Value | None = None
    ) -> Value:
        access = _access(array)
        if active is not None:
            (access,) = partial_accesses([access], active)
        vector = access.load(start, array.across, self.lanes)
        return casts.cast(vector, array.dtype, self.call.dtype).spread(self.lanes)

    def _row_of(self, array: HeadArray, row: Value, column: Index) -> Pointer:
        start = array.row(
            array.matrix(self.k, self.outer), row % self.call.group, row // self.call.group
        )
        return start.plus_bytes(column * array.across)

    def each_vector(self) -> Iterator[Value]:
        return self.k.range(0, self.count, self.lanes)

    def _mask_terms(self, row: Value, first: Value) -> tuple[Value, Value | None]:
        """As `AttentionCall.mask_terms`. Keys beyond the band or the chunk are hidden too."""
        k, call, key, active = self.k, self.call, self.start + first, self.count - first
        masks = {
            name: self._load(array, self._row_of(array, row, key), active)
            for name, array in call.masks.items()
        }
        addend, keeps = call.mask_terms(**masks)
        position = row // call.group
        low, high = call.key_range(position, position, key, key + active)
        seen = k.first_lanes(high - key, self.lanes)
        if call.first_key is not None:
            seen &= k.vector(range(self.lanes), int32) >= k.min(low - key, self.lanes).convert(
                int32
            )
        return k.where(seen, 0 if addend is None else addend, k.constant(-INF, call.dtype)), keeps

    def is_seen(self) -> Value:
        """Whether some query sees some key. A chunk of a cache must be read anyway, to copy it."""
        k, plain = self.k, bool(self.cache) or not (self.call.masks or self.call.has_band)
        seen, at = k.variable(k.constant(plain, boolean)), k.variable(0)
        for _ in k.loop_while(lambda: ~seen.value & (at.value < self.count)):
            for row in k.range(self.rows):
                seen.value |= (self._mask_terms(row, at.value)[0] != -INF).any()
            at.value += self.lanes
        return seen.value

    def pack_queries(self) -> None:
        k, call = self.k, self.call
        for row in k.range(self.rows):
            for column in k.range(0, call.width, self.lanes):
                vector = self._load(call.query, self._row_of(call.query, row, column))
                self.queries.store(row * call.width + column, vector * call.query_scale(k))

    def _products_by_rows(self, row: Value, first: Value) -> list[Value]:
        """The last vector repeats the last key.

        The loop over the keys is not unrolled, because LLVM would gather its prefetches in a burst.
        """
        k, call, lanes, rows = self.k, self.call, self.lanes, range(self.tile.rows)
        unreduced = k.on_stack(call.dtype, len(rows) * lanes * lanes)
        queries = [
            [
                self.queries.load((row + n) * call.width + at, lanes)
                for at in range(0, call.width, lanes)
            ]
            for n in rows
        ]
        for number in k.range(lanes):
            key = k.min(first + number, self.count - 1)
            if self.cache:
                self.values.fetch(key, lanes)
            else:
                self.values.prefetch(key)
            vectors = [
                casts.cast(x, call.key.dtype, call.dtype) for x in self.keys.fetch(key, lanes)
            ]
            for n, query in enumerate(queries):
                total = query[0] * vectors[0]
                for part, vector in zip(query[1:], vectors[1:], strict=True):
                    total = k.fma(part, vector, total)
                unreduced.store((n * lanes + number) * lanes, total)
        return [
            _sum_each([unreduced.load((n * lanes + at) * lanes, lanes) for at in range(lanes)])
            for n in rows
        ]

    def _products_by_columns(self, row: Value, first: Value) -> list[Value]:
        """The key is transposed, so a vector holds one element of several keys."""
        k, call, keys = self.k, self.call, self.keys.rows
        along, tile = keys._replace(across=keys.down), self.tile._replace(vectors=1)
        for key in k.range(first, first + self.lanes):
            self.values.prefetch(key)

        def load_keys(start: Pointer) -> list[Value]:
            start.prefetch(2 * self.lanes)
            return [self._load(along, start, self.count - first)]

        queries = [self.queries + (row + n) * call.width for n in range(tile.rows)]
        steps = along_depth(queries, call.dtype.itemsize, keys.at(first), keys.across, call.width)
        sums = multiply_tile(k, tile, call.dtype, steps, load_keys, chains=tile.chains)
        return [sums[place] for place in sums]

    def multiply_keys(self) -> None:
        by_columns = self.keys.rows.is_column_major
        multiply = self._products_by_columns if by_columns else self._products_by_rows
        for first in self.each_vector():
            for row in self.k.range(0, self.rows, self.tile.rows):
                for n, products in enumerate(multiply(row, first)):
                    self.scores.store((row + n) * CHUNK + first, products)

    def make_weights(self) -> None:
        """The weights are normalised before they are used, so no sum of values overflows."""
        k, call, lanes = self.k, self.call, self.lanes
        for row in k.range(self.rows):
            scores, weights = self.scores + row * CHUNK, self.weights + row * CHUNK
            tops = k.variable(lowest(k, call.dtype, lanes))
            totals = k.variable(k.constant(0, call.dtype, lanes))
            for first in self.each_vector():
                score = call.score(scores.load(first, lanes), *self._mask_terms(row, first))
                scores.store(first, score)
                tops.value = k.max(score, tops.value)
            highest = fold_lanes(tops.value, k.max)
            for first in self.each_vector():
                weights.store(first, share := weight(scores.load(first, lanes) - highest))
                totals.value += share
            total = fold_lanes(totals.value, lambda a, b: a + b)
            factor = k.where(total == 0, total, 1 / total)
            for first in self.each_vector():
                weights.store(first, weights.load(first, lanes) * factor)
            self.summarise(row, highest, total)

    def summarise(self, row: Value, highest: Value, total: Value) -> None:
        self._record(row).store(self.call.value_width, highest)
        self._record(row).store(self.call.value_width + 1, total)

    def add_values(self) -> Value:
        """It gives whether all the sums are finite."""
        k, call, tile = self.k, self.call, self.tile
        checksum = k.variable(k.constant(0, call.dtype, tile.lanes))
        passes = call.value_width // tile.width * (self.rows // tile.rows)  # over the chunk
        values, turn = self.values.rows, k.variable(0)
        for column in k.range(0, call.value_width, tile.width):
            for first in k.range(0, self.rows, tile.rows):
                sums = k.accumulators(tile.rows, tile.vectors, call.dtype, tile.lanes)
                for key in k.range(self.count):
                    number, part = unravel_index(turn.value, [passes])
                    if not self.keys.rows.is_column_major:
                        self.keys.prefetch(self.count + number, part, passes)
                    turn.value += 1
                    starts = (
                        values.at(key, column + at) for at in range(0, tile.width, tile.lanes)
                    )
                    vectors = [self._load(values, start) for start in starts]
                    for row, v in sums:
                        factor = self.weights.scalar((first + row) * CHUNK + key)
                        sums[row, v] = k.fma(factor, vectors[v], sums[row, v])
                for row, v in sums:
                    self._record(first + row).store(column + v * tile.lanes, sums[row, v])
                    checksum.value += sums[row, v]
        return ~(~(abs(checksum.value) < INF)).any()

    def add_values_carefully(self) -> None:
        k, call, lanes = self.k, self.call, self.lanes
        for row in k.range(self.rows):
            for column in k.range(0, call.value_width, lanes):
                total = k.variable(k.constant(0, call.dtype, lanes))
                for key in k.range(self.count):
                    share = self.weights.broadcast(row * CHUNK + key, lanes)
                    seen = self.scores.broadcast(row * CHUNK + key, lanes) > -INF
                    value = self._load(self.values.rows, self.values.rows.at(key, column))
                    total.value += careful_term(share, seen, value)
                self._record(row).store(column, total.value)


def chunks_kernel(k: KernelBuilder, tile: RegisterTile, sizes: DecodeSizes) -> None:
    call = sizes.call
    assert call.width % tile.lanes == call.value_width % tile.width == 0, "vectors must be whole"
    assert call.group * call.queries % tile.rows == 0, "tiles must be whole"
    for place in each_unit(k, (*call.outer, sizes.chunks)):
        chunk = Chunk(k, tile, sizes, place)
        seen = chunk.is_seen()
        with k.when(seen):
            chunk.pack_queries()
            chunk.multiply_keys()
            chunk.make_weights()
            with k.when(~chunk.add_values()):
                chunk.add_values_carefully()
        with k.when(~seen):
            for row in k.range(chunk.rows):
                chunk.summarise(row, lowest(k, call.dtype), k.constant(0, call.dtype))


def merge_kernel(k: KernelBuilder, tile: RegisterTile, sizes: DecodeSizes) -> None:
    """A unit is one query. Its result is the mean of its chunks', by their total weights."""
    call, lanes = sizes.call, tile.lanes
    width, out = call.value_width, call.out
    for *outer, row in each_unit(k, (*call.outer, call.group * call.queries)):

        def each_record(outer: list[Value] = outer, row: Value = row) -> Iterator[Pointer]:
            for chunk in k.range(sizes.chunks):
                yield _records(k, sizes, outer, chunk) + row * (width + SUMMARY)

        highest, total = k.variable(lowest(k, call.dtype)), k.variable(k.constant(0, call.dtype))
        for record in each_record():
            highest.value = k.max(record.scalar(width), highest.value)
        for record in each_record():  # A chunk's share replaces its highest score.
            share = record.scalar(width + 1) * weight(record.scalar(width) - highest.value)
            record.store(width, share)
            total.value += share
        start = out.row(out.matrix(k, outer), row % call.group, row // call.group)
        for column in k.range(0, width, tile.width):
            sums = k.accumulators(1, tile.vectors, call.dtype, lanes)
            for record in each_record():
                share = (record.scalar(width) / total.value).spread(lanes)
                with k.when(seen := record.scalar(width + 1) != 0):
                    for _, v in sums:
                        sums[0, v] += careful_term(
                            share, seen, record.load(column + v * lanes, lanes)
                        )
            for _, v in sums:
                # A NaN weight anywhere must win over an infinite value.
                result = k.where(total.value != total.value, total.value, sums[0, v])
                result = k.where(call.is_empty(total.value), call.empty_result(k), result)
                place = start.plus_bytes((column + v * lanes) * out.across)
                _access(out).store(place, out.across, casts.cast(result, call.dtype, out.dtype))
