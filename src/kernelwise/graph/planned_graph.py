"""A graph for one call, lowered to steps and with its layouts planned."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from kernelwise.core import settings
from kernelwise.core.errors import ModelError
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.service import Service, serve
from kernelwise.graph.ir import limits
from kernelwise.graph.ir.graph import Graph
from kernelwise.graph.layout import tune_graph
from kernelwise.graph.layout.planner import Planner
from kernelwise.graph.lower.fusion import Lowering
from kernelwise.graph.lower.link import link
from kernelwise.graph.lower.step_tasks import task_of
from kernelwise.graph.lower.steps import Step
from kernelwise.tuning.measure.runners import Runner
from kernelwise.tuning.measure.trials import Fenced
from kernelwise.tuning.select.referee import Progress
from kernelwise.tuning.task import Task


class PlannedGraph:
    """Only the kernels are still to be chosen. `tasks` has a task for each of the `steps`."""

    def __init__(self, graph: Graph, inputs: Sequence[Operand], out: Operand | None) -> None:
        current = settings.current()
        lowering = Lowering(graph.results, inputs, out, keep_copies=not current.auto_layout)
        for step in lowering.steps if graph.limit_stored_sizes else ():
            _require_storable(step)
        self.graph, self.results = graph, lowering.results
        self._input_count, self._out = len(inputs), out
        self.planner = Planner(lowering.steps, current)
        self.placed, self.layout_method = self.planner.plan()
        self.steps = [each.step for each in self.placed]
        self.tasks = [task_of(step, current) for step in self.steps]

    def program(
        self,
        steps: Sequence[Step],
        tasks: Iterable[Task] | None = None,
        deadline: float | None = None,
    ) -> tuple[Runner, list[Service]]:
        """Choose and link kernels for the steps, which may be in other layouts than planned."""
        current = settings.current()
        services = [
            serve(task, current, None, "+".join(step.names), deadline)
            for step, task in zip(steps, tasks or [task_of(s, current) for s in steps], strict=True)
        ]
        plans, has_out = [service.as_plan() for service in services], self._out is not None
        several = not self.graph.returns_one_array
        program = link(
            steps, plans, self._input_count, self.results, has_out, several, current.site
        )
        return program, services

    def tune(self, operands: Sequence[Any], deadline: float, progress: Progress) -> None:
        """Tuning writes to an array of its own, and never to the caller's `out`."""
        if self._out is not None:
            operands = [*operands[:-1], Fenced(self._out).array]
        tune_graph.tune(self.planner, self.program, operands, deadline, progress)


def _require_storable(step: Step) -> None:
    try:
        for view in step.outputs:
            limits.require_size(view.buffer.operand.shape, view.buffer.operand.dtype)
    except ModelError as error:
        raise ModelError(f"the result of {step.names[-1]} must be stored, but {error}") from None
