"""Finds which axis of each step is which, from the layouts that the graph's ops state.

Nothing is guessed from a shape: a step that no stated layout reaches has no frame.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.layouts import Layout
from kernelwise.graph.layout.storage import Frame, buffer_letters, view_letters
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View
from kernelwise.ops import windows
from kernelwise.ops.reductions import Reduce

Frames = tuple[Frame | None, ...]
"""For each of a step's views. Weights and the like have none."""

_ALONG_LAST_AXES = ("matmul", "linear")
_ALONG_ANY_AXES = ("softmax", "layer_norm", "sum", "mean", "max", "min")
TAKES_LAYOUT = ("conv", "conv_transpose", "max_pool", "avg_pool", "batch_norm")


def worked_axes(step: Step) -> tuple[int, ...]:
    """Those that a reduction, softmax or layer norm runs along."""
    axis, rank = step.call.options["axis"], len(step.inputs[0].shape)
    return tuple(range(rank)) if axis is None else shapes.normalise_axes("", "axis", axis, rank)


def stated_layout(step: Step, products: bool) -> Layout | None:
    """With `products`, a matrix product states that its last axis holds the channels."""
    op, rank = step.op, len(step.output.shape)
    if op.builtin and op.name in TAKES_LAYOUT:
        options, given = step.call.options, [view.shape for view in step.inputs]
        spatial = windows.window_rank(op.name, given, options)
        return Layout(windows.roles_of(op.name, options["layout"], given[0], spatial, 0).layout)
    if products and op.builtin and op.name in _ALONG_LAST_AXES and 2 <= rank <= 5:
        return (
            Layout(f"N{windows.SPATIAL[rank - 2]}C") if len(step.inputs[0].shape) == rank else None
        )
    return None


def _spread(step: Step, frame: Frame) -> Frames | None:
    """Every view's frame, given that of the step's first input, or of a sweep's output."""
    op, count = step.op, len(step.inputs)
    if step.expr is not None:
        return (frame,) * (count + 1)
    if isinstance(op, Reduce):
        dropped = worked_axes(step) if len(step.output.shape) < len(frame) else ()
        kept = tuple(letter for axis, letter in enumerate(frame) if axis not in dropped)
        return (*[frame] * count, kept)
    known = op.builtin and op.name in (*TAKES_LAYOUT, *_ALONG_LAST_AXES, *_ALONG_ANY_AXES)
    if not known or len(step.output.shape) != len(frame):
        return None
    own = len(step.call.names)
    return (frame, *[None] * (own - 1), *[frame] * (count - own + 1))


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
