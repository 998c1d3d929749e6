"""Shrinks attention's masks, which exporters expand to length by length."""

from dataclasses import replace

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.sizes import always_equal, is_symbolic, same
from kernelwise.core.traversal import topological_order
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.nodes import Constant, Map, Node, Reshape, SizeArray
from kernelwise.graph.passes.attention_operands import before_reshapes, is_broadcast
from kernelwise.graph.passes.matching import Op, Pattern, array, number, operands_of

_a, _b, _number = array(), Pattern(), number()
_size = Pattern(lambda x: isinstance(x, SizeArray) and len(x.sizes) == 1)
_zeros = Pattern(
    lambda x: is_broadcast(x) and isinstance(x.args[0], Constant) and not x.args[0].array.any()
)
_RANGE, _SHIFTED = Op("add_index", _zeros), _a * 1 | _a + (_number | _size)
_BOTH, _AT_LEAST_ZERO = Op("bitwise_and", _a, _b), Op("greater_equal", _a, 0)
_NOT_LATER = Op("less_equal", _a, _b) | Op("greater_equal", _b, _a)
_LARGEST_SHIFT = 2**31


def _first_position(node: Node, axis: int) -> int | None:
    """The first element, if the node only counts up by 1 along this axis from the end."""
    others = (*node.shape[:axis], *node.shape[axis:][1:])
    if node.dtype != dtypes.int64 or len(node.shape) < -axis:
        return None
    if not all(always_equal(extent, 1) for extent in others):
        return None
    first = 0
    while match := _SHIFTED.first(node := before_reshapes(node)):
        if abs(match.get(_number, 0)) > _LARGEST_SHIFT:
            return None
        first += match[_size].sizes[0] if _size in match else int(match.get(_number, 0))
        node = match[_a]
    return first if _RANGE.first(node) else None


def _is_all_true(node: Node) -> bool:
    if isinstance(node, Constant):
        return bool(node.array.all())
    match = _AT_LEAST_ZERO.first(node)
    first = match and _first_position(match[_a], -2)
    return isinstance(first, int) and first >= 0


def _constant_without_repeats(node: Constant) -> Node:
    values = node.array
    for axis in range(values.ndim):
        first = values[(slice(None),) * axis + (slice(1),)]
        if values.shape[axis] > 1 and np.array_equal(values, np.broadcast_to(first, values.shape)):
            values = first
    return node if values is node.array else builder.as_node(values)


def _long_axes(node: Node) -> list[int]:
    return [axis for axis, extent in enumerate(node.shape) if not always_equal(extent, 1)]


def _moves_unit_axes(node: Node) -> bool:
    """Whether it is a reshape that only adds and removes axes of extent 1."""
    if not isinstance(node, Reshape):
        return False
    before, after = ([x.shape[axis] for axis in _long_axes(x)] for x in (node.args[0], node))
    return len(before) == len(after) and all(map(always_equal, before, after))


class Masks:
    """The masks of one graph. Its layers share most of them."""

    def __init__(self) -> None:
        self._narrowed: dict[Node, Node] = {}

    def __contains__(self, node: object) -> bool:
        """Whether `narrowed` need not look at the node's arguments."""
        return node in self._narrowed or not isinstance(node, Map | Reshape | Constant)

    def narrowed(self, node: Node) -> Node:
        """A node that broadcasts to the same values, with an extent of 1 where they only repeat."""
        for each in topological_order([node], known=self):
            args = tuple(self._narrowed.get(arg, arg) for arg in each.args)
            self._narrowed[each] = self._narrow(each, args)
        return self._narrowed.get(node, node)

    def _narrow(self, node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node, Constant):
            return _constant_without_repeats(node)
        if is_broadcast(node):
            return args[0]
        if isinstance(node, Map):
            if node.dtype == dtypes.boolean and node.expr.op == "bitwise_and":
                operands = operands_of(node)
                for kept, other in (operands, operands[::-1]):
                    true = other == 1 or (isinstance(other, Node) and self._is_true(other))
                    if true and isinstance(kept, Node):
                        return self.narrowed(kept)
            if args == node.args:
                return node
            shape = shapes.broadcast_shapes("mask", [arg.shape for arg in args])
            return replace(node, shape=shape, args=args)
        if args == node.args or not _moves_unit_axes(node):
            return node
        whole, extents = node.args[0], [1] * len(node.shape)
        narrow = (1,) * (len(whole.shape) - len(args[0].shape)) + args[0].shape
        for before, after in zip(_long_axes(whole), _long_axes(node), strict=True):
            extents[after] = narrow[before]
        return builder.as_node(builder.reshape(args[0], extents))

    def _is_true(self, node: Node) -> bool:
        return _is_all_true(self.narrowed(node))


def _causal_position(mask: Node, queries: int, keys: int) -> int | None:
    """The last key that the first query sees, if each later query sees just one more."""
    if not same(mask.shape[-2:], (queries, keys)):
        return None
    if isinstance(mask, Constant) and not is_symbolic(queries, keys):
        if not mask.array.size or mask.array.size != queries * keys:
            return None
        last = int(mask.array.ravel()[:keys].sum()) - 1
        return last if (mask.array == np.tri(queries, keys, last, bool)).all() else None
    if not (match := _NOT_LATER.first(mask)) or not isinstance(match[_b], Node):
        return None
    key, query = _first_position(match[_a], -1), _first_position(match[_b], -2)
    return None if key is None or query is None else query - key


def split_causal(mask: Node, queries: int, keys: int) -> tuple[Node | None, int | None]:
    """The rest of a boolean mask, and the first query's position if a part of it is causal."""
    if (position := _causal_position(mask, queries, keys)) is not None:
        return None, position
    for match in _BOTH.matches(mask, {}):
        position = _causal_position(match[_a], queries, keys)
        if position is not None and isinstance(match[_b], Node):
            return match[_b], position
    return mask, None
