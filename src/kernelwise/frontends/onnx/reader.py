"""Checks a whole parsed model, folds its constants, and returns it as a `LoadedGraph`."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.core.kernels.problem import NOTHING
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.frontends.onnx import (
    declarations,
    files,
    function_bodies,
    node_instructions,
    node_order,
    opsets,
    python_steps,
    schemas,
    scopes,
    stripped_model,
    subgraphs,
)
from kernelwise.frontends.onnx.element_types import ValueType, require_plain
from kernelwise.frontends.onnx.faults import Faults, FollowsFault
from kernelwise.frontends.onnx.flow_builder import build_flow
from kernelwise.frontends.onnx.instructions import Block, Computation, Instruction, PythonStep
from kernelwise.frontends.onnx.loaded_graph import LoadedGraph
from kernelwise.frontends.onnx.operators import OPERATORS
from kernelwise.frontends.onnx.operators.declare import InNumPy, NodeInfo
from kernelwise.frontends.onnx.ports import Port
from kernelwise.frontends.onnx.protos import GraphProto, ModelProto, NodeProto, TypeProto
from kernelwise.frontends.onnx.scopes import Scope
from kernelwise.graph.ir import limits
from kernelwise.graph.ir.builder import parameter
from kernelwise.graph.ir.constants import freeze
from kernelwise.graph.ir.nodes import Node
from kernelwise.runtime.control_flow import MAX_SIZES


class _ReadNode(NamedTuple):
    node: NodeProto  # with unique names, and with only the outputs that are read
    reads: Sequence[str]
    instructions: Sequence[Instruction]


def _pruned(nodes: Sequence[_ReadNode], outputs: Iterable[str]) -> tuple[list[_ReadNode], set[str]]:
    """The nodes that the outputs need, and the names of all the values that are needed."""
    needed, kept = set(outputs), []
    for each in reversed(nodes):
        if needed.intersection(filter(None, each.node.output)):
            kept.append(each)
            needed.update(each.reads)
    return kept[::-1], needed


class _Reader:
    def __init__(self, model: ModelProto, path: Path | None, is_stripped: bool) -> None:
        self._model, self._path, self._opset = model, path, opsets.opset_of(model)
        self._functions = function_bodies.LocalFunctions(model)
        self._faults, self._budget = Faults(), limits.FoldingBudget()
        self._constants: dict[str, np.ndarray] = {}
        self._types: dict[str, ValueType] = {}  # unknown after a fault
        self._nodes: list[_ReadNode] = []  # of the graph that is being read
        self._used: set[str] = set()
        self._is_stripped = is_stripped

    def _ports(self, kind: str, declared: Sequence[Any]) -> tuple[Port, ...]:
        ports = []
        for value in declared:
            with self._faults.noted(kind, f"{kind} {value.name!r}"):
                ports.append(declarations.port(value, self._types.get(value.name)))
        return tuple(ports)

    def _input_types(self, node: NodeProto) -> list[ValueType | None]:
        if any(name and name not in self._types for name in node.input):
            raise FollowsFault
        return [*map(self._types.get, node.input)]

    def _define(self, names: Iterable[str], types: Iterable[ValueType | None]) -> None:
        self._types.update((a, b) for a, b in zip(names, types, strict=True) if a and b)

    def _info(self, node: NodeProto, label: str) -> tuple[schemas.Schema, dict[str, Any], NodeInfo]:
        """Also gives the node's schema, and the attributes that it gives."""
        schema = schemas.schema_of(node, self._opset)
        schema.require_counts(node)
        given = schema.attributes(node, self._path)
        info = NodeInfo(
            label,
            schema.version,
            {**schema.defaults, **given},
            [*map(self._constants.get, node.input)],
            [self._types[name].dtype if name in self._types else None for name in node.input],
            # What a stripped model names was read before, so both reads make the same regions.
            [name in self._used or (self._is_stripped and bool(name)) for name in node.output],
        )
        return schema, given, info

    def _widen(self, name: str) -> None:
        """Once, so that all shapes share the float32 weight and the narrow one is freed."""
        array = self._constants.get(name)
        if array is not None and dtypes.is_narrow_float(array.dtype):
            self._constants[name] = freeze(array.astype(dtypes.float32), copy=False)

    def _fold(self, node: NodeProto, instructions: Sequence[Instruction]) -> bool:
        """False if the result stays a node, as a dequantised weight does."""
        named: dict[str, Any] = {name: self._constants.get(name) for name in node.input}
        try:
            for step in instructions:
                if isinstance(step, PythonStep):
                    results = python_steps.prepare(step.call)(
                        *(named[name] for name in step.inputs)
                    )
                    named.update(zip(step.outputs, results, strict=False))
                else:
                    step.build(named, self._budget)
        except ModelError as error:
            self._faults.add(None, *str(error).rsplit(": ", 1))
            return True
        made = {name: named[name] for name in named.keys() & filter(None, node.output)}
        if any(isinstance(value, Node) for value in made.values()):
            return False
        self._constants |= {name: freeze(value, copy=False) for name, value in made.items()}
        return True

    def _add(self, node: NodeProto, used: Sequence[bool], steps: Sequence[Instruction]) -> None:
        """Keep a node that has no subgraph, or compute it now if all that it reads is constant."""
        if not any(used):
            return
        reads = [*filter(None, node.input)]
        if all(name in self._constants for name in reads):
            draws = isinstance(steps[0], PythonStep) and steps[0].function == python_steps.DRAW_KEY
            lists = any(self._types[x].is_sequence for x in filter(None, node.output))
            if not draws and not lists and self._fold(node, steps):
                return
        self._nodes.append(_ReadNode(stripped_model.with_outputs(node, used), reads, steps))

    def _read_operator(self, node: NodeProto, label: str) -> None:
        (schema, given, info), operator = self._info(node, label), OPERATORS[opsets.full_name(node)]
        form = node_instructions.read_operator(operator, info, schema, given)
        for name in sorted(given.keys() - info.asked):
            info.refuse(f"the attribute {name}")
        for refusal in info.refusals:
            self._faults.add(node.op_type, label, refusal)
        variables = schema.bind_types([*map(self._types.get, node.input)])
        if any(each and each.is_sequence for each in self._input_types(node)):
            if node.op_type == "Identity":
                form = InNumPy("sequences.same", {})
            elif not isinstance(form, InNumPy):
                raise ModelError("a sequence as its input is not supported")
        types = [
            schema.output_type(index, variables, info.output_dtypes.get(index))
            for index in range(len(node.output))
        ]
        for each in () if operator.takes_codes else types:
            require_plain(each.dtype)
        self._define(node.output, types)
        if info.refusals:
            return
        for name in () if operator.moves_data or not any(info.used) else node.input:
            self._widen(name)
        declared = tuple(each.dtype for each in types)
        whole = Computation(label, operator, form, tuple(node.input), tuple(node.output), declared)
        fresh = self._fresh.derived_from(compress(node.output, info.used))
        self._add(node, info.used, node_instructions.expand(whole, fresh))

    def _read_weights(self, graph: GraphProto, scope: Scope, raw: dict[int, np.ndarray]) -> None:
        for sparse in graph.sparse_initializer:
            place = f"weight {sparse.values.name!r}"
            self._faults.add("weight", place, "sparse weights are not supported")
        for index, tensor in enumerate(graph.initializer):
            name, data = scope.unique(tensor.name), raw.pop(index, None)
            if name in self._used:
                with self._faults.noted("weight", f"weight {tensor.name!r}"):
                    self._constants[name] = weight = files.weight(tensor, self._path, data)
                    self._types[name] = ValueType(weight.dtype)

    def _enter(
        self, nodes: Sequence[NodeProto], scope: Scope, given: set[str], outputs: Sequence[str]
    ) -> list[NodeProto]:
        """Check how the nodes are connected, and note what they read. Gives them in order."""
        ordered = node_order.sort_nodes(nodes, given, outputs)
        self._used.update(scope.unique(name) for node in ordered for name in scopes.reads(node))
        return ordered

    def _read_nodes(self, nodes: Iterable[NodeProto], scope: Scope) -> None:
        for written in nodes:
            with self._faults.noted(written.op_type, node_order.label(written)):
                node = scope.place(written)
                with self._faults.noted(node.op_type, label := node_order.label(node)):
                    self._read_node(node, label, scope)

    def _read_graph(self, graph: GraphProto, scope: Scope, types: Sequence[ValueType]) -> Block:
        """Read a subgraph's nodes into the current graph. Gives its unique inputs and outputs."""
        weights = {tensor.name for tensor in graph.initializer}
        fed = [value.name for value in graph.input if value.name not in weights]
        if len(fed) != len(types):
            raise ModelError(f"its subgraph takes {len(fed)} inputs, but gets {len(types)}")
        scope = scope.inner({x: self._fresh(x) for x in dict.fromkeys(scopes.defined_by(graph))})
        written = [value.name for value in graph.output]
        nodes = self._enter(
            graph.node, scope, {*fed, *weights, *scopes.outer_reads(graph)}, written
        )
        inputs, outputs = (tuple(map(scope.unique, names)) for names in (fed, written))
        self._used.update(outputs)
        self._define(inputs, types)
        self._read_weights(graph, scope, {})
        self._read_nodes(nodes, scope)
        if any(name not in self._types for name in outputs):
            raise FollowsFault
        return Block(inputs, (), outputs)

    def _alias(self, node: NodeProto, pairs: Iterable[tuple[str, str]]) -> None:
        """Make each of some of the node's outputs another name for a value."""
        for output, value in pairs:
            alias = NodeProto(op_type="Identity", name=node.name, input=[value], output=[output])
            self._read_operator(alias, node_order.label(alias))

    def _read_control(self, node: NodeProto, label: str, scope: Scope) -> None:
        (*_, info), types, graphs = self._info(node, label), self._input_types(node), {}
        condition = info.constant(0) if node.op_type == "If" else None
        if condition is not None and condition.size == 1 and condition.dtype == bool:
            taken = info.get("then_branch" if condition.item() else "else_branch")
            results = self._read_graph(taken, scope, []).outputs
            if len(results) != len(node.output):
                raise ModelError(f"it has {len(node.output)} outputs, but gets {len(results)}")
            return self._alias(node, zip(node.output, results, strict=True))

        def read_graph(name: str, given: Sequence[ValueType]) -> subgraphs.Subgraph:
            around, self._nodes = self._nodes, []
            try:
                block = self._read_graph(info.get(name), scope, given)
                kept, _ = _pruned(self._nodes, block.outputs)
            finally:
                self._nodes = around
            graphs[name] = stripped_model.subgraph(info.get(name), block, [x.node for x in kept])
            block = block._replace(instructions=[x for each in kept for x in each.instructions])
            outer = scopes.outer_reads(graphs[name])
            return subgraphs.Subgraph(block, [self._types[x] for x in block.outputs], outer)

        ports = tuple(node.input), tuple(node.output)
        fresh = self._fresh.derived_from(node.output)
        control = subgraphs.ControlNode(info, *ports, types, fresh, read_graph)
        instructions, output_types = subgraphs.READERS[node.op_type](control)
        if len(output_types) != len(node.output):
            raise ModelError(f"it has {len(node.output)} outputs, but gets {len(output_types)}")
        self._define(node.output, output_types)
        rebuilt = stripped_model.with_subgraphs(node, graphs)
        return self._nodes.append(_ReadNode(rebuilt, scopes.reads(rebuilt), instructions))

    def _inline(self, node: NodeProto, body: function_bodies.Body) -> None:
        function = body.function
        if len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise ModelError(
                f"it cannot have {len(node.input)} inputs and {len(node.output)} outputs"
            )
        made = [name for each in function.node for name in each.output if name]
        results = [pair for pair in zip(node.output, function.output, strict=False) if pair[0]]
        names = dict.fromkeys(function.input, "") | dict(
            zip(function.input, node.input, strict=False)
        )
        names |= {inner: outer for outer, inner in results if inner in made}
        names |= {name: self._fresh(name) for name in made if name not in names}
        caller = f"{node.op_type} {node.name or next(iter(node.output), '')}"
        scope = Scope(ChainMap(names), caller, body.attributes, body.opset)
        aliases = [
            (outer, names.get(inner, "")) for outer, inner in results if names.get(inner) != outer
        ]
        self._used.update(value for _, value in aliases)
        self._read_nodes(
            self._enter(function.node, scope, {*function.input}, [inner for _, inner in results]),
            scope,
        )
        self._alias(node, aliases)

    def _read_node(self, node: NodeProto, label: str, scope: Scope) -> None:
        if body := self._functions.body(node):
            return self._inline(node, body)
        schemas.require_known(node, self._opset, scope.opset)
        operator = OPERATORS.get(opsets.full_name(node))
        for name in () if operator and operator.takes_codes else self._types.keys() & node.input:
            require_plain(self._types[name].dtype)
        if operator:
            return self._read_operator(node, label)
        if node.op_type in subgraphs.READERS:
            return self._read_control(node, label, scope)
        schema, _, info = self._info(node, label)
        schema.bind_types(types := self._input_types(node))
        described = [each.proto() if each else TypeProto() for each in types]
        if body := function_bodies.standard_body(node, self._opset, described):
            return self._inline(node, body)
        step, results = node_instructions.reference_step(label, node, self._opset, types)
        self._define(node.output, results)
        return self._add(node, info.used, [step])

    def read(
        self,
        detached: dict[int, np.ndarray],
        constants: Mapping[str, np.ndarray],
        widened: Mapping[str, np.dtype],
    ) -> LoadedGraph:
        graph, scope = self._model.graph, Scope(ChainMap())
        weights = {tensor.name for tensor in graph.initializer}
        weights.update(sparse.values.name for sparse in graph.sparse_initializer)
        fed = [value for value in graph.input if value.name not in weights]
        given = weights | {value.name for value in fed}
        if len(given) < len(graph.initializer) + len(fed) or "" in given:
            raise ModelError("its inputs and weights must each have a name of their own")
        if not (results := tuple(value.name for value in graph.output)):
            raise ModelError("it has no outputs")
        self._fresh = scopes.UniqueNames([*given, *constants, *scopes.defined_by(graph)])
        nodes = self._enter(graph.node, scope, given | {*constants}, results)
        inputs = self._ports("input", fed)
        self._used.update(results)
        self._types.update({port.name: ValueType(port.dtype) for port in inputs})
        self._types.update({x: ValueType(widened.get(x, constants[x].dtype)) for x in constants})
        self._constants.update({x: freeze(array, copy=False) for x, array in constants.items()})
        self._read_weights(graph, scope, detached)
        self._read_nodes(nodes, scope)
        # An output that states no type has none after a fault, which is no further fault.
        typed = [out for out in graph.output if out.name in self._types or out.type.ByteSize()]
        outputs = self._ports("output", typed)
        self._faults.raise_any()
        return self._loaded(inputs, outputs, fed)

    def _loaded(
        self, inputs: tuple[Port, ...], outputs: tuple[Port, ...], fed: Sequence[Any]
    ) -> LoadedGraph:
        names = [tuple(port.name for port in ports) for ports in (inputs, outputs)]
        kept, needed = _pruned(self._nodes, names[1])
        instructions = [step for each in kept for step in each.instructions]
        declared = {name: each.dtype for name, each in self._types.items()}
        weights = {name: array for name, array in self._constants.items() if name in needed}
        widened = {x: declared[x] for x in weights if weights[x].dtype != declared[x]}
        stripped = stripped_model.serialise(self._model, fed, [each.node for each in kept])
        flow = build_flow(Block(names[0], instructions, names[1]), weights, declared)
        return LoadedGraph(inputs, outputs, weights, widened, instructions, stripped, *flow)


