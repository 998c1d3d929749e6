"""The test device: two GPUs whose memory is the host's, and whose streams run only when waited for.

So work that is put on the wrong stream, or memory that is freed too early, shows every time.
"""

import ctypes
import mmap
import threading
from collections import Counter, deque
from itertools import count

import numpy as np
from ptx import Fault

GPUS = [("Test device A", (8, 0), 108), ("Test device B", (9, 0), 132)]
UUIDS = ["8c1f42d7-6b3e-49a5-9d10-77e2c4b9f358", "3ab9e600-52cd-4f81-a6f4-0d19b7c38e25"]
ORDERS = ("forward", "backward", "shuffled")
SECONDS_PER_INSTRUCTION = 1e-9  # what events measure

_lock = threading.RLock()
_launch_numbers = count()


class Settings:
    order = None  # of threads and blocks; by default they take turns
    find_races = True
    only_blocks = None  # given the grid's size, the blocks to run
    traces = None  # a list that gets each launch's kernel and accesses


settings = Settings()
counts = Counter()
loaded = []  # the text of every kernel
allocations = [{} for _ in GPUS]  # on each GPU: by start, the end and the memory


class _Current(threading.local):
    device = 0


current = _Current()


class Queue:
    """A stream. The handle 0 is each GPU's default one."""

    _handles = count(0x1000, 0x10)
    _all: dict = {}  # noqa: RUF012

    def __init__(self, device, handle=None):
        self.device, self.handle = device, next(self._handles) if handle is None else handle
        self.pending, self.clock, self.capture = deque(), 0.0, None
        self._all[self.handle or ("default", device)] = self

    @classmethod
    def of(cls, handle):
        queue = cls._all[handle or ("default", current.device)]
        if queue.device != current.device:
            raise Fault(f"a stream of GPU {queue.device} is used while {current.device} is current")
        return queue

    @classmethod
    def drain_all(cls, device=None):
        for queue in list(cls._all.values()):
            if device in (None, queue.device):
                queue.drain()

    def submit(self, work):
        """`work` takes the queue on which it runs."""
        if self.capture:
            self.capture.work.append(work)
        else:
            self.pending.append(lambda: work(self))

    def drain(self):
        if self.capture:
            self.capture.spoil("a wait")
        with _lock:
            try:
                while self.pending:
                    self.pending.popleft()()
            except BaseException:
                self.pending.clear()  # a copy among them may point to memory that is about to go
                raise


class Capture:
    """A stream's work is recorded from now on. Then it is a graph, which holds only addresses."""

    def __init__(self, queue):
        assert queue.handle and not queue.capture
        queue.capture, self._queue = self, queue
        self.work, self.pool, self._spoilt_by = [], [], None

    def spoil(self, cause):
        self._spoilt_by = cause
        raise Fault(f"{cause} is not permitted while a stream is capturing")

    def end(self):
        self._queue.capture = None
        if self._spoilt_by:
            raise Fault(f"the capture was invalidated by {self._spoilt_by}")
        return self

    def replay(self, queue):
        for work in self.work:
            queue.submit(work)


def forbid_in_any_capture(cause):
    for queue in list(Queue._all.values()):
        if queue.capture:
            queue.capture.spoil(cause)


for _index in range(len(GPUS)):
    Queue(_index, 0)


class Allocation:
    """Memory of an exact size, filled with ones. Like a pool's, it is freed in stream order."""

    def __init__(self, size, queue):
        self.device_id, self.ptr, self.size, self._queue = queue.device, 0, size, queue
        self._table = allocations[self.device_id]  # The global may be gone when this is freed.
        counts["allocations"] += 1
        if size:
            # Pages of a huge one that are never touched cost nothing.
            memory = mmap.mmap(-1, size + mmap.PAGESIZE, mmap.MAP_PRIVATE | 0x4000)  # NORESERVE
            view = np.frombuffer(memory, np.uint8)
            view[: size if size < 1 << 28 else 0] = 0xFF
            self.ptr = view.ctypes.data
            self._table[self.ptr] = (self.ptr + size, memory)
        if queue.capture:  # a pool would keep it mapped
            queue.capture.pool.append(self)

    def __del__(self):
        self.free()

    def free(self):
        table, start, self.ptr = self._table, self.ptr, 0
        if self._queue.pending:
            self._queue.pending.append(lambda: table.pop(start, None))
        else:
            table.pop(start, None)


def bounds(device):
    return [(start, end) for start, (end, _) in allocations[device].copy().items()]


def require_inside(device, start, size):
    if not any(low <= start and start + size <= high for low, high in bounds(device)):
        raise Fault(f"{size} bytes at {start:#x} are not in an allocation of GPU {device}")


def bytes_at(device, start, size):
    require_inside(device, start, size)
    return np.frombuffer((ctypes.c_char * size).from_address(start), np.uint8)


def _ordered(order, size, draw):
    numbers = np.arange(size)
    return {"forward": numbers, "backward": numbers[::-1]}.get(order, draw.permutation(numbers))


def launch(kernel, blocks, threads, parameters, queue):
    if threads % 32 or threads > kernel.max_threads or kernel.shared_bytes > 48 << 10:
        raise Fault(f"{threads} threads and {kernel.shared_bytes} shared bytes cannot be launched")
    if len(parameters) != kernel.parameter_bytes or len(parameters) > 4096 or blocks >= 2**31:
        raise Fault(
            f"{blocks} blocks with {len(parameters)} bytes of parameters cannot be launched"
        )
    number = next(_launch_numbers)
    order, draw = settings.order or ORDERS[number % len(ORDERS)], np.random.default_rng(number)
    warps = _ordered(order, threads // 32, draw)
    turns = np.concatenate([32 * warp + _ordered(order, 32, draw) for warp in warps])
    grid = settings.only_blocks(blocks) if settings.only_blocks else _ordered(order, blocks, draw)
    find_races, traces = settings.find_races, settings.traces
    counts["launches"] += 1
    counts[order] += 1

    def run(queue):
        trace = None if traces is None else np.empty((1 << 18, 4), np.int64)
        done, traced = kernel.run(parameters, grid, turns, bounds(queue.device), find_races, trace)
        queue.clock += done * SECONDS_PER_INSTRUCTION
        if traces is not None:
            traces.append((kernel, trace[:traced]))

    queue.submit(run)
