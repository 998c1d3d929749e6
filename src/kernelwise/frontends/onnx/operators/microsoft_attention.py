"""ONNX Runtime's Attention and MultiHeadAttention.

Their masks hide nothing outright: `mask_filter_value` is added to the scores of masked keys.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.operators.signatures import (
    has_input,
    refuse_inputs,
    require_shape,
    signature,
)
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.attention import attention, merge_heads, split_heads
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply, call, split
from kernelwise.graph.ir.size_arrays import from_formulas

ATTRIBUTES = {"num_heads": int, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}


def _kept_keys(mask: Value, batch: int, queries: int, keys: int) -> Value:
    """A mask in any of its forms, as bools that broadcast to (batch, heads, queries, keys)."""
    if len(mask.shape) == 3:
        require_shape("the mask", mask, batch, queries, keys)
        return apply("greater", reshape(mask, (batch, 1, queries, keys)), 0)
    if len(mask.shape) == 2:
        require_shape("the mask", mask, batch, keys)
        return apply("greater", reshape(mask, (batch, 1, 1, keys)), 0)
    # The third form follows the ends with offsets that only GPU kernels read.
    if mask.shape not in ((batch,), (2 * batch,), (3 * batch + 2,)):
        raise ModelError(
            f"a mask of shape {list(mask.shape)} is not supported for a batch of {batch}"
        )

    def bounds(first: int) -> Value:
        part = builder.index(mask, slice(first, first + batch))
        return reshape(builder.cast(part, dtypes.int64), (batch, 1, 1, 1))

    positions = composites.arange(keys)
    kept = apply("less", positions, bounds(0))
    if mask.shape != (2 * batch,):
        return kept
    return apply("bitwise_and", kept, apply("greater_equal", positions, bounds(batch)))


def _later_keys(queries: int, past: int, new: int, dtype: np.dtype) -> Value:
    """The float mask of `unidirectional`. The last query sees all keys, however many are new."""
    own = reshape(composites.arange(queries, past), (queries, 1))
    is_last = apply("equal", own, from_formulas(past + queries - 1))
    seen = apply("bitwise_or", apply("less_equal", composites.arange(past + new), own), is_last)
    return apply("where", seen, np.zeros((), dtype), float(np.finfo(dtype).min))


class _Scoring(NamedTuple):
    heads: int
    scale: float | None
    filter_value: float
    unidirectional: bool

    @staticmethod
    def read(node: NodeInfo) -> _Scoring:
        heads, scale = node.at_least("num_heads", 1), node.get("scale") or None
        return _Scoring(heads, scale, node.get("mask_filter_value"), node.flag("unidirectional"))

    def arguments(
        self, query: Value, past: int, new: int, mask: Value | None, bias: Value | None
    ) -> tuple[Value | None, dict[str, Any]]:
        """The float mask and the options of `fused_attention`, for so many past and new keys."""
        batch, _, queries, _ = query.shape
        require_shape("attention_bias", bias, None, None, queries, past + new)
        if mask is not None:
            kept, zero = _kept_keys(mask, batch, queries, past + new), np.zeros((), query.dtype)
            mask = apply("where", kept, zero, self.filter_value)
        causal = self.unidirectional and queries > 1
        if causal and new != queries:  # the op cannot let only the last query see all keys
            later = _later_keys(queries, past, new, query.dtype)
            mask, causal = later if mask is None else apply("add", mask, later), False
        return mask, {
            "scale": self.scale,
            "causal": causal,
            "first_position": past if causal else 0,
        }


@operator(
    "com.microsoft.Attention",
    signature=signature(
        "input weights bias? mask_index:int32? past? attention_bias? past_sequence_length:int32?",
        "output present?",
        ATTRIBUTES
        | dict.fromkeys(("do_rotary", "rotary_embedding_dim", "past_present_share_buffer"), 0)
        | {"qkv_hidden_sizes": list[int]},
        ["num_heads"],
    ),
)
def projected_attention(node: NodeInfo) -> Converter:
    scoring, listed = _Scoring.read(node), node.at_least("qkv_hidden_sizes", 1)
    gives_present = any(node.used[1:])
    for name in "do_rotary", "rotary_embedding_dim", "past_present_share_buffer":
        node.choice(name, 0)
    refuse_inputs(node, past_sequence_length=6)
    if listed and (len(listed) != 3 or listed[0] != listed[1]):
        node.refuse(f"qkv_hidden_sizes={listed}")

    def convert(
        x: Value,
        weights: Value,
        bias: Value | None = None,
        mask: Value | None = None,
        past: Value | None = None,
        score_bias: Value | None = None,
        *_: None,
    ) -> list[Value]:
        require_shape("input", x, None, None, None)
        require_shape("weights", weights, x.shape[2], None)
        (batch, length, _width), sizes = x.shape, listed or [weights.shape[1] // 3] * 3
        require_shape("weights", weights, None, sum(sizes))
        require_shape("bias", bias, sum(sizes))
        projected = call("matmul", x, weights)
        projected = projected if bias is None else apply("add", projected, bias)
        query, key, value = (split_heads(x, scoring.heads) for x in split(projected, 2, sizes))
        require_shape("past", past, 2, batch, scoring.heads, None, key.shape[3])
        before, later = 0 if past is None else past.shape[3], []
        if past is not None or gives_present:
            if sizes[1] != sizes[2]:
                raise ModelError("with a past or a present, keys and values must have one width")
            # One array holds both caches, so it is joined here and read in place.
            both = builder.index(projected, (..., slice(sizes[0], None)))
            both = reshape(both, (batch, length, 2, scoring.heads, key.shape[3]))
            present = call("copy", builder.transpose(both, (2, 0, 3, 1, 4)))
            later = [present if past is None else builder.concatenate([past, present], 3)]
            key, value = (builder.index(later[0], n) for n in (0, 1))
        if mask is not None and mask.shape in ((1, 1), (batch, 1)):
            mask = None  # ONNX Runtime's sign for no mask
        mask, options = scoring.arguments(query, before, length, mask, score_bias)
        (result,) = attention(query, key, value, mask, score_bias, **options)
        return [merge_heads(result), *later]

    return convert


def _unpacked(name: str, x: Value, heads: int, count: int) -> list[Value]:
    require_shape(name, x, None, None, heads, count, None)
    return [builder.index(builder.transpose(x, (3, 0, 2, 1, 4)), n) for n in range(count)]


def _projections(
    heads: int, query: Value, key: Value | None, value: Value | None, bias: Value | None
) -> list[Value]:
    """The query, key and value of MultiHeadAttention, as (batch, heads, length, width)."""

    def as_heads(name: str, x: Value) -> Value:
        require_shape(name, x, query.shape[0], None, None)
        return split_heads(x, heads)

    cached = key is not None and len(key.shape) == 4
    if not query.shape:
        raise ModelError("query has no axes")
    if key is None:
        parts = _unpacked("a query with no key", query, heads, 3)
    elif value is None:
        parts = [as_heads("query", query), *_unpacked("a key with no value", key, heads, 2)]
    elif cached:
        parts = [as_heads("query", query), key, value]
    else:
        parts = [as_heads("query", query), as_heads("key", key), as_heads("value", value)]
    for name, x in zip(("key", "value"), parts[1:], strict=True):
        require_shape(f"{name}, as heads,", x, query.shape[0], heads, None, None)
    if bias is not None:
        sizes = [heads * x.shape[3] for x in parts]
        require_shape("bias", bias, sum(sizes))
        # Keys and values that come from a cache have had their bias added.
        for n, term in enumerate(split(bias, 0, sizes)[: 1 if cached else 3]):
            parts[n] = apply("add", parts[n], reshape(term, (heads, 1, parts[n].shape[3])))
    return parts


def _scores(query: Value, key: Value, terms: list[Value | None], options: dict[str, Any]) -> Value:
    """The scores before the softmax, as ONNX Runtime gives them."""
    scores = call("matmul", query, builder.transpose(key, (0, 1, 3, 2)))
    scores = apply("multiply", scores, options["scale"] or int(query.shape[3]) ** -0.5)
    if options["causal"]:
        queries = query.shape[2]
        terms = [*terms, _later_keys(queries, options["first_position"], queries, query.dtype)]
    for term in terms:
        scores = scores if term is None else apply("add", scores, term)
    return scores


@operator(
    "com.microsoft.MultiHeadAttention",
    signature=signature(
        "query key? value? bias? key_padding_mask:int32? attention_bias? past_key? past_value? "
        "past_sequence_length:int32? cache_indirection:int32?",
        "output present_key? present_value? qk?",
        ATTRIBUTES,
        ["num_heads"],
    ),
)
def multi_head_attention(node: NodeInfo) -> Converter:
    scoring, gives_scores = _Scoring.read(node), any(node.used[3:])
    refuse_inputs(node, past_sequence_length=8, cache_indirection=9)
    if has_input(node, 6) != has_input(node, 7):
        node.refuse("only one of past_key and past_value")
    if has_input(node, 2) and not has_input(node, 1):
        node.refuse("a value without a key")

    def convert(
        given: Value,
        key: Value | None = None,
        value: Value | None = None,
        bias: Value | None = None,
        mask: Value | None = None,
        score_bias: Value | None = None,
        past_key: Value | None = None,
        past_value: Value | None = None,
        *_: None,
    ) -> list[Value]:
        query, key, value = _projections(scoring.heads, given, key, value, bias)
        require_shape("past_key", past_key, *key.shape[:2], None, key.shape[3])
        before = 0 if past_key is None else past_key.shape[2]
        mask, options = scoring.arguments(query, before, key.shape[2], mask, score_bias)
        result, *present = attention(
            query, key, value, mask, score_bias, past_key, past_value, **options
        )
        present = present or [call("copy", key), call("copy", value)]
        scores = [_scores(query, present[0], [mask, score_bias], options)] if gives_scores else []
        return [merge_heads(result), *present, *scores]

    return convert
