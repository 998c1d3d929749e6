"""Turns kernelwise's errors, and those of a fallback, into the classes under `capi`."""

from __future__ import annotations

from functools import cache
from typing import Any

from kernelwise.core.errors import Error
from kernelwise.frontends.onnx.ports import InputDTypeError, InputShapeError
from kernelwise.onnxruntime import real_package
from kernelwise.onnxruntime.capi import onnxruntime_pybind11_state as classes

_STATUSES = {
    "Fail": "1 : FAIL",
    "InvalidArgument": "2 : INVALID_ARGUMENT",
    "NoSuchFile": "3 : NO_SUCHFILE",
    "InvalidProtobuf": "7 : INVALID_PROTOBUF",
    "NotImplemented": "9 : NOT_IMPLEMENTED",
    "InvalidGraph": "10 : INVALID_GRAPH",
}
# Every fault of a model is a `ModelError`, so its words decide. The first that matches counts.
_AT_LOAD = {
    "InvalidArgument": ("the file is empty", "it has no graph", "nothing defines", "same type"),
    "InvalidProtobuf": ("is not an ONNX model", "has not been fetched"),
    "Fail": ("with the installed onnx package", "must have one dtype", "external "),
    "NotImplemented": ("not supported",),
}
_INDEX_FAULTS = ("out of range", "out of bounds")


@cache
def _both(ours: type[Exception], theirs: type[Exception]) -> type[Exception]:
    def reduced(error: Exception) -> tuple[Any, ...]:
        return _instance, (ours.__name__, *error.args)

    members = {"__module__": ours.__module__, "__reduce__": reduced}
    return type(ours.__name__, (ours, theirs), members)


def _instance(name: str, *arguments: Any) -> Exception:
    """Once ONNX Runtime is imported, code may hold its class or ours, and either must catch."""
    ours = getattr(classes, name)
    theirs = getattr(real_package.extension(), name, None)
    cls: type[Exception] = _both(ours, theirs) if theirs else ours
    return cls(*arguments)


def error(name: str, cause: object) -> Exception:
    return _instance(name, f"[ONNXRuntimeError] : {_STATUSES[name]} : {cause}")


def from_real(raised: Exception) -> Exception:
    """For an error of ONNX Runtime's. Python's own classes stay as they are."""
    name = type(raised).__name__
    is_theirs = name in classes.__all__ and type(raised).__module__ == real_package.EXTENSION
    return _instance(name, *raised.args) if is_theirs else raised


def described(raised: Exception) -> str:
    return str(raised) if isinstance(raised, Error | ImportError) else repr(raised)


def at_load(raised: Exception) -> Exception:
    text, name = described(raised), "Fail"
    if isinstance(raised, IsADirectoryError):
        name = "InvalidProtobuf"
    elif isinstance(raised, Error):
        matching = (name for name, words in _AT_LOAD.items() if any(w in text for w in words))
        name = next(matching, "InvalidGraph")
    return error(name, text)


def is_wrong_input(raised: Exception) -> bool:
    is_index = isinstance(raised, Error) and any(words in str(raised) for words in _INDEX_FAULTS)
    return is_index or isinstance(raised, InputDTypeError | InputShapeError)


def at_run(raised: Exception) -> Exception:
    text = described(raised)
    if is_wrong_input(raised):
        return error("InvalidArgument", text)
    return error("NotImplemented" if "not supported" in text else "Fail", text)
