"""ONNX Runtime's quantised ops with random attributes, against its CPU kernels."""

import numpy as np
import pytest
import quantised_graphs as nodes
from onnx_graphs import assert_agrees
from peers.test_microsoft_ops import paired_results
from peers.test_onnx_runtime import session_of

import kernelwise as kw

DRAWS = {
    nodes.elementwise: 12,
    nodes.unary: 20,
    nodes.conv: 6,
    nodes.gemm: 10,
    nodes.matmul_to_float: 10,
    nodes.attention: 5,
    nodes.embed_norm: 1,
    nodes.n_bits: 24,
    nodes.gather_blocks: 14,
    nodes.lstm: 4,
}


@pytest.mark.parametrize(
    ("make", "seed"), [(make, seed) for make, count in DRAWS.items() for seed in range(count)]
)
def test_a_random_quantised_node_agrees(make, seed):
    for result, right in paired_results(make(np.random.default_rng(seed))):
        if right.dtype.itemsize > 1:
            # ONNX Runtime also rounds an LSTM's activations to 8 bits.
            assert_agrees(result, right, 0.02 if make is nodes.lstm else 1e-5)
            continue
        # A value that is nearly a tie may round either way.
        assert (result.dtype, result.shape) == (right.dtype, right.shape)
        apart = abs(result.astype(int) - right)
        assert apart.max() <= 1 and apart.mean() <= 0.01


@pytest.mark.parametrize("seed", range(4))
def test_accuracy_level_4_rounds_the_activations_as_onnx_runtime_does(seed):
    draw = np.random.default_rng(seed)
    inputs = [nodes.floats(draw, 1 + 3 * seed, 96), nodes.bytes_of(draw, "u1", 40, 3, 16)]
    inputs += [nodes.scale(draw, 40, 3), nodes.bytes_of(draw, "u1", 40, 2) if seed % 2 else None]
    attributes = {"K": 96, "N": 40, "block_size": 32, "accuracy_level": 4}
    case = nodes.case("MatMulNBits", inputs, attributes, "f")
    with kw.config(kernel="simd_rounded*"):
        (result,) = kw.load_onnx(case.model()).run(None, case.feed)
    assert_agrees(result, session_of(case.model()).run(None, case.feed)[0])
