"""Reads the ops that have subgraphs: If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx import declarations, python_steps
from kernelwise.frontends.onnx.element_types import ValueType
from kernelwise.frontends.onnx.instructions import (
    Block,
    Branch,
    FreshName,
    Instruction,
    Loop,
    PythonStep,
    computation,
)
from kernelwise.frontends.onnx.operators.arguments import axis_of
from kernelwise.frontends.onnx.operators.declare import NodeInfo
from kernelwise.frontends.onnx.protos import GraphProto, ValueInfoProto
from kernelwise.graph.ir import builder, composites, size_arrays
from kernelwise.graph.ir.builder import Value
from kernelwise.runtime.cache_writer import dtype_text

_COUNT, _FLAG = ValueType(dtypes.int64), ValueType(np.dtype(bool))


class Subgraph(NamedTuple):
    block: Block
    types: list[ValueType]  # of its outputs
    outer: list[str]  # the values that it reads from around it


class ControlNode(NamedTuple):
    info: NodeInfo
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    types: Sequence[ValueType | None]  # of the inputs
    fresh: FreshName
    read_graph: Callable[[str, Sequence[ValueType]], Subgraph]
    """Takes the attribute's name, and the types of the graph's inputs."""


Read = tuple[list[Instruction], list[ValueType]]
"""The instructions, and the types of the node's outputs."""


def _require(what: str, found: Sequence[ValueType | None], wanted: Sequence[ValueType]) -> None:
    if len(found) != len(wanted) or any(a and a != b for a, b in zip(found, wanted, strict=True)):
        names = [", ".join(map(str, types)) for types in (wanted, found)]
        raise ModelError(f"{what} must be ({names[0]}), not ({names[1]})")


def read_if(node: ControlNode) -> Read:
    _require("its condition", node.types, [_FLAG])
    first, second = (node.read_graph(name, []) for name in ("then_branch", "else_branch"))
    _require("the outputs of its else_branch", second.types, first.types)
    inputs = (*node.inputs, *dict.fromkeys(first.outer + second.outer))
    blocks = first.block, second.block
    return [Branch(node.info.label, inputs, node.outputs, blocks)], first.types


def _declared_shape(value: ValueInfoProto) -> tuple[int, ...]:
    return tuple(n if isinstance(n, int) else 0 for n in declarations.extents_of(value) or ())


def _loop(
    node: ControlNode,
    inputs: Sequence[str],
    body: Subgraph,
    carried: Sequence[ValueType],
    placements: Sequence[tuple[int, bool]],
) -> Read:
    """Each placement is the axis along which a collected value is stacked, and if backwards."""
    label, count, trips = node.info.label, len(carried), node.fresh("trips")
    if len(node.outputs) != len(body.types) or len(placements) != len(body.types) - count:
        raise ModelError(f"its body gives {len(body.types)} values for {len(node.outputs)} outputs")
    _require("the values that its body carries", body.types[:count], carried)
    instructions: list[Instruction] = [
        Loop(label, (*inputs, *body.outer), (*node.outputs[:count], trips), body.block)
    ]
    graph: GraphProto = node.info.get("body")
    for number, (axis, backwards) in enumerate(placements):
        dtype, is_sequence = body.types[count + number]
        if is_sequence:
            raise ModelError("it cannot collect a sequence")
        shape = _declared_shape(graph.output[number - len(placements)])
        options = {"number": number, "axis": axis, "backwards": backwards}
        options |= {"dtype": dtype_text(dtype), "shape": shape}  # type: ignore[dict-item]
        output = (node.outputs[count + number],)
        instructions.append(PythonStep(label, (trips,), output, python_steps.STACK, options))
    return instructions, body.types


