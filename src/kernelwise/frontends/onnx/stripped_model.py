"""A loaded model as ONNX again, without its weights, for pickling and for shape inference.

It needs neither the model's file nor a second copy of its weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from uuid import uuid4

import numpy as np

from kernelwise.frontends.onnx import declarations
from kernelwise.frontends.onnx.limits import MAX_STATIC_VALUES
from kernelwise.frontends.onnx.loaded_graph import LoadedGraph
from kernelwise.frontends.onnx.ports import Port
from kernelwise.frontends.onnx.protos import ModelProto, ValueInfoProto


def strip_weights(model: ModelProto, loaded: LoadedGraph) -> bytes:
    """Serialise the nodes that the loaded graph runs. It has the constants that they read."""
    run = {instruction.outputs for instruction in loaded.instructions}
    fed = {port.name for port in loaded.inputs}
    bare = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    bare.graph.node.extend(node for node in model.graph.node if tuple(node.output) in run)
    bare.graph.input.extend(value for value in model.graph.input if value.name in fed)
    bare.graph.output.extend(model.graph.output)
    return bytes(bare.SerializeToString())


def with_constants(stripped: bytes, constants: Mapping[str, np.ndarray]) -> ModelProto:
    from onnx.numpy_helper import from_array

    model: ModelProto = ModelProto.FromString(stripped)
    model.graph.initializer.extend(from_array(array, name) for name, array in constants.items())
    return model


def _for_shape_inference(stripped: bytes, loaded: LoadedGraph) -> ModelProto:
    """The model with the values of only the constants that are small enough to decide a shape."""
    from onnx import helper

    declared = {name: array.dtype for name, array in loaded.constants.items()} | {**loaded.widened}
    small = {
        name: array.astype(declared[name])
        for name, array in loaded.constants.items()
        if array.size <= MAX_STATIC_VALUES
    }
    model = with_constants(stripped, small)
    model.ir_version = max(model.ir_version, 4)  # before which a weight had to be an input too
    for name in loaded.constants.keys() - small.keys():
        code, shape = helper.np_dtype_to_tensor_dtype(declared[name]), loaded.constants[name].shape
        model.graph.input.append(helper.make_tensor_value_info(name, code, shape))
    # Each output is copied to a new one, so that nothing declared of it bears on the inference.
    del model.graph.output[:]
    for port in loaded.outputs:
        name = f"{port.name} {uuid4()}"
        model.graph.node.append(helper.make_node("Identity", [port.name], [name]))
        model.graph.output.add(name=name)
    for node in model.graph.node:
        given = {attribute.name: attribute for attribute in node.attribute}
        if "pads" in given and "auto_pad" in given and given["auto_pad"].s not in (b"", b"NOTSET"):
            node.attribute.remove(given["pads"])  # which the op ignores, and the inference does not
        # ONNX knows it only from opset 17, and its first output has its input's shape.
        if node.op_type == "LayerNormalization" and not any(node.output[1:]):
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output[:1]))
    return model


def inferred_outputs(stripped: bytes, loaded: LoadedGraph) -> tuple[Port, ...]:
    """The outputs, with a shape for each that the file leaves without, if one can be inferred."""
    if all(port.extents is not None for port in loaded.outputs):
        return loaded.outputs
    from onnx import shape_inference

    try:
        graph = shape_inference.infer_shapes(
            _for_shape_inference(stripped, loaded), data_prop=True
        ).graph
    except shape_inference.InferenceError:
        return loaded.outputs
    named = {n for port in loaded.inputs for n in port.shape}

    def inferred(port: Port, value: ValueInfoProto) -> Port:
        """ONNX makes up a name for each extent that it does not know."""
        if (extents := declarations.extents_of(value)) is None:
            return port
        return port.with_inferred(
            tuple(n if type(n) is int or n in named else None for n in extents)
        )

    return tuple(map(inferred, loaded.outputs, graph.output))
