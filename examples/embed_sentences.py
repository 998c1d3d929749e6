"""Ranks sentences by their likeness to the first, with MiniLM. Needs the `text` dependency group.

The sentences are the arguments, if there are any.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import kernelwise as kw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I make my array code faster?",
    "The soup needs more salt.",
    "Vectorised kernels speed up numerical programs.",
    "It rained all through the match.",
]

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
model = kw.load_onnx(hf_hub_download(REPOSITORY, "onnx/model.onnx"))


def embed(sentences):
    texts = tokenizer.encode_batch(sentences)  # which pads them
    ids, mask = np.int64([t.ids for t in texts]), np.int64([t.attention_mask for t in texts])
    with kw.config(skip_padding=True):  # The padding's states are then zero.
        states = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    sums = states.sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


sentences = sys.argv[1:] or SENTENCES
vectors = embed(sentences)
for likeness, sentence in sorted(zip(vectors @ vectors[0], sentences, strict=True), reverse=True):
    print(f"{likeness:5.2f}  {sentence}")
