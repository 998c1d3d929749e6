"""Reads ONNX models into the graph that `jit` makes. It imports `onnx` on first use."""

from __future__ import annotations

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from kernelwise.core.errors import refuse_torch_module

if TYPE_CHECKING:
    from onnx import ModelProto

    from kernelwise.frontends.onnx.model import Model
    from kernelwise.onnx.backend import Backend

__all__ = ["Backend", "Model"]
_MODULES = {"Backend": "kernelwise.onnx.backend", "Model": "kernelwise.frontends.onnx.model"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec("onnx") is None:
        raise ImportError("models need the onnx package: install kernelwise with its `onnx` extra")
    return getattr(import_module(_MODULES[name]), name)


def load_onnx(source: str | os.PathLike[str] | bytes | ModelProto) -> Model:
    """Read an ONNX model from a path, from its bytes or from a `ModelProto` (extra `onnx`).

    The model is called like a jit function, or through `run` like an ONNX Runtime session. One
    `ModelError` lists everything in it that is not supported.
    """
    refuse_torch_module("load_onnx", source)
    model: Model = __getattr__("Model")(source)
    model.warn_of_reference_nodes()
    return model
