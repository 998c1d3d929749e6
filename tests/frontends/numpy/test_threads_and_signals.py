"""A routine is shared by threads, lets other threads run, and can be interrupted."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from plain_calls import whole

import kernelwise as kw

from support import assert_same, run_python


def relax(u, steps):
    new = u.copy()
    for _ in range(steps):
        new[1:-1] = (u[:-2] + u[2:]) / 2
        u, new = new, u
    return u[u > 0]


def relax_and_sort(u, steps):
    kept = np.sort(relax(u, steps) * 2)
    kept[1:] -= kept[:-1]
    return kept


@pytest.mark.parametrize("plain", [relax, relax_and_sort])
def test_many_threads_call_one_function_from_its_first_call_on(plain):
    function, start = kw.jit(plain, strict=plain is relax), threading.Barrier(8)

    def work(seed):
        start.wait()
        for steps in range(30):
            u = whole(20 + 50 * seed + steps, "f8" if seed % 2 else "f4", seed)
            assert_same(result := function(own := u.copy(), steps), plain(u, steps))
            assert_same(own, u)
        return result

    with ThreadPoolExecutor(8) as pool:
        assert len([*pool.map(work, range(8))]) == 8


@pytest.mark.parametrize(
    "loop",
    [
        "while x[1] < n: x[0] += 1",
        "for i in range(n): x[0] = x[0] * 0.5 + 1",
        "for i in range(n): x[1:] = x[:-1] * 0.5; x[0] = 1",
    ],
)
def test_an_endless_loop_is_interrupted_by_a_signal_from_another_thread(loop):
    """The alarm ends the process if the loop keeps the GIL or never looks for signals."""
    script = f"""
        import signal, threading, time

        @kw.jit(strict=True)
        def spin(x, n):
            {loop}

        def interrupt():
            while not x[0]:
                time.sleep(0.01)
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(20)
        for _ in range(10):
            x = np.zeros(100)
            threading.Thread(target=interrupt, daemon=True).start()
            try:
                spin(x, 2**60)
            except KeyboardInterrupt:
                print(x[0] > 0)
    """
    assert run_python(script).split() == ["True"] * 10
