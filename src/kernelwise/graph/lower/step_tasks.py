"""Describes a lowered step as a task that kernels can be chosen for."""

from kernelwise.core.arrays.devices import HOST, Device
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.settings import Settings
from kernelwise.dispatch.calls.call_tasks import with_hints
from kernelwise.graph.lower.steps import Step
from kernelwise.ops.sweeps import FUSED
from kernelwise.tuning.task import Task


def _task(step: Step, site: Device) -> Task:
    inputs = tuple([view.operand_on(site) for view in step.inputs])
    output = step.output.operand_on(site)
    if step.expr is not None:
        return Task(FUSED, FUSED.chain(step.expr, inputs, output))
    op, names, options = step.op, step.call.problem.names, step.options or step.call.options
    if step.prologue is not None:
        argument = Operand(step.prologue.dtype, step.inputs[0].shape)
        problem = op.problem(names, (argument,), options, output)
        return Task(op, op.with_prologue(problem, step.prologue, inputs))
    if step.epilogue is None:
        problem = op.problem(names, inputs, options, output)
    else:
        problem = op.problem(names, inputs[: len(names)], options, None)
        problem = op.with_epilogue(problem, step.epilogue, inputs[len(names) :], output)
    problem.later_outputs = tuple([view.operand_on(site) for view in step.outputs[1:]])
    return Task(op, op.with_constants(problem, lambda n: step.inputs[n].constant_values()))


def _flushes(step: Step, settings: Settings) -> bool:
    """A GPU loses no time on subnormals, and `validate` holds each op to its own bound."""
    wanted = settings.flush_subnormals and settings.in_model and step.op.sums_float_products
    return wanted and settings.site is HOST and not settings.validate


def task_of(step: Step, settings: Settings) -> Task:
    task = _task(step, settings.site)
    task.problem.site, task.problem.in_graph = settings.site, True
    task.problem.flushes = _flushes(step, settings)
    return with_hints(task, settings)
