"""Rewrites a lowered graph for the layouts chosen for its steps, and inserts the conversions.

A value that several steps want in the same other layout is converted once.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.graph.ir.nodes import Copy
from kernelwise.graph.layout import memory_order, step_layouts
from kernelwise.graph.layout.axis_labels import StepLabels
from kernelwise.graph.layout.memory_order import Labels, MemoryOrder, reorder_view
from kernelwise.graph.layout.step_layouts import LayoutPair, Orders
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View, constant_buffer

_Ends = tuple[Buffer | None, Buffer | None]  # the source and the target; None makes a new buffer


class LaidOutStep(NamedTuple):
    """A step that is ready to run, and what reports need to name the layouts of its views."""

    step: Step
    views: Sequence[View]  # before `with_layout` split and transposed them
    step_labels: StepLabels | None
    asked: Sequence[Layout | None]


def primary_order(first: MemoryOrder | None, written: Sequence[View]) -> MemoryOrder | None:
    """The memory order that a buffer is written in: its first writer's, if the others' parts allow.

    A writer that wants another order writes to a buffer of its own, and copies its part over.
    """
    indices = map(memory_order.index_map, written[1:])
    shape = written[0].buffer.operand.shape
    fits = first and all(index and memory_order.can_view(first, shape, index) for index in indices)
    return first if fits else None


def conversions(
    view: View, old: MemoryOrder | None, new: MemoryOrder | None, buffers: _Ends = (None, None)
) -> Iterator[tuple[Step, View, View]]:
    """The steps that copy a view from one memory order to another, each with its unsplit views."""
    blocks = {(each.axis, each.block) for each in (old, new) if each and each.block}
    if len(blocks) > 1:
        between = Buffer("temporary", view.buffer.operand)
        yield from conversions(view, old, None, (buffers[0], between))
        yield from conversions(view, None, new, (between, buffers[1]))
        return
    read, written = ends = reorder_view(view, old, buffers[0]), reorder_view(view, new, buffers[1])
    for axis, block in blocks:
        index = memory_order.index_map(view)
        assert index is not None
        channel = memory_order.axis_along(index, axis)
        read, written = (
            end if len(end.shape) > len(view.shape) else memory_order.split(end, channel, block)
            for end in ends
        )
    origin = Copy(view.shape, view.dtype, (), "convert_layout")
    yield Step((read,), (written,), (origin,), Expr.input(0, view.dtype)), *ends


def _reorder_constant(buffer: Buffer, wanted: MemoryOrder) -> Buffer:
    array, operand = buffer.array, wanted.operand(buffer.operand)
    assert array is not None

    def make() -> np.ndarray:
        source = buffer.whole
        if wanted.axis is not None and wanted.block:
            source = memory_order.split(source, wanted.axis, wanted.block)
        memory = np.empty(operand.nbytes, np.uint8)
        copy = np.ndarray(operand.shape, operand.dtype, memory, 0, operand.strides)
        copy[...] = source.constant_values()
        return copy

    return constant_buffer(cached_from_constants([array], wanted, make))


class _Rewriter:
    def __init__(self, steps: Sequence[Step], orders: Sequence[Orders]) -> None:
        self.laid_out: list[LaidOutStep] = []
        written, firsts = defaultdict(list), dict[Buffer, MemoryOrder | None]()
        for step, own in zip(steps, orders, strict=True):
            for output, wanted in zip(step.outputs, own[len(step.inputs) :], strict=True):
                written[output.buffer].append(output)
                firsts.setdefault(output.buffer, wanted)
        self._primaries = {b: primary_order(firsts[b], views) for b, views in written.items()}
        self._last_writers = {view.buffer: step for step in steps for view in step.outputs}
        self._copies: dict[tuple[Buffer, MemoryOrder | None], Buffer] = {}
        self._asked: dict[Buffer, Layout | None] = {}

    def _buffer(self, buffer: Buffer, wanted: MemoryOrder | None) -> Buffer:
        if (buffer, wanted) not in self._copies:
            new = wanted and Buffer("temporary", wanted.operand(buffer.operand))
            self._copies[buffer, wanted] = new or buffer
        return self._copies[buffer, wanted]

    def _copy(
        self, view: View, wanted: MemoryOrder | None, labels: Labels | None, asked: Layout | None
    ) -> Buffer:
        """The view's buffer in a memory order. The first request emits the conversion."""
        buffer, primary = view.buffer, self._primaries.get(view.buffer)
        if wanted is not None and buffer.role == "constant":
            return _reorder_constant(buffer, wanted)
        if wanted != primary and (buffer, wanted) not in self._copies:
            buffers = self._buffer(buffer, primary), self._buffer(buffer, wanted)
            names = labels and memory_order.buffer_labels(view, labels)
            layouts = self._asked.get(buffer), asked
            for step, *views in conversions(buffer.whole, primary, wanted, buffers):
                self.laid_out.append(LaidOutStep(step, views, (names, names), layouts))
        return self._buffer(buffer, wanted)

    def add(self, step: Step, labelled: StepLabels | None, pair: LayoutPair, own: Orders) -> None:
        known = labelled or (None,) * len(own)
        asked = step_layouts.layouts_of_views(step, pair)
        views = [
            reorder_view(view, wanted, self._copy(view, wanted, labels, layout))
            for view, wanted, labels, layout in zip(step.inputs, own, known, asked, strict=False)
        ]
        outputs = [*zip(step.views, own, known, strict=True)][len(step.inputs) :]
        for output, wanted, _ in outputs:
            written = self._buffer(output.buffer, self._primaries[output.buffer])
            if wanted != self._primaries[output.buffer]:
                whole = output.buffer.operand
                written = Buffer("temporary", wanted.operand(whole) if wanted else whole)
            views.append(reorder_view(output, wanted, written))
        rewritten = step_layouts.with_layout(step, labelled, pair, views)
        self.laid_out.append(LaidOutStep(rewritten, views, labelled, asked))
        for (output, wanted, labels), view in zip(outputs, views[len(step.inputs) :], strict=True):
            buffer, primary = output.buffer, self._primaries[output.buffer]
            if wanted != primary:
                buffers = view.buffer, self._buffer(buffer, primary)
                for copy, *ends in conversions(output, wanted, primary, buffers):
                    self.laid_out.append(LaidOutStep(copy, ends, (labels,) * 2, (pair.write, None)))
            else:
                self._asked[buffer] = pair.write
            if buffer.role == "result" and self._last_writers[buffer] is step:
                self._copy(output, None, labels, None)


def apply_layouts(
    steps: Sequence[Step], step_labels: Sequence[StepLabels | None], chosen: Sequence[LayoutPair]
) -> list[LaidOutStep] | None:
    """None if a step cannot run in its layout, as when that was chosen for other sizes."""
    found = list(map(step_layouts.orders_for, steps, step_labels, chosen))
    orders = [each for each in found if each is not None]
    if not len(orders) == len(chosen) == len(steps):
        return None
    rewriter = _Rewriter(steps, orders)
    for arguments in zip(steps, step_labels, chosen, orders, strict=True):
        rewriter.add(*arguments)
    return rewriter.laid_out
