"""Prepares the chosen kernel to run: adds counters, error handling, profiling and validation."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays.devices import HOST, device_of, on_host
from kernelwise.core.errors import Error, KernelError, UnforeseenResult
from kernelwise.core.kernels.plan import Plan, python_plan
from kernelwise.core.kernels.problem import UNKNOWN
from kernelwise.core.settings import Settings
from kernelwise.dispatch.reports import profiler
from kernelwise.ops.definition import NoReference
from kernelwise.runtime import counters
from kernelwise.tuning.measure import runners, validation
from kernelwise.tuning.measure.expected_results import ExpectedResult
from kernelwise.tuning.measure.runners import Runner, WrongResult
from kernelwise.tuning.measure.tuning_arrays import OperandCopies
from kernelwise.tuning.select import adaptive, strategies
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.store import record_files
from kernelwise.tuning.task import Candidate, Task


class PreparedKernel(NamedTuple):
    """The kernel chosen for a task, ready to run. Exactly one of `plan` and `run` is set."""

    task: Task
    candidate: Candidate
    tally: tuple[np.ndarray, int]
    plan: Plan | None = None
    run: Runner | None = None

    def as_runner(self) -> Runner:
        op, problem, allocates = self.task
        return self.run or self.plan.program(problem, allocates, op.scalar_results)  # type: ignore[union-attr]

    def as_plan(self) -> Plan:
        return python_plan(self.task.problem, self.run) if self.run else self.plan  # type: ignore[return-value]


def _ban_kernel(task: Task, settings: Settings, candidate: Candidate, what: str) -> KernelError:
    """Count the failure, stop using the kernel for this problem, and return the error to raise."""
    counters.count_failure(task.op.name, candidate.key.identifier)
    CandidateTable(task, settings).ban(candidate, f"in an earlier call, {what}")
    return KernelError(
        f"{task.op.name}: the kernel {candidate.key} failed on {task.problem}: {what}"
    )


def _with_failure_handling(
    run: Runner, task: Task, settings: Settings, candidate: Candidate
) -> Runner:
    def guarded(*operands: Any) -> Any:
        try:
            return run(*operands)
        except MemoryError:
            raise
        except Exception as error:
            if candidate.kernel is not None:
                what = str(error) if isinstance(error, WrongResult) else f"it raised {error!r}"
                raise _ban_kernel(task, settings, candidate, what) from error
            # The reference defines the op, so its errors go to the caller. If it cannot run this
            # call, another kernel is chosen below.
            if not isinstance(error, NoReference):
                counters.count_failure(task.op.name, candidate.key.identifier)
                if isinstance(error, WrongResult):
                    raise UnforeseenResult(
                        f"{task.op.name}: its result's shape and dtype must not depend on "
                        f"the values: {error}"
                    ) from None
                raise
        record_files.invalidate_choices()
        return prepare_kernel(task, settings, operands[: len(task.problem.inputs)]).as_runner()(
            *operands
        )

    return guarded


def _with_validation(run: Runner, task: Task, settings: Settings, candidate: Candidate) -> Runner:
    """Wraps `run` to compare the result of every real call with the reference's."""

    def checked(*operands: Any) -> Any:
        values = runners.unwrap_floats(task, operands)[: len(task.problem.inputs)]
        before = OperandCopies(task, [*map(on_host, values)], with_output=False)
        expected = None
        with suppress(NoReference):
            if task.op.has_reference(task.problem):
                expected = validation.run_reference(task, before.inputs)
        answer = None if expected is None else ExpectedResult(task, before.inputs, expected)
        result = run(*operands)
        before.originals = [*map(on_host, values)]
        try:
            if (changed := before.changed_input()) is not None:
                raise WrongResult(f"it changed its input `{task.problem.names[changed]}`")
            validation.check_result(
                task, candidate, before.inputs, runners.result_on_host(task, result), answer
            )
        except WrongResult as fault:
            raise _ban_kernel(task, settings, candidate, str(fault)) from None
        return result

    return checked


def counting_failures(plan: Plan, task: Task, candidate: Candidate) -> Plan:
    """Counts the errors that native code reports, such as a negative power of an integer."""
    failure = partial(counters.launch_failure, task.op.name, candidate.key.identifier)
    launches = [
        launch._replace(failure=partial(failure, str(launch.failure())))
        if launch.failure
        else launch
        for launch in plan.launches
    ]
    return plan._replace(launches=tuple(launches))


def _counting_elements(run: Runner, totals: np.ndarray) -> Runner:
    def counted(*operands: Any) -> Any:
        result = run(*operands)
        totals[counters.ELEMENTS] += prod(getattr(result, "shape", ()))
        return result

    return counted


def prepare_kernel(
    task: Task,
    settings: Settings,
    values: Sequence[Any] | None,
    name: str | None = None,
    deadline: float | None = None,
) -> PreparedKernel:
    """Choose a kernel and prepare it. `name` labels the step in profiles, in place of its op."""
    op, problem, _ = task
    candidate = strategies.choose(task, settings, values, deadline)
    try:
        plan = runners.native_plan(task, candidate)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise _ban_kernel(task, settings, candidate, f"generating it raised {error!r}") from error
    if plan and any(launch.failure for launch in plan.launches):
        plan = counting_failures(plan, task, candidate)
    threaded = bool(candidate.spin_seconds or (plan and plan.threaded))
    totals = counters.tally(op.name, candidate.key.identifier, threaded, candidate.compiles)
    prepared = PreparedKernel(task, candidate, (totals, problem.output.size), plan)
    if plan is None:
        run = _with_failure_handling(
            runners.python_runner(task, candidate), task, settings, candidate
        )
        if problem.output is UNKNOWN:
            run = _counting_elements(run, totals)
        prepared = prepared._replace(run=run)
    if settings.profiling:
        run = profiler.profiled(prepared.as_runner(), name or op.name, task, candidate)
        prepared = prepared._replace(plan=None, run=run)
    if settings.validate and candidate.kernel is not None:
        run = _with_validation(prepared.as_runner(), task, settings, candidate)
        prepared = prepared._replace(plan=None, run=run)
    return prepared


def cache_entry(
    target: Runner,
    values: Sequence[Any],
    picks: tuple[int, ...],
    kernels: Sequence[PreparedKernel],
    current: Settings,
    eager: bool,
) -> _kwnative.Entry:
    """The call cache's entry for `target`, supervised by adaptive tuning if the settings allow.

    `picks` are the positions of the `values` that `target` takes. `eager` is False for a graph.
    """
    alignments: tuple[int, ...] = ()
    if any(prepared.task.op.has_user_kernels(current.registry) for prepared in kernels):
        # A user's `supports` may depend on the alignment, so the entry matches only this one.
        alignments = tuple(
            _kwnative.alignment(values[at]) if isinstance(values[at], np.ndarray) else 0
            for at in picks
        )
    tallies = tuple([prepared.tally for prepared in kernels])
    if (
        not strategies.is_adaptive(current)
        or current.validate
        or current.profiling
        or not current.budget
        or device_of(values) is not HOST  # timing a rival would wait for the caller's stream
    ):
        return _kwnative.Entry(target, picks, alignments, tallies, None, 0)
    adaptive_tuner = adaptive.AdaptiveTuner([prepared[:2] for prepared in kernels], current, eager)
    review_after = adaptive.FIRST_REVIEW_SECONDS * len(kernels)
    return _kwnative.Entry(target, picks, alignments, tallies, adaptive_tuner, review_after)
