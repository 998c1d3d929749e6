"""`check_kernel` runs a kernel on many generated cases, the smallest first."""

from __future__ import annotations

import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from kernelwise.core import settings
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.devices import HOST, Device, device_of, on_host
from kernelwise.core.errors import ArgumentError, Error, KernelError
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.problem import UNKNOWN, Problem
from kernelwise.dispatch.calls.op_function import functions
from kernelwise.dispatch.interchange import foreign_arrays
from kernelwise.ops.catalogue import OPS
from kernelwise.ops.definition import NoReference, Op, shared_names
from kernelwise.ops.terms import NeedsNumPy, UndecodableDType
from kernelwise.testing import child_process, sample_calls
from kernelwise.testing.cases import TRANSPOSES, Arrangement, Case
from kernelwise.testing.child_process import Announce, Finding
from kernelwise.testing.guard_pages import Guarded, Placement
from kernelwise.testing.sample_calls import SampleCall
from kernelwise.tuning.measure import runners, validation
from kernelwise.tuning.measure.expected_results import ExpectedResult
from kernelwise.tuning.measure.runners import WrongResult, tuning_runs
from kernelwise.tuning.measure.tuning_arrays import OperandCopies, PaddedArray
from kernelwise.tuning.select import candidates, kernel_status
from kernelwise.tuning.task import Candidate, Task

_THREADS = 3  # an odd number, which splits few sizes evenly
_PROBES = 8  # at most this many cases are tried to see whether a kernel accepts a dtype
# Each is an arrangement, and whether the weight is a constant.
_PROBED = [(Arrangement.PLAIN, False), *((a, False) for a in TRANSPOSES), (Arrangement.PLAIN, True)]


class ConformanceError(KernelError, AssertionError):
    """A kernel failed `check_kernel`."""


