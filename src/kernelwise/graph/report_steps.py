"""Describes the steps of a planned graph for reports."""

from collections import defaultdict

from kernelwise.dispatch.calls.call_steps import CallStep
from kernelwise.graph.ir.nodes import Call, Copy
from kernelwise.graph.layout.apply_layouts import LaidOutStep
from kernelwise.graph.layout.step_layouts import layout_name
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer
from kernelwise.graph.planned_graph import PlannedGraph
from kernelwise.tuning.task import Task


def _layouts(laid_out: LaidOutStep, task: Task) -> list[str | None]:
    """The layouts of the inputs and the result: from the axis labels, or as the ops state."""
    if laid_out.step_labels is not None:
        return [*map(layout_name, laid_out.views, laid_out.step_labels, laid_out.asked)]
    stated = [n.layouts for n in laid_out.step.origins if isinstance(n, Copy | Call) and n.layouts]
    source = task.problem.layout or (stated[0][0] if stated else None)
    target = stated[-1][1] if stated else task.problem.layout
    return [source, *[None] * (len(laid_out.step.inputs) - 1), target]


def _only_converts_layout(step: Step) -> bool:
    moves = step.expr.op == "input" if step.expr else step.names[0] == "convert_layout"
    return moves and any(name in ("convert_layout", "permute") for name in step.names)


def report_steps(planned: PlannedGraph) -> list[CallStep]:
    writers: dict[Buffer, list[int]] = defaultdict(list)
    reported = []
    for number, (laid_out, task) in enumerate(zip(planned.laid_out, planned.tasks, strict=True)):
        step, (*read, written) = laid_out.step, _layouts(laid_out, task)
        name, *fused = step.names
        sources = tuple(dict.fromkeys(n for view in step.inputs for n in writers[view.buffer]))
        converts = _only_converts_layout(step)
        reported.append(CallStep(task, None, name, (*fused,), (*read,), written, converts, sources))
        for view in step.outputs:
            writers[view.buffer].append(number)
    return reported
