"""What a user can tell the planner about layouts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.errors import ArgumentError, ArgumentTypeError, LayoutError


@dataclass(frozen=True, init=False)
class LayoutHint:
    """Asks that a graph's steps of one op, or of one kind of op, run in a layout.

    The kinds are `convolution`, `fully_connected`, `pooling`, `normalization`, `activation`,
    `elementwise` and `reduction`. A hint applies to steps of its layout's rank. Where several
    apply, the highest priority wins, and of equals the first.
    """

    target: str
    layout: Layout
    priority: float

    def __init__(self, target: str, layout: str | Layout, priority: float = 1.0) -> None:
        if not isinstance(target, str):
            raise ArgumentTypeError(f"LayoutHint: name an op or a kind of op, not {target!r}")
        if not isinstance(priority, Real) or isinstance(priority, bool):
            raise ArgumentTypeError(f"LayoutHint: priority must be a number, not {priority!r}")
        if math.isnan(priority):
            raise ArgumentError("LayoutHint: priority must be a number, not NaN")
        if Layout(layout).channel_axis is None:
            raise LayoutError(f"LayoutHint: layout {layout} has no C axis to place")
        object.__setattr__(self, "target", target)
        object.__setattr__(self, "layout", Layout(layout))
        object.__setattr__(self, "priority", float(priority))

    def __repr__(self) -> str:
        return f"LayoutHint({self.target!r}, {str(self.layout)!r}, priority={self.priority})"
