"""ONNX Runtime's RotaryEmbedding, which GroupQueryAttention may also apply to its inputs."""

from math import prod

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.operators.signatures import require_shape, signature
from kernelwise.graph.ir import builder, composites, indexing
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply


def table_rows(table: Value, indices: Value, label: str) -> Value:
    """Unlike in Gather, a negative index is an error."""
    indices = builder.cast(indices, dtypes.int64)
    valid = indexing.between(indices, 0, table.shape[0])
    return indexing.gather_slices(table, 1, indexing.marked(indices, valid), label)


def counted_from(first: Value, length: int) -> Value:
    """The positions of a sequence of each of the `first` ones, as (sequences, length)."""
    return apply("add", reshape(first, (prod(first.shape), 1)), composites.arange(length))


def _rotate(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    half, outer = cos.shape[-1], x.shape[:-1]
    pairs = reshape(builder.index(x, (..., slice(2 * half))), (*outer, *((half, 2) if interleaved else (2, half))))
    tail = () if interleaved else (slice(None),)
    cos, sin = (builder.index(each, (..., None, *tail)) for each in (cos, sin))
    signs = np.array([-1, 1] if interleaved else [[-1], [1]], x.dtype)
    partners = builder.index(pairs, (..., slice(None, None, -1), *tail))
    turned = apply("add", apply("multiply", pairs, cos), apply("multiply", partners, apply("multiply", sin, signs)))
    turned = reshape(turned, (*outer, 2 * half))
    if 2 * half == x.shape[-1]:
        return turned
    return builder.concatenate([turned, builder.index(x, (..., slice(2 * half, None)))], -1)


def rotate_heads(
    x: Value, positions: Value, cos: Value, sin: Value, interleaved: bool, label: str
) -> Value:
    """x is (batch, length, heads, width), and the positions are (batch or 1, length)."""
    require_shape("cos_cache", cos, None, None)
    require_shape("sin_cache", sin, *cos.shape)
    if not 0 < 2 * cos.shape[1] <= x.shape[3]:
        raise ModelError(f"cos_cache has {cos.shape[1]} angles for heads of {x.shape[3]}")
    cos, sin = (
        builder.index(table_rows(each, positions, f"{label}, in its positions"), (..., None, slice(None)))
        for each in (cos, sin)
    )
    return _rotate(x, cos, sin, interleaved)


def split_heads(name: str, x: Value, heads: int) -> Value:
    """From (batch, length, hidden) to (batch, length, heads, width)."""
    require_shape(name, x, None, None, None)
    if x.shape[2] % heads:
        raise ModelError(f"{name} has {x.shape[2]} channels, which {heads} heads do not divide")
    return reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def swap_heads(x: Value) -> Value:
    """Between (batch, length, heads, width) and (batch, heads, length, width), either way."""
    return builder.transpose(x, (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    return reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))


@operator(
    "com.microsoft.RotaryEmbedding",
    signature=signature(
        "input position_ids:int64 cos_cache sin_cache",
        "output",
        dict.fromkeys(("interleaved", "num_heads", "rotary_embedding_dim", "is_packed_batching"), 0)
        | {"scale": 1.0},
    ),
)
def rotary_embedding(node: NodeInfo) -> Converter:
    heads, turned = node.at_least("num_heads", 0), node.at_least("rotary_embedding_dim", 0)
    interleaved, label = node.flag("interleaved"), node.label
    node.choice("scale", 1.0)
    node.choice("is_packed_batching", 0)
    if turned and not heads:
        node.refuse("rotary_embedding_dim without num_heads")

    def convert(x: Value, positions: Value, cos: Value, sin: Value) -> Value:
        require_shape("cos_cache", cos, None, None)
        has_heads, covered = len(x.shape) == 4, 2 * cos.shape[1]
        if has_heads:
            x = swap_heads(x)
        else:
            require_shape("input", x, None, None, None)
            x = split_heads("input", x, heads or max(1, x.shape[2] // max(1, covered)))
        batch, length, _, width = x.shape
        if covered != (turned or width):
            raise ModelError(f"cos_cache has {cos.shape[1]} angles to turn {turned or width} channels")
        if positions.shape in ((), (1,)):
            positions = counted_from(positions, length)
        else:
            require_shape("position_ids", positions, batch, length)
        y = rotate_heads(x, positions, cos, sin, interleaved, label)
        return swap_heads(y) if has_heads else merge_heads(y)

    return convert
