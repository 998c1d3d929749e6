"""Caches compiled kernels on disk. An entry that is missing, damaged or another user's is a miss.

A file's name is the digest of its key. It holds a SHA-256 of that name and the code, then the code.
"""

import hashlib
import os
from pathlib import Path

from kernelwise.core.system.cache_folder import is_trusted, open_trusted
from kernelwise.core.system.files import cache_folder, trim_folder, write_cache_file

_FOLDER = "objects"
MAX_FILES = 20_000
MAX_BYTES = 256 << 20
_WRITES_PER_TRIM = 256
_CHECKSUM_BYTES = 32


def folder() -> Path:
    return cache_folder() / _FOLDER


def entry_name(*key: str) -> str:
    return hashlib.sha256("\0".join(key).encode()).hexdigest()[:40] + ".o"


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    try:
        with open(open_trusted(str(folder() / name))[0], "rb") as file:
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return code if checksum == _checksum(name, code) and is_trusted(_FOLDER) else None


def write(name: str, code: bytes) -> None:
    written = is_trusted(_FOLDER) and write_cache_file(
        folder() / name, _checksum(name, code) + code
    )
    # Listing a full folder is slow. Trimming at random lets short-lived processes trim it too.
    if written and os.urandom(1)[0] % _WRITES_PER_TRIM == 0:
        trim_folder(folder(), MAX_FILES, MAX_BYTES)
