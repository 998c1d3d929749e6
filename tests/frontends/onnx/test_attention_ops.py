"""Attention and RotaryEmbedding in models with symbolic lengths, against `onnx.reference`."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_graphs import assert_agrees, model_of, node, normal

import kernelwise as kw

HEADS = {"q_num_heads": 4, "kv_num_heads": 2}


def decoder_layer():
    """Rotary embeddings, grouped causal attention over a cache, and a projection."""
    nodes = [
        node("RotaryEmbedding", ["q", "cos", "sin", "positions"], ["turned_q"], num_heads=4),
        node("RotaryEmbedding", ["k", "cos", "sin", "positions"], ["turned_k"], num_heads=2),
        node(
            "Attention",
            ["turned_q", "turned_k", "v", "mask", "past_k", "past_v"],
            ["mixed", "present_k", "present_v"],
            is_causal=1,
            **HEADS,
        ),
        node("MatMul", ["mixed", "weight"], ["y"]),
    ]
    inputs = {"q": [1, "new", 64], "k": [1, "new", 32], "v": [1, "new", 32]}
    inputs |= {"positions": (np.int64, [1, "new"]), "mask": (bool, [1, 1, "new", "all"])}
    inputs |= {name: [1, 2, "past", 16] for name in ("past_k", "past_v")}
    angles = np.arange(400, dtype="f4")[:, None] * 0.5 ** np.arange(8, dtype="f4")
    weights = {"cos": np.cos(angles), "sin": np.sin(angles), "weight": normal(64, 8)}
    return model_of(nodes, inputs, weights, ("y", "present_k", "present_v"), opset=23)


def feeds(new, past):
    given = {
        name: normal(1, new, n, seed=n + s)
        for s, (name, n) in enumerate(zip("qkv", (64, 32, 32), strict=True))
    }
    given |= {"past_k": normal(1, 2, past, 16), "past_v": normal(1, 2, past, 16, seed=1)}
    mask = np.arange(new * (past + new)).reshape(1, 1, new, -1) % 5 != 3
    return given | {"positions": np.arange(past, past + new)[None], "mask": mask}


def assert_as_reference(model, proto, given):
    expected = ReferenceEvaluator(proto).run(None, given)
    for result, right in zip(model.run(None, given), expected, strict=True):
        assert result.flags.c_contiguous
        assert_agrees(result, right, 1e-5)


@pytest.mark.parametrize(
    "lengths",
    [
        [(1, 7), (1, 2), (1, 127), (1, 128), (1, 300)],
        [(9, 0), (2, 0), (70, 0)],
        [(5, 9), (30, 2), (2, 99)],
    ],
    ids=["tokens", "prompts", "both"],
)
def test_one_program_serves_a_decoder_at_every_length(lengths):
    proto = decoder_layer()
    with kw.config(kernel="simd*"):
        model = kw.load_onnx(proto)
        assert_as_reference(model, proto, feeds(*lengths[0]))
        before = kw.stats().programs_chosen
        for new, past in lengths[1:]:
            assert_as_reference(model, proto, feeds(new, past))
    assert kw.stats().programs_chosen == before


def test_a_decoder_copies_neither_its_heads_nor_its_cache_apart():
    steps = kw.explain(kw.load_onnx(decoder_layer()), **feeds(1, 50)).steps
    assert [step.op for step in steps[-2:]] == ["fused_attention", "matmul"]
    assert steps[-2].kernel.variant == "simd_decode"


def test_a_position_beyond_the_table_is_an_error():
    with pytest.raises(kw.Error, match="out of bounds"):
        kw.load_onnx(decoder_layer()).run(None, feeds(2, 399))


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(1, 3, 8)] * 3, {}, "or three and q_num_heads"),
        ([(1, 3, 9)] * 3, HEADS, "does not divide into 4 heads"),
        ([(1, 2, 3, 8)] * 3, HEADS, "q_num_heads is 4"),
        ([(1, 3, 3, 8), *[(1, 2, 3, 8)] * 2], {}, "2 heads do not divide 3"),
        ([(1, 2, 3, 8)] * 3, {"scale": -1.0}, "scale=-1.0 is not supported"),
    ],
)
def test_bad_attention_nodes(shapes, attributes, message):
    given = {name: normal(*shape) for name, shape in zip("qkv", shapes, strict=True)}
    proto = model_of([node("Attention", [*given], ["y"], **attributes)], given, opset=23)
    with pytest.raises(kw.Error, match=message):
        kw.load_onnx(proto).run(None, given)
