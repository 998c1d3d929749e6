"""Lists a problem's contenders: each kernel at each thread count, with a prediction or a reason."""

from __future__ import annotations

import math
from fnmatch import fnmatchcase
from functools import cache, lru_cache

from kernelwise.core.arrays.devices import HOST
from kernelwise.core.arrays.dtypes import dtype_name
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.settings import Settings
from kernelwise.core.system import hardware
from kernelwise.ops.definition import Op
from kernelwise.tuning import c_kernels, python_kernels
from kernelwise.tuning.store import machine_limits
from kernelwise.tuning.task import Contender, reference_key

# Handing work to spinning threads and collecting it, with a share of the cost of waking them.
_THREADING_SECONDS = 3e-6
_PER_THREAD_SECONDS = 2e-7
_LIBRARY_THREADS_FROM_SECONDS = 5e-5  # a library does less than this without waking its threads
# NumPy: a few calls, a pass for each operation, and one more to deliver the result.
_REFERENCE_SECONDS, _REFERENCE_PER_BYTE, _REFERENCE_PER_FLOP = 3e-5, 1 / 2e9, 2e-9


def _not_asked_for(key: KernelKey, settings: Settings) -> str | None:
    wanted = settings.kernel
    if wanted is None or key == wanted:
        return None
    if isinstance(wanted, str) and (fnmatchcase(key.variant, wanted) or key.identifier == wanted):
        return None
    return f"the kernel option asks for {wanted}"


def mismatch(op: Op, kernel: Kernel) -> str | None:
    """Why a user's function could never be called for this op."""
    if not hasattr(op, "signature"):
        return f"{op.name} takes only generated kernels"
    return (
        python_kernels.mismatch(op, kernel)
        if kernel.address is None
        else c_kernels.mismatch(kernel)
    )


def _uncallable(op: Op, kernel: Kernel, problem: Problem) -> str | None:
    if not problem.arrays:
        return "the call has no array"
    if reason := mismatch(op, kernel):
        return reason
    if internal := problem.options.keys() - op.signature.parameters.keys():
        return f"the planner has set `{min(internal)}`, which only built-in kernels take"
    if problem.output.dtype.hasobject and "out" in python_kernels.convention(op, kernel).taken:
        return "an output of Python objects cannot be handed to a kernel"
    if kernel.address is None:
        return python_kernels.ignored_argument(op, kernel, problem)
    return c_kernels.unfit(kernel, problem)


def rejection(op: Op, kernel: Kernel, problem: Problem) -> str | None:
    """Why the kernel may not run exactly this problem on this machine, or None if it may."""
    key = kernel.key
    if key.device != problem.device:
        return f"it runs on {key.device}, and the arrays are on {problem.device}"
    if key.layout is not None and key.layout != problem.layout:
        return f"it is for layout {key.layout}, and the call states {problem.layout or 'none'}"
    if key.dtypes is not None:
        for array in problem.arrays:
            if dtype_name(array.dtype) not in key.dtypes:
                return f"it takes {', '.join(key.dtypes)}, not {dtype_name(array.dtype)}"
    if kernel.requires and (
        reason := kernel.requires.unmet_by(
            hardware.host(), machine_limits.memory_bandwidth, problem.site.capability
        )
    ):
        return reason
    if kernel.is_generated:
        answer = kernel.supports is None or kernel.supports(problem)
    elif reason := _uncallable(op, kernel, problem):
        return reason
    else:
        try:
            answer = kernel.supports is None or bool(kernel.supports(problem))
        except Exception as error:
            return f"its `supports` raised {error!r}"
    return None if answer else getattr(answer, "reason", "its `supports` declined this problem")


def _estimate(kernel: Kernel, problem: Problem) -> float | None:
    if kernel.cost is None:
        return None
    seconds = float(kernel.cost(problem))
    if not seconds >= 0:
        raise ValueError(f"a cost of {seconds} seconds")
    return seconds


@cache
def thread_counts(limit: int) -> tuple[int, ...]:
    """One, the limit, and its half and quarter."""
    return tuple(sorted({1, *(max(1, limit >> halvings) for halvings in range(3))}))


def threaded_seconds(seconds: float, threads: int) -> float:
    return (
        seconds
        if threads == 1
        else seconds / threads + _THREADING_SECONDS + _PER_THREAD_SECONDS * threads
    )


def reference_seconds(op: Op, problem: Problem) -> float:
    work = op.work(problem)
    return _REFERENCE_SECONDS + work.bytes * _REFERENCE_PER_BYTE + work.flops * _REFERENCE_PER_FLOP


def _reference(op: Op, problem: Problem, settings: Settings) -> Contender:
    key = reference_key(op.name)
    rejected = (
        _not_asked_for(key, settings)
        if op.has_reference(problem)
        else "the op has no reference for this call"
    )
    if (
        op.builtin
        and problem.site is not HOST
        and settings.kernel not in (key, key.variant, str(key))
    ):
        rejected = rejected or "it would copy the arrays to the host, so it must be asked for"
    return Contender(
        key,
        None,
        1,
        reference_seconds(op, problem) if op.builtin and not rejected else None,
        rejected,
    )


def _at_each_thread_count(
    op: Op, kernel: Kernel, problem: Problem, settings: Settings
) -> list[Contender]:
    key = kernel.key
    if rejected := _not_asked_for(key, settings) or rejection(op, kernel, problem):
        return [Contender(key, kernel, rejected=rejected)]
    try:
        seconds = _estimate(kernel, problem)
    except Exception as error:
        if kernel.is_generated:
            raise
        return [Contender(key, kernel, rejected=f"its `cost` raised {error!r}")]
    if kernel.calls_library:
        wakes = settings.threads > 1 and (seconds or math.inf) >= _LIBRARY_THREADS_FROM_SECONDS
        lingers = kernel.function.lingers if wakes else 0
        return [Contender(key, kernel, settings.threads, seconds, None, lingers)]
    counts = thread_counts(
        problem.site.threads(settings.threads) if kernel.is_generated or kernel.address else 1
    )
    return [
        Contender(key, kernel, n, None if seconds is None else threaded_seconds(seconds, n))
        for n in counts
    ]


def in_play(kernel: Kernel, settings: Settings) -> bool:
    """Whether it could run any step of the graph that is being planned."""
    offloads = kernel.is_generated and kernel.function.offloads
    return kernel.key.device == settings.site.kind and (settings.offload or not offloads)


@lru_cache(maxsize=256)
def _worth_listing(kernels: tuple[Kernel, ...], device: str) -> list[Kernel]:
    """A user's kernel for another device is listed with that reason, and a built-in one is not."""
    return [kernel for kernel in kernels if kernel.key.device == device or not kernel.is_generated]


def contenders(op: Op, problem: Problem, settings: Settings) -> list[Contender]:
    kernels = _worth_listing(settings.registry.kernels_for(op.name), problem.device)
    found = [
        each for kernel in kernels for each in _at_each_thread_count(op, kernel, problem, settings)
    ]
    return [*found, _reference(op, problem, settings)]


def no_kernel_error(problem: Problem, field: list[Contender]) -> NoKernelError:
    reasons = dict.fromkeys(f"\n  {contender.key}: {contender.rejected}" for contender in field)
    return NoKernelError(f"{problem.op}: no kernel can run {problem}{''.join(reasons)}")
