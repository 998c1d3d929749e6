"""Conversions between dtypes. They give NumPy's bits, except that float to integer saturates.

float16 and bfloat16 are held as unsigned integers, and are widened to float32 for arithmetic. They
are rounded with integer operations wherever the target has no exact instruction: LLVM's own
lowering calls library functions, and the bfloat16 instructions flush subnormals.
"""

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.dtypes import (
    float16,
    float32,
    float64,
    int16,
    int32,
    int64,
    uint16,
    uint32,
    uint64,
)

_IN_REGISTERS = (dtypes.boolean, *dtypes.INTEGERS, float32, float64)
# The last place of a float64 near this one is 1, so its low bits are an integer's.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**52, 0x4338 << 48


def carrier(dtype: np.dtype) -> np.dtype:
    """The dtype in which kernels hold `dtype`: itself, or an unsigned integer for its bits."""
    return dtype if dtype in _IN_REGISTERS else dtypes.UNSIGNED[dtype.itemsize]


def widen(x: Value, dtype: np.dtype) -> Value:
    """Turn the bits of a float16 or bfloat16 into a float32. Other dtypes pass through."""
    if dtypes.is_bfloat16(dtype):
        return (x.convert(uint32) << 16).view(float32)
    if dtype != float16:
        return x
    if x.k.isa.float16_conversion:
        return x.view(float16).convert(float32)
    k, bits = x.k, x.convert(uint32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + k.where(magnitude >= 0x7C00, 224 << 23, 112 << 23).convert(uint32)
    subnormal = magnitude.view(int32).convert(float32) * 2.0**-24
    unsigned = k.where(magnitude < 0x400, subnormal.bits, normal)
    return (unsigned | (bits & 0x8000) << 16).view(float32)


def narrow(x: Value, dtype: np.dtype) -> Value:
    """The inverse of `widen`. It rounds to nearest even."""
    k = x.k
    if dtypes.is_bfloat16(dtype):
        bits = x.bits
        rounded = bits + 0x7FFF + (bits >> 16 & 1)
        return (k.where(x != x, bits | 0x400000, rounded) >> 16).convert(uint16)
    if dtype != float16:
        return x
    if k.isa.float16_conversion:
        return x.convert(float16).bits
    magnitude = k.min(65536.0, abs(x))
    bits = magnitude.bits
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (magnitude + 0.5).bits - 0x3F000000  # the sum's last place is float16's smallest
    rounded = k.where(x != x, 0x7E00, k.where(magnitude < 2.0**-14, subnormal, normal))
    return (rounded | x.bits >> 16 & 0x8000).convert(uint16)


def widen_pairs(x: Value) -> Value:
    """Like `widen` for bfloat16, but with the even lanes first, so that no shuffle is needed."""
    pairs = x.view(uint32)
    return x.k.join([pairs << 16, pairs & 0xFFFF0000]).view(float32)


def narrow_pairs(x: Value) -> Value:
    """The inverse of `widen_pairs`. It rounds in 16-bit lanes, so two vectors cost as much as one.

    A NaN keeps its upper half, so it must be quiet or have come from a bfloat16.
    """
    even, odd = x.bits.split(x.lanes // 2)
    high = (even >> 16 | odd & 0xFFFF0000).view(uint16)
    low = (even & 0xFFFF | odd << 16).view(uint16)
    is_finite = (high & 0x7FFF).view(int16) < 0x7F80
    rounds_up = ((low | high & 1) ^ 0x8000).view(int16) > 0
    return high + (is_finite & rounds_up).convert(uint16)


def _float32_rounded_to_odd(x: Value) -> Value:
    """Marks an inexact result in its last bit, so that rounding it further rounds only once."""
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        sticky = x & ~0x7FF | ((x & 0x7FF) + 0x7FF) & 0x800
        x = x.k.where(abs(x).view(uint64) >= 1 << 53, sticky, x)
    x = x.convert(float64)
    nearest = x.convert(float32)
    back = nearest.convert(float64)
    truncated = nearest.bits - (abs(back) > abs(x)).convert(uint32)
    return (truncated | (back != x).convert(uint32)).view(float32)


def _converted(x: Value, dtype: np.dtype) -> Value:
    """Before AVX-512, x86 converts between int64 and float64 a lane at a time. Halves go faster."""
    isa = x.k.isa
    if x.lanes < 4 or isa.architecture != "x86_64" or "avx512dq" in isa.features:
        return x.convert(dtype)
    if (x.dtype, dtype) == (int64, float64):
        low = (x & 0xFFFFFFFF | _ROUNDER_BITS).view(float64) - _ROUNDER
        return (x.bits >> 32).convert(int32).convert(float64) * 2.0**32 + low
    if (x.dtype, dtype) == (float64, int64):
        high = (x * 2.0**-32).convert(int32)
        rest = x.k.intrinsic("trunc", x - high.convert(float64) * 2.0**32)
        return (high.convert(int64) << 32) + ((rest + _ROUNDER).view(int64) - _ROUNDER_BITS)
    return x.convert(dtype)


def _saturated(x: Value, dtype: np.dtype) -> Value:
    k, limits = x.k, np.iinfo(dtype)
    beyond = x.dtype.type(limits.max + 1)  # a power of two, and so exact
    largest = min(limits.max, int(np.nextafter(beyond, x.dtype.type(0))))
    # For an unsigned dtype, the lower bound is already what a NaN becomes.
    bounded = k.min(k.max(k.where(x == x, x, 0) if limits.min else x, limits.min), largest)
    result = _converted(bounded, int32 if dtype.itemsize < 4 else dtype).convert(dtype)
    return result if largest == limits.max else k.where(x >= beyond, limits.max, result)


def _byteswapped(x: Value) -> Value:
    return x.k.intrinsic("bswap", x.bits)


def cast(x: Value, source: np.dtype, target: np.dtype) -> Value:
    """Convert from `source` to `target`. Both values have their `carrier` dtypes."""
    if source == target:
        return x
    if not source.isnative:
        source = dtypes.native(source)
        return cast(_byteswapped(x).view(carrier(source)), source, target)
    if not target.isnative:
        return _byteswapped(cast(x, source, dtypes.native(target)))
    x = widen(x, source)
    if dtypes.is_narrow_float(target):
        # An integer that float32 would round is beyond float16's range anyway.
        exact = x.dtype == float32 or x.dtype.itemsize < 4 or (target == float16 and not x.is_float)
        return narrow(x.convert(float32) if exact else _float32_rounded_to_odd(x), target)
    return _saturated(x, target) if x.is_float and target.kind in "iu" else _converted(x, target)
