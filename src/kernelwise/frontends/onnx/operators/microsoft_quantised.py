"""The 8-bit ops that ONNX Runtime's quantisers write.

Most are a float op between dequantised inputs and a quantised output. They are built as just that,
and `fold_quantisation` then finds the integer kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from kernelwise.core.arrays.dtypes import float32
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators import (
    activations,
    layers,
    microsoft_attention,
    microsoft_norms,
    quantised,
    reductions,
    windows,
)
from kernelwise.frontends.onnx.operators.arguments import axes_of, axis_of
from kernelwise.frontends.onnx.operators.declare import (
    OPERATORS,
    Converter,
    NodeInfo,
    operator,
    register,
)
from kernelwise.frontends.onnx.operators.quantised import dequantised, per_tensor
from kernelwise.frontends.onnx.operators.signatures import has_input, require_shape, signature
from kernelwise.graph.ir import builder, quantisation
from kernelwise.graph.ir.builder import Value, cast, reshape
from kernelwise.graph.ir.composites import apply, move_axis

_BYTES = "int8 uint8"
_WINDOW = {"auto_pad": "NOTSET", "channels_last": 0}
_WINDOW |= dict.fromkeys(("kernel_shape", "strides", "pads"), list[int])


def _signature(inputs: str, outputs: str, *more: Any) -> dict[str, Any]:
    """`Q`, `R` and `S` are types of bytes."""
    return signature(inputs, outputs, *more, Q=_BYTES, R=_BYTES, S=_BYTES, T="float float16")


def _float(x: Value, scale: Value, zero: Value | None) -> Value:
    zero = None if zero is None else per_tensor("a zero point", zero)
    return dequantised(x, per_tensor("a scale", scale), zero)


def _bytes(y: Value, like: Value, scale: Value, zero: Value | None = None) -> Value:
    zero = None if zero is None else per_tensor("the output's zero point", zero)
    scale = per_tensor("the output's scale", scale)
    return quantisation.quantise(y, quantised.scaling_of(y, scale, zero, like.dtype))


def _channels_first(node: NodeInfo, convert: Any) -> Any:
    """With `channels_last`, the converter's first input and its result are moved."""
    if not node.flag("channels_last"):
        return convert

    def moved(x: Value, *others: Value | None) -> Value:
        last = axis_of(-1, x)
        return move_axis(convert(move_axis(x, last, axis_of(1, x)), *others), 1, last)

    return moved


def _unary(name: str, read: Callable[[NodeInfo], Any], *attributes: Any) -> None:
    """Declare `QLinear` and the name, for the float op that `read` gives the converter of."""

    def read_quantised(node: NodeInfo) -> Converter:
        convert = _channels_first(node, read(node))
        return lambda x, scale, zero, *y: _bytes(convert(_float(x, scale, zero)), x, *y)

    inputs = "X:Q x_scale x_zero_point:Q? y_scale y_zero_point:Q?"
    facts = _signature(inputs, "Y:Q", *attributes)
    operator(f"com.microsoft.QLinear{name}", signature=facts)(read_quantised)


def _reduce_mean(node: NodeInfo) -> Converter:
    listed, keeps = node.get("axes"), node.flag("keepdims")

    def convert(x: Value) -> Value:
        axes = axes_of(listed or range(len(x.shape)), len(x.shape))
        kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
        result = reductions.mean(x, axes)
        return result if keeps else reshape(result, kept)

    return convert


def _softmax(node: NodeInfo) -> Any:
    return OPERATORS["Softmax"].read(replace(node, version=node.get("opset")))


_unary("Sigmoid", lambda _: partial(apply, "sigmoid"))
_unary("LeakyRelu", activations.leaky_relu, {"alpha": 0.01})
_unary("Softmax", _softmax, {"opset": int, "axis": -1}, ["opset"])
_unary("ReduceMean", _reduce_mean, {"axes": list[int], "keepdims": int}, ["axes", "keepdims"])
_unary("GlobalAveragePool", OPERATORS["GlobalAveragePool"].read, {"channels_last": 0})
_unary(
    "AveragePool",
    lambda node: windows.average_pool(replace(node, constants=())),
    _WINDOW | {"ceil_mode": 0, "count_include_pad": 0},
    ["kernel_shape"],
)


