"""Describes a lowered step as a task that kernels can be chosen for."""

import numpy as np

from kernelwise.core import settings
from kernelwise.core.problem import Operand
from kernelwise.dispatch import calls
from kernelwise.dispatch.calls import Stage
from kernelwise.graph.steps import Step
from kernelwise.graph.views import View
from kernelwise.ops import epilogue, reductions
from kernelwise.ops.products import SumOfProducts
from kernelwise.ops.sweeps import FUSED
from kernelwise.tuning.task import Task


def _constant(view: View) -> np.ndarray | None:
    array = view.buffer.array
    if array is None or not array.size:
        return None
    return np.ndarray(
        view.shape, view.dtype, array.ravel("K").view(np.uint8), view.offset, view.strides
    )


def _task(step: Step) -> Task:
    inputs, output = tuple(view.operand for view in step.inputs), step.output.operand
    if step.expr is not None:
        return Task(FUSED, FUSED.chain(step.expr, inputs, output))
    function, names, options = step.origins[0].detail
    op = function._op
    if step.prologue is not None:
        problem = op.problem(
            names, (Operand(step.prologue.dtype, step.inputs[0].shape),), options, output
        )
        return Task(op, reductions.preceded_by(problem, step.prologue, inputs))
    if step.epilogue is None:
        problem = op.problem(names, inputs, options, output)
    else:
        problem = op.problem(names, inputs[: len(names)], options, None)
        problem = epilogue.followed_by(problem, step.epilogue, inputs[len(names) :], output)
    if (
        isinstance(op, SumOfProducts)
        and problem.detail
        and (weight := _constant(step.inputs[1])) is not None
    ):
        problem = epilogue.with_known_weight(problem, weight)
    return Task(op, problem)


def stage_of(step: Step) -> Stage:
    name, *fused = [origin.name or "" for origin in step.origins] or ["copy"]
    task = calls.with_hints(_task(step), settings.current())
    stated = [origin.layouts for origin in step.origins if origin.layouts]
    source = task.problem.layout or (stated[0][0] if stated else None)
    target = stated[-1][1] if stated else task.problem.layout
    moves = step.expr.op == "input" if step.expr else name == "convert_layout"
    converts = moves and any(
        origin.name in ("convert_layout", "permute") for origin in step.origins
    )
    return Stage(
        task, None, name, tuple(fused), (source, *[None] * (len(step.inputs) - 1)), target, converts
    )
