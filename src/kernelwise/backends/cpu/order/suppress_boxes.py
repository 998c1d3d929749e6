"""The kernel for non-maximum suppression. A unit of work is one class in one image."""

from functools import partial
from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel
from kernelwise.backends.cpu.index.lanes import each_once
from kernelwise.backends.cpu.order.keys import Order
from kernelwise.backends.cpu.order.select import Selection, select_best
from kernelwise.backends.cpu.order.sort import MAX_INSERTED, Entries, entries_bytes
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths import arithmetic, casts
from kernelwise.core.arrays.dtypes import boolean, int32, int64, uint8
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Number

_GROWTH = 8  # of the number of boxes that are sorted, from one round to the next


class _Style(NamedTuple):
    order: Order  # of the scores
    centred: bool
    names: tuple[str, ...]
    limit_dtype: np.dtype


class _Sizes(NamedTuple):
    classes: Number
    boxes: Number
    most: Number


class _Box(NamedTuple):
    """One box, or a vector of them."""

    left: Value
    top: Value
    right: Value
    bottom: Value
    area: Value


def _load_box(place: Pointer, centred: bool) -> _Box:
    a, b = place.load(0, 2), place.load(2, 2)
    if centred:
        low, high = a - b / 2, a + b / 2
    else:
        low, high = arithmetic.minimum(a, b), arithmetic.maximum(a, b)
    width, height = (high - low).split(1)
    return _Box._make([*low.split(1), *high.split(1), width * height])


def _overlap(a: _Box, b: _Box, threshold: Value) -> Value:
    k = threshold.k
    width = k.min(a.right, b.right) - k.max(a.left, b.left)
    height = k.min(a.bottom, b.bottom) - k.max(a.top, b.top)
    shared = width * height
    return (width > 0) & (shared > 0) & (shared / (a.area + b.area - shared) > threshold)


class _KeptBoxes:
    """The boxes that are kept so far, with an array for each field."""

    def __init__(self, k: KernelBuilder, scratch: Pointer, most: Value) -> None:
        self._k, self._lanes, self.count = k, k.lanes(scratch.dtype), k.variable(0)
        self._fields = [scratch + n * (most + self._lanes) for n in range(len(_Box._fields))]

    def overlap(self, box: _Box, threshold: Value) -> Value:
        k = self._k
        at, found = k.variable(0), k.variable(k.constant(False, boolean))
        for _ in k.loop_while(lambda: ~found.value & (at.value < self.count.value)):
            earlier = _Box._make(field.load(at.value) for field in self._fields)
            found.value = _overlap(earlier, box, threshold).any()
            at.value += self._lanes
        return found.value

    def add(self, box: _Box) -> None:
        """Copies of the box fill the rest of the last vector, so that it needs no mask."""
        for field, value in zip(self._fields, box, strict=True):
            field.store(self.count.value, value.spread(self._lanes))
        self.count.value += 1


def _keep_best(
    k: KernelBuilder, style: _Style, sizes: _Sizes, unit: Value, limit: Value, out: Pointer
) -> Value:
    """Write the indices of the boxes that are kept, and return how many there are."""
    order, total = style.order, sizes.boxes
    boxes = order.array(k, 0) + unit // sizes.classes * total * 4
    scores, threshold, below = order.array(k, 1) + unit * total, order.array(k, 2).scalar(), None
    if "score_threshold" in style.names:
        below = order._replace(nan_first=True).key(order.array(k, 3).scalar())
    entries = Entries(k, k.array(len(style.names) + 1, uint8), total, order.key_dtype, int32)
    kept = _KeptBoxes(k, entries.end.view(order.dtype), sizes.most)
    rank, candidates = k.variable(0), k.variable(total)

    def goes_on(stop: Value) -> Value:
        return (rank.value < stop) & (kept.count.value < limit)

    # A low limit is mostly reached among the best few, so each round sorts only some more of them.
    for _ in k.loop_while(lambda: goes_on(candidates.value)):
        wanted = k.min(total, (rank.value + limit) * _GROWTH + MAX_INSERTED)
        selection = Selection(total, wanted, k.min(total, 2 * wanted))
        count = select_best(k, order, scores, entries, selection, below)
        candidates.value = k.where(count < wanted, count, total)
        for _ in k.loop_while(partial(goes_on, count)):
            position = entries.position(rank.value)
            box = _load_box(boxes + position * 4, style.centred)
            with k.when(~kept.overlap(box, threshold)):
                out.store(kept.count.value, position.convert(int32))
                kept.add(box)
            rank.value += 1
    return kept.count.value


def _suppress(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    limit = sizes.most
    if "limit" in style.names:
        given = k.array(len(style.names) - 1, casts.carrier(style.limit_dtype)).scalar()
        limit = k.min(limit, casts.cast(given, style.limit_dtype, int64))
    for unit in k.range(k.begin, k.end):
        out = k.array(len(style.names), int32) + unit * sizes.most
        kept = _keep_best(k, style, sizes, unit, limit, out)
        for at, lanes in each_once(k, kept, sizes.most, k.lanes(int32)):
            out.store(at, k.constant(-1, int32, lanes))


@dense_kernel("suppress_boxes")
def simd_suppress(problem: Problem[None], plan: DensePlan) -> None:
    scores, most = problem.inputs[1], problem.options["most"]
    (images, classes, boxes), order = scores.shape, Order(scores.dtype, descending=True)
    style = _Style(order, bool(problem.options["centred"]), problem.names, problem.inputs[-1].dtype)
    kept_bytes = len(_Box._fields) * (most * scores.dtype.itemsize + target().isa.vector_bytes)
    scratch = entries_bytes(boxes, order.key_dtype, int32) + kept_bytes
    plan.launch(_suppress, style, _Sizes(classes, boxes, most), images * classes, scratch)
