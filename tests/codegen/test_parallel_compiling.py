import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stress.concurrency import exit_code, forked

import kernelwise as kw
from kernelwise import _kwnative
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.codegen.linker import LinkError
from kernelwise.codegen.llvm import bindings, compiler
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.kernels.plan import PendingCode, with_code
from kernelwise.graph import planned_graph
from kernelwise.runtime import object_cache

from support import ordinary


@pytest.fixture(autouse=True)
def nothing_cached(monkeypatch):
    monkeypatch.setattr(object_cache, "read", lambda name: None)
    compiler.compiled.cache_clear()


def write_multiples(k, number, _):
    if number < 0:
        k.statement(k.call("void", "not_there", []))
    for index in k.range(k.begin * 40, k.end * 40):
        k.array(0, int64).store(index, index * number)


def launch_of(number):
    return make_launch(write_multiples, number, (), [(0, 0)], 1, 0, 1)


def is_right(launch, number):
    launch, out = with_code(launch), np.zeros(40, int64)
    assert launch.function == launch.owner.address
    _kwnative.Program(1, (), (), (launch,), (), False)(out)
    return (out == np.arange(40) * number).all()


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "kernelwise compiler"]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_code_is_the_same_and_the_threads_are_bounded(threads):
    alone = [launch_of(number).owner.image for number in range(12)]
    compiler.compiled.cache_clear()
    with compiler.in_parallel(threads):
        launches = [*map(launch_of, range(12))]
        assert min(1, threads - 1) <= len(workers()) < threads
    assert not workers()
    assert [with_code(launch).owner.image for launch in launches] == alone
    assert all(map(is_right, launches, range(12)))


def test_a_worker_generates_code_while_llvmlite_is_locked():
    with compiler.in_parallel(2):
        launch = launch_of(3)
        with bindings.ffi.lib._lock:
            for _ in range(3000):
                if launch.owner.is_emitted or threading.Event().wait(0.01):
                    break
            assert launch.owner.is_emitted


def test_an_error_reaches_the_caller_each_time():
    for _ in range(2):
        with pytest.raises(LinkError, match="not_there"), compiler.in_parallel(3):
            [*map(with_code, [launch_of(number) for number in (1, -1, 2)])]
        assert not workers()


def test_what_an_interrupt_leaves_pending_still_compiles():
    with pytest.raises(KeyboardInterrupt), compiler.in_parallel(3):
        launches = [*map(launch_of, range(6))]
        raise KeyboardInterrupt
    assert not workers() and isinstance(launches[-1].owner, PendingCode)
    assert all(map(is_right, launches, range(6))) and is_right(launch_of(5), 5)


def test_a_forked_child_finishes_what_was_pending():
    launches, children = [], []
    with compiler.in_parallel(3):
        for number in range(6):
            launches.append(launch_of(number))
            with forked(lambda: os._exit(not all(map(is_right, launches, range(6))))) as child:
                children.append(child)
    assert [*map(exit_code, children)] == [0] * 6


def test_several_threads_want_the_same_kernels():
    def plan(first):
        numbers = [(first + step) % 16 for step in range(16)]
        with compiler.in_parallel(3):
            launches = [*map(launch_of, numbers)]
        return all(map(is_right, launches, numbers))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(plan, range(0, 16, 4)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_epilogues_that_differ_in_their_numbers_share_code(dtype):
    x, weight = (ordinary(shape).astype(dtype) for shape in ((23, 19), (19, 37)))
    counts = []
    for scale, shift in [(0.7312, -1.337), (-3.1e-5, 9.001), (1.1, 1e10 / 3)]:
        with kw.config(kernel="simd_product"):
            fused = kw.jit(lambda x, w, a=scale, b=shift: np.maximum(x @ w, 0) * a + b)(x, weight)
            product = kw.jit(lambda x, w: np.maximum(x @ w, 0))(x, weight)
        np.testing.assert_array_equal(fused, product * scale + shift)
        counts.append(compiler.counts.total())
    assert len(set(counts)) == 1


@pytest.mark.parametrize(
    ("options", "parallel"),
    [({"threads": 2}, True), ({"threads": 1}, False), ({"strategy": "latency"}, False)],
)
def test_a_graph_compiles_on_other_threads_only_if_it_may(monkeypatch, options, parallel):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda t: started.append(t.name) or start(t))
    monkeypatch.setattr(planned_graph, "usable_cores", lambda: 2)
    x = ordinary((9, 33))
    with kw.config(kernel="simd*", budget=0.01, **options):
        found = kw.jit(lambda x: (x - kw.max(x, 1, keepdims=True)) * 2)(x)
    np.testing.assert_array_equal(found, (x - x.max(1, keepdims=True)) * 2)
    assert started.count("kernelwise compiler") == parallel
