"""The plug-in behind `pytest --stored`, which sends every program through the cache on disk.

Each call is planned as ever, and then runs on the first program that any test stored under its
name. So a test fails if storing loses something, or if a name leaves out something that matters.
"""

import threading
from collections import Counter

import pytest

import kernelwise as kw
from kernelwise import _kwnative
from kernelwise.dispatch.calls import stored_calls
from kernelwise.dispatch.calls.base import Function
from kernelwise.dispatch.calls.stored_calls import StoredPrograms
from kernelwise.runtime import cache_writer, program_cache

_counts, _latest = Counter(), threading.local()
_write, _resolve = StoredPrograms._write, Function._resolve


def _write_and_load(self, name, label, entry, *others):
    if not (known := program_cache.read(name)):
        _write(self, name, label, entry, *others)
        cache_writer.flush()
    stored = known or program_cache.read(name)
    _counts["stored earlier" if known else "stored" if stored else "not storable"] += 1
    if stored:
        assert stored.record[1] == entry.description[1], "one name has two kinds of operands"
        _latest.loaded = entry, self._target(stored)


def _resolve_and_load(self, values, names):
    entry = _resolve(self, values, names)
    chosen, target = vars(_latest).pop("loaded", (None, None))
    return _kwnative.Entry(target, *entry.description[1:]) if chosen is entry else entry


def pytest_sessionstart():
    program_cache.max_bytes = lambda: 1 << 32
    StoredPrograms.exact_entry = StoredPrograms.general_entry = lambda *_: None
    StoredPrograms._write, Function._resolve = _write_and_load, _resolve_and_load
    stored_calls.read_history = stored_calls.write_history = lambda *_: None


@pytest.fixture(autouse=True)
def _forget_what_turned_the_cache_off():
    kw.registry.has_changed = program_cache.bypassed = False


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Programs: {dict(_counts)}")
