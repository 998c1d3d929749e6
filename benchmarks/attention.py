"""Attention, against PyTorch's scaled_dot_product_attention in the better of two memory orders.

kernelwise gets the heads as a projection leaves them, interleaved along the length. A cache that
one query reads is contiguous, as a decoder keeps it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from elementwise import log_uniform
from harness import Case, roofline
from peers import in_torch
from torch.nn import functional

import kernelwise as kw

# Query heads, key heads and width.
MINILM, BERT, SMOLLM2, LLAMA = (12, 12, 32), (12, 12, 64), (9, 3, 64), (32, 8, 128)


def attention(
    model: str,
    heads: tuple[int, int, int],
    batch: int,
    queries: int,
    keys: int | None = None,
    masking: str = "",
    dtype: Any = np.float32,
) -> Case:
    """`masking` is "causal", "padded" or "biased". Only the keys that count are in the limit."""
    (query_heads, key_heads, width), keys = heads, keys or queries
    draw = np.random.default_rng(0)

    def projected(count: int, length: int) -> np.ndarray:
        x = draw.standard_normal((batch, length, count, width)).astype(dtype).swapaxes(1, 2)
        return np.ascontiguousarray(x) if queries == 1 else x

    arrays = [projected(query_heads, queries), *(projected(key_heads, keys) for _ in "kv")]
    share, causal = 1.0, masking == "causal"
    if causal:
        share = (keys + 1) / (2 * keys)
    elif masking == "padded":
        real = np.arange(keys) < np.linspace(keys, keys / 4, batch).reshape(-1, 1, 1, 1)
        share = float(real.mean())
        arrays.append(np.where(real, 0, np.finfo(dtype).min).astype(dtype))
    elif masking == "biased":
        arrays.append(draw.standard_normal((1, query_heads, queries, keys)).astype(dtype))
    theirs = partial(
        functional.scaled_dot_product_attention,
        is_causal=causal,
        enable_gqa=query_heads != key_heads,
    )
    peers = {
        "PyTorch": in_torch(theirs, *arrays),
        "PyTorch, contiguous": in_torch(theirs, *map(np.ascontiguousarray, arrays)),
    }
    flops = 4 * arrays[0].size * keys * share
    moved = arrays[0].nbytes + sum(x.nbytes for x in arrays)
    notes = [f"{model} {batch}×{queries}" + f" over {keys}" * (keys != queries), masking]
    notes += [np.dtype(dtype).name] * (dtype != np.float32)
    tolerance = 1e-4 if np.dtype(dtype).itemsize > 2 else 1e-2
    name, limit = ", ".join(filter(None, notes)), roofline(flops, moved)
    return Case(name, kw.attention, tuple(arrays), peers, limit, tolerance, {"causal": causal})


def cases() -> Iterator[Case]:
    yield from (attention("MiniLM", MINILM, 1, length) for length in (4, 20, 90))
    yield attention("MiniLM", MINILM, 4, 256, masking="padded")
    yield from (attention("BERT", BERT, 1, length) for length in (16, 512))
    yield attention("BERT", BERT, 8, 64, masking="padded")
    yield attention("BERT", BERT, 1, 256, masking="biased")
    yield attention("BERT", BERT, 1, 256, dtype=np.float16)
    yield attention("ViT", BERT, 1, 197)
    for model, heads in ("GPT-2", BERT), ("SmolLM2", SMOLLM2):
        yield attention(model, heads, 1, 200, masking="causal")
        yield attention(model, heads, 1, 1, 240)
    yield attention("SmolLM2", SMOLLM2, 1, 2048, masking="causal")
    yield attention("SmolLM2", SMOLLM2, 1, 1, 8192)
    yield attention("Llama", LLAMA, 1, 1, 16384)


def drawn(draw: np.random.Generator) -> Iterator[Case]:
    for number in range(8):
        key_heads, group = log_uniform(draw, 1, 12), int(draw.choice([1, 1, 2, 4]))
        heads = key_heads * group, key_heads, int(draw.choice([32, 40, 64, 80, 128]))
        name = "{} heads on {} of {},".format(*heads)
        if number % 4 == 3:
            yield attention(name, heads, 1, 1, log_uniform(draw, 100, 8000))
        else:
            masking = ("", "causal", "padded")[number % 4]
            yield attention(
                name, heads, log_uniform(draw, 1, 4), log_uniform(draw, 8, 600), None, masking
            )
