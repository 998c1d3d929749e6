"""ONNX Runtime's GroupQueryAttention: a decoder's attention, with the update of its cache.

Each sequence of a batch has its own length, which is known only when the graph runs, and its new
keys are written right after its own past ones. `fused_attention` can only append after the whole
past, so a sweep makes the one copy of the cache, and the attention reads that in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.arguments import integers
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.operators.microsoft_rotary import (
    angles_at,
    counted_from,
)
from kernelwise.frontends.onnx.operators.signatures import (
    FLOATS,
    has_input,
    refuse_inputs,
    require_shape,
    signature,
)
from kernelwise.graph.ir import builder, composites, indexing, size_arrays
from kernelwise.graph.ir.attention import attention, merge_heads, rotary_embedding, split_heads
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply, arange, call

_SIGNATURE = signature(
    "query key? value? past_key:C? past_value:C? seqlens_k:int32 total_sequence_length:int32 "
    "cos_cache? sin_cache? position_ids:int64? attention_bias? head_sink? k_scale:float? "
    "v_scale:float? q_norm_weight? k_norm_weight? query_seqlens:int32?",
    "output present_key? present_value? output_qk?",
    {"num_heads": int, "kv_num_heads": int, "scale": 0.0, "softcap": 0.0, "causal": 1}
    | {"local_window_size": -1, "smooth_softmax": -1, "do_rotary": 0, "rotary_interleaved": 0}
    | {"qk_norm_epsilon": 1e-6, "q_norm_epsilon": float, "k_norm_epsilon": float}
    | dict.fromkeys(("qk_output", "sliding_window_cache", "kv_cache_bit_width"), 0)
    | dict.fromkeys(("k_quant_type", "v_quant_type"), "NONE"),
    ["num_heads", "kv_num_heads"],
    C=f"{FLOATS} int8 uint8 float8e4m3fn",
)


def _projections(
    heads: int, key_heads: int, query: Value, key: Value | None, value: Value | None
) -> list[Value]:
    """The query, key and value, as (batch, heads, length, width)."""
    require_shape("query", query, None, None, None)
    if key is None or value is None:
        packed = split_heads(query, heads + 2 * key_heads)
        cuts = slice(heads), slice(heads, heads + key_heads), slice(heads + key_heads, None)
        return [composites.slice_axes(packed, {1: cut}) for cut in cuts]
    query = split_heads(query, heads)
    batch, _, length, width = query.shape
    # A layer that shares another's cache brings no keys of its own.
    require_shape("key", key, batch, 0 if key.shape[1:2] == (0,) else length, key_heads * width)
    require_shape("value", value, *key.shape)
    return [query, split_heads(key, key_heads), split_heads(value, key_heads)]


def _capacity(total: int, past: int, new: int) -> int:
    """The length of the present cache, which either grows or is a buffer of a fixed length."""
    if total == past + new:
        return past + new
    if not new <= total <= past:
        raise ModelError(
            f"total_sequence_length is {total}, but with {new} new keys it must be {past + new}, "
            f"or between {new} and the past's length of {past}"
        )
    return past


def _lengths(last: Value, batch: int, least: int, most: int, label: str) -> Value:
    """Each sequence's length as (batch, 1). One out of range is an error when the graph runs."""
    if prod(last.shape) != batch:
        raise ModelError(f"seqlens_k has shape {list(last.shape)} for a batch of {batch}")
    lengths = apply("add", builder.cast(reshape(last, (batch, 1)), dtypes.int64), 1)
    valid = indexing.between(reshape(lengths, [batch]), least, most + 1)
    own = indexing.marked(arange(batch), valid)
    return indexing.gather_slices(lengths, 1, own, f"{label}, in seqlens_k")


def _spread(new: Value, offsets: Value) -> Value:
    """For each sequence, the new row at each of its offsets, or the nearest one."""
    batch, _, count, _width = new.shape
    if count > 1:
        own = apply("clamp", offsets, 0, size_arrays.from_formulas(count - 1))
        own = apply("add", own, reshape(arange(batch, 0, count), (batch, 1)))
        tokens = indexing.gather_slices(composites.move_axis(new, 1, 2), 2, own)
        new = composites.move_axis(tokens, 2, 1)
    return call("copy", new)  # which costs no pass, and puts the cache in C order


