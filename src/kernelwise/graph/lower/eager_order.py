"""Finds the memory order that each value would have in an eager run. Results keep that order."""

from collections.abc import Sequence

from kernelwise.core.arrays import shapes
from kernelwise.core.kernels.problem import Operand
from kernelwise.graph.ir.nodes import Call, Concatenate, Constant, Input, Map, Node, Reindex
from kernelwise.graph.lower.views import Buffer, View, new_buffer


def _order_of(node: Node, args: list[View]) -> list[int] | None:
    if isinstance(node, Map) and node.is_cast and args:
        return shapes.order_by_stride(args[0].shape, args[0].strides, args[0].dtype.itemsize)
    if isinstance(node, Map) and args:
        return shapes.ufunc_result_order([arg.broadcast(node.shape).strides for arg in args])
    if isinstance(node, Concatenate):
        return shapes.ufunc_result_order([arg.broadcast(arg.shape).strides for arg in args])
    if isinstance(node, Call) and node.op.builtin:
        inputs = tuple(Operand(arg.dtype, arg.shape, arg.strides) for arg in args)
        output = node.op.problem(node.problem.names, inputs, node.options, None).output
        return shapes.order_by_stride(output.shape, output.strides, output.dtype.itemsize)
    return None


def eager_orders(nodes: Sequence[Node], inputs: Sequence[Operand]) -> dict[Node, list[int] | None]:
    """Each node's axes, outermost first; None for C order."""
    orders: dict[Node, list[int] | None] = {}
    strided: dict[Node, View] = {}  # the values that would not be C-contiguous

    def eager(node: Node) -> View:
        return strided.get(node) or new_buffer("temporary", node.dtype, node.shape).whole

    for node in nodes:
        view = None
        if isinstance(node, Input | Constant):
            operand = inputs[node.index] if isinstance(node, Input) else Operand.of(node.array)
            view = None if operand.contiguous else Buffer("input", operand).whole
        elif isinstance(node, Reindex):
            view = eager(node.args[0]).reindex(node)
        elif any(arg in strided for arg in node.args):
            order = _order_of(node, [*map(eager, node.args)])
            view = new_buffer("temporary", node.dtype, node.shape, order).whole
        orders[node] = view and shapes.order_by_stride(
            view.shape, view.strides, view.dtype.itemsize
        )
        if view and orders[node] is not None:
            strided[node] = view
    return orders
