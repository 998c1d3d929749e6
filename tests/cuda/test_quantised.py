"""Quantised models on a GPU's arrays, where float kernels stand in for the integer ones."""

import numpy as np
import pytest
import quantised_graphs as graphs
from gpu_kit import to_gpu, to_host
from onnx_graphs import assert_agrees, normal, one_node

import kernelwise as kw


def test_an_integer_product_is_exact():
    draw = np.random.default_rng(0)
    x, weight = graphs.bytes_of(draw, "u1", 3, 300), graphs.bytes_of(draw, "i1", 300, 5)
    y = kw.load_onnx(one_node("MatMulInteger", x, weight, np.uint8(7)))(to_gpu(x))
    np.testing.assert_array_equal(to_host(y), (x.astype("i4") - 7) @ weight)


def test_quantised_layers_agree_with_the_cpus():
    graph, x = graphs.Qdq(), normal(1, 4, 5, 6)
    convolved = graph.model(x, graph.conv(graph.pair("x"), 5, 4, 3))
    n_bits = graphs.n_bits(np.random.default_rng(1))
    for proto, feed in (convolved, {"x": x}), (n_bits.model(), n_bits.feed):
        model = kw.load_onnx(proto)
        (y,) = model.run(None, {name: to_gpu(value) for name, value in feed.items()})
        assert_agrees(to_host(y), model.run(None, feed)[0], 1e-5)


def test_a_quantised_weight_is_for_the_cpu():
    x = normal(2, 8)
    for call in lambda: kw.linear(to_gpu(x), kw.quantize(x)), lambda: kw.quantize(to_gpu(x)):
        with pytest.raises(kw.DeviceError, match="quantised weights are for the CPU"):
            call()
