"""Rewrites a lowered graph for a mode of each step: new buffers, and conversions between them.

A value that several steps want in the same other layout is converted once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.kernels.derived import derived
from kernelwise.graph.ir.nodes import Copy
from kernelwise.graph.layout import modes, storage
from kernelwise.graph.layout.frames import Frames
from kernelwise.graph.layout.modes import Mode, Storages, seen_in
from kernelwise.graph.layout.storage import Frame, Storage
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View, constant_buffer


class Placed(NamedTuple):
    """A step that is ready to run, and what reports need to name the layouts of its views."""

    step: Step
    views: Sequence[View]  # before posing
    frames: Frames | None
    asked: Sequence[Layout | None]


def home_of(first: Storage | None, written: Sequence[View]) -> Storage | None:
    """A buffer lies as its first writer would have it, if the others' parts can lie so too.

    A writer that works in another storage does so in a buffer of its own, and copies its part over.
    """
    routes = map(storage.route_of, written[1:])
    shape = written[0].buffer.operand.shape
    return first if first and all(r and storage.admits(first, shape, r) for r in routes) else None


def conversions(
    view: View, source: Storage | None, target: Storage | None, buffers: Sequence[Buffer | None]
) -> Iterator[tuple[Step, View, View]]:
    """The steps that copy a view from one storage to another, with their views before posing."""
    blocks = {(each.axis, each.block) for each in (source, target) if each and each.block}
    if len(blocks) > 1:
        between = Buffer("temporary", view.buffer.operand)
        yield from conversions(view, source, None, (buffers[0], between))
        yield from conversions(view, None, target, (between, buffers[1]))
        return
    ends = [
        seen_in(view, each, buffer) for each, buffer in zip((source, target), buffers, strict=True)
    ]
    read, written = ends
    for axis, block in blocks:
        route = storage.route_of(view)
        assert route is not None
        channel = storage.axis_along(route, axis)
        read, written = (
            end if len(end.shape) > len(view.shape) else storage.split(end, channel, block)
            for end in ends
        )
    origin = Copy(view.shape, view.dtype, (), "convert_layout")
    yield Step((read,), (written,), (origin,), Expr.input(0, view.dtype)), ends[0], ends[1]


def _relaid_constant(buffer: Buffer, wanted: Storage) -> Buffer:
    array, operand = buffer.array, wanted.operand(buffer.operand)
    assert array is not None

    def make() -> np.ndarray:
        source = buffer.whole
        if wanted.axis is not None and wanted.block:
            source = storage.split(source, wanted.axis, wanted.block)
        memory = np.empty(operand.nbytes, np.uint8)
        copy = np.ndarray(operand.shape, operand.dtype, memory, 0, operand.strides)
        copy[...] = source.constant_values()
        return copy

    return constant_buffer(derived([array], wanted, make))


class _Arranger:
    def __init__(self, steps: Sequence[Step], storages: Sequence[Storages]) -> None:
        self.placed: list[Placed] = []
        written, firsts = defaultdict(list), dict[Buffer, Storage | None]()
        for step, own in zip(steps, storages, strict=True):
            for output, wanted in zip(step.outputs, own[len(step.inputs) :], strict=True):
                written[output.buffer].append(output)
                firsts.setdefault(output.buffer, wanted)
        self._homes = {buffer: home_of(firsts[buffer], each) for buffer, each in written.items()}
        self._last_writers = {view.buffer: step for step in steps for view in step.outputs}
        self._copies: dict[tuple[Buffer, Storage | None], Buffer] = {}
        self._asked: dict[Buffer, Layout | None] = {}

    def _buffer(self, buffer: Buffer, wanted: Storage | None) -> Buffer:
        if (buffer, wanted) not in self._copies:
            self._copies[buffer, wanted] = (
                Buffer("temporary", wanted.operand(buffer.operand)) if wanted else buffer
            )
        return self._copies[buffer, wanted]

    def _convert(
        self,
        view: View,
        storages: Sequence[Storage | None],
        buffers: Sequence[Buffer],
        frame: Frame | None,
        asked: Sequence[Layout | None],
    ) -> None:
        for step, *views in conversions(view, storages[0], storages[1], buffers):
            self.placed.append(Placed(step, views, (frame, frame), asked))

    def _copy(
        self, view: View, wanted: Storage | None, frame: Frame | None, asked: Layout | None
    ) -> Buffer:
        """The view's buffer in a storage, converted now if it has not been."""
        buffer, home = view.buffer, self._homes.get(view.buffer)
        if wanted is not None and buffer.role == "constant":
            return _relaid_constant(buffer, wanted)
        if wanted != home and (buffer, wanted) not in self._copies:
            buffers = self._buffer(buffer, home), self._buffer(buffer, wanted)
            letters = frame and storage.buffer_letters(view, frame)
            self._convert(
                buffer.whole, (home, wanted), buffers, letters, (self._asked.get(buffer), asked)
            )
        return self._buffer(buffer, wanted)

    def add(self, step: Step, frames: Frames | None, mode: Mode, own: Storages) -> None:
        known = frames or (None,) * len(own)
        asked = modes.layouts_of_views(step, mode)
        views = [
            seen_in(view, wanted, self._copy(view, wanted, frame, layout))
            for view, wanted, frame, layout in zip(step.inputs, own, known, asked, strict=False)
        ]
        outputs = [*zip(step.views, own, known, strict=True)][len(step.inputs) :]
        for output, wanted, _ in outputs:
            written = self._buffer(output.buffer, self._homes[output.buffer])
            if wanted != self._homes[output.buffer]:
                whole = output.buffer.operand
                written = Buffer("temporary", wanted.operand(whole) if wanted else whole)
            views.append(seen_in(output, wanted, written))
        self.placed.append(Placed(modes.posed(step, frames, mode, views), views, frames, asked))
        for (output, wanted, frame), view in zip(outputs, views[len(step.inputs) :], strict=True):
            buffer, home = output.buffer, self._homes[output.buffer]
            if wanted != home:
                buffers = view.buffer, self._buffer(buffer, home)
                self._convert(output, (wanted, home), buffers, frame, (mode.write, None))
            else:
                self._asked[buffer] = mode.write
            if buffer.role == "result" and self._last_writers[buffer] is step:
                self._copy(output, None, frame, None)


def arranged(
    steps: Sequence[Step], frames: Sequence[Frames | None], chosen: Sequence[Mode]
) -> list[Placed] | None:
    """None if a step cannot run in its mode, as when the modes were chosen for other sizes."""
    found = list(map(modes.storages, steps, frames, chosen))
    storages = [each for each in found if each is not None]
    if len(storages) != len(steps):
        return None
    arranger = _Arranger(steps, storages)
    for arguments in zip(steps, frames, chosen, storages, strict=True):
        arranger.add(*arguments)
    return arranger.placed
