"""Kernel code that reads a quantised weight's panels, and decodes them in registers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.strided import EpilogueStore
from kernelwise.backends.cpu.gemm.row_tiles import PanelWidths, ResultRows
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.codegen import lower_expression
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.shuffles import look_up
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.dtypes import float32, int32, uint8, uint32
from kernelwise.ops import packed_codes
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.packed_codes import INT4, INT4_OFFSET, NIBBLE_SHIFTS, PANEL, UINT4, WORD
from kernelwise.runtime.parameters import Number

PREFETCHED_INPUTS = 256  # ahead of the one that is being decoded
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


class CodeStyle(NamedTuple):
    tile: RegisterTile  # Its width is a multiple of a panel's.
    heights: tuple[int, ...]
    widths: PanelWidths
    code_dtype: str
    stored: np.dtype
    has_zeros: bool
    short_word: int  # the inputs beyond the last whole word
    rounded_group: int
    epilogue: EpilogueStore

    @property
    def nibbles(self) -> bool:
        return packed_codes.holds_nibbles(self.stored, self.code_dtype)

    @property
    def first_result(self) -> int:
        """The arrays are x, the codes, the scales, any zeros, and then the results."""
        return 3 + self.has_zeros


class CodeSizes(NamedTuple):
    rows: Number
    block_rows: Number
    depth: Number
    outputs: Number
    block: Number  # inputs that share a scale
    panel_codes: Number  # elements of the codes in a panel
    panel_blocks: Number
    slice_depth: Number
    results: ResultRows


def each_word(style: CodeStyle, start: Index, stop: Value) -> Iterator[tuple[Value, int]]:
    """Loop over the first input of each word, and how many it has."""
    k = stop.k
    for at in k.range(start, stop & -WORD, WORD):
        yield at, WORD
    if style.short_word:
        with k.when(stop & (WORD - 1) != 0):
            yield stop & -WORD, style.short_word


class Columns:
    """One vector of the weight's columns. Past the last panel, it repeats that one."""

    def __init__(
        self, k: KernelBuilder, style: CodeStyle, sizes: CodeSizes, first: Value, offset: int
    ) -> None:
        """`first` is the number of a panel, from whose start the vector is `offset` columns."""
        self._style, self._lanes, within = style, style.tile.lanes, offset % PANEL
        panel = k.min(first + offset // PANEL, (sizes.outputs - 1) // PANEL)
        self._codes: Pointer = k.array(1, style.stored) + panel * sizes.panel_codes + within
        blocks = panel * sizes.panel_blocks * PANEL
        self._scales: Pointer = k.array(2, float32) + blocks + within
        self._zeros: Pointer | None = (
            k.array(3, uint8) + blocks + within if style.has_zeros else None
        )

    def scale(self, block: Value) -> Value:
        return self._scales.load(block * PANEL, self._lanes)

    def zero(self, block: Value) -> Value:
        """In int32. It is a constant if the weight has no zeros."""
        offset = INT4_OFFSET * (self._style.code_dtype == INT4)
        if self._zeros is None:
            return block.k.constant(offset, int32, self._lanes)
        return self._zeros.load(block * PANEL, self._lanes).convert(int32) + offset

    def place(self, at: Index) -> Pointer:
        """Where the codes of input `at` are, which starts a word."""
        return self._codes + at * (PANEL // WORD if self._style.nibbles else PANEL)

    def word(self, at: Index) -> Value:
        return self.place(at).load(0, self._lanes)

    def values(self, at: Value, count: int, zero: Value) -> Iterator[Value]:
        """The float32 values, less the zero, of `count` inputs from the start of a word."""
        style, k = self._style, at.k
        if style.code_dtype in (INT4, UINT4):
            yield from _small_integers(self.word(at), count, zero.convert(float32))
            return
        decoder, word = packed_codes.decoder(style.code_dtype), self.word(at)
        for n in range(count):
            if style.nibbles:
                every = np.arange(16, dtype=packed_codes.code_bits(style.code_dtype))
                table = np.broadcast_to(interpret(decoder, [every]), 16)
                value = look_up(table.tolist(), word >> NIBBLE_SHIFTS[n])
            else:
                code = self.place(at).load(n * PANEL, self._lanes)
                value = lower_expression.evaluate(k, decoder, {0: code}.__getitem__)
            yield value - zero.convert(float32) if style.has_zeros else value.spread(self._lanes)


def _small_integers(word: Value, count: int, zero: Value) -> Iterator[Value]:
    """Each nibble less the zero, in two instructions and with no conversion.

    The word's upper half is filled with ones. One mask then keeps a nibble, and the exponent at
    which that is a whole number. The result is a power of two plus the nibble.
    """
    halves = [half | 0xFFFF0000 for half in (word.view(uint32), word.view(uint32) >> 16)]
    for half, shift in (divmod(each, 16) for each in NIBBLE_SHIFTS[:count]):
        exponent = _MANTISSA_BITS - shift
        mask = _EXPONENT_BIAS + exponent << _MANTISSA_BITS | 15 << shift
        yield (halves[half] & mask).view(float32) - (zero + 2.0**exponent)
