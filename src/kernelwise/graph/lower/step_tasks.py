"""Describes a lowered step as a task that kernels can be chosen for."""

from kernelwise.core.arrays.devices import Device
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.settings import Settings
from kernelwise.dispatch.calls.base import with_hints
from kernelwise.graph.lower.steps import Step
from kernelwise.ops import epilogue, reductions
from kernelwise.ops.products import SumOfProducts
from kernelwise.ops.sweeps import FUSED
from kernelwise.tuning.task import Task


def _task(step: Step, site: Device) -> Task:
    inputs = tuple([view.operand_on(site) for view in step.inputs])
    output = step.output.operand_on(site)
    if step.expr is not None:
        return Task(FUSED, FUSED.chain(step.expr, inputs, output))
    function, names, options = step.call
    op, options = function.op, step.options or options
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
        and (weight := step.inputs[1].of_constant()) is not None
    ):
        problem = epilogue.with_known_weight(problem, weight)
    return Task(op, problem)


def task_of(step: Step, settings: Settings) -> Task:
    task = _task(step, settings.site)
    task.problem.site, task.problem.in_graph = settings.site, True
    return with_hints(task, settings)
