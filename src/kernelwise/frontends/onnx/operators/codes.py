"""Turns ONNX's types of fewer than 8 bits, and its 8-bit floats, into plain numbers and back.

Each element takes a byte, as ml_dtypes holds it.
"""

from math import prod

import numpy as np

from kernelwise.core.arrays.dtypes import float32, int8, int32, uint8
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.frontends.onnx.element_types import CODE_BITS
from kernelwise.graph.ir import builder, constants
from kernelwise.graph.ir.builder import Value, cast, reshape
from kernelwise.graph.ir.composites import apply, call
from kernelwise.graph.ir.nodes import Node


def view(x: Value, dtype: np.dtype) -> Value:
    return builder.reinterpret(x, dtype) if isinstance(x, Node) else x.view(dtype)


def is_float(dtype: np.dtype) -> bool:
    return dtype.name in CODE_BITS and dtype.name.startswith("float")


def plain_dtype(dtype: np.dtype) -> np.dtype:
    """A dtype of NumPy's that holds all of this one's values."""
    if dtype.name not in CODE_BITS:
        return dtype
    return float32 if is_float(dtype) else uint8 if dtype.name.startswith("u") else int8


def decoded(x: Value) -> Value:
    """x in its `plain_dtype`."""
    if (dtype := plain_dtype(x.dtype)) == x.dtype:
        return x
    if isinstance(x, np.ndarray):
        array = x
        return cached_from_constants(
            [array], __name__, lambda: constants.freeze(array.astype(dtype), copy=False)
        )
    if dtype == float32:
        table = np.arange(256, dtype=uint8).view(x.dtype).astype(float32)
        return reshape(call("gather", table, reshape(view(x, uint8), [prod(x.shape)])), x.shape)
    spare = 8 - CODE_BITS[x.dtype.name]
    return apply("right_shift", apply("left_shift", view(x, dtype), spare), spare)


def from_integers(x: Value, dtype: np.dtype) -> Value:
    """The reverse of `decoded`, for values that fit."""
    return view(apply("bitwise_and", x, (1 << CODE_BITS[dtype.name]) - 1), dtype)


def from_floats(x: Value, dtype: np.dtype, saturate: bool) -> Value:
    """Rounds float32 to the nearest, and ties to even."""
    import ml_dtypes

    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    largest, beyond, not_a_number, negative_zero = (
        np.array([limits.max, np.inf, np.nan, -0.0], float32).astype(dtype).view(uint8).tolist()
    )
    size = apply("minimum", apply("abs", x), 2 * float(limits.max))
    # Counting in steps of the value's binade gives the mantissa, and carries into the exponent.
    lowest = 127 + limits.minexp
    exponent = apply("maximum", apply("right_shift", view(size, int32), 23), lowest)
    steps = apply("left_shift", apply("subtract", 254 + limits.nmant, exponent), 23)
    count = cast(apply("rint", apply("multiply", size, view(steps, float32))), int32)
    code = apply(
        "add", apply("left_shift", apply("subtract", exponent, lowest), limits.nmant), count
    )
    overflows = apply("greater", code, largest)
    code = apply("where", overflows, largest if saturate or limits.bits < 8 else beyond, code)
    code = apply("where", apply("not_equal", x, x), not_a_number, code)
    is_negative = apply("less", view(x, int32), 0)
    if not negative_zero:  # Its code is the type's NaN.
        is_negative = apply("bitwise_and", is_negative, apply("not_equal", code, 0))
    signed = apply("where", is_negative, apply("bitwise_or", code, 1 << limits.bits - 1), code)
    return view(cast(signed, uint8), dtype)


def unpacked(x: Value, bits: int, count: int | None = None) -> Value:
    """The first `count` of the codes that the bytes along x's last axis hold, the lowest first."""
    if bits < 8:
        shifts = np.arange(0, 8, bits, dtype=uint8)
        codes = apply("right_shift", reshape(x, (*x.shape, 1)), shifts)
        x = apply("bitwise_and", codes, (1 << bits) - 1)
        x = reshape(x, (*x.shape[:-2], x.shape[-2] * len(shifts)))
    return builder.index(x, (..., slice(count)))
