"""Whole scripts that use ONNX Runtime's clients, unchanged but for `install()`."""

import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import client_data
import client_scripts
import numpy as np
from harness import OURS, duration
from start import environment

THEIRS = "onnxruntime"
TIMED = {
    "RapidOCR, 5 pages": "rapidocr",
    f"fastembed, {client_data.SENTENCES} sentences": "fastembed",
    f"Chroma, {client_data.SENTENCES} sentences": "chroma",
    f"Magika, {client_data.FILES} files": "magika",
    "silero-vad, a paragraph read twice": "silero",
    "Piper, a paragraph": "piper",
}
# Of the scale of an answer. A vocoder amplifies rounding, as does an OCR score's product.
_TOLERANCES = {"piper": 1e-3, "rapidocr": 1e-3}


class Outcome(NamedTuple):
    seconds: float
    answers: dict[str, Any]
    loaded_onnx_runtime: bool


def run_script(contender: str, script: str, cache: str) -> Outcome:
    """From the launch of the process to its end."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "answers")
        command = [sys.executable, client_scripts.__file__, contender, script]
        command += [client_data.prepared(), output]
        start = time.perf_counter()
        done = subprocess.run(command, env=environment(cache), capture_output=True, text=True)
        seconds = time.perf_counter() - start
        assert done.returncode == 0, done.stderr
        assert "onnx.reference" not in done.stderr, done.stderr
        return Outcome(seconds, *pickle.loads(output.read_bytes()))


def compare(script: str, ours: Outcome, theirs: Outcome) -> None:
    assert theirs.loaded_onnx_runtime and not ours.loaded_onnx_runtime
    assert ours.answers.keys() == theirs.answers.keys()
    for name, answer in theirs.answers.items():
        found, expected = np.asarray(ours.answers[name]), np.asarray(answer)
        assert len(np.unique(expected)) > 1, f"{script}: any answer would agree on its {name}"
        if expected.dtype.kind == "f":
            bound = _TOLERANCES.get(script, 1e-4) * np.abs(expected).max()
            np.testing.assert_allclose(found, expected, 0, bound, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(found, expected, name, strict=True)


def row(title: str, rounds: int) -> float:
    script, ours, theirs = TIMED[title], [], []
    with tempfile.TemporaryDirectory() as cache:
        cold = run_script(OURS, script, cache)
        for _ in range(rounds):
            ours.append(run_script(OURS, script, cache))
            theirs.append(run_script(THEIRS, script, cache))
            compare(script, ours[-1], theirs[-1])
    warm, peer = (min(outcome.seconds for outcome in each) for each in (ours, theirs))
    times = " | ".join(map(duration, (cold.seconds, warm, peer)))
    print(f"| {title} | {times} | {peer / warm:.2f}× |", flush=True)
    return peer / warm


def main(only: str, rounds: int) -> None:
    print("\n| Script | Cold | Warm | ONNX Runtime | Warm speed |\n|---|--:|--:|--:|--:|")
    ratios = [row(title, rounds) for title in TIMED if only in title]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×; worst {min(ratios):.2f}×.")
