"""The recurrent, spectral and random ops, on a GPU's arrays."""

import numpy as np
import pytest
from gpu_kit import to_gpu, to_host
from onnx_graphs import normal, one_node
from recurrent_models import GATES, arrays_for, recurrent_model

import kernelwise as kw


@pytest.mark.parametrize("op", GATES)
def test_a_recurrent_layer_says_that_it_has_no_kernel(op):
    arrays = arrays_for(op, 3, 2, 4)
    model = kw.load_onnx(recurrent_model(op, arrays, {"X": None}))
    with pytest.raises(kw.NoKernelError, match=f"{op.lower()}.*no kernel can run"):
        model.run(None, {"X": to_gpu(arrays["X"])})


def test_a_fourier_transform_says_that_it_needs_the_host():
    x = normal(2, 8, 1)
    with pytest.raises(kw.DeviceError, match=r"DFT node.*must be on the host"):
        kw.load_onnx(one_node("DFT", x)).run(None, {"x": to_gpu(x)})


def test_a_random_op_is_refused():
    x = np.full((3, 50), 0.5, "f4")
    with pytest.raises(kw.DeviceError, match="on the host"):
        kw.load_onnx(one_node("Bernoulli", x)).run(None, {"x": to_gpu(x)})
