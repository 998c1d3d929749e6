"""`preferred_layout`: compares the costs of one call in each of the usual layouts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, Any

from kernelwise.core import settings
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.errors import ArgumentTypeError, NoKernelError
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.op_function import OpFunction
from kernelwise.ops import windows
from kernelwise.ops.catalogue import OPS
from kernelwise.ops.convolutions import Convolution
from kernelwise.ops.terms import NeedsNumPy

if TYPE_CHECKING:
    from kernelwise.tuning.task import Task


def _in_layout(task: Task, layout: Layout) -> Task | None:
    """None if a block would have padding, which the caller would have to keep track of."""
    from kernelwise.tuning.task import Task

    op, problem, _ = task
    (x, *others), detail = problem.inputs, problem.detail
    batch, _, *extents = detail.roles.standard(x.shape, 1)
    counts = [others[0].size if others else detail.roles.channels(x.shape)]
    if isinstance(detail, Convolution):
        counts = [detail.groups * detail.inputs, detail.groups * detail.outputs]
    if any(count % (layout.block or 1) for count in counts):
        return None
    shape = windows.roles_in(layout).shape(batch, counts[0], extents)
    options = {**problem.options, "layout": str(layout)}
    described = op.problem(problem.names, (Operand(x.dtype, shape), *others), options, None)
    restated = copy(problem)  # for the device and the hints
    for field in ("inputs", "output", "options", "detail", "derived", "layout"):
        setattr(restated, field, getattr(described, field))
    return Task(op, restated, True)


def preferred_layout(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Layout:
    """The layout in which this call runs fastest here: channels first, last or blocked.

    It goes by measurements where there are any, and leaves out the cost of converting x.
    """
    from kernelwise.graph.layout.layout_costs import calibrate, cost_of, family_layouts

    if not isinstance(function, OpFunction) or not function.op.takes_layout:
        names = [name for name, op in OPS.items() if op.takes_layout]
        raise ArgumentTypeError(
            f"preferred_layout takes one of {', '.join(names)}, not {function!r}"
        )
    values = function.to_plain_arrays((*args, *kwargs.values()), tuple(kwargs))
    task = None
    with suppress(NeedsNumPy):
        task = None if values is None else function.steps(values, tuple(kwargs))[0].task
    if task is None or task.problem.detail is None:
        raise NoKernelError("preferred_layout: only plain arrays of built-in dtypes have a choice")
    axes = Layout(task.problem.detail.roles.layout).axes
    tasks = {layout: _in_layout(task, layout) for layout in family_layouts(tuple(axes)).values()}
    costs = {layout: cost_of(own, settings.current()) for layout, own in tasks.items() if own}
    seconds = dict(zip(costs, calibrate(list(costs.values())), strict=True))
    return min(seconds, key=seconds.__getitem__)
