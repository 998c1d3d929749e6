"""Varied architectures with random weights, wholly on our kernels, against eager PyTorch."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch_models import from_timm, from_transformers, tokens

import kernelwise as kw

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Dynamo detected"
)

FORCED = {"strict": True, "kernel": "simd*"}  # Neither PyTorch nor NumPy may serve.
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"intermediate_size": 96, "vocab_size": 500, "pad_token_id": 0}


def text(kind, head="AutoModel", **options):
    mask = torch.arange(19) < torch.tensor([[19], [12]])
    network, inputs = from_transformers(kind, tokens(2, 19, 500), head=head, **TEXT | options)
    return network, (*inputs,), {"attention_mask": mask.long()}


def decoder(kind, **options):
    return text(kind, "AutoModelForCausalLM", **options)


def vision(name, side=64, **options):
    return *from_timm(name, side, **options), {}


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    network, inputs = from_transformers("t5", tokens(2, 19, 500), vocab_size=500, **sizes)
    return network, inputs, {"decoder_input_ids": tokens(2, 7, 500), "use_cache": False}


def wav2vec2():
    sizes = SMALL | {"intermediate_size": 96, "conv_dim": (32,) * 7}
    return *from_transformers("wav2vec2", torch.randn(1, 8000), **sizes), {}


def segformer():
    sizes = {"depths": [1] * 4, "decoder_hidden_size": 32}
    head = "AutoModelForSemanticSegmentation"
    return *from_transformers("segformer", torch.randn(1, 3, 64, 64), head=head, **sizes), {}


ARCHITECTURES = {
    "resnet10t": partial(vision, "resnet10t"),
    "mobilenetv3": partial(vision, "mobilenetv3_small_050"),
    "efficientnet": partial(vision, "tf_efficientnet_lite0", 75),
    "regnet": partial(vision, "regnety_002"),
    "convnext": partial(vision, "convnext_atto", depths=(1, 1, 1, 1)),
    "densenet": partial(vision, "densenet121", block_config=(2, 2, 2, 2)),
    "resnetv2": partial(vision, "resnetv2_50d_gn", layers=[1, 1, 1, 1]),
    "mixer": partial(vision, "mixer_s32_224", 224),
    "deit": partial(vision, "deit_tiny_distilled_patch16_224", 224, depth=2),
    "swin": partial(vision, "swin_tiny_patch4_window7_224", 224, depths=(2, 2, 1, 1)),
    "poolformer": partial(vision, "poolformer_s12"),
    "bert": partial(text, "bert"),
    "roberta": partial(text, "roberta"),
    "deberta": partial(text, "deberta-v2", relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "modernbert": partial(text, "modernbert", local_attention=8),
    "t5": t5,
    "llama": partial(decoder, "llama", num_key_value_heads=2),
    "gemma2": partial(decoder, "gemma2", num_key_value_heads=2, head_dim=16, sliding_window=8),
    "gpt_neox": partial(decoder, "gpt_neox"),
    "wav2vec2": wav2vec2,
    "segformer": segformer,
}


def compare(results, expected, check_stride=True):
    pairs = zip(tree_leaves(results), tree_leaves(expected), strict=True)
    for ours, theirs in (pair for pair in pairs if torch.is_tensor(pair[1])):
        bound = 2e-4 * float(theirs.abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound, check_stride=check_stride)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name):
    network, args, kwargs = ARCHITECTURES[name]()
    compiled = torch.compile(network, backend="kernelwise", options=FORCED)
    with torch.inference_mode():
        # PyTorch's tracing gives a bilinear resize another memory format than eager does.
        compare(compiled(*args, **kwargs), network(*args, **kwargs), name != "segformer")


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_new_batch_or_length_compiles_nothing(name):
    network = ARCHITECTURES[name]()[0]
    compiled = torch.compile(network, backend="kernelwise", options=FORCED)
    with torch.inference_mode():
        for number, shape in enumerate([(2, 19), (3, 24), (5, 9), (2, 77), (4, 33)]):
            before, given = kw.stats().programs_chosen, tokens(*shape, 500)
            mask = (torch.arange(shape[1]) < torch.arange(shape[0])[:, None] + 5).long()
            compare(compiled(given, attention_mask=mask), network(given, attention_mask=mask))
            assert number < 2 or kw.stats().programs_chosen == before


def test_generating_text_gives_the_same_words():
    network, prompt = decoder("llama", num_key_value_heads=2)[0], tokens(1, 6, 500)
    generate = partial(network.generate, prompt, max_new_tokens=10, do_sample=False)
    expected = generate()
    network.forward = torch.compile(network.forward, backend="kernelwise", options=FORCED)
    assert torch.equal(generate(), expected)
