"""Which kernels have passed, failed or been withdrawn in this process. None of it is stored.

A digest cannot see all that a function reads, so what another process found may no longer hold.
For the same reason a kernel is known here by its identity.
"""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from kernelwise.core.errors import warn
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.tuning.store import record_files

_MAX_ENTRIES = 65536

passed: BoundedCache[Hashable, bool] = BoundedCache(_MAX_ENTRIES)
faults: BoundedCache[Hashable, str] = BoundedCache(_MAX_ENTRIES)
withdrawn: WeakKeyDictionary[Kernel, str] = WeakKeyDictionary()
# Each entry keeps its function alive, so that the id in its key is not reused.
_warned: BoundedCache[Hashable, object] = BoundedCache(_MAX_ENTRIES)


def withdraw(kernel: Kernel, reason: str) -> None:
    """Stops the kernel from serving any call."""
    withdrawn[kernel] = reason
    record_files.invalidate_choices()


def warn_once(kernel: Kernel, fault: str) -> None:
    """Warns once for a definition, however many candidates it has and calls it fails on."""
    definition = kernel.key.op, kernel.key.variant, id(kernel.function)
    if _warned.get(definition) is None:
        _warned.put(definition, kernel.function)
        warn(
            f"the kernel {kernel.key} failed validation, and will not serve such calls: {fault}",
            RuntimeWarning,
        )


def forget() -> None:
    for cache in (passed, faults, withdrawn, _warned):
        cache.clear()
