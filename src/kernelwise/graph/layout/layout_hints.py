"""Matches the user's `LayoutHint`s to steps, and says why a hint cannot be followed."""

from collections.abc import Sequence

from kernelwise.core.arrays.layout_hint import LayoutHint
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.errors import ArgumentError
from kernelwise.dispatch.calls.op_function import functions
from kernelwise.graph.layout import step_layouts
from kernelwise.graph.layout.axis_labels import StepLabels
from kernelwise.graph.layout.step_layouts import LayoutPair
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
        if not any(hint.target in names for names in (KINDS, functions(), ELEMENTWISE)):
            raise ArgumentError(
                f"{hint!r} names no op and no kind of op; the kinds are {', '.join(KINDS)}"
            )


def target_matmuls(hints: Sequence[LayoutHint]) -> bool:
    targets = (OPS[h.target].kind if h.target in OPS else h.target for h in hints)
    return "fully_connected" in targets


def _rank(step: Step, step_labels: StepLabels | None) -> int:
    if step_labels is None or step_labels[0] is None:
        return len((step.inputs[0] if step.op.kind == "reduction" else step.output).shape)
    return len(set(step_labels[0]) - {None}) + step_labels[0].count(None)


def hints_for(
    step: Step, step_labels: StepLabels | None, hints: Sequence[LayoutHint]
) -> list[LayoutHint]:
    """The hints that name one of the step's ops, fused or not, the highest priority first."""
    kinds = [
        OPS[name].kind if name in OPS else "elementwise"
        for name in step.names
        if name in OPS or name in ELEMENTWISE
    ]
    targets, rank = {*step.names, *kinds}, _rank(step, step_labels)
    own = [hint for hint in hints if hint.target in targets and len(hint.layout.axes) == rank]
    return sorted(own, key=lambda hint: -hint.priority)


def hinted_layout(step: Step, step_labels: StepLabels | None, layout: Layout) -> LayoutPair | str:
    """The step's layout under a hint, or the reason why it cannot have it."""
    if step_labels is None or step_labels[0] is None:
        return "no op beside it states a layout, so which axis is which is unknown"
    own = step_layouts.relabel(layout, step_labels[0])
    if own is None:
        return "its axes are not the layout's"
    if step_layouts.orders_for(step, step_labels, LayoutPair(own, own)) is not None:
        return LayoutPair(own, own)
    plain = Layout(own.axes)
    if own.block and step_layouts.orders_for(step, step_labels, LayoutPair(plain, plain)):
        return f"it does not work on whole blocks of {own.block} channels"
    return "its result is written through a view that cannot have that layout"
