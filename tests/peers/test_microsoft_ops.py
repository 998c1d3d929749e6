"""ONNX Runtime's own ops with random attributes and shapes, against its CPU kernels."""

import microsoft_nodes as nodes
import numpy as np
import pytest
from onnx_graphs import assert_agrees
from peers.test_onnx_runtime import session_of

import kernelwise as kw

DRAWS = {
    nodes.gelu: 10,
    nodes.fused_matmul: 12,
    nodes.fused_gemm: 24,
    nodes.fused_conv: 12,
    nodes.simplified_norm: 4,
    nodes.skip_norm: 16,
    nodes.embed_norm: 10,
    nodes.rotary: 16,
    nodes.attention: 30,
    nodes.multi_head_attention: 40,
    nodes.group_query_attention: 60,
}


def paired_results(case):
    """Each result with ONNX Runtime's: from the kernels, and then from NumPy at load."""
    expected = session_of(case.model()).run(None, case.feed)
    with kw.config(frozen=True, kernel="simd*"):
        results = kw.load_onnx(case.model()).run(None, case.feed)
    folded = case._replace(weights=range(len(case.inputs)))
    results += kw.load_onnx(folded.model()).run(None, {})
    return zip(results, expected * 2, strict=True)


@pytest.mark.parametrize(
    ("make", "seed"), [(make, seed) for make, count in DRAWS.items() for seed in range(count)]
)
def test_a_random_node_agrees(make, seed):
    for result, right in paired_results(make(np.random.default_rng(seed))):
        assert_agrees(result, right)


def test_a_decoder_agrees_on_a_ragged_batch():
    model, draw = nodes.decoder(), np.random.default_rng(0)
    mask = np.int64(np.arange(19) < np.array([[19], [4], [11]]))
    given = draw.integers(50, size=mask.shape), mask, draw.integers(50, size=(3, 4))
    with kw.config(kernel="simd*"):
        steps = [*nodes.generate(kw.load_onnx(model), *given)]
    for results, expected in zip(steps, nodes.generate(session_of(model), *given), strict=True):
        for result, right in zip(results, expected, strict=True):
            assert_agrees(result, right)
