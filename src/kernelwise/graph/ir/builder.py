"""Makes nodes, checking shapes and dtypes as the eager op would."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import AxisError, DTypeError, ShapeError, TraceError
from kernelwise.graph.ir import constants
from kernelwise.graph.ir.nodes import Node
from kernelwise.ops import promotion, terms
from kernelwise.ops.terms import Term


class Argument(NamedTuple):
    """A node, or a number that becomes part of the expression."""

    value: Node | float | np.generic
    weak: bool = False  # a node that stands for a Python number


def constant(array: Any) -> Node:
    copy = constants.frozen(array)
    if copy.dtype.hasobject:
        raise terms.Uncovered
    return Node("constant", copy.shape, copy.dtype, detail=copy)


def mapped(name: str, build: Callable[[list[Term]], Expr], arguments: Sequence[Argument]) -> Node:
    nodes: list[Node] = []
    given = []
    for value, weak in arguments:
        if isinstance(value, Node):
            stand_in = {"f": 0.0, "i": 0}.get(value.dtype.kind) if weak else None
            given.append(Term(Expr.input(len(nodes), value.dtype), stand_in))
            nodes.append(value)
        elif isinstance(value, np.generic):
            given.append(Term(Expr.constant(value, value.dtype)))
        else:
            given.append(Term.constant(value))
    expr = build(given)
    unknown_ints = {
        term.expr for term in given if term.expr.op == "input" and type(term.scalar) is int
    }
    for step in expr.nodes() if unknown_ints and name != "astype" else ():
        if step.op == "cast" and step.dtype.kind in "iu" and step.args[0] in unknown_ints:
            raise TraceError(
                f"{name}: an int made from a float argument may not fit {step.dtype}; cast "
                "it with kw.astype"
            )
    shape = shapes.broadcast_shapes(name, [node.shape for node in nodes] or [()])
    return Node("map", shape, expr.dtype, tuple(nodes), expr, name)


def elementwise(op: str, *arguments: Argument) -> Node:
    return mapped(op, lambda each: terms.apply(op, each), arguments)


def cast(node: Node, dtype: np.dtype) -> Node:
    if dtype == node.dtype:
        return node
    return mapped("astype", lambda given: terms.converted(given[0].expr, dtype), [Argument(node)])


def broadcast(node: Node, shape: Shape, name: str | None = None) -> Node:
    """`shape` must be one that the node's broadcasts to."""
    if shape == node.shape:
        return node
    return Node("map", shape, node.dtype, (node,), Expr.input(0, node.dtype), name)


def stored_in(op: str, node: Node, shape: Shape, dtype: np.dtype) -> Node:
    """The node as it would be after being written to an `out` of this shape and dtype."""
    try:
        fits = shapes.broadcast_shapes(op, [node.shape, shape]) == shape
    except ShapeError:
        fits = False
    if not fits:
        raise ShapeError(f"{op}: the result has shape {node.shape} but out has shape {shape}")
    if (node.shape, node.dtype) == (shape, dtype):
        return node
    return Node("map", shape, dtype, (node,), terms.into(op, Expr.input(0, node.dtype), dtype))


def reinterpreted(node: Node, dtype: np.dtype) -> Node:
    """`ndarray.view`. With another item size, the last axis grows or shrinks."""
    old, new = node.dtype.itemsize, dtype.itemsize
    if dtype.hasobject or not {old, new} <= dtypes.UNSIGNED.keys():
        raise DTypeError(
            f"view: inside jit, items must have 1, 2, 4 or 8 bytes, not {old} and {new}"
        )
    if old == new:
        return Node(
            "map", node.shape, dtype, (node,), Expr.input(0, node.dtype).view(dtype), "view"
        )
    if not node.shape or node.shape[-1] * old % new:
        raise ShapeError(
            f"view: the last axis of {node.dtype}{list(node.shape)} does not divide into {dtype}"
        )
    return Node("reinterpret", (*node.shape[:-1], node.shape[-1] * old // new), dtype, (node,))


def transposed(node: Node, axes: Sequence[int]) -> Node:
    if list(axes) == list(range(len(axes))):
        return node
    return Node(
        "transpose", tuple(node.shape[axis] for axis in axes), node.dtype, (node,), tuple(axes)
    )


def copied(node: Node, name: str, layouts: tuple[str, str] | None = None) -> Node:
    return Node("copy", node.shape, node.dtype, (node,), name=name, layouts=layouts)


def reshaped(node: Node, requested: Sequence[Any]) -> Node:
    shape = tuple(shapes.as_integer("reshape", "shape", n) for n in requested)
    size, rest = prod(node.shape), prod(n for n in shape if n != -1)
    if shape.count(-1) == 1 and rest > 0:
        shape = tuple(size // rest if n == -1 else n for n in shape)
    if prod(shape) != size or any(n < 0 for n in shape):
        raise ShapeError(f"reshape: shape {node.shape} cannot become {tuple(requested)}")
    return node if shape == node.shape else Node("reshape", shape, node.dtype, (node,))


def indexed(node: Node, key: Any) -> Node:
    """Basic indexing: integers, slices, None and an ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        basic = item is None or item is ... or isinstance(item, slice | int | np.integer)
        if not basic or isinstance(item, bool):
            raise TraceError(
                "inside jit only integers, slices, None and ... can index, not "
                f"{type(item).__name__}"
            )
    spare = len(node.shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or items.count(...) > 1:
        raise AxisError(f"the index {key} has too many parts for shape {node.shape}")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * spare

    extents = iter(node.shape)
    picked, shape = [], []
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            picked.append(range(next(extents))[item])
            shape.append(len(picked[-1]))
        else:
            extent, index = next(extents), operator.index(item)
            if not -extent <= index < extent:
                raise AxisError(
                    f"index {index} is out of bounds for an axis of {extent} in shape {node.shape}"
                )
            picked.append(range(index % extent, index % extent + 1))
    if picked != [range(extent) for extent in node.shape]:
        steps = tuple((part.start if part else 0, part.step) for part in picked)
        node = Node("slice", tuple(map(len, picked)), node.dtype, (node,), steps)
    return reshaped(node, shape)


def concatenated(nodes: Sequence[Node], axis: int | None) -> Node:
    if axis is None:
        nodes, axis = [reshaped(node, [-1]) for node in nodes], 0
    first = nodes[0].shape
    (axis,) = shapes.normalise_axes("concatenate", "axis", axis, len(first))
    for node in nodes:
        if len(node.shape) != len(first) or any(
            a != b for i, (a, b) in enumerate(zip(node.shape, first, strict=True)) if i != axis
        ):
            raise ShapeError(
                f"concatenate: shapes {first} and {node.shape} differ beside axis {axis}"
            )
    kinds = {dtypes.native(node.dtype) for node in nodes}
    dtype = kinds.pop() if len(kinds) == 1 else promotion.common([node.dtype for node in nodes])[0]
    shape = (*first[:axis], sum(node.shape[axis] for node in nodes), *first[axis + 1 :])
    return Node(
        "concatenate", shape, dtype, tuple(cast(node, dtype) for node in nodes), axis, "concatenate"
    )
