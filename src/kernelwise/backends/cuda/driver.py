"""The only module that imports CuPy: devices, streams, memory, module loading and cuBLAS.

A function that takes no device index works on the current device.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cuda.array_library import Library, require_within
from kernelwise.backends.cuda.common.launches import BlasCall
from kernelwise.codegen.language.builder import SYMBOL
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.devices import ArraySpec, DeviceArray, byte_span
from kernelwise.core.errors import ArgumentError, DeviceError

_INSTALL = (
    "install kernelwise's extra `cuda12` or `cuda13`, for the CUDA version that nvidia-smi shows"
)

try:
    import cupy
except ImportError as error:
    raise DeviceError(f"CUDA needs CuPy, which cannot be imported: {_INSTALL}") from error

if int(cupy.__version__.partition(".")[0]) < 14:
    raise DeviceError(f"CUDA needs CuPy 14 or later, not {cupy.__version__}: {_INSTALL}")

_runtime = cupy.cuda.runtime
_ALREADY_CURRENT = nullcontext()
# CuPy's size for memory that it only borrows, as through DLPack, is often too small or zero.
_OWN_MEMORY = (
    cupy.cuda.memory.PooledMemory,
    cupy.cuda.memory.Memory,
    cupy.cuda.memory.MemoryAsync,
    cupy.cuda.memory.ManagedMemory,
)


class Properties(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    uuid: bytes


def device_count() -> int:
    if _runtime.is_hip:
        raise DeviceError(f"this CuPy is built for ROCm, and the kernels for CUDA: {_INSTALL}")
    try:
        return int(_runtime.getDeviceCount())
    except _runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"CUDA finds no GPU ({error}): install an NVIDIA driver that is as new as CuPy's "
            "CUDA version, and check it with nvidia-smi"
        ) from error


def properties(index: int) -> Properties:
    """Queries a GPU without creating a CUDA context."""
    device_count()
    found = _runtime.getDeviceProperties(index)
    capability = (found["major"], found["minor"])
    # CuPy reads the UUID as a C string, which ends at a zero byte or else runs on past the 16th.
    uuid = found["uuid"][:16]
    return Properties(found["name"].decode(), capability, found["multiProcessorCount"], uuid)


def current_index() -> int:
    device_count()
    return int(_runtime.getDevice())


def using(index: int) -> AbstractContextManager[Any]:
    return _ALREADY_CURRENT if _runtime.getDevice() == index else cupy.cuda.Device(index)


def finish_all_work() -> None:
    _runtime.deviceSynchronize()


class _StreamHandle(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


@lru_cache(maxsize=256)
def foreign_stream(address: int) -> Any:
    return cupy.cuda.Stream.from_external(_StreamHandle(address))


def is_capturing(stream: Any) -> bool:
    return stream.is_capturing()  # type: ignore[no-any-return]


def recorded_event(stream: Any) -> Any:
    return stream.record(cupy.cuda.Event())


def seconds_between(first: Any, last: Any) -> float:
    last.synchronize()
    return float(cupy.cuda.get_elapsed_time(first, last)) * 1e-3


def transfer(target: int, source: int, size: int, stream: Any, to_gpu: bool) -> None:
    """Copies after the stream's earlier work, and waits until the copy is done."""
    if size:
        kind = _runtime.memcpyHostToDevice if to_gpu else _runtime.memcpyDeviceToHost
        _runtime.memcpyAsync(target, source, size, kind, stream.ptr)
        stream.synchronize()


def load_kernel(ptx: bytes) -> Any:
    """The driver compiles the PTX, and keeps the result in a cache of its own."""
    module = cupy.cuda.Module()
    module.load(ptx)
    return module.get_function(SYMBOL)


def launcher(function: Any, threads: int, size: int) -> Callable[[int, bytes, Any], None]:
    """The returned function takes the blocks, the `size` bytes of the argument, and a stream."""
    block, parameter = (threads,), np.dtype(f"V{size}")

    def launch(blocks: int, words: bytes, stream: Any) -> None:
        # CuPy passes a NumPy array of one element by value.
        function((blocks,), block, (np.frombuffer(words, parameter),), 0, stream)

    return launch


