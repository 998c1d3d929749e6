"""Replaces a spelt-out GELU with its row of the elementwise table, which is shorter."""

from math import isclose, pi, sqrt

from kernelwise.core.arrays import dtypes
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.nodes import Node
from kernelwise.graph.passes.matching import Op, Pattern, Subgraphs, array, number, power

_x = array()


def _near(constant: float) -> Pattern:
    """Exporters round a constant to float32 once or twice."""
    return number(lambda n: isclose(n, constant, rel_tol=2**-23))


def _product(a: Pattern, b: Pattern, c: Pattern) -> Pattern:
    return a * b * c | a * c * b | b * c * a


def _gate(curve: Pattern) -> Pattern:
    return _product(_x, curve + 1, _near(0.5)) | _x * (curve + 1) / 2


_cubic, _slope = _near(0.044715), _near(sqrt(2 / pi))
_bend = (_x * _x * _cubic | _x * _cubic * _x) + 1
_ROWS = {
    "gelu": _gate(Op("erf", _x / _near(sqrt(2)) | _x * _near(sqrt(0.5)))),
    "gelu_tanh": _gate(
        Op("tanh", (_x + power(_x, 3) * _cubic) * _slope | _product(_x, _slope, _bend))
    ),
}


def fused_activation(root: Node, graph: Subgraphs) -> Node | None:
    """In float64, constants that are only near the true ones would give another function."""
    for row, pattern in _ROWS.items() if root.dtype == dtypes.float32 else ():
        for match in graph.matches(pattern, root):
            if len(match[_x].shape) == len(root.shape):
                return builder.as_node(builder.elementwise(row, match[_x]))
    return None
