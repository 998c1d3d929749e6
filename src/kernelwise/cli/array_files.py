"""Reads and writes NumPy's files, without ever pickling."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from kernelwise.core import dtypes
from kernelwise.core.errors import ArgumentError


def read_array(path: Path) -> np.ndarray:
    """Mapped, not loaded, so it may be larger than memory."""
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            raise ArgumentError(f"{path} is not a .npy file")
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)  # type: ignore[no-any-return]
    except Exception as error:  # a damaged header fails in NumPy's parser in many ways
        raise ArgumentError(f"{path} is damaged or does not hold plain numbers: {error}") from None


def write_array(file: IO[bytes], array: np.ndarray) -> None:
    """The format has no bfloat16, and float32 holds every one."""
    plain = array.astype(np.float32) if dtypes.is_bfloat16(array.dtype) else array
    np.lib.format.write_array(file, plain, allow_pickle=False)


def _stays_inside(name: str) -> bool:
    """Whether a member of this name would be unpacked within the archive's folder."""
    parts = name.replace("\\", "/").split("/")
    plain = name.isprintable() and len(name) < 200 and name[1:2] != ":"
    return plain and not {"", ".", ".."} & set(parts)


def write_archive(file: IO[bytes], names: Sequence[str], arrays: Sequence[np.ndarray]) -> list[str]:
    """Gives each array's key: its name, or `output_` and its number if that is not safe."""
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
