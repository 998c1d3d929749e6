"""Answers a question with SmolLM2, a token at a time. Needs the `text` dependency group.

The first argument is the model's ONNX file, as Optimum exports it with past keys and values.
The question may follow.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import kernelwise as kw

REPOSITORY, MOST_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 80

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
model = kw.load_onnx(sys.argv[1])
question = " ".join(sys.argv[2:]) or "What is a matrix?"
ids = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids

caches = [port for port in model.get_inputs() if port.name.startswith("past")]
past = [np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in caches]
for _ in range(MOST_TOKENS):
    seen = past[0].shape[2]
    feed = {port.name: cache for port, cache in zip(caches, past, strict=True)}
    feed["input_ids"] = np.int64([ids[seen:]])
    feed["position_ids"] = np.arange(seen, len(ids))[None]
    feed["attention_mask"] = np.ones((1, len(ids)), np.int64)
    logits, *past = model.run(None, feed)
    ids.append(int(logits[0, -1].argmax()))
    if ids[-1] == tokenizer.token_to_id("<|im_end|>"):
        break
    print(tokenizer.decode(ids[-1:]), end="", flush=True)
print()
