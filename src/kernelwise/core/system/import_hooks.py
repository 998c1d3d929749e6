"""Runs a function once another package has been imported, without importing that package."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _Watcher:
    """A finder that leaves the finding to the others, and then stands in for their loader."""

    def __init__(self, name: str, function: Callable[[], object]) -> None:
        self._name, self._function = name, function
        self._loader: Any = None

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        others = [each for each in sys.meta_path if each is not self] if name == self._name else []
        for finder in others:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, *arguments)):
                self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
                return spec
        return None

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._function()


def after_import(name: str, function: Callable[[], object]) -> None:
    if name in sys.modules:
        function()
    else:
        sys.meta_path.insert(0, _Watcher(name, function))
