"""Which hint each step is under, and which hints cannot be followed."""

from __future__ import annotations

from collections.abc import Sequence

from kernelwise.core.arrays.layout_hint import LayoutHint
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.errors import ArgumentError
from kernelwise.dispatch.calls.op_function import FUNCTIONS
from kernelwise.graph.layout import modes
from kernelwise.graph.layout.frames import Frames
from kernelwise.graph.layout.modes import Mode
from kernelwise.graph.lower.steps import Step
from kernelwise.ops.catalogue import OPS
from kernelwise.ops.elementwise_table import ELEMENTWISE

KINDS = (
    "convolution",
    "fully_connected",
    "pooling",
    "normalization",
    "activation",
    "elementwise",
    "reduction",
)


def require_known_targets(hints: Sequence[LayoutHint]) -> None:
    for hint in hints:
        if not any(hint.target in names for names in (KINDS, FUNCTIONS, ELEMENTWISE)):
            raise ArgumentError(
                f"{hint!r} names no op and no kind of op; the kinds are {', '.join(KINDS)}"
            )


def concern_products(hints: Sequence[LayoutHint]) -> bool:
    targets = (OPS[h.target].kind if h.target in OPS else h.target for h in hints)
    return "fully_connected" in targets


def _rank(step: Step, frames: Frames | None) -> int:
    if frames is None or frames[0] is None:
        return len((step.inputs[0] if step.op.kind == "reduction" else step.output).shape)
    return len(set(frames[0]) - {None}) + frames[0].count(None)


def hints_for(step: Step, frames: Frames | None, hints: Sequence[LayoutHint]) -> list[LayoutHint]:
    """Those that name one of the step's ops, fused or not, the highest priority first."""
    kinds = [
        OPS[name].kind if name in OPS else "elementwise"
        for name in step.names
        if name in OPS or name in ELEMENTWISE
    ]
    targets, rank = {*step.names, *kinds}, _rank(step, frames)
    own = [hint for hint in hints if hint.target in targets and len(hint.layout.axes) == rank]
    return sorted(own, key=lambda hint: -hint.priority)


def mode_under(step: Step, frames: Frames | None, layout: Layout) -> Mode | str:
    """Or why there is none."""
    if frames is None or frames[0] is None:
        return "no op beside it states a layout, so which axis is which is unknown"
    own = modes.in_letters(layout, frames[0])
    if own is None:
        return "its axes are not the layout's"
    if modes.storages(step, frames, Mode(own, own)) is not None:
        return Mode(own, own)
    if own.block and modes.storages(step, frames, Mode(Layout(own.axes), Layout(own.axes))):
        return f"it does not work on whole blocks of {own.block} channels"
    return "its result is written through a view that cannot have that layout"
