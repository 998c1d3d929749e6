"""The few operations that every ONNX op is written in.

A value is a node of the graph, or an array if it is known already. On arrays alone an operation is
computed in NumPy, which is how shape arithmetic and constants fold away.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import ModelError
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.op_function import OpFunction
from kernelwise.frontends.onnx import limits
from kernelwise.functions import internal
from kernelwise.graph.ir import builder, op_calls
from kernelwise.graph.ir.constants import is_frozen
from kernelwise.graph.ir.nodes import Invocation, Node
from kernelwise.ops import numpy_forms, terms
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.terms import Term

Value: TypeAlias = Node | np.ndarray


def as_node(value: Value) -> Node:
    return value if isinstance(value, Node) else builder.constant(value)


def known(value: Value) -> np.ndarray:
    """For an input that the operator has declared as deciding, which is always known."""
    assert isinstance(value, np.ndarray)
    return value


def integers(value: Value) -> list[int]:
    array = known(value)
    if array.size > limits.MAX_DECIDING_VALUES:
        raise ModelError(f"a list of {array.size} extents or axes is too long")
    return [int(n) for n in array.flat]


def axis_of(axis: int, x: Value) -> int:
    return shapes.normalise_axes("it", "axis", axis, len(x.shape))[0]


def axes_of(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return shapes.normalise_axes("it", "axes", axes, rank)


# Elementwise


def number_in(value: Value) -> Any:
    """The one element of a constant that is the same for every input shape, else None."""
    fixed = isinstance(value, np.ndarray) and value.size == 1 and is_frozen(value)
    return value.flat[0] if fixed else None  # type: ignore[union-attr]


@lru_cache(maxsize=4096)
def _expression(op: str, arguments: tuple[tuple[np.dtype, bytes | None], ...]) -> Expr:
    """An argument with bytes is that number; the others are the inputs, in order."""
    given, inputs = [], 0
    for dtype, number in arguments:
        given.append(
            Term(Expr("constant", dtype, value=number) if number else Expr.input(inputs, dtype))
        )
        inputs += not number
    if op == "clamp":
        return terms.apply(op, given, ("x", "lo", "hi"))
    return terms.apply(op, given)


@lru_cache(maxsize=1024)
def _number(text: str, dtype: np.dtype) -> tuple[np.dtype, bytes]:
    """By its text, because 0.0 equals -0.0."""
    return dtype, np.asarray(numpy_forms.astype(np.array(float(text)), dtype)).tobytes()


def apply(op: str, *arguments: Value | float) -> Value:
    """A row of the elementwise table, or `clamp`. A Python number takes the last array's dtype.

    Single numbers go into the code, unless they follow from a shape: a new size compiles nothing.
    """
    arrays: list[Any] = [each for each in arguments if not isinstance(each, (int, float))]
    described: list[tuple[np.dtype, bytes | None]] = []
    inputs: list[Value] = []
    shape, traced = arrays[0].shape, False
    for each in arguments:
        if isinstance(each, (int, float)):
            described.append(_number(repr(each), arrays[-1].dtype))
            continue
        if isinstance(each, Node):
            traced = True
        elif each.size == 1 and is_frozen(each):
            described.append((each.dtype, each.tobytes()))
            shape = (1,) * (each.ndim - len(shape)) + shape
            continue
        described.append((each.dtype, None))
        inputs.append(each)
        if each.shape != shape:
            shape = shapes.broadcast_shapes(op, (shape, each.shape))
    expr = _expression(op, tuple(described))
    if traced:
        return Node("map", shape, expr.dtype, tuple(map(as_node, inputs)), expr, op)
    limits.require_computable(shape, expr.dtype)
    result = interpret(expr, inputs)
    return result if result.shape == shape else result.reshape(shape).copy()


def cast(x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    if isinstance(x, Node):
        return builder.cast(x, dtype)
    limits.require_computable(x.shape, dtype)
    return np.asarray(numpy_forms.astype(x, dtype))


def widened(x: Value) -> Value:
    """A narrow float as float32, and anything else as it is."""
    return cast(x, dtypes.working_dtype(x.dtype))


# Views


def reshape(x: Value, shape: Sequence[int]) -> Value:
    if isinstance(x, Node):
        return builder.reshaped(x, shape)
    return x if x.shape == tuple(shape) else x.reshape(shape)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    return builder.transposed(x, axes) if isinstance(x, Node) else x.transpose(axes)


def sliced(x: Value, parts: dict[int, slice]) -> Value:
    key: Any = (*(parts.get(axis, slice(None)) for axis in range(len(x.shape))), ...)
    return builder.indexed(x, key) if isinstance(x, Node) else x[key]


def broadcast(x: Value, shape: Sequence[int], name: str | None = None) -> Value:
    shape = tuple(shape)
    limits.require_shape(shape)
    if shapes.broadcast_shapes("it", [x.shape, shape]) != shape:
        raise ModelError(f"shape {x.shape} does not broadcast to {shape}")
    if isinstance(x, Node):
        return builder.broadcast(x, shape, name)
    limits.require_computable(shape, x.dtype)
    return x if x.shape == shape else np.broadcast_to(x, shape)


def along(x: Value, axis: int, rank: int) -> Value:
    """A list of values, shaped to broadcast along one axis."""
    return reshape(x, (*x.shape, *[1] * (rank - axis - 1)))


def resized(shape: Shape, axis: int, *extents: int) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) < len(parts):
        return builder.concatenated([*map(as_node, parts)], axis)
    limits.require_computable([sum(array.size for array in arrays)], arrays[0].dtype)
    return np.concatenate(arrays, axis)


def pad(x: Value, axis: int, before: int, after: int, fill: Value | None = None) -> Value:
    """With `fill`, which has no axes, or with zeros."""
    if not before and not after:
        return x
    fill = np.zeros((), x.dtype) if fill is None else fill
    fill = as_node(fill) if isinstance(x, Node) else fill
    ends = [broadcast(fill, resized(x.shape, axis, n)) for n in (before, after)]
    return concatenate([part for part in (ends[0], x, ends[1]) if part.shape[axis]], axis)


# Ops with kernels of their own


@lru_cache
def _defaults(function: OpFunction[..., Any]) -> dict[str, Any]:
    op = function.op
    parameters = op.signature.parameters
    return {name: p.default for name, p in parameters.items() if name not in (*op.operands, "out")}


def call(
    function: OpFunction[..., Any],
    *operands: Value | None,
    shape: Shape | None = None,
    **options: Any,
) -> Value:
    """A caller that has checked the operands may give the `shape` of a result in their dtype."""
    op, options = function.op, _defaults(function) | options
    given = {name: x for name, x in zip(op.operands, operands, strict=False) if x is not None}
    arrays = [x for x in given.values() if isinstance(x, np.ndarray)]
    if len(arrays) < len(given):
        names, args = tuple(given), tuple(map(as_node, given.values()))
        if shape is None:
            return op_calls.call(function, names, args, options)
        invocation = Invocation(function, names, options)
        return Node("call", shape, args[0].dtype, args, invocation, op.name)
    problem = op.problem(tuple(given), tuple(map(Operand.of, arrays)), options, None)
    limits.require_computable(problem.output.shape, problem.output.dtype)
    return np.array(np.broadcast_to(op.reference(problem, arrays), problem.output.shape))


def repeats_in(indices: np.ndarray, extent: int) -> int:
    """How often the indices take each element of the axis in turn; 0 if they do anything else."""
    factor, rest = divmod(len(indices), extent)
    return 0 if rest or (indices != np.arange(extent).repeat(factor)).any() else factor


def pick(x: Value, axis: int, indices: np.ndarray) -> Value:
    """The slices at a list of indices within the axis. Even steps and repeats need no kernel."""
    count = len(indices)
    if not count:
        return sliced(x, {axis: slice(0)})
    first, step = int(indices[0]), int(indices[1] - indices[0]) if count > 1 else 1
    if step and (np.diff(indices) == step).all():
        stop = first + count * step
        return sliced(x, {axis: slice(first, stop if stop >= 0 else None, step)})
    if factor := repeats_in(indices, x.shape[axis]):
        return repeat(x, {axis: factor})
    return call(internal.gather, x, indices, axis=axis)


def repeat(x: Value, factors: dict[int, int]) -> Value:
    """Each element so many times over, along these axes."""
    split, spread, joined = [], [], []
    for axis, extent in enumerate(x.shape):
        split += [extent, 1] if axis in factors else [extent]
        spread += [extent, factors[axis]] if axis in factors else [extent]
        joined.append(extent * factors.get(axis, 1))
    return reshape(broadcast(reshape(x, split), spread, "repeat"), joined)
