"""`install`, which makes `import onnxruntime` give this package's names."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kernelwise.core.errors import ArgumentTypeError
from kernelwise.onnxruntime import real_package
from kernelwise.onnxruntime.capi import onnxruntime_pybind11_state as error_classes
from kernelwise.onnxruntime.real_package import CAPI, EXTENSION, NAME

_PYTHON_CLASSES = ("InferenceSession", "IOBinding", "OrtValue")  # the extension has the rest
_is_installed = False


class _Distribution:
    """Lets `importlib.metadata` find a version, as libraries ask it whether a package is there."""

    def find_spec(self, *arguments: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        if (getattr(context, "name", None) or "").lower() != NAME:
            return
        from importlib.metadata import Distribution

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                text = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {real_package.API_VERSION}\n"
                return text if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise FileNotFoundError(f"ONNX Runtime is not installed, so it has no {path}")

        yield StandIn()


def _from_real(module: str, name: str) -> Any:
    """What a stand-in lacks. Tools ask every module for names like `__wrapped__`."""
    if name == "ModelMetadata":
        from kernelwise.frontends.onnx.metadata import Metadata

        return Metadata
    if not name.startswith("__") and real_package.spec():
        # The modules of `capi` can be imported from its folder, without the rest.
        if module != CAPI:
            with suppress(ImportError):
                real_package.load()
        if hasattr(real_package.modules.get(module), name):
            return getattr(real_package.modules[module], name)
    hint = "" if real_package.spec() else "; kernelwise stands in for it, as it is not installed"
    raise AttributeError(f"module {module!r} has no attribute {name!r}{hint}")


def _add_stand_in(name: str, members: Mapping[str, Any], is_package: bool = False) -> ModuleType:
    module, folder = ModuleType(name), real_package.folder()
    module.__spec__ = ModuleSpec(name, None, is_package=is_package)
    parent, _, last = name.rpartition(".")
    module.__package__ = name if is_package else parent
    if is_package:  # the real package's other modules are found in its folder
        module.__path__ = [os.path.join(folder, *name.split(".")[1:])] if folder else []
        module.__spec__.submodule_search_locations = [*module.__path__]
    vars(module).update(members, __getattr__=partial(_from_real, name))
    sys.modules[name] = real_package.stand_ins[name] = module
    if parent:
        setattr(sys.modules[parent], last, module)
    return module


def _add_stand_ins(members: Mapping[str, Any]) -> None:
    package = _add_stand_in(NAME, {**members, "__version__": real_package.version()}, True)
    if spec := real_package.spec():
        package.__spec__, package.__file__, package.__loader__ = spec, spec.origin, spec.loader
    else:
        package.__file__ = __file__
        sys.meta_path.append(_Distribution())
    _add_stand_in(CAPI, {}, True)
    native = {name: value for name, value in members.items() if name not in _PYTHON_CLASSES}
    native |= {name: getattr(error_classes, name) for name in error_classes.__all__}
    _add_stand_in(EXTENSION, native)
    _add_stand_in(f"{CAPI}._pybind_state", native)
    collection = {name: members[name] for name in _PYTHON_CLASSES}
    _add_stand_in(f"{CAPI}.onnxruntime_inference_collection", collection)


def install(fallback: bool = True) -> None:
    """Run every session that this process makes from now on with kernelwise.

    Where ONNX Runtime is installed, a model, provider or option that kernelwise cannot serve goes
    to it, with a warning. With `fallback=False` that is an error. Call it again to change that.
    """
    global _is_installed
    if not isinstance(fallback, bool):
        raise ArgumentTypeError(f"install: fallback must be True or False, not {fallback!r}")
    api = sys.modules[__package__]
    members = {name: getattr(api, name) for name in api.__all__ if name != "install"}
    with real_package.lock:
        real_package.allows_fallback = fallback
        if _is_installed:
            return
        if real_package.spec() and real_package.extension():
            from kernelwise.onnxruntime.real_classes import redirect

            redirect(real_package.load())
            vars(sys.modules[NAME]).update(members)
        else:
            _add_stand_ins(members)
        _is_installed = True
