"""What the CUDA tests share. It moves arrays with CuPy alone, on either kind of device."""

import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import cupy
import numpy as np
from numpy.lib.array_utils import byte_bounds

import kernelwise as kw
from kernelwise.core.arrays.dtypes import dtype_name

EMULATED = Path(cupy.__file__).parent.name == "device"
machine = sys.modules.get("machine")
runtime = cupy.cuda.runtime

RAN = set()
"""Each op and dtype for which a CUDA kernel was seen to serve a call."""


def finish():
    for index in range(runtime.getDeviceCount() if EMULATED else 1):
        with cupy.cuda.Device(index):
            runtime.deviceSynchronize()


def _copy(target, source, size, kind, stream):
    if size:
        runtime.memcpyAsync(target, source, size, kind, stream.ptr)
        stream.synchronize()


def to_gpu(value, offset=0):
    """Copies an array with its strides, into an allocation with only `offset` spare bytes first."""
    if not isinstance(value, np.ndarray):
        return value
    low, high = byte_bounds(value) if value.size else (value.ctypes.data,) * 2
    memory = cupy.cuda.alloc(offset + high - low)
    stream = cupy.cuda.get_current_stream()
    _copy(memory.ptr + offset, low, high - low, runtime.memcpyHostToDevice, stream)
    start = memory.ptr - memory.mem.ptr + offset + value.ctypes.data - low
    pointer = cupy.cuda.MemoryPointer(memory.mem, start)
    return cupy.ndarray(value.shape, value.dtype, pointer, value.strides)


def view_of(array, take):
    """Returns `take(array)`, where `take` makes a view of a NumPy array."""
    like = np.lib.stride_tricks.as_strided(np.empty(1, array.dtype), array.shape, array.strides)
    part = take(like)
    start = array.data.ptr - array.data.mem.ptr + part.ctypes.data - like.ctypes.data
    pointer = cupy.cuda.MemoryPointer(array.data.mem, start)
    return cupy.ndarray(part.shape, part.dtype, pointer, part.strides)


def _fetched(address, dtype, shape, strides, stream):
    reaches = [(n - 1) * s for n, s in zip(shape, strides, strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + dtype.itemsize
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = np.empty(high - low, np.uint8)
    _copy(memory.ctypes.data, address + low, high - low, runtime.memcpyDeviceToHost, stream)
    return np.ndarray(shape, dtype, memory, -low, strides)


def to_host(array):
    """Downloads an array. It waits for its library's current stream, and for no other."""
    if isinstance(array, cupy.ndarray):
        with cupy.cuda.Device(array.data.device_id):
            stream = cupy.cuda.get_current_stream()
            return _fetched(array.data.ptr, array.dtype, array.shape, array.strides, stream)
    dtype = np.dtype(str(array.dtype).removeprefix("torch."))
    strides = [dtype.itemsize * stride for stride in array.stride()]
    with cupy.cuda.Device(array.get_device()):
        stream = _torch_stream(array.get_device())
        return _fetched(array.data_ptr(), dtype, tuple(array.shape), strides, stream)


def _torch_stream(index):
    import torch

    handle = torch.cuda.current_stream(index).cuda_stream
    holder = type("Holder", (), {"__cuda_stream__": lambda self: (0, handle)})
    return cupy.cuda.Stream.from_external(holder())


def to_torch(array, index=0):
    """The array must be dense."""
    import torch

    strides = [stride // array.itemsize for stride in array.strides]
    dtype, device = getattr(torch, array.dtype.name), torch.device("cuda", index)
    tensor = torch.empty_strided(array.shape, strides, dtype=dtype, device=device)
    with cupy.cuda.Device(index):
        kind = runtime.memcpyHostToDevice
        _copy(tensor.data_ptr(), array.ctypes.data, array.nbytes, kind, _torch_stream(index))
    return tensor


def op_name(function):
    return getattr(getattr(function, "op", None), "name", "fused")


def forced(kernel, function, *args, **kwargs):
    """Moves a call's NumPy arrays to the GPU, forces a kernel, and downloads the result."""
    moved = [*map(to_gpu, args)], {name: to_gpu(value) for name, value in kwargs.items()}
    with kw.config(kernel=kernel):
        result = function(*moved[0], **moved[1])
    assert type(result) is cupy.ndarray
    dtypes = [a.dtype for a in moved[0] if isinstance(a, cupy.ndarray)]
    RAN.update((op_name(function), dtype_name(dtype)) for dtype in dtypes)
    return to_host(result)


def on_gpu(function, *args, **kwargs):
    """Like `forced`, with whichever CUDA kernel is predicted fastest."""
    return forced("cuda*", function, *args, **kwargs)


def cuda_keys(op, variant="cuda"):
    keys = (kernel.key for kernel in kw.builtin_kernels())
    return [k for k in keys if (k.op, k.device) == (op, "cuda") and k.variant.startswith(variant)]


def every_kernel(function, *args, **kwargs):
    """Yield the result of each CUDA candidate that takes the call."""
    ran = 0
    for key in cuda_keys(op_name(function)):
        try:
            result = forced(key, function, *args, **kwargs)
        except kw.NoKernelError:
            continue
        ran += 1
        yield result
    assert ran


@cache
def _ptxas():
    """Finds ptxas in NVIDIA's wheel, or else leaves it to PATH."""
    found = (Path(folder, "nvidia/cuda_nvcc/bin/ptxas") for folder in sys.path)
    return next((path for path in found if path.exists()), "ptxas")


def assemble(ptx):
    """Assembles PTX for its own target, checks for spills, and returns a thread's registers."""
    target = re.search(r"\.target (sm_\d+)", ptx)[1]
    command = [_ptxas(), "-v", f"-arch={target}", "-o", "/dev/null", "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in done.stderr, (
        done.stderr
    )
    assert "warning" not in done.stderr, done.stderr
    return int(re.search(r"Used (\d+) registers", done.stderr)[1])
