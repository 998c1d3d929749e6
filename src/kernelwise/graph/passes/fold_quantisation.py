"""Turns float layers between `Dequantise` and `Quantise` into integer kernels.

A `Dequantise` moves down past whatever only picks elements, so the values stay narrow. One that
reaches a product makes it an integer one, or for float activations leaves the weight narrow. What
is left of both kinds of node becomes arithmetic, which then fuses as any other does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from kernelwise.core.arrays.dtypes import float32, int8, int32, uint8
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.core.traversal import topological_order
from kernelwise.graph.ir import builder, coded_weights, composites, integer_sums, quantisation
from kernelwise.graph.ir.builder import Value, as_node, cast, reshape
from kernelwise.graph.ir.composites import apply, move_axis
from kernelwise.graph.ir.constants import freeze
from kernelwise.graph.ir.nodes import (
    Call,
    Concatenate,
    Copy,
    Dequantise,
    Map,
    Node,
    Quantise,
    Reindex,
    Transpose,
)
from kernelwise.graph.ir.quantisation import BYTES, Scaling, compiled_in, dequantise, known
from kernelwise.graph.passes.matching import name_of, operands_of, rewrite
from kernelwise.ops.windows import window_options

_LONGEST_CHAIN = 4  # of additions and activations that a scale is folded through


def _parts(node: Dequantise) -> tuple[Value, Scaling]:
    return known(node.args[0]), Scaling.of(node)


def _is_narrow(node: Node) -> bool:
    return isinstance(node, Dequantise) and node.args[0].dtype != int32


def _ordinary_number(scale: Value) -> float | None:
    """The scale, if it is one known positive number that is far from overflow and underflow."""
    is_known = isinstance(scale, np.ndarray) and scale.shape == ()
    return float(scale) if is_known and 1e-30 < scale < 1e30 else None  # type: ignore[operator,arg-type]


def _pooled_channels_last(pool: Call, x: Value) -> Value:
    """That is how the integer kernels on either side hold their activations."""
    last = len(x.shape) - 1
    if pool.options["layout"] or last != 1 + len(pool.problem.detail.window_axes):
        return builder.call_again(pool, [x])
    layout = f"N{'DHW'[1 - last :]}C"
    return move_axis(builder.call_again(pool, [move_axis(x, 1, last)], layout=layout), last, 1)


def _moved_down(node: Node, source: Dequantise) -> Value | None:
    """The node, which picks elements of `source`, on the narrow values."""
    (x, scaling), name = _parts(source), name_of(node)

    def picked(y: Value) -> Value:
        if isinstance(node, Transpose):
            moved = builder.transpose(y, node.axes)
            return freeze(moved, copy=False) if isinstance(moved, np.ndarray) else moved
        if isinstance(node, Call) and name == "max_pool":
            return _pooled_channels_last(node, y)
        if isinstance(node, Call):
            return builder.call_again(node, (y, *node.args[1:]))
        return replace(node, dtype=y.dtype, args=(as_node(y),))

    def with_scaling(axis: int, varies: bool) -> Value:
        scale, zero = (picked(y) if varies else y for y in scaling[:2])
        return dequantise(picked(x), Scaling(scale, zero, axis, scaling.block))

    if isinstance(node, Transpose):
        axis = node.axes.index(scaling.axis)
        return with_scaling(axis, not scaling.is_per_tensor)
    if name == "gather" and isinstance(node, Call):
        axis = node.problem.detail
        varies = not scaling.is_per_tensor and scaling.scale.shape[axis] > 1
        return (
            None if scaling.block and axis == scaling.axis else with_scaling(scaling.axis, varies)
        )
    keeps_order = name == "max_pool" and _ordinary_number(scaling.scale)
    if isinstance(x, Node) and (isinstance(node, Reindex) or keeps_order):
        return with_scaling(0, False)
    return None


def _integer_sums(call: Call, x: Dequantise, weight: Dequantise) -> Value | None:
    """The call without its bias. The weight's scale must be the same throughout each sum."""
    (a, own), (b, scaling), detail = _parts(x), _parts(weight), call.problem.detail
    outputs_axis = int(call.op.name == "matmul")
    varying = {axis for axis, n in enumerate(scaling.scale.shape) if n > 1}
    may_wrap = prod(b.shape) // b.shape[outputs_axis] * integer_sums.LARGEST_PRODUCT >= 2**31
    if scaling.block or varying - {outputs_axis} or may_wrap:
        return None
    if call.op.name == "conv":
        options, channel = window_options(detail.window_axes), 1
        sums = integer_sums.conv(a, own.zero, b, scaling.zero, options | {"groups": detail.groups})
    else:
        zero, channel = reshape(scaling.zero, [-1]), len(call.shape) - 1
        sums = integer_sums.matmul(
            a, own.zero, b if outputs_axis else builder.transpose(b, (1, 0)), zero
        )
    scales = composites.along_axis(reshape(scaling.scale, [-1]), channel, len(call.shape))
    scale = apply("multiply", own.scale, compiled_in(scales))
    return Dequantise(call.shape, float32, tuple(map(as_node, (sums, scale, np.zeros((), int32)))))


