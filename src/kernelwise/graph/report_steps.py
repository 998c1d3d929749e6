"""Describes the steps of a planned graph for reports."""

from collections import defaultdict

from kernelwise.dispatch.calls.base import Stage
from kernelwise.graph.ir.nodes import Call, Copy
from kernelwise.graph.layout.apply_layouts import Placed
from kernelwise.graph.layout.modes import layout_name
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer
from kernelwise.graph.planned_graph import PlannedGraph
from kernelwise.tuning.task import Task


def _layouts(placed: Placed, task: Task) -> list[str | None]:
    """The layouts of the inputs and the result: from the step's frames, or as its ops state."""
    if placed.frames is not None:
        return [*map(layout_name, placed.views, placed.frames, placed.asked)]
    stated = [n.layouts for n in placed.step.origins if isinstance(n, Copy | Call) and n.layouts]
    source = task.problem.layout or (stated[0][0] if stated else None)
    target = stated[-1][1] if stated else task.problem.layout
    return [source, *[None] * (len(placed.step.inputs) - 1), target]


def _only_converts_layout(step: Step) -> bool:
    moves = step.expr.op == "input" if step.expr else step.names[0] == "convert_layout"
    return moves and any(name in ("convert_layout", "permute") for name in step.names)


def stages_of(planned: PlannedGraph) -> list[Stage]:
    writers: dict[Buffer, list[int]] = defaultdict(list)
    stages = []
    for number, (placed, task) in enumerate(zip(planned.placed, planned.tasks, strict=True)):
        step, (*read, written) = placed.step, _layouts(placed, task)
        name, *fused = step.names
        sources = tuple(dict.fromkeys(n for view in step.inputs for n in writers[view.buffer]))
        stages.append(
            Stage(
                task,
                None,
                name,
                tuple(fused),
                tuple(read),
                written,
                _only_converts_layout(step),
                sources,
            )
        )
        for view in step.outputs:
            writers[view.buffer].append(number)
    return stages
