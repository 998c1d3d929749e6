"""What this process has found out about kernels. None of it is stored.

A digest cannot see all that a function reads, so what another process found may no longer hold.
For the same reason a kernel is known here by its identity.
"""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from kernelwise.core.errors import warn
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.tuning.store import record_files

_MAX_FINDINGS = 65536

passed: BoundedCache[Hashable, bool] = BoundedCache(_MAX_FINDINGS)
faults: BoundedCache[Hashable, str] = BoundedCache(_MAX_FINDINGS)
withdrawn: WeakKeyDictionary[Kernel, str] = WeakKeyDictionary()
# Each holds the function, so that its id stays its own.
_warned_of: BoundedCache[Hashable, object] = BoundedCache(_MAX_FINDINGS)


def withdraw(kernel: Kernel, reason: str) -> None:
    """It serves no more calls, of any kind."""
    withdrawn[kernel] = reason
    record_files.reconsider()


def warn_of(kernel: Kernel, fault: str) -> None:
    """Once for a definition, however many candidates it has and calls it fails on."""
    definition = kernel.key.op, kernel.key.variant, id(kernel.function)
    if _warned_of.get(definition) is None:
        _warned_of.put(definition, kernel.function)
        warn(
            f"the kernel {kernel.key} failed validation, and will not serve such calls: {fault}",
            RuntimeWarning,
        )


def forget() -> None:
    for findings in (passed, faults, withdrawn, _warned_of):
        findings.clear()
