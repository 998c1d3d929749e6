"""PyTorch's and JAX's arrays on the host, and one process shared with other thread pools."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from onnx_graphs import normal, one_node, small_network

import kernelwise as kw

from support import DTYPES, assert_same, bfloat16, run_python, sample

X = normal(2, 3, 8, 21)


def to_torch(x):
    if x.dtype == bfloat16:
        return torch.from_numpy(x.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(x)


def to_jax(x):
    with jax.enable_x64(True):
        return jnp.array(x)


def values_of(array):
    if isinstance(array, torch.Tensor) and array.dtype == torch.bfloat16:
        return array.view(torch.int16).numpy().view(bfloat16)
    return np.asarray(array)


def address_of(array):
    return array.data_ptr() if isinstance(array, torch.Tensor) else array.unsafe_buffer_pointer()


@pytest.fixture(params=[to_torch, to_jax])
def move(request):
    return request.param


def assert_same_kind(result, like, expected):
    assert type(result) is type(like)
    assert_same(values_of(result), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_comes_back_as_the_same_kind(simd, move, dtype):
    a, b = sample(dtype, (5, 7)), sample(dtype, 7, 1)
    x = move(a)
    assert_same_kind(kw.maximum(x, move(b)), x, kw.maximum(a, b))
    assert_same_kind(kw.multiply(b, x), x, kw.multiply(b, a))
    assert_same_kind(kw.max(x), x, kw.max(a))
    assert_same_kind(kw.permute(x[:0], (1, 0)), x, a[:0].T)


@pytest.mark.parametrize("dtype", ["f4", bfloat16], ids=str)
def test_nothing_is_copied_either_way(move, dtype):
    addresses = []

    @kw.op
    def noting(x):
        result = kw.negative(x)
        addresses[:] = x.ctypes.data, result.ctypes.data
        return result

    x = move(sample(dtype, (200, 300)))
    result = noting(x)
    assert addresses == [address_of(x), address_of(result)]
    assert kw.convert_layout(x, "NC", "NC") is x


def test_a_result_keeps_its_memory_from_the_output_pool(move):
    x = move(np.ones(100_000, "f4"))
    results = [kw.add(x, n) for n in range(5)]
    gc.collect()
    kw.add(x, -9)
    assert [set(values_of(result)) for result in results] == [{n + 1} for n in range(5)]


def test_jit_functions_and_models(simd, move):
    x, gain = move(X), move(X[0, 0, 0].copy())
    scale = kw.jit(lambda x, by: (gain * x * by, {"peak": kw.max(x), "x": x.T}))
    scaled, others = scale(x, by=2.0)
    assert_same_kind(scaled, x, X[0, 0, 0] * X * 2)
    assert_same_kind(others["peak"], x, X.max())
    assert_same_kind(others["x"], x, X.T)
    assert kw.tune(kw.relu, x).steps[0].measured

    with kw.config(frozen=True):
        model = kw.load_onnx(small_network())
        assert_same_kind(model(x), x, model(X))
        assert_same_kind(model.run(None, {"x": x})[0], x, model(X))
    filled = kw.load_onnx(one_node("ConstantOfShape", ("int64", [2])))
    assert_same_kind(filled(move(np.int64([2, 3]))), x, np.zeros((2, 3), "f4"))
    with pytest.raises(kw.ModelError, match="float16 but the model expects float32"):
        model(move(X.astype("f2")))


def test_what_goes_to_numpy(move):
    x = move(np.float32([1, 2]))
    assert_same_kind(kw.multiply(x, 1j), x, np.complex64([1j, 2j]))
    assert kw.add(x, np.ma.array([1, 1], mask=[0, 1])).tolist() == [2, None]
    with pytest.raises(kw.DTypeError, match=r"astype: .* cannot hold >f4"):
        kw.astype(x, ">f4")


def test_two_libraries_in_one_call_need_an_out():
    with pytest.raises(kw.DeviceError, match=r"add: .*torch\.Tensor and another a jax"):
        kw.add(torch.ones(2), jnp.ones(2))
    assert kw.add(torch.ones(2), jnp.ones(2), out=np.empty(2)).tolist() == [2, 2]


def test_views_of_a_tensor_and_out(simd):
    x = torch.arange(24.0).reshape(2, 3, 2, 2).to(memory_format=torch.channels_last)
    assert kw.relu(x).is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(
        kw.add(x[:, 1:, ::2], x[:1, :1, :1].expand(2, 2, 1, 2)), x[:, 1:, ::2] + x[0, 0, 0]
    )
    for dtype in (torch.float32, torch.bfloat16):
        ones = torch.ones(20_000, dtype=dtype)
        tail = ones[1:]
        assert kw.add(tail, ones[:-1], out=tail) is kw.jit(lambda x: x * 2)(tail, out=tail) is tail
        assert ones.tolist() == [1] + [4] * 19_999
    with pytest.raises(ValueError, match="share memory"):
        kw.add(x, 1, out=torch.ones(1).expand(x.shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_requires_a_gradient_is_refused(dtype):
    weight, x = torch.nn.Parameter(torch.ones(3, dtype=dtype)), torch.zeros(3, dtype=dtype)
    for call in (
        lambda: kw.add(x, weight),
        lambda: kw.add(x, 5, out=weight),
        lambda: kw.jit(lambda x: x + 1)(weight),
        lambda: kw.jit(lambda x: x + weight)(x),
        lambda: kw.explain(kw.abs, weight),
    ):
        with pytest.raises(kw.Error, match="requires a gradient, and kernelwise has no autograd"):
            call()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert kw.add(x, weight, out=torch.empty(3)).tolist() == [1, 1, 1]


def test_autograd_notices_a_write_to_a_tensor_that_it_saved():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    kw.add(x, 1, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kw.abs(x.to_sparse()), "sparse"),
        (lambda x: kw.abs(x.to("meta")), "is on meta"),
        (lambda x: kw.abs(torch._neg_view(x)), "resolve_neg"),
        (lambda x: kw.abs(x.to(torch.complex64).conj()), "resolve_conj"),
        (lambda x: kw.abs(x.to(torch.float8_e5m2)), "no kernel takes torch.float8_e5m2"),
        (torch.vmap(kw.abs), "no memory of its own"),
    ],
)
def test_a_tensor_that_kernels_cannot_read_is_named(call, message, dtype):
    with pytest.raises(kw.Error, match=f"abs: .*{message}"):
        call(torch.ones(2, 2, dtype=dtype))


def test_a_64_bit_result_is_not_cut_down_for_jax():
    total = kw.sum(jnp.full(4, 2**30, jnp.int32))
    assert (total.dtype, int(total)) == (np.int64, 2**32)
    halves = kw.divide(jnp.arange(3), 2)
    assert halves.dtype == np.float64
    with pytest.warns(UserWarning, match="truncated"):  # JAX says so when it narrows one itself
        assert (halves + 1).tolist() == [1, 1.5, 2]


def test_what_jax_does_not_allow():
    x, deleted = jnp.ones(3), jnp.ones(3)
    deleted.delete()
    for call, message in [
        (lambda: kw.add(x, 1, out=x), "cannot be changed"),
        (lambda: jax.jit(lambda x: kw.exp(x))(x), "pure_callback"),
        (lambda: jax.grad(lambda x: kw.sum(x))(x), "pure_callback"),
        (lambda: kw.abs(deleted), "deleted"),
        (lambda: kw.copy(jax.random.key(0)), "cannot be read"),
    ]:
        with pytest.raises(kw.Error, match=message):
            call()
    assert jax.jit(lambda x: jax.pure_callback(kw.negative, x, x))(x).tolist() == [-1] * 3


def test_jax_arrays_on_several_devices():
    script = """
        import jax, pytest
        first, second = jax.devices()
        assert kw.abs(jax.device_put(np.ones(4), second)).device == second
        mesh = jax.sharding.Mesh([first, second], "i")
        spread = jax.device_put(np.ones(4), jax.NamedSharding(mesh, jax.P("i")))
        with pytest.raises(kw.DeviceError, match="is on 2 devices"):
            kw.abs(spread)
    """
    run_python(script, JAX_NUM_CPU_DEVICES="2")


@pytest.mark.parametrize("first", ["kernelwise", "numba"])
def test_one_process_with_numba_pytorch_and_opencv(first):
    """Numba shares llvmlite with kernelwise, and each library has threads of its own."""
    script = f"""
        x = np.random.default_rng(0).random((700, 900), "f4")
        if {first == "kernelwise"}:
            kw.sqrt(x)
        import cv2, numba, threadpoolctl, torch

        @numba.njit(parallel=True)
        def with_numba(x):
            return x * x + x

        with_kernelwise = kw.jit(lambda x: x * x + x)
        for limit in (None, 1, None):
            with threadpoolctl.threadpool_limits(limit), kw.config(kernel="simd*"):
                tensor = torch.from_numpy(x)
                results = [with_numba(x), cv2.add(cv2.multiply(x, x), x), tensor * tensor + tensor]
                for result in (*results, with_kernelwise(x), with_kernelwise(tensor)):
                    np.testing.assert_array_equal(result, x * x + x)
                assert limit is None or kw.explain(kw.exp, tensor).steps[0].threads == 1
    """
    run_python(script)


def test_a_loop_writes_to_tensors_through_a_parameter_that_is_called_out():
    @kw.jit(strict=True)
    def running(x, out):
        for i in range(1, len(x)):
            out[i] = out[i - 1] + x[i]
        return out

    totals = torch.zeros(9)
    assert running(torch.ones(9), totals) is totals and totals.tolist() == [*range(9)]
