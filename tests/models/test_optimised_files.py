"""Files that ONNX Runtime's two optimisers have rewritten with its own ops."""

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnx_graphs import assert_agrees
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

import kernelwise as kw

onnxruntime.disable_telemetry_events()


def by_the_transformers_tool(source, target, multi_head=False):
    options = FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    optimised = optimize_model(source, "bert", 12, 384, optimization_options=options, opt_level=0)
    optimised.save_model_to_file(target)


def with_multi_head_attention(source, target):
    by_the_transformers_tool(source, target, multi_head=True)


def by_a_session(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = target
    onnxruntime.InferenceSession(source, options)


@pytest.mark.parametrize(
    ("optimise", "op"),
    [
        (by_the_transformers_tool, "Attention"),
        (with_multi_head_attention, "MultiHeadAttention"),
        (by_a_session, "BiasGelu"),
    ],
)
def test_a_text_encoder(optimise, op, tmp_path):
    path = str(tmp_path / "optimised.onnx")
    optimise(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    assert op in {node.op_type for node in onnx.load(path).graph.node}
    model, session = kw.load_onnx(path), onnxruntime.InferenceSession(path)
    before = kw.stats().programs_chosen
    for lengths in [23, 9], [3, 70, 41], [5, 5]:
        mask = np.int64(np.arange(max(lengths)) < np.array(lengths)[:, None])
        tokens = np.random.default_rng(0).integers(1000, 30000, mask.shape)
        feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
        with kw.config(kernel="simd*"):
            (result,) = model.run(None, feed)
        assert_agrees(result, session.run(None, feed)[0])
    assert kw.stats().programs_chosen == before + 1
