"""LpPool, as sums of powers over the windows of the other pools."""

from math import prod

from kernelwise.core.arrays.sizes import maximum
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.operators.reductions import absolute_power, root
from kernelwise.frontends.onnx.operators.windows import (
    _empty,
    _pooling,
    _with_output_extents,
    window_sums,
)
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import apply, call


@operator("LpPool")
def lp_pool(node: NodeInfo) -> Converter:
    (window, size, ceil_mode), p = _pooling(node), node.at_least("p", 1)

    def convert(x: Value) -> Value:
        slides = _with_output_extents(window.padded(x, size), ceil_mode)
        if not all(s.out for s in slides):
            return _empty(x, slides)
        x = absolute_power(x, p)
        if any(s.dilation > 1 for s in slides):
            for axis, slide in enumerate(slides, start=2):
                x = window_sums(x, axis, slide)
            return root(x, p)
        # The padding covers the last window, so that every average has the same divisor.
        padding = tuple((s.before, maximum(0, s.span(s.out) - s.before - s.extent)) for s in slides)
        stride = tuple(s.stride for s in slides)
        averages = call("avg_pool", x, size=size, stride=stride, padding=padding)
        return root(apply("multiply", averages, prod(size)), p)

    return convert
