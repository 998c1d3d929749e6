"""The unit that kernels are chosen for, and the contenders for it."""

from functools import cache
from typing import NamedTuple

from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.definition import Op


class Task(NamedTuple):
    """An eager call, or one step of a graph."""

    op: Op
    problem: Problem
    allocates: bool = False  # its own output; else the output is one more operand


class Contender(NamedTuple):
    """A kernel at a thread count. `kernel` is None for the op's reference."""

    key: KernelKey
    kernel: Kernel | None
    threads: int = 1
    predicted: float | None = None
    rejected: str | None = None
    lingers: float = 0  # seconds for which another library's threads spin after it has run

    @property
    def name(self) -> tuple[str, int]:
        """What records know it by."""
        return self.key.identifier, self.threads

    @property
    def trusted(self) -> bool:
        """The reference and the built-in kernels need no validation on the user's machine."""
        return self.kernel is None or self.kernel.is_generated

    @property
    def compiles(self) -> bool:
        """Whether it is vector code that is generated here."""
        return (
            self.kernel is not None and self.kernel.is_generated and not self.kernel.calls_library
        )

    @property
    def offloads(self) -> bool:
        """If so it serves only where it has been measured: no model knows a machine's transfers."""
        return (
            self.kernel is not None and self.kernel.is_generated and self.kernel.function.offloads
        )

    @property
    def handicap(self) -> float:
        """Another library's threads slow what runs next, which its own time does not show."""
        return 1.1 if self.kernel is not None and self.kernel.calls_library else 1


@cache
def reference_key(op: str) -> KernelKey:
    return KernelKey(op, "reference")
