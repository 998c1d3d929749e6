"""Rewrites a rotary embedding so that it is one sweep, with no concatenation to store.

In `x * cos + concatenate([-second_half, first_half]) * sin`, the halves become an axis of 2, which
a view reverses. Each element has the same arithmetic as before.
"""

import numpy as np

from kernelwise.core.arrays.sizes import same
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.nodes import Concatenate, Node, Slice
from kernelwise.graph.passes.matching import WIDE_FLOATS, Kind, Op, Subgraphs, array

_x, _cos, _sin = array(), array(), array()
_first, _second = Kind(Slice, _x), Kind(Slice, _x)
_rotated = Kind(Concatenate, Op("negative", _second), _first)
_ROTARY = _x * _cos + _rotated * _sin


def _is_half(part: Slice, x: Node, number: int) -> bool:
    half, rest = x.shape[-1] // 2, len(x.shape) - 1
    wanted = (*x.shape[:-1], half), (*[0] * rest, number * half), (1,) * len(x.shape)
    return same((part.shape, part.starts, part.steps), wanted)


def _in_halves(x: Node) -> Value:
    return builder.reshape(x, (*x.shape[:-1], 2, x.shape[-1] // 2))


def fused_rotation(root: Node, graph: Subgraphs) -> Node | None:
    for match in graph.matches(_ROTARY, root) if root.dtype in WIDE_FLOATS else ():
        x, cos, sin, rotated = (match[part] for part in (_x, _cos, _sin, _rotated))
        if rotated.axis != len(x.shape) - 1 or not same(root.shape, x.shape):
            continue
        if not all(same(each.shape[-1:], x.shape[-1:]) for each in (cos, sin, rotated)):
            continue
        if _is_half(match[_first], x, 0) and _is_half(match[_second], x, 1):
            x, cos, sin = map(_in_halves, (x, cos, sin))
            partners = builder.index(x, (..., slice(None, None, -1), slice(None)))
            turned = composites.apply("multiply", partners, np.array([[-1], [1]], root.dtype))
            products = (composites.apply("multiply", *pair) for pair in ((x, cos), (turned, sin)))
            return builder.as_node(builder.reshape(composites.apply("add", *products), root.shape))
    return None
