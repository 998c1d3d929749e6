"""Describes a lowered step as a task that kernels can be chosen for."""

from kernelwise.core import settings
from kernelwise.dispatch import calls
from kernelwise.dispatch.calls import Stage
from kernelwise.graph.fusion import Step
from kernelwise.ops.sweeps import FUSED
from kernelwise.tuning.task import Task


def _task(step: Step) -> Task:
    inputs = tuple(view.operand for view in step.inputs)
    if step.expr is not None:
        return Task(FUSED, FUSED.chain(step.expr, inputs, step.output.operand))
    function, names, options = step.origins[0].detail
    return Task(function._op, function._op.problem(names, inputs, options, step.output.operand))


def stage_of(step: Step) -> Stage:
    name, *fused = [origin.name or "" for origin in step.origins] or ["copy"]
    stated = [origin.layouts for origin in step.origins if origin.layouts]
    source, target = (stated[0][0], stated[-1][1]) if stated else (None, None)
    moves = step.expr is not None and step.expr.op == "input"
    converts = moves and any(
        origin.name in ("convert_layout", "permute") for origin in step.origins
    )
    task = calls.with_hints(_task(step), settings.current())
    return Stage(
        task, None, name, tuple(fused), (source, *[None] * (len(step.inputs) - 1)), target, converts
    )
