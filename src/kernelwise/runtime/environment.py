"""Digests of what a stored program depends on, besides the call that it was made for."""

import os
import sys
import time
from contextlib import suppress
from functools import cache
from stat import S_ISREG

import numpy as np

from kernelwise.core.system import hardware
from kernelwise.core.system.cache_folder import cache_root
from kernelwise.runtime import program_cache

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# A file's times may not show a second change within this long of the first.
_SETTLED_NS = 2 * 10**9


def _files(folder: str, suffixes: tuple[str, ...]) -> list[tuple[str, int, int, int, int]]:
    files, folders = [], [folder]
    while folders:
        with suppress(OSError):
            for entry in os.scandir(folders.pop()):
                if entry.name.endswith(suffixes):
                    try:
                        found = entry.stat()
                    except OSError:  # it has just gone, or is a broken link
                        continue
                    if S_ISREG(found.st_mode):
                        times = found.st_ctime_ns, found.st_mtime_ns
                        files.append((entry.path, *times, found.st_size, found.st_ino))
                elif entry.name != "__pycache__" and entry.is_dir():
                    folders.append(entry.path)
    return files


def digest_of_folder(folder: str, suffixes: tuple[str, ...]) -> str:
    """Of its files' names and contents, wherever it is and whatever their times are.

    Reading them all is slow, so the answer is stored under their inodes and times of change.
    """
    files = sorted(_files(folder, suffixes))
    name = f"folders/{program_cache.digest(files)}"
    if files and (known := program_cache.read(name)):
        known.note_use()
        return str(known.record)
    contents = {path[len(folder) :]: program_cache.digest_if_readable(path) for path, *_ in files}
    found = program_cache.digest(contents)
    if (
        files
        and all(contents.values())
        and time.time_ns() - max(changed for _, changed, *_ in files) > _SETTLED_NS
    ):
        from kernelwise.runtime.cache_writer import write_later

        write_later(name, "", lambda _: found)
    return found


@cache
def _code_digest() -> str:
    return digest_of_folder(_PACKAGE, (".py", ".so"))


def software() -> tuple[str, ...]:
    version = sys.modules["kernelwise"].__version__  # a frozen application has no files to read
    return _code_digest(), version, np.__version__, sys.implementation.cache_tag, sys.platform


@cache
def machine() -> tuple[object, ...]:
    host, named = hardware.host(), os.environ.get("KERNELWISE_CPU", "").strip().lower()
    return *host._replace(features=frozenset()), sorted(host.features), named


@cache
def _digest_of_store(root: str) -> str:
    return digest_of_folder(f"{root}/tuning", (".json",))


def tuning_store() -> str:
    """The stored tuning results, as they were when this process last looked or changed them."""
    return _digest_of_store(cache_root())


def note_tuning() -> None:
    _digest_of_store.cache_clear()
