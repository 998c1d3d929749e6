"""Finds and reads the files beside a model that hold its weights, and no other files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

import numpy as np

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.protos import TensorProto

# What stands in a repository for a large file that has not been fetched, by how it begins.
_POINTERS = {
    b"version https://git-lfs": "a Git LFS pointer",
    b"/annex/objects/": "a git-annex pointer",
    b"# xet version": "a Xet pointer",
}
_BLOBS = "blobs"


def pointer_kind(content: bytes) -> str | None:
    return next((kind for start, kind in _POINTERS.items() if content.startswith(start)), None)


def _link_targets(path: Path) -> Iterator[Path]:
    """Each file that a link leads through, and the one at which it ends."""
    while path.is_symlink():
        target = path.parent / path.readlink()
        path = target.parent.resolve() / target.name
        yield path


def _cache_folders(model: Path) -> Iterator[Path]:
    """Where a download cache that holds the model as a link may keep its data.

    Hugging Face's links a file to its repository's `blobs` folder, and from there perhaps to a
    subfolder of the `blobs` that all repositories share.
    """
    for target in _link_targets(model):
        yield target.parent
        for folder in target.parents[:2]:
            if folder.name == _BLOBS:
                yield from (folder, (folder.parent.parent / _BLOBS).resolve())


def locate(model: Path | None, location: str) -> Path:
    """A model could otherwise read any file of the user's into its outputs."""
    if model is None:
        raise ModelError(f"its data is in the external file {location!r}: load the model by path")
    path, folders = Path(os.path.realpath(model.parent / location)), [model.parent.resolve()]
    if ".." not in Path(os.path.normpath(location)).parts:
        folders += _cache_folders(model)
    if os.path.isabs(location) or not any(map(path.is_relative_to, folders)):
        raise ModelError(f"the external data file {location!r} is outside the model's folder")
    if not path.is_file():
        raise ModelError(f"the external data file {location!r} is missing")
    return path


def read(
    tensor: TensorProto, dtype: np.dtype, shape: Sequence[int], model: Path | None
) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, count = entries.get("location", ""), prod(shape)
    path, size = locate(model, location), count * dtype.itemsize
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    if offset < 0 or length != size:
        raise ModelError(f"it needs {size} bytes, not {length} from offset {offset}")
    with path.open("rb") as file:
        if kind := pointer_kind(file.read(max(map(len, _POINTERS)))):
            raise ModelError(
                f"the external data file {location!r} is {kind}, and the data has not been fetched"
            )
    if offset + size > path.stat().st_size:
        raise ModelError(f"the external data file {location!r} is truncated")
    return np.fromfile(path, dtype, count, offset=offset).reshape(shape)
