import ctypes
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import kernelwise as kw
from kernelwise import _kwnative
from kernelwise.core.kernels.plan import Launch

from support import THREADED, run_python

KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
WITH_FOUR_CORES = """
import os, time
os.sched_getaffinity = lambda _: range(4)
from kernelwise.core.system import cgroups
cgroups.cores = lambda _: 4
x = np.ones(1 << 20, "f4")
"""


def launch(body, units, chunk, threads):
    callback = KERNEL(lambda arrays, geometry, begin, end: body(begin, end))
    address = ctypes.cast(callback, ctypes.c_void_p).value
    _kwnative.Program(0, (), (), (Launch(address, (), (), units, chunk, threads),), (), False)()


@pytest.mark.parametrize(
    ("units", "chunk", "threads"), [(1, 1, 4), (7, 1, 3), (1000, 7, 4), (100, 1000, 8), (0, 1, 2)]
)
def test_every_unit_is_done_exactly_once(units, chunk, threads):
    done = []
    launch(lambda begin, end: done.extend(range(begin, end)), units, chunk, threads)
    assert sorted(done) == list(range(units))


def test_threads_really_run_at_once_and_may_call_again(four_cores):
    barrier, sums, x = threading.Barrier(3, timeout=20), [], np.ones(THREADED)

    def body(begin, end):
        barrier.wait()
        sums.append(kw.add(x, x).sum())

    launch(body, 3, 1, 3)
    assert sums == [2 * THREADED] * 3


def test_a_launch_leaves_a_core_to_another_caller():
    script = """
    import ctypes, threading, time
    from kernelwise import _kwnative
    from kernelwise.core.kernels.plan import Launch

    def launch(body, threads):
        callback = ctypes.CFUNCTYPE(None)(body)
        step = Launch(ctypes.cast(callback, ctypes.c_void_p).value, (), (), threads, 1, threads)
        _kwnative.Program(0, (), (), (step,), (), False)()

    def threads_that_work():
        seen = set()
        launch(lambda: seen.add(threading.get_ident()) or time.sleep(0.3), 2)
        return len(seen)

    def stay():
        inside.set()
        done.wait()

    inside, done = threading.Event(), threading.Event()
    (other := threading.Thread(target=launch, args=(stay, 1))).start()
    inside.wait()
    beside = threads_that_work()
    done.set()
    other.join()
    print(beside, threads_that_work())
    """
    assert run_python(script) == "1 2"


def test_two_callers_get_half_of_the_pool_each():
    script = """
    import ctypes, threading
    from kernelwise import _kwnative
    from kernelwise.core.kernels.plan import Launch

    def launch(body, threads):
        callback = ctypes.CFUNCTYPE(None)(body)
        step = Launch(ctypes.cast(callback, ctypes.c_void_p).value, (), (), threads, 1, threads)
        _kwnative.Program(0, (), (), (step,), (), False)()

    def stay():
        inside.wait()
        done.wait()

    def meet():
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            together.wait()

    launch(lambda: None, 8)
    inside, together = threading.Barrier(5, timeout=20), threading.Barrier(4, timeout=20)
    done, seen = threading.Event(), set()
    (other := threading.Thread(target=launch, args=(stay, 4))).start()
    inside.wait()
    launch(meet, 8)
    done.set()
    other.join()
    print(len(seen), together.broken, _kwnative.worker_count())
    """
    assert run_python(script) == "4 False 7"


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    here, program = Path(__file__).parent, tmp_path_factory.mktemp("pool") / "count_pool"
    sources = [f"-I{here.parent.parent / 'native'}", here / "count_pool.c"]
    subprocess.run(["cc", "-O1", "-pthread", *sources, "-o", program], check=True)
    return program


@pytest.mark.parametrize("threads", [16, 64, 200])
def test_a_launch_costs_a_bounded_number_of_operations_for_each_thread(counter, threads):
    printed = subprocess.check_output([counter, str(threads)], timeout=120)
    workers, chunks, looks, claims, wakes, most_wakes = map(int, printed.split())
    assert workers == threads
    assert claims == chunks == 8 * threads
    assert looks <= 9 * threads
    assert wakes == threads - 1
    assert most_wakes <= 4


def test_many_callers_share_the_pool(four_cores):
    wrong = []

    def work(value):
        x = np.full(THREADED, value)
        wrong.extend(value for _ in range(50) if (kw.add(x, value) != 2 * value).any())

    callers = [threading.Thread(target=work, args=(value,)) for value in range(6)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert not wrong


def test_a_forked_child_starts_its_own_threads():
    assert (
        run_python(
            WITH_FOUR_CORES
            + """
kw.add(x, x)
assert kw._kwnative.worker_count() > 0
if os.fork() == 0:
    right = (kw.add(x, x) == 2).all() and (kw.exp(x * 0) == 1).all()
    os._exit(0 if right and kw._kwnative.worker_count() else 1)
print(os.wait()[1])
"""
        )
        == "0"
    )


def test_a_limit_of_one_starts_no_thread():
    script = WITH_FOUR_CORES + "kw.add(x, x); print(kw._kwnative.worker_count())"
    assert run_python(script, KERNELWISE_NUM_THREADS="1") == "0"


def test_idle_threads_sleep():
    assert (
        float(
            run_python(
                WITH_FOUR_CORES
                + """
kw.add(x, x)
time.sleep(0.05)
before = time.process_time()
time.sleep(0.3)
print(time.process_time() - before)
""",
                OPENBLAS_NUM_THREADS="1",
            )
        )
        < 0.005
    )


@pytest.mark.parametrize("threads", ["1", "4"])
def test_ctrl_c_stops_a_long_op_and_leaves_the_pool_usable(threads):
    assert (
        run_python(
            WITH_FOUR_CORES
            + """
import signal
slow = kw.jit(lambda a, b: (a % b > 0) & (a % b < 9))
rows, out = np.full((1 << 16, 1), 1e300), np.zeros((1 << 16, 1 << 12), bool)
slow(rows[:2], np.full(1 << 12, 7.0), out=out[:2])
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    slow(rows, np.full(1 << 12, 7.0), out=out)
except KeyboardInterrupt:
    print(out[:, 0].mean() < 0.5, (kw.add(x, x) == 2).all())
""",
            KERNELWISE_NUM_THREADS=threads,
        )
        == "True True"
    )


def test_a_child_forked_by_a_signal_handler_gets_an_error_and_no_partial_result():
    script = """
import signal
slow = kw.jit(lambda a, b: a % b >= 0)
rows, columns, children = np.full((1 << 10, 1), 1e300), np.full(1 << 10, 7.0), []
slow(rows[:2], columns)

def fork(number, frame):
    if frame.f_code.co_name == "call" and not children:
        children.append(os.fork())

def call():
    return slow(rows, columns)

signal.signal(signal.SIGALRM, fork)
signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
try:
    while not children:
        assert call().all()
except RuntimeError as error:
    print(children, error)
else:
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert not children[0] or os.wait()[1] == 0
"""
    printed = run_python(WITH_FOUR_CORES + script)
    assert printed.startswith("[0] a signal handler forked during a threaded op")
