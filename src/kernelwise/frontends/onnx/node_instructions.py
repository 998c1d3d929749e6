"""Makes the instructions for one node that has no subgraph, from whichever form its op declares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx import opsets, python_steps, schemas
from kernelwise.frontends.onnx.element_types import ValueType
from kernelwise.frontends.onnx.instructions import Computation, FreshName, Instruction, PythonStep
from kernelwise.frontends.onnx.operators.arguments import integers
from kernelwise.frontends.onnx.operators.declare import (
    InNumPy,
    NodeInfo,
    Operator,
    Random,
    SizedByData,
)
from kernelwise.frontends.onnx.protos import NodeProto, TypeProto
from kernelwise.graph.ir.constants import freeze
from kernelwise.runtime.cache_writer import dtype_text


def read_operator(
    operator: Operator, info: NodeInfo, schema: schemas.Schema, given: dict[str, Any]
) -> Any:
    """Where an old opset has attributes in place of inputs, the converter gets them as inputs."""
    convert: Any = operator.read(info)
    names = operator.old_attributes
    if not names or names[0] not in schema.attribute_types:
        return convert

    def as_input(name: str) -> np.ndarray | None:
        if (value := info.get(name)) is None or name not in given:
            return None
        like_data = info.dtypes[0] if isinstance(value, float) else None
        return freeze(np.array(value, like_data))

    moved = [*map(as_input, names)]
    return lambda x: convert(x, *moved)


def expand(node: Computation, fresh: FreshName) -> list[Instruction]:
    """The node's instructions. Its `convert` is still whatever its op's reader gave."""
    form: Any = node.convert
    if isinstance(form, InNumPy):
        return [PythonStep(node.label, node.inputs, node.outputs, form.function, form.options)]
    facts = node.operator
    if isinstance(form, Random):
        key = fresh("key")
        facts = facts._replace(
            static_inputs=tuple(n + 1 for n in facts.static_inputs),
            unread_inputs=tuple(n + 1 for n in facts.unread_inputs),
        )
        return [
            PythonStep(node.label, (), (key,), python_steps.DRAW_KEY, {"seed": form.seed}),
            node._replace(operator=facts, convert=form.convert, inputs=(key, *node.inputs)),
        ]
    if isinstance(form, SizedByData):
        between = (fresh("count"), *(fresh("carried") for _ in range(form.carried)))
        types = (dtypes.int64, *[None] * form.carried)
        return [
            Computation(node.label, facts, form.measure, node.inputs, between, types, True),
            node._replace(
                operator=facts._replace(static_inputs=(0,), unread_inputs=()),
                convert=lambda count, *carried: form.finish(*integers(count), *carried),
                inputs=between,
            ),
        ]
    return [node]


def reference_step(
    label: str, node: NodeProto, opset: int, types: Sequence[ValueType | None]
) -> tuple[PythonStep, list[ValueType | None]]:
    """A step that runs the node in `onnx.reference`, and the types of its outputs."""
    from onnx import helper, shape_inference

    if any(each and each.is_sequence for each in types):
        raise ModelError("the op is not supported")
    bare = NodeProto(op_type=node.op_type, attribute=node.attribute)
    bare.input.extend(name and f"input {n}" for n, name in enumerate(node.input))
    bare.output.extend(name and f"output {n}" for n, name in enumerate(node.output))
    known = {name: each.proto() for name, each in zip(bare.input, types, strict=True) if each}
    try:
        schema, imports = opsets.onnx_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
        found = shape_inference.infer_node_outputs(schema, bare, known, opset_imports=imports)
    except Exception as error:  # the extension has several classes, with no common base
        raise ModelError(f"it is not valid: {str(error)!r}") from None
    results = [ValueType.of(found.get(name, TypeProto())) if name else None for name in bare.output]
    options = {
        "node": bare.SerializeToString(),
        "opset": opset,
        "inputs": [dtype_text(each.dtype) if each else "" for each in types],
        "outputs": [dtype_text(each.dtype) if each else "" for each in results],
    }
    step = PythonStep(label, (*node.input,), (*node.output,), python_steps.REFERENCE, options)
    try:
        python_steps.prepare(step.call)
    except (NotImplementedError, RuntimeError, ImportError):
        raise ModelError("the op is not supported") from None
    return step, results
