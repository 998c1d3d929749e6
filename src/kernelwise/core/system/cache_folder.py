"""Where the user's cache is, and which of its files may be trusted with code.

A warm start runs this, so it imports little: pathlib and platformdirs take longer than the rest.
"""

import os
import sys
from stat import S_ISREG


def cache_root() -> str:
    """The user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("KERNELWISE_CACHE_DIR"):
        return os.path.expanduser(chosen)
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    caches = os.environ.get("XDG_CACHE_HOME", "").strip() or os.path.expanduser(usual)
    return os.path.join(caches, "kernelwise")


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def is_trusted(name: str) -> bool:
    """Whether no other user can write to the cache, or to its folder of this name."""
    for folder in (root := cache_root(), f"{root}/{name}"):
        try:
            if not _is_private(os.stat(folder)):
                return False
        except OSError:
            break  # if it can be made, it will be private
    return True


def open_trusted(path: str) -> tuple[int, int]:
    """A descriptor of a file that no other user can have written, and the file's size."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe in its place must not block
    if not _is_private(status := os.fstat(descriptor)) or not S_ISREG(status.st_mode):
        os.close(descriptor)
        raise PermissionError(f"{path} is not a file that only this user could have written")
    return descriptor, status.st_size
