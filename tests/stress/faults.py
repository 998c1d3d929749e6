"""A writer that is killed, a disk that is full, and memory that runs out."""

import gc
import os
import resource
import signal
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from stress.concurrency import check_a_call, exit_code, forked, pretend_four_cores
from stress.drawing import Draw

import kernelwise as kw
from kernelwise.codegen.llvm import compiler
from kernelwise.core.system.files import cache_folder
from kernelwise.runtime import object_cache
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Ranking, Record, RecordKey

_KEY = RecordKey("0" * 16, "killed", "0" * 16, 1, (8,))


def kills(scale):
    draw, times, code = Draw(0), round(300 * scale), bytes(range(256)) * 400
    exported, rows = cache_folder() / "exported.json", 0

    def write_all(number):
        record = record_files.load(_KEY)
        assert record_files.save(record, [Ranking(f"{os.getpid()} {number}", (), record.now())])
        object_cache.write("killed.o", code)
        kw.export_tuning(exported)

    def write_for_ever():
        for number in count():
            write_all(number)

    write_all(0)
    for _ in range(times):
        with forked(write_for_ever) as child:
            time.sleep(draw.uniform(0.002, 0.03))
            os.kill(child, signal.SIGKILL)
            assert exit_code(child) == -signal.SIGKILL
        stored = Record.from_json(record_files.read_json(record_files._path(_KEY)))
        assert len(stored.rankings) >= max(rows, 1), "rows were lost"
        rows = len(stored.rankings)
        assert object_cache.read("killed.o") == code
        assert record_files.read_json(exported)["records"]
    write_all(1)
    assert [record.key for record in record_files.all_records()].count(_KEY) == 1
    print(f"{times} writers were killed, {len(_unfinished())} in mid-file; no file was damaged")


def _unfinished():
    return set(cache_folder().rglob("*.tmp"))


@contextmanager
def _limited(kind, amount):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def full_disk(scale):
    """A limit on the size of files makes each write fail, at once or part way."""
    draw, x, exported = Draw(0), np.ones(5000, "f4"), cache_folder() / "exported.json"
    kw.set_config(budget=60)  # tuning ends when all is measured
    kw.tune(kw.add, x, x)
    kw.export_tuning(exported)
    content, litter = exported.read_bytes(), _unfinished()
    sizes = [0, *(draw.randint(1, 200) for _ in range(round(10 * scale)))]
    for size in sizes:
        record_files.clear()
        compiler.compiled.cache_clear()
        with _limited(resource.RLIMIT_FSIZE, size):
            for _ in range(10):
                check_a_call(draw)
            assert kw.tune(kw.add, x, x).steps[0].measured
            with pytest.raises(OSError, match="too large"):
                kw.export_tuning(exported)
            with pytest.warns(UserWarning, match="cannot be written"):
                kw.import_tuning(exported)
        assert exported.read_bytes() == content
        assert _unfinished() <= litter
        record_files.forget()
        assert not record_files.all_records()
    kw.import_tuning(exported)
    record_files.forget()
    assert kw.explain(kw.add, x, x).steps[0].measured
    print(f"calls, tuning, export and import behaved under {len(sizes)} limits on file size")


def no_memory(scale):
    """Each call needs 64 MiB or more of one kind of memory, and 24 MiB are left."""
    pretend_four_cores()
    large, out = np.ones((4096, 4096), "f4"), np.zeros((4096, 4096), "f4")
    filters, row = large.reshape(1024, 1024, 4, 4), large[:1]
    packing = kw.jit(lambda x: kw.conv(x, filters))
    small_packing = kw.jit(lambda x: kw.conv(x, filters[:16]))

    def convolve(function):
        with kw.config(kernel="simd_direct", auto_layout=False):
            return function(filters[:1])

    arena = kw.jit(lambda x: kw.sum(kw.softmax(x, 1), 1))
    user = kw.op(lambda x: x + x, name="needy")
    user.kernel(lambda x: x * 2, name="twice")
    needs = {
        "an output": lambda n: kw.add(large[:n], 1),
        "a graph's arena": lambda n: arena(large[:n]),
        "a constant's copy": lambda n: kw.jit(lambda x: x + large[:n])(row, out=out[:n]),
        "a temporary for an overlapping out": lambda n: kw.copy(out[:n][::-1], out=out[:n]),
        "the copies for a trial": lambda n: kw.tune(kw.add, large[:n], row, out=out[:n]),
        "the check of a user's kernel": lambda n: user(large[:n]),
        "packed weights": lambda n: convolve(packing if n > 64 else small_packing),
        "a workspace": lambda n: convolve(lambda x: kw.conv(x, filters[: n // 4])),
    }
    kw.set_config(budget=0.05)
    packing._graph((filters[:1],), ())
    for name, call in needs.items():
        call(64)  # LLVM ends the process if it runs out of memory itself
        gc.collect()
        kw._kwnative.set_pool_capacity(0)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        with _limited(resource.RLIMIT_AS, used + (24 << 20)):
            try:
                call(4096)
            except MemoryError:
                pass
            else:
                raise AssertionError(f"there was no MemoryError for {name}")
        call(4096)
    assert all(each.rejected is None for each in kw.explain(user, large).steps[0].candidates)
    print(f"{len(needs)} kinds of failed allocation were a MemoryError, and worked afterwards")
