"""What the tests of the cache on disk share."""

import os
from pathlib import Path

import pytest
from tuning.kit import forget

import kernelwise as kw
from kernelwise.dispatch.calls.op_function import functions
from kernelwise.runtime import cache_writer, program_cache


def restart():
    """Finish writing, and then forget all that a new process would not know."""
    cache_writer.flush()
    program_cache.mapped.clear()
    for function in functions().values():
        function._histories.clear()
        function._chosen_here.clear()
    forget()
    kw.reset_stats()


def counts():
    """The programs that were loaded, and those that were chosen, since the last restart."""
    stats = kw.stats()
    return stats.programs_loaded, stats.programs_chosen


def stored_files(kind):
    """The `arrays`, the entries of the `models`, or those of the `programs`."""
    cache_writer.flush()
    return sorted(
        Path(program_cache.folder()).glob(f"{'?' * 32 if kind == 'programs' else kind}/*")
    )


def replace(path, content):
    """Unlike writing in place, this leaves alone the arrays that have mapped the old file."""
    (new := path.with_name(f".{os.getpid()}.tmp")).write_bytes(content)
    new.chmod(0o644)
    new.replace(path)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, pytestconfig):
    """An empty cache that is turned on, whatever earlier tests have registered."""
    if pytestconfig.getoption("--stored"):
        pytest.skip("--stored replaces the lookups that this tests")
    monkeypatch.setenv("KERNELWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KERNELWISE_PROGRAM_CACHE_MB")
    monkeypatch.setattr(kw.registry, "has_changed", False)
    monkeypatch.setattr(program_cache, "bypassed", False)
    # Only `flush` then writes. The writer's thread could mend a file at any moment.
    with cache_writer._running:
        restart()
        yield tmp_path / "cache"
        restart()
