"""How a buffer's elements lie in memory, and what its views become when they lie otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.dtypes import uint8
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.kernels.problem import Operand
from kernelwise.graph.lower.views import Buffer, View

Frame: TypeAlias = tuple[str | None, ...]
"""The layout's letter for each axis of a view. An axis that was split repeats its letter."""


class Storage(NamedTuple):
    """The axes longer than one, outermost first. A `block` of the `axis` lies inside them all."""

    order: tuple[int, ...]
    axis: int | None = None
    block: int | None = None

    def operand(self, like: Operand) -> Operand:
        """A blocked one has the block as one more axis."""
        shape, order = like.shape, [a for a in range(like.ndim) if a not in self.order]
        order += self.order
        if self.axis is not None and self.block:
            order.append(len(shape))
            shape = split_shape(shape, self.axis, self.block)
        return Operand(like.dtype, shape, shapes.dense_strides(shape, like.dtype.itemsize, order))


class Leg(NamedTuple):
    """`extent` places along one of the buffer's axes, `step` apart."""

    axis: int
    step: int
    extent: int


class Route(NamedTuple):
    """A view in its buffer's coordinates. An axis that a reshape merged has several legs."""

    start: tuple[int, ...]
    legs: tuple[tuple[Leg, ...], ...]  # for each of the view's axes, outermost first


