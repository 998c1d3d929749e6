"""A loaded model as ONNX again, without its weights, for pickling and for shape inference.

It needs neither the model's file nor a second copy of its weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from uuid import uuid4

from kernelwise.frontends.onnx import declarations, opsets
from kernelwise.frontends.onnx.function_bodies import all_nodes
from kernelwise.frontends.onnx.instructions import Block
from kernelwise.frontends.onnx.loaded_graph import LoadedGraph
from kernelwise.frontends.onnx.ports import Port
from kernelwise.frontends.onnx.protos import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    ValueInfoProto,
)
from kernelwise.runtime.control_flow import MAX_SIZES


def with_outputs(node: NodeProto, used: Sequence[bool]) -> NodeProto:
    """The node without the outputs that nothing reads."""
    if all(used):
        return node
    (copy := NodeProto()).CopyFrom(node)
    copy.name = node.name or node.output[0]  # which keeps its label
    copy.output[:] = [name if flag else "" for name, flag in zip(node.output, used, strict=True)]
    return copy


def subgraph(written: GraphProto, block: Block, nodes: Sequence[NodeProto]) -> GraphProto:
    """A subgraph with the block's names and these nodes. Its weights are among the model's."""
    graph = GraphProto(name=written.name, node=nodes)
    weights = {x.name for x in written.initializer}
    fed = [value for value in written.input if value.name not in weights]
    for ports, values, names in (
        (graph.input, fed, block.inputs),
        (graph.output, written.output, block.outputs),
    ):
        for value, name in zip(values, names, strict=True):
            ports.add(name=name, type=value.type)
    return graph


def with_subgraphs(node: NodeProto, graphs: Mapping[str, GraphProto]) -> NodeProto:
    copy = NodeProto(op_type=node.op_type, name=node.name, input=node.input, output=node.output)
    copy.attribute.extend(each for each in node.attribute if each.name not in graphs)
    for name, graph in graphs.items():
        copy.attribute.add(name=name, type=AttributeProto.GRAPH, g=graph)
    return copy


def serialise(
    model: ModelProto, fed: Sequence[ValueInfoProto], nodes: Sequence[NodeProto]
) -> bytes:
    """The model with only these inputs and nodes, among which its functions are inlined."""
    bare = ModelProto(ir_version=model.ir_version)
    if opset := opsets.opset_of(model):
        bare.opset_import.add(domain="", version=opset)
    others = {node.domain for node in all_nodes(nodes)}.difference(opsets.DOMAINS)
    for domain in sorted(others):
        bare.opset_import.add(domain=domain, version=1)
    bare.graph.node.extend(nodes)
    bare.graph.input.extend(fed)
    bare.graph.output.extend(model.graph.output)
    return bytes(bare.SerializeToString())


def _for_shape_inference(loaded: LoadedGraph) -> ModelProto:
    """The model with the values of only the constants that are small enough to decide a shape."""
    from onnx import helper, numpy_helper

    declared = {name: array.dtype for name, array in loaded.constants.items()} | {**loaded.widened}
    small = {
        name: array.astype(declared[name])
        for name, array in loaded.constants.items()
        if array.size <= MAX_SIZES
    }
    model: ModelProto = ModelProto.FromString(loaded.stripped)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in small.items())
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


def inferred_outputs(loaded: LoadedGraph) -> tuple[Port, ...]:
    """The outputs, with a shape for each that the file leaves without, if one can be inferred."""
    if all(port.extents is not None for port in loaded.outputs):
        return loaded.outputs
    from onnx import shape_inference

    try:
        graph = shape_inference.infer_shapes(_for_shape_inference(loaded), data_prop=True).graph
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
