"""Calls that are captured into a CUDA graph, by CuPy or by PyTorch, and then replayed."""

import gc
from contextlib import contextmanager

import cupy
import numpy as np
import pytest
import torch
from gpu_kit import finish, machine, to_gpu, to_host, to_torch
from onnx_graphs import model_of, node
from tuning.kit import registry  # noqa: F401

import kernelwise as kw
from kernelwise.tuning.store import record_files

from support import assert_same, assert_sums, bfloat16, ordinary

A, B = ordinary((20, 24)), ordinary((24, 24), seed=1)


class ByCupy:
    move = staticmethod(to_gpu)

    @contextmanager
    def capture(self):
        finish()
        with cupy.cuda.Stream(non_blocking=True) as self._stream:
            self._stream.begin_capture()
            try:
                yield
            finally:
                self._graph = self._stream.end_capture()

    def replay(self):
        self._graph.launch()


class ByTorch:
    move = staticmethod(to_torch)

    def capture(self):
        self._graph = torch.cuda.CUDAGraph()
        return torch.cuda.graph(self._graph)

    def replay(self):
        self._graph.replay()


@pytest.fixture(params=[ByCupy, ByTorch], ids=["CuPy", "PyTorch"])
def graph(request):
    return request.param()


def assert_product(result, a, b):
    wide_a, wide_b = a.astype("f8"), b.astype("f8")
    sizes = np.abs(wide_a) @ np.abs(wide_b)
    assert_sums(to_host(result), wide_a @ wide_b, sizes, a.shape[-1] + 2, a.dtype)


def assert_replays(graph, function, x):
    """`function` multiplies by B. Each replay must read what x holds by then."""
    with graph.capture():
        result = function(x)
    for scale in (1, -3):
        with kw.config(kernel=None, strategy="adaptive"):
            kw.copy(graph.move(scale * A), out=x)
        graph.replay()
        assert_product(result, scale * A, B)


@pytest.fixture
def cublas():
    """Products go to `cuda_blas` however small they are, and sweeps to `cuda_rows`."""
    with kw.config(kernel="cuda_[br][lo]*"):
        yield


@pytest.mark.parametrize("before", [None, "call", "tune"])
def test_our_own_kernel_multiplies_where_cublas_may_not(graph, before, cublas):
    a, b = graph.move(A), graph.move(B)
    assert kw.explain(kw.matmul, a, b).steps[0].kernel.variant == "cuda_blas"
    if before == "tune":
        kw.tune(kw.matmul, a, b)
    if before:
        kw.matmul(a, b)
    assert_replays(graph, lambda a: kw.matmul(a, b), a)
    calls = machine and machine.counts["cuBLAS calls"]
    assert_product(kw.matmul(graph.move(A), b), A, B)
    assert not machine or machine.counts["cuBLAS calls"] == calls + 1


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (ordinary((3, 70, 33), "f2").swapaxes(1, 2), ordinary((3, 70, 40), "f2", 1)),
        (ordinary((9, 30), bfloat16)[:, 1:], ordinary((2, 12, 29), bfloat16, 1).swapaxes(1, 2)),
        (ordinary((2, 5, 7), "f8")[::-1], ordinary(7, "f8", 1)),
        (ordinary(70_000), ordinary(70_000, seed=1)),
        (ordinary((6, 1)), ordinary((1, 5), seed=1)),
        (ordinary((300, 64)), ordinary((64, 200), seed=1)),
    ],
    ids=["batched", "broadcast", "staged", "in parts", "outer", "tiled"],
)
def test_it_takes_every_form_that_cublas_does(a, b, cublas):
    graph, arrays = ByCupy(), [to_gpu(a, a.itemsize), to_gpu(b)]
    with graph.capture():
        result = kw.matmul(*arrays)
    graph.replay()
    assert_product(result, a, b)


def as_jit_function():
    return kw.jit(lambda x: kw.linear(x, B.T / 2) + x @ (B / 2))


def as_model():
    nodes = [node("MatMul", ["x", "w"], ["half"]), node("Gemm", ["x", "w", "half"], ["y"])]
    return kw.load_onnx(model_of(nodes, {"x": A}, {"w": B / 2}))


