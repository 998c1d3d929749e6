"""Multiplies float32 rows by a constant weight of 8 bits or fewer, which stays that narrow."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays.dtypes import float32, uint8
from kernelwise.core.kernels import huge_pages
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import call
from kernelwise.graph.ir.constants import freeze
from kernelwise.ops import packed_codes
from kernelwise.ops.packed_codes import INT4, INT4_OFFSET, UINT4
from kernelwise.ops.quantised_linear import can_round_x


class Codes(NamedTuple):
    """An unsigned matrix of (outputs, inputs). It is made only if it is not packed already."""

    source: np.ndarray  # the constant that it is made from
    recipe: Hashable  # all else that it depends on
    matrix: Callable[[], np.ndarray]
    nibbles: bool  # whether all are below 16


def kept(panels: np.ndarray) -> np.ndarray:
    """A constant copy, in memory that is quick to read through."""
    own = huge_pages.allocate(panels.nbytes).view(panels.dtype).reshape(panels.shape)
    own[...] = panels
    return freeze(own, copy=False)


def takes_block(block: int, inputs: int) -> bool:
    return block % packed_codes.WORD == 0 or block >= inputs


def linear(
    x: Value, codes: Codes, scales: np.ndarray, zeros: np.ndarray, block: int, may_round_x: bool
) -> Value:
    """`x @ weight.T`. The scales and the uint8 zeros are (outputs, blocks)."""
    is_centred = bool((zeros == (INT4_OFFSET if codes.nibbles else 128)).all())
    name = [["uint8", "int8"], [UINT4, INT4]][codes.nibbles][is_centred]

    def pack() -> np.ndarray:
        if codes.nibbles:
            return kept(packed_codes.pack_nibbles(codes.matrix()))
        return kept(packed_codes.in_panels(codes.matrix() ^ np.uint8(0x80 * is_centred)))

    return call(
        "quantised_linear",
        x,
        cached_from_constants([codes.source], (__name__, name, codes.recipe), pack),
        packed_codes.in_panels(scales.astype(float32, copy=False)),
        None if is_centred else packed_codes.in_panels(zeros.astype(uint8, copy=False)),
        outputs=len(scales),
        block=block,
        code_dtype=name,
        rounds_x=may_round_x and can_round_x(name, x.shape[-1], block),
    )