def _binary(row: str, *given: Any) -> Value:
    return _bytes(apply(row, _float(*given[:3]), _float(*given[3:6])), given[0], *given[6:])


def _where(condition: Value, *given: Any) -> Value:
    chosen = apply("where", condition, _float(*given[:3]), _float(*given[3:6]))
    return _bytes(chosen, given[0], *given[6:])


_PAIR = "A:Q a_scale a_zero_point:Q? B:Q b_scale b_zero_point:Q? c_scale c_zero_point:Q?"
register("com.microsoft.QLinearAdd", partial(_binary, "add"), signature=_signature(_PAIR, "C:Q"))
register(
    "com.microsoft.QLinearMul", partial(_binary, "multiply"), signature=_signature(_PAIR, "C:Q")
)
register(
    "com.microsoft.QLinearWhere", _where, signature=_signature(f"condition:bool {_PAIR}", "C:Q")
)


@operator(
    "com.microsoft.QLinearConcat",
    signature=signature(
        "y_scale y_zero_point:Q inputs:V*",
        "Y:Q",
        {"axis": int},
        ["axis"],
        Q=_BYTES,
        V=f"{_BYTES} float",
    ),
)
def concat(node: NodeInfo) -> Converter:
    axis, given = node.get("axis"), node.dtypes[2:]
    if not given or list(given) != [node.dtypes[1], float32, node.dtypes[1]] * (len(given) // 3):
        node.refuse("a list that is not of tensors, each with its scale and zero point,")

    def convert(scale: Value, zero: Value, *inputs: Any) -> Value:
        parts = [_float(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
        return _bytes(builder.concatenate(parts, axis), zero, scale, zero)

    return convert


@operator(
    "com.microsoft.QLinearConv",
    signature=_signature(
        "x:Q x_scale x_zero_point:Q w:R w_scale w_zero_point:R y_scale y_zero_point:S B:int32?",
        "y:S",
        _WINDOW | {"group": 1, "dilations": list[int]},
    ),
)
def conv(node: NodeInfo) -> Any:
    return _channels_first(node, quantised.qlinear_conv(node))


def _scaled_sums(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = cast(quantised.matmul_integer(a, b, a_zero, b_zero), float32)
    result = apply("multiply", sums, quantised.product_scale(a, a_scale, b, b_scale))
    require_shape("the bias", bias, *b.shape[-1:])
    return result if bias is None else apply("add", result, bias)


def _dynamic_matmul(a: Value, b: Value, b_scale: Value, *others: Value | None) -> Value:
    a, a_scale, a_zero = quantised.dynamically_quantised(a)
    return _scaled_sums(a, b, a_scale, b_scale, a_zero, *others)


register(
    "com.microsoft.MatMulIntegerToFloat",
    _scaled_sums,
    signature=_signature("A:Q B:R a_scale b_scale a_zero_point:Q? b_zero_point:R? bias?", "Y"),
)
register(
    "com.microsoft.DynamicQuantizeMatMul",
    _dynamic_matmul,
    signature=_signature("A B:R b_scale b_zero_point:R? bias?", "Y"),
)


@operator(
    "com.microsoft.QGemm",
    signature=_signature(
        "A:Q a_scale a_zero_point:Q B:R b_scale b_zero_point:R C:int32? y_scale? y_zero_point:S?",
        "Y:S",
        {"alpha": 1.0, "transA": 0, "transB": 0},
    ),
)
def gemm(node: NodeInfo) -> Converter:
    alpha, swaps_a, swaps_b = node.get("alpha"), node.get("transA"), node.get("transB")
    if has_input(node, 7) != has_input(node, 8):
        node.refuse("only one of y_scale and y_zero_point")

    def convert(
        a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, *more: Any
    ) -> Value:
        c, y_scale, y_zero = (*more, None, None, None)[:3]
        require_shape("A", a, None, None)
        require_shape("B", b, None, None)
        a, b = (
            builder.transpose(x, (1, 0)) if swaps else x
            for x, swaps in ((a, swaps_a), (b, swaps_b))
        )
        sums = quantised.matmul_integer(a, b, per_tensor("a_zero_point", a_zero), b_zero)
        if c is not None:
            sums = layers.apply_keeping_shape("add", sums, c)
        scale = apply(
            "multiply",
            quantised.product_scale(a, per_tensor("a_scale", a_scale), b, b_scale),
            alpha,
        )
        if y_scale is None or y_zero is None:
            return apply("multiply", cast(sums, float32), scale)
        return quantised.requantised(sums, scale, y_scale, y_zero)

    return convert


@operator(
    "com.microsoft.QAttention",
    signature=_signature(
        "input:Q weight:R bias input_scale weight_scale mask_index:int32? input_zero_point:Q? "
        "weight_zero_point:R? past?",
        "output present?",
        microsoft_attention.ATTRIBUTES | {"do_rotary": 0, "past_present_share_buffer": 0},
        ["num_heads"],
    ),
)
def attention(node: NodeInfo) -> Converter:
    attend = microsoft_attention.projected_attention(replace(node, dtypes=node.dtypes[:3]))

    def convert(
        x: Value, weight: Value, bias: Value, scale: Value, scales: Value, *more: Any
    ) -> Any:
        mask, zero, zeros, past = (*more, *[None] * 4)[:4]
        return attend(_float(x, scale, zero), dequantised(weight, scales, zeros), bias, mask, past)

    return convert


_TABLES = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")


def _for_each_table(suffix: str) -> str:
    return " ".join(f"{name}{suffix}{'?' * name.startswith('segment')}" for name in _TABLES)


@operator(
    "com.microsoft.QEmbedLayerNormalization",
    signature=_signature(
        f"input_ids:int32 segment_ids:int32? {_for_each_table(':Q')} mask:int32? "
        f"{_for_each_table('_scale')} {_for_each_table('_zero_point:Q')}",
        "output mask_index:int32",
        {"epsilon": 1e-12},
    ),
)
def embed_layer_normalization(node: NodeInfo) -> Converter:
    embed = microsoft_norms.embed_layer_normalization(node)
    if has_input(node, 4) != has_input(node, 10):
        node.refuse("only one of segment_embedding and its scale")

    def convert(ids: Value, segment_ids: Value | None, *given: Any) -> Any:
        each = zip(given[:5], given[6:11], given[11:], strict=True)
        tables = [None if table is None else _float(table, *rest) for table, *rest in each]
        return embed(ids, segment_ids, *tables, given[5])

    return convert


def _recurrent_weight(name: str, weight: Value, scale: Value, zero: Value) -> Value:
    """It comes as (directions, inputs, gates), with a scale for each direction or for each gate."""
    require_shape(name, weight, None, None, None)
    directions, _, gates = weight.shape
    if scale.shape not in ((directions,), (directions, gates)) or zero.shape != scale.shape:
        raise ModelError(
            f"the scale and zero point of {name} have shapes {list(scale.shape)} and "
            f"{list(zero.shape)}, but both must have [{directions}] or [{directions}, {gates}]"
        )
    shape = directions, 1, -1
    scaling = quantisation.Scaling(reshape(scale, shape), reshape(zero, shape))
    return builder.transpose(quantisation.dequantise(weight, scaling), (0, 2, 1))


@operator(
    "com.microsoft.DynamicQuantizeLSTM",
    signature=_signature(
        "X W:Q R:Q B? sequence_lens:int32? initial_h? initial_c? P? "
        "W_scale W_zero_point:Q R_scale R_zero_point:Q",
        "Y? Y_h? Y_c?",
        {"direction": "forward", "hidden_size": int, "clip": float, "input_forget": 0}
        | {"activations": list[str]}
        | dict.fromkeys(("activation_alpha", "activation_beta"), list[float]),
    ),
)
def lstm(node: NodeInfo) -> Converter:
    """The activations stay float, which is nearer to the unquantised model."""
    run: Any = OPERATORS["LSTM"].read(node)

    def convert(x: Value, w: Value, r: Value, *more: Any) -> Any:
        w, r = _recurrent_weight("W", w, *more[5:7]), _recurrent_weight("R", r, *more[7:])
        return run(x, w, r, *more[:5])

    return convert
