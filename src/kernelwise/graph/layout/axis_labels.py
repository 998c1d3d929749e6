"""Labels the axes of each step's views as N, C, H and so on, starting from ops that state a layout.

Labels spread through shared buffers. Nothing is guessed from a shape, so some steps get none.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from kernelwise.core.arrays.layouts import Layout
from kernelwise.graph.layout.memory_order import Labels, buffer_labels, view_labels
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View
from kernelwise.ops import windows

StepLabels = tuple[Labels | None, ...]
"""The labels of each of a step's views. Weights and the like have none."""


def stated_layout(step: Step, matmuls: bool) -> Layout | None:
    """With `matmuls`, a matrix product states that its last axis holds the channels."""
    roles, rank = step.axis_roles, len(step.output.shape)
    if roles and roles.layout:
        return Layout(roles.layout)
    if roles and roles.channels_last and matmuls and 2 <= len(step.inputs[0].shape) == rank <= 5:
        return Layout(f"N{windows.SPATIAL[rank - 2]}C")
    return None


def _propagate(step: Step, labels: Labels) -> StepLabels | None:
    """The labels of every view, given those of the first input, or of a sweep's output."""
    if step.expr is not None:
        return (labels,) * len(step.views)
    if (roles := step.axis_roles) is None or len(step.outputs) > 1:
        return None
    dropped = (roles.combined or ()) if len(step.output.shape) < len(labels) else ()
    result = tuple(letter for axis, letter in enumerate(labels) if axis not in dropped)
    if len(result) != len(step.output.shape):
        return None
    weights = len(step.call.args) - 1
    return (labels, *[None] * weights, *[labels] * (len(step.inputs) - weights - 1), result)


def label_axes(steps: Sequence[Step], matmuls: bool) -> list[StepLabels | None]:
    step_labels: list[StepLabels | None] = [None] * len(steps)
    users: dict[Buffer, list[tuple[int, View]]] = defaultdict(list)
    known: deque[int] = deque()
    for number, step in enumerate(steps):
        if (layout := stated_layout(step, matmuls)) is None:
            for view in step.views if step.expr is not None else step.inputs[:1]:
                users[view.buffer].append((number, view))
        elif not layout.block:
            step_labels[number] = _propagate(step, tuple(layout.axes))
            known.append(number)

    while known:
        source = known.popleft()
        for view, labels in zip(steps[source].views, step_labels[source] or (), strict=False):
            if not (labels and view.buffer in users and (whole := buffer_labels(view, labels))):
                continue
            for number, seen in users.pop(view.buffer):
                if step_labels[number] is None and (found := view_labels(seen, whole)):
                    step_labels[number] = _propagate(steps[number], found)
                    known.append(number)
    return step_labels