def _updated(pasts: list[Value], news: list[Value], kept: Value, capacity: int) -> list[Value]:
    """In both caches, each sequence has `kept` rows of its past, its new rows, and then zeros."""
    (batch, _, count, _width), length = news[0].shape, pasts[0].shape[2]
    zero = np.zeros((), news[0].dtype)

    def rows(first: int, stop: int, olds: Sequence[Value]) -> list[Value]:
        offsets = apply("subtract", arange(stop - first, first), kept)
        down = reshape(offsets, (batch, 1, stop - first, 1))
        is_old, is_new = (
            apply("less", down, 0),
            apply("less", down, size_arrays.from_formulas(count)),
        )
        rest = [apply("where", is_new, _spread(x, offsets), zero) if count else zero for x in news]
        return [apply("where", is_old, *x) for x in zip(olds, rest, strict=True)] if olds else rest

    parts = [rows(0, length, pasts)] + ([] if capacity == length else [rows(length, capacity, ())])
    return [
        builder.concatenate(each, 2) if each[1:] else each[0] for each in zip(*parts, strict=True)
    ]


class _Scoring(NamedTuple):
    causal: bool
    window: int | None  # how many keys a query sees, its own among them
    options: dict[str, Any]

    def visible(self, places: Value, lengths: Value, keys: int) -> Value:
        """Which keys the queries at these places see, as (batch, 1, queries or 1, keys)."""
        positions, own = arange(keys), builder.index(places, (slice(None), None, ..., None))
        seen = apply("less", positions, reshape(lengths, (lengths.shape[0], 1, 1, 1)))
        if self.causal:
            seen = apply("bitwise_and", seen, apply("less_equal", positions, own))
        if self.window is not None:
            near = apply("greater", positions, apply("subtract", own, self.window))
            seen = apply("bitwise_and", seen, near)
        return seen

    def attend(
        self, inputs: list[Value], places: Value, lengths: Value, bias: Value | None, prompt: bool
    ) -> Value:
        """A first prompt's queries start at key 0, so the op's own limits serve for their mask."""
        in_mask, limits = self, {}
        if prompt:
            in_mask = self._replace(causal=False, window=None)
            limits = {"causal": self.causal, "window": (self.window and self.window - 1, None)}
        mask = in_mask.visible(places, lengths, inputs[1].shape[2])
        return attention(*inputs, mask, bias, **self.options, **limits)[0]

    def attend_with_sink(
        self, inputs: list[Value], places: Value, lengths: Value, bias: Value | None, sink: Value
    ) -> Value:
        """The sink is the score of one more key, which all queries see and whose value is 0."""
        query, key, value = inputs
        keys = key.shape[2]
        mask = self.visible(places, lengths, keys)
        mask = composites.pad(mask, 3, 0, 1, np.ones((), bool))
        outer = (1, query.shape[1], 1) if bias is None else (bias.shape[0], *query.shape[1:3])
        bias = builder.broadcast(
            np.zeros((), query.dtype) if bias is None else bias, (*outer, keys)
        )
        sink = builder.broadcast(composites.along_axis(sink, 1, 4), (*outer, 1))
        key, value = (composites.pad(x, 2, 0, 1) for x in (key, value))
        bias = builder.concatenate([bias, sink], 3)
        return attention(query, key, value, mask, bias, **self.options)[0]


def _refuse_unsupported(node: NodeInfo) -> None:
    for name in "qk_output", "sliding_window_cache", "kv_cache_bit_width":
        node.choice(name, 0)
    for name in "k_quant_type", "v_quant_type":
        node.choice(name, "NONE")
    refuse_inputs(node, k_scale=12, v_scale=13, query_seqlens=16)
    if any(node.used[3:]):
        node.refuse("the output output_qk")
    if has_input(node, 3) and node.dtypes[3] != node.dtypes[0]:
        node.refuse(f"a cache of {node.dtypes[3]} with a query of {node.dtypes[0]}")
    for first in 1, 3, 7, 14:
        if has_input(node, first) != has_input(node, first + 1):
            names = [each[0] for each in _SIGNATURE["inputs"][first : first + 2]]
            node.refuse(f"only one of {' and '.join(names)}")


