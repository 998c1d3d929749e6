"""Describes a buffer's memory order, and recomputes its views' strides for another order.

Strides hold for one order only, so a view is first turned into an `IndexMap`, which holds for any.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from kernelwise.core.arrays import shapes
from kernelwise.core.arrays.dtypes import uint8
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.shapes import Shape, Strides
from kernelwise.core.kernels.problem import Operand
from kernelwise.graph.lower.views import Buffer, View

Labels: TypeAlias = tuple[str | None, ...]
"""A letter such as N, C or H for each axis of a view. A split axis repeats its letter."""
_Dense: TypeAlias = tuple[Shape, Strides, int]  # a buffer's shape, strides and item size


class MemoryOrder(NamedTuple):
    """The axes longer than one, outermost first. A `block` of the `axis` lies inside them all."""

    axes: tuple[int, ...]
    axis: int | None = None
    block: int | None = None

    def operand(self, like: Operand) -> Operand:
        """The dense operand in this order. In a blocked order, the block is one more axis."""
        shape, order = like.shape, [a for a in range(like.ndim) if a not in self.axes]
        order += self.axes
        if self.axis is not None and self.block:
            order.append(len(shape))
            shape = split_shape(shape, self.axis, self.block)
        return Operand(like.dtype, shape, shapes.dense_strides(shape, like.dtype.itemsize, order))


class Run(NamedTuple):
    """A run of `extent` indices along one of the buffer's axes, `step` apart."""

    axis: int
    step: int
    extent: int


class IndexMap(NamedTuple):
    """A view in its buffer's coordinates. An axis that a reshape merged has several runs."""

    start: tuple[int, ...]
    runs: tuple[tuple[Run, ...], ...]  # for each of the view's axes, outermost first


