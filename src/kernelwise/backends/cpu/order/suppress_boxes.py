"""The kernel for non-maximum suppression. A unit of work is one class in one image."""

from typing import NamedTuple

import numpy as np

from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel
from kernelwise.backends.cpu.index.lanes import each_once
from kernelwise.backends.cpu.order.keys import Order, find_first
from kernelwise.backends.cpu.order.sort import Entries, entries_bytes
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths import arithmetic, casts
from kernelwise.core.arrays.dtypes import boolean, int32, int64, uint8
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Number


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


def _list_candidates(
    k: KernelBuilder, style: _Style, scores: Pointer, boxes: Value, entries: Entries
) -> Value:
    """Enter the boxes whose scores pass the threshold, and return how many there are."""
    order = style.order
    if "score_threshold" not in style.names:
        for box in k.range(boxes):
            entries.put(box, order.key(scores.scalar(box)), box)
        return boxes
    bound = order._replace(nan_first=True).key(order.array(k, 3).scalar())
    at, count = k.variable(0), k.variable(0)

    def passes(start: Value, lanes: int) -> Value:
        return order.key(scores.load(start, lanes)) < bound

    for _ in k.loop_while(lambda: at.value < boxes):
        found = find_first(k, at.value, boxes, k.lanes(order.dtype), passes)
        with k.when(found < boxes):
            entries.put(count.value, order.key(scores.scalar(found)), found)
            count.value += 1
        at.value = found + 1
    return count.value


def _keep_best(
    k: KernelBuilder, style: _Style, sizes: _Sizes, unit: Value, limit: Value, out: Pointer
) -> Value:
    """Write the indices of the boxes that are kept, and return how many there are."""
    order, lanes = style.order, k.lanes(style.order.dtype)
    boxes, threshold = (
        order.array(k, 0) + unit // sizes.classes * sizes.boxes * 4,
        order.array(k, 2),
    )
    entries = Entries(k, k.array(len(style.names) + 1, uint8), sizes.boxes, order.key_dtype, int32)
    fields = [entries.end.view(order.dtype) + n * (sizes.most + lanes) for n in range(5)]
    count = _list_candidates(k, style, order.array(k, 1) + unit * sizes.boxes, sizes.boxes, entries)
    entries.sort(count)
    rank, kept = k.variable(0), k.variable(0)
    for _ in k.loop_while(lambda: (rank.value < count) & (kept.value < limit)):
        position = entries.position(rank.value)
        box, rank.value = _load_box(boxes + position * 4, style.centred), rank.value + 1
        at, free = k.variable(0), k.variable(k.constant(True, boolean))
        for _ in k.loop_while(lambda: free.value & (at.value < kept.value)):  # noqa: B023
            earlier = _Box._make(field.load(at.value) for field in fields)
            with k.when(_overlap(earlier, box, threshold.scalar()).any()):
                free.value = False
            at.value += lanes
        with k.when(free.value):
            # Copies of the box fill the rest of the last vector, so that it needs no mask.
            for field, value in zip(fields, box, strict=True):
                field.store(kept.value, value.spread(lanes))
            out.store(kept.value, position.convert(int32))
            kept.value += 1
    return kept.value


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
