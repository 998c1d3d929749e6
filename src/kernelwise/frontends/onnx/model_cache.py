"""Finds a model in the cache by its content, so that a warm start parses nothing.

The entry has the ports and the metadata. It also has the nodes and the weights, so that a program
for another shape can still be made after the model's file has been replaced or deleted.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128_hexdigest

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.flow import Flow
from kernelwise.frontends.onnx.model_contents import ModelContents, entry_name
from kernelwise.frontends.onnx.ports import Port
from kernelwise.runtime import program_cache
from kernelwise.runtime.program_cache import array_at, digest_if_readable, dtype_from

if TYPE_CHECKING:
    from kernelwise.frontends.onnx.loaded_graph import LoadedGraph


def _ports(stored: list[Any]) -> tuple[Port, ...]:
    return tuple([Port(name, dtype_from(dtype), extents) for name, dtype, extents in stored])


def _stored_contents(name: str, path: str | None, file_digest: str) -> ModelContents | None:
    if not (entry := program_cache.read(entry_name(file_digest))):
        return None
    digest, external, metadata, stripped, ports, flow, places, widened = entry.record
    for location, expected in external.items():
        if (
            not path
            or digest_if_readable(os.path.join(os.path.dirname(path), location)) != expected
        ):
            return None
    # The weights are mapped now, so that eviction cannot take them, but are read only if needed.
    if (files := entry.map_files(check=False)) is None or not (path or entry.are_intact_on_disk()):
        return None
    entry.note_use()
    inputs, outputs, overridable = map(_ports, ports)
    where = path and os.path.abspath(path)

    def load() -> LoadedGraph:
        from kernelwise.frontends.onnx import model_loading

        if entry.are_intact(files):
            constants = {key: array_at(place, files) for key, place in places.items()}
            narrow = {key: dtype_from(dtype) for key, dtype in widened.items()}
            return model_loading.assemble_graph(stripped, constants, narrow)
        with suppress(OSError, ModelError):
            if where and (again := model_loading.read_contents(name, where)).digest == digest:
                return again.loaded
        raise ModelError(
            f"{name}: its weights in the cache are damaged, and its file is no longer the one that "
            "was loaded; load it again"
        )

    flow = flow and Flow.from_tuples(flow)
    contents = ModelContents(name, digest, metadata, inputs, outputs, overridable, flow, load)
    contents.inferred_outputs = outputs
    return contents


def load_contents(source: Any) -> ModelContents:
    """`source` is a path, the bytes of a file, or a `ModelProto`."""
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    name = repr(os.path.basename(os.path.normpath(path)))[1:-1] if path is not None else "model"
    if program_cache.is_usable():
        content = xxh3_128_hexdigest(source) if isinstance(source, bytes | bytearray) else None
        file_digest = digest_if_readable(path) if path else content
        if file_digest and (found := _stored_contents(name, path, file_digest)):
            return found
    from kernelwise.frontends.onnx.model_loading import read_contents

    return read_contents(name, source)
