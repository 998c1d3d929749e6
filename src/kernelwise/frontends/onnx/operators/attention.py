"""Attention and RotaryEmbedding."""

from functools import reduce
from math import inf, prod
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.protos import TensorProto
from kernelwise.graph.ir import builder, composites, indexing
from kernelwise.graph.ir.attention import attention, merge_heads, rotary_embedding, split_heads
from kernelwise.graph.ir.builder import Value, cast, reshape
from kernelwise.graph.ir.composites import apply, call

_PRECISIONS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16
_CAPPED, _MASKED, _WEIGHTS = 1, 2, 3  # the values of qk_matmul_output_mode

Window = tuple[int | None, int | None]


def _as_heads(x: Value, heads: int | None, attribute: str) -> Value:
    if len(x.shape) == 3 and heads:
        return split_heads(x, heads)
    if len(x.shape) != 4:
        raise ModelError(
            f"an input of shape {x.shape} must have four axes, or three and {attribute}"
        )
    if heads and heads != x.shape[1]:
        raise ModelError(f"{attribute} is {heads} but an input has shape {x.shape}")
    return x


def _within(window: Window, positions: Value, keys: int) -> list[Value]:
    """For each end of the window, whether queries at these positions see each key."""
    ahead, (left, right) = apply("subtract", composites.arange(keys), positions), window
    tests = [] if left is None else [apply("greater_equal", ahead, -left)]
    return tests if right is None else [*tests, apply("less_equal", ahead, right)]


def _all_of(tests: list[Value]) -> Value | None:
    return reduce(lambda a, b: apply("bitwise_and", a, b), tests) if tests else None


def _spelt_out(
    mode: int, query: Value, key: Value, keeps: Value | None, bias: Value | None, **options: Any
) -> Value:
    """The scores or the weights, which the kernel never stores."""
    key = composites.repeat(key, {1: query.shape[1] // key.shape[1]})
    scale = options["scale"] or int(query.shape[-1]) ** -0.5
    scores = apply("multiply", call("matmul", query, builder.transpose(key, (0, 1, 3, 2))), scale)
    if mode >= _CAPPED and (cap := options["softcap"]):
        scores = apply("multiply", apply("tanh", apply("divide", scores, cap)), cap)
    if mode >= _MASKED:
        scores = scores if bias is None else apply("add", scores, bias)
        scores = scores if keeps is None else apply("where", keeps, scores, -inf)
    if mode < _WEIGHTS:
        return scores
    is_empty = apply("equal", call("max", scores, axis=-1, keepdims=True), -inf)
    return apply("where", is_empty, 0.0, call("softmax", scores, axis=-1))


@operator("Attention")
def attention_operator(node: NodeInfo) -> Converter:
    query_heads, key_heads = (node.at_least(name, 1) for name in ("q_num_heads", "kv_num_heads"))
    options = {"scale": node.get("scale"), "softcap": node.at_least("softcap", 0) or None}
    if options["scale"] is not None and not 0 < options["scale"] < inf:
        node.refuse(f"scale={options['scale']}")  # ONNX takes its square root
    sizes = (node.at_least(f"{side}_window_size", -1) for side in ("left", "right"))
    left, right = (None if n in (None, -1) else n for n in sizes)
    window = left, 0 if node.flag("is_causal") else right
    precise = node.choice("softmax_precision", *_PRECISIONS) == TensorProto.DOUBLE
    mode, shows_scores = node.choice("qk_matmul_output_mode", 0, 1, 2, 3), any(node.used[3:])
    pads_one_column = node.version >= 24  # before that, such a mask broadcasts

    def convert(
        query: Value,
        key: Value,
        value: Value,
        mask: Value | None = None,
        past_key: Value | None = None,
        past_value: Value | None = None,
        lengths: Value | None = None,
    ) -> list[Value]:
        if not len(query.shape) == len(key.shape) == len(value.shape):
            raise ModelError("its first three inputs must have equally many axes")
        if past_key is not None and (lengths is not None or len(past_key.shape) != 4):
            raise ModelError("past_key must have four axes, and cannot go with nonpad_kv_seqlen")
        merges, query = len(query.shape) == 3, _as_heads(query, query_heads, "q_num_heads")
        key, value = (_as_heads(x, key_heads, "kv_num_heads") for x in (key, value))
        query = cast(query, dtypes.float64) if precise else query
        queries, past = query.shape[2], 0 if past_key is None else past_key.shape[2]
        keys, tests, bias = past + key.shape[2], [], None
        if mask is not None:
            if mask.dtype != dtypes.boolean and not dtypes.is_float(mask.dtype):
                mask = cast(mask, query.dtype)
            given = mask.shape[-1] if mask.shape else keys
            if given != keys and given < keys and (pads_one_column or given != 1):
                hidden = np.array(False if mask.dtype == dtypes.boolean else -inf, mask.dtype)
                mask = composites.pad(mask, len(mask.shape) - 1, 0, keys - given, hidden)
            tests, bias = ([mask], None) if mask.dtype == dtypes.boolean else ([], mask)

        # With a length for each sequence, each has its own window, which only a mask can give.
        band, positions = window, reshape(composites.arange(queries, past), (queries, 1))
        if lengths is not None:
            ends = reshape(lengths, (prod(lengths.shape), 1, 1, 1))
            positions = apply("add", positions, apply("subtract", ends, queries))
            tests += [
                apply("less", composites.arange(keys), ends),
                *_within(window, positions, keys),
            ]
            band = None, None
        operands = query, key, value, _all_of(tests), bias, past_key, past_value
        result, *caches = attention(*operands, first_position=past, window=band, **options)
        results = [merge_heads(result) if merges else result, *(caches or [key, value])]
        if shows_scores:
            keeps = _all_of(tests + _within(band, positions, keys))
            results.append(_spelt_out(mode, query, results[1], keeps, bias, **options))
        return results

    return convert


@operator("RotaryEmbedding")
def rotary_operator(node: NodeInfo) -> Converter:
    heads, rotated = node.at_least("num_heads", 0), node.at_least("rotary_embedding_dim", 0)
    interleaved, label = node.flag("interleaved"), node.label

    def convert(x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
        split = _as_heads(x, heads, "num_heads")
        rank, pairs = 3 if positions is None else 2, (rotated or split.shape[-1]) // 2
        if positions is not None and len(positions.shape) != 2:
            raise ModelError(f"position_ids has shape {positions.shape} but must have two axes")

        def angles(table: Value) -> Value:
            if len(table.shape) != rank or table.shape[-1] != pairs:
                raise ModelError(
                    f"a cache of shape {table.shape} must have {rank} axes and {pairs} columns"
                )
            outer = table.shape[:2] if positions is None else positions.shape
            if positions is not None:
                rows = indexing.checked(reshape(positions, [prod(outer)]), table.shape[0])
                table = call("gather", table, rows, axis=0, label=label)
            return reshape(table, (outer[0], 1, outer[1], pairs))

        result = rotary_embedding(split, angles(cos), angles(sin), interleaved)
        return merge_heads(result) if len(x.shape) == 3 else result

    return convert