class _Checker:
    """Generates the cases for one kernel, and compares its results with the reference's."""

    def __init__(self, op: Op, kernel: Kernel, calls: Sequence[SampleCall], site: Device) -> None:
        self._op, self._kernel, self._site = op, kernel, site
        self._calls = sorted(calls, key=lambda call: call.size)
        self._refusals: Counter[str] = Counter()
        self._ran = 0
        self._offered = self._dtypes()  # imports ml_dtypes once, and not in each child

    def _accepted_problem(self, case: Case) -> Problem | None:
        try:
            problem = case.problem(self._op)
        except (Error, UndecodableDType, NeedsNumPy) as error:
            self._refusals[f"the op refused it with {type(error).__name__}"] += 1
            return None
        if problem is None:
            return None
        problem.data_hints, problem.site = dict(settings.current().data_hints), self._site
        if not all(map(self._site.can_hold, problem.arrays)):
            return None
        return problem if self._accepts(problem) else None

    def _accepts(self, problem: Problem) -> bool:
        if reason := candidates.rejection(self._op, self._kernel, problem):
            self._refusals[reason] += 1
        return not reason

    def _dtypes(self) -> Sequence[np.dtype | None]:
        if self._calls and self._calls[0].example:
            return [None]
        if self._kernel.key.dtypes:
            return [dtypes.as_dtype(name) for name in self._kernel.key.dtypes]
        if not self._op.builtin:
            return [dtypes.float32, dtypes.float64]
        return list(dict.fromkeys([dtypes.float32, *dtypes.reals()]))

    def _accepted_dtypes(self) -> Sequence[np.dtype | None]:
        """The dtypes that the kernel accepts, judged on a few cases that it accepts in one."""
        for dtype in self._offered:
            cases = (
                Case(call, dtype, arrangement, Placement.START, constant=constant)
                for arrangement, constant in _PROBED
                for call in self._calls
            )
            if taken := [case for case in cases if self._accepted_problem(case)]:
                probes = taken[:: -(len(taken) // _PROBES + 1)]
                return [d for d in self._offered if any(self._accepts_as(c, d) for c in probes)]
        return self._offered

    def _accepts_as(self, case: Case, dtype: np.dtype | None) -> bool:
        return self._accepted_problem(case._replace(dtype=dtype)) is not None

    def _arrangements_and_dtypes(self) -> list[tuple[Arrangement, np.dtype | None]]:
        """A generated kernel is compiled for each pair, so it gets one dtype per arrangement."""
        if not self._kernel.is_generated:
            return list(product(Arrangement, self._offered))
        usable = self._accepted_dtypes()
        first = zlib.crc32(self._kernel.key.identifier.encode())
        turns = [(a, usable[(first + n) % len(usable)]) for n, a in enumerate(Arrangement)]
        return list(dict.fromkeys([(Arrangement.PLAIN, usable[0]), *turns]))

    def _cases(self) -> Iterator[Case]:
        kernel = self._kernel
        uses_pool = (kernel.is_generated and not kernel.calls_library) or kernel.address
        threads = _THREADS if uses_pool else 1
        for call, (arrangement, dtype) in product(self._calls, self._arrangements_and_dtypes()):
            yield Case(call, dtype, arrangement, Placement.END)
            if kernel.is_generated:
                yield Case(call, dtype, arrangement, Placement.END, threads, constant=True)
            yield Case(call, dtype, arrangement, Placement.START, threads, special=True)
            if arrangement is Arrangement.PLAIN:
                yield Case(call, dtype, arrangement, Placement.START, threads)
                yield Case(call, dtype, arrangement, Placement.UNALIGNED)

    def _run_case(self, case: Case, problem: Problem, announce: Announce) -> None:
        op, kernel = self._op, self._kernel
        values, expected = case.values(op, problem), None
        try:
            if op.has_reference(problem):
                expected = validation.run_reference(Task(op, problem), values)
        except NoReference:
            pass
        except Exception as error:
            self._refusals[f"the reference raised {type(error).__name__}"] += 1
            return
        threads = settings.current().threads if kernel.calls_library else case.threads
        candidate = Candidate(kernel.key, kernel, threads)
        fills = op.builtin or runners.needs_output(Task(op, problem), candidate)
        if problem.output is UNKNOWN:
            problem.output = case.output(problem.inputs[0] if expected is None else expected)
            if not self._accepts(problem):
                return
        task = Task(op, problem, allocates=not fills)
        answer = None if expected is None else ExpectedResult(task, values, expected)

        def fresh_run() -> tuple[OperandCopies, ExpectedResult | None]:
            allocate = partial(Guarded, case.placement) if self._site is HOST else PaddedArray
            copies = OperandCopies(task, values, fills, allocate)
            for index in case.aliases(problem):
                copies.inputs[index] = copies.inputs[0]
            return copies, answer

        announce(case.describe(problem))
        self._ran += 1
        runs = [fresh_run() for _ in range(1 if kernel.is_generated else 2)]
        validation.run_and_check(task, candidate, runs)

    def run(self, announce: Announce) -> str | None:
        """Run every case, and return the first fault or None."""
        with warnings.catch_warnings(action="ignore"), tuning_runs(self._op.name):
            for case in self._cases():
                try:
                    if problem := self._accepted_problem(case):
                        self._run_case(case, problem, announce)
                except WrongResult as fault:
                    return str(fault)
        if self._ran:
            return None
        reasons = "; ".join(reason for reason, _ in self._refusals.most_common(6))
        return (
            f"no case was eligible ({reasons or 'the op has no samples'}); "
            "give check_kernel the arguments of a call that the kernel takes"
        )


def _run_in_this_process(check: child_process.Check) -> Finding:
    """Like `child_process.run` without the fork, because a child cannot use its parent's GPU."""
    cases: list[str | None] = [None]
    fault = check(cases.append)
    return cases[-1], fault


def _site_of(kernel: Kernel, examples: Sequence[Any]) -> Device:
    """The device to check on. For a GPU kernel it is the example's GPU, or else the current one."""
    if kernel.key.device == HOST.kind:
        return HOST
    site = device_of(foreign_arrays.as_device_array("check_kernel", value) for value in examples)
    return foreign_arrays.current_gpu() if site is HOST else site


def _on_host(value: Any) -> Any:
    return on_host(foreign_arrays.as_device_array("check_kernel", value) or value)


def _kernels(given: Any) -> list[Kernel]:
    if isinstance(given, Kernel):
        return [given]
    registry = settings.current().registry
    if isinstance(given, KernelKey | str):
        found = list(filter(None, [registry.lookup(given)]))
    else:
        found = registry.filter(lambda kernel: kernel.function is given)
    if not found:
        raise ArgumentError(f"check_kernel: {given!r} is not a kernel in {registry!r}")
    return found


def _op_of(kernel: Kernel) -> Op:
    name = kernel.key.op
    if name not in OPS and name not in functions():
        raise ArgumentError(f"check_kernel: {kernel.key} is for {name}, and there is no such op")
    # A user's op may share its name with a built-in one.
    built_in = name in OPS and (kernel.is_generated or name not in shared_names)
    return OPS[name] if built_in else functions()[name].op


def check_kernel(kernel: Any, /, *example_args: Any, **example_kwargs: Any) -> None:
    """Compare a kernel with its op's reference on many sizes, strides, values and thread counts.

    `kernel` is a `Kernel`, its key or identifier, or a registered function, which stands for all
    its candidates. The other arguments are an example of a call, whose extents are then varied;
    without one, a built-in op supplies the calls and a user's op has them guessed. Arrays are
    placed next to unreadable pages, and the kernel runs in a child process. A GPU kernel runs in
    this process, on arrays with checked margins, of the example's library or else CuPy.

    Raises an error that is a `KernelError` and an `AssertionError`, with the smallest case that was
    wrong, crashed or hung. Each candidate that fails serves no more calls in this process. It also
    raises if the kernel accepted none of the cases.
    """
    failures = []
    for each in _kernels(kernel):
        op, site = _op_of(each), _site_of(each, [*example_args, *example_kwargs.values()])
        if example_args or example_kwargs:
            named = {name: _on_host(value) for name, value in example_kwargs.items()}
            calls = sample_calls.from_example(op, [*map(_on_host, example_args)], named)
        else:
            calls = sample_calls.from_samples(op) if op.builtin else sample_calls.from_guesses(op)
        offloads = each.is_generated and each.function.offloads
        checker = _Checker(op, each, list(calls), site)
        run = child_process.run if site is HOST and not offloads else _run_in_this_process
        case, fault = run(checker.run)
        if fault and case:
            kernel_status.withdraw(each, f"it failed check_kernel: {fault}, on {case}")
        if fault:
            failures.append(f"{each.key}: {fault}" + (f"\n  on {case}" if case else ""))
    if failures:
        raise ConformanceError(failures[0])
