"""Attention by tiles, with an online softmax. It suits any call with more than a few queries.

The scores are computed transposed, with a query in each lane. Keys and values are then the GEMM
microkernel's A, whose elements are broadcast from wherever they lie, and the softmax needs no
shuffles. Only the queries, the results and masks that differ between queries are transposed.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.attention.matrices import Matrix
from kernelwise.backends.cpu.attention.panel import KEY_BLOCK, Panel
from kernelwise.backends.cpu.attention.skipping import KeySkipper
from kernelwise.backends.cpu.common.loops import each_unit
from kernelwise.backends.cpu.gemm.microkernel import along_depth, multiply_tile
from kernelwise.backends.cpu.gemm.tiles import MANY_ACCUMULATORS, UNROLL, RegisterTile
from kernelwise.codegen.attention_scores import INF, AttentionCall, careful_term, lowest, weight
from kernelwise.codegen.language.builder import Accumulators, KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.dtypes import boolean, int64
from kernelwise.runtime.parameters import Number


class Offsets(NamedTuple):
    slot: int
    dtype: np.dtype
    stride: Number


class TileSizes(NamedTuple):
    call: AttentionCall
    parts: Number  # the units of each key head: its panels, or with `offsets` its sequences
    offsets: Offsets | None
    scratch_slot: int


class Pass(IntEnum):
    """Nearly every panel needs only the first."""

    QUICK = 0  # It skips buried keys on trust.
    COMPLETE = 1
    CAREFUL = 2  # Some sum was not finite. The weights are known by now, so it only adds up values.
    DONE = 3


def _each_panel(
    k: KernelBuilder, tile: RegisterTile, sizes: TileSizes
) -> Iterator[tuple[Panel, Index, Index]]:
    """Loop over the launch's panels, each with the start and stop of its sequence's keys."""
    call, offsets = sizes.call, sizes.offsets
    scratch = k.array(sizes.scratch_slot, call.dtype)
    scanned, cut = k.variable(0), k.variable(0)

    def cut_before(sequence: Value) -> Value:
        """The running maximum of the offsets. It carries on from the unit before."""
        assert offsets is not None
        with k.when(sequence < scanned.value):
            scanned.value, cut.value = 0, 0
        for n in k.range(scanned.value, k.min(sequence, sizes.parts - 1)):
            given = k.array(offsets.slot, offsets.dtype).plus_bytes(n * offsets.stride).scalar()
            cut.value = k.max(cut.value, given.convert(int64))
        scanned.value = sequence
        return k.where(sequence == sizes.parts, call.queries, k.min(cut.value, call.queries))

    for *outer, part in each_unit(k, (*call.outer, sizes.parts)):
        start, stop = (cut_before(part), cut_before(part + 1)) if offsets else (0, call.queries)
        first_row, stop_row = start * call.group, stop * call.group
        vectors = (stop_row - first_row + (tile.lanes - 1)) // tile.lanes
        panels = (vectors + (tile.vectors - 1)) // tile.vectors if offsets else sizes.parts
        # The last panels come first, because they take longest if attention is causal.
        for number in k.range(panels) if offsets else [panels - 1 - part]:
            low, high = (first_row + (number + n) * vectors // panels * tile.lanes for n in (0, 1))
            panel = Panel(k, call, tile, scratch, outer, low, k.min(high, stop_row))
            yield panel, start, stop if offsets else call.keys


def _product(
    panel: Panel, tile: RegisterTile, a: list[Pointer], stride: Index, b: str, depth: Index
) -> Accumulators:
    dtype = panel.call.dtype
    unroll = 2 if tile.rows * tile.vectors >= MANY_ACCUMULATORS else UNROLL
    steps = along_depth(
        a, stride, panel.scratch[b], panel.tile.width * dtype.itemsize, depth, unroll
    )
    return multiply_tile(panel.k, tile, dtype, steps, chains=tile.chains)


def _multiply_keys(panel: Panel, tile: RegisterTile, keys: Matrix, values: Matrix) -> None:
    """The last tile repeats the last key, into rows of the scores that nothing reads."""
    k = panel.k
    for first in k.range(0, keys.rows, tile.rows):
        for key in k.range(first, k.min(first + tile.rows, keys.rows)):
            values.prefetch(key)  # A head's rows lie too far apart for the hardware to follow.
        rows = [keys.at(k.min(first + n, keys.rows - 1)) for n in range(tile.rows)]
        products = _product(panel, tile, rows, keys.across, "query", keys.columns)
        for row, v in products:
            panel.store("scores", first + row, v, products[row, v])


def _in_band(panel: Panel, key: Value, v: int) -> Value:
    """Which lanes may see a key."""
    k, call, positions = panel.k, panel.call, panel.positions()
    own, seen = positions.load(v * panel.tile.lanes), k.constant(True, boolean)

    def position_at(reach: Value) -> Value:
        relative: Value = key - reach - panel.first_position
        return k.min(k.max(relative, -1), panel.tile.width).convert(positions.dtype)

    if call.first_key is not None:
        seen &= own <= position_at(call.first_key)
    if call.last_key is not None:
        seen &= own >= position_at(call.last_key)
    return seen


def _make_scores(
    panel: Panel, vectors: int, start: Value, count: Value, staged_at: Index
) -> list[Value]:
    """Turn the products into scores, and give each vector's new maximum."""
    k, call = panel.k, panel.call
    highest = [k.variable(panel.load("highest", 0, v)) for v in range(vectors)]

    def score_keys(first: Index, stop: Value, banded: bool) -> None:
        for key in k.range(first, stop):
            for v in range(vectors):
                product = panel.load("scores", key, v)
                score = call.score(product, *panel.mask_terms(staged_at + key, v))
                if banded:
                    score = k.where(_in_band(panel, start + key, v), score, -INF)
                if score is not product:
                    panel.store("scores", key, v, score)
                highest[v].value = k.max(score, highest[v].value)

    plain: Value = count
    if call.has_band:  # With the positions swapped, this is the range that every lane sees.
        low, high = call.key_range(panel.last_position, panel.first_position, start, start + count)
        plain = k.where(low > start, 0, k.max(high - start, 0))
        score_keys(plain, count, banded=True)
    score_keys(0, plain, banded=False)
    return [variable.value for variable in highest]


