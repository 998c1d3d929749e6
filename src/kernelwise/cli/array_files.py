"""Reads and writes NumPy's files, without ever pickling."""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from kernelwise.cli.stored_arrays import StoredArray
from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ArgumentError
from kernelwise.core.system.files import atomic_replace, replaceable

_ZIP_MAGIC = b"PK"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError)


class ArrayFile:
    """A .npy file, whose one array has the empty key, or an .npz file."""

    def __init__(self, path: Path, file: IO[bytes], archive: zipfile.ZipFile | None) -> None:
        self.path, self._file, self.archive = path, file, archive
        self.members = {
            member.filename.removesuffix(".npy"): member
            for member in (archive.infolist() if archive else ())
            if member.filename.endswith(".npy")
        }
        self.keys = list(self.members) if archive else [""]
        if not self.keys:
            raise ArgumentError(f"{path} holds no arrays")

    def require(self, key: str) -> None:
        if key not in self.members:
            held = f"its arrays are {self.keys}" if self.archive else "it is not an .npz file"
            raise ArgumentError(f"{self.path} has no array {key!r}: {held}")

    def open_member(self, member: zipfile.ZipInfo) -> IO[bytes]:
        assert self.archive is not None
        if member.flag_bits & 1:
            raise ArgumentError(f"{self.path} is encrypted")
        return self.archive.open(member)

    @contextmanager
    def array(self, key: str, scratch: Path | None = None) -> Iterator[StoredArray]:
        """Open one array. An archive cannot seek, so tiled reads unpack it under `scratch`."""
        if self.archive is None:
            size = self._file.seek(0, os.SEEK_END)
            self._file.seek(0)
            yield StoredArray.from_header(self._file, str(self.path), size)
            return
        member = self.members[key]
        with self.open_member(member) as file, ExitStack() as stack:
            source = file if scratch is None else stack.enter_context(_spooled(file, scratch))
            yield StoredArray.from_header(source, f"{key!r} in {self.path}", member.file_size)

    def load(self, key: str) -> np.ndarray:
        with self.array(key) as stored:
            array = stored.read(tuple(map(range, stored.shape)))
        return array.T if stored.fortran else array


@contextmanager
def _spooled(file: IO[bytes], folder: Path | None) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile(dir=folder) as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy


@contextmanager
def reading(path: Path) -> Iterator[ArrayFile]:
    """Open a file or a pipe. Its format is detected from the content, not from the name."""
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if not file.seekable():
            file = stack.enter_context(_spooled(file, None))
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
        if start == np.lib.format.MAGIC_PREFIX:
            yield ArrayFile(path, file, None)
        elif start.startswith(_ZIP_MAGIC):
            try:
                yield ArrayFile(path, file, stack.enter_context(zipfile.ZipFile(file)))
            except _ZIP_ERRORS as error:
                raise ArgumentError(f"{path} is damaged: {str(error) or 'it ends early'}") from None
        else:
            raise ArgumentError(f"{path} is not a .npy file or an .npz file")


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` once it is complete and synced to disk."""
    path = replaceable(path)
    with atomic_replace(path) as temporary, temporary.open("xb") as file:
        if path.exists():
            shutil.copymode(path, temporary)
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_array(file: IO[bytes], array: np.ndarray) -> None:
    """Write a .npy file. The format has no bfloat16, so that is widened exactly to float32."""
    plain = array.astype(np.float32) if dtypes.is_bfloat16(array.dtype) else array
    np.lib.format.write_array(file, plain, allow_pickle=False)


def _stays_inside(name: str) -> bool:
    """Whether a member of this name would be unpacked within the archive's folder."""
    parts = name.replace("\\", "/").split("/")
    plain = name.isprintable() and len(name) < 200 and name[1:2] != ":"
    return plain and not {"", ".", ".."} & set(parts)


def write_archive(file: IO[bytes], names: Sequence[str], arrays: Sequence[np.ndarray]) -> list[str]:
    """Write an .npz file and return its keys. An unsafe or repeated name becomes `output_<n>`."""
    keys: list[str] = []
    with zipfile.ZipFile(file, "w") as archive:
        for index, (key, array) in enumerate(zip(names, arrays, strict=True)):
            if not _stays_inside(key) or key in keys:
                key = f"output_{index}"
                while key in names:
                    key += "_"
            keys.append(key)
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                write_array(member, array)
    return keys
