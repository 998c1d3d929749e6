"""Rewrites a step for given input and output layouts, such as NCHW in and NCHW8c out.

It finds the memory order that each buffer then needs, and restates the call's views and options.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernelwise.core.arrays.layouts import Layout
from kernelwise.graph.layout.axis_labels import StepLabels
from kernelwise.graph.layout.memory_order import Labels, MemoryOrder, has_order, order_giving, split
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import View

Orders = tuple[MemoryOrder | None, ...]
"""The memory order for each of a step's views. None leaves its buffer as it is."""


class LayoutPair(NamedTuple):
    """The layouts that a step reads and writes. None keeps the layout that the user wrote."""

    read: Layout | None = None
    write: Layout | None = None  # an epilogue's operands are read in this one too
    direct: bool = False  # the function's own arguments are read without conversion

    @property
    def block(self) -> int | None:
        return (self.write and self.write.block) or (self.read and self.read.block) or None

    def __str__(self) -> str:
        return f"{self.read or ''}{'!' * self.direct}>{self.write or ''}"

    def __repr__(self) -> str:
        """The keys of stored plans hold this text, so it must not change."""
        return f"Mode(read={self.read!r}, write={self.write!r}, direct={self.direct!r})"

    @staticmethod
    def parse(text: str) -> LayoutPair:
        read, write = (Layout(name) if name else None for name in text.replace("!", "").split(">"))
        return LayoutPair(read, write, "!" in text)


AS_WRITTEN = LayoutPair()


def spatial_labels(names: Sequence[str | None]) -> str:
    return "".join(dict.fromkeys(x for x in names if x and x not in "NC"))


def relabel(layout: Layout, labels: Labels) -> Layout | None:
    """The layout with its spatial axes renamed to these labels. Windows rely on their order."""
    theirs, ours = spatial_labels(layout.axes), spatial_labels(labels)
    if len(theirs) != len(ours) or ("N" in labels and "N" not in layout.axes):
        return None
    axes = layout.axes.translate(str.maketrans(theirs, ours))
    return Layout(f"{axes}{layout.block}c" if layout.block else axes)


def _takes_blocks(step: Step, step_labels: StepLabels, pair: LayoutPair) -> bool:
    labels, block = step_labels[0], pair.block
    if labels is None or block is None or labels.count("C") != 1:
        return False
    if pair.read and pair.read.block not in (None, block):
        return False
    channel, roles = labels.index("C"), step.axis_roles
    if roles and roles.new_channels:
        return not (pair.write and pair.write.block) or step.output.shape[channel] % block == 0
    if roles and not roles.layout and (roles.combined is None or channel in roles.combined):
        return False
    return step.views[0].shape[channel] % block == 0


def layouts_of_views(step: Step, pair: LayoutPair) -> list[Layout | None]:
    reads = len(step.inputs) if step.expr or step.prologue else 1
    return [pair.read] * reads + [pair.write] * (len(step.views) - reads)


def orders_for(step: Step, step_labels: StepLabels | None, pair: LayoutPair) -> Orders | None:
    """None if the step cannot run so. An input that cannot be reordered is read as it is."""
    if pair == AS_WRITTEN:
        return (None,) * len(step.views)
    if step_labels is None or (pair.block and not _takes_blocks(step, step_labels, pair)):
        return None
    found: list[MemoryOrder | None] = []
    each_view = zip(step.views, step_labels, layouts_of_views(step, pair), strict=True)
    for number, (view, labels, layout) in enumerate(each_view):
        wanted = None
        if labels is not None and layout is not None:
            if not (pair.direct and view.buffer.role == "input"):
                wanted = order_giving(view, labels, layout)
            if wanted is None and number == len(step.inputs):
                return None
        found.append(None if wanted is None or has_order(view.buffer, wanted) else wanted)
    return tuple(found)


def with_layout(
    step: Step, step_labels: StepLabels | None, pair: LayoutPair, views: Sequence[View]
) -> Step:
    """The step over the reordered views, with the options that a caller would give for them."""
    count, roles = len(step.inputs), step.axis_roles
    if step_labels is None or pair == AS_WRITTEN:
        return step._replace(inputs=tuple(views[:count]), outputs=tuple(views[count:]))
    views, block = list(views), pair.block
    labelled = {at: labels for at, labels in enumerate(step_labels) if labels is not None}
    for at, labels in labelled.items():
        if block and len(views[at].shape) <= len(labels):
            channels = views[at].shape[axis := labels.index("C")]
            views[at] = split(views[at], axis, channels if channels % block else block)
    options = None if step.expr else dict(step.call.options)
    if options and roles and roles.layout:
        layout, names = pair.write or pair.read, labelled[0]
        assert layout is not None
        order = [names.index(letter) for letter in layout.axes if letter in names]
        options["layout"] = "".join(names[axis] or "" for axis in order)
        if block:
            order.append(len(names))
            read, written = views[0].shape[-1], views[-1].shape[-1]
            options["layout"] += f"{read}c"
            options |= {"result_block": written} if written != read else {}
        for at in labelled:
            views[at] = views[at].transposed(order)
    elif options and roles and block:
        options["axis"] = roles.combined
    return step._replace(inputs=tuple(views[:-1]), outputs=(views[-1],), options=options)


def layout_name(view: View, labels: Labels | None, asked: Layout | None) -> str | None:
    """Names the layout that a view has. If several names fit, the `asked` one is preferred."""
    if labels is None or None in labels:
        return None
    names = "".join(dict.fromkeys(letter or "" for letter in labels))
    axes = zip(labels, view.shape, view.strides, strict=False)
    strides = {x: abs(stride) for x, n, stride in axes if n > 1 and stride}
    preferred = "".join(sorted(names, key=asked.axes.find)) if asked else names
    moving = iter(sorted((x for x in preferred if x in strides), key=lambda x: -strides[x]))
    name = "".join(next(moving) if x in strides else x for x in preferred)
    if len(view.shape) > len(labels):
        return f"{name}{view.shape[-1]}c"
    if not (asked and asked.block and "C" in labels) or view.shape[labels.index("C")] % asked.block:
        return name
    is_blocked = has_order(view.buffer, order_giving(view, labels, asked))
    return f"{preferred}{asked.block}c" if is_blocked else name
