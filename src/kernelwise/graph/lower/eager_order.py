"""The memory order that each value would have if the function ran eagerly. Results keep it."""

from collections.abc import Sequence

from kernelwise.core.arrays import shapes
from kernelwise.core.kernels.problem import Operand
from kernelwise.graph.ir.nodes import VIEWS, Node
from kernelwise.graph.lower.views import Buffer, View, new_buffer


def _order_of(node: Node, args: list[View]) -> list[int] | None:
    if node.kind == "map" and node.name in ("astype", "view") and args:
        return shapes.order_by_stride(args[0].shape, args[0].strides, args[0].dtype.itemsize)
    if node.kind == "map" and args:
        return shapes.kept_order([arg.broadcast(node.shape).strides for arg in args])
    if node.kind == "concatenate":
        return shapes.kept_order([arg.broadcast(arg.shape).strides for arg in args])
    if node.kind == "call" and node.detail.function.op.builtin:
        function, names, options = node.detail
        inputs = tuple(Operand(arg.dtype, arg.shape, arg.strides) for arg in args)
        output = function.op.problem(names, inputs, options, None).output
        return shapes.order_by_stride(output.shape, output.strides, output.dtype.itemsize)
    return None


def written_orders(
    nodes: Sequence[Node], inputs: Sequence[Operand]
) -> dict[Node, list[int] | None]:
    """Each node's axes, outermost first; None for C order."""
    orders: dict[Node, list[int] | None] = {}
    odd: dict[Node, View] = {}  # those that are not C-contiguous, as eager ops would leave them

    def eager(node: Node) -> View:
        return odd.get(node) or new_buffer("temporary", node.dtype, node.shape).whole

    for node in nodes:
        view = None
        if node.kind in ("input", "constant"):
            operand = inputs[node.detail] if node.kind == "input" else Operand.of(node.detail)
            view = None if operand.contiguous else Buffer(node.kind, operand).whole
        elif node.kind in VIEWS:
            view = eager(node.args[0]).through(node)
        elif any(arg in odd for arg in node.args):
            order = _order_of(node, [*map(eager, node.args)])
            view = new_buffer("temporary", node.dtype, node.shape, order).whole
        orders[node] = view and shapes.order_by_stride(
            view.shape, view.strides, view.dtype.itemsize
        )
        if view and orders[node] is not None:
            odd[node] = view
    return orders
