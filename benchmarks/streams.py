"""Streams of requests, nearly all of a new shape. Nothing is warmed or tuned."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import first_result
import harness
import numpy as np
from fetch_models import fetch
from harness import OURS, duration
from model_inputs import page, sentences
from models import openvino_request

import kernelwise as kw
from kernelwise.core import settings

REQUESTS = 300
SKIPPED = 20  # the first requests are start-up, which is timed apart
REQUESTS_IN_A_TURN = 20
REPEATED = 40  # shapes whose first call is compared with their second
SIZES = 1000

Feed = dict[str, np.ndarray]
Session = Callable[[Feed], np.ndarray]


def text_lines(draw: np.random.Generator, text: np.ndarray) -> Feed:
    width, tops = draw.integers(100, 701), draw.integers(0, 400, draw.integers(1, 4))
    return {"x": np.stack([text[0, :, top : top + 48, :width] for top in tops])}


def pages(draw: np.random.Generator, text: np.ndarray) -> Feed:
    """The detector takes sides that are multiples of 32."""
    height, width = 32 * draw.integers(4, 17, 2)
    return {"x": text[:, :, :height, :width].copy()}


def sessions(path: Path) -> dict[str, Session]:
    ours, request = kw.load_onnx(path), openvino_request(path)
    theirs = first_result.session_of("onnxruntime", str(path), settings.current().threads)
    return {
        OURS: lambda feed: ours.run(None, feed)[0],
        "ONNX Runtime": lambda feed: theirs.run(None, feed)[0],
        "OpenVINO": lambda feed: request.infer(feed, share_inputs=True)[0],
    }


def timed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def stream(title: str, path: Path, feeds: Sequence[Feed], unseen: Sequence[Feed]) -> float:
    """Prints a row, and returns the ratio. The contenders take turns over the same requests."""
    contenders, chosen = sessions(path), kw.stats().programs_chosen
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for first in range(0, len(feeds), REQUESTS_IN_A_TURN):
        for name, session in contenders.items():
            time.sleep(harness.PAUSE)
            times[name] += [timed(session, f) for f in feeds[first : first + REQUESTS_IN_A_TURN]]
    time.sleep(harness.PAUSE)
    ours = contenders[OURS]
    first_over_second = statistics.median(timed(ours, f) / timed(ours, f) for f in unseen)
    chosen = kw.stats().programs_chosen - chosen
    for feed in feeds[::10]:
        expected = contenders["ONNX Runtime"](feed)
        np.testing.assert_allclose(
            ours(feed), expected, rtol=0, atol=1e-3 * max(1, abs(expected).max())
        )

    totals = {name: sum(each[SKIPPED:]) for name, each in times.items()}
    best = min((name for name in totals if name != OURS), key=totals.__getitem__)
    ratio = totals[best] / totals[OURS]
    cells = [
        title,
        *map(duration, totals.values()),
        f"{ratio:.2f}×",
        ", ".join(duration(max(times[name][SKIPPED:])) for name in (OURS, best)),
        ", ".join(duration(sum(times[name][:SKIPPED])) for name in (OURS, best)),
        f"{first_over_second:.2f}×",
        str(chosen),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return ratio


def model_streams(only: str) -> None:
    text = page((1, 3, 512, 1024))
    streams = {
        "MiniLM": ("minilm", sentences),
        "OCR recogniser": ("ocr_recogniser", partial(text_lines, text=text)),
        "OCR detector": ("ocr_detector", partial(pages, text=text)),
    }
    headers = ["Stream", OURS, "ONNX Runtime", "OpenVINO", "Speed"]
    headers += ["Slowest request: ours, best peer's", f"First {SKIPPED} requests: the same"]
    headers += ["A shape's first call over its second", "Programs"]
    print(f"\n| {' | '.join(headers)} |\n|---{'|--:' * (len(headers) - 1)}|")
    ratios = []
    for title, (name, request) in streams.items():
        if only in title:
            draw = np.random.default_rng(0)
            feeds, unseen = [request(draw) for _ in range(REQUESTS)], {}
            seen = {next(iter(feed.values())).shape for feed in feeds}
            for feed in (request(draw) for _ in range(REQUESTS)):
                if (shape := next(iter(feed.values())).shape) not in seen:
                    unseen[shape] = feed
            ratios.append(stream(title, fetch(name), feeds, [*unseen.values()][:REPEATED]))
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nAgainst the best peer: geometric mean {mean:.2f}×; worst {min(ratios):.2f}×.")


def op_streams() -> None:
    """Each function meets 1,000 sizes in random order. Its arguments are in the caches."""
    sizes = np.random.default_rng(0).permutation(np.arange(2, SIZES + 2)).tolist()
    vector, matrix = np.ones(8 * SIZES + 16, "f4"), np.ones((SIZES + 2, 32), "f4")

    def centred(x):
        return (x - kw.mean(x, axis=0)) * 0.5 + 1

    def window(x, n):
        return x[n : n + 100] * n

    cases = {
        "`add`": (kw.add, lambda n: (vector[: 8 * n],) * 2),
        "`matmul`": (kw.matmul, lambda n: (matrix[:n], matrix[:32])),
        "A jit function": (kw.jit(centred), lambda n: (matrix[:n],)),
        "A jit function of an int": (kw.jit(window), lambda n: (vector, n)),
    }
    print(
        f"\n| Over {SIZES:,} sizes | Median call | A new size adds | Programs |\n|---|--:|--:|--:|"
    )
    for title, (function, arguments) in cases.items():
        chosen = kw.stats().programs_chosen
        pairs = [[timed(function, *given) for _ in range(2)] for given in map(arguments, sizes)]
        call = statistics.median(second for _, second in pairs)
        extra = statistics.median(first - second for first, second in pairs)
        chosen = kw.stats().programs_chosen - chosen
        print(f"| {title} | {duration(call)} | {extra * 1e6:.2f} µs | {chosen} |", flush=True)


def main(only: str, rounds: int) -> None:
    model_streams(only)
    if not only:
        op_streams()
