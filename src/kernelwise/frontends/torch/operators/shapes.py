"""Views, joins and new tensors. A graph's values have no strides, so a copy is the value itself."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import ceil
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import always_equal, is_symbolic, maximum
from kernelwise.frontends.torch.operators.declare import (
    Types,
    as_dtype,
    axes_of,
    axis_of,
    operator,
    require,
    row,
)
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value, broadcast, reshape
from kernelwise.graph.ir.composites import replace_axis, slice_axes

_TO_THE_END = 2**62  # ATen spells a slice without an end as one to the largest int64.


@operator("alias detach clone lift_fresh_copy")
def same(types: Types, x: Value, **placement: Any) -> Value:
    return x


@operator("view _unsafe_view")
def view(types: Types, x: Value, size: Sequence[int]) -> Value:
    return reshape(x, size)


@operator("expand")
def expand(types: Types, x: Value, size: Sequence[int], *, implicit: bool = False) -> Value:
    old = (1,) * (len(size) - len(x.shape)) + x.shape
    return broadcast(x, [a if always_equal(b, -1) else b for a, b in zip(old, size, strict=True)])


@operator("permute")
def permute(types: Types, x: Value, dims: Sequence[int]) -> Value:
    return builder.transpose(x, [axis_of(dim, x) for dim in dims])


@operator("transpose.int t")
def transpose(types: Types, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    a, b = axis_of(dim0, x), axis_of(dim1, x)
    return builder.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(len(x.shape))])


@operator("squeeze squeeze.dim squeeze.dims")
def squeeze(types: Types, x: Value, dim: Any = None) -> Value:
    axes = () if dim == [] else axes_of(dim, x)
    return reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes or n != 1])


@operator("unsqueeze")
def unsqueeze(types: Types, x: Value, dim: int) -> Value:
    axis = dim % (len(x.shape) + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _slice(start: int | None, end: int | None, step: int) -> slice:
    is_open = end is None or (not is_symbolic(end) and end >= _TO_THE_END)
    return slice(start, None if is_open else end, step)


@operator("slice.Tensor")
def slice_of(
    types: Types, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    return slice_axes(x, {axis_of(dim, x): _slice(start, end, step)})


@operator("select.int")
def select(types: Types, x: Value, dim: int, index: int) -> Value:
    return builder.index(x, (*[slice(None)] * axis_of(dim, x), index))


@operator("split_with_sizes")
def split(types: Types, x: Value, split_sizes: Sequence[int], dim: int = 0) -> list[Value]:
    ends = [*accumulate(split_sizes)]
    return [slice_of(types, x, dim, end - n, end) for end, n in zip(ends, split_sizes, strict=True)]


@operator("flip")
def flip(types: Types, x: Value, dims: Sequence[int]) -> Value:
    return slice_axes(x, dict.fromkeys(axes_of(dims, x) if dims else (), slice(None, None, -1)))


@operator("cat")
def cat(types: Types, tensors: Sequence[Value], dim: int = 0) -> Value:
    """An empty vector may be joined to tensors of any rank."""
    parts = [x for x in tensors if len(x.shape) != 1 or not always_equal(x.shape[0], 0)]
    if len(parts) == 1:
        return parts[0]
    return builder.concatenate(
        [as_dtype(x, types.result) for x in parts or tensors], dim if parts else 0
    )


@operator("roll")
def roll(types: Types, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return reshape(roll(types, reshape(x, [-1]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut, part = -shift % (x.shape[dim] or 1), partial(slice_of, types, x, dim)
        x = builder.concatenate([part(cut), part(0, cut)], dim)
    return x


@operator("repeat")
def repeat(types: Types, x: Value, repeats: Sequence[int]) -> Value:
    pairs = [*zip(repeats, (1,) * (len(repeats) - len(x.shape)) + x.shape, strict=True)]
    spaced = reshape(x, [extent for _, n in pairs for extent in (1, n)])
    spread = broadcast(spaced, [extent for pair in pairs for extent in pair])
    return reshape(spread, [count * n for count, n in pairs])


@operator("constant_pad_nd")
def pad(types: Types, x: Value, pad: Sequence[int], value: Any = 0) -> Value:
    fill, last = as_dtype(value, x.dtype), len(x.shape) - 1
    widths = {last - n: pair for n, pair in enumerate(zip(pad[::2], pad[1::2], strict=True))}
    if is_symbolic(*pad):
        return composites.pad_any_widths(x, widths, fill)
    for axis, (before, after) in widths.items():
        x = composites.pad(x, axis, max(0, before), max(0, after), fill)
        x = slice_axes(x, {axis: slice(max(0, -before), after if after < 0 else None)})
    return x


@operator("slice_scatter")
def slice_scatter(
    types: Types,
    x: Value,
    src: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Value:
    axis, before = axis_of(dim, x), slice_of(types, x, dim, 0, start or 0)
    first, count, src = before.shape[axis], src.shape[axis], as_dtype(src, x.dtype)
    if step != 1:
        positions = composites.arange(count, first, step)
        return composites.call("scatter", x, positions, src, axis=axis)
    parts = before, src, slice_of(types, x, dim, first + count)
    return builder.concatenate(
        [y for y in parts if not always_equal(y.shape[axis], 0)] or [x], axis
    )


@operator("select_scatter")
def select_scatter(types: Types, x: Value, src: Value, dim: int, index: int) -> Value:
    part = reshape(src, replace_axis(x.shape, axis_of(dim, x), 1))
    return slice_scatter(types, x, part, dim, index)


@operator("full")
def full(types: Types, size: Sequence[int], fill_value: Any, **placement: Any) -> Value:
    return broadcast(as_dtype(fill_value, types.result), size)


@operator("full_like fill.Scalar")
def full_like(types: Types, x: Value, fill_value: Any, **placement: Any) -> Value:
    return full(types, x.shape, fill_value)


@operator("scalar_tensor")
def scalar_tensor(types: Types, s: Any, **placement: Any) -> Value:
    return full(types, (), s)


@operator("empty.memory_format")
def empty(types: Types, size: Sequence[int], **placement: Any) -> Value:
    return full(types, size, 0)


@operator("empty_permuted empty_strided")
def empty_with_layout(types: Types, size: Sequence[int], layout: Any, **placement: Any) -> Value:
    return full(types, size, 0)


@operator("arange.start_step")
def arange(types: Types, start: Any, end: Any, step: Any = 1, **placement: Any) -> Value:
    if not any(isinstance(n, float) for n in (start, end, step)):
        return composites.arange(maximum(0, ceil_div(end - start, step)), start, step)
    require(dtypes.is_float(types.result), "it counts integers by floats")
    positions = np.arange(ceil((end - start) / step), dtype=np.float64)
    return row("add", row("multiply", positions, step), start)
