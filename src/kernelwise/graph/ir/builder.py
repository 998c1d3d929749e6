"""The one builder of graphs. It works out shapes and dtypes, folds constants and raises errors.

A value is a node, or a NumPy array if its elements are known already. An operation on arrays alone
is computed at once, which is how a model's shape arithmetic and constants fold away. Errors are
those that the eager op would raise.

An extent may be a symbolic size. An array whose shape would be symbolic becomes a node, and
`size_arrays` folds the arithmetic on the sizes themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.arrays.sizes import Size, always_equal, is_symbolic, pin, same
from kernelwise.core.errors import (
    ArgumentError,
    AxisError,
    DTypeError,
    ModelError,
    ShapeError,
    TraceError,
)
from kernelwise.core.kernels.problem import Operand
from kernelwise.graph.ir import constants, limits, nodes, size_arrays
from kernelwise.graph.ir.nodes import Node
from kernelwise.ops import copies, promotion, terms
from kernelwise.ops.definition import Op
from kernelwise.ops.elementwise import Astype, Elementwise
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.terms import Term, UndecodableDType

Value: TypeAlias = Node | np.ndarray


class PythonNumber(NamedTuple):
    """A node that stands for a Python number, and so takes its dtype from the other arguments."""

    node: Node


Argument: TypeAlias = Value | PythonNumber | np.generic | float
"""An argument of an elementwise op. A number is compiled in, unless it is a symbolic size."""


def parameter(index: int, shape: Shape, dtype: np.dtype) -> Node:
    """The graph's input with this number."""
    return nodes.Input(shape, dtype, (), index)


def as_node(value: Value) -> Node:
    if isinstance(value, Node):
        return value
    array = constants.freeze(value)
    if array.dtype.hasobject:
        raise terms.NeedsNumPy
    return nodes.Constant(array.shape, array.dtype, (), array)


# Elementwise operations


def _map(
    name: str,
    build: Callable[[tuple[Term, ...]], Expr],
    arguments: Sequence[Argument],
    is_cast: bool = False,
) -> Value:
    inputs: list[Value] = []
    given = []
    for argument in arguments:
        if isinstance(argument, PythonNumber):
            example = {"f": 0.0, "i": 0}.get(argument.node.dtype.kind)
            given.append(Term(Expr.input(len(inputs), argument.node.dtype), example))
            inputs.append(argument.node)
        elif isinstance(argument, Node | np.ndarray):
            given.append(Term(Expr.input(len(inputs), argument.dtype)))
            inputs.append(argument)
        elif isinstance(argument, np.generic):
            given.append(Term(Expr.constant(argument, argument.dtype)))
        elif is_symbolic(argument):
            given.append(Term(Expr.input(len(inputs), dtypes.int64), argument))
            inputs.append(size_arrays.from_formulas(argument))
        else:
            given.append(Term.constant(argument))
    expr = build(tuple(given))
    unknown_ints = {t.expr for t in given if t.expr.op == "input" and type(t.scalar) is int}
    for step in expr.nodes() if unknown_ints and not is_cast else ():
        if step.op == "cast" and step.dtype.kind in "iu" and step.args[0] in unknown_ints:
            raise TraceError(
                f"{name}: an int made from a float argument may not fit {step.dtype}; cast "
                "it with kw.astype"
            )
    shape = shapes.broadcast_shapes(name, [x.shape for x in inputs] or [()])
    if any(isinstance(x, Node) for x in inputs):
        return nodes.Map(shape, expr.dtype, tuple(map(as_node, inputs)), name, expr, is_cast)
    limits.require_foldable(shape, expr.dtype)
    return interpret(expr, inputs)


@lru_cache(maxsize=4096)
def _row_expression(row: str, given: tuple[Term, ...], *_: type) -> Expr:
    """The numbers' types are part of the key, because `2**70` equals `2.0**70`."""
    return terms.apply(row, given, ("x", "lo", "hi"))


def elementwise(row: str, *arguments: Argument) -> Value:
    """Apply a row of the elementwise table, or `clamp` with both of its bounds."""
    x = _map(row, lambda given: _row_expression(row, given, *map(type, arguments)), arguments)
    return size_arrays.fold_row(row, arguments, x) if isinstance(x, Node) else x


def cast(x: Value, dtype: np.dtype) -> Value:
    if dtype == x.dtype:
        return x
    result = _map("astype", lambda given: terms.converted(given[0].expr, dtype), [x], True)
    return size_arrays.fold(np.asarray, [x], result) if isinstance(result, Node) else result


def broadcast(x: Value, shape: Sequence[int], name: str | None = None) -> Value:
    shape = tuple(shape)
    limits.require_shape(shape)
    if shapes.broadcast_shapes("it", [x.shape, shape]) != shape:
        raise ModelError(f"shape {x.shape} does not broadcast to {shape}")
    if isinstance(x, Node) or is_symbolic(shape):
        if same(shape, x.shape):
            return x
        result = nodes.Map(shape, x.dtype, (as_node(x),), name, Expr.input(0, x.dtype))
        return size_arrays.fold(lambda sizes: np.broadcast_to(sizes, shape), [x], result)
    limits.require_foldable(shape, x.dtype)
    return x if shape == x.shape else np.broadcast_to(x, shape)


