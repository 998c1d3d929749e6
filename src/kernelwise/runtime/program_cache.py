"""Reads the cache of programs. Whatever is missing, damaged or another user's is a miss.

An entry is a small file: a checksum of its name and content, then a marshalled label, list of
arrays and record. An array is a file of raw bytes under `arrays/`, named by their digest. So all
programs and processes that use it map the same pages. Files are replaced, and never rewritten.
"""

from __future__ import annotations

import marshal
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_hexdigest

from kernelwise import _kwnative
from kernelwise.core.errors import ArgumentError
from kernelwise.core.system.cache_folder import cache_root, is_trusted, open_trusted

FOLDER, ARRAYS = "programs", "arrays"
DEFAULT_MEBIBYTES = 4096
# Smaller arrays share a file, as mapping a file costs as much as reading this many bytes.
OWN_FILE_BYTES = 128 << 10
_CHECKSUM_BYTES = 16
_READ_BYTES = 256 << 10  # at once, so that they are hashed while they are in the CPU's cache

ArrayPlace: TypeAlias = tuple[int, int, str, tuple[int, ...], tuple[int, ...]]
"""Which of an entry's files holds an array, at what offset, and its dtype, shape and strides."""

mapped: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()
"""The files whose digests have been checked."""
bypassed = False
"""Set once this process knows something that programs depend on and no key can hold."""


def bypass() -> None:
    global bypassed
    bypassed = True


def max_bytes() -> int:
    text = os.environ.get("KERNELWISE_PROGRAM_CACHE_MB", "").strip()
    if text and not text.isdecimal():
        raise ArgumentError(f"KERNELWISE_PROGRAM_CACHE_MB must be a whole number, not {text!r}")
    return int(text or DEFAULT_MEBIBYTES) << 20


def folder() -> str:
    return f"{cache_root()}/{FOLDER}"


def is_usable() -> bool:
    return max_bytes() > 0 and is_trusted(FOLDER)


def digest(*parts: Any) -> str:
    """Of values whose `repr` says all about them."""
    return xxh3_128_hexdigest(ascii(parts).encode())


def digest_of_file(path: str | os.PathLike[str]) -> str:
    state, buffer = xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            state.update(buffer[:count])
    return state.hexdigest()


def digest_if_readable(path: str) -> str | None:
    """None unless it is a regular file. Reading would use up a pipe, and a device may not end."""
    with suppress(OSError, ValueError):
        return digest_of_file(path) if os.path.isfile(path) else None
    return None


def checksum(name: str, content: bytes | memoryview) -> bytes:
    return xxh3_128_digest(os.fsencode(name) + xxh3_128_digest(content))


class Entry:
    def __init__(self, path: str, label: str, files: list[str], record: Any) -> None:
        self.path, self.label, self.files, self.record = path, label, files, record

    def note_use(self) -> None:
        """Eviction goes by this time. Arrays are not touched, as a container would copy them."""
        with suppress(OSError):
            os.utime(self.path)

    def map_files(self, check: bool = True) -> list[np.ndarray] | None:
        """Without `check`, no page is read, and the caller must call `are_intact` before use."""
        try:
            contents = [_map(name, check) for name in self.files]
        except OSError:
            return None
        return contents if not check or self.are_intact(contents) else None

    def are_intact_on_disk(self) -> bool:
        """As `are_intact`, but no page becomes part of this process's memory."""
        return all(digest_if_readable(f"{folder()}/{ARRAYS}/{n}") == n for n in self.files)

    def are_intact(self, contents: list[np.ndarray]) -> bool:
        for name, content in zip(self.files, contents, strict=True):
            if mapped.get(name) is not content:
                if xxh3_128_hexdigest(content.data) != name:
                    return False
                mapped[name] = content
        return True


def _map(name: str, populate: bool) -> np.ndarray:
    if (known := mapped.get(name)) is not None:
        return known
    descriptor, size = open_trusted(f"{folder()}/{ARRAYS}/{name}")
    try:
        return _kwnative.map_file(descriptor, size, populate)
    finally:
        os.close(descriptor)


def read(name: str, within: str | None = None) -> Entry | None:
    """The entry of this name, in the cache's folder or in the one that is given."""
    path = f"{within or folder()}/{name}"
    try:
        descriptor, size = open_trusted(path)
        try:
            content = memoryview(os.read(descriptor, min(size, 1 << 30)))
        finally:
            os.close(descriptor)
        body = content[_CHECKSUM_BYTES:]
        return (
            Entry(path, *marshal.loads(body))
            if content[:_CHECKSUM_BYTES] == checksum(name, body)
            else None
        )
    except (OSError, ValueError, EOFError, TypeError):  # another version may have written it
        return None


def entries_in(name: str, prefix: str = "") -> Iterator[Entry]:
    """The entries of one of the cache's folders, in the order of their names."""
    with suppress(OSError):
        names = sorted(each for each in os.listdir(f"{folder()}/{name}") if each.startswith(prefix))
        yield from filter(None, (read(f"{name}/{each}") for each in names))


def dtype_from(text: str) -> np.dtype:
    """The text is NumPy's `str` of a dtype, or the name of one of ml_dtypes'."""
    if not text.isidentifier():
        return np.dtype(text)
    if text != "bfloat16":
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, text)
        return np.dtype(scalar)
    from kernelwise.core.arrays.dtypes import bfloat16

    return bfloat16()


def array_at(place: ArrayPlace, contents: list[np.ndarray]) -> np.ndarray:
    file, offset, dtype, shape, strides = place
    return np.ndarray(shape, dtype_from(dtype), contents[file], offset, strides)


def shared(array: np.ndarray) -> np.ndarray:
    """The mapped bytes that equal a constant's, if there are any. Otherwise the constant."""
    if not mapped or array.nbytes < OWN_FILE_BYTES or not array.flags.forc:
        return array
    return mapped.get(xxh3_128_hexdigest(array.ravel("K").view(np.uint8).data), array)
