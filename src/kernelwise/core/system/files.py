"""The cache folder, and atomic replacement of files so that no reader sees one half written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from kernelwise.core.errors import ArgumentError
from kernelwise.core.system.cache_folder import cache_root


def cache_folder() -> Path:
    """The user's cache folder. It may not exist yet."""
    return Path(cache_root())


def replaceable(path: Path) -> Path:
    """The path that a rename should replace. It follows a symlink, and refuses a device or pipe."""
    if path.exists() and not path.is_file():
        raise ArgumentError(f"{path} is not a regular file, so it cannot be written")
    return Path(os.path.realpath(path)) if path.is_symlink() else path


@contextmanager
def atomic_replace(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name[:64]}.{os.urandom(8).hex()}.tmp")
    try:
        yield temporary
        os.replace(temporary, path)
    except OSError as error:
        if str(error.filename) == str(temporary):
            error.filename = str(path)  # the name that the user knows
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def make_private_folder(path: Path) -> None:
    """Make a folder and its missing parents, none of them open to other users."""
    for folder in reversed([*takewhile(lambda each: not each.exists(), (path, *path.parents))]):
        folder.mkdir(mode=0o700, exist_ok=True)


def write_cache_file(path: Path, content: bytes | memoryview) -> bool:
    """Write a file that only its owner may change. Returns False if it cannot be written."""
    try:
        make_private_folder(path.parent)
        with atomic_replace(path) as temporary:
            temporary.touch(mode=0o644)
            temporary.write_bytes(content)
    except OSError:
        return False
    return True


def trim_folder(folder: Path, max_files: int, max_bytes: int) -> None:
    """Delete the files that were written longest ago until the folder is within both bounds."""
    files = []
    with suppress(OSError):
        for entry in os.scandir(folder):
            with suppress(OSError):
                status = entry.stat()
                files.append((status.st_mtime_ns, status.st_size, entry.path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(files, reverse=True), start=1):
        total += size
        if count > max_files or total > max_bytes:
            with suppress(OSError):
                os.unlink(path)
