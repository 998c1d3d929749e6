"""Writes the cache of programs, on a thread that keeps out of the first calls' way.

The thread is no daemon, so a process that ends early still finishes its writes.
"""

import marshal
import os
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from kernelwise.core.system.cache_folder import cache_root, open_trusted
from kernelwise.core.system.files import write_cache_file
from kernelwise.core.system.locks import fork_safe_lock
from kernelwise.runtime import program_cache
from kernelwise.runtime.program_cache import ARRAYS, OWN_FILE_BYTES, ArrayPlace

MAX_ENTRIES = 8192
_DELAY_SECONDS = 0.5  # a first call has the cores to itself for this long
_MAX_DELAYS = 20  # while programs are being planned
_WRITES_PER_TRIM = 32
_ABANDONED_SECONDS = 600  # until then, a file that no entry names may be another writer's
_ALIGNMENT = 64

_lock = threading.Lock()  # for the next two
_jobs: deque[Callable[[], object]] = deque()
_thread: threading.Thread | None = None
_planning: set[object] = set()
_running = fork_safe_lock()  # A fork waits for the job at hand, which may be importing a module.


class Unstorable(Exception):
    """A part of the program is not data."""


def _forget_jobs() -> None:
    """They are the parent's to finish."""
    global _lock, _thread
    _jobs.clear()
    _planning.clear()
    _lock, _thread = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_jobs)


def flush() -> None:
    """Do the jobs now."""
    while True:
        with _running:
            try:
                job = _jobs.popleft()
            except IndexError:
                return
            with suppress(Unstorable, OSError, MemoryError):
                job()


@contextmanager
def postponed() -> Iterator[None]:
    """Writing would take a core from the planning and compiling in this block."""
    _planning.add(token := object())
    try:
        yield
    finally:
        _planning.discard(token)


def _work() -> None:
    global _thread
    for _ in range(_MAX_DELAYS):
        was_planning = bool(_planning)
        threading.main_thread().join(_DELAY_SECONDS)  # which returns early if the process is ending
        if not was_planning and not _planning:
            break
    try:
        flush()
    finally:
        with _lock:
            _thread = None
            _start()


def _start() -> None:
    global _thread
    if _jobs and _thread is None:
        with suppress(RuntimeError):  # the interpreter is shutting down, or is out of threads
            thread = threading.Thread(target=_work, name="kernelwise cache", daemon=False)
            thread.start()
            _thread = thread


def _may_end_abruptly() -> bool:
    """Nothing waits for a thread that starts in an `atexit` function, or in a pool's worker."""
    processes = sys.modules.get("multiprocessing.process")
    is_worker = processes is not None and processes.current_process().daemon
    return is_worker or not threading.main_thread().is_alive()


def dtype_text(dtype: np.dtype) -> str:
    text = dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str
    with suppress(TypeError):  # NumPy cannot read back the text of every package's dtype
        if not dtype.hasobject and program_cache.dtype_from(text) == dtype:
            return text
    raise Unstorable


class Arrays:
    """Collects an entry's arrays. Each large one is a file, and the first file has the others."""

    def __init__(self) -> None:
        self._small, self._large = bytearray(_ALIGNMENT), list[memoryview]()
        self.is_used = False

    def add(self, array: np.ndarray) -> ArrayPlace:
        if not array.flags.forc:
            raise Unstorable
        self.is_used = True
        form = dtype_text(array.dtype), array.shape, array.strides
        content = array.ravel("K").view(np.uint8).data
        if array.nbytes >= OWN_FILE_BYTES:
            self._large.append(content)
            return len(self._large), 0, *form
        offset = len(self._small)
        self._small += content
        self._small += bytes(-len(self._small) % _ALIGNMENT)
        return 0, offset if array.size else 0, *form

    def contents(self) -> list[memoryview]:
        return [memoryview(self._small), *self._large]


def _is_stored(path: str, name: str) -> bool:
    with suppress(OSError):
        os.close(open_trusted(path)[0])
        return program_cache.digest_of_file(path) == name
    return False


