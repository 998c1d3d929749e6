"""Runs benchmarks/cuda_peers.py on the test device, at small sizes, with the arguments given.

The stand-ins gain their libraries' arithmetic here alone, so that no test can lean on it. NumPy
computes it, and the benchmark then holds our kernels' results to those.
"""

import operator
import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).parent
BENCHMARKS = HERE.parents[1] / "benchmarks"
sys.path[:0] = map(str, [HERE / "device", HERE.parent, BENCHMARKS])

import cupy  # noqa: E402
import float64_references as exact  # noqa: E402
import machine  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from gpu_kit import to_gpu, to_host, to_torch  # noqa: E402

ARRAYS = (cupy.ndarray, torch.Tensor)


def spend_time():
    """Only work moves the clock that events read."""
    tick = machine.SECONDS_PER_INSTRUCTION
    machine.Queue.of(0).submit(lambda queue: setattr(queue, "clock", queue.clock + tick))


def by_numpy(kind, function):
    """As the real libraries do, it refuses the other one's arrays, and NumPy's."""

    def fetched(value):
        if isinstance(value, (*ARRAYS, np.ndarray)) and not isinstance(value, kind):
            raise TypeError(f"{kind.__module__} was given a {type(value)}")
        return to_host(value) if isinstance(value, kind) else value

    def compute(*args, **kwargs):
        spend_time()
        result = np.array(function(*map(fetched, args), **kwargs))
        return to_gpu(result) if kind is cupy.ndarray else to_torch(result)

    return compute


def conv2d(x, weight, *, stride, padding, groups):
    return exact.conv(x, weight, [stride] * 2, [(padding,) * 2] * 2, [1, 1], groups).astype(x.dtype)


def max_pool2d(x, size, *, stride, padding):
    borders = [(padding,) * 2] * 2
    return exact.pool("max_pool", x, [size] * 2, [stride] * 2, borders, False).astype(x.dtype)


def layer_norm(x, normalized_shape):
    return exact.layer_norm(x, tuple(range(-len(normalized_shape), 0))).astype(x.dtype)


def copy_from_device_async(target, source, size):
    spend_time()
    machine.bytes_at(0, target.ptr, size)[:] = machine.bytes_at(0, source.ptr, size)


def extend(holder, **members):
    for name, member in members.items():
        setattr(holder, name, member)


for library, kind in zip((cupy, torch), ARRAYS, strict=True):
    for name in ("add", "multiply", "maximum", "exp", "tanh"):
        setattr(library, name, by_numpy(kind, getattr(np, name)))
    for name in ("add", "sub", "mul", "truediv", "matmul", "getitem", "abs"):
        setattr(kind, f"__{name}__", by_numpy(kind, getattr(operator, name)))
    extend(kind, T=property(by_numpy(kind, np.transpose)), sum=by_numpy(kind, np.sum))

in_cupy, in_torch = (partial(by_numpy, kind) for kind in ARRAYS)
extend(
    cupy.ndarray,
    transpose=in_cupy(np.transpose),
    astype=in_cupy(np.ndarray.astype),
    max=in_cupy(np.max),
    __float__=lambda array: float(to_host(array)),
)
extend(cupy.MemoryPointer, copy_from_device_async=copy_from_device_async)
extend(cupy.Event, record=lambda event: cupy.get_current_stream().record(event))
extend(
    cupy,
    ascontiguousarray=in_cupy(np.ascontiguousarray),
    zeros=in_cupy(np.zeros),
    empty=in_cupy(np.empty),
    from_dlpack=lambda array: to_gpu(to_host(array)),
    fuse=lambda: lambda function: function,
    get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
)
extend(
    torch.Tensor,
    permute=in_torch(lambda x, *dims: x.transpose(*dims)),
    contiguous=in_torch(np.ascontiguousarray),
)
extend(torch.cuda, empty_cache=lambda: None)
functional = SimpleNamespace(**{f.__name__: in_torch(f) for f in (conv2d, max_pool2d, layer_norm)})
extend(
    torch,
    from_numpy=lambda array: SimpleNamespace(cuda=partial(to_torch, array)),
    softmax=in_torch(lambda x, dim: exact.softmax(x, dim).astype(x.dtype)),
    backends=SimpleNamespace(
        cudnn=SimpleNamespace(), cuda=SimpleNamespace(matmul=SimpleNamespace())
    ),
    nn=SimpleNamespace(functional=functional),
)
sys.modules.update({"torch.nn": torch.nn, "torch.nn.functional": functional})

sys.argv[1:1] = ["--emulated", "--shrink", "1024", "--rounds", "1", "--budget", "1"]
runpy.run_path(str(BENCHMARKS / "cuda_peers.py"), run_name="__main__")
