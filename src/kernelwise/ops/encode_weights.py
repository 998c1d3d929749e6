"""Turns a matrix into codes and scales, in the form of `packed_codes`.

A block's scale takes its largest magnitude to the format's peak. That is the largest code's value
for integers. For any other format it is the value that loses least, since a posit, say, is far
more precise near 1 than near its ends. The scales of float16 and bfloat16 are powers of two, so
that a weight of that dtype loses nothing.
"""

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.dtypes import float32, int8, uint8, uint32
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.errors import ArgumentError
from kernelwise.ops import packed_codes
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.packed_codes import INT4, INT4_OFFSET

_INTEGER_PEAKS = {INT4: 7, "int8": 127}
_FLOAT_PEAKS = dict.fromkeys(("float16", "bfloat16"), 65504)  # the largest float16
_TRIED_PEAKS = [2.0**n for n in range(-8, 16)]
_CHUNK = 1 << 16  # elements, so that NumPy's temporaries stay in the cache


def _encoded(values: np.ndarray, code_dtype: str) -> np.ndarray:
    if code_dtype in _INTEGER_PEAKS:
        whole = np.rint(values).astype(int8) + (INT4_OFFSET if code_dtype == INT4 else 0)
        return np.asarray(whole.view(uint8))
    info = dtypes.dtype_info(code_dtype)
    assert info
    if not (info.encode and info.decode):
        return values.astype(info.dtype).view(packed_codes.code_bits(code_dtype))
    values = values if dtypes.is_float(info.decode.dtype) else np.rint(values)
    encoder = info.encode.substitute([Expr.input(0, float32).cast(info.decode.dtype)])
    return np.broadcast_to(interpret(encoder, [values]), values.shape)


def _decoded(codes: np.ndarray, code_dtype: str) -> np.ndarray:
    return interpret(packed_codes.decoder(code_dtype), [codes])


def _peak(sample: np.ndarray, code_dtype: str) -> float:
    """`sample` lies between -1 and 1."""
    if fixed := (_INTEGER_PEAKS | _FLOAT_PEAKS).get(code_dtype):
        return fixed
    peaks, bits = [*_TRIED_PEAKS], packed_codes.code_bits(code_dtype)
    if bits.itemsize <= 2:
        values = _decoded(np.arange(256**bits.itemsize, dtype=bits), code_dtype)
        largest = float(np.max(values, where=np.isfinite(values), initial=0))
        peaks += [largest] * (0 < largest < 2 * peaks[-1])

    def loss(peak: float) -> float:
        back = _decoded(_encoded(sample * peak, code_dtype), code_dtype) / peak
        return float(np.nan_to_num(np.square(back - sample).sum(), nan=np.inf))

    return min(peaks[::-1], key=loss)


def _scales(largest: np.ndarray, peak: np.float32, code_dtype: str) -> np.ndarray:
    if code_dtype not in _FLOAT_PEAKS:
        return np.asarray(largest / peak)
    least = np.maximum(largest.astype(np.float64) / peak, np.finfo(float32).smallest_normal)
    return np.asarray(np.exp2(np.ceil(np.log2(least))))


def _require_finite(values: np.ndarray, first_row: int, fault: str) -> None:
    if not (finite := np.isfinite(values)).all():
        row, column = np.argwhere(~finite)[0]
        raise ArgumentError(f"quantize: weight[{first_row + row}, {column}] {fault}")


def encode(weight: np.ndarray, code_dtype: str, block: int) -> tuple[np.ndarray, np.ndarray]:
    """The panels of the codes, and those of the scales."""
    (outputs, inputs), starts = weight.shape, np.arange(0, weight.shape[1], block)
    codes = np.empty(weight.shape, packed_codes.code_bits(code_dtype))
    scales, step = np.empty((outputs, len(starts)), float32), max(1, _CHUNK // max(1, inputs))

    def largest(rows: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(np.abs(rows), starts, 1)

    def per_input(of_blocks: np.ndarray) -> np.ndarray:
        return of_blocks.repeat(block, 1)[:, :inputs]

    with np.errstate(all="ignore"):
        some = weight[:: max(1, outputs // step)].astype(float32)
        sample = np.nan_to_num(some / per_input(largest(some)), nan=0).ravel()[:_CHUNK]
        peak = np.float32(_peak(np.append(sample, float32.type([-1, 1])), code_dtype))
        for first in range(0, outputs, step):
            rows, part = weight[first : first + step].astype(float32), slice(first, first + step)
            _require_finite(rows, first, "is NaN or infinite in float32")
            scales[part] = _scales(largest(rows), peak, code_dtype)
            each = per_input(scales[part])
            ratios = np.divide(rows, each, out=np.zeros_like(rows), where=each > 0)
            codes[part] = _encoded(ratios.clip(-peak, peak), code_dtype)
            back = _decoded(codes[part], code_dtype) * each
            _require_finite(back, first, f"would not be finite as {code_dtype}")
    nibbles = code_dtype != "int8" and codes.dtype != uint32 and codes.max(initial=0) < 16
    panels = packed_codes.pack_nibbles(codes) if nibbles else packed_codes.in_panels(codes)
    return panels, packed_codes.in_panels(scales)
