"""How a quantised weight of (outputs, inputs) lies in memory. It is the same for every CPU.

Outputs go in panels of `PANEL`, and each input's codes for a panel are adjacent, so a vector holds
one code for each of its columns. The last panel and the last word are filled up with zeros.
"""

from functools import cache

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.dtypes import float32, int8, uint8, uint32
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.errors import DTypeError
from kernelwise.ops.interpreter import interpret

PANEL = 16
WORD = 8
"""Codes of four bits share a uint32 in eights. A block is a multiple of this many inputs."""
NIBBLE_SHIFTS = (0, 8, 16, 24, 4, 12, 20, 28)
"""Where each code lies in its word. So one mask leaves four neighbouring codes as bytes."""
INT4, UINT4 = "int4", "uint4"
INT4_OFFSET = 8
"""An `INT4` code is stored with this added, which makes it a `UINT4` code with this zero point."""


@cache
def decoder(code_dtype: str) -> Expr:
    """The float32 value of a code. Input 0 is the code, as an unsigned integer."""
    if code_dtype in (INT4, UINT4):
        value = Expr.input(0, uint8).cast(float32)
        offset = Expr.constant(INT4_OFFSET, float32)
        return Expr("subtract", float32, (value, offset)) if code_dtype == INT4 else value
    info = dtypes.dtype_info(code_dtype)
    if info and info.decode:
        return info.decode.cast(float32)
    if not info or not (info.dtype in (int8, uint8) or dtypes.is_narrow_float(info.dtype)):
        raise DTypeError(
            f"the quantised weight's format {code_dtype!r} has no decoder; call register_dtype "
            "for it in this process"
        )
    return Expr.input(0, dtypes.UNSIGNED[info.itemsize]).view(info.dtype).cast(float32)


def code_bits(code_dtype: str) -> np.dtype:
    """The unsigned dtype that the decoder takes."""
    inputs = decoder(code_dtype).inputs()
    return inputs[0].dtype if inputs else uint8


def in_panels(matrix: np.ndarray) -> np.ndarray:
    """An array of (outputs, n) as one of (panels, n, PANEL)."""
    (outputs, count), whole = matrix.shape, len(matrix) // PANEL
    panels = np.zeros((ceil_div(outputs, PANEL), count, PANEL), matrix.dtype)
    panels[:whole] = matrix[: whole * PANEL].reshape(whole, PANEL, count).mT
    panels[whole:, :, : outputs % PANEL] = matrix[whole * PANEL :].T
    return panels


def from_panels(panels: np.ndarray, outputs: int) -> np.ndarray:
    return panels.mT.reshape(len(panels) * PANEL, panels.shape[1])[:outputs]


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """The panels of words for a uint8 matrix of codes below 16."""
    outputs, inputs = codes.shape
    padded = np.zeros((outputs, ceil_div(inputs, WORD) * WORD), uint8)
    padded[:, :inputs] = codes
    fours = padded.view(uint32)
    return in_panels(fours[:, ::2] | fours[:, 1::2] << 4)


def holds_nibbles(codes: np.dtype, code_dtype: str) -> bool:
    return codes == uint32 and code_bits(code_dtype) != uint32


def decoded(codes: np.ndarray, code_dtype: str, outputs: int, inputs: int) -> np.ndarray:
    """The float32 matrix of the codes' values."""
    matrix = from_panels(codes, outputs)
    if holds_nibbles(codes.dtype, code_dtype):
        nibbles = [(matrix >> shift & 15).astype(code_bits(code_dtype)) for shift in NIBBLE_SHIFTS]
        matrix = np.stack(nibbles, -1).reshape(outputs, matrix.shape[1] * WORD)[:, :inputs]
    return np.broadcast_to(interpret(decoder(code_dtype), [matrix]), matrix.shape)


def dequantised(
    values: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, block: int
) -> np.ndarray:
    """The weight, from the `decoded` matrix and the panels of its blocks' scales and zeros."""
    outputs, inputs = values.shape

    def per_input(panels: np.ndarray) -> np.ndarray:
        return from_panels(panels, outputs).repeat(block, 1)[:, :inputs]

    with np.errstate(all="ignore"):
        centred = values if zeros is None else values - per_input(zeros)
        return np.asarray(centred * per_input(scales), order="C")
