"""Loads kernels from other packages, through the entry-point group `kernelwise.kernels`."""

import sys
import warnings

from kernelwise.core import settings
from kernelwise.core.kernels.registry import Registry

GROUP = "kernelwise.kernels"


def _half_imported(module: str) -> bool:
    parts = module.split(".")
    modules = (sys.modules.get(".".join(parts[: n + 1])) for n in range(len(parts)))
    return any(getattr(getattr(m, "__spec__", None), "_initializing", False) for m in modules)


def load(registry: Registry) -> bool:
    """Call each plug-in with the registry. One that fails is rolled back, with a warning.

    Returns False, and loads nothing yet, while a plug-in's own module is still being imported.
    """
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
