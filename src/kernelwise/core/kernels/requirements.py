"""What a kernel needs of the machine."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from kernelwise.core.errors import ArgumentError, ArgumentTypeError
from kernelwise.core.system.hardware import Hardware, architecture_name, feature_name

_MINIMUM_FIELDS = ("l1_bytes", "l2_bytes", "l3_bytes", "vector_registers")


@dataclass(frozen=True, kw_only=True)
class Requires:
    """All of `cpu_features`, one of `architectures`, and at least each of the numbers.

    `memory_bandwidth` is in bytes per second, read and written together by a threaded copy.
    `compute_capability` is a GPU's, such as (8, 0).
    """

    cpu_features: Iterable[str] = ()
    architectures: Iterable[str] = ()
    l1_bytes: int = 0
    l2_bytes: int = 0
    l3_bytes: int = 0
    vector_registers: int = 0
    memory_bandwidth: float = 0
    compute_capability: Any = None

    def __post_init__(self) -> None:
        for field in ("cpu_features", "architectures"):
            given = getattr(self, field)
            several = isinstance(given, Iterable) and not isinstance(given, str)
            names = tuple(given) if several else (given,)
            if not all(isinstance(name, str) for name in names):
                raise ArgumentTypeError(f"Requires: {field} must be names, not {given!r}")
            object.__setattr__(self, field, names)
        for field in (*_MINIMUM_FIELDS, "memory_bandwidth"):
            least = getattr(self, field)
            if not isinstance(least, Real) or not float(least) >= 0:
                raise ArgumentError(f"Requires: {field} must be a number from 0, not {least!r}")
        if self.compute_capability is not None:
            object.__setattr__(self, "compute_capability", _capability(self.compute_capability))

    def unmet_by(
        self, machine: Hardware, bandwidth: Callable[[], float], capability: tuple[int, int] | None
    ) -> str | None:
        """Describe the first unmet requirement, if any. `bandwidth` is called only if needed."""
        allowed = [architecture_name(name) for name in self.architectures]
        if allowed and machine.architecture not in allowed:
            return f"it needs {' or '.join(allowed)}, and this machine is {machine.architecture}"
        lacking = [name for name in self.cpu_features if feature_name(name) not in machine.features]
        if lacking:
            return f"it needs the CPU feature {', '.join(lacking)}, which this machine lacks"
        for field in _MINIMUM_FIELDS:
            if (present := getattr(machine, field)) < (least := getattr(self, field)):
                return f"it needs {field} of {least}, and this machine has {present}"
        if self.compute_capability and (capability or (0, 0)) < self.compute_capability:
            found = f"this one has {capability}" if capability else "the arrays are not on one"
            return f"it needs a GPU of compute_capability {self.compute_capability}, and {found}"
        if self.memory_bandwidth and bandwidth() < self.memory_bandwidth:
            return (
                f"it needs a memory_bandwidth of {self.memory_bandwidth / 1e9:.3g} GB/s, "
                f"and this machine measured {bandwidth() / 1e9:.3g}"
            )
        return None


def _capability(given: Any) -> tuple[int, int]:
    parts = given if isinstance(given, tuple | list) else str(given).split(".")
    if not 1 <= len(parts) <= 2 or not all(str(part).isdecimal() for part in parts):
        raise ArgumentError(f"Requires: compute_capability is written as (8, 0), not {given!r}")
    return int(parts[0]), int(parts[1]) if len(parts) == 2 else 0
