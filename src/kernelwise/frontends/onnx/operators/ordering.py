"""Ops that find the largest or smallest elements."""

from functools import partial
from math import prod

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.arguments import axis_of, integers
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.graph.ir import builder, composites, ordering
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply, call


def _arg_extreme(largest: bool, node: NodeInfo) -> Converter:
    along, keeps, last = node.get("axis"), node.flag("keepdims"), node.flag("select_last_index")
    node.output_dtypes[0] = dtypes.int64

    def convert(x: Value) -> Value:
        axis = axis_of(along, x)
        found = call("arg_extreme", x, axis=axis, largest=largest, last=last)
        return found if keeps else reshape(found, composites.replace_axis(x.shape, axis))

    return convert


operator("ArgMax", moves_data=True)(partial(_arg_extreme, True))
operator("ArgMin", moves_data=True)(partial(_arg_extreme, False))


@operator("Hardmax")
def hardmax(node: NodeInfo) -> Converter:
    along, flattens = node.get("axis"), node.version < 13

    def convert(x: Value) -> Value:
        axis, shape = axis_of(along, x), x.shape
        if 0 in shape:
            return x
        if flattens:
            x = reshape(x, (*shape[:axis], prod(shape[axis:])))
        positions = composites.along_axis(composites.arange(x.shape[axis]), axis, len(x.shape))
        hot = apply("equal", call("arg_extreme", x, axis=axis), positions)
        return reshape(builder.cast(hot, x.dtype), shape)

    return convert


@operator("TopK", static_inputs=(1,), old_attributes=("k",), moves_data=True)
def top_k(node: NodeInfo) -> Converter:
    along, largest = node.get("axis"), bool(node.choice("largest", 1, 0))
    node.flag("sorted")  # any order will do for 0
    node.output_dtypes[1] = dtypes.int64

    def convert(x: Value, k: Value) -> list[Value]:
        if len(counts := integers(k)) != 1:
            raise ModelError("K must be one number")
        return ordering.top_k(x, counts[0], axis_of(along, x), largest)

    return convert
