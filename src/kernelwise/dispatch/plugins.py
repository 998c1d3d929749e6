"""Kernels from other packages, through the entry-point group `kernelwise.kernels`."""

import warnings

from kernelwise.core import settings
from kernelwise.core.registry import Registry

GROUP = "kernelwise.kernels"


def load(registry: Registry) -> None:
    """Call each plug-in with the registry. One that fails leaves nothing behind but a warning."""
    from importlib.metadata import entry_points

    broken = []
    for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
        try:
            with settings.scoped({"registry": registry}), registry._all_or_nothing(exclusive=False):
                point.load()(registry)
        except (Exception, SystemExit) as error:
            broken.append(
                f"the kernelwise plug-in {point.name} ({point.value}) was skipped: {error!r}"
            )
    for message in broken:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
