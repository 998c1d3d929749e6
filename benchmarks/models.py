"""Whole ONNX models against ONNX Runtime and OpenVINO: speed, start-up, memory and new shapes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import first_result
import harness
import numpy as np
import openvino
from fetch_models import fetch
from harness import OURS, Call, Case, Result, duration
from model_inputs import CASES, lines

import kernelwise as kw
from kernelwise.core import settings
from kernelwise.runtime import object_cache

TUNING_SECONDS = 30
STARTS = 3
# In an order that is not by size, as crops arrive.
WIDTHS = np.random.default_rng(0).permutation(np.arange(321, 1000, 17)).tolist()


def in_onnx_runtime(path: Path, x: np.ndarray) -> Call:
    session = first_result.session_of("onnxruntime", str(path), settings.current().threads)
    feed = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feed)[0]


def in_openvino(path: Path, x: np.ndarray) -> Call:
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(x.shape))
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.current().threads,
        # Else it leaves a core's second hardware thread unused, which the others do not.
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda: request.infer([x], share_inputs=True)[0]


def case_of(title: str) -> Case:
    name, make_input = CASES[title]
    path, x = fetch(name), make_input()
    peers = {"ONNX Runtime": in_onnx_runtime(path, x), "OpenVINO": in_openvino(path, x)}
    return Case(title, kw.load_onnx(path), (x,), peers, tolerance=1e-4)


def share_in_numpy(case: Case) -> float:
    with harness.tuned(), kw.profile() as profile:
        for _ in range(5):
            case.function(*case.arguments)
    fallen = [row for row in profile.rows if row.kernel.variant == "reference"]
    return sum(row.seconds for row in fallen) / sum(row.seconds for row in profile.rows)


def races(titles: list[str], rounds: int) -> None:
    shares = {}

    def raced(title: str) -> Result:
        result = harness.measure(case := case_of(title), rounds, TUNING_SECONDS)
        shares[title] = share_in_numpy(case)
        return result

    results = harness.report("Models", map(raced, titles))
    print("\n| Case | ONNX Runtime | OpenVINO | Untuned time over tuned | Time in NumPy |")
    print("|---|--:|--:|--:|--:|")
    for result in results:
        peers = " | ".join(duration(result.seconds[peer]) for peer in ("ONNX Runtime", "OpenVINO"))
        slowdown = result.ratio() / result.ratio(harness.UNTUNED)
        print(f"| {result.name} | {peers} | {slowdown:.2f}× | {shares[result.name]:.1%} |")


def started(contender: str, path: Path, array: Path, cache: Path) -> dict[str, float]:
    command = [sys.executable, first_result.__file__, contender, path, array]
    done = subprocess.run(
        [*command, str(settings.current().threads)],
        env=os.environ | {"KERNELWISE_CACHE_DIR": str(cache)},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


def first_results(titles: list[str]) -> None:
    print("\n### First result, from before the imports; peak memory with empty and warm caches\n")
    print("| Case | Empty caches | Warm caches | ONNX Runtime | Peak memory | Of ONNX Runtime's |")
    print("|---|--:|--:|--:|--:|--:|")
    for title in titles:
        (name, make_input), rounds = CASES[title], []
        for _ in range(STARTS):
            with tempfile.TemporaryDirectory() as folder:
                np.save(array := Path(folder, "x.npy"), make_input())
                turns = (OURS, OURS, "onnxruntime")
                rounds.append([started(each, fetch(name), array, Path(folder)) for each in turns])
        seconds, (cold, warm, theirs) = (
            [statistics.median(run[figure] for run in runs) for runs in zip(*rounds, strict=True)]
            for figure in ("seconds", "peak_bytes")
        )
        memory = f"{cold / 2**20:.0f}, {warm / 2**20:.0f} MiB"
        ratios = f"{cold / theirs:.2f}×, {warm / theirs:.2f}×"
        print(f"| {title} | {' | '.join([*map(duration, seconds), memory, ratios])} |", flush=True)


def new_widths() -> None:
    """Planning is what a width's first call takes beyond its second."""
    model, planning, compiling = kw.load_onnx(fetch("ocr_recogniser")), [], 0

    def compiled() -> int:
        return len(list(object_cache.folder().glob("*.o")))

    def timed(x: np.ndarray) -> float:
        start = time.perf_counter()
        model(x)
        return time.perf_counter() - start

    model(lines((1, 3, 48, 320)))
    for width in WIDTHS:
        x, before = lines((1, 3, 48, width)), compiled()
        planning.append(timed(x) - timed(x))
        compiling += compiled() > before
    print(
        f"\n### New widths\n\nThe OCR recogniser at {len(WIDTHS)} new widths from {min(WIDTHS)} to "
        f"{max(WIDTHS)}: planned in {duration(statistics.median(planning))} at the median and "
        f"{duration(max(planning))} at worst; {compiling} of them compiled something."
    )


def main(only: str, rounds: int) -> None:
    print(
        ", ".join(f"{name} {version(name)}" for name in ("onnx", "onnxruntime", "openvino")) + "."
    )
    titles = [title for title in CASES if only in title]
    # Before any tuning, which would compile and choose for it.
    if any(CASES[title][0] == "ocr_recogniser" for title in titles):
        new_widths()
    races(titles, 3 * rounds)
    first_results(titles)
