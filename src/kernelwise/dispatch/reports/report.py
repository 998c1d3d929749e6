"""The report that `explain` and `tune` return: each step's kernel, and every candidate's time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.problem import Problem
from kernelwise.dispatch.reports import diagrams
from kernelwise.dispatch.reports.tables import Table, Tabular, duration


@dataclass(frozen=True)
class Candidate:
    """A kernel at a thread count.

    `seconds` is a prediction unless `measured`, and None if there is neither. `rejected` says why
    it may not run. Under the energy strategies, `score` in `unit` is what was compared.
    """

    kernel: KernelKey
    threads: int
    seconds: float | None
    measured: bool
    rejected: str | None
    score: float | None = None
    unit: str = "s"
    note: str | None = None


@dataclass(frozen=True)
class Step:
    """One kernel's launch. `op` is the first of its ops and `fused` the others."""

    op: str
    fused: tuple[str, ...]
    problem: Problem
    kernel: KernelKey
    threads: int
    layout: str | None
    input_layouts: tuple[str | None, ...]
    candidates: tuple[Candidate, ...]  # the chosen one first, and those that may not run last
    bytes: float  # the least that any kernel must read and write
    sources: tuple[int, ...] = ()  # the steps whose results it reads, by index

    @property
    def seconds(self) -> float | None:
        return self.candidates[0].seconds

    @property
    def measured(self) -> bool:
        return self.candidates[0].measured

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without the parts of the problem that only kernels use, for worker processes."""
        own = self.problem
        problem = Problem(own.op, own.names, own.inputs, own.output, dict(own.options))
        problem.layout, problem.data_hints = own.layout, dict(own.data_hints)
        problem.site = SimpleNamespace(kind=own.device)  # type: ignore[assignment]
        return Step, tuple((vars(self) | {"problem": problem}).values())


class Timing(NamedTuple):
    seconds: float | None
    measured: bool

    def __str__(self) -> str:
        return " ".join(_time(*self)).strip()


def total(parts: Sequence[Step | Timing]) -> Timing:
    """The sum of the times, which counts as measured only if every part was."""
    known = [part.seconds for part in parts if part.seconds is not None]
    whole = len(known) == len(parts)
    return Timing(sum(known) if whole else None, all(part.measured for part in parts))


def _layouts(step: Step) -> str:
    read = ", ".join(dict.fromkeys(filter(None, step.input_layouts)))
    return step.layout or "" if read in ("", step.layout) else f"{read} -> {step.layout or '?'}"


def _time(seconds: float | None, measured: bool) -> list[str]:
    if seconds is None:
        return ["", "unavailable"]
    return [duration(seconds), "measured" if measured else "predicted"]


@dataclass(frozen=True, repr=False)
class Report(Tabular):
    """The steps of a call, of which `conversions` only change layout. With none, NumPy runs it."""

    name: str
    steps: tuple[Step, ...]
    conversions: tuple[Step, ...]
    strategy: str
    notes: tuple[str, ...] = ()
    _as_written: Timing | None = None

    @property
    def seconds(self) -> float | None:
        """The sum over the steps; None if one's time is unavailable."""
        return total(self.steps).seconds

    @property
    def conversion_seconds(self) -> float | None:
        return total(self.conversions).seconds

    @property
    def gain(self) -> float | None:
        """The speed-up from layout planning over the layouts as written, by the steps' times."""
        if self._as_written is None:
            return 1.0
        written, planned = self._as_written.seconds, self.seconds
        return written / planned if written and planned else None

    def to_dot(self) -> str:
        """The steps as a graph in Graphviz's language."""
        return diagrams.dot(self.name, self._boxes())

    def to_mermaid(self) -> str:
        """The steps as a Mermaid flowchart."""
        return diagrams.mermaid(self._boxes())

    def _boxes(self) -> list[diagrams.Box]:
        converting = set(map(id, self.conversions))
        return [
            diagrams.Box(
                [" + ".join((step.op, *step.fused)), step.kernel.label, str(total([step]))],
                " ".join(filter(None, [step.layout, repr(step.problem.output)])),
                step.sources,
                id(step) in converting,
            )
            for step in self.steps
        ]

    def _summary(self) -> list[str]:
        lines = [f"Total: {total(self.steps)}."]
        if self.conversions:
            lines.append(f"Conversions: {len(self.conversions)}, {total(self.conversions)}.")
        if self._as_written is not None:
            gain = f", so the plan gains {self.gain:.2f}×" if self.gain else ""
            lines += ["Conversions: none."] * (not self.conversions)
            lines.append(f"As written: {self._as_written}{gain}.")
        return [" ".join(lines), *self.notes]

    def _tables(self) -> list[Table]:
        if not self.steps:
            idle = ": no kernel runs; NumPy takes this input, or there is no work"
            title = self.name if self.notes else self.name + idle
            return [Table(title, [], [], list(self.notes))]
        return [self._candidates(self.steps[0])] if len(self.steps) == 1 else [self._overview()]

    def _candidates(self, step: Step) -> Table:
        def cells(candidate: Candidate) -> list[str]:
            if candidate.rejected:
                return ["", candidate.kernel.label, "", "", "rejected", candidate.rejected]
            score = ""
            if candidate.unit != "s" and candidate.score is not None:
                score = f"{candidate.score:.3g} {candidate.unit}"
            return [
                "*" if candidate is step.candidates[0] else "",
                candidate.kernel.label,
                str(candidate.threads),
                *_time(candidate.seconds, candidate.measured),
                "; ".join(filter(None, [score, candidate.note])),
            ]

        notes = [f"fuses {', '.join((step.op, *step.fused))}"] if step.fused else []
        notes += self.notes if self._as_written is None else self._summary()
        title = f"{step.problem}: {step.kernel.label}, by the {self.strategy} strategy"
        headers = ["", "kernel", "threads", "time", "", "notes"]
        return Table(title, headers, [*map(cells, step.candidates)], notes)

    def _overview(self) -> Table:
        rows = [
            [
                str(number),
                " + ".join((step.op, *step.fused)),
                repr(step.problem.output),
                _layouts(step),
                step.kernel.label,
                str(step.threads),
                *_time(step.seconds, step.measured),
            ]
            for number, step in enumerate(self.steps, start=1)
        ]
        title = f"{self.name}: {len(self.steps)} steps, by the {self.strategy} strategy"
        headers = ["", "ops", "result", "layouts", "kernel", "threads", "time", ""]
        return Table(title, headers, rows, self._summary())
