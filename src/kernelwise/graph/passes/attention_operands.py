"""Undoes what exporters do to attention's operands: reshapes, scales and repeated key heads."""

from math import prod

from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.arrays.sizes import same
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.nodes import Map, Node, Reshape, Transpose
from kernelwise.graph.passes.matching import Subgraphs, array, number

# The kernel applies all scales at once. Beyond this, that could overflow where the model does not.
_LARGEST_SCALE = 2.0**20


def _is_moderate(scale: float) -> bool:
    return 1 / _LARGEST_SCALE <= scale <= _LARGEST_SCALE


_x, _factor = array(), number(_is_moderate)
_TIMES, _OVER = _x * _factor, _x / _factor


def as_scaled(node: Node) -> tuple[Node, float] | None:
    """The array and the positive constant whose product the node is."""
    match = _TIMES.first(node) or _OVER.first(node)
    if not match or len(match[_x].shape) != len(node.shape):
        return None
    return match[_x], match[_factor] if _TIMES in match else 1 / match[_factor]


def without_scale(node: Node, graph: Subgraphs) -> tuple[Node, float]:
    """The node without its constant factors, which may be under views, and their product."""
    views, source, scale = list[Node](), node, 1.0
    while graph.is_private(source):
        if isinstance(source, Reshape | Transpose):
            views.append(source)
            source = source.args[0]
        elif (scaled := as_scaled(source)) and _is_moderate(scale * scaled[1]):
            source, scale = scaled[0], scale * scaled[1]
        else:
            break
    for view in reversed(views):
        source = view.with_args((source,))
    return source, scale


def is_broadcast(node: Node) -> bool:
    return isinstance(node, Map) and node.expr.op == "input" and len(node.args) == 1


def regroups_matrices(node: Node) -> bool:
    """Whether it is a reshape that leaves the last two axes alone."""
    return isinstance(node, Reshape) and same(node.shape[-2:], node.args[0].shape[-2:])


def before_reshapes(node: Node) -> Node:
    while isinstance(node, Reshape):
        node = node.args[0]
    return node


def reshaped(node: Node, shape: Shape) -> Node:
    """It starts from before any other reshapes, each of which could need a copy."""
    if same(node.shape, shape):
        shape = node.shape
    return builder.as_node(builder.reshape(before_reshapes(node), shape))


def swapped(node: Node) -> Node:
    """The node with its last two axes exchanged."""
    *outer, rows, columns = node.shape
    source = node
    while regroups_matrices(source):
        source = source.args[0]
    axes = [*range(len(source.shape))]
    if isinstance(source, Transpose):
        axes, source = [*source.axes], source.args[0]
    turned = builder.as_node(builder.transpose(source, [*axes[:-2], axes[-1], axes[-2]]))
    return reshaped(turned, (*outer, columns, rows))


def regrouped(node: Node, old: Shape, new: Shape) -> Node:
    """The node's matrices, which broadcast over the outer axes `old`, over the outer axes `new`."""
    matrix = (1, 1, *node.shape)[-2:]
    if same(old, new) and len(node.shape) > 2:
        return reshaped(node, node.shape)
    if same(prod(node.shape[:-2]), 1):
        return reshaped(node, (*[1] * len(new), *matrix))
    return reshaped(builder.as_node(builder.broadcast(node, (*old, *matrix))), (*new, *matrix))


def without_repeats(node: Node) -> Node:
    """Keys or values of (..., heads, length, width), before each head was repeated in turn."""
    spread = before_reshapes(node)
    if not is_broadcast(spread) or len(spread.shape) != len(node.shape) + 1:
        return node
    (source,), (*batch, heads, _, length, width) = spread.args, spread.shape
    if not same((*batch, length, width), (*node.shape[:-3], *node.shape[-2:])):
        return node
    if not same(source.shape, (*batch, heads, 1, length, width)):
        return node
    return reshaped(source, (*batch, heads, length, width))
