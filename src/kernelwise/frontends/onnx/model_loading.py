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
from kernelwise.frontends.onnx import declarations, external_data, files, reader
from kernelwise.frontends.onnx.function_bodies import all_nodes
from kernelwise.frontends.onnx.loaded_graph import LoadedGraph
from kernelwise.frontends.onnx.model_contents import ModelContents, entry_name
from kernelwise.frontends.onnx.ports import Port
from kernelwise.frontends.onnx.protos import ModelProto, TensorProto
from kernelwise.runtime import cache_writer, program_cache
from kernelwise.runtime.cache_writer import Arrays, dtype_text


def _contents(
    name: str,
    digest: str,
    metadata: tuple[Any, ...],
    overridable: tuple[Port, ...],
    loaded: LoadedGraph,
) -> ModelContents:
    ports = loaded.inputs, loaded.outputs, overridable
    return ModelContents(name, digest, metadata, *ports, loaded.flow, lambda: loaded)


def assemble_graph(
    stripped: bytes, constants: Mapping[str, np.ndarray], widened: Mapping[str, np.dtype]
) -> LoadedGraph:
    return reader.read(ModelProto.FromString(stripped), None, None, constants, widened)


def assemble_contents(
    name: str, digest: str, metadata: tuple[Any, ...], overridable: tuple[Port, ...], *graph: Any
) -> ModelContents:
    return _contents(name, digest, metadata, overridable, assemble_graph(*graph))


def _external_locations(model: ModelProto) -> Iterator[str]:
    tensors = list(model.graph.initializer)
    for node in all_nodes([*model.graph.node, *(x for each in model.functions for x in each.node)]):
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.g.initializer]
    tensors += [attribute.t for each in model.functions for attribute in each.attribute_proto]
    for tensor in tensors:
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
        loaded.stripped,
        [
            [(port.name, dtype_text(port.dtype), port.extents) for port in ports]
            for ports in (contents.inputs, contents.inferred_outputs, contents.overridable)
        ],
        contents.flow and contents.flow.as_tuples(),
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
    metadata, overridable = declarations.metadata(parsed), declarations.overridable_weights(parsed)
    contents = _contents(name, digest, astuple(metadata), overridable, loaded)
    if known and external is not None:
        record = partial(_record, contents, external)
        cache_writer.write_later(entry_name(file_digest), f"{name}: nodes and weights", record)
    return contents