@cache
def blas_load_error() -> str | None:
    try:
        cupy.cuda.cublas  # noqa: B018  (this access makes CuPy load it)
    except ImportError:
        return f"cuBLAS cannot be loaded: {_INSTALL}"
    return None


def start_blas() -> None:
    """Creates the thread's cuBLAS handle: a slow step that allocates, as a capture may forbid."""
    cupy.cuda.get_cublas_handle()


def gemm_launcher(call: BlasCall) -> Callable[[Sequence[int], Sequence[int], Any], None]:
    """The returned function takes the addresses of a, b and c, the call's `numbers` and a stream.

    `cupy.matmul` would copy transposed operands, round sums to float16, and obey CUPY_TF32.
    """
    blas, a, b, c = cupy.cuda.cublas, call.a, call.b, call.c
    names = {"float16": "R_16F", "bfloat16": "R_16BF", "float32": "R_32F", "float64": "R_64F"}
    a_type, b_type, c_type = (getattr(_runtime, f"CUDA_{names[m.dtype.name]}") for m in (a, b, c))
    compute = blas.CUBLAS_COMPUTE_64F if c.dtype == dtypes.float64 else blas.CUBLAS_COMPUTE_32F
    transposes = [blas.CUBLAS_OP_T if m.transposed else blas.CUBLAS_OP_N for m in (a, b)]
    factors = np.array([1, 0], c.dtype)

    def multiply(addresses: Sequence[int], numbers: Sequence[int], stream: Any) -> None:
        m, n, k, batch, *strides = numbers
        # cuBLAS runs on CuPy's current stream. `with stream` would undo a caller's `use()`.
        one, before = factors.ctypes.data, cupy.cuda.get_current_stream()
        stream.use()
        try:
            blas.gemmStridedBatchedEx(
                cupy.cuda.get_cublas_handle(),
                *(*transposes, m, n, k, one),
                *(addresses[0], a_type, *strides[:2]),
                *(addresses[1], b_type, *strides[2:4]),
                one + factors.itemsize,
                *(addresses[2], c_type, *strides[4:]),
                *(batch, compute, blas.CUBLAS_GEMM_DEFAULT),
            )
        finally:
            before.use()

    return multiply


class CupyArrays(Library):
    name = "CuPy"

    def index_of(self, array: Any) -> int | None:
        return array.data.device_id if isinstance(array, cupy.ndarray) else None

    def describe(self, array: Any) -> tuple[int, ArraySpec]:
        address, memory = array.data.ptr, array.data.mem
        spec = (array.dtype, array.shape, array.strides)
        if array.size and not memory.ptr:
            raise ArgumentError(
                f"an array of shape {array.shape} has no memory on the GPU: its pointer is null, "
                "or its memory has been freed"
            )
        if array.size and isinstance(memory, _OWN_MEMORY):
            require_within(memory.size, address - memory.ptr, spec)
        return address, spec

    def address(self, array: Any) -> int:
        return array.data.ptr  # type: ignore[no-any-return]

    def stream(self, index: int) -> Any:
        return cupy.cuda.get_current_stream(index)

    def allocator(self, index: int, spec: ArraySpec) -> Callable[[], Any]:
        dtype, shape, strides = spec
        size = prod(shape) * dtype.itemsize
        # CuPy accepts any dtype for an array whose memory it is given.
        return lambda: cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)

    def view(self, array: DeviceArray) -> Any:
        low, high = byte_span(array)
        if low == high:
            return self.allocator(array.device.index, (array.dtype, array.shape, array.strides))()
        memory = cupy.cuda.UnownedMemory(
            array.address + low, high - low, array.owner, array.device.index
        )
        first = cupy.cuda.MemoryPointer(memory, -low)
        return cupy.ndarray(array.shape, array.dtype, first, array.strides)
