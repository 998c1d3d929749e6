"""Runs a function once another package has been imported, without importing that package."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, function: Callable[[], object]) -> None:
        self._loader, self._function = loader, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._function()


class _Finder:
    """It leaves the finding to the others, and then wraps their loader."""

    def __init__(self, name: str, function: Callable[[], object]) -> None:
        self._name, self._function = name, function
        self._is_finding = False  # Another finder may ask all the rest, as this one does.

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True  # Python calls finders under its import lock.
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, *arguments)):
                    spec.loader = _Loader(spec.loader, self._function)  # type: ignore[assignment]
                    return spec
        finally:
            self._is_finding = False
        return None


def after_import(name: str, function: Callable[[], object]) -> None:
    if name in sys.modules:
        function()
    else:
        sys.meta_path.insert(0, _Finder(name, function))
