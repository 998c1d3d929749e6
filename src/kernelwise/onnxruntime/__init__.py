"""ONNX Runtime's Python API, on kernelwise. `install` gives it to every library in the process.

Importing this is part of a warm start, so it imports neither ONNX Runtime nor the planning code.
"""

from kernelwise.onnxruntime import capi as capi
from kernelwise.onnxruntime.installation import install
from kernelwise.onnxruntime.io_binding import IOBinding
from kernelwise.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from kernelwise.onnxruntime.ort_value import OrtValue
from kernelwise.onnxruntime.process import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from kernelwise.onnxruntime.real_package import API_VERSION as _API_VERSION
from kernelwise.onnxruntime.session import InferenceSession, NodeArg

__version__ = _API_VERSION
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
