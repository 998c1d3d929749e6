"""What a call costs before its kernel runs: importing and compiling."""

import os
import statistics
import subprocess
import sys
import tempfile

from harness import duration

FIRST_USES = {
    "`add`": "kw.add(x, x)",
    "`exp`": "kw.exp(x)",
    "`power`": "kw.power(x, x)",
    "`convert_layout`": "kw.convert_layout(x, 'CHW', 'HWC')",
    "a jit function, uint8 HWC to normalised CHW": "prepare(image)",
}
SETUP = """
import numpy as np
x, image, mean = np.ones((64, 56, 56), 'f4'), np.ones((64, 64, 3), 'u1'), np.ones(3, 'f4')
"""
LOADED = """
import kernelwise as kw
prepare = kw.jit(lambda i: kw.convert_layout((i.astype('f4') / 255 - mean) / mean, 'HWC', 'CHW'))
"""


def in_new_process(setup: str, statement: str, cache: str) -> float:
    timed = f"start = now()\n{statement}\nprint(now() - start)"
    script = f"from time import perf_counter as now\n{setup}\n{timed}"
    environment = os.environ | {"KERNELWISE_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", script], env=environment))


def first_use(setup: str, statement: str) -> tuple[float, float]:
    """With an empty cache folder, and with the one that it leaves."""
    pairs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append([in_new_process(setup, statement, cache) for _ in range(2)])
    cold, warm = map(statistics.median, zip(*pairs, strict=True))
    return cold, warm


def main() -> None:
    print("\n### Overheads\n\n| What | Empty caches | Warm disk cache |\n|---|--:|--:|")
    rows = {"`import kernelwise`, after NumPy": (SETUP, "import kernelwise")}
    rows["The process's first op, which loads LLVM"] = (SETUP + LOADED, "kw.negative(mean)")
    for name, statement in FIRST_USES.items():
        rows[f"First use of {name}"] = (SETUP + LOADED + "kw.negative(mean)", statement)
    for name, (setup, statement) in rows.items():
        print(f"| {name} | {' | '.join(map(duration, first_use(setup, statement)))} |", flush=True)
