"""Lists a problem's candidates: each kernel at each thread count, with a prediction or a reason."""

from __future__ import annotations

from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from kernelwise.core.dtypes import dtype_name
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernel import Kernel
from kernelwise.core.keys import KernelKey
from kernelwise.core.problem import Problem
from kernelwise.core.settings import Settings
from kernelwise.ops.definition import Op

# Handing work to spinning threads and collecting it, with a share of the cost of waking them.
_THREADING_SECONDS = 3e-6
_PER_THREAD_SECONDS = 2e-7
# NumPy: a few calls, a pass for each operation, and one more to deliver the result.
_REFERENCE_SECONDS, _REFERENCE_PER_BYTE, _REFERENCE_PER_FLOP = 3e-5, 1 / 2e9, 2e-9


class Contender(NamedTuple):
    """A kernel at a thread count. `kernel` is None for the op's reference."""

    key: KernelKey
    kernel: Kernel | None
    threads: int = 1
    predicted: float | None = None
    rejected: str | None = None


@cache
def reference_key(op: str) -> KernelKey:
    return KernelKey(op, "reference")


def _not_asked_for(key: KernelKey, settings: Settings) -> str | None:
    wanted = settings.kernel
    if wanted is None or (
        fnmatchcase(key.variant, wanted) if isinstance(wanted, str) else key == wanted
    ):
        return None
    return f"the kernel option asks for {wanted}"


def rejection(kernel: Kernel, problem: Problem) -> str | None:
    """Why the kernel may not run exactly this problem, or None if it may."""
    key = kernel.key
    if key.device != problem.device:
        return f"it runs on {key.device}, and the arrays are on {problem.device}"
    if key.layout is not None and key.layout != problem.layout:
        return f"it is for layout {key.layout}, not {problem.layout}"
    if key.dtypes is not None:
        for array in problem.arrays:
            if dtype_name(array.dtype) not in key.dtypes:
                return f"it takes {', '.join(key.dtypes)}, not {dtype_name(array.dtype)}"
    if kernel.supports is None or (answer := kernel.supports(problem)):
        return None
    return getattr(answer, "reason", "its `supports` declined")


def thread_counts(limit: int) -> list[int]:
    """One, the limit, and the halves in between."""
    return sorted({max(1, limit >> halvings) for halvings in (0, 1, 2, limit)})


def _threaded(seconds: float, threads: int) -> float:
    return (
        seconds
        if threads == 1
        else seconds / threads + _THREADING_SECONDS + _PER_THREAD_SECONDS * threads
    )


def _reference(op: Op, problem: Problem, settings: Settings) -> Contender:
    key, work = reference_key(op.name), op.work(problem)
    seconds = (
        _REFERENCE_SECONDS + work.bytes * _REFERENCE_PER_BYTE + work.flops * _REFERENCE_PER_FLOP
    )
    rejected = _not_asked_for(key, settings)
    if not op.has_reference(problem):
        rejected = "the op has no reference for this dtype"
    return Contender(key, None, 1, None if rejected else seconds, rejected)


def contenders(op: Op, problem: Problem, settings: Settings) -> list[Contender]:
    found = []
    for kernel in settings.registry._for_op(op.name):
        key = kernel.key
        if rejected := _not_asked_for(key, settings) or rejection(kernel, problem):
            found.append(Contender(key, kernel, rejected=rejected))
            continue
        seconds = kernel.cost(problem) if kernel.cost else None
        for threads in thread_counts(settings.threads if kernel.generated else 1):
            found.append(Contender(key, kernel, threads, seconds and _threaded(seconds, threads)))
    return [*found, _reference(op, problem, settings)]


def no_kernel_error(problem: Problem, field: list[Contender]) -> NoKernelError:
    reasons = dict.fromkeys(f"\n  {contender.key}: {contender.rejected}" for contender in field)
    return NoKernelError(f"{problem.op}: no kernel can run {problem}{''.join(reasons)}")
