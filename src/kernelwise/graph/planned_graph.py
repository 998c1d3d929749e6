"""Lowers a graph to steps for one call, and plans their layouts and the writing of `out=`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from kernelwise.codegen.llvm.compiler import in_parallel
from kernelwise.core import settings
from kernelwise.core.arrays.sizes import NeedsExactSizes
from kernelwise.core.errors import ArgumentError, ModelError
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.system.hardware import usable_cores
from kernelwise.dispatch.calls.call_tasks import mark_in_place, temporary_like
from kernelwise.dispatch.calls.general_program import GeneralProgram
from kernelwise.dispatch.calls.prepared_kernel import PreparedKernel, prepare_kernel
from kernelwise.dispatch.interchange import arrays
from kernelwise.graph.ir import builder, limits
from kernelwise.graph.ir.graph import Graph
from kernelwise.graph.layout import tune_graph
from kernelwise.graph.layout.apply_layouts import apply_layouts
from kernelwise.graph.layout.planner import Planner
from kernelwise.graph.lower.example_steps import example_steps
from kernelwise.graph.lower.fusion import Lowering
from kernelwise.graph.lower.link import link
from kernelwise.graph.lower.step_tasks import task_of
from kernelwise.graph.lower.steps import Step
from kernelwise.ops.terms import negative_exponents
from kernelwise.tuning.measure.runners import Runner
from kernelwise.tuning.measure.tuning_arrays import PaddedArray
from kernelwise.tuning.select.tuner import Progress
from kernelwise.tuning.task import Task


class PlannedGraph:
    """Only the kernels are still to be chosen. `tasks` has a task for each of the `steps`."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Operand], out: Operand | None, symbolic: bool = False
    ) -> None:
        current = settings.current()
        lowering = Lowering(graph.results, inputs, out, keep_copies=not current.auto_layout)
        for step in lowering.steps if graph.limit_stored_sizes else ():
            _require_storable(step)
        self.graph, self.results = graph, lowering.results
        self._input_count, self._out, self.has_out = len(inputs), out, out is not None
        self.planner = Planner(
            example_steps(lowering.steps) if symbolic else lowering.steps, current
        )
        self.laid_out, self.layout_method = self.planner.plan()
        if symbolic:
            laid_out = apply_layouts(lowering.steps, self.planner.step_labels, self.planner.layouts)
            if laid_out is None:
                raise NeedsExactSizes
            self.laid_out = laid_out
        self.steps = [each.step for each in self.laid_out]
        self.tasks = [task_of(step, current) for step in self.steps]

    def program(
        self,
        steps: Sequence[Step],
        tasks: Iterable[Task] | None = None,
        deadline: float | None = None,
    ) -> tuple[Runner, list[PreparedKernel]]:
        """Choose and link kernels for the steps, which may be in other layouts than planned."""
        current = settings.current()
        tasks = tasks or [task_of(step, current) for step in steps]
        with _compiling_in_parallel(current):
            prepared_steps = [
                prepare_kernel(task, current, None, "+".join(step.names), deadline)
                for step, task in zip(steps, tasks, strict=True)
            ]
        plans, several = (
            [each.as_plan() for each in prepared_steps],
            not self.graph.returns_one_array,
        )
        count, has_out = self._input_count, self.has_out
        return link(
            steps, plans, count, self.results, has_out, several, current.site
        ), prepared_steps

    def general_program(self, program: GeneralProgram, picks: Sequence[int]) -> Runner:
        """`picks` may name int arguments after the inputs, which only the formulas read."""
        current, has_out = settings.current(), self.has_out
        if current.frozen and not all(step.expr for step in self.steps):
            raise NeedsExactSizes  # what is fused could depend on which size was the example
        examples = [task_of(step, current) for step in example_steps(self.steps)]
        with _compiling_in_parallel(current):
            plans = [*map(program.add_step, self.tasks, examples)]
        count, several = len(picks) - has_out, not self.graph.returns_one_array
        finish = partial(program.finish, picks)
        return link(self.steps, plans, count, self.results, has_out, several, current.site, finish)

    def tune(self, operands: Sequence[Any], deadline: float, progress: Progress) -> None:
        """Tuning writes to an array of its own, and never to the caller's `out`."""
        if self._out is not None:
            operands = [*operands[:-1], PaddedArray(self._out).array]
        tune_graph.tune(self.planner, self.program, operands, deadline, progress)


def _compiling_in_parallel(current: settings.Settings) -> AbstractContextManager[None]:
    """Other strategies time kernels as they choose them, which a compile would disturb."""
    undisturbed = current.frozen or current.strategy == "adaptive"
    return in_parallel(min(current.threads, usable_cores()) if undisturbed else 1)


def _require_storable(step: Step) -> None:
    try:
        for view in step.outputs:
            limits.require_size(view.buffer.operand.shape, view.buffer.operand.dtype)
    except ModelError as error:
        raise ModelError(f"the result of {step.names[-1]} must be stored, but {error}") from None


def _overwrites_an_input(planned: PlannedGraph, overlaps: list[int]) -> bool:
    """`out` may be an input only if a single step computes it, element for element."""
    if not any(overlaps):
        return False
    steps = planned.steps
    if len(steps) != 1 or steps[0].outputs != (planned.results[0].whole,):
        return True
    views = steps[0].inputs
    shared = [overlaps[view.buffer.index] if view.buffer.role == "input" else 0 for view in views]
    shifted = any(how and view.offset for how, view in zip(shared, views, strict=True))
    return shifted or mark_in_place(planned.tasks[0], shared)


def _raises_late(planned: PlannedGraph) -> bool:
    """Whether a step may raise once `out` has been written to.

    A sweep checks its exponents first, but a call may check its indices as it writes.
    """
    written = False
    for step in planned.steps:
        if step.expr and written and negative_exponents(step.expr):
            return True
        written |= any(view.buffer is planned.results[0] for view in step.outputs)
        if not step.expr and written and step.call.label:
            return True
    return False


def plan_with_out(
    name: str, graph: Graph, inputs: Sequence[Any], out: Any, overlaps: list[int], symbolic: bool
) -> tuple[PlannedGraph, bool]:
    """The planned graph, and whether it writes to a temporary that must then be copied to `out`."""
    if not graph.returns_one_array:
        raise ArgumentError(
            f"{name}: out= takes one array, but the function does not return exactly one"
        )
    operands, output = [*map(Operand.of, inputs)], arrays.describe_out(name, out)
    result = builder.write_to_out(name, graph.results[0], output.shape, output.dtype)
    graph = graph._replace(results=(result,))
    planned = PlannedGraph(graph, operands, output, symbolic)
    if _raises_late(planned) or _overwrites_an_input(planned, overlaps):
        return PlannedGraph(graph, operands, temporary_like(output), symbolic), True
    return planned, False