def _make_weights(panel: Panel, highest: list[Value], count: Value, ahead: Matrix) -> None:
    """Turn the scores into weights, and store the factors that rescale the earlier blocks' sums.

    This loads little, so it prefetches the keys `ahead`.
    """
    k = panel.k
    totals = k.accumulators(1, len(highest), panel.call.dtype)
    for key in k.range(count):
        ahead.prefetch(key)
        for v, top in enumerate(highest):
            panel.store("scores", key, v, share := weight(panel.load("scores", key, v) - top))
            totals[0, v] += share
    for v, top in enumerate(highest):
        panel.store("factor", 0, v, factor := weight(panel.load("highest", 0, v) - top))
        panel.store("highest", 0, v, top)
        panel.store("total", 0, v, k.fma(panel.load("total", 0, v), factor, totals[0, v]))


def _add_values(panel: Panel, tile: RegisterTile, values: Matrix) -> None:
    k, width = panel.k, values.columns
    whole = isinstance(width, int) and width % tile.rows == 0
    for first in k.range(0, width, tile.rows):
        if whole:
            columns = [values.at(0, first).plus_bytes(n * values.across) for n in range(tile.rows)]
        else:
            columns = [values.at(0, k.min(first + n, width - 1)) for n in range(tile.rows)]
        sums = _product(panel, tile, columns, values.down, "scores", values.rows)
        factors = [panel.load("factor", 0, v) for v in range(tile.vectors)]
        for row, v in sums:
            earlier = panel.load("sums", first + row, v)
            panel.store("sums", first + row, v, k.fma(earlier, factors[v], sums[row, v]))


