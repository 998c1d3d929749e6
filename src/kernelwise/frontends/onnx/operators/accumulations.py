"""Running sums and products."""

from functools import partial

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.arguments import axes_of, axis_of, integers
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import call


def _accumulation(operation: str, node: NodeInfo) -> Converter:
    exclusive, reverse = node.flag("exclusive"), node.flag("reverse")

    def convert(x: Value, along: Value) -> Value:
        axes = axes_of(integers(along), len(x.shape))
        if len(axes) != 1:
            raise ModelError("axis must be one number")
        return call(
            "accumulate", x, axis=axes[0], operation=operation, exclusive=exclusive, reverse=reverse
        )

    return convert


operator("CumSum", static_inputs=(1,))(partial(_accumulation, "add"))
operator("CumProd", static_inputs=(1,))(partial(_accumulation, "multiply"))


@operator("LogCumSumExp")
def log_cum_sum_exp(node: NodeInfo) -> Converter:
    axis = node.get("axis")
    return lambda x: call("accumulate", x, axis=axis_of(axis, x), operation="logaddexp")
