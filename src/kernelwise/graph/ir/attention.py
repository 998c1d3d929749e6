"""Attention and rotary embeddings for graphs. Heads are (..., heads, length, width)."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernelwise.core.errors import ShapeError
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply


def _swap_heads_and_length(x: Value) -> Value:
    return composites.move_axis(x, len(x.shape) - 3, len(x.shape) - 2)


def split_heads(x: Value, heads: int) -> Value:
    """A view of (..., length, heads * width) as heads."""
    if x.shape[-1] % heads:
        raise ShapeError(f"the last axis of shape {x.shape} does not divide into {heads} heads")
    return _swap_heads_and_length(reshape(x, (*x.shape[:-1], heads, x.shape[-1] // heads)))


def merge_heads(x: Value) -> Value:
    """The inverse of `split_heads`. It copies nothing if x is the result of `attention`."""
    *batch, heads, length, width = x.shape
    return reshape(_swap_heads_and_length(x), (*batch, length, heads * width))


def attention(*operands: Value | None, **options: Any) -> list[Value]:
    """The results of `fused_attention` for these arguments, with the first viewed as heads."""
    result, *caches = composites.call_all("fused_attention", *operands, **options)
    return [_swap_heads_and_length(result), *caches]


def rotary_embedding(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Rotate pairs of the last axis's elements. Those beyond twice the angles' number are kept.

    The angles broadcast against the other axes. A pair is two neighbours if it is `interleaved`,
    and otherwise has an element in each half. The rotation is one elementwise pass.
    """
    *outer, width = x.shape
    pairs = cos.shape[-1]
    if sin.shape != cos.shape or 2 * pairs > width:
        raise ShapeError(
            f"cos (shape {cos.shape}) and sin (shape {sin.shape}) cannot rotate shape {x.shape}"
        )

    def paired(value: Value, members: int) -> Value:
        return reshape(
            value, (*value.shape[:-1], *((pairs, members) if interleaved else (members, pairs)))
        )

    rotated = paired(builder.index(x, (..., slice(2 * pairs))), 2)
    partners = composites.slice_axes(rotated, {len(outer) + interleaved: slice(None, None, -1)})
    signs = np.array([-1, 1], sin.dtype).reshape((2,) if interleaved else (2, 1))
    crossed = apply("multiply", partners, apply("multiply", paired(sin, 1), signs))
    result = apply("add", apply("multiply", rotated, paired(cos, 1)), crossed)
    if result.shape != rotated.shape:
        raise ShapeError(f"cos and sin (shape {cos.shape}) do not broadcast to shape {x.shape}")
    result = reshape(result, (*outer, 2 * pairs))
    if 2 * pairs == width:
        return result
    return builder.concatenate([result, builder.index(x, (..., slice(2 * pairs, None)))], -1)
