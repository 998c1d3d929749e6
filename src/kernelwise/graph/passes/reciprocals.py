"""Turns a model's division by a constant into a multiplication, which is several times faster.

That may change the last bit, which would matter to `floor(x / 3)`. So it is done only to values
that come from a sum of products, whose last bit already varies, and only if nothing magnifies it.
"""

import numpy as np

from kernelwise.core.arrays.dtypes import float32, is_float
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.graph.ir import builder, constants
from kernelwise.graph.ir.nodes import Call, Constant, Map, Node
from kernelwise.graph.passes.matching import Operand, Subgraphs, name_of, operands_of
from kernelwise.ops.elementwise_table import CONTINUOUS

_LIMIT = 2.0**126  # Up to it, a divisor and its reciprocal are both normal numbers.
_HARMLESS = frozenset(("input", "constant", "cast", *CONTINUOUS))


def _is_product(node: Node) -> bool:
    return isinstance(node, Call) and node.op.sums_float_products


def _may_jump(node: Node) -> bool:
    steps = node.expr.nodes() if isinstance(node, Map) else ()
    return not is_float(node.dtype) or any(step.op not in _HARMLESS for step in steps)


def _reciprocal(divisor: Operand | None) -> np.ndarray | float | None:
    if not isinstance(divisor, float | Constant):
        return None
    with np.errstate(all="ignore"):
        exact = np.asarray(divisor.array if isinstance(divisor, Constant) else divisor, float32)
    if not ((abs(exact) <= _LIMIT) & (abs(exact) >= 1 / _LIMIT)).all():
        return None
    if isinstance(divisor, float):
        return float(1 / exact)
    return cached_from_constants(
        [divisor.array], __name__, lambda: constants.freeze(1 / exact, copy=False)
    )


def reciprocal_products(graph: Subgraphs) -> dict[Node, Node]:
    """The replacement for each division that may have one."""
    divisions = [x for x in graph.nodes if x.dtype == float32 and name_of(x) == "divide"]
    inexact, magnified = set[Node](), set[Node]()
    for node in graph.nodes if divisions else ():
        if _is_product(node) or (is_float(node.dtype) and not inexact.isdisjoint(node.args)):
            inexact.add(node)
    for node in reversed(graph.nodes) if divisions else ():
        if not _is_product(node) and (node in magnified or _may_jump(node)):
            magnified.update(node.args)

    replacements = {}
    for node in divisions:
        x, divisor = operands_of(node)
        if node in magnified or x not in inexact or not isinstance(x, Node):
            continue
        if len(x.shape) == len(node.shape) and (factor := _reciprocal(divisor)) is not None:
            replacements[node] = builder.as_node(builder.elementwise("multiply", x, factor))
    return replacements
