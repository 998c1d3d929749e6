"""Finds which axis of each step is which, from the layouts that the graph's ops state.

Nothing is guessed from a shape: a step that no stated layout reaches has no frame.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

from kernelwise.core.arrays.layouts import Layout
from kernelwise.graph.layout.storage import Frame, buffer_letters, view_letters
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View
from kernelwise.ops import windows

Frames = tuple[Frame | None, ...]
"""For each of a step's views. Weights and the like have none."""


def stated_layout(step: Step, products: bool) -> Layout | None:
    """With `products`, a matrix product states that its last axis holds the channels."""
    roles, rank = step.axis_roles, len(step.output.shape)
    if roles and roles.layout:
        return Layout(roles.layout)
    if roles and roles.channels_last and products and 2 <= len(step.inputs[0].shape) == rank <= 5:
        return Layout(f"N{windows.SPATIAL[rank - 2]}C")
    return None


def _spread(step: Step, frame: Frame) -> Frames | None:
    """Every view's frame, given that of the step's first input, or of a sweep's output."""
    if step.expr is not None:
        return (frame,) * len(step.views)
    if (roles := step.axis_roles) is None or len(step.outputs) > 1:
        return None
    dropped = roles.combined or () if len(step.output.shape) < len(frame) else ()
    result = tuple(letter for axis, letter in enumerate(frame) if axis not in dropped)
    if len(result) != len(step.output.shape):
        return None
    weights = len(step.call.args) - 1
    return (frame, *[None] * weights, *[frame] * (len(step.inputs) - weights - 1), result)


def frames_of(steps: Sequence[Step], products: bool) -> list[Frames | None]:
    frames: list[Frames | None] = [None] * len(steps)
    users: dict[Buffer, list[tuple[int, View]]] = defaultdict(list)
    known: deque[int] = deque()
    for number, step in enumerate(steps):
        if (layout := stated_layout(step, products)) is None:
            for view in step.views if step.expr is not None else step.inputs[:1]:
                users[view.buffer].append((number, view))
        elif not layout.block:
            frames[number] = _spread(step, tuple(layout.axes))
            known.append(number)

    while known:
        source = known.popleft()
        for view, frame in zip(steps[source].views, frames[source] or (), strict=False):
            if not (frame and view.buffer in users and (letters := buffer_letters(view, frame))):
                continue
            for number, seen in users.pop(view.buffer):
                if frames[number] is None and (found := view_letters(seen, letters)):
                    frames[number] = _spread(steps[number], found)
                    known.append(number)
    return frames
