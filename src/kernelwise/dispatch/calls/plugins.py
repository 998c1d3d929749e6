"""Loads kernels from other packages, through the entry-point group `kernelwise.kernels`."""

import os
import sys
import warnings
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder

from kernelwise.core import settings
from kernelwise.core.kernels.registry import Registry

GROUP = "kernelwise.kernels"


def _half_imported(module: str) -> bool:
    parts = module.split(".")
    modules = (sys.modules.get(".".join(parts[: n + 1])) for n in range(len(parts)))
    return any(getattr(getattr(m, "__spec__", None), "_initializing", False) for m in modules)


@lru_cache(maxsize=256)
def _may_be_in(place: str) -> bool:
    try:
        names = os.listdir(place)
    except OSError:
        return os.path.isfile(place)  # an archive
    for name in names:
        if name.lower().endswith((".dist-info", "egg-info")):
            with suppress(OSError), open(f"{place}/{name}/entry_points.txt", "rb", 0) as file:
                if GROUP.encode() in file.readall():
                    return True
    return False


def _finds_other_packages(finder: object) -> bool:
    """The backport of `importlib.metadata` searches `sys.path`, and our finder has no plug-in."""
    is_known = finder.__module__.partition(".")[0] in ("kernelwise", "importlib_metadata")
    return hasattr(finder, "find_distributions") and finder is not PathFinder and not is_known


def may_exist() -> bool:
    """False if no plug-in is installed. `importlib.metadata` takes longer than a warm start."""
    others = any(map(_finds_other_packages, sys.meta_path))
    return others or any(_may_be_in(place or ".") for place in sys.path)


def load(registry: Registry) -> bool:
    """Call each plug-in with the registry. One that fails is rolled back, with a warning.

    Returns False, and loads nothing yet, while a plug-in's own module is still being imported.
    """
    _may_be_in.cache_clear()
    if not may_exist():
        return True
    from importlib.metadata import entry_points

    try:
        points = sorted(entry_points(group=GROUP), key=lambda point: point.name)
    except Exception as error:  # any installed package's metadata may be damaged
        warnings.warn(f"kernelwise could not look for plug-ins: {error!r}", RuntimeWarning, 2)
        return True
    if any(_half_imported(point.value.partition(":")[0].strip()) for point in points):
        return False
    broken = []
    for point in points:
        try:
            with settings.scoped({"registry": registry}), registry.transaction():
                point.load()(registry)
        except (Exception, SystemExit) as error:
            broken.append(
                f"the kernelwise plug-in {point.name} ({point.value}) was skipped: {error!r}"
            )
    for message in broken:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return True
