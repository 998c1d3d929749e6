"""Transformer encoders, as both of PyTorch's exporters spell them, against ONNX Runtime."""

from functools import partial

import onnxruntime
import pytest
from encoders import TOLERANCE, image, sound, tokens
from export_encoders import ENCODERS, EXPORTED, SPELLINGS, examples, export, fetch_encoder
from fetch_models import fetch
from onnx_graphs import assert_agrees

import kernelwise as kw

onnxruntime.disable_telemetry_events()

VOCABULARY = 300
FEEDS = {
    "text": [partial(tokens, *size, VOCABULARY) for size in ((2, 23), (3, 70), (5, 9), (2, 150))],
    "image": [partial(image, 2), partial(image, 3)],
    "sound": [partial(sound, 1, 2), partial(sound, 1.7, 3)],
}
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
# Each family's class of configuration in transformers, and what makes its network small.
FAMILIES = {
    "DistilBert": {"dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 96},
    "MPNet": SMALL | {"intermediate_size": 96},
    "Electra": SMALL | {"intermediate_size": 96, "embedding_size": 32},
    "ModernBert": SMALL | {"intermediate_size": 96, "local_attention": 16, "pad_token_id": 0},
    "T5": {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4},
}
WITHOUT_SDPA = ("MPNet", "T5")


def compare(path, feeds, skips_padding=False, programs=1):
    """All sizes share their programs, in which no softmax is left outside an attention kernel."""
    model, session = kw.load_onnx(path), onnxruntime.InferenceSession(path)
    names, before = [port.name for port in model.get_inputs()], kw.stats().programs_chosen
    with kw.config(kernel="simd*", skip_padding=skips_padding):
        for given in (make() for make in feeds):
            feed = {name: given[name] for name in names}
            (result,), (expected,) = model.run(None, feed), session.run(None, feed)
            if skips_padding:
                expected *= feed["attention_mask"][..., None]
            assert expected.std() > 1e-3 * abs(expected).max()
            assert_agrees(result, expected, TOLERANCE)
        # Where padding is skipped, a program of its own finds the real tokens.
        assert kw.stats().programs_chosen == before + programs + skips_padding
        ops = [step.op for step in kw.explain(model, **feed).steps]
    assert "fused_attention" in ops and "softmax" not in ops


@pytest.mark.parametrize(
    ("name", "spelling"), [(name, each) for name in EXPORTED for each in EXPORTED[name]]
)
def test_workload(name, spelling):
    kind = ENCODERS[name][2]
    compare(path := fetch_encoder(name, spelling), FEEDS[kind])
    if kind == "text":
        compare(path, FEEDS[kind], skips_padding=True)


@pytest.mark.parametrize("skips_padding", [False, True])
def test_minilm(skips_padding):
    compare(fetch("minilm"), FEEDS["text"], skips_padding)


def small_encoder(family, spelling, path):
    import torch
    import transformers

    torch.manual_seed(0)
    exporter, attention = spelling.split("_")
    config = getattr(transformers, f"{family}Config")(vocab_size=VOCABULARY, **FAMILIES[family])
    network = transformers.AutoModel.from_config(config, attn_implementation=attention)
    # The usual initial weights are so small that attention would be nearly uniform.
    for weight in network.parameters():
        torch.nn.init.normal_(weight, weight.ndim == 1, 0.1)
    network = network.encoder if family == "T5" else network
    export(network, examples("text"), path, dynamo=exporter == "dynamo")


@pytest.mark.parametrize(
    ("family", "spelling"),
    [(f, s) for f in FAMILIES for s in SPELLINGS if f not in WITHOUT_SDPA or "eager" in s],
)
def test_other_family(family, spelling):
    path = fetch(f"small_{family}_{spelling}", make=partial(small_encoder, family, spelling))
    compare(path, FEEDS["text"])
    # ModernBERT's window hides nothing in the shortest texts, whose program then reads no mask.
    compare(path, FEEDS["text"], skips_padding=True, programs=1 + (family == "ModernBert"))