def _with_coded_weight(call: Call, weight: Dequantise) -> Value | None:
    """The product without its bias, for activations that stay float."""
    matrix, (scale, zero, axis, block) = _parts(weight)
    scale, zero = (np.atleast_2d(np.asarray(y)) for y in (scale, zero))
    matrix = np.asarray(matrix)
    if call.op.name == "matmul":
        matrix, scale, zero, axis = matrix.T, scale.T, zero.T, 1 - axis
    outputs, inputs = matrix.shape
    if (axis != 1 if block else scale.shape[1] > 1) or not coded_weights.takes_block(block, inputs):
        return None
    low = -8 if matrix.dtype == int8 else 0
    nibbles = all(low <= y.min() and y.max() < low + 16 for y in (matrix, zero))
    offset = np.uint8(-low if nibbles else 128 * (matrix.dtype == int8))
    codes = coded_weights.Codes(matrix, nibbles, lambda: matrix.view(uint8) + offset, nibbles)
    shape = outputs, ceil_div(inputs, block or inputs)
    scales, zeros = (np.broadcast_to(y, shape) for y in (scale, zero.view(uint8) + offset))
    return coded_weights.linear(call.args[0], codes, scales, zeros, block or inputs, False)


def _folded_layer(call: Call) -> Value | None:
    x, weight, *bias = call.args
    is_conv = call.op.name == "conv"
    if not isinstance(weight, Dequantise) or isinstance(known(weight.args[0]), Node):
        return None
    if x.dtype != float32 or call.dtype != float32 or not integer_sums.has_kernels():
        return None
    if call.options.get("layout") or len(weight.shape) != (len(x.shape) if is_conv else 2):
        return None
    result = None
    if isinstance(x, Dequantise) and _is_narrow(x) and isinstance(known(x.args[0]), Node):
        result = _integer_sums(call, x, weight)
    if result is None and not is_conv:
        result = _with_coded_weight(call, weight)
    if result is None or not bias:
        return result
    rank = len(call.shape)
    return apply(
        "add", result, composites.along_axis(known(bias[0]), 1 if is_conv else rank - 1, rank)
    )


def _divided(value: Node | float | None, divisor: float, depth: int) -> Value | float | None:
    """A sum of dequantised values and constants, with the division worked into those numbers."""

    def ratio(array: np.ndarray) -> np.ndarray:
        return compiled_in(np.asarray(array / np.float32(divisor)))  # type: ignore[return-value]

    if not isinstance(value, Node):
        return None if value is None else float(ratio(np.array(value, float32)))
    if isinstance(array := known(value), np.ndarray):
        return ratio(array)
    if isinstance(value, Dequantise) and isinstance(known(value.args[0]), Node):
        x, scale, zero = value.args
        if isinstance(scales := known(scale), np.ndarray):
            return value.with_args((x, as_node(ratio(scales)), zero))
    if not depth or not isinstance(value, Map) or value.dtype != float32:
        return None
    if value.expr.op not in ("add", "subtract", "relu", "minimum", "maximum"):
        return None
    parts = [_divided(each, divisor, depth - 1) for each in operands_of(value)]
    if any(each is None for each in parts) or not any(isinstance(each, Node) for each in parts):
        return None
    return builder.broadcast(apply(value.expr.op, *parts), value.shape)  # type: ignore[arg-type]


def _folded_quantise(node: Quantise) -> Value | None:
    x, scaling = node.args[0], Scaling.of(node)
    if isinstance(x, Concatenate):
        parts = [node.with_args((part, *node.args[1:])) for part in x.args]
        parts = [replace(part, shape=part.args[0].shape) for part in parts]
        return builder.concatenate([as_node(_fold(part)) for part in parts], x.axis)
    if not (divisor := _ordinary_number(scaling.scale)) or not scaling.is_constant:
        return None
    if isinstance(x, Dequantise) and _is_narrow(x):
        # Between two scales alone, the division stays, as it decides which way a tie goes.
        own = Scaling.of(x)
        same = own.is_per_tensor and own.is_constant and own[:2] == scaling[:2]
        return x.args[0] if same and x.args[0].dtype == uint8 else None
    ratio = _divided(x, divisor, _LONGEST_CHAIN)
    return quantisation.rounded(ratio, scaling.zero, uint8) if isinstance(ratio, Node) else None


def _fold(node: Node) -> Value:
    result = None
    if isinstance(node, Quantise):
        result = _folded_quantise(node)
    elif isinstance(node, Call) and name_of(node) in ("conv", "matmul", "linear"):
        result = _folded_layer(node)
    elif node.args and isinstance(source := node.args[0], Dequantise) and _is_narrow(source):
        result = _moved_down(node, source)
    elif isinstance(node, Call) and name_of(node) == "max_pool" and node.dtype in BYTES:
        result = _pooled_channels_last(node, node.args[0])
    return node if result is None else result


def _as_arithmetic(node: Node) -> Value:
    if isinstance(node, Quantise):
        return quantisation.quantise_now(node.args[0], Scaling.of(node))
    if not isinstance(node, Dequantise):
        return node
    x, scaling = _parts(node)
    if isinstance(x, Node):
        return quantisation.dequantise_now(x, scaling)

    def make() -> np.ndarray:
        return freeze(cast(quantisation.dequantise_now(x, scaling), float32), copy=False)

    arrays = [x, *map(np.asarray, scaling[:2])]
    return cached_from_constants(arrays, (__name__, *scaling[2:]), make)


def fold_quantisation(results: Sequence[Node]) -> Sequence[Node]:
    if not any(isinstance(node, Quantise | Dequantise) for node in topological_order(results)):
        return results
    with np.errstate(all="ignore"):
        results = rewrite(results, lambda _, node: as_node(_fold(node)))
        results = rewrite(results, lambda _, node: as_node(_as_arithmetic(node)))
    if not any(name_of(node) == "integer_conv" for node in topological_order(results)):
        return results
    # Else a result would keep that kernel's channels-last order.
    return [Copy(y.shape, y.dtype, (y,), None) if len(y.shape) > 2 else y for y in results]
