"""Compares a length, such as `abs(z) < r`, by its square, which needs no slow square root.

Where the squares are too close to tell, the length itself decides. So no answer changes.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths import magnitudes
from kernelwise.codegen.maths.complex_numbers import parts
from kernelwise.codegen.maths.floats import with_rare_lanes
from kernelwise.core.arrays.expressions import Expr

_ORDERS: dict[str, Callable[[Value, Value], Value]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _is_length(x: Expr) -> bool:
    is_pair = x.op == "hypot" or (x.op == "abs" and x.args[0].dtype.kind == "c")
    return is_pair and x.dtype.char in "fd"


def comparisons(expr: Expr) -> set[Expr]:
    """The comparisons of a length that nothing else in the expression needs."""
    uses = [arg for node in expr.nodes() for arg in node.args]
    orders = (node for node in expr.nodes() if node.op in _ORDERS)
    return {node for node in orders if _is_length(node.args[0]) and uses.count(node.args[0]) == 1}


def compare(op: str, sides: Sequence[Value], limit: Value) -> Value:
    """`sides` are the length's arguments: a complex number, or two real ones."""
    a, b = sides if sides[1:] else parts(sides[0])
    holds, limits = _ORDERS[op], np.finfo(a.dtype)
    square, bound, reach = magnitudes.sum_of_squares(a, b), limit * limit, limits.maxexp // 4
    is_clear = abs(square - bound) > bound * (64 * float(limits.eps))  # It is false for a NaN.
    is_ordinary = (limit > 2.0**-reach) & (limit < 2.0**reach)
    return with_rare_lanes(
        holds(square, bound),
        ~(is_clear & is_ordinary),
        lambda: holds(magnitudes.hypot(a, b), limit),
    )
