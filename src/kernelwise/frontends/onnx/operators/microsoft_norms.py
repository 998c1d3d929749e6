"""ONNX Runtime's normalisations, most of which first add up their input from several terms."""

from dataclasses import replace
from functools import partial
from typing import Any

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators import layers
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, Reader, operator
from kernelwise.frontends.onnx.operators.microsoft_rotary import table_rows
from kernelwise.frontends.onnx.operators.reductions import total
from kernelwise.frontends.onnx.operators.signatures import (
    FLOATS,
    has_input,
    require_shape,
    signature,
)
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply, call

_EPSILON = {"epsilon": 1e-12}
_SKIP_OUTPUTS = "output mean:float? inv_std_var:float? input_skip_bias_sum?"


def _skip_norm(read: Reader, node: NodeInfo) -> Converter:
    """`read` is the reader of the normalisation that follows the sum."""
    centres = read is layers.layer_normalization
    attributes = {**node.attributes, "axis": -1}
    normalise: Any = read(replace(node, attributes=attributes, used=node.used[:3]))

    def convert(x: Value, skip: Value, gamma: Value, *rest: Value | None) -> list[Value]:
        beta, bias = (*rest, None, None)[:2] if centres else (None, *rest, None)[:2]
        if len(x.shape) not in (2, 3):
            raise ModelError("its input must have 2 or 3 axes")
        shared = len(skip.shape) == 2 or skip.shape[:1] == (1,)
        require_shape(
            "skip", skip, *((1, *x.shape[-2:])[-len(skip.shape) :] if shared else x.shape)
        )
        for name, each in ("gamma", gamma), ("beta", beta), ("bias", bias):
            require_shape(name, each, x.shape[-1])
        whole = apply("add", x, reshape(skip, x.shape[-2:]) if shared else skip)
        whole = whole if bias is None else apply("add", whole, bias)
        result, *statistics = normalise(whole, gamma, beta) if centres else normalise(whole, gamma)
        zeros = [composites.filled(0, (*x.shape[:-1], 1), whole)] * (2 - len(statistics))
        return [result, *zeros, *statistics, whole]

    return convert


operator(
    "com.microsoft.SkipLayerNormalization",
    signature=signature("input skip gamma beta? bias?", _SKIP_OUTPUTS, _EPSILON),
)(partial(_skip_norm, layers.layer_normalization))
operator(
    "com.microsoft.SkipSimplifiedLayerNormalization",
    signature=signature("input skip gamma bias?", _SKIP_OUTPUTS, _EPSILON),
)(partial(_skip_norm, layers.rms_normalization))


@operator(
    "com.microsoft.EmbedLayerNormalization",
    signature=signature(
        "input_ids:int32 segment_ids:int32? word_embedding position_embedding segment_embedding? "
        "gamma beta mask:int32? position_ids:int32?",
        "output mask_index:int32? embedding_sum?",
        _EPSILON | {"mask_index_type": 1},
    ),
)
def embed_layer_normalization(node: NodeInfo) -> Converter:
    eps, label = node.at_least("epsilon", 0), node.label
    node.choice("mask_index_type", 1, 0)  # with 0, the node leaves that output out
    if has_input(node, 1) != has_input(node, 4):
        node.refuse("only one of segment_ids and segment_embedding")

    def rows(table: Value, indices: Value, name: str) -> Value:
        return table_rows([table], indices, f"{label}, in {name}")[0]

    def convert(
        ids: Value,
        segment_ids: Value | None,
        words: Value,
        places: Value,
        segments: Value | None,
        gamma: Value,
        beta: Value,
        mask: Value | None = None,
        positions: Value | None = None,
    ) -> list[Value]:
        require_shape("input_ids", ids, None, None)
        require_shape("word_embedding", words, None, None)
        (batch, length), width = ids.shape, words.shape[1]
        require_shape("position_embedding", places, None, width)
        require_shape("segment_embedding", segments, None, width)
        require_shape("segment_ids", segment_ids, batch, length)
        require_shape("mask", mask, batch, length)
        if positions is not None:
            require_shape(
                "position_ids", positions, 1 if positions.shape[:1] == (1,) else batch, length
            )
            placed = rows(places, positions, "position_ids")
        elif length > places.shape[0]:
            raise ModelError(f"it has {length} tokens but only {places.shape[0]} positions")
        else:
            placed = builder.index(places, slice(length))
        whole = apply("add", rows(words, ids, "input_ids"), placed)
        if segments is not None and segment_ids is not None:
            whole = apply("add", whole, rows(segments, segment_ids, "segment_ids"))
        if mask is None:
            lengths = composites.filled(0, [batch], ids)
        else:
            ones = builder.cast(apply("equal", mask, 1), dtypes.int32)
            lengths = reshape(total(ones, (1,)), [batch])
        return [call("layer_norm", whole, gamma, beta, eps=eps), lengths, whole]

    return convert


_GROUPS = {"groups": int, "activation": int, "epsilon": 1e-5, "channels_last": 1}
_REQUIRED = ("groups", "activation")


@operator(
    "com.microsoft.GroupNorm",
    signature=signature("X gamma:M beta:M", "Y", _GROUPS, _REQUIRED, M=FLOATS),
)
@operator(
    "com.microsoft.SkipGroupNorm",
    signature=signature("X gamma:M beta:M skip bias?", "Y S?", _GROUPS, _REQUIRED, M=FLOATS),
)
def group_norm(node: NodeInfo) -> Converter:
    gated, axis = node.flag("activation"), 3 if node.flag("channels_last") else 1
    attributes = {**node.attributes, "num_groups": node.at_least("groups", 1)}
    # From opset 21, ONNX's op also has a scale and a bias for each channel.
    normalise: Any = layers.group_normalization(replace(node, version=21, attributes=attributes))

    def convert(
        x: Value, gamma: Value, beta: Value, skip: Value | None = None, bias: Value | None = None
    ) -> list[Value]:
        require_shape("X", x, *[None] * 4)
        batch, channels = x.shape[0], x.shape[axis]
        require_shape("bias", bias, channels)
        one_pixel = composites.replace_axis((batch, 1, 1, 1), axis, channels)
        if skip is not None and skip.shape in ((batch, channels), one_pixel):
            skip = reshape(skip, one_pixel)
        else:
            require_shape("skip", skip, *x.shape)
        x = x if skip is None else apply("add", x, skip)
        x = x if bias is None else apply("add", x, composites.along_axis(bias, axis, 4))
        y = composites.move_axis(normalise(composites.move_axis(x, axis, 1), gamma, beta), 1, axis)
        return [apply("silu", y) if gated else y, x]

    return convert
