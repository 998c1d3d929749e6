"""As much of CuPy as kernelwise calls, over the test device. test_stand_ins.py holds it to CuPy."""

import ctypes
import threading
from math import prod
from types import SimpleNamespace
from uuid import UUID

import machine
import ml_dtypes
import numpy as np
import ptx
from machine import Queue, counts, current

__version__ = "14.2.0"


class Device:
    def __init__(self, device):
        self.id, self._before = device, []

    def __enter__(self):
        self._before.append(current.device)
        current.device = self.id
        return self

    def __exit__(self, *args):
        current.device = self._before.pop()


class _Streams(threading.local):
    def __init__(self):
        self.stacks = [[Stream._of(0)] for _ in machine.GPUS]
        self.current = [stack[0] for stack in self.stacks]


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = Queue(current.device).handle

    @classmethod
    def _of(cls, handle):
        stream = cls.__new__(cls)
        stream.ptr = handle
        return stream

    @classmethod
    def from_external(cls, obj):
        version, handle = obj.__cuda_stream__()
        assert version == 0
        return cls._of(handle)

    def __enter__(self):
        _streams.stacks[Queue.of(self.ptr).device].append(self)
        return self.use()

    def __exit__(self, *args):
        """As in CuPy, it goes back to the last `with`, and forgets any `use` since."""
        _streams.stacks[current.device].pop()
        _streams.stacks[current.device][-1].use()

    def use(self):
        _streams.current[Queue.of(self.ptr).device] = self
        return self

    def synchronize(self):
        counts["waits"] += 1
        Queue.of(self.ptr).drain()

    def record(self, event=None):
        event.queue = Queue.of(self.ptr)
        event.queue.submit(lambda queue: setattr(event, "time", queue.clock))
        counts["events"] += 1
        return event

    def begin_capture(self):
        machine.Capture(Queue.of(self.ptr))

    def is_capturing(self):
        return Queue.of(self.ptr).capture is not None

    def end_capture(self):
        return Graph(Queue.of(self.ptr).capture.end())


class Graph:
    def __init__(self, capture):
        self._capture = capture

    def launch(self, stream=None):
        self._capture.replay(Queue.of((stream or get_current_stream()).ptr))


_streams = _Streams()


def get_current_stream(device_id=-1):
    return _streams.current[current.device if device_id == -1 else device_id]


class Event:
    def synchronize(self):
        counts["waits"] += 1
        self.queue.drain()


def get_elapsed_time(start_event, end_event):
    return 1e3 * (end_event.time - start_event.time)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        if ptr:
            machine.require_inside(device_id, ptr, size)
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner


class PooledMemory(machine.Allocation):
    pass


class MemoryPointer:
    def __init__(self, mem, offset):
        assert mem.ptr or not offset
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


def alloc(size):
    return MemoryPointer(PooledMemory(size, Queue.of(get_current_stream().ptr)), 0)


class ndarray:
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides):
        self.shape, self.dtype, self.data, self.strides = shape, np.dtype(dtype), memptr, strides

    def __array__(self, dtype=None, copy=None):
        raise TypeError("a CuPy array is not converted to NumPy implicitly")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return NotImplemented

    @property
    def size(self):
        return prod(self.shape)


class Function:
    def __init__(self, kernel):
        self._kernel, self._device = kernel, current.device

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        (parameter,), queue = args, Queue.of((stream or get_current_stream()).ptr)
        assert isinstance(parameter, np.ndarray) and parameter.size == 1
        if self._device != current.device:
            raise ptx.Fault(f"a module of GPU {self._device} is launched on {current.device}")
        machine.launch(self._kernel, *grid, *block, parameter.tobytes(), queue)


class Module:
    def load(self, cubin):
        self._kernel = ptx.Kernel(cubin.decode())
        assert self._kernel.capability <= machine.GPUS[current.device][1]
        machine.loaded.append(self._kernel.text)

    def get_function(self, name):
        assert name == self._kernel.name
        return Function(self._kernel)


class CUDARuntimeError(RuntimeError):
    pass


