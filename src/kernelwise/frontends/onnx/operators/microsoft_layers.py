"""ONNX Runtime's products and activations, which its optimiser fuses from ONNX's own ops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators import activations, layers, windows
from kernelwise.frontends.onnx.operators.declare import (
    OPERATORS,
    Converter,
    NodeInfo,
    operator,
    register,
)
from kernelwise.frontends.onnx.operators.signatures import require_shape, signature
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import apply, call, scaled


def _biased(x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    if not x.shape:
        raise ModelError("its input needs an axis for the bias")
    require_shape("the bias", bias, x.shape[-1])
    return apply("add", x, bias)


def _bias_add(x: Value, bias: Value, skip: Value) -> Value:
    require_shape("skip", skip, *x.shape)
    return apply("add", _biased(x, bias), skip)


def _bias_split_gelu(x: Value, bias: Value) -> Value:
    x = _biased(x, bias)
    if x.shape[-1] % 2:
        raise ModelError(f"its last axis of {x.shape[-1]} cannot be halved")
    half = x.shape[-1] // 2
    left, right = (builder.index(x, (..., part)) for part in (slice(half), slice(half, None)))
    return apply("multiply", left, apply("gelu", right))


register("com.microsoft.Gelu", partial(apply, "gelu"), signature=signature("X", "Y"))
register(
    "com.microsoft.BiasGelu",
    lambda x, bias: apply("gelu", _biased(x, bias)),
    signature=signature("A B", "C"),
)
register(
    "com.microsoft.FastGelu",
    lambda x, bias=None: apply("gelu_tanh", _biased(x, bias)),
    signature=signature("X bias?", "Y"),
)
register("com.microsoft.BiasAdd", _bias_add, signature=signature("X bias skip", "Y"))
register("com.microsoft.BiasSplitGelu", _bias_split_gelu, signature=signature("X bias", "Y"))
operator("com.microsoft.QuickGelu", signature=signature("X", "Y", {"alpha": 1.702}))(
    activations.swish
)

_PRODUCT = {"alpha": 1.0, "transA": 0, "transB": 0}


@operator("com.microsoft.TransposeMatMul", signature=signature("A B", "Y", _PRODUCT))
@operator(
    "com.microsoft.FusedMatMul",
    signature=signature("A B", "Y", _PRODUCT | {"transBatchA": 0, "transBatchB": 0}),
)
def fused_matmul(node: NodeInfo) -> Converter:
    alpha = node.get("alpha")
    flags = {side: (node.flag(f"transBatch{side}"), node.flag(f"trans{side}")) for side in "AB"}

    def arranged(x: Value, rows_first: bool, swaps: bool) -> Value:
        axes = list(range(len(x.shape)))
        if rows_first:
            axes = [*axes[1:-1], 0, axes[-1]]
        return builder.transpose(x, axes[:-2] + axes[-2:][::-1] if swaps else axes)

    def convert(a: Value, b: Value) -> Value:
        if (flags["A"][0] or flags["B"][0]) and not len(a.shape) == len(b.shape) > 2:
            raise ModelError("with transBatchA or transBatchB, both need one rank of 3 or more")
        return scaled(call("matmul", arranged(a, *flags["A"]), arranged(b, *flags["B"])), alpha)

    return convert


def _scaled_curve(row: str, alpha: float, beta: float, x: Value) -> Value:
    return apply("multiply", apply(row, apply("multiply", x, beta)), alpha)


# The names of each activation's parameters, in order.
_ACTIVATIONS = {
    **dict.fromkeys(("", "Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ""),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), "alpha"),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), "alpha beta"),
    "Selu": "alpha gamma",
    "Clip": "min max",
}
_SCALED_CURVES = {"ScaledTanh": "tanh", "ParametricSoftplus": "softplus"}


def _activation(node: NodeInfo, name: str, numbers: Sequence[Any]) -> Any:
    """The function that a fused op applies to its result."""
    wanted = _ACTIVATIONS[name].split()
    if len(numbers) != len(wanted) or None in numbers:
        node.refuse(f"the activation {name!r} without exactly the parameters {wanted}")
        return None
    if not name:
        return lambda x: x
    if name == "Clip":
        return lambda x: apply("clamp", x, *numbers)
    if name in _SCALED_CURVES:
        return partial(_scaled_curve, _SCALED_CURVES[name], *numbers)
    attributes = dict(zip(wanted, numbers, strict=True))
    return OPERATORS[name].read(replace(node, attributes=attributes, asked=set()))


@operator(
    "com.microsoft.FusedGemm",
    signature=signature(
        "A B C?",
        "Y",
        _PRODUCT
        | {"beta": 1.0, "activation": str}
        | dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma"), float),
    ),
)
def fused_gemm(node: NodeInfo) -> Converter:
    multiply: Any = layers.gemm(node)
    name = node.choice("activation", *_ACTIVATIONS)
    numbers = [node.get(f"activation_{each}") for each in _ACTIVATIONS[name].split()]
    activate = _activation(node, name, numbers)
    return lambda *inputs: activate(multiply(*inputs))


@operator(
    "com.microsoft.FusedConv",
    signature=signature(
        "X W B? Z?",
        "Y",
        {"auto_pad": "NOTSET", "group": 1, "activation": str, "activation_params": list[float]}
        | dict.fromkeys(("kernel_shape", "strides", "dilations", "pads"), list[int]),
    ),
)
def fused_conv(node: NodeInfo) -> Converter:
    convolve: Any = windows.conv(node)
    name = node.choice("activation", *_ACTIVATIONS)
    activate = _activation(node, name, node.get("activation_params", []))

    def convert(x: Value, weight: Value, bias: Value | None = None, z: Value | None = None) -> Any:
        y = convolve(x, weight, bias)
        require_shape("Z", z, *y.shape)
        return activate(y if z is None else apply("add", y, z))

    return convert