def write_to_out(op: str, x: Node, shape: Shape, dtype: np.dtype) -> Node:
    """The value that an `out` of this shape and dtype holds after x is written to it."""
    try:
        fits = shapes.broadcast_shapes(op, [x.shape, shape]) == shape
    except ShapeError:
        fits = False
    if not fits:
        raise ShapeError(f"{op}: the result has shape {x.shape} but out has shape {shape}")
    if (x.shape, x.dtype) == (shape, dtype):
        return x
    return nodes.Map(shape, dtype, (x,), None, terms.cast_to_out(op, Expr.input(0, x.dtype), dtype))


# Views and concatenation


def reinterpret(x: Node, dtype: np.dtype) -> Node:
    """As `ndarray.view`. With another item size, the last axis grows or shrinks."""
    old, new = x.dtype.itemsize, dtype.itemsize
    if dtype.hasobject or not {old, new} <= dtypes.UNSIGNED.keys():
        raise DTypeError(
            f"view: inside jit, items must have 1, 2, 4 or 8 bytes, not {old} and {new}"
        )
    if old == new:
        return nodes.Map(x.shape, dtype, (x,), "view", Expr.input(0, x.dtype).view(dtype), True)
    if not x.shape or x.shape[-1] * old % new:
        raise ShapeError(
            f"view: the last axis of {x.dtype}{list(x.shape)} does not divide into {dtype}"
        )
    return nodes.Reinterpret((*x.shape[:-1], x.shape[-1] * old // new), dtype, (x,))


def transpose(x: Value, axes: Sequence[int]) -> Value:
    if isinstance(x, np.ndarray):
        return x.transpose(axes)
    if list(axes) == list(range(len(axes))):
        return x
    result = nodes.Transpose(tuple(x.shape[axis] for axis in axes), x.dtype, (x,), tuple(axes))
    return size_arrays.fold(lambda sizes: sizes.transpose(axes), [x], result)


def _always_equal(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(always_equal, a, b))


def _inferred_extent(shape: Sequence[int], others: Sequence[int]) -> int:
    """The extent that, with the `others`, holds as many elements as `shape`.

    A model may take the others from another input, or spell them by other formulas. Those that are
    equal cancel, with a guard, so that a constant such as a head's width stays a constant.
    """
    size, rest = prod(shape), prod(others)
    if always_equal(size // rest * rest, size):
        return size // rest
    left, rest = [*shape], 1
    for n in others:
        equal = (at for at, m in enumerate(left) if all(map(is_symbolic, (m, n))) and same(m, n))
        if (at := next(equal, None)) is None:
            rest *= n
        else:
            del left[at]
    return prod(left) // rest


def reshape(x: Value, requested: Sequence[Any]) -> Value:
    """One extent may be -1."""
    shape = tuple(shapes.as_integer("reshape", "shape", n) for n in requested)
    size, others = prod(x.shape), [n for n in shape if n != -1]
    if len(others) == len(shape) - 1 and prod(others) > 0:
        shape = tuple(_inferred_extent(x.shape, others) if n == -1 else n for n in shape)
    if prod(shape) != size or any(n < 0 for n in shape):
        raise ShapeError(f"reshape: shape {x.shape} cannot become {tuple(requested)}")
    # A shape that is made of x's own extents may equal x's in the example by chance.
    equal = _always_equal if always_equal(prod(shape), size) else same
    if equal(shape, x.shape):
        return x
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    return size_arrays.fold(np.asarray, [x], nodes.Reshape(shape, x.dtype, (x,)))


def _slice_bounds(item: slice, extent: int) -> tuple[int, int, int]:
    """The start, step and length of `range(extent)[item]`, where any of them may be symbolic."""
    step = 1 if item.step is None else int(shapes.as_integer("index", "a slice", item.step))
    if not step:
        raise ArgumentError("index: a slice's step cannot be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def bound(given: Any, default: int) -> int:
        if given is None:
            return default
        position = shapes.as_integer("index", "a slice", given)
        return max(position + extent, low) if position < 0 else min(position, high)

    start, stop = map(bound, (item.start, item.stop), (low, high) if step > 0 else (high, low))
    length = ceil_div(stop - start, step)
    return (start, step, length) if length > 0 else (0, step, 0)


def index(x: Value, key: Any) -> Value:
    """NumPy's basic indexing: integers, slices, None and an ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        basic = item is None or item is ... or isinstance(item, slice | int | np.integer | Size)
        if not basic or isinstance(item, bool):
            raise TraceError(
                "inside jit only integers, slices, None and ... can index, not "
                f"{type(item).__name__}"
            )
    ellipses = [at for at, item in enumerate(items) if item is ...]
    spare = len(x.shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise AxisError(f"the index {key} has too many parts for shape {x.shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare
    bounds = [(i.start, i.stop, i.step) if isinstance(i, slice) else i for i in items]
    if isinstance(x, np.ndarray) and not is_symbolic(*bounds):
        return x[(*items, ...)]
    source = as_node(x)

    extents = iter(x.shape)
    picked, shape = [], []
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            picked.append(_slice_bounds(item, next(extents)))
            shape.append(picked[-1][2])
        else:
            extent, position = next(extents), shapes.as_integer("index", "an index", item)
            if not -extent <= position < extent:
                raise AxisError(
                    f"index {position} is out of bounds for an axis of {extent} in shape {x.shape}"
                )
            picked.append((position + extent if position < 0 else position, 1, 1))
    starts, steps, lengths = zip(*picked, strict=True) if picked else ((), (), ())
    if _always_equal(lengths, x.shape) and all(step > 0 or n < 2 for _, step, n in picked):
        return reshape(x, shape)
    part: Value = nodes.Slice(lengths, x.dtype, (source,), starts, steps)
    if isinstance(source, nodes.SizeArray) and not is_symbolic(*bounds):
        part = size_arrays.fold(lambda sizes: sizes[(*items, ...)], [source], as_node(part))
    return reshape(part, shape)


def concatenate(parts: Sequence[Value], axis: int | None) -> Value:
    if axis is None:
        parts, axis = [reshape(part, [-1]) for part in parts], 0
    first = parts[0].shape
    (axis,) = shapes.normalise_axes("concatenate", "axis", axis, len(first))
    for part in parts:
        if len(part.shape) != len(first) or any(
            a != b for i, (a, b) in enumerate(zip(part.shape, first, strict=True)) if i != axis
        ):
            raise ShapeError(
                f"concatenate: shapes {first} and {part.shape} differ beside axis {axis}"
            )
    kinds = {dtypes.native(part.dtype) for part in parts}
    dtype = kinds.pop() if len(kinds) == 1 else promotion.common([x.dtype for x in parts])[0]
    shape = (*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :])
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts):
        limits.require_foldable([prod(shape)], dtype)
        return np.concatenate(arrays, axis)
    args = tuple(as_node(cast(as_node(part), dtype)) for part in parts)
    whole = nodes.Concatenate(shape, dtype, args, "concatenate", axis)
    return size_arrays.fold(lambda *sizes: np.concatenate(sizes, axis), parts, whole)


# Calls of ops


def call_elementwise(
    op: Elementwise, operands: Mapping[str, Argument], options: Mapping[str, Any]
) -> Value | None:
    """None if the op must be a `call`, because only a user's kernels compute with the dtype."""

    def build(given: tuple[Term, ...]) -> Expr:
        return op.expression(tuple(operands), given, op.options(options))

    try:
        return _map(op.name, build, [*operands.values()], isinstance(op, Astype))
    except UndecodableDType:
        return None


def call(
    op: Op, operands: Mapping[str, Value], options: Mapping[str, Any], label: str | None = None
) -> list[Value]:
    """Each result of the op. `options` has a value for all of its options."""
    names, given = tuple(operands), [*operands.values()]
    arrays = [x for x in given if isinstance(x, np.ndarray)]
    if len(arrays) == len(given) and not is_symbolic(*options.values()):
        problem = op.problem(names, tuple(map(Operand.of, arrays)), options, None)
        for output in problem.outputs:
            limits.require_foldable(output.shape, output.dtype)
        results = op.reference(problem, arrays)
        pairs = zip(results if problem.later_outputs else [results], problem.outputs, strict=True)
        return [np.array(np.broadcast_to(result, output.shape)) for result, output in pairs]

    args, layouts = tuple(map(as_node, given)), None
    inputs = tuple(Operand(x.dtype, x.shape if op.builtin else pin(x.shape)) for x in args)
    if isinstance(op, copies.Copy):
        if "source" in options:
            layouts = (str(Layout(options["source"])), str(Layout(options["target"])))
        if op.permutes(inputs[0], options):
            x = as_node(transpose(args[0], op.axes(args[0].shape, options)))
            return [nodes.Copy(x.shape, x.dtype, (x,), op.name, layouts)]
    problem = op.problem(names, inputs, options, None)
    if not op.builtin:
        from kernelwise.dispatch.calls.custom_function import learn_output
        from kernelwise.tuning.task import Task

        learn_output(Task(op, problem, True), None)
    first, *later = problem.outputs
    node = nodes.Call(first.shape, first.dtype, args, op.name, op, options, problem, layouts, label)
    return [
        node,
        *(nodes.LaterResult(x.shape, x.dtype, (node,), n) for n, x in enumerate(later, start=1)),
    ]


def call_again(node: nodes.Call, args: Sequence[Value], **changed: Any) -> Value:
    """The node's call on other arguments, which may differ in shape, and with `changed` options."""
    operands = dict(zip(node.problem.names, args, strict=True))
    return call(node.op, operands, {**node.options, **changed}, node.label)[0]
