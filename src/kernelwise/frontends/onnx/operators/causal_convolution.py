"""CausalConvWithState. ONNX's own body for it needs its input's shape before the model runs."""

import numpy as np

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value


@operator("CausalConvWithState")
def causal_convolution(node: NodeInfo) -> Converter:
    dilation = node.at_least("dilation", 1) or 1
    gated = node.choice("activation", "none", "silu", "swish") != "none"

    def convert(
        x: Value, weight: Value, bias: Value | None = None, past: Value | None = None
    ) -> list[Value]:
        if len(x.shape) != 3 or len(weight.shape) != 3 or weight.shape[:2] != (x.shape[1], 1):
            raise ModelError("x must be (batch, channels, length), and weight (channels, 1, taps)")
        batch, channels, length = x.shape
        shape = (batch, channels, (weight.shape[2] - 1) * dilation)
        if past is not None and past.shape != shape:
            raise ModelError(f"its past state must have the shape {list(shape)}")
        past = builder.broadcast(np.zeros((), x.dtype), shape) if past is None else past
        whole = builder.concatenate([past, x], 2)
        y = x
        if length:
            options = {"dilation": dilation, "groups": int(channels), "layout": "NCW"}
            y = composites.call("conv", whole, weight, bias, **options)
        state = composites.slice_axes(whole, {2: slice(length, None)})
        return [composites.apply("silu", y) if gated else y, state]

    return convert
