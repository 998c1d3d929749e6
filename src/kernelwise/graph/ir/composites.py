"""Operations that are written in terms of the builder's, and need no node of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.arrays.sizes import Size, is_symbolic, maximum
from kernelwise.graph.ir import builder, constants, limits, size_arrays
from kernelwise.graph.ir.builder import Value, broadcast, reshape
from kernelwise.graph.ir.nodes import Node
from kernelwise.ops import numpy_forms
from kernelwise.ops.catalogue import OPS

_SPARE_PADDING = 2  # the least extent that needs no program of its own


def fixed_number(value: Value) -> Any:
    """The one element of a constant that is the same for every input shape, else None."""
    if isinstance(value, np.ndarray) and value.size == 1 and constants.is_frozen(value):
        return value.flat[0]
    return None


@lru_cache(maxsize=1024)
def _number_as(text: str, dtype: np.dtype) -> Any:
    """The number comes as text, because as a key 0.0 would equal -0.0."""
    return np.asarray(numpy_forms.astype(np.array(float(text)), dtype))[()]


def apply(row: str, *arguments: Value | float) -> Value:
    """An elementwise op as models mean it: a Python number takes the dtype of the last array.

    A `fixed_number` is compiled into the code. One that follows from a shape stays an array, so
    that a new size compiles nothing.
    """
    arrays = [each for each in arguments if not isinstance(each, int | float | Size)]
    given: list[builder.Argument] = []
    for each in arguments:
        if isinstance(each, Size):
            given.append(builder.cast(size_arrays.from_formulas(each), arrays[-1].dtype))
        elif isinstance(each, int | float):
            given.append(_number_as(repr(each), arrays[-1].dtype))
        else:
            given.append(each if (number := fixed_number(each)) is None else number)
    result = builder.elementwise(row, *given)
    missing = max(len(array.shape) for array in arrays) - len(result.shape)
    return broadcast(result, (1,) * missing + result.shape) if missing else result


@lru_cache
def _default_options(op: str) -> dict[str, Any]:
    parameters, operands = OPS[op].signature.parameters, (*OPS[op].operands, "out")
    return {name: p.default for name, p in parameters.items() if name not in operands}


def call_all(
    op: str, *operands: Value | None, label: str | None = None, **options: Any
) -> list[Value]:
    """Call a built-in op with the arguments of its public function, and give all its results."""
    named = {n: x for n, x in zip(OPS[op].operands, operands, strict=False) if x is not None}
    return builder.call(OPS[op], named, _default_options(op) | options, label)


def call(op: str, *operands: Value | None, **options: Any) -> Value:
    """As `call_all`, for an op that has one result."""
    (result,) = call_all(op, *operands, **options)
    return result


def arange(count: int, start: int = 0, step: int = 1) -> Value:
    """`count` evenly spaced int64s. Where a number is symbolic, they are computed at run time."""
    limits.require_foldable([count], dtypes.int64)
    if is_symbolic(count):
        positions = call("add_index", broadcast(np.zeros((), np.int64), [count]))
    else:
        positions = np.arange(count)
    if not is_symbolic(start, step) and (start, step) == (0, 1):
        return positions
    step_value, start_value = map(size_arrays.from_formulas, (step, start))
    return apply("add", apply("multiply", positions, step_value), start_value)


def widen(x: Value) -> Value:
    """Cast a narrow float to float32, and leave anything else as it is."""
    return builder.cast(x, dtypes.working_dtype(x.dtype))


def as_float(x: Value) -> Value:
    """Cast integers and bools to float64, and leave floats as they are."""
    return x if dtypes.is_float(x.dtype) else builder.cast(x, dtypes.float64)


def scaled(x: Value, factor: float) -> Value:
    """x times a number. Unless that is 1, integers become float64."""
    return x if factor == 1 else apply("multiply", as_float(x), factor)


def replace_axis(shape: Shape, axis: int, *extents: int) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def move_axis(x: Value, source: int, target: int) -> Value:
    axes = [axis for axis in range(len(x.shape)) if axis != source]
    return builder.transpose(x, [*axes[:target], source, *axes[target:]])


def slice_axes(x: Value, parts: Mapping[int, slice]) -> Value:
    return builder.index(x, tuple(parts.get(axis, slice(None)) for axis in range(len(x.shape))))


def split(x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    """Cut one axis into neighbouring parts of these lengths."""
    return [
        slice_axes(x, {axis: slice(*ends)}) for ends in pairwise(accumulate(lengths, initial=0))
    ]


def along_axis(x: Value, axis: int, rank: int) -> Value:
    """Reshape x so that it broadcasts along one axis of an array of this rank."""
    return reshape(x, (*x.shape, *[1] * (rank - axis - 1)))


def filled(number: int, shape: Sequence[int], like: Value) -> Value:
    """One number, in the dtype of `like`. Unless that is a constant too, it takes no memory."""
    value = np.array(number, like.dtype)
    return broadcast(builder.as_node(value) if isinstance(like, Node) else value, shape)


def pad(x: Value, axis: int, before: int, after: int, fill: Value | None = None) -> Value:
    """Pad one axis with `fill`, which has no axes, or with zeros."""
    if not before and not after:
        return x
    fill = np.zeros((), x.dtype) if fill is None else fill
    fill = builder.as_node(fill) if isinstance(x, Node) else fill
    ends = [broadcast(fill, replace_axis(x.shape, axis, n)) for n in (before, after)]
    return builder.concatenate([part for part in (ends[0], x, ends[1]) if part.shape[axis]], axis)


def pad_any_widths(x: Value, widths: Mapping[int, tuple[int, int]], fill: Value | None) -> Value:
    """Pad several axes by symbolic widths, with one program for all. A negative width crops.

    Ends of 0 and 1 elements would each take a program, for every padded axis of the model. So the
    ends are made wider than that, and the result is a view of the middle.
    """
    middle = {}
    for axis, (before, after) in widths.items():
        start = maximum(0, -before) + _SPARE_PADDING
        middle[axis] = slice(start, start + before + x.shape[axis] + after)
        head, tail = (maximum(0, n) + _SPARE_PADDING for n in (before, after))
        x = pad(x, axis, head, tail, fill)
    return slice_axes(x, middle)


def repeat_count(indices: Value, extent: int) -> int:
    """How often the indices take each element of the axis in turn; 0 if they do anything else."""
    if isinstance(indices, Node) or is_symbolic(extent):
        return 0
    factor, rest = divmod(len(indices), extent)
    return 0 if rest or (indices != np.arange(extent).repeat(factor)).any() else factor


def take(x: Value, axis: int, indices: Value) -> Value:
    """As `np.take`, for indices within the axis. Even steps and repeats need no gather kernel."""
    if isinstance(indices, Node):
        return call("gather", x, indices, axis=axis)
    count = len(indices)
    if not count:
        return slice_axes(x, {axis: slice(0)})
    first, step = int(indices[0]), int(indices[1] - indices[0]) if count > 1 else 1
    if step and (np.diff(indices) == step).all():
        stop = first + count * step
        return slice_axes(x, {axis: slice(first, stop if stop >= 0 else None, step)})
    if (sizes := size_arrays.formulas(x)) is not None and isinstance(x, Node):
        return size_arrays.from_formulas(sizes.take(indices, axis), x.dtype)
    if factor := repeat_count(indices, x.shape[axis]):
        return repeat(x, {axis: factor})
    return call("gather", x, indices, axis=axis)


def repeat(x: Value, factors: Mapping[int, int]) -> Value:
    """As `np.repeat`, along several axes at once."""
    apart, spread, joined = [], [], []
    for axis, extent in enumerate(x.shape):
        apart += [extent, 1] if axis in factors else [extent]
        spread += [extent, factors[axis]] if axis in factors else [extent]
        joined.append(extent * factors.get(axis, 1))
    return reshape(broadcast(reshape(x, apart), spread, "repeat"), joined)
