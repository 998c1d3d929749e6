"""A kernel is one way to compute an op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from kernelwise.core.errors import ArgumentTypeError
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.kernels.requirements import Requires
from kernelwise.core.system import c_functions, digests
from kernelwise.core.system.locks import cached_property


@dataclass(frozen=True)
class Unsupported:
    """A false result of `supports` that carries the reason."""

    reason: str

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Generator:
    """The function of a built-in kernel: `plan(problem, threads, **params)`.

    `code` returns a digest of the source that generates the plans. `library` marks a kernel that
    calls another library, and so runs on that library's threads and not on a count that the tuner
    chooses. Those threads keep spinning for `spin_seconds` seconds, which slows whatever runs next.
    `offloads` marks a kernel that copies the host's arrays to another device and back.
    """

    plan: Callable[..., Plan]
    code: Callable[[], str]
    library: bool = False
    spin_seconds: float = 0
    offloads: bool = False

    def __call__(self, problem: Problem, threads: int, **params: Any) -> Plan:
        return self.plan(problem, threads, **params)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function that computes an op, with the key that it is registered under.

    `requires` is what it needs of the machine, `supports(problem)` says whether it can run a
    problem, and `cost(problem)` estimates its seconds on one thread. `check(result, *args)`
    validates it in place of a comparison with the op's reference.
    """

    key: KernelKey
    function: Any
    _: KW_ONLY
    requires: Requires | None = None
    supports: Callable[[Problem], object] | None = None
    cost: Callable[[Problem], float] | None = None
    check: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.key, KernelKey):
            raise ArgumentTypeError(f"a kernel's key must be a KernelKey, not {self.key!r}")
        if self.requires is not None and not isinstance(self.requires, Requires):
            raise ArgumentTypeError(
                f"{self.key}: requires must be a Requires, not {self.requires!r}"
            )
        for name in ("function", "supports", "cost", "check"):
            value = getattr(self, name)
            if (value is not None or name == "function") and not callable(value):
                raise ArgumentTypeError(f"{self.key}: {name} must be callable, not {value!r}")

    @cached_property
    def is_generated(self) -> bool:
        return isinstance(self.function, Generator)

    @cached_property
    def calls_library(self) -> bool:
        return self.is_generated and self.function.library

    @cached_property
    def address(self) -> int | None:
        """The function's address if it is written in C, or else None."""
        return c_functions.address_of(self.function)

    @cached_property
    def code(self) -> str:
        """A digest that changes when the kernel is edited, which invalidates its stored results."""
        if isinstance(self.function, Generator):
            return self.function.code()
        return digests.digest((self.function, self.check))

    def __repr__(self) -> str:
        return f"<Kernel {self.key}>"
