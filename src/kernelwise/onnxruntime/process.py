"""The functions that describe or set up the whole process."""

from __future__ import annotations

import operator
from typing import Any

from kernelwise.onnxruntime import real_package
from kernelwise.onnxruntime.real_package import offers_accelerators

CPU = "CPUExecutionProvider"


def _pass_on(purpose: str, function: str, *arguments: Any) -> None:
    real_package.when_loaded(purpose, lambda real: getattr(real, function)(*arguments))


def get_available_providers() -> list[str]:
    """The CPU's. With fallback, a build of ONNX Runtime for a GPU keeps its own."""
    return [*real_package.load().get_available_providers()] if offers_accelerators() else [CPU]


def get_all_providers() -> list[str]:
    """Those that ONNX Runtime knows of, if it is installed."""
    return [*real_package.load().get_all_providers()] if real_package.spec() else [CPU]


def get_device() -> str:
    """The CPU, unless sessions can fall back to a build of ONNX Runtime for a GPU."""
    return str(real_package.load().get_device()) if offers_accelerators() else "CPU"


def preload_dlls(*args: Any, **kwargs: Any) -> None:
    """Only a build of ONNX Runtime for a GPU has libraries to load."""
    if offers_accelerators():
        real_package.load().preload_dlls(*args, **kwargs)


def set_seed(seed: int, /) -> None:
    """It applies to the random ops of later sessions, unless a node has a seed of its own."""
    from kernelwise.frontends.onnx.python_steps import random_keys

    random_keys.set_default_seed(operator.index(seed))
    _pass_on("seed", "set_seed", seed)


def set_default_logger_severity(severity: int, /) -> None:
    """It applies to sessions that fall back. The others log nothing."""
    if not 0 <= operator.index(severity) <= 4:
        raise RuntimeError(f"the severity must be from 0 to 4, not {severity}")
    _pass_on("severity", "set_default_logger_severity", severity)


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """It applies to sessions that fall back. The others log nothing."""
    _pass_on("verbosity", "set_default_logger_verbosity", operator.index(verbosity))


def disable_telemetry_events() -> None:
    """It applies to sessions that fall back. kernelwise has no telemetry."""
    _pass_on("telemetry", "disable_telemetry_events")


def enable_telemetry_events() -> None:
    """It applies to sessions that fall back. kernelwise has no telemetry."""
    _pass_on("telemetry", "enable_telemetry_events")
