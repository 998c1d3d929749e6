"""Whose arrays come out, on which GPU and stream, and what is refused."""

import os
import sys
import threading

import cupy
import numpy as np
import pytest
import torch
from gpu_kit import EMULATED, machine, runtime, to_gpu, to_host, to_torch

import kernelwise as kw

from support import assert_same, bfloat16, ordinary, run_python, sample

X = sample("f4", (40, 50))
GPUS = runtime.getDeviceCount()


@pytest.mark.parametrize("move", [to_gpu, to_torch], ids=["CuPy", "PyTorch"])
def test_the_same_kind_comes_out(move):
    for x in (X, X.T, X.astype(bfloat16), X > 0, X[:0], np.array(X[0, 0])):
        result = kw.multiply(array := move(x), True)
        assert type(result) is type(array)
        assert_same(to_host(result), x)
    assert to_host(kw.negative(move(X.T))).flags.f_contiguous
    out = move(np.zeros(X.shape))
    assert kw.negative(move(X), out=out) is out
    assert_same(to_host(out), -X.astype("f8"))
    assert kw.add(1, 2.5, out=(out,)) is out
    assert (to_host(out) == 3.5).all()
    assert (to_host(kw.sum(np.float32(2), out=move(np.zeros(())))) == 2).all()


@pytest.mark.emulated
@pytest.mark.parametrize("move", [to_gpu, to_torch], ids=["CuPy", "PyTorch"])
def test_a_call_neither_copies_nor_waits_however_often_it_runs(move):
    x = move(np.ones((4, 4), "f4"))
    machine.counts.clear()
    machine.settings.only_blocks = lambda blocks: []
    for scale in range(1000):  # long enough for the host's tuner to have stepped in
        kw.multiply(x, scale + 0.5)
    kw.matmul(x, x), kw.sum(x), kw.power(kw.astype(x, "i4"), 2)
    assert machine.counts["allocations"] == 1004
    assert not {"waits", "uploads", "downloads", "events"} & machine.counts.keys()


def test_repeated_calls_hit_the_call_cache_and_are_counted():
    x = to_gpu(X)
    kw.add(x, 1.0)
    kw.reset_stats()
    for number in (2.0, 3.0):
        assert_same(to_host(kw.add(x, number)), X + number)
    stats = kw.stats()
    assert (stats.cache_hit_rate, stats.ops["add"].elements) == (1, 2 * X.size)
    assert all("@cuda" in identifier for identifier in stats.kernels)


def test_a_cached_call_is_not_reused_at_another_alignment():
    x = sample("f4", 5000)
    for offset in (0, 4, 8, 0):
        assert_same(to_host(kw.negative(to_gpu(x, offset))), -x)


def fill_slowly(array):
    """Fills it with ones, by work that is still pending when this returns."""
    if EMULATED:
        is_cupy = isinstance(array, cupy.ndarray)
        address = array.data.ptr if is_cupy else array.data_ptr()
        handle = (
            cupy.cuda.get_current_stream().ptr
            if is_cupy
            else torch.cuda.current_stream(0).cuda_stream
        )
        memory = machine.bytes_at(0, address, 4 * np.prod(array.shape))
        machine.Queue.of(handle).pending.append(lambda: memory.view("f4").fill(1))
    elif isinstance(array, cupy.ndarray):
        wait = "long long start = clock64(); while (clock64() - start < 200000000); y = 1"
        cupy.ElementwiseKernel("", "float32 y", wait)(array)
    else:
        torch.cuda._sleep(200_000_000)
        array.fill_(1)


@pytest.mark.parametrize("library", ["CuPy", "PyTorch"])
def test_ops_run_after_a_fill_on_the_librarys_current_stream(library):
    move = to_gpu if library == "CuPy" else to_torch
    stream = (
        cupy.cuda.Stream(non_blocking=True)
        if library == "CuPy"
        else torch.cuda.stream(torch.cuda.Stream())
    )

    def work(x):
        with kw.config(kernel="cuda_blas"):
            product = kw.matmul(x, x)
        return kw.sum(kw.add(product, x), 0)

    work(move(np.zeros((64, 64), "f4")))  # compiles, which would outlast the fill
    with stream:
        x = move(np.zeros((64, 64), "f4"))
        fill_slowly(x)
        assert_same(to_host(work(x)), np.full(64, 64 * 65, "f4"))


@pytest.mark.parametrize("move", [to_gpu, to_torch], ids=["CuPy", "PyTorch"])
def test_cublas_leaves_current_the_stream_that_the_caller_chose_with_use(move):
    before, chosen = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)
    chosen.use()
    try:
        x = move(np.ones((8, 8), "f4"))
        with kw.config(kernel="cuda_blas"):
            product = kw.matmul(x, x)
        assert cupy.cuda.get_current_stream() is chosen
        assert (to_host(product) == 8).all()
    finally:
        before.use()


@pytest.mark.skipif(GPUS < 2, reason="it needs two GPUs")
def test_ops_run_on_the_arrays_own_gpu_and_leave_the_current_one():
    x = ordinary((40, 40))
    with cupy.cuda.Device(1):
        array = to_gpu(x)
    for there in (array, to_torch(x, index=1)):
        with kw.config(kernel="cuda_blas"):
            product = kw.matmul(there, there)
        result = kw.negative(product)
        assert (result.data.device_id if there is array else result.get_device()) == 1
        assert runtime.getDevice() == 0
        np.testing.assert_allclose(to_host(result), -x @ x, atol=1e-4)
    with pytest.raises(
        kw.DeviceError, match=r"add: one argument is on cuda:0 \(CuPy\) and another on cuda:1"
    ):
        kw.add(to_gpu(x), array)


