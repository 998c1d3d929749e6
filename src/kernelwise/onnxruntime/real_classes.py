"""Redirects ONNX Runtime's own classes, for code that imported them before `install`."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

from kernelwise.onnxruntime import options
from kernelwise.onnxruntime.io_binding import IOBinding
from kernelwise.onnxruntime.ort_value import for_real
from kernelwise.onnxruntime.runner import Runner, real_run_options
from kernelwise.onnxruntime.session import InferenceSession


def _is_ours(session: Any) -> bool:
    return type(vars(session).get("_sess")) is Runner


def _as_real(argument: Any) -> Any:
    if isinstance(argument, dict):
        return {name: for_real(value) for name, value in argument.items()}
    return real_run_options(argument)


def _either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Sessions from before `install`, and those of fallbacks, keep their own methods."""

    @wraps(theirs)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(self):
            return ours(self, *args, **kwargs)
        return theirs(self, *map(_as_real, args), **{k: _as_real(v) for k, v in kwargs.items()})

    return method


def _recording(name: str, theirs: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = theirs(self, *map(for_real, args), **kwargs)
        options.real_calls.setdefault(self, []).append((name, (*args, *kwargs.values())))
        return result

    return method


def _redirect_sessions(cls: Any) -> None:
    for name, ours in vars(InferenceSession).items():
        if name in ("__init__", "__getattr__", "engine"):
            setattr(cls, name, ours)
        elif isinstance(ours, FunctionType) and hasattr(cls, name):
            setattr(cls, name, _either(ours, getattr(cls, name)))
    # A session of either class is then an instance of both.
    InferenceSession.register(cls)
    InferenceSession.__bases__ = (*InferenceSession.__bases__, cls)


def redirect(real: Any) -> None:
    _redirect_sessions(real.InferenceSession)

    def new_binding(cls: type, session: Any) -> Any:
        return IOBinding(session) if _is_ours(session) else object.__new__(cls)

    real.IOBinding.__new__ = staticmethod(new_binding)
    for cls in (options.SessionOptions, options.RunOptions):
        theirs = getattr(real, cls.__name__)
        for name in vars(cls):
            if name.startswith(("add_", "set_", "register_")) and hasattr(theirs, name):
                setattr(theirs, name, _recording(name, getattr(theirs, name)))
