"""The C++ extension of the `onnx` package, which holds the ops' schemas, without the rest of it.

Importing the package takes a second, and the extension alone a hundredth. But the extension can
be initialised only once in a process, so a later `import onnx` must be handed the same module.
"""

import os
import sys
import threading
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType

_NAME = "onnx.onnx_cpp2py_export"
_lock = threading.RLock()  # A fork must not wait for it, as any import under any lock may take it.


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _SharedExtension:
    """A finder and loader that gives every importer of the extension the same module."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._module: ModuleType | None = None

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _NAME:
            return None
        return ModuleSpec(name, self, origin=self._spec.origin)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec | None = None) -> ModuleType:
        with _lock:
            if self._module is None:
                assert self._spec.loader is not None
                module = module_from_spec(self._spec)
                self._spec.loader.exec_module(module)
                self._module = module
                # Older releases enter it themselves, and `import onnx` would then not bind it.
                sys.modules.pop(_NAME, None)
            return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec


def extension() -> ModuleType:
    package = None if "onnx" in sys.modules else find_spec("onnx")
    spec = package and PathFinder.find_spec(_NAME, package.submodule_search_locations)
    if spec:
        with _lock:
            shared = next((f for f in sys.meta_path if isinstance(f, _SharedExtension)), None)
            if shared is None:
                sys.meta_path.insert(0, shared := _SharedExtension(spec))
        # An import that another thread began before this point has not seen the finder.
        if "onnx" not in sys.modules:
            return shared.create_module()
    import_module("onnx")
    return import_module(_NAME)
