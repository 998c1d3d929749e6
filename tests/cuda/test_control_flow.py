"""On a GPU, what decides a shape, a branch or a loop must be on the host."""

import cupy
import numpy as np
import pytest
from gpu_kit import to_gpu, to_host
from onnx_graphs import normal, parsed

import kernelwise as kw


def test_a_shape_from_the_host_with_data_on_the_gpu():
    text = "g (float[n] x, int64[2] s) => (y) { t = Neg(s)  r = Reshape(x, t)  y = Abs(r) }"
    model, x = kw.load_onnx(parsed(text)), normal(12)
    with kw.config(kernel="cuda*"):
        for shape in ((3, 4), (6, 2), (4, 3)):
            y = model(to_gpu(x), -np.array(shape))
            assert type(y) is cupy.ndarray
            np.testing.assert_array_equal(to_host(y), abs(x).reshape(shape))
        assert kw.explain(model, to_gpu(x), [-2, -6]).steps[0].problem.device == "cuda"
        with pytest.raises(kw.DeviceError, match=r"Reshape node 'r'.*must be on the host"):
            model(to_gpu(x), to_gpu(np.array([-3, -4])))


def test_a_branch_is_never_chosen_by_a_silent_copy():
    model = kw.load_onnx(
        parsed("""g (bool[1] c, float[n] x) => (y) {
            y = If(c) <then_branch = a () => (t) { t = Neg(x) },
                       else_branch = b () => (t) { t = Abs(x) }> }""")
    )
    x = normal(5)
    np.testing.assert_array_equal(to_host(model([True], to_gpu(x))), -x)
    with pytest.raises(kw.DeviceError, match=r"If node 'y'.*must be on the host"):
        model(to_gpu(np.array([True])), to_gpu(x))
