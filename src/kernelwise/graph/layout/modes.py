"""A mode is the layout that a step reads and the one that it writes. This poses a step in one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernelwise.core.arrays.layouts import Layout
from kernelwise.graph.layout import storage
from kernelwise.graph.layout.frames import Frames
from kernelwise.graph.layout.storage import Frame, Storage
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View

Storages = tuple[Storage | None, ...]
"""For each of a step's views. None leaves its buffer as it is."""


class Mode(NamedTuple):
    """None is as written. An epilogue's operands are read in the layout that is written."""

    read: Layout | None = None
    write: Layout | None = None
    direct: bool = False  # the function's own arguments are read as they lie

    @property
    def block(self) -> int | None:
        return (self.write and self.write.block) or (self.read and self.read.block) or None

    def __str__(self) -> str:
        return f"{self.read or ''}{'!' * self.direct}>{self.write or ''}"

    @staticmethod
    def parse(text: str) -> Mode:
        read, write = (Layout(name) if name else None for name in text.replace("!", "").split(">"))
        return Mode(read, write, "!" in text)


AS_WRITTEN = Mode()


def spatial_letters(letters: Sequence[str | None]) -> str:
    return "".join(dict.fromkeys(x for x in letters if x and x not in "NC"))


def in_letters(layout: Layout, frame: Frame) -> Layout | None:
    """The layout under a frame's names for the spatial axes, whose order a window relies on."""
    theirs, ours = spatial_letters(layout.axes), spatial_letters(frame)
    if len(theirs) != len(ours) or ("N" in frame and "N" not in layout.axes):
        return None
    axes = layout.axes.translate(str.maketrans(theirs, ours))
    return Layout(f"{axes}{layout.block}c" if layout.block else axes)


def _takes_blocks(step: Step, frames: Frames, mode: Mode) -> bool:
    frame, block = frames[0], mode.block
    if frame is None or block is None or frame.count("C") != 1:
        return False
    if mode.read and mode.read.block not in (None, block):
        return False
    channel, roles = frame.index("C"), step.axis_roles
    if roles and roles.new_channels:
        return not (mode.write and mode.write.block) or step.output.shape[channel] % block == 0
    if roles and not roles.layout and (roles.combined is None or channel in roles.combined):
        return False
    return step.views[0].shape[channel] % block == 0


def layouts_of_views(step: Step, mode: Mode) -> list[Layout | None]:
    reads = len(step.inputs) if step.expr or step.prologue else 1
    return [mode.read] * reads + [mode.write] * (len(step.views) - reads)


def storages(step: Step, frames: Frames | None, mode: Mode) -> Storages | None:
    """None if the step cannot run in the mode. An input that cannot lie so is read as it is."""
    if mode == AS_WRITTEN:
        return (None,) * len(step.views)
    if frames is None or (mode.block and not _takes_blocks(step, frames, mode)):
        return None
    found: list[Storage | None] = []
    layouts = layouts_of_views(step, mode)
    for number, (view, frame, layout) in enumerate(zip(step.views, frames, layouts, strict=True)):
        buffer, wanted = view.buffer, None
        if frame is not None and layout is not None:
            writes = number == len(step.inputs)
            as_it_lies = mode.direct and buffer.role == "input"
            if not as_it_lies and (route := storage.route_of(view)):
                wanted = storage.storage_for(route, buffer.operand.shape, frame, layout)
            if writes and wanted is None:
                return None
        found.append(None if wanted is None or wanted == storage.storage_of(buffer) else wanted)
    return tuple(found)


def seen_in(view: View, wanted: Storage | None, buffer: Buffer | None = None) -> View:
    """The view of `buffer`, or of a new one, which holds the same values in another storage."""
    if wanted is None:
        return view if buffer is None or buffer is view.buffer else view._replace(buffer=buffer)
    route = storage.route_of(view)
    assert route is not None
    return storage.relaid(
        view, route, wanted, buffer or Buffer("temporary", wanted.operand(view.buffer.operand))
    )


def _in_blocks(view: View, frame: Frame, block: int) -> View:
    if len(view.shape) > len(frame):
        return view
    channel = frame.index("C")
    return storage.split(
        view, channel, view.shape[channel] if view.shape[channel] % block else block
    )


def posed(step: Step, frames: Frames | None, mode: Mode, views: Sequence[View]) -> Step:
    """The step over views in the mode's storages, stated as a caller would in that layout."""
    count, roles = len(step.inputs), step.axis_roles
    if frames is None or mode == AS_WRITTEN:
        return step._replace(inputs=tuple(views[:count]), outputs=tuple(views[count:]))
    views, block = list(views), mode.block
    framed = {at: frame for at, frame in enumerate(frames) if frame is not None}
    if block:
        for at, frame in framed.items():
            views[at] = _in_blocks(views[at], frame, block)
    options = None if step.expr else dict(step.call.options)
    if options and roles and roles.layout:
        layout, letters = mode.write or mode.read, framed[0]
        assert layout is not None
        order = [letters.index(letter) for letter in layout.axes if letter in letters]
        options["layout"] = "".join(letters[axis] or "" for axis in order)
        if block:
            order.append(len(letters))
            read, written = views[0].shape[-1], views[-1].shape[-1]
            options["layout"] += f"{read}c"
            options |= {"result_block": written} if written != read else {}
        for at in framed:
            views[at] = views[at].transposed(order)
    elif options and roles and block:
        options["axis"] = roles.combined
    return step._replace(inputs=tuple(views[:-1]), outputs=(views[-1],), options=options)


def layout_name(view: View, frame: Frame | None, asked: Layout | None) -> str | None:
    """What the layout of a view is, before posing. Of names that fit alike, the `asked` one."""
    if frame is None or None in frame:
        return None
    letters = "".join(dict.fromkeys(letter or "" for letter in frame))
    strides = {
        x: abs(s) for x, n, s in zip(frame, view.shape, view.strides, strict=False) if n > 1 and s
    }
    preferred = "".join(sorted(letters, key=asked.axes.find)) if asked else letters
    moving = iter(sorted((x for x in preferred if x in strides), key=lambda x: -strides[x]))
    name = "".join(next(moving) if x in strides else x for x in preferred)
    if len(view.shape) > len(frame):
        return f"{name}{view.shape[-1]}c"
    if asked and asked.block and "C" in frame and view.shape[frame.index("C")] % asked.block == 0:
        route = storage.route_of(view)
        wanted = route and storage.storage_for(route, view.buffer.operand.shape, frame, asked)
        if wanted == storage.storage_of(view.buffer):
            return f"{preferred}{asked.block}c"
    return name