def test_mixed_devices_are_refused_before_anything_is_written():
    x, out = to_gpu(X), np.zeros_like(X)
    for other in (X, X.tolist(), np.array(1.0), np.ma.masked_array(X)):
        with pytest.raises(kw.DeviceError, match=r"add: one argument is on cuda:0 .* on the host"):
            kw.add(other, x)
    with pytest.raises(kw.DeviceError, match="on the host"):
        kw.negative(x, out=out)
    assert not out.any()
    with pytest.raises(kw.DeviceError, match="on the host"):
        kw.negative(X, out=x)
    with pytest.raises(kw.DeviceError, match="from one library"):
        kw.add(x, to_torch(X))
    assert_same(to_host(x), X)


def test_another_librarys_gpu_array_is_not_copied_to_the_host():
    class Foreign:
        def __dlpack_device__(self):
            return 2, 0

        def __array__(self, dtype=None, copy=None):
            return X

    with pytest.raises(kw.DeviceError, match=r"exp: .*Foreign is on a GPU.*cupy.from_dlpack"):
        kw.exp(Foreign())


def test_what_only_numpy_computes_is_an_error_unless_the_reference_is_asked_for():
    z = np.array([1 + 2j, 3j])
    with pytest.raises(kw.NoKernelError, match=r"(?s)complex numbers.*copy the arrays to the host"):
        kw.add(to_gpu(z), 1)
    with kw.config(kernel="reference"):
        assert_same(to_host(kw.add(to_gpu(z), 1)), z + 1)
    with pytest.raises(kw.NoKernelError, match="only NumPy takes this call"):
        kw.add(to_gpu(np.zeros(2, "M8[s]")), 1)
    with pytest.raises(ValueError, match="share memory"):
        kw.negative(to_gpu(X), out=to_gpu(np.broadcast_to(X[0], X.shape)))


def test_tensors_that_autograd_watches():
    x = to_torch(X)
    version = x._version
    kw.explain(kw.negative, x, out=x)
    assert x._version == version
    kw.negative(x, out=x)
    assert x._version > version
    version = x._version
    kw.jit(lambda x: x[::-1] * 1)(x, out=x), kw.jit(lambda x: -x[::-1])(x, out=x)
    assert x._version > version
    kw.negative(x, out=x)
    x.requires_grad = True
    with pytest.raises(ValueError, match="exp: a tensor requires a gradient"):
        kw.exp(x)
    with torch.no_grad():
        assert_same(to_host(kw.negative(x)), X)


def test_a_dtype_that_pytorch_lacks_is_named():
    with pytest.raises(kw.DTypeError, match="a PyTorch tensor cannot hold >f4"):
        kw.astype(to_torch(X), ">f4")
    odd = torch.empty_strided((2,), (1,), dtype=torch.float8_e5m2, device=torch.device("cuda", 0))
    with pytest.raises(kw.DTypeError, match=r"abs: no CUDA kernel takes torch\.float8_e5m2"):
        kw.abs(odd)


def test_each_thread_gets_its_own_result():
    compiled, results = kw.jit(lambda x, shift: kw.max(x + shift, 0)), {}

    def call(number):
        with cupy.cuda.Stream(non_blocking=True):
            x = to_gpu(ordinary((30, 40)))
            results[number] = [to_host(compiled(x, float(number))) for _ in range(20)]

    threads = [threading.Thread(target=call, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(4):
        assert_same(np.array(results[number]), np.array([ordinary((30, 40)).max(0) + number] * 20))


def test_host_work_loads_nothing_for_the_gpu():
    script = """
        import sys
        x, weight = np.ones((1, 3, 8, 8), "f4"), np.ones((4, 3, 3, 3), "f4")
        with kw.config(strategy="throughput", budget=0.1):
            kw.jit(lambda x: kw.conv(x, weight))(x)
        str(kw.explain(kw.add, x, x)), kw.stats()
        print([name for name in sys.modules if "cupy" in name or "cuda." in name])
    """
    assert run_python(script, PYTHONPATH=os.pathsep.join(sys.path)) == "[]"


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        ("sys.modules['cupy'] = None", "CUDA needs CuPy, which cannot be imported: install"),
        ("cupy.__version__ = '13.6.0'", "CuPy 14 or later, not 13.6.0: install"),
        ("cupy.runtime.getDeviceCount = no_driver", "install an NVIDIA driver"),
        ("machine.GPUS[0] = ('Old', (6, 1), 20)", "Old has compute capability (6, 1)"),
    ],
)
def test_what_is_missing_is_named(damage, advice):
    script = f"""
        import sys, cupy, machine, torch
        def no_driver():
            raise cupy.CUDARuntimeError("cudaErrorInsufficientDriver")
        x = torch.empty_strided((2,), (1,), dtype=torch.float32, device=torch.device("cuda", 0))
        {damage}
        try:
            kw.exp(x)
        except kw.DeviceError as error:
            print(error)
        with kw.config(offload=True):
            print(*(c.rejected for c in kw.explain(kw.exp, np.ones(9)).steps[0].candidates))
    """
    lines = run_python(script, PYTHONPATH=os.pathsep.join(sys.path)).splitlines()
    assert [advice in line for line in lines] == [True, True]
