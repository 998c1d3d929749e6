"""One call of a jit function, on its way from a graph to a native program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from kernelwise.core import settings
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.service import Service, serve
from kernelwise.frontends.numpy.trace_function import Graph
from kernelwise.graph.ir.nodes import Node
from kernelwise.graph.layout import tune_graph
from kernelwise.graph.layout.apply_layouts import Placed
from kernelwise.graph.layout.planner import Planner
from kernelwise.graph.lower.fusion import Lowering
from kernelwise.graph.lower.link import link
from kernelwise.graph.lower.step_tasks import task_of
from kernelwise.graph.lower.steps import Step
from kernelwise.tuning.measure.runners import Runner
from kernelwise.tuning.measure.trials import Fenced
from kernelwise.tuning.select.referee import Progress
from kernelwise.tuning.task import Task


class Lowered(NamedTuple):
    """A call of a jit function, with its layouts planned and its kernels still to be chosen."""

    graph: Graph
    lowering: Lowering
    planner: Planner
    placed: list[Placed]
    method: str | None  # by which the layouts were found
    tasks: list[Task]  # one for each step that is placed
    picks: tuple[int, ...] = ()  # where the inputs and then out are among the call's values
    has_out: bool = False
    indirect: bool = False  # the result is a temporary, to be copied to out

    @staticmethod
    def of(
        graph: Graph,
        results: Sequence[Node],
        inputs: Sequence[Operand],
        out: Operand | None,
        vet: Callable[[Step], None],
    ) -> Lowered:
        current = settings.current()
        lowering = Lowering(results, inputs, out, literal=not current.auto_layout)
        for step in lowering.steps:
            vet(step)
        planner = Planner(lowering.steps, current)
        placed, method = planner.plan()
        tasks = [task_of(each.step, current) for each in placed]
        return Lowered(graph, lowering, planner, placed, method, tasks)

    @property
    def steps(self) -> list[Step]:
        return [each.step for each in self.placed]

    def program(
        self,
        steps: Sequence[Step],
        tasks: Iterable[Task] | None = None,
        deadline: float | None = None,
    ) -> tuple[Runner, list[Service]]:
        current = settings.current()
        services = [
            serve(task, current, None, "+".join(step.names), deadline)
            for step, task in zip(steps, tasks or [task_of(s, current) for s in steps], strict=True)
        ]
        plans, inputs = [service.as_plan() for service in services], len(self.picks) - self.has_out
        results, several = self.lowering.results, not self.graph.single
        return link(steps, plans, inputs, results, self.has_out, several, current.site), services

    def tune(self, values: Sequence[Any], deadline: float, progress: Progress) -> None:
        operands = [values[at] for at in self.picks]
        if self.has_out:
            operands[-1] = Fenced(self.lowering.results[0].operand).array
        tune_graph.tune(self.planner, self.program, operands, deadline, progress)