def _write(
    folder: str, limit: int, name: str, label: str, record: Any, contents: Sequence[memoryview]
) -> None:
    """The arrays go first, so that an entry which can be seen is complete."""
    files = [*map(xxh3_128_hexdigest, contents)]
    body = marshal.dumps((label, files, record))
    if (size := len(body) + sum(map(len, contents))) > limit:
        return
    written = []
    for file, content in zip(files, contents, strict=True):
        if not _is_stored(path := f"{folder}/{ARRAYS}/{file}", file):
            if not write_cache_file(Path(path), content):
                break
            written.append(path)
    else:
        if write_cache_file(Path(folder, name), program_cache.checksum(name, body) + body):
            # Listing a full cache is slow. Trimming at random lets short processes trim it too.
            if os.urandom(1)[0] % _WRITES_PER_TRIM == 0 or size > limit // (100 * _WRITES_PER_TRIM):
                trim(folder, limit)
            return
    for path in written:  # the disk is full, and what fitted is of no use
        os.unlink(path)


def write_later(name: str, label: str, make_record: Callable[[Arrays], Any]) -> None:
    """Store an entry. `make_record` runs on the writer's thread, and may raise `Unstorable`."""
    folder, limit = program_cache.folder(), program_cache.max_bytes()
    existed = os.path.isdir(root := cache_root())

    def job() -> None:
        if existed and not os.path.isdir(root):
            return  # it was a temporary folder, and is not to come back
        record = make_record(arrays := Arrays())
        _write(folder, limit, name, label, record, arrays.contents() if arrays.is_used else ())

    with _lock:
        _jobs.append(job)
        _start()
        has_thread = _thread is not None
    if not has_thread or _may_end_abruptly():
        flush()


def discard(name: str = "") -> None:
    """Remove an entry or a folder of them, or by default the whole cache."""
    flush()
    shutil.rmtree(path := f"{program_cache.folder()}/{name}", ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)


def discard_programs() -> None:
    """Remove the programs, whose folders are named by digests. Models and arrays stay for reuse."""
    flush()
    for name in _files_in(Path(program_cache.folder())):
        if len(name) == len(program_cache.digest()):
            discard(name)


class Listed(NamedTuple):
    used: float
    name: str
    label: str | None  # None if it is damaged, or is a killed writer's
    size: int
    files: list[str]


def _files_in(folder: Path) -> dict[str, os.stat_result]:
    found = {}
    with suppress(OSError):
        for file in os.scandir(folder):
            with suppress(OSError):
                found[file.name] = file.stat()
    return found


def listing(folder: str) -> tuple[list[Listed], dict[str, os.stat_result]]:
    """The entries, the most recently used first, and the arrays' files."""
    entries = []
    for part in _files_in(Path(folder)).keys() - {ARRAYS}:
        for file, status in _files_in(Path(folder, part)).items():
            entry = program_cache.read(name := f"{part}/{file}", folder)
            label, files = (entry.label, entry.files) if entry else (None, [])
            entries.append(Listed(status.st_mtime, name, label, status.st_size, files))
    return sorted(entries, key=lambda entry: -entry.used), _files_in(Path(folder, ARRAYS))


def trim(folder: str, limit: int) -> None:
    """Evict the entries that were used longest ago, with the arrays that only they have.

    A process that has mapped an array keeps it, because only its name goes.
    """
    now, parts = time.time(), [_files_in(Path(folder, part)) for part in _files_in(Path(folder))]
    files = [(name, status) for part in parts for name, status in part.items()]
    litter = any(n.endswith(".tmp") and now - s.st_mtime > _ABANDONED_SECONDS for n, s in files)
    if sum(s.st_size for _, s in files) <= limit and len(files) <= MAX_ENTRIES and not litter:
        return
    (entries, arrays), kept, total, count, evicted = listing(folder), set[str](), 0, 0, []
    for entry in entries:
        added = {file for file in entry.files if file not in kept and file in arrays}
        size = entry.size + sum(arrays[file].st_size for file in added)
        abandoned = entry.label is None and now - entry.used > _ABANDONED_SECONDS
        if total + size <= limit and count + 1 + len(added) <= MAX_ENTRIES and not abandoned:
            total, count, kept = total + size, count + 1 + len(added), kept | added
        else:
            evicted.append(entry.name)
    named = {file for entry in entries for file in entry.files}
    for file in arrays.keys() - kept:
        if file in named or now - arrays[file].st_mtime > _ABANDONED_SECONDS:
            evicted.append(f"{ARRAYS}/{file}")
    for path in (Path(folder, name) for name in evicted):
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()  # if it is empty now
