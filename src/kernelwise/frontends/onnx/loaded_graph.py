"""A model after loading: its weights, and the converters that build a graph for given inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import Error, ModelError
from kernelwise.frontends.onnx.operators.declare import Converter, Operator
from kernelwise.frontends.onnx.ports import Port
from kernelwise.graph.ir import builder, composites, limits
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.nodes import Call, Concatenate, LaterResult, Node

# Whether another node is stored is known only after fusion.
_ALWAYS_STORED = Call | LaterResult | Concatenate


class Instruction(NamedTuple):
    """One node of the model. A name is empty where an input or output is left out."""

    label: str
    operator: Operator
    convert: Converter
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dtypes: tuple[np.dtype, ...]  # of the outputs, as the model declares them

    def _in_working_dtypes(self, arguments: list[Any]) -> list[Any]:
        """Narrow floats are rounded only by a Cast and at the model's outputs."""
        given = {x.dtype for x in arguments if x is not None}
        if self.operator.moves_data and dtypes.float32 not in given:
            return arguments
        return [None if x is None else composites.widen(x) for x in arguments]

    def build(self, named: dict[str, Any], budget: limits.FoldingBudget) -> None:
        """Add its outputs to `named`, the values so far, in which the empty name is None."""
        arguments = [named[name] for name in self.inputs]
        try:
            given = self.convert(*self._in_working_dtypes(arguments))
            # A converter may leave out the outputs that nothing reads, and a node its last ones.
            results = given if isinstance(given, list) else (given,)
            for name, dtype, value in zip(self.outputs, self.dtypes, results, strict=False):
                if value.dtype != dtype:  # it was computed in a wider one
                    value = builder.cast(value, dtypes.working_dtype(dtype))
                if isinstance(value, Node) and not isinstance(value, _ALWAYS_STORED):
                    limits.require_shape(value.shape)
                else:
                    limits.require_size(value.shape, value.dtype)
                if isinstance(value, np.ndarray) and arguments and value is not arguments[0]:
                    budget.spend(value)
                if name:
                    named[name] = value
        except (Error, ValueError, ArithmeticError, IndexError) as error:
            shown = [f"{x.dtype}{list(x.shape)}" for x in arguments if x is not None]
            cause = str(error).removeprefix("it: ")
            raise ModelError(f"{self.label}, on {', '.join(shown)}: {cause}") from None


class LoadedGraph(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[str, np.ndarray]
    widened: Mapping[str, np.dtype]  # the declared dtype of each constant that is held as float32
    instructions: Sequence[Instruction]
    static_inputs: frozenset[str]  # the inputs whose values decide a shape

    def build(self, inputs: Sequence[Value]) -> list[Value]:
        named: dict[str, Any] = {"": None, **self.constants}
        named.update(zip((port.name for port in self.inputs), inputs, strict=True))
        budget = limits.FoldingBudget()
        with np.errstate(all="ignore"):
            for instruction in self.instructions:
                instruction.build(named, budget)
            return [_as_output(port, named[port.name]) for port in self.outputs]


def _as_output(port: Port, value: Value) -> Value:
    try:
        limits.require_size(value.shape, port.dtype)
        return builder.cast(value, port.dtype)
    except ModelError as error:
        raise ModelError(f"output {port.name!r}: {error}") from None
