"""Ops on sequences of tensors, and those on optional values as far as they take plain tensors."""

import numpy as np

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.element_types import dtype_of
from kernelwise.frontends.onnx.operators.declare import (
    Converter,
    InNumPy,
    NodeInfo,
    operator,
    register,
)
from kernelwise.frontends.onnx.protos import TensorProto


def _step(node: NodeInfo, function: str, **options: object) -> InNumPy:
    """The dtype of a sequence is that of its tensors."""
    if node.dtypes and node.dtypes[0] is not None:
        node.output_dtypes[0] = node.dtypes[0]
    return InNumPy(f"sequences.{function}", options)


operator("SequenceAt", moves_data=True)(lambda node: _step(node, "at"))
operator("SequenceConstruct", moves_data=True)(lambda node: _step(node, "construct"))
operator("SequenceErase")(lambda node: _step(node, "erase"))
operator("SequenceLength")(lambda node: InNumPy("sequences.length", {}))


@operator("SequenceEmpty")
def sequence_empty(node: NodeInfo) -> InNumPy:
    node.output_dtypes[0] = dtype_of(node.get("dtype", TensorProto.FLOAT))
    return _step(node, "construct")


@operator("SequenceInsert", moves_data=True)
def sequence_insert(node: NodeInfo) -> InNumPy:
    held, added = node.dtypes[:2]
    if held is not None and added is not None and held != added:
        raise ModelError(f"a sequence of {held} cannot take a tensor of {added}")
    return _step(node, "insert")


@operator("SplitToSequence", moves_data=True)
def split_to_sequence(node: NodeInfo) -> InNumPy:
    return _step(node, "split", axis=node.get("axis"), keepdims=node.flag("keepdims"))


@operator("ConcatFromSequence")
def concat_from_sequence(node: NodeInfo) -> InNumPy:
    return _step(node, "concatenate", axis=node.get("axis"), new_axis=node.flag("new_axis"))


@operator("OptionalGetElement", moves_data=True)
def optional_get_element(node: NodeInfo) -> Converter:
    if node.dtypes[0] is not None:
        node.output_dtypes[0] = node.dtypes[0]
    return lambda x: x


register("OptionalHasElement", lambda x=None: np.array(x is not None), unread_inputs=(0,))