def split_shape(shape: Shape, axis: int, block: int) -> Shape:
    return (*shape[:axis], shape[axis] // block, *shape[axis + 1 :], block)


def split(view: View, axis: int, block: int) -> View:
    """The same elements, with blocks of one axis along a new last one."""
    stride = view.strides[axis]
    strides = (*view.strides[:axis], stride * block, *view.strides[axis + 1 :], stride)
    return view._replace(shape=split_shape(view.shape, axis, block), strides=strides)


@lru_cache(maxsize=4096)
def _dense_storage(shape: Shape, strides: Strides, itemsize: int) -> Storage | None:
    order = sorted((a for a, n in enumerate(shape) if n != 1), key=lambda a: -strides[a])
    dense = shapes.is_contiguous(
        tuple(shape[a] for a in order), tuple(strides[a] for a in order), itemsize
    )
    return Storage(tuple(order)) if dense and 0 not in shape else None


def storage_of(buffer: Buffer) -> Storage | None:
    """None if it has gaps, repeats or no elements."""
    operand = buffer.operand
    return _dense_storage(operand.shape, operand.strides, operand.dtype.itemsize)


def _legs(extent: int, stride: int, axes: Sequence[Leg]) -> tuple[Leg, ...] | None:
    """`axes` are the buffer's, outermost first, with their strides as steps."""
    legs: tuple[Leg, ...] = ()
    while extent > 1 and stride:
        along = next((axis for axis in axes if axis.step <= abs(stride)), None)
        if along is None or stride % along.step:
            return None
        step = stride // along.step
        if (extent - 1) * abs(step) < along.extent:
            return Leg(along.axis, step, extent), *legs
        count, rest = divmod(along.extent, step)
        if rest or count < 2 or extent % count:
            return None
        legs = (Leg(along.axis, step, count), *legs)
        extent, stride = extent // count, along.step * along.extent
    return legs


@lru_cache(maxsize=4096)
def _route(
    whole_shape: Shape,
    whole_strides: Strides,
    itemsize: int,
    offset: int,
    shape: Shape,
    strides: Strides,
) -> Route | None:
    own = _dense_storage(whole_shape, whole_strides, itemsize)
    if own is None or 0 in shape:
        return None
    axes = [Leg(axis, whole_strides[axis], whole_shape[axis]) for axis in own.order]
    start = [0] * len(whole_shape)
    for axis, stride, _ in axes:
        start[axis], offset = divmod(offset, stride)
    legs = [_legs(extent, stride, axes) for extent, stride in zip(shape, strides, strict=True)]
    walked = tuple(each for each in legs if each is not None)
    if offset or len(walked) < len(legs):
        return None
    for axis, _, extent in axes:
        reaches = [(n - 1) * step for each in walked for a, step, n in each if a == axis]
        low, high = (start[axis] + sum(pick(r, 0) for r in reaches) for pick in (min, max))
        if low < 0 or high >= extent:
            return None
    return Route(tuple(start), walked)


def route_of(view: View) -> Route | None:
    """None for a view that makes sense only in the buffer's own storage."""
    buffer, offset, dtype, shape, strides = view
    whole = buffer.operand
    if dtype != whole.dtype:
        return None
    return _route(whole.shape, whole.strides, dtype.itemsize, offset, shape, strides)


def _strides(route: Route, strides: Strides) -> Strides | None:
    """None if the legs of an axis no longer run on from each other."""
    result = []
    for legs in route.legs:
        stride = reach = legs[-1].step * strides[legs[-1].axis] if legs else 0
        for axis, step, extent in reversed(legs):
            if step * strides[axis] != reach:
                return None
            reach *= extent
        result.append(stride)
    return tuple(result)


def _takes_whole_blocks(route: Route, channel: int, shape: Shape, block: int) -> bool:
    if len(route.legs[channel]) != 1:
        return False
    ((axis, step, extent),) = route.legs[channel]
    alone = sum(leg.axis == axis for legs in route.legs for leg in legs) == 1
    return (
        alone and step == 1 and not any(n % block for n in (extent, route.start[axis], shape[axis]))
    )


@lru_cache(maxsize=4096)
def storage_for(route: Route, shape: Shape, frame: Frame, layout: Layout) -> Storage | None:
    """In which a buffer of this shape would give the view this layout, if any would."""
    ranked = sorted(range(len(frame)), key=lambda at: layout.axes.find(frame[at] or "?"))
    walked = dict.fromkeys(leg.axis for at in ranked for leg in route.legs[at])
    order = (*(a for a, n in enumerate(shape) if n != 1 and a not in walked), *walked)
    storage = Storage(order)
    if layout.block and any(route.legs[at] for at, letter in enumerate(frame) if letter == "C"):
        channel = frame.index("C")
        if frame.count("C") > 1 or not _takes_whole_blocks(route, channel, shape, layout.block):
            return None
        axis = route.legs[channel][0].axis
        if shape[axis] == layout.block:
            storage = Storage((*(a for a in order if a != axis), axis))
        elif axis != order[-1] and layout.block > 1:
            storage = Storage(order, axis, layout.block)
    return storage if admits(storage, shape, route) else None


def admits(storage: Storage, shape: Shape, route: Route) -> bool:
    """Whether a buffer of this shape can have the storage and still be viewed along the route."""
    if storage.block:
        along = [at for at, legs in enumerate(route.legs) if legs and legs[0].axis == storage.axis]
        if not along or not _takes_whole_blocks(route, along[0], shape, storage.block):
            return False
    return _strides(route, storage.operand(Operand(uint8, shape)).strides) is not None


def axis_along(route: Route, axis: int | None) -> int:
    """The axis of the view that walks one of the buffer's."""
    return next(at for at, legs in enumerate(route.legs) if legs and legs[0].axis == axis)


def relaid(view: View, route: Route, storage: Storage, buffer: Buffer) -> View:
    """The view of a buffer that has this storage. Of a blocked one, it is split likewise."""
    own, start = buffer.operand.strides, list(route.start)
    strides, shape = _strides(route, own), view.shape
    assert strides is not None
    if storage.axis is not None and storage.block:
        channel = axis_along(route, storage.axis)
        start[storage.axis] //= storage.block
        shape, strides = split_shape(shape, channel, storage.block), (*strides, own[-1])
    offset = sum(at * stride for at, stride in zip(start, own, strict=False))
    return View(buffer, offset, view.dtype, shape, strides)


def _completed(found: list[str | None], letters: Frame, free: Sequence[bool]) -> Frame:
    """Axes of one, and broadcast ones, take the letters that are left over if they are as many."""
    spare = [letter for letter, left in zip(letters, free, strict=True) if left]
    if len(spare) != found.count(None):
        return tuple(found)
    return tuple(letter or spare.pop(0) for letter in found)


def view_letters(view: View, letters: Frame) -> Frame | None:
    """A view's frame, given its buffer's."""
    if (route := route_of(view)) is None:
        return None
    found = [letters[legs[0].axis] if legs else None for legs in route.legs]
    mixed = any(len({letters[leg.axis] == "C" for leg in legs}) > 1 for legs in route.legs)
    walked = {leg.axis for legs in route.legs for leg in legs}
    frame = _completed(found, letters, [axis not in walked for axis in range(len(letters))])
    unknown = any(letter is None and n > 1 for letter, n in zip(frame, view.shape, strict=True))
    return None if mixed or unknown or "C" not in frame else frame


def buffer_letters(view: View, frame: Frame) -> Frame | None:
    """A buffer's frame, given that of a view."""
    if (route := route_of(view)) is None:
        return None
    found: list[str | None] = [None] * view.buffer.operand.ndim
    for letter, legs in zip(frame, route.legs, strict=True):
        for leg in legs:
            found[leg.axis] = letter
    return _completed(found, frame, [not legs for legs in route.legs])
