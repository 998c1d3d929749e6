"""Whole ONNX models on a shape that repeats, against ONNX Runtime and OpenVINO."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import first_result
import harness
import numpy as np
import openvino
from fetch_models import fetch
from harness import Call, Case, Result, duration
from model_inputs import CASES

import kernelwise as kw
from kernelwise.core import settings

TUNING_SECONDS = 30


def in_onnx_runtime(path: Path, x: np.ndarray) -> Call:
    session = first_result.session_of("onnxruntime", str(path), settings.current().threads)
    feed = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feed)[0]


def openvino_request(path: Path, shapes: Sequence[tuple[int, ...]] = ()) -> openvino.InferRequest:
    """Without its inputs' `shapes`, the model keeps its dynamic axes."""
    core = openvino.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({at: [*shape] for at, shape in enumerate(shapes)})
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.current().threads,
        # Else it leaves a core's second hardware thread unused, which the others do not.
        "ENABLE_HYPER_THREADING": True,
    }
    return core.compile_model(model, "CPU", options).create_infer_request()


def in_openvino(path: Path, x: np.ndarray) -> Call:
    request = openvino_request(path, [x.shape])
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


def main(only: str, rounds: int) -> None:
    print(
        ", ".join(f"{name} {version(name)}" for name in ("onnx", "onnxruntime", "openvino")) + "."
    )
    titles = [title for title in CASES if only in title]
    races(titles, 3 * rounds)
