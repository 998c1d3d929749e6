"""Prepares the chosen kernel to run: adds counters, error handling, profiling and validation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays.devices import on_host
from kernelwise.core.errors import Error, KernelError
from kernelwise.core.kernels.plan import Plan, python_plan
from kernelwise.core.kernels.problem import UNKNOWN
from kernelwise.core.settings import Settings
from kernelwise.dispatch.reports import profiler, statistics
from kernelwise.ops.definition import NoReference
from kernelwise.tuning.measure import runners, validation
from kernelwise.tuning.measure.answers import Answer
from kernelwise.tuning.measure.runners import Runner, WrongResult
from kernelwise.tuning.measure.trials import Trial
from kernelwise.tuning.select import strategies
from kernelwise.tuning.select.contest import Contest
from kernelwise.tuning.store import record_files
from kernelwise.tuning.task import Contender, Task


class Service(NamedTuple):
    """The kernel chosen for a task, ready to run. Exactly one of `plan` and `run` is set."""

    task: Task
    contender: Contender
    tally: tuple[np.ndarray, int]
    plan: Plan | None = None
    run: Runner | None = None

    def as_runner(self) -> Runner:
        op, problem, allocates = self.task
        return self.run or self.plan.program(problem, allocates, op.scalar_results)  # type: ignore[union-attr]

    def as_plan(self) -> Plan:
        return python_plan(self.task.problem, self.run) if self.run else self.plan  # type: ignore[return-value]


def _ban_kernel(task: Task, settings: Settings, contender: Contender, what: str) -> KernelError:
    """Count the failure, stop using the kernel for this problem, and return the error to raise."""
    statistics.count_failure(task.op.name, contender.key.identifier)
    Contest(task, settings).ban(contender, f"in an earlier call, {what}")
    return KernelError(
        f"{task.op.name}: the kernel {contender.key} failed on {task.problem}: {what}"
    )


def _with_failure_handling(
    run: Runner, task: Task, settings: Settings, contender: Contender
) -> Runner:
    def guarded(*operands: Any) -> Any:
        try:
            return run(*operands)
        except MemoryError:
            raise
        except Exception as error:
            if contender.kernel is not None:
                what = str(error) if isinstance(error, WrongResult) else f"it raised {error!r}"
                raise _ban_kernel(task, settings, contender, what) from error
            # The reference defines the op, so its errors go to the caller. If it cannot run this
            # call, another kernel is chosen below.
            if not isinstance(error, NoReference):
                statistics.count_failure(task.op.name, contender.key.identifier)
                if isinstance(error, WrongResult):
                    raise KernelError(
                        f"{task.op.name}: its result's shape and dtype must not depend on "
                        f"the values: {error}"
                    ) from None
                raise
        record_files.reconsider()
        return serve(task, settings, operands[: len(task.problem.inputs)]).as_runner()(*operands)

    return guarded


def _with_validation(run: Runner, task: Task, settings: Settings, contender: Contender) -> Runner:
    """Wraps `run` to compare the result of every real call with the reference's."""

    def checked(*operands: Any) -> Any:
        values = runners.as_given(task, operands)[: len(task.problem.inputs)]
        before = Trial(task, [*map(on_host, values)], with_output=False)
        expected = None
        with suppress(NoReference):
            if task.op.has_reference(task.problem):
                expected = validation.by_reference(task, before.inputs)
        answer = None if expected is None else Answer(task, before.inputs, expected)
        result = run(*operands)
        before.originals = [*map(on_host, values)]
        try:
            if (changed := before.changed_input()) is not None:
                raise WrongResult(f"it changed its input `{task.problem.names[changed]}`")
            validation.judge(
                task, contender, before.inputs, runners.result_on_host(task, result), answer
            )
        except WrongResult as fault:
            raise _ban_kernel(task, settings, contender, str(fault)) from None
        return result

    return checked


def _counting_failures(plan: Plan, task: Task, contender: Contender) -> Plan:
    """Counts the errors that native code reports, such as a negative power of an integer."""

    def counted(failure: Callable[[], Exception]) -> Exception:
        statistics.count_failure(task.op.name, contender.key.identifier)
        return failure()

    launches = [
        launch._replace(failure=partial(counted, launch.failure)) if launch.failure else launch
        for launch in plan.launches
    ]
    return plan._replace(launches=tuple(launches))


def _counting_elements(run: Runner, totals: np.ndarray) -> Runner:
    def counted(*operands: Any) -> Any:
        result = run(*operands)
        totals[statistics.ELEMENTS] += prod(getattr(result, "shape", ()))
        return result

    return counted


def serve(
    task: Task,
    settings: Settings,
    values: Sequence[Any] | None,
    name: str | None = None,
    deadline: float | None = None,
) -> Service:
    """Choose a kernel and prepare it. `name` labels the step in profiles, in place of its op."""
    op, problem, _ = task
    contender = strategies.choose(task, settings, values, deadline)
    try:
        plan = runners.native_plan(task, contender)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise _ban_kernel(task, settings, contender, f"generating it raised {error!r}") from error
    if plan and any(launch.failure for launch in plan.launches):
        plan = _counting_failures(plan, task, contender)
    threaded = bool(contender.lingers or (plan and plan.threaded))
    totals = statistics.tally(op.name, contender.key.identifier, threaded, contender.compiles)
    service = Service(task, contender, (totals, problem.output.size), plan)
    if plan is None:
        run = _with_failure_handling(
            runners.python_runner(task, contender), task, settings, contender
        )
        if problem.output is UNKNOWN:
            run = _counting_elements(run, totals)
        service = service._replace(run=run)
    if settings.profiling:
        run = profiler.profiled(service.as_runner(), name or op.name, task, contender)
        service = service._replace(plan=None, run=run)
    if settings.validate and contender.kernel is not None:
        run = _with_validation(service.as_runner(), task, settings, contender)
        service = service._replace(plan=None, run=run)
    return service
