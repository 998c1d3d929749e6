"""Memory for packed weights. Main memory is read about a fifth faster through huge pages.

Most weights are smaller than a huge page, so they lie one after another in larger mappings.
"""

import mmap
import weakref
from contextlib import suppress
from typing import cast

import numpy as np

from kernelwise.core.arrays.dtypes import uint8
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.kernels.plan import allocator
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.system.locks import fork_safe_lock

_SHARED_FROM_BYTES = 256 << 10
_MAPPING_BYTES = 64 << 20  # Only the pages that are written take memory.

_lock = fork_safe_lock()
_latest: weakref.ref[mmap.mmap] | None = None  # Its position is where the free part starts.


def _mapping_with_room(size: int) -> mmap.mmap:
    global _latest
    mapping = _latest and _latest()
    if not mapping or mapping.tell() + size > len(mapping):
        length = ceil_div(size, _MAPPING_BYTES) * _MAPPING_BYTES
        try:
            mapping = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size} bytes for a packed weight") from error
        with suppress(AttributeError, OSError):  # The system may have no huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        _latest = weakref.ref(mapping)
    return mapping


def _in_mapping(size: int) -> np.ndarray:
    """Page-aligned bytes. Their pages go back to the system when the array is freed."""
    pages = ceil_div(size, mmap.PAGESIZE) * mmap.PAGESIZE
    with _lock:
        mapping = _mapping_with_room(pages)
        start = mapping.tell()
        mapping.seek(start + pages)
    array = np.frombuffer(mapping, np.uint8, size, start)
    weakref.finalize(array, mapping.madvise, mmap.MADV_DONTNEED, start, pages).atexit = False
    return array


def allocate(size: int) -> np.ndarray:
    """Uninitialised bytes that start a cache line."""
    if size >= _SHARED_FROM_BYTES:
        return _in_mapping(size)
    return cast(np.ndarray, allocator(Operand(uint8, (size,)))())
