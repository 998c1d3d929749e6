"""Work, memory and time at a usual size and at ten times that.

Work is counted in calls, of Python functions and built-in ones, so that no clock decides a test.
"""

import gc
import sys
import time
import tracemalloc
from contextlib import contextmanager

import numpy as np
from onnx_graphs import model_of, node

import kernelwise as kw
from kernelwise import _kwnative
from kernelwise.tuning.store import record_files

_MOST = 13  # times as much, for ten times the size


def arrays(size):
    x, weight = np.ones((1, 8, size, 100), "f4"), np.ones((8, 8, 3, 3), "f4")
    return lambda: kw.sum(kw.softmax(kw.permute(kw.relu(kw.conv(x, weight)), (0, 2, 3, 1))))


def _planning(function, x):
    def plan():
        record_files.invalidate_choices()
        with kw.config(frozen=True):
            kw.jit(function)(x)

    return plan


def residual_blocks(size):
    weights = [np.full((8, 8, 3, 3), n, "f4") for n in range(size)]

    def network(x):
        for weight in weights:
            x = kw.relu(kw.conv(x, weight, padding=1) + x)
        return x

    return _planning(network, np.zeros((1, 8, 8, 8), "f4"))


def elementwise_chain(size):
    def chain(x):
        for _ in range(size):
            x = kw.tanh(x * 0.5) - x
        return x

    return _planning(chain, np.ones(99, "f4"))


def long_lived_values(size):
    def branches(x):
        values = [x]
        for _ in range(size):
            values.append(kw.softmax(values[-1]))
        return np.concatenate(values[::-1])

    return _planning(branches, np.ones((4, 20), "f4"))


def stacked_states(size):
    def states(x):
        kept = []
        for _ in range(size):
            x = x * 0.999 + 0.001
            kept.append(x)
        return np.stack(kept)

    return _planning(states, np.ones(10_000))


def reduced_broadcast(size):
    """Both arrays grow, so a broadcast that was stored would take a hundred times the memory."""
    b = np.ones((size, 512), "f4")

    def pairwise(a):
        d = a[:, None] - b
        return kw.sum(kw.exp(-d * d) * kw.tanh(d) + kw.erf(d), (1, 2))

    return _planning(pairwise, b / 2)


def dense_connections(size):
    weights = [np.ones((2, 2 + 2 * n, 1, 1), "f4") for n in range(size)]

    def network(x):
        earlier = [x]
        for weight in weights:
            earlier.append(kw.tanh(kw.conv(np.concatenate(earlier, 1), weight)))
        return earlier[-1]

    return _planning(network, np.zeros((1, 2, 8, 8), "f4"))


def onnx_nodes(size):
    names = ["x", *map(str, range(size - 1)), "y"]
    nodes = [node("Softmax", [names[n]], [names[n + 1]]) for n in range(size)]
    content = model_of(nodes[::-1], {"x": [4, 20]}).SerializeToString()
    return lambda: kw.load_onnx(content)(np.ones((4, 20), "f4"))


def registered_kernels(size):
    """All for one op, by its decorator. Only the first call may look at them all."""
    function, registry = kw.op(lambda x: x + x, name="grown"), kw.Registry()

    def register_and_call():
        registry.clear()
        with kw.config(registry=registry, frozen=True):
            for number in range(size):
                function.kernel(lambda x: x * 2, name=f"v{number}")
            function(np.ones(9))

    return register_and_call


USUAL_SIZES = {
    arrays: 100,
    residual_blocks: 30,
    elementwise_chain: 100,
    long_lived_values: 50,
    stacked_states: 40,
    reduced_broadcast: 100,
    dense_connections: 13,
    onnx_nodes: 100,
    registered_kernels: 400,
}


@contextmanager
def _counting(totals):
    def count(frame, event, argument):
        totals[0] += event.endswith("call")

    tracemalloc.start()
    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)
        totals[1] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


def _costs(action):
    """Calls, peak bytes and seconds, once the code has been compiled."""
    action()
    gc.collect()
    start = time.process_time()
    action()
    totals = [0, 0, time.process_time() - start]
    _kwnative.invalidate()
    with _counting(totals):
        action()
    return np.array(totals)


def check(workload, scale):
    size = round(USUAL_SIZES[workload] * scale)
    with kw.config(threads=1):
        usual, larger = _costs(workload(size)), _costs(workload(10 * size))
    work, memory, seconds = larger / usual
    print(
        f"{workload.__name__} from {size} to {10 * size}: {work:.1f} times the work, "
        f"{memory:.1f} times the memory, {seconds:.1f} times the time ({larger[2]:.3f} s)"
    )
    return work <= _MOST and memory <= _MOST


def run(scale):
    steep = [workload.__name__ for workload in USUAL_SIZES if not check(workload, scale)]
    assert not steep, f"these grow faster than their size: {steep}"
