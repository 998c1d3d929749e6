"""Checks a model's outputs and time against ONNX Runtime."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelwise.core import settings
from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ArgumentError
from kernelwise.tuning.measure.machine_limits import call_times

_TOLERANCE = 1e-4  # relative to an output's largest finite magnitude
_NARROW_TOLERANCE_EPS = 8  # the tolerance for float16 and bfloat16, in their eps
_ROUNDS = 3
_TURN_SECONDS = 0.15
_PAUSE_SECONDS = 0.15  # the other runtime's threads keep spinning for about this long


class Peer:
    """ONNX Runtime with all its optimisations, on as many threads as kernelwise has."""

    def __init__(self, path: Path, feed: Mapping[str, np.ndarray]) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise ArgumentError("--compare needs the onnxruntime package") from None
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = settings.current().threads
        options.log_severity_level = 4
        self.version: str = onnxruntime.__version__
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            self.run: Callable[[], list[np.ndarray]] = lambda: session.run(None, feed)
            self.outputs = self.run()
        except Exception as error:  # its errors have no common base class
            raise ArgumentError(f"ONNX Runtime cannot run this model: {str(error)!r}") from None


def difference(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """The largest difference, over the largest finite magnitude of `theirs`; None if undefined."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return None
    differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    a, b, whole = (x.astype(np.float64) for x in (ours[differs], theirs[differs], theirs))
    scale = np.abs(whole[np.isfinite(whole)]).max(initial=0) or 1
    with np.errstate(all="ignore"):
        largest = float(np.abs(a - b).max(initial=0) / scale)
    return largest if np.isfinite(largest) else None


def agreement(ours: np.ndarray, theirs: np.ndarray) -> dict[str, Any]:
    found = difference(ours, theirs)
    if dtypes.is_float(ours.dtype):
        bound = max(_TOLERANCE, _NARROW_TOLERANCE_EPS * float(dtypes.finfo(ours.dtype).eps))
        return {"difference": found, "agrees": found is not None and found <= bound}
    return {"difference": found, "agrees": found is not None and np.array_equal(ours, theirs)}


def _median_seconds(call: Callable[[], object]) -> float:
    time.sleep(_PAUSE_SECONDS)
    return statistics.median(call_times(call, _TURN_SECONDS))


def seconds_of(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Each call's median time. The calls are measured in alternation."""
    rounds = [[_median_seconds(call) for call in calls] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