@operator("com.microsoft.GroupQueryAttention", static_inputs=(6,), signature=_SIGNATURE)
def group_query_attention(node: NodeInfo) -> Converter:
    _refuse_unsupported(node)
    heads, key_heads = node.at_least("num_heads", 1), node.at_least("kv_num_heads", 1)
    rotates, interleaved = node.flag("do_rotary"), node.flag("rotary_interleaved")
    causal, window, label = node.flag("causal"), node.at_least("local_window_size", -1), node.label
    smooth, shared_eps = node.choice("smooth_softmax", -1, 0, 1) == 1, node.get("qk_norm_epsilon")
    epsilons = [node.get(f"{side}_norm_epsilon", shared_eps) for side in "qk"]
    options = {"scale": node.get("scale") or None, "softcap": node.at_least("softcap", 0) or None}
    scoring = _Scoring(causal, None if window < 0 else window, options)
    if key_heads > 0 and heads % key_heads:
        node.refuse(f"num_heads={heads} with kv_num_heads={key_heads}")
    if not window or (window > 0 and not causal):
        node.refuse(f"local_window_size={window} with causal={int(causal)}")
    if rotates and not has_input(node, 7):
        node.refuse("do_rotary without cos_cache and sin_cache")

    def convert(*given: Any) -> list[Value]:
        inputs: list[Any] = [*given, *[None] * (len(_SIGNATURE["inputs"]) - len(given))]
        past_key, past_value, last, stated, cos, sin, positions, bias, sink = inputs[3:12]
        query, key, value = _projections(heads, key_heads, *inputs[:3])
        (batch, _, queries, width), new = query.shape, key.shape[2]
        require_shape("past_key", past_key, batch, key_heads, None, width)
        past = 0 if past_key is None else past_key.shape[2]
        require_shape("past_value", past_value, batch, key_heads, past, width)
        if prod(stated.shape) != 1:
            raise ModelError("total_sequence_length must be one number")
        (total,) = integers(stated)
        require_shape("attention_bias", bias, None, None, queries, total)
        require_shape("head_sink", sink, heads)

        # A first prompt ignores the past, and its shorter sequences are padded on the right.
        capacity, first = _capacity(total, past, new), total == queries
        keys = capacity if bias is None else total
        lengths = _lengths(last, batch, 1 if first else queries, keys, label)
        starts = np.zeros((1, 1), np.int64) if first else apply("subtract", lengths, queries)
        places = counted_from(starts, queries)
        if inputs[14] is not None:
            query, key = (
                call("rms_norm", x, weight, eps=eps)
                for x, weight, eps in zip((query, key), inputs[14:16], epsilons, strict=True)
            )
        if rotates:
            require_shape("position_ids", positions, batch, queries)
            if first and positions is not None:  # ONNX Runtime then reads only the first
                positions = counted_from(builder.index(positions, (0, 0)), queries)
            angles = angles_at(places if positions is None else positions, cos, sin, label)
            query = rotary_embedding(query, *angles, interleaved)
            key = rotary_embedding(key, *angles, interleaved) if new else key

        prompt = first and new > 0
        if prompt or past_key is None:
            present = [composites.pad(call("copy", x), 2, 0, capacity - new) for x in (key, value)]
            keys = new
        else:
            present = _updated(
                [past_key, past_value], [key, value], starts if new else lengths, capacity
            )
        seen = [composites.slice_axes(x, {2: slice(keys)}) for x in present]
        arguments = [query, *seen], places, lengths, bias
        if sink is None and not smooth:
            return [merge_heads(scoring.attend(*arguments, prompt)), *present]
        sink = np.zeros(heads, query.dtype) if sink is None else sink
        return [merge_heads(scoring.attend_with_sink(*arguments, sink)), *present]

    return convert
