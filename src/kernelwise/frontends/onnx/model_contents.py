"""What a loaded model holds. A warm start needs only its ports, so the rest is made on demand."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernelwise.core.system.locks import cached_property
from kernelwise.frontends.onnx.ports import Port
from kernelwise.runtime import environment, program_cache

if TYPE_CHECKING:
    from kernelwise.frontends.onnx.loaded_graph import LoadedGraph


def entry_name(file_digest: str) -> str:
    return f"models/{program_cache.digest(file_digest, environment.software())}"


class ModelContents:
    def __init__(
        self,
        name: str,
        digest: str,
        metadata: tuple[Any, ...],
        stripped: bytes,
        inputs: tuple[Port, ...],
        outputs: tuple[Port, ...],
        static_inputs: frozenset[str],
        load: Callable[[], LoadedGraph],
    ) -> None:
        """`digest` is of the model's files, or empty. `stripped` is the model without weights."""
        self.name, self.digest, self.metadata, self.stripped = name, digest, metadata, stripped
        self.inputs, self.outputs, self.static_inputs = inputs, outputs, static_inputs
        self._load = load

    @cached_property
    def loaded(self) -> LoadedGraph:
        return self._load()

    @cached_property
    def inferred_outputs(self) -> tuple[Port, ...]:
        from kernelwise.frontends.onnx.stripped_model import inferred_outputs

        return inferred_outputs(self.stripped, self.loaded)
