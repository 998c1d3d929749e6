"""How a generated CPU kernel is declared: one decorated function that makes its plans."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

from kernelwise.codegen.targets import Target, host_target
from kernelwise.core.kernels.kernel import Generator, Kernel, Unsupported
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.system import digests

KERNELS: list[Kernel] = []

Planner = TypeVar("Planner", bound=Callable[..., Plan])


def target() -> Target:
    """The host's target. There is one, because `supports` refuses every problem otherwise."""
    found = host_target()
    assert found is not None
    return found


def _supported_on_host(
    supports: Callable[..., object], params: Mapping[str, Any], problem: Problem
) -> object:
    if host_target() is None:
        return Unsupported("this CPU has none of AVX-512, AVX2, SSE4.2 and NEON")
    return supports(problem, **params)


@cache
def _source_digest(module: str) -> str:
    """Digest only this kernel's sources, so that an upgrade keeps other kernels' measurements."""
    return digests.digest(
        (
            digests.of_sources(
                module, ("kernelwise.backends", "kernelwise.codegen", "kernelwise.runtime")
            ),
            target().name,
        )
    )


def cpu_kernel(
    ops: Sequence[str],
    *,
    supports: Callable[..., object],
    cost: Callable[..., float],
    spin_seconds: float = 0,
    candidates: Sequence[Mapping[str, Any]] = ({},),
) -> Callable[[Planner], Planner]:
    """Declare `plan(problem, threads, **params)` under its name, once per set of params.

    `supports` and `cost` are given the problem and the same params. A kernel that calls a library
    gives `spin_seconds`: the seconds for which the library's threads spin after a call.
    """

    def declare(plan: Planner) -> Planner:
        generator = Generator(
            plan, partial(_source_digest, plan.__module__), bool(spin_seconds), spin_seconds
        )
        for params in candidates:
            accepts, seconds = (
                partial(_supported_on_host, supports, params),
                partial(cost, **params),
            )
            key = KernelKey(ops[0], plan.__name__, params=params)
            for op in ops:
                KERNELS.append(Kernel(key.with_op(op), generator, supports=accepts, cost=seconds))
        return plan

    return declare


def supports_dtypes(problem: Problem) -> object:
    """A `supports` function that accepts the dtypes that the kernel language can compute with."""
    if problem.detail is None:
        return Unsupported("a registered dtype needs a kernel of its own for this op")
    complex_ = any(operand.dtype.kind == "c" for operand in (*problem.inputs, problem.output))
    return not complex_ or Unsupported("complex numbers are left to NumPy")
