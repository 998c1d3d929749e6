"""Runs a model under `skip_padding`: one program finds the real tokens, and another runs them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelwise.dispatch.calls.size_history import SizeName
from kernelwise.frontends.onnx.model_contents import ModelContents
from kernelwise.frontends.onnx.model_function import ModelFunction

if TYPE_CHECKING:
    from kernelwise.graph.ir.builder import Value
    from kernelwise.graph.passes.skip_padding.proof import Proof


class _Part(ModelFunction):
    """Its first arguments are the model's inputs."""

    def __init__(self, contents: ModelContents, part: str) -> None:
        self._set_up(contents, part)

    def _proof(self, given: Sequence[Any]) -> Proof:
        from kernelwise.graph.ir.builder import as_node
        from kernelwise.graph.passes.simplify import simplify
        from kernelwise.graph.passes.skip_padding.proof import Proof

        results = super()._build(given[: len(self._contents.inputs)])
        return Proof(simplify([*map(as_node, results)], is_model=True))


class _Checker(_Part):
    """Gives which tokens are real, each mask's form, and a flag for each fault."""

    _always_a_tuple = True

    def _build(self, given: Sequence[Any]) -> list[Value]:
        from kernelwise.graph.ir.builder import concatenate
        from kernelwise.graph.passes.skip_padding.conditions import conditions
        from kernelwise.graph.passes.skip_padding.proof import MustRunAll

        try:
            real, forms, faults = conditions(self._proof(given))
        except MustRunAll:
            return [np.ones((1, 1), bool), np.zeros(1, np.uint8), np.ones(1, bool)]
        return [real, concatenate(forms, None), concatenate([*faults.values()], None)]

    def reason(self, inputs: Sequence[Any]) -> str:
        """Why all positions must be run, for inputs that have a fault."""
        from kernelwise.graph.ir.builder import parameter
        from kernelwise.graph.passes.skip_padding.conditions import conditions
        from kernelwise.graph.passes.skip_padding.proof import MustRunAll

        try:
            given = [parameter(n, x.shape, x.dtype) for n, x in enumerate(inputs)]
            return [*conditions(self._proof(given)).faults][int(self(*inputs)[2].argmax())]
        except MustRunAll as cause:
            return str(cause)


class _Packed(_Part):
    """After the inputs it takes the three arrays of `Tokens`, and the masks' forms as bytes."""

    def _build(self, given: Sequence[Any]) -> list[Value]:
        from kernelwise.graph.passes.skip_padding.packing import Tokens, packed_results

        *tokens, forms = given[len(self._contents.inputs) :][:4]
        return [*packed_results(self._proof(given), Tokens(*tokens), forms)]

    def _declared_sizes(self, values: tuple[Any, ...]) -> Collection[SizeName]:
        first = len(self._contents.inputs)
        return [*super()._declared_sizes(values), *((first + n, 0) for n in range(3))]

    def _labels(self, values: tuple[Any, ...], names: tuple[str, ...]) -> list[str]:
        return super()._labels(values, ("tokens", "positions", "sequences", "", *names))


class PaddingRunner:
    def __init__(self, contents: ModelContents) -> None:
        self._has_flow = contents.flow is not None
        self._checker = _Checker(contents, "padding")
        self.packed = _Packed(contents, "real tokens")

    def _obstacle(self, inputs: Sequence[Any]) -> str | None:
        if self._has_flow:
            return "the model has control flow, or a shape that depends on data"
        on_host = all(type(x) is np.ndarray for x in inputs)
        return None if on_host else "the inputs are on a GPU"

    def arguments(self, inputs: Sequence[Any]) -> tuple[Any, ...] | None:
        """Those of `packed`, or None if all positions must be run."""
        if self._obstacle(inputs):
            return None
        real, forms, faults = self._checker(*inputs)
        if faults.any():
            return None
        positions = np.flatnonzero(real)
        rows = np.full(real.size, len(positions))
        rows[positions] = np.arange(len(positions))
        return *inputs, positions, rows, real.sum(1).cumsum(), forms.tobytes()

    def note(self, inputs: Sequence[Any]) -> str:
        """What a report says of the option."""
        if given := self.arguments(inputs):
            positions, rows = given[len(inputs) :][:2]
            return f"Padding: {len(positions)} of {len(rows)} positions are computed."
        reason = self._obstacle(inputs) or self._checker.reason(inputs)
        return f"Padding: all positions are computed, because {reason}."
