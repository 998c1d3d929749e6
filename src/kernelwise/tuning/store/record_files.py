"""The tuning store: a folder for each kind of machine, with a small JSON file for each record.

Files are replaced whole, so readers never see half of one. Nothing here raises: a file that is
damaged or cannot be written is a miss, and what was learnt still holds for this process.
"""

import fcntl
import json
import os
import shutil
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from glob import glob
from pathlib import Path
from typing import Any

from kernelwise import _kwnative
from kernelwise.core.system import digests
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.core.system.files import (
    cache_folder,
    make_private_folder,
    trim_folder,
    write_cache_file,
)
from kernelwise.runtime import environment, program_cache
from kernelwise.tuning.store.records import FORMAT, Record, RecordKey, distance

MAX_FILES = 8192  # for each kind of machine
MAX_BYTES = 64 << 20
_WRITES_PER_TRIM = 64
_MAX_FILE_BYTES = 4 << 20
_LOCK_TIMEOUT_SECONDS = 0.2

generation = 0
"""A counter that rises whenever cached kernel choices may have become stale."""

_records: BoundedCache[RecordKey, Record] = BoundedCache(MAX_FILES)
_saved_sizes: BoundedCache[str, dict[tuple[int, ...], None]] = BoundedCache(MAX_FILES)
_listings: dict[str, tuple[int, list[str]]] = {}


def folder() -> Path:
    return cache_folder() / "tuning"


@lru_cache(maxsize=1024)
def _digest_without_size(machine: str, op: str, kind: str, threads: int, rank: int) -> str:
    return digests.of_text(repr((machine, op, kind, threads, rank)))


def _prefix(key: RecordKey) -> str:
    """The start of the file name, which records that differ only in size share."""
    return _digest_without_size(*key[:4], len(key.size)) + "-"


@lru_cache(maxsize=16)
def _machine_folder(machine: str, cache_dir: str | None) -> str:
    """Cached, because pathlib would slow a call cache miss. `cache_dir` is only a cache key."""
    return str(folder() / machine)


def _folder_of(machine: str) -> str:
    return _machine_folder(machine, os.environ.get("KERNELWISE_CACHE_DIR"))


def _path(key: RecordKey) -> str:
    size = "x".join(map(str, key.size))
    name = size if len(size) < 200 else digests.of_text(size)
    return f"{_folder_of(key.machine)}/{_prefix(key)}{name}.json"


def read_json(path: Path | str) -> Any:
    try:
        with open(path, "rb") as file:
            return json.loads(file.read(_MAX_FILE_BYTES))
    except (OSError, ValueError, RecursionError):
        return None


def has_newer_format(data: Any) -> bool:
    """Whether a later release wrote it, so that it must be left alone."""
    return isinstance(data, dict) and type(data.get("format")) is int and data["format"] > FORMAT


def _parsed(data: Any) -> Record | None:
    with suppress(ValueError):
        if isinstance(data, dict) and data.get("format") == FORMAT:
            return Record.from_json(data)
    return None


def load(key: RecordKey, reread: bool = False) -> Record:
    """The record, which is empty if nothing is stored. `reread` merges its file in again."""
    record = _records.get(key)
    if record is None or reread:
        record = record or _records.put(key, Record(key))
        if (stored := _parsed(read_json(_path(key)))) and stored.key == key:
            record.add(stored.rows())
    return record


def _listing(machine: str) -> list[str]:
    place = _folder_of(machine)
    try:
        stamp = os.stat(place).st_mtime_ns
        listing = _listings.get(place)
        if listing is None or listing[0] != stamp:
            listing = _listings[place] = stamp, sorted(os.listdir(place))
    except OSError:
        return []
    return listing[1]


def neighbours(key: RecordKey) -> Iterator[Record]:
    """The records of the same kind at other sizes, nearest first."""
    prefix, names = _prefix(key), _listing(key.machine)
    sizes = set(_saved_sizes.get(prefix) or ())
    for name in names[bisect_left(names, prefix) : bisect_left(names, prefix + "~")]:
        with suppress(ValueError):
            sizes.add(tuple(map(int, name[len(prefix) : -len(".json")].split("x"))))
    others = [s for s in sizes - {key.size} if len(s) == len(key.size) and min(s, default=0) >= 0]
    for size in sorted(others, key=lambda size: (distance(size, key.size), size)):
        yield load(key._replace(size=size))


@contextmanager
def _write_lock(place: Path) -> Iterator[None]:
    """Keeps writers from losing each other's rows where locks work. No reader depends on it."""
    descriptor = None
    with suppress(OSError):
        make_private_folder(place)
        descriptor = os.open(place, os.O_RDONLY)
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.001)
    try:
        yield
    finally:
        if descriptor is not None:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile shares the lock
            os.close(descriptor)


def save(record: Record, rows: Iterable[Any]) -> bool:
    """Adds rows to a record, and merges it with its file. False if that could not be written."""
    global generation
    record.add(rows)
    generation += 1
    key, path = record.key, Path(_path(record.key))
    (_saved_sizes.get(_prefix(key)) or _saved_sizes.put(_prefix(key), {}))[key.size] = None
    with _write_lock(path.parent):
        if has_newer_format(data := read_json(path)):
            program_cache.bypass()
            return False
        if (stored := _parsed(data)) and stored.key == key:
            record.add(stored.rows())
        written = write_cache_file(path, json.dumps({"format": FORMAT} | record.to_json()).encode())
    environment.note_tuning()
    if not written:  # stored programs were chosen without what this process now knows
        program_cache.bypass()
    elif os.urandom(1)[0] % _WRITES_PER_TRIM == 0:
        trim_folder(path.parent, MAX_FILES, MAX_BYTES)
    return written


def all_records() -> list[Record]:
    """All records, of every kind of machine, including those that could not be written."""
    paths = sorted(glob("*/*-*.json", root_dir=folder()))
    found = {r.key: r for path in paths if (r := _parsed(read_json(folder() / path)))}
    for record in _records.values():
        if rows := record.rows():
            found.setdefault(record.key, Record(record.key)).add(rows)
    return list(found.values())


def invalidate_choices(keep_general: bool = False) -> None:
    """Invalidates cached choices, so that every call chooses its kernel again."""
    global generation
    generation += 1
    _kwnative.invalidate(keep_general)


def forget() -> None:
    """Drops what is in memory, which leaves the state of a new process."""
    _records.clear()
    _saved_sizes.clear()
    _listings.clear()
    environment.note_tuning()
    invalidate_choices()


def clear() -> None:
    shutil.rmtree(folder(), ignore_errors=True)
    forget()
