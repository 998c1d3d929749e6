"""What a loaded model holds. A warm start needs only its ports, so the rest is made on demand."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernelwise.core.system.locks import cached_property
from kernelwise.frontends.onnx.flow import Flow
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
        inputs: tuple[Port, ...],
        outputs: tuple[Port, ...],
        overridable: tuple[Port, ...],
        flow: Flow | None,
        load: Callable[[], LoadedGraph],
    ) -> None:
        """`digest` is of the model's files, or empty. `overridable` are inputs with weights."""
        self.name, self.digest, self.metadata, self.flow = name, digest, metadata, flow
        self.inputs, self.outputs, self.overridable = inputs, outputs, overridable
        self._load = load

    @cached_property
    def loaded(self) -> LoadedGraph:
        return self._load()

    @cached_property
    def inferred_outputs(self) -> tuple[Port, ...]:
        from kernelwise.frontends.onnx.stripped_model import inferred_outputs

        return inferred_outputs(self.loaded)
