"""A kernel is one way to compute an op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from kernelwise.core.errors import ArgumentTypeError
from kernelwise.core.keys import KernelKey
from kernelwise.core.plan import Plan
from kernelwise.core.problem import Problem


@dataclass(frozen=True)
class Unsupported:
    """A `supports` answer that is false, and says why."""

    reason: str

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Generator:
    """The function of a kernel that is generated: `plan(problem, threads, **params)`."""

    plan: Callable[..., Plan]

    def __call__(self, problem: Problem, threads: int, **params: Any) -> Plan:
        return self.plan(problem, threads, **params)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function under a key.

    `supports(problem)` says whether it can run a problem, and `cost(problem)` estimates its
    seconds on one thread.
    """

    key: KernelKey
    function: Any
    _: KW_ONLY
    supports: Callable[[Problem], object] | None = None
    cost: Callable[[Problem], float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.key, KernelKey):
            raise ArgumentTypeError(f"a kernel's key must be a KernelKey, not {self.key!r}")
        for name in ("function", "supports", "cost"):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "function"):
                raise ArgumentTypeError(f"{self.key}: {name} must be callable, not {value!r}")

    @property
    def generated(self) -> bool:
        return isinstance(self.function, Generator)

    def __repr__(self) -> str:
        return f"<Kernel {self.key}>"
