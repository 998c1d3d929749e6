"""Activations that have attributes, or that are more than one row of the elementwise table."""

from functools import partial

import numpy as np

from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator, register
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import apply, as_float, scaled


def _leaky(x: Value, slope: Value | float) -> Value:
    return apply("where", apply("less", x, 0), apply("multiply", x, slope), x)


def _softsign(x: Value) -> Value:
    largest = float(np.finfo(x.dtype).max)
    x = apply("clamp", x, -largest, largest)  # an infinity would give NaN
    return apply("divide", x, apply("add", apply("abs", x), 1))


register("PRelu", _leaky)
register("Softsign", _softsign)


@operator("LeakyRelu")
def leaky_relu(node: NodeInfo) -> Converter:
    return partial(_leaky, slope=node.get("alpha"))


@operator("HardSigmoid")
def hard_sigmoid(node: NodeInfo) -> Converter:
    alpha, beta = node.get("alpha"), node.get("beta")
    return lambda x: apply("clamp", apply("add", apply("multiply", x, alpha), beta), 0, 1)


@operator("Swish")
def swish(node: NodeInfo) -> Converter:
    alpha = node.get("alpha")
    if alpha == 1:
        return partial(apply, "silu")
    return lambda x: apply("multiply", x, apply("sigmoid", apply("multiply", x, alpha)))


@operator("Gelu")
def gelu(node: NodeInfo) -> Converter:
    exact = node.choice("approximate", "none", "tanh") == "none"
    return partial(apply, "gelu" if exact else "gelu_tanh")


def _exponential_unit(x: Value, alpha: float, width: float = 1, slope: float = 1) -> Value:
    """alpha (exp(x / width) - 1) below 0, and slope x from there on."""
    curve = apply("expm1", x if width == 1 else apply("divide", x, width))
    return apply("where", apply("less", x, 0), scaled(curve, alpha), scaled(x, slope))


@operator("Elu")
def elu(node: NodeInfo) -> Converter:
    return partial(_exponential_unit, alpha=node.get("alpha"))


@operator("Selu")
def selu(node: NodeInfo) -> Converter:
    alpha, gamma = node.get("alpha"), node.get("gamma")
    return partial(_exponential_unit, alpha=alpha * gamma, slope=gamma)


@operator("Celu")
def celu(node: NodeInfo) -> Converter:
    if not (alpha := node.get("alpha")):
        node.refuse("alpha=0")
    return partial(_exponential_unit, alpha=alpha, width=alpha)


@operator("ThresholdedRelu")
def thresholded_relu(node: NodeInfo) -> Converter:
    alpha = node.get("alpha")
    return lambda x: apply("where", apply("greater", x, alpha), x, 0)


@operator("Shrink")
def shrink(node: NodeInfo) -> Converter:
    bias, threshold = node.get("bias"), node.get("lambd")

    def convert(x: Value) -> Value:
        x = as_float(x)
        above = apply("where", apply("greater", x, threshold), apply("subtract", x, bias), 0)
        return apply("where", apply("less", x, -threshold), apply("add", x, bias), above)

    return convert