def _add_values_carefully(panel: Panel, values: Matrix) -> None:
    """Hidden values stay out, and the weights are normalised first so that no sum overflows."""
    k = panel.k
    for v in k.range(panel.vectors):
        for key in k.range(values.rows):
            score = panel.load("scores", key, v)
            share = weight(score - panel.load("highest", 0, v)) / panel.load("total", 0, v)
            for column in k.range(values.columns):
                term = careful_term(share, score > -INF, values.at(key, column).scalar())
                panel.store("sums", column, v, panel.load("sums", column, v) + term)


def _attend_to_block(
    panel: Panel, start: Value, stop: Value, staged_at: Index, end: Value, careful: Value
) -> None:
    k = panel.k
    keys, values = (
        matrix.converted(panel.scratch[name], KEY_BLOCK)
        for name, matrix in panel.keys_and_values(start, stop)
    )
    following = k.min(stop, end - keys.rows)
    ahead = dict(panel.keys_and_values(following, end))["key"]
    for vectors in range(1, panel.tile.vectors + 1):
        tile = panel.tile._replace(vectors=vectors)
        with k.when(panel.vectors == vectors):
            _multiply_keys(panel, tile, keys, values)
            highest = _make_scores(panel, vectors, start, keys.rows, staged_at)
            with k.when(~careful):
                _make_weights(panel, highest, keys.rows, ahead)
                _add_values(panel, tile, values)
    with k.when(careful):
        _add_values_carefully(panel, values)


def _clear(panel: Panel, careful: Value) -> None:
    k, call = panel.k, panel.call
    zero = k.constant(0, call.dtype, panel.tile.lanes)
    for v in k.range(panel.vectors):
        for column in k.range(0, call.value_width, panel.tile.rows):
            for row in range(panel.tile.rows):
                panel.store("sums", column + row, v, zero)
        with k.when(~careful):
            panel.store("highest", 0, v, lowest(k, call.dtype, panel.tile.lanes))
            panel.store("total", 0, v, zero)


def _store_vector(panel: Panel, v: Value, careful: Value) -> Value:
    """Store one vector's results, and say whether a query with sound weights has an unsound sum."""
    k, call, total = panel.k, panel.call, panel.load("total", 0, v)
    factor, empty = k.where(careful, 1, 1 / total), call.empty_result(k)
    checksum = k.variable(k.constant(0, call.dtype, total.lanes))

    def results(columns: list[Value]) -> list[Value]:
        sums = [panel.load("sums", column, v) for column in columns]
        checksum.value += sum(sums[1:], start=sums[0])
        return [k.where(call.is_empty(total), empty, x * factor) for x in sums]

    panel.lines("out", v).store_columns(call.value_width, call.dtype, results)
    return (~(abs(checksum.value) < INF) & (total > 0)).any()


def tiles_kernel(k: KernelBuilder, tile: RegisterTile, sizes: TileSizes) -> None:
    assert tile.lanes == k.lanes(sizes.call.dtype), "a panel is made of whole vectors"
    assert KEY_BLOCK % tile.rows == 0, "a block's last tile must fit the scratch"
    call = sizes.call
    for panel, *sequence in _each_panel(k, tile, sizes):
        low, high = call.key_range(panel.first_position, panel.last_position, *sequence)
        current = k.variable(Pass.QUICK)
        for _ in k.loop_while(lambda: current.value != Pass.DONE):  # noqa: B023
            careful = current.value == Pass.CAREFUL
            skipper = KeySkipper(panel, current.value == Pass.QUICK) if call.masks else None
            _clear(panel, careful)
            for start in k.range(low, high, KEY_BLOCK):
                first, stop = k.index(0), k.min(high - start, KEY_BLOCK)
                if skipper:
                    panel.stage_masks(start, stop)
                    first, stop = skipper.trim(start, stop)
                with k.when(first < stop):
                    _attend_to_block(panel, start + first, start + stop, first, high, careful)
            current.value = Pass.DONE
            for v in k.range(panel.vectors):
                with k.when(_store_vector(panel, v, careful) & ~careful):
                    current.value = Pass.CAREFUL
            if skipper:
                with k.when(skipper.may_have_mattered()):
                    current.value = Pass.COMPLETE
