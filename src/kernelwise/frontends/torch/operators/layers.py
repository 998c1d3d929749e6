"""Products, convolutions, pooling, norms and attention. Each stays one op."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.frontends.torch.operators.declare import (
    Types,
    as_dtype,
    axis_of,
    operator,
    require,
    row,
    with_axis,
)
from kernelwise.graph.ir import attention, builder
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import along_axis, call, widen


def _widened(*operands: Value | None, like: Value) -> list[Value | None]:
    dtype = dtypes.working_dtype(like.dtype)
    return [None if x is None else as_dtype(x, dtype) for x in operands]


def _product(a: Value, b: Value, bias: Value | None = None) -> Value:
    """ATen spells `linear` as a product with the weight's transpose, which this undoes."""
    is_weight = isinstance(b, np.ndarray) and b.ndim == 2 and not b.flags.c_contiguous
    if bias is None and not (is_weight and dtypes.is_float(b.dtype)):
        return call("matmul", a, b)
    return call("linear", a, builder.transpose(b, [1, 0]), bias)


@operator("mm bmm")
def matmul(types: Types, a: Value, b: Value) -> Value:
    return _product(a, b)


@operator("addmm baddbmm")
def add_product(
    types: Types, c: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1
) -> Value:
    if alpha == beta == 1 and c.shape == b.shape[1:] == b.shape[-1:] and dtypes.is_float(c.dtype):
        return _product(a, b, c)
    product = _product(widen(a), widen(b))
    product = product if alpha == 1 else row("multiply", product, alpha)
    addend = widen(c) if beta == 1 else row("multiply", widen(c), beta)
    return row("add", product, addend) if beta else product


def _each(numbers: Sequence[int] | int, rank: int) -> tuple[int, ...]:
    listed = (numbers,) if isinstance(numbers, int) else (*numbers,)
    return listed * rank if len(listed) == 1 else listed


@operator("convolution")
def convolution(
    types: Types,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    lists = {"stride": stride, "padding": padding, "dilation": dilation}
    lists |= {"output_padding": output_padding} if transposed else {}
    options = {name: _each(numbers, len(x.shape) - 2) for name, numbers in lists.items()}
    return call(
        "conv_transpose" if transposed else "conv", x, weight, bias, groups=groups, **options
    )


def _pool(
    op: str, rank: int, x: Value, size: Any, stride: Any, padding: Any, **options: Any
) -> Value:
    if len(x.shape) == rank + 1:
        return builder.index(
            _pool(op, rank, builder.index(x, None), size, stride, padding, **options), 0
        )
    lists = {"size": size, "stride": stride or size, "padding": padding}
    return call(op, x, **{name: _each(n, rank) for name, n in lists.items()}, **options)


def _max_pool(
    rank: int,
    types: Types,
    x: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Value | None]:
    options = {"dilation": _each(dilation, rank), "ceil_mode": ceil_mode}
    return [_pool("max_pool", rank, x, kernel_size, stride, padding, **options), None]


def _average_pool(
    rank: int,
    types: Types,
    x: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(divisor_override is None and dtypes.is_float(x.dtype), "it has a divisor of its own")
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _pool("avg_pool", rank, x, kernel_size, stride, padding, **options)


@operator("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(types: Types, x: Value, output_size: Sequence[int]) -> Value:
    pairs = [*zip(x.shape[-len(output_size) :], output_size, strict=True)]
    require(all(n % out == 0 for n, out in pairs), "its windows differ in size")
    return _average_pool(len(pairs), types, x, [int(n // out) for n, out in pairs])


for _rank in 2, 3:
    operator(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    operator(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@operator("grid_sampler_2d grid_sampler_3d")
def grid_sample(
    types: Types, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    options = {"mode": modes[mode], "padding": paddings[padding], "align_corners": align_corners}
    require(x.dtype.itemsize >= 4, "PyTorch rounds its positions to a narrow float")
    return call("grid_sample", x, grid, **options)


@operator("_native_batch_norm_legit_no_training")
def batch_norm(
    types: Types,
    x: Value,
    weight: Any,
    bias: Any,
    mean: Value,
    var: Value,
    momentum: float,
    eps: float,
) -> list[Value | None]:
    given = _widened(x, mean, var, weight, bias, like=x)
    return [call("batch_norm", *given, eps=eps), None, None]


@operator("native_layer_norm")
def layer_norm(
    types: Types, x: Value, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> list[Value | None]:
    axes = tuple(range(-len(normalized_shape), 0))
    given = _widened(x, weight, bias, like=x)
    return [call("layer_norm", *given, axis=axes if axes[1:] else -1, eps=eps), None, None]


@operator("native_group_norm")
def group_norm(
    types: Types, x: Value, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float
) -> list[Value | None]:
    groups = reshape(widen(x), (x.shape[0], group, prod(x.shape[1:]) // group))
    result = reshape(call("layer_norm", groups, eps=eps), x.shape)
    for name, each in zip(("multiply", "add"), _widened(weight, bias, like=x), strict=True):
        result = result if each is None else row(name, result, along_axis(each, 1, len(x.shape)))
    return [result, None, None]


def _softmax(op: str, types: Types, x: Value, dim: int, half_to_float: bool) -> Value:
    return reshape(call(op, widen(with_axis(x)), axis=axis_of(dim, x)), x.shape)


operator("_softmax")(partial(_softmax, "softmax"))
operator("_log_softmax")(partial(_softmax, "log_softmax"))


@operator("_scaled_dot_product_flash_attention_for_cpu")
def scaled_dot_product_attention(
    types: Types,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value | None]:
    require(not dropout_p, "it has dropout")
    given = _widened(query, key, value, attn_mask, like=query)
    return [attention.attention(*given, causal=is_causal, scale=scale)[0], None]
