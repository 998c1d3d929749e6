"""Runs a rare op in ONNX's own reference implementation."""

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto
from onnx.reference import ReferenceEvaluator

from kernelwise.core.errors import ModelError
from kernelwise.runtime.program_cache import dtype_from


class Evaluator:
    """`inputs` and `outputs` are the declared dtypes, which are empty for what is left out."""

    def __init__(self, node: bytes, opset: int, inputs: list[str], outputs: list[str]) -> None:
        self._node, self._inputs, self._outputs = NodeProto.FromString(node), inputs, outputs
        ports = {
            side: [ValueInfoProto(name=name) for name in getattr(self._node, side) if name]
            for side in ("input", "output")
        }
        graph = GraphProto(node=[self._node], input=ports["input"], output=ports["output"])
        self._evaluator = ReferenceEvaluator(graph, opsets={"": opset})

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        # The values are copied, because some of these ops write to their inputs.
        feed = {
            name: value.astype(dtype_from(dtype))
            for name, dtype, value in zip(self._node.input, self._inputs, values, strict=True)
            if name
        }
        try:
            results = iter(self._evaluator.run(None, feed))
        except MemoryError:
            raise
        except Exception as error:
            raise ModelError(f"onnx.reference failed: {error.__cause__ or error}") from None
        return tuple(
            np.asarray(next(results), dtype_from(dtype)) if dtype else None
            for dtype in self._outputs
        )
