"""Finds ONNX Runtime itself, and imports it only when something needs it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType, SimpleNamespace
from typing import Any

from kernelwise.core.system.locks import fork_safe_lock

NAME = "onnxruntime"
CAPI = f"{NAME}.capi"
EXTENSION = f"{CAPI}.onnxruntime_pybind11_state"
API_VERSION = "1.32.0"  # the release whose API is followed

allows_fallback = True
stand_ins: dict[str, ModuleType] = {}  # what `install` has put in `sys.modules`
modules: dict[str, ModuleType] = {}  # the real ones behind them, once loaded
lock = fork_safe_lock()

_members: SimpleNamespace | None = None
_waiting: dict[str, Callable[[Any], object]] = {}
_is_loading = False


@cache
def spec() -> ModuleSpec | None:
    """None if it is not installed. A mere folder of that name has no origin."""
    try:
        found = find_spec(NAME)
    except (ImportError, ValueError):  # the process has blocked it, or put a mock in its place
        return None
    return found if found and found.origin and found.submodule_search_locations else None


def folder() -> str | None:
    return os.path.dirname(found.origin or "") if (found := spec()) else None


def _assigned(file: str, variable: str) -> str | None:
    """The string that one of its source files assigns to a variable."""
    try:
        with open(os.path.join(folder() or os.devnull, file), encoding="utf-8") as lines:
            for line in lines:
                if line.startswith(f"{variable} = "):
                    return line.split()[2].strip("'\"")
    except OSError:
        pass
    return None


def version() -> str:
    return _assigned("__init__.py", "__version__") or API_VERSION


@cache
def may_have_accelerators() -> bool:
    """Builds with more than the CPU's provider have other names, such as onnxruntime-gpu."""
    return bool(spec()) and _assigned("capi/build_and_package_info.py", "package_name") != NAME


def offers_accelerators() -> bool:
    """Whether a session could fall back to such a build."""
    return allows_fallback and may_have_accelerators()


def _import_behind_stand_ins(found: ModuleSpec) -> ModuleType:
    """Its modules import each other by name, so the stand-ins under `capi` make way meanwhile."""
    hidden, package = stand_ins.keys() - {NAME}, module_from_spec(found)
    for name in hidden:
        sys.modules.pop(name, None)
    try:
        found.loader.exec_module(package)  # type: ignore[union-attr]
        modules.update({name: sys.modules[name] for name in hidden if name in sys.modules})
    finally:
        sys.modules.update(stand_ins)
        vars(stand_ins[NAME])["capi"] = stand_ins[CAPI]
    return package


def load() -> Any:
    """The package's members, as they were before `install` replaced any. Raises `ImportError`."""
    global _members, _is_loading
    with lock:
        if _members is None:
            if _is_loading or not (found := spec()):
                raise ImportError("ONNX Runtime is not installed", name=NAME)
            _is_loading = True
            try:
                package = _import_behind_stand_ins(found) if stand_ins else import_module(NAME)
            finally:
                _is_loading = False
            modules[NAME], _members = package, SimpleNamespace(**vars(package))
            _members.start_session = package.InferenceSession.__init__
            for function in _waiting.values():
                function(_members)
        return _members


def extension() -> ModuleType | None:
    """Its extension module, if anything has imported that."""
    found = modules.get(EXTENSION) or sys.modules.get(EXTENSION)
    return None if found is stand_ins.get(EXTENSION) else found


def when_loaded(purpose: str, function: Callable[[Any], object]) -> None:
    """Call a function on its members, now or later. Of those that wait, one stays for a purpose."""
    with lock:
        if extension():
            function(load())
        else:
            _waiting[purpose] = function


def is_own(value: object, class_name: str) -> bool:
    """Whether the value is an instance of one of its classes."""
    return bool(extension()) and isinstance(value, getattr(load(), class_name))


def is_calling() -> bool:
    """Whether the nearest caller outside this package is one of its modules."""
    frame, ours = sys._getframe(), os.path.dirname(__file__) + os.sep
    while frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame = frame.f_back
    return bool(spec()) and frame.f_code.co_filename.startswith(f"{folder()}{os.sep}")