def read_loop(node: ControlNode) -> Read:
    """As in ONNX Runtime, the body's condition is obeyed even if the node is given none."""
    label, graph = node.info.label, node.info.get("body")
    trips, condition, *initial = node.inputs
    _require("its trip count and condition", node.types[:2], [_COUNT, _FLAG])
    if not all(initial):
        raise ModelError("it lacks a value to carry")
    carried = [*filter(None, node.types[2:])]
    block, types, outer = node.read_graph("body", [_COUNT, _FLAG, *carried])
    _require("the condition that its body gives", types[:1], [_FLAG])
    # Older models declare the trip's number and the condition with one axis.
    ranks = [min(1, len(_declared_shape(value))) for value in graph.input[:2]]
    if ranks[0]:
        counter = node.fresh("trip")
        widened = computation(label, lambda n: builder.reshape(n, [1]), [counter], block.inputs[0])
        block = Block((counter, *block.inputs[1:]), [widened, *block.instructions], block.outputs)
    before: list[Instruction] = []
    if not condition:
        condition = node.fresh("true")
        before.append(computation(label, lambda: np.ones([1] * ranks[1], bool), [], condition))
    placements = [(0, False)] * (len(types) - 1 - len(carried))
    body = Subgraph(block, types[1:], outer)
    instructions, results = _loop(node, (trips, condition, *initial), body, carried, placements)
    return before + instructions, results


def _common_length(axes: Sequence[int], *scanned: Value) -> Value:
    first, *others = (x.shape[axis_of(axis, x)] for axis, x in zip(axes, scanned, strict=True))
    if any(length != first for length in others):
        raise ModelError("the inputs that it scans differ in length")
    return size_arrays.from_formulas(first)


def _slice_for_trip(along: int, backwards: bool, x: Value, trip: Value) -> Value:
    """The trip's number is data and not a size, so that even exact programs serve every trip."""
    axis, index = axis_of(along, x), builder.reshape(trip, [1])
    if backwards:
        index = composites.apply("subtract", size_arrays.from_formulas(x.shape[axis] - 1), index)
    return builder.reshape(composites.take(x, axis, index), composites.replace_axis(x.shape, axis))


def _axes_and_directions(info: NodeInfo, side: str, count: int) -> list[tuple[int, bool]]:
    axes, flags = (info.get(f"scan_{side}_{name}", [0] * count) for name in ("axes", "directions"))
    if not len(axes) == len(flags) == count or not {*flags} <= {0, 1}:
        raise ModelError(f"it needs an axis, and a direction of 0 or 1, for each scan {side}")
    return [(axis, bool(flag)) for axis, flag in zip(axes, flags, strict=True)]


def read_scan(node: ControlNode) -> Read:
    info, label, types = node.info, node.info.label, [*filter(None, node.types)]
    if info.version < 9:
        raise ModelError("its version of opset 8 is not supported")
    states = len(node.inputs) - info.get("num_scan_inputs")
    if not 0 <= states < len(node.inputs) or any(each.is_sequence for each in types):
        raise ModelError("it must scan at least one of its inputs, which must all be tensors")
    scanned, length, trip = node.inputs[states:], node.fresh("length"), node.fresh("trip")
    ways = _axes_and_directions(info, "input", len(scanned))
    block, results, outer = node.read_graph("body", types)
    slices = [
        computation(label, partial(_slice_for_trip, *way), [whole, trip], part)
        for way, whole, part in zip(ways, scanned, block.inputs[states:], strict=True)
    ]
    block = Block(
        (trip, "", *block.inputs[:states]), [*slices, *block.instructions], ("", *block.outputs)
    )
    placements = _axes_and_directions(info, "output", len(results) - states)
    body = Subgraph(block, results, [*dict.fromkeys((*outer, *scanned))])
    inputs = (length, "", *node.inputs[:states])
    instructions, results = _loop(node, inputs, body, types[:states], placements)
    measure = partial(_common_length, [axis for axis, _ in ways])
    return [computation(label, measure, scanned, length), *instructions], results


READERS: dict[str, Callable[[ControlNode], Read]] = {
    "If": read_if,
    "Loop": read_loop,
    "Scan": read_scan,
}
