"""`explain` and `tune`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any

from kernelwise.core import settings
from kernelwise.core.errors import ArgumentTypeError
from kernelwise.core.settings import Settings
from kernelwise.dispatch import calls
from kernelwise.dispatch.calls import Stage
from kernelwise.dispatch.reports import Candidate, Report, Step
from kernelwise.ops.terms import Uncovered
from kernelwise.tuning import candidates, strategies
from kernelwise.tuning.contest import Contest
from kernelwise.tuning.task import Contender


def _stages(
    caller: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Stage]:
    if isinstance(getattr(function, "__func__", None), calls.Function):  # a jit method
        function, args = function.__func__, (function.__self__, *args)
    if not isinstance(function, calls.Function):
        raise ArgumentTypeError(f"{caller} takes an op or a jit function, not {function!r}")
    values = function._converted((*args, *kwargs.values()), tuple(kwargs))
    with suppress(Uncovered):
        if values is not None:
            return function._stages(values, tuple(kwargs))
    return []


def _note(contest: Contest, contender: Contender) -> str | None:
    verdict, measurement = contest.verdict(contender), contest.measurement(contender)
    op, problem, _ = contest.task
    notes = []
    if verdict is not None:
        trusted = verdict.trusted
    else:
        first = next(c for c in contest.field() if not c.rejected).kernel
        unchecked = first is not None and first is contender.kernel and not first.check
        trusted = unchecked and not contender.trusted and not op.has_reference(problem)
    if trusted:
        notes.append("trusted without a check: the op has no reference for this dtype")
    elif not contest.cleared(contender):
        notes.append("serves only once it has passed validation")
    if measurement and measurement.work != contest.work:
        notes.append(f"measured on {measurement.problem}")
    return "; ".join(notes) or None


def _candidate(contest: Contest, contender: Contender) -> Candidate:
    if contender.rejected:
        return Candidate(contender.key, contender.threads, None, False, contender.rejected)
    seconds, found = contest.figure(contender)
    score, unit = (found.score, found.unit) if found else (None, "s")
    return Candidate(
        contender.key,
        contender.threads,
        seconds,
        found is not None,
        None,
        score,
        unit,
        _note(contest, contender),
    )


def _step(stage: Stage, current: Settings) -> Step:
    contest, (op, problem, _) = Contest(stage.task, current), stage.task
    ranked = contest.ranked()
    if not ranked:
        raise candidates.no_kernel_error(problem, contest.field())
    rejected = {contender.key: contender for contender in contest.field() if contender.rejected}
    listed = tuple(_candidate(contest, contender) for contender in (*ranked, *rejected.values()))
    best = ranked[0]
    return Step(
        stage.name,
        stage.fused,
        problem,
        best.key,
        best.threads,
        stage.layout,
        stage.input_layouts,
        listed,
        op.work(problem).bytes,
    )


def _report(function: Any, stages: list[Stage]) -> Report:
    current = settings.current()
    steps = tuple(_step(stage, current) for stage in stages)
    conversions = tuple(step for step, stage in zip(steps, stages, strict=True) if stage.converts)
    return Report(
        function.__name__, steps, conversions, "frozen " * current.frozen + current.strategy
    )


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Say which kernels a call would run on, and why. It measures nothing and leaves `out`."""
    return _report(function, _stages("explain", function, args, kwargs))


@contextmanager
def _progress(name: str) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal. It is drawn between measurements, never by a thread of its own."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task(f"Tuning {escape(name)}", total=1)
        yield lambda done: bar.update(task, completed=done, refresh=True)


def tune(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Measure a call's candidates now, within the `budget` option, and store the winners.

    It works on copies, and never writes `out`. It measures even when `frozen` is set.
    """
    current = settings.current()
    deadline = perf_counter() + current.budget
    stages = _stages("tune", function, args, kwargs)
    with _progress(function.__name__) as show:
        strategies.tune_all(
            [(stage.task, stage.values) for stage in stages], current, deadline, show
        )
    return _report(function, stages)
