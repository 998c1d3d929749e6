"""What `explain` and `tune` give: each step's kernel, and how every candidate fared."""

from __future__ import annotations

from dataclasses import dataclass

from kernelwise.core.keys import KernelKey
from kernelwise.core.problem import Problem
from kernelwise.dispatch.tables import Table, Tabular, duration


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
    bytes: float  # that any kernel must move

    @property
    def seconds(self) -> float | None:
        return self.candidates[0].seconds

    @property
    def measured(self) -> bool:
        return self.candidates[0].measured


def _time(seconds: float | None, measured: bool) -> list[str]:
    return (
        ["", "unavailable"]
        if seconds is None
        else [duration(seconds), "measured" if measured else "predicted"]
    )


@dataclass(frozen=True, repr=False)
class Report(Tabular):
    """`conversions` are the steps that only change layout. With no steps, NumPy does it all."""

    name: str
    steps: tuple[Step, ...]
    conversions: tuple[Step, ...]
    strategy: str

    def _tables(self) -> list[Table]:
        if not self.steps:
            title = f"{self.name}: no kernel runs; NumPy takes this input, or there is no work"
            return [Table(title, [], [])]
        return [self._candidates(self.steps[0])] if len(self.steps) == 1 else [self._overview()]

    def _candidates(self, step: Step) -> Table:
        def cells(candidate: Candidate) -> list[str]:
            if candidate.rejected:
                return ["", candidate.kernel.label, "", "", "rejected", candidate.rejected]
            score = (
                ""
                if candidate.unit == "s" or candidate.score is None
                else f"{candidate.score:.3g} {candidate.unit}"
            )
            return [
                "*" if candidate is step.candidates[0] else "",
                candidate.kernel.label,
                str(candidate.threads),
                *_time(candidate.seconds, candidate.measured),
                "; ".join(filter(None, [score, candidate.note])),
            ]

        notes = [f"fuses {', '.join((step.op, *step.fused))}"] if step.fused else []
        title = f"{step.problem}: {step.kernel.label}, by the {self.strategy} strategy"
        return Table(
            title,
            ["", "kernel", "threads", "time", "", "notes"],
            [*map(cells, step.candidates)],
            notes,
        )

    def _overview(self) -> Table:
        rows = [
            [
                str(number),
                " + ".join((step.op, *step.fused)),
                repr(step.problem.output),
                step.kernel.label,
                str(step.threads),
                *_time(step.seconds, step.measured),
            ]
            for number, step in enumerate(self.steps, start=1)
        ]
        title = f"{self.name}: {len(self.steps)} steps, by the {self.strategy} strategy"
        return Table(title, ["", "ops", "result", "kernel", "threads", "time", ""], rows)
