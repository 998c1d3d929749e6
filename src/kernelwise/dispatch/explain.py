"""`explain` reports which kernels a call would use, and `tune` measures them first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any, NamedTuple

from kernelwise.core import settings
from kernelwise.core.errors import ArgumentTypeError
from kernelwise.core.settings import Settings
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.dispatch.calls.base import Function
from kernelwise.dispatch.calls.call_steps import CallStep, CallSteps
from kernelwise.dispatch.reports.report import Candidate as CandidateRow
from kernelwise.dispatch.reports.report import Report, Step, Timing, total
from kernelwise.ops.terms import NeedsNumPy
from kernelwise.tuning.select import candidates
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.task import Candidate, Task

ADAPTERS: list[Callable[[Any], Function | None]] = []
"""A front end whose callables are another library's objects adds a way to report on them."""


class _Call(NamedTuple):
    function: Function
    values: tuple[Any, ...] | None  # None if only NumPy can take them
    names: tuple[str, ...]

    @staticmethod
    def of(caller: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        if isinstance(getattr(function, "__func__", None), Function):  # a jit method
            function, args = function.__func__, (function.__self__, *args)
        if not isinstance(function, Function):
            function = next(filter(None, (adapt(function) for adapt in ADAPTERS)), function)
        if not isinstance(function, Function):
            raise ArgumentTypeError(
                f"{caller} takes an op, a jit function or a model, not {function!r}"
            )
        given, named = function.normalise_call(args, kwargs)
        values, names = (*given, *named.values()), tuple(named)
        if other := function.redirected(values, names):
            return _Call.of(caller, *other)
        return _Call(function, function.to_plain_arrays(values, names), names)


def _note(table: CandidateTable, candidate: Candidate) -> str | None:
    verdict, measurement = table.validation_result(candidate), table.measurement(candidate)
    op, problem, _ = table.task
    notes = []
    if verdict is not None:
        trusted = verdict.trusted
    else:
        first = next(c for c in table.all_candidates() if not c.rejected).kernel
        unchecked = first is not None and first is candidate.kernel and not first.check
        trusted = unchecked and not candidate.skips_validation and not op.has_reference(problem)
    if trusted:
        notes.append("trusted without a check: the op has no reference for this call")
    elif not table.is_validated(candidate):
        notes.append("serves only once it has passed validation")
    if measurement and measurement.work != table.work:
        notes.append(f"measured on {measurement.problem}")
    return "; ".join(notes) or None


def _candidate(table: CandidateTable, candidate: Candidate) -> CandidateRow:
    if candidate.rejected:
        return CandidateRow(candidate.key, candidate.threads, None, False, candidate.rejected)
    seconds, found = table.reported_time(candidate)
    score, unit = (found.score, found.unit) if found else (None, "s")
    measured, note = found is not None, _note(table, candidate)
    return CandidateRow(
        candidate.key, candidate.threads, seconds, measured, None, score, unit, note
    )


def _step(call_step: CallStep, table: CandidateTable) -> Step:
    op, problem, _ = call_step.task
    ranked = table.ranked()
    if not ranked:
        raise candidates.no_kernel_error(problem, table.all_candidates())
    rejected = {
        candidate.key: candidate for candidate in table.all_candidates() if candidate.rejected
    }
    listed = tuple(_candidate(table, candidate) for candidate in (*ranked, *rejected.values()))
    best = ranked[0]
    return Step(
        call_step.name,
        call_step.fused,
        problem,
        best.key,
        best.threads,
        call_step.layout,
        call_step.input_layouts,
        listed,
        op.work(problem).bytes,
        call_step.sources,
    )


def _totals(tables: Iterable[CandidateTable]) -> tuple[Timing, Timing]:
    """The total time by the best evidence, and by the cost model wherever that has a figure."""
    evidence, model = [], []
    for best in map(CandidateTable.best, tables):
        seconds, found = best.reported if best else (None, None)
        evidence.append(Timing(seconds, found is not None))
        model.append(Timing((best and best.least_predicted) or seconds, False))
    return total(evidence), total(model)


def _time_as_written(
    tasks: Sequence[Task], tables: Sequence[CandidateTable], current: Settings
) -> Timing:
    """The time that the call would take without layout planning.

    A prediction is not comparable with a measurement. So if this time was not measured, the planned
    time is scaled by the ratio that the cost model predicts between the two.
    """
    written, expected = _totals(CandidateTable(task, current) for task in tasks)
    planned, promised = _totals(tables)
    if written.measured or not (expected.seconds and promised.seconds and planned.seconds):
        return written
    return Timing(planned.seconds * expected.seconds / promised.seconds, False)


def _report(name: str, outline: CallSteps) -> Report:
    current = settings.current()
    tables = [CandidateTable(call_step.task, current) for call_step in outline.steps]
    steps = tuple(map(_step, outline.steps, tables))
    conversions = [
        step for step, call_step in zip(steps, outline.steps, strict=True) if call_step.converts
    ]
    written = None
    if outline.as_written and steps:
        written = _time_as_written(outline.as_written, tables, current)
    strategy = "frozen " * current.frozen + current.strategy
    return Report(name, steps, tuple(conversions), strategy, outline.notes, written)


@in_standard_float_mode
def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Say which kernels a call would run on, and why, without measuring or writing `out`."""
    call, outline = _Call.of("explain", function, args, kwargs), CallSteps(())
    name = getattr(function, "__name__", call.function.__name__)
    with suppress(NeedsNumPy):
        if call.values is not None:
            outline = call.function.outline(call.values, call.names)
            sizes = call.function.size_notes(call.values, call.names)
            outline = outline._replace(notes=(*outline.notes, *sizes))
    with settings.scoped(dict(outline.options)):
        return _report(name, outline)


@contextmanager
def _progress(name: str) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on a terminal. It is redrawn between measurements, not by a thread."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task(f"Tuning {escape(name)}", total=1)
        yield lambda done: bar.update(task, completed=done, refresh=True)


@in_standard_float_mode
def tune(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Measure a call's candidates now, within the `budget` option, and store the winners.

    It works on copies, and never writes `out`. It measures even when `frozen` is set.
    """
    deadline = perf_counter() + settings.current().budget
    call, outline = _Call.of("tune", function, args, kwargs), CallSteps(())
    name = getattr(function, "__name__", call.function.__name__)
    with _progress(name) as show, suppress(NeedsNumPy):
        if call.values is not None:
            outline = call.function.tune_call(call.values, call.names, deadline, show)
            call.function.discard_stored(call.values, call.names)
            call.function.keep_exact(call.values, call.names)
    with settings.scoped(dict(outline.options)):
        return _report(name, outline)
