"""Quantised models against the best peer on the same file, and `kw.quantize` against NumPy."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version

import decoders
import encoders
import first_result
import harness
import numpy as np
from encoders import Feed, tokens
from harness import OURS, duration
from model_inputs import photographs
from models import openvino_request
from quantise_models import original, quantised

import kernelwise as kw
from kernelwise.backends.cpu import probes
from kernelwise.core import settings


def _photograph() -> Feed:
    return {"x": photographs((1, 3, 224, 224))}


_FORMS = {"QDQ": "qdq", "QOperator": "qoperator", "QDQ per channel": "qdq_per_channel"}
CASES: dict[str, tuple[str, Callable[[], Feed]]] = {
    f"{title}, {batch}×{length}": (f"{title.lower()}_dynamic", partial(tokens, batch, length))
    for title in ("MiniLM", "BERT")
    for batch, length in ((1, 16), (8, 64), (1, 512))
} | {
    f"{title}, {form}": (f"{title.lower().replace('-', '')}_{suffix}", _photograph)
    for title in ("ResNet-18", "MobileNetV2")
    for form, suffix in _FORMS.items()
}
DECODERS = {"SmolLM2, 4 bits": "smollm2_4bit", "The same at level 4": "smollm2_4bit_level4"}


def distance(result: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(result - exact) / np.linalg.norm(exact))


def _session(path: object) -> object:
    return first_result.session_of("onnxruntime", str(path), settings.current().threads)


def _model_row(title: str, rounds: int) -> float:
    name, make_feed = CASES[title]
    model, given = kw.load_onnx(path := quantised(name)), make_feed()
    feed = {port.name: given[port.name] for port in model.get_inputs()}
    session = _session(path)
    probe, operations = probes.integer_probe(settings.current().threads)
    calls = {
        OURS: lambda: model.run(None, feed)[0],
        "ONNX Runtime": lambda: session.run(None, feed)[0],
    }
    with suppress(RuntimeError):  # OpenVINO does not read every QOperator file.
        request = openvino_request(path, [x.shape for x in feed.values()])
        calls["OpenVINO"] = lambda: request.infer(feed, share_inputs=True)[0]
    exact = _session(original(name)).run(None, feed)[0]
    with harness.untuned():
        errors = [distance(call(), exact) for call in calls.values()]
        turns = {n: partial(encoders.turn, call) for n, call in (calls | {"peak": probe}).items()}
        *times, probing = harness.interleaved(turns, rounds).values()
        with kw.profile() as profile:
            calls[OURS]()
    work = sum(row.flops or 0 for row in profile.rows if row.op.startswith("integer"))
    ratio, share = min(times[1:]) / times[0], work / operations * probing / times[0]
    cells = [*map(duration, times), "refused"][:3]
    shown = " | ".join(cells), ", ".join(f"{error:.3f}" for error in errors)
    print(f"| {title} | {shown[0]} | {ratio:.2f}× | {share:.0%} | {shown[1]} |", flush=True)
    return ratio


def _decoder_rows(title: str, rounds: int) -> list[float]:
    model = kw.load_onnx(path := quantised(name := DECODERS[title]))
    ports, exact = model.get_inputs(), _session(original(name))
    found, _ = decoders.generations(decoders.sessions(model, path), ports, rounds)
    words = found[OURS][0].words
    logits = decoders.generate(partial(exact.run, None), ports, words, decoders.FIRST_PROMPT).logits
    errors = ", ".join(f"{distance(runs[0].logits, logits):.3f}" for runs in found.values())
    ratios = []
    for at, part in enumerate(("prompt", "token")):
        times = [statistics.mean(run[at] for run in runs[1:]) for runs in found.values()]
        ratios.append(min(times[1:]) / times[0])
        shown = " | ".join(map(duration, times))
        print(f"| {title}, {part} | {shown} | {ratios[-1]:.2f}× | {errors} |", flush=True)
    return ratios


def _one_row(rounds: int) -> None:
    draw = np.random.default_rng(0)
    weight, x = (draw.standard_normal(shape, np.float32) for shape in ((8192, 4096), (1, 4096)))
    print(f"\n| `linear` on one row of a 128 MB matrix | {OURS} | NumPy in float32 | Speed |")
    print("|---|--:|--:|--:|")
    for dtype, block in ("int8", None), ("int4", 32):
        packed = kw.quantize(weight, dtype, block)
        np.testing.assert_allclose(kw.linear(x, packed), x @ packed.dequantize().T, atol=1e-3)
        calls = {OURS: partial(kw.linear, x, packed), "NumPy": lambda: x @ weight.T}
        turns = {name: partial(harness.turn, call) for name, call in calls.items()}
        ours, theirs = harness.interleaved(turns, rounds).values()
        times = f"{duration(ours)} | {duration(theirs)}"
        print(f"| {dtype}, `block={block}` | {times} | {theirs / ours:.2f}× |", flush=True)


def _summary(ratios: list[float]) -> None:
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×; worst {min(ratios):.2f}×.")


def main(only: str, rounds: int) -> None:
    print(", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino")) + ".")
    head = f"| {OURS} | ONNX Runtime | OpenVINO | Speed |"
    if titles := [title for title in CASES if only in title]:
        print(f"\n| int8 {head} Share of the peak | Errors |\n|---|{'--:|' * 6}")
        _summary([_model_row(title, rounds) for title in titles])
    if titles := [title for title in DECODERS if only in title]:
        print(f"\n| Decoder {head} Errors |\n|---|{'--:|' * 5}")
        _summary([ratio for title in titles for ratio in _decoder_rows(title, rounds)])
    if only in "linear":
        _one_row(rounds)
