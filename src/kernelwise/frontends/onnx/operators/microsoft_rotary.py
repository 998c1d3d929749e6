"""ONNX Runtime's RotaryEmbedding, which GroupQueryAttention may also apply to its inputs."""

from collections.abc import Sequence
from math import prod

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.operators.signatures import require_shape, signature
from kernelwise.graph.ir import builder, composites, indexing
from kernelwise.graph.ir.attention import merge_heads, rotary_embedding, split_heads
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply, call


def table_rows(tables: Sequence[Value], indices: Value, label: str) -> list[Value]:
    """The same rows of equally long tables. Unlike in Gather, a negative index is an error."""
    rows = builder.cast(reshape(indices, [prod(indices.shape)]), dtypes.int64)
    rows = indexing.marked(rows, indexing.between(rows, 0, tables[0].shape[0]))
    return [
        reshape(call("gather", x, rows, label=label), (*indices.shape, *x.shape[1:]))
        for x in tables
    ]


def counted_from(first: Value, length: int) -> Value:
    """The positions of a sequence of each of the `first` ones, as (sequences, length)."""
    first = reshape(first, (prod(first.shape), 1))
    return first if length == 1 else apply("add", first, composites.arange(length))


def angles_at(positions: Value, cos: Value, sin: Value, label: str) -> tuple[Value, Value]:
    """The caches' rows for positions of (batch or 1, length), with an axis for the heads."""
    require_shape("cos_cache", cos, None, None)
    require_shape("sin_cache", sin, *cos.shape)
    rows = builder.index(positions, (slice(None), None))
    cos, sin = table_rows([cos, sin], rows, f"{label}, in its positions")
    return cos, sin


@operator(
    "com.microsoft.RotaryEmbedding",
    signature=signature(
        "input position_ids:int64 cos_cache sin_cache",
        "output",
        dict.fromkeys(("interleaved", "num_heads", "rotary_embedding_dim", "is_packed_batching"), 0)
        | {"scale": 1.0},
    ),
)
def rotary_operator(node: NodeInfo) -> Converter:
    heads, turned = node.at_least("num_heads", 0), node.at_least("rotary_embedding_dim", 0)
    interleaved, label = node.flag("interleaved"), node.label
    node.choice("scale", 1.0)
    node.choice("is_packed_batching", 0)
    if turned and not heads:
        node.refuse("rotary_embedding_dim without num_heads")

    def convert(x: Value, positions: Value, cos: Value, sin: Value) -> Value:
        require_shape("cos_cache", cos, None, None)
        has_heads, covered = len(x.shape) == 4, 2 * cos.shape[1]
        if not has_heads:
            require_shape("input", x, None, None, None)
            x = split_heads(x, heads or max(1, x.shape[2] // max(1, covered)))
        batch, _, length, width = x.shape
        if covered != (turned or width):
            raise ModelError(
                f"cos_cache has {cos.shape[1]} angles to turn {turned or width} channels"
            )
        if positions.shape in ((), (1,)):
            positions = counted_from(positions, length)
        else:
            require_shape("position_ids", positions, batch, length)
        y = rotary_embedding(x, *angles_at(positions, cos, sin, label), interleaved)
        return y if has_heads else merge_heads(y)

    return convert
