"""The steps of a model that run in Python, between its graphs. A warm start imports these.

A step is a function of the inputs and then the options, which gives a tuple with a value for each
output. A step with state is a class, which is made from the options and then called.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from kernelwise.core.errors import DeviceError, Error, ModelError
from kernelwise.frontends.onnx.flow import PythonCall

REFERENCE = "reference.Evaluator"
DRAW_KEY = "random_keys.Keys"
STACK = "sequences.stack_trips"


def _run(label: str, step: Callable[..., tuple[Any, ...]], *inputs: Any) -> tuple[Any, ...]:
    for value in inputs:
        if value is not None and not isinstance(value, np.ndarray | tuple | list):
            raise DeviceError(f"{label}: it runs in NumPy, so its inputs must be on the host")
    try:
        with np.errstate(all="ignore"):
            return step(*inputs)
    except (Error, ValueError, ArithmeticError, IndexError) as error:
        raise ModelError(f"{label}: {error}") from None


def prepare(call: PythonCall) -> Callable[..., tuple[Any, ...]]:
    """The step as a function of its inputs, whose errors name the node."""
    module, _, name = call.function.rpartition(".")
    step = getattr(import_module(f"{__name__}.{module}"), name)
    bound = step(**call.options) if isinstance(step, type) else partial(step, **call.options)
    return partial(_run, call.label, bound)


def notes(call: PythonCall) -> list[str]:
    """What a report says of the step. Drawing a key and stacking a loop's results are routine."""
    where = "onnx.reference" if call.function == REFERENCE else "NumPy"
    return [] if call.function in (DRAW_KEY, STACK) else [f"{call.label} runs in {where}."]
