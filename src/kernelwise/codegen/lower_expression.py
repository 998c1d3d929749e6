"""Turns an expression into kernel-language values."""

from collections.abc import Callable, Mapping

import numpy as np

from kernelwise.codegen.language.values import Builder, Value
from kernelwise.codegen.maths import casts, vector_maths
from kernelwise.core.arrays.dtypes import UNSIGNED, float32, float64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.traversal import topological_order
from kernelwise.ops.elementwise_table import ELEMENTWISE


def _constant(k: Builder, node: Expr) -> Value:
    if node.dtype in (float32, float64) and np.isfinite(node.number):
        return k.constant(node.number, node.dtype)
    bits = np.frombuffer(node.value, UNSIGNED[node.dtype.itemsize])[0]
    return k.constant(bits, bits.dtype).view(casts.carrier(node.dtype))


def _apply(k: Builder, node: Expr, args: list[Value]) -> Value:
    if node.op == "constant":
        return _constant(k, node)
    if node.op == "view":
        return args[0].view(casts.carrier(node.dtype))
    if node.op == "cast":
        return casts.cast(args[0], node.args[0].dtype, node.dtype)
    row = ELEMENTWISE[node.op]
    if not row.widens:
        return row.formula(vector_maths, *args, node.dtype)  # type: ignore[no-any-return]
    widened = [casts.widen(value, arg.dtype) for value, arg in zip(args, node.args, strict=True)]
    return casts.narrow(row.formula(vector_maths, *widened), node.dtype)


def evaluate(
    k: Builder,
    expr: Expr,
    read: Callable[[int], Value],
    known: Mapping[Expr, Value] | None = None,
) -> Value:
    """Emit the expression. `read(i)` gives input `i`, and `known` nodes are not emitted again.

    The inputs and the result have their `casts.carrier` dtypes.
    """
    values = dict(known or {})
    for node in topological_order([expr], values):
        args = [values[arg] for arg in node.args]
        values[node] = read(node.value) if node.op == "input" else _apply(k, node, args)
    return values[expr]


def hoist(k: Builder, expr: Expr, fixed: Mapping[int, Value]) -> dict[Expr, Value]:
    """Emit, ahead of a loop, the nodes that depend only on the loop-invariant `fixed` inputs."""
    values: dict[Expr, Value] = {}
    for node in expr.nodes():
        if node.op == "input":
            if node.value in fixed:
                values[node] = fixed[node.value]
        elif all(arg in values for arg in node.args):
            values[node] = _apply(k, node, [values[arg] for arg in node.args])
    return values
