"""ONNX Runtime's ops for weights of 2, 4 or 8 bits, with a scale for each block."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from kernelwise.core.arrays.dtypes import float32, uint8
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.files import unpack_bits
from kernelwise.frontends.onnx.operators import codes, indexing
from kernelwise.frontends.onnx.operators.arguments import axis_of
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.operators.signatures import FLOATS, require_shape, signature
from kernelwise.graph.ir import builder, coded_weights, integer_sums
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply, call, replace_axis
from kernelwise.graph.ir.nodes import Node
from kernelwise.graph.ir.quantisation import Scaling, dequantise_now

_INT8_LEVEL = 4  # the `accuracy_level` at which activations may be rounded to int8


def _block_size(node: NodeInfo) -> int:
    block: int = node.at_least("block_size", 16)
    if block & (block - 1):
        node.refuse(f"block_size={block}, which is no power of two,")
    return block


def _matrix(name: str, x: Value, rows: int, columns: int) -> Value:
    """Files have these flat, or with more axes."""
    if prod(x.shape) != rows * columns:
        raise ModelError(
            f"{name} has shape {list(x.shape)} but must have {columns} elements for each of "
            f"{rows} outputs"
        )
    return reshape(x, (rows, columns))


@operator(
    "com.microsoft.MatMulNBits",
    signature=signature(
        "A B:uint8 scales zero_points:Z? g_idx:int32? bias?",
        "Y",
        dict.fromkeys(("K", "N", "block_size"), int)
        | {"bits": 4, "accuracy_level": 0, "weight_prepacked": 0},
        ["K", "N", "block_size"],
        Z=f"uint8 {FLOATS}",
    ),
)
def matmul_n_bits(node: NodeInfo) -> Converter:
    inputs, outputs, block = node.at_least("K", 1), node.at_least("N", 1), _block_size(node)
    bits, level = node.choice("bits", 4, 2, 8), node.choice("accuracy_level", *range(5))
    node.choice("weight_prepacked", 0)
    by_group = indexing.gather_along(1, f"{node.label}, in g_idx")

    def convert(x: Value, packed: Value, scales: Value, *more: Any) -> Value:
        (zeros, groups, bias), blocks = (*more, None, None, None)[:3], ceil_div(inputs, block)
        require_shape("A", x, *[None] * (len(x.shape) - 1), inputs)
        require_shape("the bias", bias, outputs)
        packed = _matrix("B", packed, outputs, blocks * block * bits // 8)
        scales = _matrix("scales", scales, outputs, blocks)
        if zeros is None:
            zeros = np.broadcast_to(np.uint8(1 << bits - 1), scales.shape)
        elif zeros.dtype == uint8:
            zeros = _matrix("zero_points", zeros, outputs, ceil_div(blocks * bits, 8))
            zeros = codes.unpacked(zeros, bits, blocks)
        else:
            zeros = _matrix("zero_points", zeros, outputs, blocks)
        scaling = Scaling(scales, zeros, 1, block)
        if groups is not None:
            require_shape("g_idx", groups, None)
            if groups.shape[0] < inputs:
                raise ModelError(f"g_idx has {groups.shape[0]} elements for {inputs} inputs")
            groups = builder.index(groups, slice(inputs))
            scaling = Scaling(by_group(scales, groups), by_group(zeros, groups))
        stays_narrow = scaling.is_constant and scaling.block and zeros.dtype == uint8
        if stays_narrow and isinstance(packed, np.ndarray) and integer_sums.has_kernels():
            source = packed
            own = coded_weights.Codes(
                source, (bits, inputs), lambda: unpack_bits(source, bits)[:, :inputs], bits < 8
            )
            arrays = np.asarray(scales), np.asarray(zeros)
            result = coded_weights.linear(x, own, *arrays, block, level == _INT8_LEVEL)
        else:
            result = call(
                "linear", x, dequantise_now(codes.unpacked(packed, bits, inputs), scaling)
            )
        return result if bias is None else apply("add", result, bias)

    return convert


@operator(
    "com.microsoft.GatherBlockQuantized",
    takes_codes=True,
    signature=signature(
        "data:Q indices:I scales zero_points:Q?",
        "output",
        {"bits": 4, "block_size": 128, "quantize_axis": 1, "gather_axis": 0},
        Q="int4 uint4 uint8",
        I="int32 int64",
    ),
)
def gather_block_quantized(node: NodeInfo) -> Converter:
    bits, block, label = node.choice("bits", 4, 2, 8), _block_size(node), node.label
    gathered, quantised = node.get("gather_axis"), node.get("quantize_axis")

    def convert(data: Value, indices: Value, scales: Value, zeros: Value | None = None) -> Value:
        along, axis, rank = axis_of(gathered, data), axis_of(quantised, data), len(data.shape)
        # uint8 holds several codes in a byte along its last axis, and is centred by default.
        is_packed, shape = data.dtype == uint8, data.shape
        per_byte = 8 // bits if is_packed else 1
        if per_byte > 1 and not along < axis == rank - 1:
            raise ModelError(
                "packed codes must be quantised along their last axis, and not gathered"
            )
        blocks = ceil_div(shape[axis] * per_byte, block)
        require_shape("scales", scales, *replace_axis(shape, axis, blocks))
        require_shape("zero_points", zeros, *replace_axis(shape, axis, ceil_div(blocks, per_byte)))
        pick = indexing.gather_along(along, label)

        def taken(x: Value) -> Value:
            """With the indices as one axis. Blocks cannot be picked, so those come afterwards."""
            x = x if x.dtype == float32 else codes.decoded(x)
            return x if along == axis else pick(x, reshape(indices, [prod(indices.shape)]))

        data, scales = taken(data), taken(scales)
        if zeros is None:
            centre = np.array(is_packed << bits - 1, data.dtype)
            zeros = builder.broadcast(
                builder.as_node(centre) if isinstance(scales, Node) else centre, scales.shape
            )
        else:
            zeros = codes.unpacked(taken(zeros), 8 // per_byte, scales.shape[-1])
        values = dequantise_now(
            codes.unpacked(data, 8 // per_byte), Scaling(scales, zeros, axis, block)
        )
        if along == axis:
            return pick(values, indices)
        return reshape(values, replace_axis(values.shape, along, *indices.shape))

    return convert
