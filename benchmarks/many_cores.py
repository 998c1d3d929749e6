"""Simulates whole models on more cores than the machine has. Nothing here is measured."""

from functools import partial

import numpy as np
import schedule
from fetch_models import fetch
from model_inputs import CASES, page

import kernelwise as kw

THREADS = (8, 16, 64)
LARGE_SECONDS = 4e-4
MODELS = {
    **{
        title: CASES[title] for title in ("ResNet-18, batch 1", "ResNet-50, batch 1", "MobileNetV2")
    },
    "OCR detector, 640×640": ("ocr_detector", partial(page, (1, 3, 640, 640))),
    "MiniLM, 1×128": ("minilm", partial(np.ones, (1, 128), np.int64)),
}


def main(only: str, rounds: int) -> None:
    counts = " | ".join(f"{count} threads" for count in THREADS)
    print(f"| Simulated | {counts} | Least balance of a large step |")
    print(f"|---{'|--:' * (len(THREADS) + 1)}|")
    for title, (name, make_input) in MODELS.items():
        if only in title:
            model = kw.load_onnx(fetch(name))
            inputs = [make_input()] * len(model.get_inputs())
            runs = [schedule.simulate(count, model, *inputs) for count in THREADS]
            least = min(
                (x.balance for run in runs for x in run if x.serial > LARGE_SECONDS), default=1
            )
            speedups = " | ".join(f"{schedule.speedup(run):.1f}×" for run in runs)
            print(f"| {title} | {speedups} | {least:.0%} |")
