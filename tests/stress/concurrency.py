"""Calls from many threads while all that they rely on changes, and forks in the midst of it."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import numpy as np
from stress import references
from stress.drawing import Draw

import kernelwise as kw
from kernelwise import _kwnative
from kernelwise.codegen.llvm import compiler
from kernelwise.core import settings
from kernelwise.core.system import cgroups, hardware
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.tuning.store import record_files

from support import THREADED

_WEIGHT = Draw(0).whole((4, 4, 3, 3))
_WINDOW = {"stride": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1], "groups": 1}
_chain = kw.jit(lambda x, gain: x * gain + 1)
_network = kw.jit(lambda x: kw.relu(kw.conv(x, _WEIGHT, **_WINDOW)) + x)


@kw.op(name="doubled")
def _doubled(x):
    return x * 2


def pretend_four_cores():
    hardware.os.sched_getaffinity = lambda _: range(4)
    cgroups.cores = lambda _: 4
    settings.reread_environment()


def check_a_call(draw):
    x = draw.whole(draw.one(draw.randint(20, 3000), 9000, THREADED if draw.chance(0.1) else 64))
    image, gain = draw.whole((1, 4, 5, draw.randint(17, 20))), float(draw.randint(1, 9))
    result, expected = draw.one(
        lambda: (kw.add(x, x), x + x),
        lambda: (kw.sum(x), x.sum()),
        lambda: (_doubled(x), x + x),
        lambda: (_chain(x, gain), x * gain + 1),
        lambda: (_network(image), references.conv(image, _WEIGHT, None, **_WINDOW).clip(0) + image),
    )()
    assert np.array_equal(result, expected)


@contextmanager
def _meanwhile(*chores):
    """Each chore is repeated on a thread of its own. What one raises is raised here."""
    over = threading.Event()

    def repeat(chore, seed):
        draw = Draw(seed)
        while not over.is_set():
            chore(draw)

    with ThreadPoolExecutor(len(chores)) as pool:
        futures = [pool.submit(repeat, chore, seed) for seed, chore in enumerate(chores)]
        try:
            yield
        finally:
            over.set()
        for future in futures:
            future.result()


def _change_the_registry(draw):
    function, kernel = draw.one((kw.add, lambda a, b: a + b), (_doubled, lambda x: x + x))
    function.kernel(kernel, name="visitor", cost=lambda problem: 0)
    time.sleep(0.01)
    for each in kw.registry.filter(lambda kernel: kernel.key.variant == "visitor"):
        kw.registry.unregister(each.key)
    time.sleep(0.01)


def _evict(draw):
    draw.one(
        compiler.compiled.cache_clear,
        record_files.forget,
        record_files.clear,
        gc.collect,
        kw.stats,
        _kwnative.rest_workers,
        lambda: _kwnative.set_pool_capacity(draw.one(0, 1 << 20, 64 << 20)),
        lambda: kw.set_config(threads=draw.randint(1, 4)),
    )()
    time.sleep(0.01)


def _tune(draw):
    with kw.config(budget=0.02):
        kw.tune(*draw.one((kw.sum, draw.whole(5000)), (_network, draw.whole((1, 4, 5, 18)))))
    time.sleep(0.05)


def threads(scale):
    pretend_four_cores()
    sys.setswitchinterval(1e-4)
    for cache in gc.get_objects():
        if isinstance(cache, BoundedCache):
            cache._limit = 3
    callers, calls = 8, round(1500 * scale)

    def call(seed):
        draw = Draw(seed)
        for _ in range(calls):
            check_a_call(draw)

    with _meanwhile(_change_the_registry, _evict, _tune), ThreadPoolExecutor(callers) as pool:
        list(pool.map(call, range(callers)))
    print(f"{callers * calls} calls from {callers} threads were right")


@contextmanager
def forked(action, seconds=30):
    """Runs the action in a child, which is given so many seconds. Yields its process id."""
    with warnings.catch_warnings(action="ignore"):  # that the process has threads
        child = os.fork()
    if child:
        yield child
        return
    try:
        faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
        signal.alarm(seconds)
        action()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def forks(scale):
    pretend_four_cores()
    large, constants, times = np.ones(4 * THREADED, "f4"), count(), round(200 * scale)

    def launch(draw):
        assert kw.add(large, large)[-1] == 2

    def compile_and_unload(draw):
        constant = next(constants)
        assert kw.jit(lambda x: x + constant)(large[:99])[0] == 1 + constant
        compiler.compiled.cache_clear()

    def in_the_child():
        draw = Draw(os.getpid())
        assert (kw.add(large, large) == 2).all()
        compile_and_unload(draw)
        check_a_call(draw)

    for seed in range(20):  # Python cannot fork safely in the middle of an import
        check_a_call(Draw(seed))
    _tune(Draw(0))
    with _meanwhile(launch, compile_and_unload, _change_the_registry, _tune):
        for _ in range(times):
            with forked(in_the_child) as child:
                assert exit_code(child) == 0
    print(f"{times} children were forked during launches, compiles and tunings, and were right")
