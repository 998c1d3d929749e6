"""`flush_subnormals`. Large inputs make a subnormal weight's product visible on any CPU."""

import signal
import time

import numpy as np
import pytest
from onnx_graphs import model_of, node, normal, one_node

import kernelwise as kw
from kernelwise import _kwnative

from support import run_python

TINY, LARGE = np.float32(2.0**-130), np.float32(2.0**100)
LAYERS = {
    "product": ("MatMul", (24, 40), (40, 48), {}),
    "streamed product": ("MatMul", (3, 256), (256, 320), {}),
    "3×3": ("Conv", (1, 32, 14, 14), (32, 32, 3, 3), {}),
    "one axis": ("Conv", (1, 32, 200), (32, 32, 5), {}),
    "narrow": ("Conv", (1, 5, 20, 40), (2, 5, 3, 3), {}),
    "groups": ("Conv", (1, 32, 9, 9), (32, 8, 3, 3), {"group": 4}),
    "depthwise": ("Conv", (1, 24, 20, 20), (24, 1, 3, 3), {"group": 24}),
    "transposed": ("ConvTranspose", (1, 8, 9, 9), (8, 16, 4, 4), {"strides": [2, 2]}),
}


def layer(name, x, weight):
    op, shape, weight_shape, attributes = LAYERS[name]
    x = np.full(shape, x, "f4")
    return kw.load_onnx(one_node(op, x, np.full(weight_shape, weight, "f4"), **attributes)), x


def kernels_of(model, x):
    steps = kw.explain(model, x).steps
    listed = (c for step in steps for c in step.candidates if not c.rejected)
    names = {
        c.kernel.variant for c in listed if c.kernel.op in ("conv", "conv_transpose", "matmul")
    }
    return sorted(names - {"reference"})


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("x", "weight"), [(LARGE, TINY), (TINY, LARGE), (2.0**-70, 2.0**-70)])
def test_no_subnormal_weight_input_or_product_counts_on_any_kernel(name, x, weight, simd):
    model, x = layer(name, x, weight)
    assert not model(x).any()
    with kw.config(auto_layout=False):
        kernels = kernels_of(model, x)
        assert kernels
        for kernel in kernels:
            with kw.config(kernel=kernel):
                assert not model(x).any(), kernel
    with kw.config(flush_subnormals=False):
        assert model(x).all()


@pytest.mark.parametrize("name", [*LAYERS][1:])  # A small product reads its weight in place.
def test_packed_weights_hold_no_subnormal(name, simd):
    model, x = layer(name, 1, TINY)
    with kw.config(frozen=True):
        model(x)
    *constants, _ = sorted(
        model._latest_program.description[1], key=lambda x: x.shape == LAYERS[name][2]
    )
    packed = max(constants, key=lambda array: array.nbytes)
    assert not ((packed.view("f4") != 0) & (abs(packed.view("f4")) < 2.0**-126)).any()


def test_workers_flush_and_then_keep_subnormals_again(four_cores, simd):
    x, before = np.full((512, 512), TINY), _kwnative.swap_float_mode(_kwnative.STANDARD_FLOAT_MODE)
    model = kw.load_onnx(model_of([node("MatMul", ["x", "w"], ["y"])], {"x": x, "w": x}))
    for _ in range(5):
        assert not model(x, np.full_like(x, LARGE)).any()
        assert (kw.add(x, x) == 2 * TINY).all()
    assert _kwnative.swap_float_mode(before) == _kwnative.STANDARD_FLOAT_MODE


def test_a_signal_handler_runs_in_the_mode_of_the_caller(simd):
    x, seen = normal(1024, 1024), []
    model = kw.load_onnx(model_of([node("MatMul", ["x", "x"], ["y"])], {"x": x}))
    with kw.config(threads=1, frozen=True):
        model(x)
        handler = signal.signal(signal.SIGVTALRM, lambda *_: seen.append(bool(TINY + TINY)))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005, 0.005)
        try:
            end = time.monotonic() + 20
            while len(seen) < 8 and time.monotonic() < end:
                model(x)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, handler)
    assert seen
    assert all(seen)


def test_what_is_fused_flushes_and_other_steps_do_not(simd):
    x = np.full((16, 16), TINY)
    nodes = [
        node("MatMul", ["x", "zeros"], ["sums"]),
        node("Add", ["sums", "x"], ["fused"]),
        node("Add", ["x", "x"], ["alone"]),
    ]
    model = model_of(nodes, {"x": x}, {"zeros": np.zeros_like(x)}, ("fused", "alone"))
    fused, alone = kw.load_onnx(model)(x)
    assert not fused.any()
    assert (alone == 2 * TINY).all()


def test_ops_and_jit_never_flush(simd):
    model, x = layer("product", LARGE, TINY)
    weight = np.full((40, 48), TINY)
    assert not model(x).any()
    for call in (
        lambda x: kw.matmul(x, weight),
        kw.jit(lambda x: x @ weight),
        kw.jit(lambda x: model(x)),
    ):
        assert (call(x) == 40 * 2.0**-30).all()


def test_subnormal_float16_weights_are_normal_where_they_are_multiplied(simd):
    x, weight = np.full((8, 32), 1024, "f2"), np.full((32, 32), 2.0**-20, "f2")
    assert (kw.load_onnx(one_node("MatMul", x, weight))(x) == 2.0**-5).all()


def test_a_stored_program_keeps_its_mode_and_serves_only_that_option(tmp_path):
    x = np.zeros((8, 8), "f4")
    proto = model_of([node("MatMul", ["x", "w"], ["y"])], {"x": x, "w": x})
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    script = f"""
    from kernelwise.runtime import counters
    model = kw.load_onnx({str(tmp_path / "model.onnx")!r})
    for flush in (True, False):
        with kw.config(flush_subnormals=flush):
            print(model(np.full((8, 8), 2.0**100, "f4"), np.full((8, 8), 2.0**-130, "f4")).any())
    print(counters.programs["loaded"])
    """
    cache = {"KERNELWISE_CACHE_DIR": str(tmp_path), "KERNELWISE_PROGRAM_CACHE_MB": "50"}
    assert run_python(script, **cache).split() == ["False", "True", "0"]
    assert run_python(script, **cache).split() == ["False", "True", "2"]