@pytest.mark.parametrize("make", [as_jit_function, as_model])
@pytest.mark.parametrize("planned_again", [False, True], ids=["cached", "planned again"])
def test_a_graph_that_has_run_once_is_captured(graph, make, planned_again, cublas):
    function, x = make(), graph.move(A)
    function(x)
    if planned_again:
        record_files.invalidate_choices()  # as the tuning of any other op does
    assert_replays(graph, function, x)


def test_packed_weights_are_not_uploaded_again_for_a_new_plan(graph):
    weight = B.T.reshape(24, 24, 1)
    convolve = kw.jit(lambda x: kw.conv(x[:, :, None], weight)[:, :, 0])
    convolve(x := graph.move(A))
    record_files.invalidate_choices()
    assert_replays(graph, convolve, x)


def test_a_captured_function_may_be_dropped(graph, cublas):
    function, x = as_jit_function(), graph.move(A)
    function(x)
    with graph.capture():
        result = function(x)
    del function
    gc.collect()
    others = [graph.move(np.full_like(B, np.nan)) for _ in range(8)]  # may take freed memory
    graph.replay()
    assert_product(result, A, B)
    assert np.isnan(to_host(others[0])).all()


def test_another_function_may_be_collected_during_a_capture(graph, cublas):
    """Its constant is unlike any other test's, since equal constants are shared."""
    doomed, x, b = [kw.jit(lambda x: x @ (B * 7))], graph.move(A), graph.move(B)
    doomed[0](x)
    finish(), gc.collect()
    held = machine and set(machine.bounds(0))

    def multiply(x):
        doomed.clear()
        gc.collect()
        assert not machine or held <= {*machine.bounds(0)}
        return kw.matmul(x, b)

    assert_replays(graph, multiply, x)
    assert not machine or held - {*machine.bounds(0)}


@pytest.mark.parametrize("wrap", [lambda function: function, kw.jit], ids=["op", "jit"])
def test_measuring_is_put_off_until_the_capture_is_over(graph, wrap):
    a, b, multiply = graph.move(A), graph.move(B), wrap(kw.matmul)
    with kw.config(strategy="throughput", kernel="cuda_[bd]*", budget=30):
        assert_replays(graph, lambda a: multiply(a, b), a)
        assert not kw.explain(multiply, a, b).steps[0].measured
        multiply(a, b)
        assert kw.explain(multiply, a, b).steps[0].measured


def test_a_profile_leaves_out_what_is_only_captured(graph, cublas):
    a, b = graph.move(A), graph.move(B)
    with kw.profile() as profile:
        assert_replays(graph, lambda a: kw.matmul(a, b), a)
    assert [row.op for row in profile.rows] == ["copy"]


def test_a_call_that_would_wait_is_refused_and_leaves_the_capture_whole(graph):
    x, integers = graph.move(A), graph.move(np.arange(4))
    double = kw.op(lambda x: np.asarray(x) * 2, name="double")
    double.kernel(lambda x: kw.add(x, x), name="added", device="cuda")
    quadruple, scaled = kw.jit(lambda x: double(x) * 2), kw.jit(lambda x: x * B[0])
    kw.power(integers, integers)

    def validated():
        with kw.config(validate=True):
            kw.negative(x)

    with graph.capture():
        for call, cause in [
            (lambda: scaled(x), "upload an array.*once before the capture"),
            (lambda: kw.power(integers, integers), "check the sign"),
            (lambda: double(x), "validate double/added"),
            (lambda: quadruple(x), "validate double/added"),
            (lambda: kw.tune(kw.negative, x), "read an array"),
            (validated, "read an array"),
        ]:
            with pytest.raises(kw.DeviceError, match=f"during CUDA graph capture.*{cause}"):
                call()
        result = kw.negative(x)
    graph.replay()
    assert_same(to_host(result), -A)

    # No kernel has been blamed, and each call can be captured once it has been made.
    assert kw.explain(quadruple, x).steps[0].kernel.variant == "added"
    quadruple(x), scaled(x)
    with graph.capture():
        result = scaled(quadruple(x))
    graph.replay()
    assert_same(to_host(result), 4 * A * B[0])
