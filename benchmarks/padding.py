"""MiniLM on short texts that are padded to 256 tokens, with `skip_padding` and without."""

import time

import first_result
import harness
import numpy as np
from encoders import TOLERANCE, Feed
from fetch_models import fetch
from harness import OURS, duration
from streams import timed

import kernelwise as kw
from kernelwise.core import settings

LENGTH = 256
SHORTEST, LONGEST = 8, 40  # tokens, as in a sentence or a search query
BATCHES = {1: 32, 8: 4, 32: 2}  # the texts of a request, and the requests of a turn


def texts(draw: np.random.Generator, batch: int) -> Feed:
    mask = np.int64(np.arange(LENGTH) < draw.integers(SHORTEST, LONGEST + 1, (batch, 1)))
    words = draw.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": words, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def main(only: str, rounds: int) -> None:
    model, draw = kw.load_onnx(path := fetch("minilm")), np.random.default_rng(0)
    theirs = first_result.session_of("onnxruntime", str(path), settings.current().threads)

    def skipping(feed: Feed) -> np.ndarray:
        with kw.config(skip_padding=True):
            return model.run(None, feed)[0]

    contenders = {
        OURS: skipping,
        "Without the option": lambda feed: model.run(None, feed)[0],
        "ONNX Runtime": lambda feed: theirs.run(None, feed)[0],
    }
    print(f"\n| Texts in a request | {' | '.join(contenders)} | Speed |\n|--:|--:|--:|--:|--:|")
    for batch, requests in BATCHES.items():
        feed = texts(draw, batch)
        found, _, expected = (session(feed) for session in contenders.values())
        kept = expected * feed["attention_mask"][..., None]
        np.testing.assert_allclose(found, kept, rtol=0, atol=TOLERANCE * abs(kept).max())
        totals = dict.fromkeys(contenders, 0.0)
        for _ in range(rounds):
            feeds = [texts(draw, batch) for _ in range(requests)]
            for name, session in contenders.items():
                time.sleep(harness.PAUSE)
                totals[name] += sum(timed(session, feed) for feed in feeds)
        times = " | ".join(duration(total / rounds / requests) for total in totals.values())
        print(f"| {batch} | {times} | {totals['ONNX Runtime'] / totals[OURS]:.1f}× |", flush=True)
