"""Lists a problem's candidates: each kernel at each thread count, with its cost or rejection."""

import math
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from itertools import chain

from kernelwise.backends.cpu.common.machine_model import machine
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.arrays.dtypes import dtype_name
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.settings import Settings
from kernelwise.core.system import hardware
from kernelwise.ops.definition import Op
from kernelwise.tuning.measure import c_kernels, python_kernels
from kernelwise.tuning.measure.machine_limits import inform_costs, memory_bandwidth
from kernelwise.tuning.task import Candidate, reference_key

_LIBRARY_THREADS_FROM_SECONDS = 5e-5  # shorter work does not wake a library's threads
# A NumPy reference makes a few calls, a pass for each operation, and one to deliver the result.
_REFERENCE_SECONDS, _REFERENCE_PER_BYTE, _REFERENCE_PER_FLOP = 3e-5, 1 / 2e9, 2e-9


def _excluded_by_option(key: KernelKey, settings: Settings) -> str | None:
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
    if kernel.address is None:
        return python_kernels.mismatch(op, kernel)
    return c_kernels.mismatch(kernel)


def _uncallable(op: Op, kernel: Kernel, problem: Problem) -> str | None:
    if not problem.arrays:
        return "the call has no array"
    if problem.later_outputs:
        return "the op has several results, which only built-in kernels give"
    if reason := mismatch(op, kernel):
        return reason
    if internal := problem.options.keys() - op.signature.parameters.keys():
        return f"the planner has set `{min(internal)}`, which only built-in kernels take"
    if problem.output.dtype.hasobject and "out" in python_kernels.convention(op, kernel).taken:
        return "an output of Python objects cannot be handed to a kernel"
    if kernel.address is None:
        return python_kernels.ignored_argument(op, kernel, problem)
    return c_kernels.rejection(kernel, problem)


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
            hardware.host(), memory_bandwidth, problem.site.capability
        )
    ):
        return reason
    if kernel.is_generated:
        supported = kernel.supports is None or kernel.supports(problem)
    elif reason := _uncallable(op, kernel, problem):
        return reason
    else:
        try:
            supported = kernel.supports is None or bool(kernel.supports(problem))
        except Exception as error:
            return f"its `supports` raised {error!r}"
    declined = "its `supports` declined this problem"
    return None if supported else getattr(supported, "reason", declined)


def _estimate(kernel: Kernel, problem: Problem) -> float | None:
    if kernel.cost is None:
        return None
    seconds = float(kernel.cost(problem))
    if not seconds >= 0:
        raise ValueError(f"a cost of {seconds} seconds")
    return seconds


@cache
def thread_counts(limit: int) -> tuple[int, ...]:
    """The powers of two, and quarters of the limit. With SMT, its half is one for each core."""
    powers = (1 << n for n in range(limit.bit_length()))
    quarters = (limit * n // 4 for n in ((1, 2, 3, 4) if limit >= 8 else (1, 2, 4)))
    return tuple(sorted({*powers, *quarters} - {0}))


def reference_seconds(op: Op, problem: Problem) -> float:
    work = op.work(problem)
    return _REFERENCE_SECONDS + work.bytes * _REFERENCE_PER_BYTE + work.flops * _REFERENCE_PER_FLOP


def _reference(op: Op, problem: Problem, settings: Settings) -> Candidate:
    key = reference_key(op.name)
    rejected = _excluded_by_option(key, settings)
    if not op.has_reference(problem):
        rejected = "the op has no reference for this call"
    forced = settings.kernel in (key, key.variant, str(key))
    if op.builtin and problem.site is not HOST and not forced:
        rejected = rejected or "it would copy the arrays to the host, so it must be asked for"
    if problem.later_outputs and problem.site is not HOST:
        rejected = "a reference with several results runs only on host arrays"
    seconds = reference_seconds(op, problem) if op.builtin and not rejected else None
    return Candidate(key, None, 1, seconds, rejected)


def _at_each_thread_count(
    op: Op, kernel: Kernel, problem: Problem, settings: Settings, moved: float
) -> list[Candidate]:
    key = kernel.key
    if rejected := _excluded_by_option(key, settings) or rejection(op, kernel, problem):
        return [Candidate(key, kernel, rejected=rejected)]
    try:
        seconds = _estimate(kernel, problem)
    except Exception as error:
        if kernel.is_generated:
            raise
        return [Candidate(key, kernel, rejected=f"its `cost` raised {error!r}")]
    if kernel.calls_library and problem.flushes and settings.kernel is None:
        return [Candidate(key, kernel, rejected="its threads would not flush subnormals")]
    if kernel.calls_library:
        wakes = settings.threads > 1 and (seconds or math.inf) >= _LIBRARY_THREADS_FROM_SECONDS
        spin_seconds = kernel.function.spin_seconds if wakes else 0
        return [Candidate(key, kernel, settings.threads, seconds, None, spin_seconds)]
    is_native = kernel.is_generated or kernel.address
    limit, model = problem.site.threads(settings.threads) if is_native else 1, machine(settings)
    return [
        Candidate(key, kernel, n, seconds and model.threaded_seconds(seconds, moved, n))
        for n in thread_counts(limit)
    ]


def usable_in_graph(kernel: Kernel, settings: Settings) -> bool:
    """Whether the kernel could run any step of the graph that is being planned."""
    offloads = kernel.is_generated and kernel.function.offloads
    return kernel.key.device == settings.site.kind and (settings.offload or not offloads)


@lru_cache(maxsize=256)
def _worth_listing(kernels: tuple[Kernel, ...], device: str) -> list[Kernel]:
    """A user's kernel for another device is listed with that reason, and a built-in one is not."""
    return [kernel for kernel in kernels if kernel.key.device == device or not kernel.is_generated]


def list_candidates(op: Op, problem: Problem, settings: Settings) -> list[Candidate]:
    kernels = _worth_listing(op.kernels(settings.registry), problem.device)
    work = op.work(problem)
    if problem.site is HOST:
        inform_costs(work, settings)
    found = (_at_each_thread_count(op, each, problem, settings, work.bytes) for each in kernels)
    return [*chain.from_iterable(found), _reference(op, problem, settings)]


def no_kernel_error(problem: Problem, listed: list[Candidate]) -> NoKernelError:
    reasons = dict.fromkeys(f"\n  {candidate.key}: {candidate.rejected}" for candidate in listed)
    return NoKernelError(f"{problem.op}: no kernel can run {problem}{''.join(reasons)}")
