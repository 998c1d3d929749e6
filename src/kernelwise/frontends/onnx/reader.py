"""Checks a whole parsed model, folds its constants, and returns it as a `LoadedGraph`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.core.kernels.problem import NOTHING
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.frontends.onnx import declarations, files, node_order, opsets, schemas
from kernelwise.frontends.onnx.limits import MAX_STATIC_VALUES
from kernelwise.frontends.onnx.loaded_graph import Instruction, LoadedGraph
from kernelwise.frontends.onnx.operators import OPERATORS
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, Operator
from kernelwise.frontends.onnx.ports import Port
from kernelwise.frontends.onnx.protos import ModelProto, NodeProto
from kernelwise.graph.ir import limits
from kernelwise.graph.ir.builder import parameter
from kernelwise.graph.ir.constants import freeze


class _Faults:
    """Everything that is wrong with a model. A fault that repeats is listed once."""

    def __init__(self) -> None:
        self._places: dict[tuple[Any, str], list[str]] = defaultdict(list)

    def add(self, kind: Any, place: str, fault: str) -> None:
        self._places[kind, fault].append(place)

    @contextmanager
    def noted(self, kind: Any, place: str) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            self.add(kind, place, str(error))

    def raise_any(self) -> None:
        lines = [
            f"{places[0]}{f' and {len(places) - 1} more' if places[1:] else ''}: {fault}"
            for (_, fault), places in self._places.items()
        ]
        if lines:
            heading = [f"it has {len(lines)} problems:"] if lines[1:] else []
            raise ModelError("\n  ".join(heading + lines))


def _converter(
    operator: Operator, info: NodeInfo, schema: schemas.Schema, given: dict[str, Any]
) -> Converter:
    """Where an old opset has attributes in place of inputs, the converter gets them as inputs."""
    convert: Any = operator.read(info)
    names = operator.old_attributes
    if not names or names[0] not in schema.attribute_types:
        return convert  # type: ignore[no-any-return]

    def as_input(name: str) -> np.ndarray | None:
        if (value := info.get(name)) is None or name not in given:
            return None
        like_data = info.dtypes[0] if isinstance(value, float) else None
        return freeze(np.array(value, like_data))

    moved = [*map(as_input, names)]
    return lambda x: convert(x, *moved)


class _Reader:
    def __init__(
        self, model: ModelProto, path: Path | None, widened: Mapping[str, np.dtype]
    ) -> None:
        self._widened = widened
        self._graph, self._path, self._opset = model.graph, path, opsets.opset_of(model)
        self._faults, self._budget = _Faults(), limits.FoldingBudget()
        self._constants: dict[str, np.ndarray] = {}
        self._dtypes: dict[str, np.dtype] = {}  # unknown after a fault
        self._instructions: list[Instruction] = []
        self._used = {name for node in self._graph.node for name in node.input if name}
        self._used.update(output.name for output in self._graph.output)

    def _ports(self, kind: str, declared: Sequence[Any]) -> tuple[Port, ...]:
        ports = []
        for value in declared:
            with self._faults.noted(kind, f"{kind} {value.name!r}"):
                ports.append(declarations.port(value, self._dtypes.get(value.name)))
        return tuple(ports)

    def _instruction(self, node: NodeProto, label: str) -> Instruction | None:
        """None if this node or one before it has a fault."""
        schema = schemas.schema_of(node, self._opset)
        operator, inputs = OPERATORS[node.op_type], tuple(node.input)
        schema.require_counts(node)
        given, input_dtypes = schema.attributes(node, self._path), [*map(self._dtypes.get, inputs)]
        info = NodeInfo(
            label,
            schema.version,
            {**schema.defaults, **given},
            [*map(self._constants.get, inputs)],
            input_dtypes,
            [name in self._used for name in node.output],
        )
        convert = _converter(operator, info, schema, given)
        for name in sorted(given.keys() - info.asked):
            info.refuse(f"the attribute {name}")
        for refusal in info.refusals:
            self._faults.add(node.op_type, label, refusal)
        variables = schema.bind_types(input_dtypes)
        if any(name and name not in self._dtypes for name in inputs):
            return None
        output_dtypes = tuple(
            info.output_dtypes.get(index) or schema.output_dtype(index, variables) or dtypes.float32
            for index in range(len(node.output))
        )
        self._dtypes.update(
            pair for pair in zip(node.output, output_dtypes, strict=True) if pair[0]
        )
        if info.refusals:
            return None
        return Instruction(label, operator, convert, inputs, tuple(node.output), output_dtypes)

    def _widen(self, name: str) -> None:
        """Once, so that all shapes share the float32 weight and the narrow one is freed."""
        array = self._constants.get(name)
        if array is not None and dtypes.is_narrow_float(array.dtype):
            self._constants[name] = freeze(array.astype(dtypes.float32), copy=False)

    def _read_node(self, node: NodeProto) -> None:
        label, instruction = node_order.label(node), None
        with self._faults.noted(node.op_type, label):
            instruction = self._instruction(node, label)
        if instruction is None or not any(name in self._used for name in instruction.outputs):
            return
        for name in () if instruction.operator.moves_data else instruction.inputs:
            self._widen(name)
        if not all(name in self._constants for name in filter(None, instruction.inputs)):
            self._instructions.append(instruction)
            return
        named: dict[str, Any] = {name: self._constants.get(name) for name in instruction.inputs}
        try:
            instruction.build(named, self._budget)
        except ModelError as error:
            self._faults.add(None, *str(error).rsplit(": ", 1))
            return
        for name in named.keys() & filter(None, instruction.outputs):
            self._constants[name] = freeze(named[name], copy=False)

    def read(self, detached: dict[int, np.ndarray]) -> LoadedGraph:
        graph, faults = self._graph, self._faults
        weights = {tensor.name for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            weights.add(sparse.values.name)
            faults.add(
                "weight", f"weight {sparse.values.name!r}", "sparse weights are not supported"
            )
        fed = [value for value in graph.input if value.name not in weights]
        given = weights | {value.name for value in fed}
        if len(given) < len(graph.initializer) + len(fed) or "" in given:
            raise ModelError("its inputs and weights must each have a name of their own")
        if not graph.output:
            raise ModelError("it has no outputs")
        nodes, inputs = node_order.sort_nodes(graph, given), self._ports("input", fed)
        for index, tensor in enumerate(graph.initializer):
            raw = detached.pop(index, None)
            if tensor.name in self._used:
                with faults.noted("weight", f"weight {tensor.name!r}"):
                    self._constants[tensor.name] = files.weight(tensor, self._path, raw)
        self._dtypes.update({port.name: port.dtype for port in inputs})
        self._dtypes.update({name: array.dtype for name, array in self._constants.items()})
        self._dtypes.update(self._widened)
        for node in nodes:
            self._read_node(node)
        # An output that states no type has none after a fault, which is no further fault.
        typed = [out for out in graph.output if out.name in self._dtypes or out.type.ByteSize()]
        outputs = self._ports("output", typed)
        faults.raise_any()
        return _prune(inputs, outputs, self._constants, self._dtypes, self._instructions)


def _prune(
    inputs: tuple[Port, ...],
    outputs: tuple[Port, ...],
    constants: dict[str, np.ndarray],
    declared: Mapping[str, np.dtype],
    instructions: list[Instruction],
) -> LoadedGraph:
    """Works back from the outputs, to what they need and to the values that decide shapes."""
    needed, kept = {port.name for port in outputs}, []
    needed_by: dict[str, str] = {}  # with the node that needs the value
    for step in reversed(instructions):
        if not needed.intersection(filter(None, step.outputs)):
            continue
        kept.append(step)
        needed.update(step.inputs)
        later = next((needed_by[name] for name in step.outputs if name in needed_by), None)
        for index, name in enumerate(step.inputs):
            if name and index in step.operator.static_inputs:
                needed_by[name] = step.label
            elif name and later and index not in step.operator.unread_inputs:
                needed_by.setdefault(name, later)
    for port in inputs:
        size = np.prod([n for n in port.shape if isinstance(n, int)])
        if port.name in needed_by and size > MAX_STATIC_VALUES:
            raise ModelError(
                f"{needed_by[port.name]}: a shape that depends on the values of input "
                f"{port.name!r} is not supported beyond {MAX_STATIC_VALUES} values"
            )
    weights = {name: array for name, array in constants.items() if name in needed}
    static_inputs = frozenset(port.name for port in inputs if port.name in needed_by)
    widened = {name: declared[name] for name in weights if weights[name].dtype != declared[name]}
    return LoadedGraph(inputs, outputs, weights, widened, kept[::-1], static_inputs)


@in_standard_float_mode
def read(
    model: ModelProto,
    path: Path | None,
    widened: Mapping[str, np.dtype] = NOTHING,
    detached: dict[int, np.ndarray] | None = None,
) -> LoadedGraph:
    """`widened` is given when the model was rebuilt from a loaded graph, and is that graph's.

    `detached` is what `files.parse` gave. It is emptied, so that no array outlives its use.
    """
    with np.errstate(all="ignore"):
        loaded = _Reader(model, path, widened).read(detached or {})
    shapes = [port.fixed_shape for port in loaded.inputs]
    if None not in shapes and not loaded.static_inputs:  # so faults of shape can be found now too
        pairs = zip(loaded.inputs, shapes, strict=True)
        results = loaded.build([parameter(0, shape or (), port.dtype) for port, shape in pairs])
        outputs = map(Port.with_inferred, loaded.outputs, (result.shape for result in results))
        loaded = loaded._replace(outputs=tuple(outputs))
    return loaded
