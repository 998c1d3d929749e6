"""Matrix products, normalisations and softmax."""

from functools import partial
from math import prod

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.arguments import axis_of
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator, register
from kernelwise.frontends.onnx.operators.reductions import mean
from kernelwise.frontends.onnx.operators.windows import window_sums
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value, cast, reshape
from kernelwise.graph.ir.composites import apply, call
from kernelwise.graph.ir.nodes import Node
from kernelwise.ops.windows import WindowAxis

register("MatMul", partial(call, "matmul"))


def _transpose_matrices(x: Value) -> Value:
    rank = len(x.shape)
    return builder.transpose(x, [*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else x


def _apply_keeping_shape(op: str, x: Value, other: Value) -> Value:
    """An elementwise op in which only `other` may be broadcast."""
    result = apply(op, x, other)
    if result.shape != x.shape:
        raise ModelError(f"shape {other.shape} does not broadcast to {x.shape}")
    return result


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return apply("multiply", x if dtypes.is_float(x.dtype) else cast(x, dtypes.float64), factor)


@operator("Gemm")
def gemm(node: NodeInfo) -> Converter:
    alpha, beta = node.get("alpha"), node.get("beta")
    swaps_a, swaps_b = node.get("transA") != 0, node.get("transB") != 0

    def convert(a: Value, b: Value, c: Value | None = None) -> Value:
        if len(b.shape) != 2:
            raise ModelError("its second input must be a matrix")
        a, c = _transpose_matrices(a) if swaps_a else a, c if beta else None
        if swaps_b and dtypes.is_float(a.dtype):
            if alpha == beta == 1 and c is not None and c.shape == b.shape[:1]:
                return call("linear", a, b, c)
            product = call("linear", a, b)
        else:
            product = call("matmul", a, _transpose_matrices(b) if swaps_b else b)
        product = _scaled(product, alpha)
        return product if c is None else _apply_keeping_shape("add", product, _scaled(c, beta))

    return convert


@operator("Softmax")
def softmax(node: NodeInfo) -> Converter:
    first, to_the_end = node.get("axis"), node.version < 13

    def convert(x: Value) -> Value:
        axis, rank = axis_of(first, x), len(x.shape)
        several = to_the_end and axis < rank - 1
        return call("softmax", x, axis=tuple(range(axis, rank)) if several else axis)

    return convert


@operator("BatchNormalization")
def batch_normalization(node: NodeInfo) -> Converter:
    eps = node.at_least("epsilon", 0)
    node.ignore("momentum")
    node.choice("spatial", 1)
    if node.flag("training_mode") or any(node.used[1:]):
        node.refuse("training_mode")

    def convert(x: Value, scale: Value, bias: Value, average: Value, variance: Value) -> Value:
        shape = x.shape
        if not 2 <= len(shape) <= 5:
            x = reshape(x, [*shape[:2], prod(shape[2:])])
        return reshape(call("batch_norm", x, average, variance, scale, bias, eps=eps), shape)

    return convert


@operator("LayerNormalization")
def layer_normalization(node: NodeInfo) -> Converter:
    first, eps, with_statistics = node.get("axis"), node.at_least("epsilon", 0), any(node.used[1:])
    node.choice("stash_type", 1)
    node.output_dtypes.update({1: dtypes.float32, 2: dtypes.float32})

    def convert(x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
        axes = tuple(range(axis_of(first, x), len(x.shape)))
        normalise = partial(call, "layer_norm", x, axis=axes if axes[1:] else -1, eps=eps)
        if all(each is None or each.shape == x.shape[first:] for each in (scale, bias)):
            result = normalise(scale, bias)
        else:
            result = _apply_keeping_shape("multiply", normalise(), scale)
            result = result if bias is None else _apply_keeping_shape("add", result, bias)
        if not with_statistics:
            return [result]
        centred = apply("subtract", x, average := mean(x, axes))
        variance = mean(apply("multiply", centred, centred), axes)
        return [result, average, apply("divide", 1, apply("sqrt", apply("add", variance, eps)))]

    return convert


@operator("InstanceNormalization")
def instance_normalization(node: NodeInfo) -> Converter:
    eps = node.at_least("epsilon", 0)

    def convert(x: Value, *affine: Value) -> Value:
        rank = len(x.shape)
        if rank < 3 or any(each.shape != x.shape[1:2] for each in affine):
            raise ModelError("it needs a spatial axis, and a scale and a bias for each channel")
        scale, bias = (
            composites.along_axis(builder.as_node(each) if isinstance(x, Node) else each, 1, rank)
            for each in affine
        )
        normal = call("layer_norm", x, axis=tuple(range(2, rank)), eps=eps)
        return apply("add", apply("multiply", normal, scale), bias)

    return convert


@operator("LRN")
def local_response_normalization(node: NodeInfo) -> Converter:
    size = node.at_least("size", 1)
    alpha, beta, bias = map(node.get, ("alpha", "beta", "bias"))

    def convert(x: Value) -> Value:
        channels = x.shape[axis_of(1, x)]
        before, after = (min(n, channels) for n in ((size - 1) // 2, size // 2))
        slide = WindowAxis(channels, channels, before + 1 + after, before=before, after=after)
        squares = window_sums(apply("multiply", x, x), 1, slide)
        base = apply("add", apply("multiply", squares, alpha / size), bias)
        return apply("divide", x, apply("power_by_scalar", base, beta))

    return convert
