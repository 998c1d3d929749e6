"""A loaded model as ONNX again, for pickling. It needs neither its file nor a second copy."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from kernelwise.onnx.protos import ModelProto
from kernelwise.onnx.recipe import Recipe


def skeleton(model: ModelProto, recipe: Recipe) -> bytes:
    """The nodes that the recipe runs. All else that they read is among the recipe's constants."""
    run = {instruction.outputs for instruction in recipe.instructions}
    fed = {port.name for port in recipe.inputs}
    bare = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    bare.graph.node.extend(node for node in model.graph.node if tuple(node.output) in run)
    bare.graph.input.extend(value for value in model.graph.input if value.name in fed)
    bare.graph.output.extend(model.graph.output)
    return bytes(bare.SerializeToString())


def with_constants(skeleton: bytes, constants: Mapping[str, np.ndarray]) -> ModelProto:
    from onnx.numpy_helper import from_array

    model: ModelProto = ModelProto.FromString(skeleton)
    model.graph.initializer.extend(from_array(array, name) for name, array in constants.items())
    return model
