"""What is kept between calls is bounded, and goes with whatever it was kept for."""

import gc
import pickle
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from stress import memory
from stress.concurrency import exit_code, forked

import kernelwise as kw
from kernelwise.codegen.llvm import compiler
from kernelwise.codegen.targets import host_target
from kernelwise.core.system.locks import cached_property
from kernelwise.runtime import object_cache

from support import ordinary, run_python


def test_new_shapes_leave_no_objects_behind_once_the_caches_are_full():
    script = """
        import gc, sys
        from kernelwise.core.system.bounded_cache import BoundedCache
        from stress import memory
        call, counts = memory.calls_on_new_shapes(), []
        for start in (0, 10_000, 20_000):
            for number in range(start, start + 10_000, 5):
                call(number)
            for each in gc.get_objects():
                if isinstance(each, BoundedCache):
                    each.clear()
                elif type(each).__name__ == "_lru_cache_wrapper":
                    if each.cache_info().maxsize and each is not compiled:
                        each.cache_clear()
            kw._kwnative.invalidate()
            for number in (0, 1, 29, 31, 53):
                call(number)
            gc.collect()
            counts.append(sys.getallocatedblocks())
        print(counts[2] - counts[1])
    """
    prelude = "\n        from kernelwise.codegen.llvm.compiler import compiled"
    assert int(run_python(prelude + script, PYTHONPATH=str(Path(__file__).parents[1]))) < 1000


def test_unloaded_code_leaves_nothing_behind():
    def copy_one(k):
        array = k.array(0, np.dtype("f4"))
        array.store(1, array.load(0))

    image = compiler.compiled(copy_one, host_target()).image

    def resident_after(loads):
        for _ in range(loads):
            kw._kwnative.Code(image)
        return memory.resident_bytes()

    before = resident_after(200)
    assert resident_after(1500) - before < 3 << 20  # a page for each load would be 6 MiB


@pytest.mark.parametrize("hinted", ["NCHW", "NHWC", "NCHW8c"])
def test_weights_and_all_that_is_made_of_them_go_with_their_function(hinted):
    def use(seed):
        weight, image = ordinary((128, 128, 3, 3), seed=seed), ordinary((128, 30, 30), seed=seed)
        norm = abs(ordinary((2, 128), seed=seed))
        function = kw.jit(lambda x: kw.batch_norm(kw.conv(x, weight), *norm) + image)
        with kw.config(layout_hints=[kw.LayoutHint("conv", hinted)]):
            function(np.ones((1, 128, 32, 32), "f4"))

    use(0)
    tracemalloc.start()
    try:
        use(1)
        gc.collect()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 200_000 < 1_000_000 < peak


def test_the_object_cache_is_trimmed(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(object_cache, "MAX_FILES", 5)
    monkeypatch.setattr(object_cache, "_WRITES_PER_TRIM", 1)
    for number in range(20):
        object_cache.write(f"{number}.o", b"code")
    assert len(list(object_cache.folder().iterdir())) == 5
    assert compiler.compiled.cache_info().maxsize == compiler.MAX_LOADED


def test_a_fork_while_another_thread_computes_a_cached_property():
    entered, leave = threading.Event(), threading.Event()

    class Holder:
        waits = False

        @cached_property
        def value(self):
            if self.waits:
                entered.set()
                leave.wait()
            return 1

    slow = Holder()
    slow.waits = True
    thread = threading.Thread(target=lambda: slow.value)
    thread.start()
    entered.wait()
    try:
        with forked(lambda: Holder().value) as child:
            assert exit_code(child) == 0
    finally:
        leave.set()
        thread.join()


def test_stats_pickle():
    kw.add(np.ones(3), 1)
    copy = pickle.loads(pickle.dumps(stats := kw.stats()))
    assert copy == stats and copy.ops["add"].calls > 0 == copy.ops["never called"].calls
