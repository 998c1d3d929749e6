"""Matrix products, normalisations and softmax."""

from functools import partial
from math import prod

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ArgumentError, ModelError
from kernelwise.frontends.onnx.operators.arguments import axes_of, axis_of
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator, register
from kernelwise.frontends.onnx.operators.reductions import largest, lp_norm, mean
from kernelwise.frontends.onnx.operators.signatures import FLOATS, signature
from kernelwise.frontends.onnx.operators.windows import window_sums
from kernelwise.graph.ir import builder, composites, contractions
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply, call, scaled
from kernelwise.graph.ir.nodes import Node
from kernelwise.ops.windows import WindowAxis

register("MatMul", partial(call, "matmul"))


def _transpose_matrices(x: Value) -> Value:
    rank = len(x.shape)
    return composites.move_axis(x, rank - 2, rank - 1) if rank > 1 else x


def apply_keeping_shape(op: str, x: Value, other: Value) -> Value:
    """An elementwise op in which only `other` may be broadcast."""
    result = apply(op, x, other)
    if result.shape != x.shape:
        raise ModelError(f"shape {other.shape} does not broadcast to {x.shape}")
    return result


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
        product = scaled(product, alpha)
        return product if c is None else apply_keeping_shape("add", product, scaled(c, beta))

    return convert


@operator("Einsum")
def einsum(node: NodeInfo) -> Converter:
    try:
        equation = contractions.parse(node.get("equation"), len(node.dtypes))
    except ArgumentError as error:
        raise ModelError(str(error)) from None
    return partial(contractions.einsum, equation)


def _softmax(op: str, node: NodeInfo) -> Converter:
    first, to_the_end = node.get("axis"), node.version < 13

    def convert(x: Value) -> Value:
        axis, rank = axis_of(first, x), len(x.shape)
        several = to_the_end and axis < rank - 1
        return call(op, x, axis=tuple(range(axis, rank)) if several else axis)

    return convert


operator("Softmax")(partial(_softmax, "softmax"))
operator("LogSoftmax")(partial(_softmax, "log_softmax"))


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


def _normalise_last_axes(
    op: str, x: Value, axes: tuple[int, ...], eps: float, scale: Value, bias: Value | None = None
) -> Value:
    normalise = partial(call, op, x, axis=axes if axes[1:] else -1, eps=eps)
    if all(each is None or each.shape == x.shape[axes[0] :] for each in (scale, bias)):
        return normalise(scale, bias)
    result = apply_keeping_shape("multiply", normalise(), scale)
    return result if bias is None else apply_keeping_shape("add", result, bias)


def _inverse_rms(x: Value, axes: tuple[int, ...], eps: float) -> Value:
    squares = mean(apply("multiply", x, x), axes)
    return apply("divide", 1, apply("sqrt", apply("add", squares, eps)))


@operator("LayerNormalization")
def layer_normalization(node: NodeInfo) -> Converter:
    first, eps, with_statistics = node.get("axis"), node.at_least("epsilon", 0), any(node.used[1:])
    node.choice("stash_type", 1)
    node.output_dtypes.update({1: dtypes.float32, 2: dtypes.float32})

    def convert(x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
        axes = tuple(range(axis_of(first, x), len(x.shape)))
        result = _normalise_last_axes("layer_norm", x, axes, eps, scale, bias)
        if not with_statistics:
            return [result]
        centred = apply("subtract", x, average := mean(x, axes))
        return [result, average, _inverse_rms(centred, axes, eps)]

    return convert


_SIMPLIFIED = signature(
    "X scale:V", "Y:V inv_std_var:float?", {"axis": -1, "epsilon": 1e-5, "stash_type": 1}, V=FLOATS
)


@operator("RMSNormalization")
@operator("SimplifiedLayerNormalization", signature=_SIMPLIFIED)
def rms_normalization(node: NodeInfo) -> Converter:
    """The second is ONNX Runtime's older form. It may also give the inverse of the RMS."""
    first, eps, with_inverse = node.get("axis"), node.at_least("epsilon", 0), any(node.used[1:])
    node.choice("stash_type", 1)
    node.output_dtypes[1] = dtypes.float32

    def convert(x: Value, scale: Value) -> list[Value]:
        axes = tuple(range(axis_of(first, x), len(x.shape)))
        result = _normalise_last_axes("rms_norm", x, axes, eps, scale)
        return [result, _inverse_rms(x, axes, eps)] if with_inverse else [result]

    return convert


def _scale_and_shift(x: Value, *affine: Value) -> Value:
    """The scale and the bias have a number for each index of axis 1."""
    scale, bias = (
        composites.along_axis(builder.as_node(a) if isinstance(x, Node) else a, 1, len(x.shape))
        for a in affine
    )
    return apply("add", apply("multiply", x, scale), bias)


@operator("InstanceNormalization")
def instance_normalization(node: NodeInfo) -> Converter:
    eps = node.at_least("epsilon", 0)

    def convert(x: Value, *affine: Value) -> Value:
        rank = len(x.shape)
        if rank < 3 or any(each.shape != x.shape[1:2] for each in affine):
            raise ModelError("it needs a spatial axis, and a scale and a bias for each channel")
        return _scale_and_shift(call("layer_norm", x, axis=tuple(range(2, rank)), eps=eps), *affine)

    return convert


@operator("GroupNormalization")
def group_normalization(node: NodeInfo) -> Converter:
    groups, eps = node.at_least("num_groups", 1), node.at_least("epsilon", 0)
    per_group = node.version < 21
    node.choice("stash_type", 1)

    def convert(x: Value, *affine: Value) -> Value:
        if len(x.shape) < 2 or x.shape[1] % groups:
            raise ModelError(f"it needs channels that divide into {groups} groups")
        if any(each.shape != (groups if per_group else x.shape[1],) for each in affine):
            raise ModelError(
                f"it needs a scale and a bias for each {'group' if per_group else 'channel'}"
            )
        split = reshape(x, composites.replace_axis(x.shape, 1, groups, x.shape[1] // groups))
        normal = call("layer_norm", split, axis=tuple(range(2, len(split.shape))), eps=eps)
        if per_group:
            return reshape(_scale_and_shift(normal, *affine), x.shape)
        return _scale_and_shift(reshape(normal, x.shape), *affine)

    return convert


@operator("MeanVarianceNormalization")
def mean_variance_normalization(node: NodeInfo) -> Converter:
    listed, eps = node.get("axes"), node.at_least("epsilon", 0)

    def convert(x: Value) -> Value:
        axes = axes_of(listed or range(len(x.shape)), len(x.shape))
        centred = apply("subtract", x, mean(x, axes))
        deviation = apply("sqrt", mean(apply("multiply", centred, centred), axes))
        return apply("divide", centred, apply("add", deviation, 1e-9 if eps is None else eps))

    return convert


@operator("LpNormalization")
def lp_normalization(node: NodeInfo) -> Converter:
    axis, p = node.get("axis"), node.choice("p", 2, 1)

    def nonzero(divisor: Value) -> Value:
        return apply("where", apply("equal", divisor, 0), 1, divisor)

    def convert(x: Value) -> Value:
        axes = (axis_of(axis, x),)
        # Dividing by the largest element first keeps the sum from overflowing or vanishing.
        peak = largest(apply("abs", x), axes)
        x = apply("divide", x, apply("where", apply("isinf", peak), 1, nonzero(peak)))
        return apply("divide", x, nonzero(lp_norm(p, x, axes)))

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
