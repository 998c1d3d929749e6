"""Language models through `run`: a prompt, and then single tokens. No length comes twice."""

import statistics
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import first_result
import harness
import numpy as np
from encoders import TOLERANCE, Feed
from export_decoders import decoder
from harness import OURS, duration
from models import openvino_request

import kernelwise as kw
from kernelwise.core import settings

MODELS = {"GPT-2": "gpt2", "SmolLM2": "smollm2"}
PROMPT, TOKENS = 200, 40
FIRST_PROMPT = 30  # start-up is timed apart, so this generation is left out

Session = Callable[[Feed], Sequence[np.ndarray]]


class Generation(NamedTuple):
    prompt_seconds: float
    token_seconds: float  # the mean, so that a stall counts
    logits: np.ndarray  # of the prompt's last token and of each later one
    last_feed: Feed
    words: np.ndarray


def generate(session: Session, ports: Sequence, words: np.ndarray, prompt: int) -> Generation:
    """All contenders are given the same `words`, whatever they predict."""
    caches = [port for port in ports if port.name.startswith("past")]
    past = [np.zeros((1, port.shape[1], 0, port.shape[3]), "f4") for port in caches]
    stops, seconds, logits = range(prompt, len(words) + 1), [], []
    for start, stop in zip([0, *stops], stops, strict=False):
        feed = dict(zip((port.name for port in caches), past, strict=True))
        feed["input_ids"], feed["position_ids"] = words[None, start:stop], np.r_[start:stop][None]
        feed["attention_mask"] = np.ones((1, stop), np.int64)
        began = time.perf_counter()
        scores, *past = session(feed)
        seconds.append(time.perf_counter() - began)
        logits.append(scores[0, -1].copy())
    return Generation(seconds[0], statistics.mean(seconds[1:]), np.stack(logits), feed, words)


def sessions(model: kw.onnx.Model, path: Path) -> dict[str, Session]:
    theirs = first_result.session_of("onnxruntime", str(path), settings.current().threads)
    request = openvino_request(path)
    return {
        OURS: lambda feed: model.run(None, feed),
        "ONNX Runtime": lambda feed: theirs.run(None, feed),
        "OpenVINO": lambda feed: request.infer(feed, share_inputs=True).to_tuple(),
    }


def reading_seconds(size: int) -> float:
    """The fastest of three ways to read that many bytes, on all threads."""
    matrix, vector = np.ones((size // 16384, 4096), "f4"), np.ones(4096, "f4")
    ways = {
        "sum": lambda: kw.sum(matrix),
        "max": lambda: kw.max(matrix),
        "BLAS": lambda: matrix @ vector,
    }
    turns = {name: harness.bound(harness.turn, way) for name, way in ways.items()}
    return min(harness.interleaved(turns, 3).values())


def flops_of(model: kw.onnx.Model, feed: Feed) -> float:
    with kw.profile() as profile:
        model.run(None, feed)
    return sum(row.flops or 0 for row in profile.rows)


def generations(
    contenders: dict[str, Session], ports: Sequence, rounds: int
) -> tuple[dict[str, list[Generation]], list[int]]:
    """Also gives the prompts' lengths. Each round's lengths follow those of the last."""
    draw = np.random.default_rng(0)
    lengths = [PROMPT + (TOKENS + 1) * (turn - rounds // 2) for turn in range(rounds)]
    found: dict[str, list[Generation]] = {name: [] for name in contenders}
    for prompt in [FIRST_PROMPT, *(n for n in lengths if n > FIRST_PROMPT + TOKENS)]:
        words = draw.integers(100, 30000, prompt + TOKENS)
        for name, session in contenders.items():
            time.sleep(harness.PAUSE)
            found[name].append(generate(session, ports, words, prompt))
    return found, lengths


def rows(title: str, rounds: int) -> dict[str, float]:
    """Prints the prompt's row and a token's."""
    model = kw.load_onnx(path := decoder(MODELS[title]))
    found, lengths = generations(sessions(model, path), model.get_inputs(), rounds)
    for own, theirs in zip(found[OURS], found["ONNX Runtime"], strict=True):
        allowed = TOLERANCE * abs(theirs.logits).max()
        np.testing.assert_allclose(own.logits, theirs.logits, rtol=0, atol=allowed)

    # A token multiplies each float32 weight once, so it reads two bytes for each operation.
    flops = flops_of(model, found[OURS][1].last_feed)
    mean_prompt = statistics.mean(lengths)
    limits = harness.roofline(flops * mean_prompt, 2)(), reading_seconds(int(2 * flops))
    ratios = {}
    for at, part in enumerate(("prompt", "token")):
        ours, *peers = (statistics.mean(run[at] for run in runs[1:]) for runs in found.values())
        ratios[case := f"{title}, {part}"] = min(peers) / ours
        times = " | ".join(map(duration, (ours, *peers)))
        print(f"| {case} | {times} | {ratios[case]:.2f}× | {limits[at] / ours:.0%} |", flush=True)
    return ratios


def main(only: str, rounds: int) -> None:
    print(", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino")) + ".")
    print(f"\n| Case | {OURS} | ONNX Runtime | OpenVINO | Speed | Share of the limit |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = [r for title in MODELS if only in title for r in rows(title, rounds).values()]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×; worst {min(ratios):.2f}×.")
