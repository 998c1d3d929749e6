"""Transformer encoders on a shape that repeats, untuned, against ONNX Runtime and OpenVINO."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import first_result
import harness
import numpy as np
from export_encoders import EXPORTED, fetch_encoder
from fetch_models import fetch
from harness import OURS, Call, Case, Result, duration
from model_inputs import photographs
from models import openvino_request

import kernelwise as kw
from kernelwise.core import settings

TOLERANCE = 2e-4
_LONG_CALL = 0.1  # seconds; a call that takes longer is a whole turn

Feed = dict[str, np.ndarray]


def tokens(batch: int, length: int, vocabulary: int = 30000) -> Feed:
    """The first text sets the length, and the others are padded."""
    draw = np.random.default_rng(0)
    lengths = np.array([length, *draw.integers(1 + length // 4, length + 1, batch - 1)])
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    words = draw.integers(vocabulary // 30, vocabulary, mask.shape) * mask
    return {"input_ids": words, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def image(batch: int = 1) -> Feed:
    return {"pixel_values": photographs((batch, 3, 224, 224))}


def sound(seconds: float, batch: int = 1) -> Feed:
    """A rising tone in noise, at 16 kHz and with about the unit variance that wav2vec2 expects."""
    times = np.arange(int(16000 * seconds)) / 16000
    noise = np.random.default_rng(0).standard_normal((batch, len(times)))
    return {
        "input_values": np.float32(np.sin(2 * np.pi * (200 + 50 * times) * times) + 0.7 * noise)
    }


_TEXT_MODELS = {"MiniLM": "minilm", "BERT": "bert", "XLM-RoBERTa": "xlm_roberta"}
CASES: dict[str, tuple[str, Callable[[], Feed]]] = {
    f"{title}, {batch}×{length}": (name, partial(tokens, batch, length))
    for title, name in _TEXT_MODELS.items()
    for batch, length in ((1, 16), (8, 64), (1, 512))
} | {"ViT, one image": ("vit", image), "wav2vec2, 10 s": ("wav2vec2", partial(sound, 10))}


def path_of(name: str) -> Path:
    return fetch_encoder(name, EXPORTED[name][0]) if name in EXPORTED else fetch(name)


def turn(call: Call) -> float:
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    return seconds if seconds > _LONG_CALL else harness.turn(call)


def measure(title: str, rounds: int) -> Result:
    name, make_feed = CASES[title]
    model, given = kw.load_onnx(path := path_of(name)), make_feed()
    feed = {port.name: given[port.name] for port in model.get_inputs()}
    session = first_result.session_of("onnxruntime", str(path), settings.current().threads)
    request = openvino_request(path, [x.shape for x in feed.values()])
    peers = {
        "ONNX Runtime": lambda: session.run(None, feed)[0],
        "OpenVINO": lambda: request.infer(feed, share_inputs=True)[0],
    }
    with harness.untuned():
        calls = {OURS: lambda: model.run(None, feed)[0]} | peers
        harness.compare(Case(title, model, (), peers, tolerance=TOLERANCE), [calls[OURS]()])
        seconds = harness.interleaved({n: partial(turn, call) for n, call in calls.items()}, rounds)
        with kw.profile() as profile:
            calls[OURS]()
    flops = sum(row.flops or 0 for row in profile.rows)
    return Result(title, seconds, harness.roofline(flops, 2)())


def main(only: str, rounds: int) -> None:
    print(", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino")) + ".")
    print(f"\n| Case | {OURS} | FMA limit | ONNX Runtime | OpenVINO | Untuned |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = {}
    for title in (title for title in CASES if only in title):
        result = measure(title, rounds)
        ours, *peers = result.seconds.values()
        times = " | ".join(map(duration, (ours, result.limit, *peers)))
        ratios[title] = result.ratio(OURS)
        print(f"| {title} | {times} | {ratios[title]:.2f}× |", flush=True)
    if ratios:
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        print(f"\n- Untuned: geometric mean {mean:.2f}×; worst {ratios[worst]:.2f}× ({worst}).")
