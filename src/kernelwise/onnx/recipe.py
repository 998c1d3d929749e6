"""A model as it is kept after loading: its weights, and rules to follow for each input shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernelwise.core.errors import Error, ModelError
from kernelwise.onnx import limits, values
from kernelwise.onnx.declarations import Port
from kernelwise.onnx.operators.declare import Operator, Rule
from kernelwise.onnx.values import Value


class Instruction(NamedTuple):
    """One node of the model. A name is empty where an input or output is left out."""

    label: str
    operator: Operator
    rule: Rule
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dtypes: tuple[np.dtype, ...]  # of the outputs

    def follow(self, named: Mapping[str, Value], allowance: limits.Allowance) -> dict[str, Value]:
        arguments, results = [named[name] if name else None for name in self.inputs], {}
        try:
            given = self.rule(*arguments)
            listed = given if isinstance(given, list) else [given]
            # A rule may compute in a wider dtype, and leave out the outputs that nothing reads.
            for name, value, dtype in zip(self.outputs, listed, self.dtypes, strict=False):
                results[name] = value = values.cast(value, dtype)
                limits.require_size(value.shape, dtype)
                if isinstance(value, np.ndarray) and arguments and value is not arguments[0]:
                    allowance.spend(value)
        except (Error, ValueError, ArithmeticError, IndexError) as error:
            shown = [f"{x.dtype}{list(x.shape)}" for x in arguments if x is not None]
            cause = str(error).removeprefix("it: ")
            raise ModelError(f"{self.label}, on {', '.join(shown)}: {cause}") from None
        return results


class Recipe(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[str, np.ndarray]
    instructions: Sequence[Instruction]
    deciding: frozenset[str]  # the inputs whose values decide a shape

    def follow(self, inputs: Sequence[Value]) -> list[Value]:
        named: dict[str, Value] = {**self.constants}
        named.update(zip((port.name for port in self.inputs), inputs, strict=True))
        allowance = limits.Allowance()
        with np.errstate(all="ignore"):
            for instruction in self.instructions:
                named.update(instruction.follow(named, allowance))
        return [named[port.name] for port in self.outputs]