@in_standard_float_mode
def read(
    model: ModelProto,
    path: Path | None,
    detached: dict[int, np.ndarray] | None = None,
    constants: Mapping[str, np.ndarray] | None = None,
    widened: Mapping[str, np.dtype] = NOTHING,
) -> LoadedGraph:
    """`detached` is what `files.parse` gave. It is emptied, so that no array outlives its use.

    `constants` and `widened` are given for a loaded graph's stripped model, and are that graph's.
    """
    with np.errstate(all="ignore"):
        reader = _Reader(model, path, constants is not None)
        loaded = reader.read(detached or {}, constants or {}, widened)
    for port in loaded.inputs:
        size = np.prod([n for n in port.shape if isinstance(n, int)])
        if size > MAX_SIZES and port.name in loaded.size_inputs:
            raise ModelError(
                f"a shape that depends on the values of input {port.name!r} is not supported "
                f"beyond {MAX_SIZES} values"
            )
    shapes = [port.fixed_shape for port in loaded.inputs]
    if None not in shapes and not loaded.flow:  # so faults of shape can be found now too
        pairs = zip(loaded.inputs, shapes, strict=True)
        results = loaded.build([parameter(0, shape or (), port.dtype) for port, shape in pairs])
        outputs = map(Port.with_inferred, loaded.outputs, (result.shape for result in results))
        loaded = loaded._replace(outputs=tuple(outputs))
    return loaded
