"""What a model's nodes become once they are read. Every value has a name of its own in the model.

A name is empty where an input or an output is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import NeedsExactSizes
from kernelwise.core.errors import BoundsError, Error, ModelError
from kernelwise.frontends.onnx.flow import PythonCall
from kernelwise.frontends.onnx.operators.arguments import known
from kernelwise.frontends.onnx.operators.declare import Converter, Operator
from kernelwise.graph.ir import builder, composites, limits
from kernelwise.graph.ir.nodes import Call, Concatenate, LaterResult, Node

# Whether another node is stored is known only after fusion.
_ALWAYS_STORED = Call | LaterResult | Concatenate


class NeedsControlFlow(NeedsExactSizes):
    """The instruction cannot be part of a graph."""


class Computation(NamedTuple):
    """A node that the graph builder expresses."""

    label: str
    operator: Operator
    convert: Converter
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dtypes: tuple[np.dtype | None, ...]  # of the outputs, as the model declares them
    measures: bool = False  # its first output is a count that depends on its inputs' values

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
                if dtype is not None and value.dtype != dtype:  # it was computed in a wider one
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
            kind = BoundsError if isinstance(error, BoundsError) else ModelError
            raise kind(f"{self.label}, on {', '.join(shown)}: {cause}") from None


def computation(
    label: str, convert: Converter, inputs: Sequence[str], output: str, **facts: Any
) -> Computation:
    """One that moves data for another node. The keywords are the fields of `Operator`."""
    operator = Operator(lambda _: convert, moves_data=True, **facts)
    return Computation(label, operator, convert, tuple(inputs), (output,), (None,))


class Block(NamedTuple):
    """A graph. Its instructions may also read the values of the blocks around it."""

    inputs: tuple[str, ...]
    instructions: Sequence[Instruction]
    outputs: tuple[str, ...]


class Branch(NamedTuple):
    label: str
    inputs: tuple[str, ...]  # the condition, and then the outer values that the blocks read
    outputs: tuple[str, ...]
    blocks: tuple[Block, Block]  # for true, and for false

    def build(self, named: dict[str, Any], budget: limits.FoldingBudget) -> None:
        """As a computation's, if the condition is known while the graph is built."""
        if (condition := known(named[self.inputs[0]])).size != 1:
            raise ModelError(
                f"{self.label}: it needs one number, not an array of shape {condition.shape}"
            )
        block = self.blocks[not condition.item()]
        for instruction in block.instructions:
            instruction.build(named, budget)
        named.update((a, named[b]) for a, b in zip(self.outputs, block.outputs, strict=True) if a)


class Loop(NamedTuple):
    """The body takes the trip's number, the condition and the carried values.

    It gives the condition, the carried values, and then the values to collect.
    """

    label: str
    inputs: tuple[str, ...]  # the trip count, the condition, the carried values, the outer values
    outputs: tuple[str, ...]  # the carried values, and then the list of what each trip collected
    body: Block

    def build(self, *_: Any) -> None:
        raise NeedsControlFlow


class PythonStep(NamedTuple):
    """A call of a function in the package `python_steps`, on NumPy arrays."""

    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    function: str  # as `module.name`
    options: Mapping[str, Any]

    @property
    def call(self) -> PythonCall:
        return PythonCall(self.label, self.function, self.options)

    def build(self, *_: Any) -> None:
        raise NeedsControlFlow


Instruction: TypeAlias = Computation | Branch | Loop | PythonStep
FreshName: TypeAlias = Callable[[str], str]
"""Makes a name that no other value has, from one that may be taken."""