def _properties(device):
    name, (major, minor), processors = machine.GPUS[device]
    fields = UUID(machine.UUIDS[device]).bytes + b"the next field"
    return {
        "uuid": fields.partition(b"\0")[0],  # CuPy takes it for a C string
        "name": name.encode(),
        "major": major,
        "minor": minor,
        "multiProcessorCount": processors,
    }


def _copy(dst, src, size, kind, stream):
    queue, upward = Queue.of(stream), kind == runtime.memcpyHostToDevice
    counts["uploads" if upward else "downloads"] += 1

    def copy(queue):
        machine.require_inside(queue.device, dst if upward else src, size)
        ctypes.memmove(dst, src, size)

    queue.submit(copy)


def _finish():
    counts["waits"] += 1
    Queue.drain_all(current.device)


runtime = SimpleNamespace(
    is_hip=False,
    CUDARuntimeError=CUDARuntimeError,
    getDeviceCount=lambda: len(machine.GPUS),
    getDevice=lambda: current.device,
    getDeviceProperties=_properties,
    deviceSynchronize=_finish,
    memcpyAsync=_copy,
    memcpyHostToDevice=1,
    memcpyDeviceToHost=2,
    CUDA_R_32F=0,
    CUDA_R_64F=1,
    CUDA_R_16F=2,
    CUDA_R_16BF=14,
)
_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}


def _cublas_handle():
    """Making one allocates, so the test device takes every call for the first."""
    machine.forbid_in_any_capture("making a cuBLAS handle")
    return 1 + current.device


def _gemm(handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta, C, Ctype, ldc, strideC, batchCount, computeType, algo):  # fmt: skip  # noqa: E501
    """Column-major, and as strict about its arguments as cuBLAS is."""
    queue, summed = (
        Queue.of(get_current_stream().ptr),
        {68: np.float32, 70: np.float64}[computeType],
    )
    if queue.capture:
        raise NotImplementedError("CuPy does not call cuBLAS during a capture")
    assert handle == 1 + current.device and Atype == Btype and _DTYPES[Ctype] == summed
    assert (Atype == runtime.CUDA_R_64F) == (summed == np.float64)
    scalar = np.ctypeslib.as_ctypes_type(summed)
    assert (scalar.from_address(alpha).value, scalar.from_address(beta).value) == (1, 0)
    counts["cuBLAS calls"] += 1

    def matrices(address, kind, rows, columns, leading, apart, transposed):
        dtype = np.dtype(_DTYPES[kind])
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert leading >= rows and address % dtype.itemsize == 0
        reach = (batchCount - 1) * apart + (columns - 1) * leading + rows
        memory = machine.bytes_at(queue.device, address, reach * dtype.itemsize)
        strides = [dtype.itemsize * step for step in (apart, 1, leading)]
        stored = np.ndarray((batchCount, rows, columns), dtype, memory, 0, strides)
        return stored.swapaxes(1, 2) if transposed else stored

    def multiply():
        a = matrices(A, Atype, m, k, lda, strideA, transa).astype(summed)
        b = matrices(B, Btype, k, n, ldb, strideB, transb).astype(summed)
        with np.errstate(all="ignore"):
            matrices(C, Ctype, m, n, ldc, strideC, False)[...] = a @ b
        queue.clock += batchCount * m * n * k * machine.SECONDS_PER_INSTRUCTION

    queue.pending.append(multiply)


cuda = SimpleNamespace(
    **{each.__name__: each for each in (Device, Stream, Event, Module, Function, alloc)},
    **{each.__name__: each for each in (UnownedMemory, MemoryPointer, Graph)},
    **{each.__name__: each for each in (get_current_stream, get_elapsed_time)},
    memory=SimpleNamespace(
        PooledMemory=PooledMemory,
        **{name: type(name, (), {}) for name in ("Memory", "MemoryAsync", "ManagedMemory")},
    ),
    runtime=runtime,
    get_cublas_handle=_cublas_handle,
    cublas=SimpleNamespace(
        gemmStridedBatchedEx=_gemm,
        CUBLAS_OP_N=0,
        CUBLAS_OP_T=1,
        CUBLAS_COMPUTE_32F=68,
        CUBLAS_COMPUTE_64F=70,
        CUBLAS_GEMM_DEFAULT=-1,
    ),
)
