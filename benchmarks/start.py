"""A new process, from launch to its first result: with an empty cache and a filled one."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import first_result
import numpy as np
from fetch_models import fetch
from harness import OURS, duration
from model_inputs import CASES, photographs

from kernelwise.core import settings

COLD_STARTS, WARM_STARTS = 2, 5  # a round; the median counts
_TOKENS = np.arange(1000, 1032).reshape(1, 32)
MODELS = {
    **{title: CASES[title] for title in CASES if "batch 3" not in title},
    "DenseNet-121": ("densenet121", partial(photographs, (1, 3, 224, 224))),
    "MiniLM, 32 tokens": ("minilm", lambda: (_TOKENS, _TOKENS * 0 + 1, _TOKENS * 0)),
}
SCRIPTS = {
    "Import kernelwise": "import kernelwise as kw",
    "Import it and run `add`": "import kernelwise as kw; kw.add(x, x)",
    "Import it and run a jit function": "import kernelwise as kw; "
    "kw.jit(lambda x: kw.convert_layout((x / 255 - x[0, 0]) * 2, 'HWC', 'CHW'))(x)",
}


def environment(cache: str) -> dict[str, str]:
    """An installed package has its bytecode."""
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return kept | {"KERNELWISE_CACHE_DIR": cache}


def started(contender: str, model: Path, arrays: list[Path], cache: str) -> tuple[float, int]:
    """The seconds to the first result, and the peak resident bytes."""
    command = [sys.executable, first_result.__file__, contender, model]
    command += [str(settings.current().threads), *arrays]
    launched = time.monotonic()
    figures = json.loads(subprocess.check_output(command, env=environment(cache)))
    return figures["finished"] - launched, figures["peak_bytes"]


def medians(runs: list[tuple[float, int]]) -> list[float]:
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]


def model_row(title: str, folder: str) -> tuple[float, float, float]:
    name, make_input = MODELS[title]
    path, made, arrays = fetch(name), make_input(), []
    for number, array in enumerate(made if isinstance(made, tuple) else [made]):
        arrays.append(Path(folder, f"{number}.npy"))
        np.save(arrays[-1], array)
    cold, warm, theirs = [], [], []
    for _ in range(COLD_STARTS):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(started(OURS, path, arrays, cache))
            for _ in range(WARM_STARTS):
                warm.append(started(OURS, path, arrays, cache))
                theirs.append(started("onnxruntime", path, arrays, cache))
    (cold_time, _), (warm_time, memory), (their_time, their_memory) = map(
        medians, (cold, warm, theirs)
    )
    ratios = cold_time / their_time, warm_time / their_time, memory / their_memory
    times = " | ".join(map(duration, (cold_time, warm_time, their_time)))
    print(f"| {title} | {times} | {' | '.join(f'{n:.2f}×' for n in ratios)} |", flush=True)
    return ratios


def script_seconds(statement: str, cache: str) -> float:
    script = (
        "import numpy as np, time; x = np.ones((64, 64, 3), 'f4'); start = time.perf_counter()\n"
        f"{statement}\nprint(time.perf_counter() - start)"
    )
    return float(subprocess.check_output([sys.executable, "-c", script], env=environment(cache)))


def main(only: str, rounds: int) -> None:
    headers = ["Model", "Cold", "Warm", "ONNX Runtime", "Cold over its time", "Warm over its time"]
    print(f"\n| {' | '.join(headers)} | Warm over its memory |\n|---{'|--:' * len(headers)}|")
    with tempfile.TemporaryDirectory() as folder:
        rows = [model_row(title, folder) for title in MODELS if only in title]
    means = (f"{statistics.geometric_mean(column):.2f}×" for column in zip(*rows, strict=True))
    print(f"| Geometric mean | | | | {' | '.join(means)} |")

    print("\n| A script, after it has imported NumPy | Cold | Warm |\n|---|--:|--:|")
    for title, statement in SCRIPTS.items():
        cold, warm = [], []
        for _ in range(COLD_STARTS):
            with tempfile.TemporaryDirectory() as cache:
                cold.append(script_seconds(statement, cache))
                warm += [script_seconds(statement, cache) for _ in range(WARM_STARTS)]
        times = (duration(statistics.median(each)) for each in (cold, warm))
        print(f"| {title} | {' | '.join(times)} |", flush=True)
