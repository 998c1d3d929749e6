"""Reads a model from its file, and has it stored for the next process."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx import declarations, external_data, files, reader, stripped_model
from kernelwise.frontends.onnx.loaded_graph import LoadedGraph
from kernelwise.frontends.onnx.model_contents import ModelContents, entry_name
from kernelwise.frontends.onnx.protos import ModelProto, TensorProto
from kernelwise.runtime import cache_writer, program_cache
from kernelwise.runtime.cache_writer import Arrays, dtype_text


def _contents(
    name: str, digest: str, metadata: tuple[Any, ...], stripped: bytes, loaded: LoadedGraph
) -> ModelContents:
    ports = loaded.inputs, loaded.outputs, loaded.static_inputs
    return ModelContents(name, digest, metadata, stripped, *ports, lambda: loaded)


def assemble_graph(
    stripped: bytes, constants: Mapping[str, np.ndarray], widened: Mapping[str, np.dtype]
) -> LoadedGraph:
    return reader.read(stripped_model.with_constants(stripped, constants), None, widened)


def assemble_contents(
    name: str, digest: str, metadata: tuple[Any, ...], stripped: bytes, *weights: Any
) -> ModelContents:
    return _contents(name, digest, metadata, stripped, assemble_graph(stripped, *weights))


def _external_locations(model: ModelProto) -> Iterator[str]:
    attributes = (attribute.t for node in model.graph.node for attribute in node.attribute)
    for tensor in (*model.graph.initializer, *attributes):
        if tensor.data_location == TensorProto.EXTERNAL:
            yield {entry.key: entry.value for entry in tensor.external_data}.get("location", "")


def _external_digests(locations: set[str], path: Path | None) -> dict[str, str] | None:
    """None if a file may not be read. The reader says why, if the model needs it."""
    with suppress(ModelError, OSError, ValueError):
        digest = program_cache.digest_of_file
        return {place: digest(external_data.locate(path, place)) for place in sorted(locations)}
    return None


def _record(contents: ModelContents, external: dict[str, str], arrays: Arrays) -> tuple[Any, ...]:
    loaded = contents.loaded
    return (
        contents.digest,
        external,
        contents.metadata,
        contents.stripped,
        [
            [(port.name, dtype_text(port.dtype), port.extents) for port in ports]
            for ports in (contents.inputs, contents.inferred_outputs)
        ],
        contents.static_inputs,
        {name: arrays.add(array) for name, array in loaded.constants.items()},
        {name: dtype_text(dtype) for name, dtype in loaded.widened.items()},
    )


def read_contents(name: str, source: Any) -> ModelContents:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    caches = program_cache.is_usable()
    try:
        parsed, file_digest, detached = files.parse(path or source, caches)
        locations = set(_external_locations(parsed)) if file_digest else set()
        external = _external_digests(locations, path)
        loaded = reader.read(parsed, path, detached=detached)
    except ModelError as error:
        raise ModelError(f"cannot load {name}: {error}") from None
    # A file that changed while it was being read must not be stored under either content.
    known = file_digest and external is not None and external == _external_digests(locations, path)
    digest = program_cache.digest(file_digest, external) if known else ""
    metadata, stripped = declarations.metadata(parsed), stripped_model.strip_weights(parsed, loaded)
    contents = _contents(name, digest, astuple(metadata), stripped, loaded)
    if known and external is not None:
        record = partial(_record, contents, external)
        cache_writer.write_later(entry_name(file_digest), f"{name}: nodes and weights", record)
    return contents
