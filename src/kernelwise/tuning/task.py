"""A task, for which a kernel is chosen, and a candidate, which could run it."""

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
    allocates: bool = False  # whether it allocates its output, or gets it as the last operand


class Candidate(NamedTuple):
    """A kernel at a thread count. `kernel` is None for the op's reference."""

    key: KernelKey
    kernel: Kernel | None
    threads: int = 1
    predicted: float | None = None
    rejected: str | None = None  # why it may not run
    spin_seconds: float = 0  # seconds for which another library's threads spin after it has run

    @property
    def name(self) -> tuple[str, int]:
        """Its key in tuning records."""
        return self.key.identifier, self.threads

    @property
    def skips_validation(self) -> bool:
        """The reference and the built-in kernels need no validation on the user's machine."""
        return self.kernel is None or self.kernel.is_generated

    @property
    def compiles(self) -> bool:
        """Whether it is vector code that kernelwise generates, as opposed to a library call."""
        kernel = self.kernel
        return kernel is not None and kernel.is_generated and not kernel.calls_library

    @property
    def offloads(self) -> bool:
        """Whether it takes host arrays to a GPU. No model knows that cost, so it must be timed."""
        kernel = self.kernel
        return kernel is not None and kernel.is_generated and kernel.function.offloads

    @property
    def handicap(self) -> float:
        """A factor on its time, because a library's spinning threads slow whatever runs next."""
        return 1.1 if self.kernel is not None and self.kernel.calls_library else 1


@cache
def reference_key(op: str) -> KernelKey:
    return KernelKey(op, "reference")
