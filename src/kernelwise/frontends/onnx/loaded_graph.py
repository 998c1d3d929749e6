"""A model after loading: its weights, and the instructions that build a graph for given inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.flow import Flow
from kernelwise.frontends.onnx.instructions import Instruction
from kernelwise.frontends.onnx.ports import Port
from kernelwise.graph.ir import builder, limits
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.nodes import Node


class Region(NamedTuple):
    """Instructions that become one graph, and so one program."""

    instructions: Sequence[Instruction]
    arrays: tuple[str, ...]  # its inputs
    sizes: tuple[tuple[str, np.dtype], ...]  # further inputs, whose values decide shapes
    results: tuple[tuple[str, np.dtype | None], ...]  # with a dtype if it is the model's output


class LoadedGraph(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[str, np.ndarray]
    widened: Mapping[str, np.dtype]  # the declared dtype of each constant that is held as float32
    instructions: Sequence[Instruction]
    stripped: bytes  # the same model as ONNX, without the constants
    flow: Flow | None  # None if the whole model is one graph
    regions: Sequence[Region]  # that the flow calls

    @property
    def size_inputs(self) -> set[str]:
        """The inputs whose own values decide a shape."""
        sizes = {name for region in self.regions for name, _ in region.sizes}
        return sizes & {port.name for port in self.inputs}

    def build(self, inputs: Sequence[Value], region: Region | None = None) -> list[Value]:
        """The results of a region, for its arrays and then its sizes. The default is the model."""
        region = region or Region(
            self.instructions,
            tuple(port.name for port in self.inputs),
            (),
            tuple((port.name, port.dtype) for port in self.outputs),
        )
        given = dict(zip([*region.arrays, *dict(region.sizes)], inputs, strict=True))
        named: dict[str, Any] = {"": None, **self.constants, **given}
        budget = limits.FoldingBudget()
        with np.errstate(all="ignore"):
            for instruction in region.instructions:
                instruction.build(named, budget)
                # A branch may be built again for one output, when another is already a size.
                named.update((name, given[name]) for name in instruction.outputs if name in given)
            return [_as_result(name, dtype, named[name]) for name, dtype in region.results]

    def build_checked(self, given: Sequence[Any]) -> list[Value]:
        """The model's outputs, for inputs that are nodes or arrays and may not fit its ports."""
        inputs = [value if isinstance(value, Node) else np.asarray(value) for value in given]
        for port, value in zip(self.inputs, inputs, strict=True):
            port.require_like(value)
        return self.build(inputs)


def _as_result(name: str, dtype: np.dtype | None, value: Value) -> Value:
    dtype = value.dtype if dtype is None else dtype
    try:
        limits.require_size(value.shape, dtype)
        return builder.cast(value, dtype)
    except ModelError as error:
        raise ModelError(f"output {name!r}: {error}") from None
