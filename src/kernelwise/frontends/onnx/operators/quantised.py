"""ONNX's quantisation ops."""

from __future__ import annotations

from math import prod

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.dtypes import float32, uint8
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.element_types import CODE_BITS, dtype_of
from kernelwise.frontends.onnx.operators import codes, windows
from kernelwise.frontends.onnx.operators.arguments import axis_of
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator, register
from kernelwise.frontends.onnx.operators.reductions import largest, smallest
from kernelwise.frontends.onnx.operators.signatures import require_shape, signature
from kernelwise.graph.ir import builder, integer_sums, quantisation
from kernelwise.graph.ir.builder import Value, cast, reshape
from kernelwise.graph.ir.composites import along_axis, apply, replace_axis
from kernelwise.graph.ir.quantisation import Scaling, compiled_in
from kernelwise.ops.windows import window_options

_INTEGERS = "int8 uint8 int16 uint16 int4 uint4"


def _is_one_number(x: Value) -> bool:
    return prod(x.shape) == 1


def _along(name: str, y: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point of x, in the form that `Scaling` takes."""
    if _is_one_number(y) and not (block and len(y.shape) == len(x.shape)):
        return reshape(y, ())
    at = axis_of(axis, x)
    if block:
        require_shape(name, y, *replace_axis(x.shape, at, ceil_div(x.shape[at], block)))
        return y
    require_shape(name, y, x.shape[at])
    return reshape(y, replace_axis((1,) * len(x.shape), at, x.shape[at]))


def scaling_of(
    x: Value, scale: Value, zero: Value | None, dtype: np.dtype, axis: int = 1, block: int = 0
) -> Scaling:
    """`dtype` is that of the integers."""
    scale = _along("the scale", cast(scale, float32), x, axis, block)
    zero = np.zeros((), dtype) if zero is None else _along("the zero point", zero, x, axis, block)
    shape = scale.shape or zero.shape
    scale, zero = (builder.broadcast(each, shape) for each in (scale, zero))
    return (
        Scaling(scale, zero, axis_of(axis, x), block) if block and shape else Scaling(scale, zero)
    )


def per_tensor(name: str, x: Value) -> Value:
    if not _is_one_number(x):
        raise ModelError(f"{name} has shape {list(x.shape)} but must be one number")
    return reshape(x, ())


def _blocks(node: NodeInfo) -> tuple[int, int]:
    return node.get("axis", 1), node.at_least("block_size", 0) or 0


@operator("QuantizeLinear", takes_codes=True)
@operator(
    "com.microsoft.QuantizeLinear",
    takes_codes=True,
    signature=signature("x y_scale y_zero_point:Q?", "y:Q", {"axis": int}, Q=_INTEGERS),
)
def quantize_linear(node: NodeInfo) -> Converter:
    blocks, saturate = _blocks(node), bool(node.choice("saturate", 1, 0))
    stated = dtype_of(code, allow_codes=True) if (code := node.get("output_dtype")) else None
    given = node.dtypes[2] if len(node.dtypes) > 2 else None
    if stated and given and stated != given:
        node.refuse(f"an output_dtype of {stated} with a zero point of {given}")
    node.output_dtypes[0] = dtype = stated or given or uint8
    if dtype.name not in (*_INTEGERS.split(), *CODE_BITS):
        node.refuse(f"an output of {dtype}")
    precision = dtype_of(code) if (code := node.get("precision")) else node.dtypes[1]
    precision = precision if precision and dtypes.is_float(precision) else float32

    def convert(x: Value, scale: Value, zero: Value | None = None) -> Value:
        zero = None if zero is None else codes.decoded(zero)
        scaling = scaling_of(x, scale, zero, codes.plain_dtype(dtype), *blocks)
        if codes.is_float(dtype):
            scale, zero = scaling.per_element(x)
            ratio = quantisation.quotient(x, scale, precision)
            ratio = ratio if quantisation.is_zero(zero) else apply("add", ratio, zero)
            return codes.from_floats(ratio, dtype, saturate)
        if bits := CODE_BITS.get(dtype.name):
            return codes.from_integers(
                quantisation.quantise_now(x, scaling, precision, bits), dtype
            )
        if precision != float32:
            return quantisation.quantise_now(x, scaling, precision)
        return quantisation.quantise(x, scaling)

    return convert


def dequantised(x: Value, scale: Value, zero: Value | None, axis: int = 1, block: int = 0) -> Value:
    x, zero = codes.decoded(x), None if zero is None else codes.decoded(zero)
    return quantisation.dequantise(x, scaling_of(x, scale, zero, x.dtype, axis, block))


@operator("DequantizeLinear", takes_codes=True, defers=True)
@operator(
    "com.microsoft.DequantizeLinear",
    takes_codes=True,
    defers=True,
    signature=signature("x:Q x_scale x_zero_point:Q?", "y", {"axis": int}, Q=f"{_INTEGERS} int32"),
)
def dequantize_linear(node: NodeInfo) -> Converter:
    blocks, code = _blocks(node), node.get("output_dtype")
    node.output_dtypes[0] = dtype = dtype_of(code) if code else node.dtypes[1] or float32
    if not dtypes.is_float(dtype):
        node.refuse(f"an output of {dtype}")
    return lambda x, scale, zero=None: dequantised(x, scale, zero, *blocks)


def dynamically_quantised(x: Value) -> list[Value]:
    """The uint8 values, their scale and their zero point. Their range always includes 0."""
    axes = tuple(range(len(x.shape)))
    low = apply("minimum", reshape(smallest(x, axes), ()), 0)
    high = apply("maximum", reshape(largest(x, axes), ()), 0)
    step = apply("divide", apply("subtract", high, low), 255)
    scale = apply("where", apply("equal", high, low), 1, step)
    zero = cast(apply("rint", apply("divide", apply("negative", low), scale)), uint8)
    return [quantisation.quantise(x, Scaling(scale, zero)), scale, zero]


register("DynamicQuantizeLinear", dynamically_quantised)


def _per_line(name: str, y: Value | None, x: Value, summed: int) -> Value:
    """A factor's scale or zero point, which may not vary along the axis that is summed over.

    That is -1 for the first factor, and -2 for the second.
    """
    if y is None or _is_one_number(y):
        return np.zeros((), x.dtype) if y is None else reshape(y, ())
    if len(y.shape) == 1 and summed == -1:
        y = reshape(y, (*y.shape, 1))
    lines = replace_axis(x.shape, len(x.shape) + summed, 1) if len(x.shape) > 1 else ()
    pairs = zip(y.shape[::-1], lines[::-1], strict=False)
    if len(y.shape) > len(lines) or any(n not in (m, 1) for n, m in pairs):
        raise ModelError(f"{name} has shape {list(y.shape)}, which does not suit {list(x.shape)}")
    return y


def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a_zero, b_zero = (
        _per_line("a_zero_point", a_zero, a, -1),
        _per_line("b_zero_point", b_zero, b, -2),
    )
    return integer_sums.matmul(a, a_zero, b, b_zero)


def product_scale(a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    scales = _per_line("a_scale", a_scale, a, -1), _per_line("b_scale", b_scale, b, -2)
    return apply("multiply", *scales)


def requantised(sums: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    factor = compiled_in(apply("divide", scale, per_tensor("y_scale", y_scale)))
    ratio = apply("multiply", cast(sums, float32), factor)
    return quantisation.rounded(ratio, per_tensor("y_zero_point", y_zero), y_zero.dtype)


def _qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, *y: Value
) -> Value:
    sums = matmul_integer(a, b, a_zero, b_zero)
    return requantised(sums, product_scale(a, a_scale, b, b_scale), *y)


register("MatMulInteger", matmul_integer)
register("QLinearMatMul", _qlinear_matmul)


@operator("ConvInteger")
def conv_integer(node: NodeInfo, weight_at: int = 1) -> Converter:
    window, groups = windows.Window.read(node, weight_at=weight_at), node.at_least("group", 1)

    def convert(
        x: Value, weight: Value, x_zero: Value | None = None, zero: Value | None = None
    ) -> Value:
        options = window_options(window.padded(x, weight.shape[2:])) | {"groups": groups}
        x_zero = np.zeros((), x.dtype) if x_zero is None else per_tensor("x_zero_point", x_zero)
        zero = (
            np.zeros((), weight.dtype) if zero is None else _along("w_zero_point", zero, weight, 0)
        )
        return integer_sums.conv(x, x_zero, weight, zero, options)

    return convert


@operator("QLinearConv")
def qlinear_conv(node: NodeInfo) -> Converter:
    convolve = conv_integer(node, weight_at=3)

    def convert(
        x: Value,
        x_scale: Value,
        x_zero: Value,
        weight: Value,
        scales: Value,
        zero: Value,
        y_scale: Value,
        y_zero: Value,
        bias: Value | None = None,
    ) -> Value:
        sums, rank = convolve(x, weight, x_zero, zero), len(x.shape)
        assert not isinstance(sums, list)
        require_shape("the bias", bias, weight.shape[0])
        if bias is not None:
            sums = apply("add", sums, along_axis(bias, 1, rank))
        scales = along_axis(reshape(_along("w_scale", scales, weight, 0), [-1]), 1, rank)
        scale = apply("multiply", per_tensor("x_scale", x_scale), scales)
        return requantised(sums, scale, y_scale, y_zero)

    return convert