def split_shape(shape: Shape, axis: int, block: int) -> Shape:
    return (*shape[:axis], shape[axis] // block, *shape[axis + 1 :], block)


def split(view: View, axis: int, block: int) -> View:
    """The same elements, with blocks of one axis along a new last one."""
    stride = view.strides[axis]
    strides = (*view.strides[:axis], stride * block, *view.strides[axis + 1 :], stride)
    return view._replace(shape=split_shape(view.shape, axis, block), strides=strides)


@lru_cache(maxsize=4096)
def _dense_order(shape: Shape, strides: Strides, itemsize: int) -> MemoryOrder | None:
    """None if the buffer has gaps, repeats or no elements."""
    order = sorted((a for a, n in enumerate(shape) if n != 1), key=lambda a: -strides[a])
    extents, steps = tuple(shape[a] for a in order), tuple(strides[a] for a in order)
    dense = shapes.is_contiguous(extents, steps, itemsize)
    return MemoryOrder(tuple(order)) if dense and 0 not in shape else None


def _runs(extent: int, stride: int, axes: Sequence[Run]) -> tuple[Run, ...] | None:
    """The runs of a view's axis. `axes` are the buffer's, outermost first, stepping in bytes."""
    runs: tuple[Run, ...] = ()
    while extent > 1 and stride:
        along = next((axis for axis in axes if axis.step <= abs(stride)), None)
        if along is None or stride % along.step:
            return None
        step = stride // along.step
        if (extent - 1) * abs(step) < along.extent:
            return Run(along.axis, step, extent), *runs
        count, rest = divmod(along.extent, step)
        if rest or count < 2 or extent % count:
            return None
        runs = (Run(along.axis, step, count), *runs)
        extent, stride = extent // count, along.step * along.extent
    return runs


@lru_cache(maxsize=4096)
def _index_map(whole: _Dense, offset: int, shape: Shape, strides: Strides) -> IndexMap | None:
    own, (whole_shape, whole_strides, _) = _dense_order(*whole), whole
    if own is None or 0 in shape:
        return None
    axes = [Run(axis, whole_strides[axis], whole_shape[axis]) for axis in own.axes]
    start = [0] * len(whole_shape)
    for axis, stride, _ in axes:
        start[axis], offset = divmod(offset, stride)
    runs = [_runs(extent, stride, axes) for extent, stride in zip(shape, strides, strict=True)]
    walked = tuple(each for each in runs if each is not None)
    if offset or len(walked) < len(runs):
        return None
    for axis, _, extent in axes:
        reaches = [(n - 1) * step for each in walked for a, step, n in each if a == axis]
        low, high = (start[axis] + sum(pick(r, 0) for r in reaches) for pick in (min, max))
        if low < 0 or high >= extent:
            return None
    return IndexMap(tuple(start), walked)


def index_map(view: View) -> IndexMap | None:
    """None for a view that makes sense only in the buffer's own memory order."""
    buffer, offset, dtype, shape, strides = view
    whole = buffer.operand
    if dtype != whole.dtype:
        return None
    return _index_map((whole.shape, whole.strides, dtype.itemsize), offset, shape, strides)


def _strides(index: IndexMap, strides: Strides) -> Strides | None:
    """The view's strides, given its buffer's. None if an axis would need more than one."""
    result = []
    for runs in index.runs:
        stride = reach = runs[-1].step * strides[runs[-1].axis] if runs else 0
        for axis, step, extent in reversed(runs):
            if step * strides[axis] != reach:
                return None
            reach *= extent
        result.append(stride)
    return tuple(result)


def _takes_whole_blocks(index: IndexMap, channel: int, shape: Shape, block: int) -> bool:
    if len(index.runs[channel]) != 1:
        return False
    ((axis, step, extent),) = index.runs[channel]
    alone = sum(run.axis == axis for runs in index.runs for run in runs) == 1
    aligned = not any(n % block for n in (extent, index.start[axis], shape[axis]))
    return alone and step == 1 and aligned


@lru_cache(maxsize=4096)
def _order_for(index: IndexMap, shape: Shape, labels: Labels, layout: Layout) -> MemoryOrder | None:
    ranked = sorted(range(len(labels)), key=lambda at: layout.axes.find(labels[at] or "?"))
    walked = dict.fromkeys(run.axis for at in ranked for run in index.runs[at])
    axes = (*(a for a, n in enumerate(shape) if n != 1 and a not in walked), *walked)
    order = MemoryOrder(axes)
    if layout.block and any(index.runs[at] for at, letter in enumerate(labels) if letter == "C"):
        channel = labels.index("C")
        if labels.count("C") > 1 or not _takes_whole_blocks(index, channel, shape, layout.block):
            return None
        axis = index.runs[channel][0].axis
        if shape[axis] == layout.block:
            order = MemoryOrder((*(a for a in axes if a != axis), axis))
        elif axis != axes[-1] and layout.block > 1:
            order = MemoryOrder(axes, axis, layout.block)
    return order if can_view(order, shape, index) else None


def order_giving(view: View, labels: Labels, layout: Layout) -> MemoryOrder | None:
    """The memory order in which the view's buffer gives the view this layout, if any does."""
    index = index_map(view)
    return index and _order_for(index, view.buffer.operand.shape, labels, layout)


def has_order(buffer: Buffer, order: MemoryOrder | None) -> bool:
    whole = buffer.operand
    return order == _dense_order(whole.shape, whole.strides, whole.dtype.itemsize)


def can_view(order: MemoryOrder, shape: Shape, index: IndexMap) -> bool:
    """Whether the view can still be strided if a buffer of this shape has this memory order."""
    if order.block:
        along = [at for at, runs in enumerate(index.runs) if runs and runs[0].axis == order.axis]
        if not along or not _takes_whole_blocks(index, along[0], shape, order.block):
            return False
    return _strides(index, order.operand(Operand(uint8, shape)).strides) is not None


def axis_along(index: IndexMap, axis: int | None) -> int:
    """The axis of the view that walks one of the buffer's."""
    return next(at for at, runs in enumerate(index.runs) if runs and runs[0].axis == axis)


def reorder_view(view: View, order: MemoryOrder | None, buffer: Buffer | None = None) -> View:
    """The same view of `buffer`, or of a new one, in another memory order. Blocks split it too."""
    if order is None:
        return view._replace(buffer=buffer) if buffer else view
    index = index_map(view)
    buffer = buffer or Buffer("temporary", order.operand(view.buffer.operand))
    assert index is not None
    own, start = buffer.operand.strides, list(index.start)
    strides, shape = _strides(index, own), view.shape
    assert strides is not None
    if order.axis is not None and order.block:
        channel = axis_along(index, order.axis)
        start[order.axis] //= order.block
        shape, strides = split_shape(shape, channel, order.block), (*strides, own[-1])
    offset = sum(at * stride for at, stride in zip(start, own, strict=False))
    return View(buffer, offset, view.dtype, shape, strides)


def _fill_labels(found: list[str | None], names: Labels, free: Sequence[bool]) -> Labels:
    """Broadcast axes and axes of extent 1 take the unused labels, if there is one for each."""
    spare = [letter for letter, left in zip(names, free, strict=True) if left]
    if len(spare) != found.count(None):
        return tuple(found)
    return tuple(letter or spare.pop(0) for letter in found)


def view_labels(view: View, names: Labels) -> Labels | None:
    """A view's axis labels, given its buffer's."""
    if (index := index_map(view)) is None:
        return None
    found = [names[runs[0].axis] if runs else None for runs in index.runs]
    mixed = any(len({names[run.axis] == "C" for run in runs}) > 1 for runs in index.runs)
    walked = {run.axis for runs in index.runs for run in runs}
    labels = _fill_labels(found, names, [axis not in walked for axis in range(len(names))])
    unknown = any(letter is None and n > 1 for letter, n in zip(labels, view.shape, strict=True))
    return None if mixed or unknown or "C" not in labels else labels


def buffer_labels(view: View, labels: Labels) -> Labels | None:
    """A buffer's axis labels, given those of a view."""
    if (index := index_map(view)) is None:
        return None
    found: list[str | None] = [None] * view.buffer.operand.ndim
    for letter, runs in zip(labels, index.runs, strict=True):
        for run in runs:
            found[run.axis] = letter
    return _fill_labels(found, labels, [not runs for runs in index.runs])
