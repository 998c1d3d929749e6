"""Ops whose result has a size that depends on their inputs' values."""

from math import prod

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import maximum, minimum
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.arguments import axis_of
from kernelwise.frontends.onnx.operators.declare import NodeInfo, SizedByData, operator
from kernelwise.graph.ir import builder, composites, indexing, ordering
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply, call


@operator("NonZero", moves_data=True)
def non_zero(node: NodeInfo) -> SizedByData:
    node.output_dtypes[0] = dtypes.int64

    def measure(x: Value) -> list[Value]:
        mask = builder.cast(x, dtypes.boolean)
        return [indexing.count_set(mask), mask]

    return SizedByData(measure, lambda count, mask: call("nonzero", mask, count=count), 1)


def _along(x: Value, axis: int | None) -> tuple[Value, int]:
    """Without an axis, an op works on the flattened tensor."""
    return (reshape(x, [prod(x.shape)]), 0) if axis is None else (x, axis_of(axis, x))


@operator("Compress", moves_data=True)
def compress(node: NodeInfo) -> SizedByData:
    along = node.get("axis")

    def measure(x: Value, condition: Value) -> list[Value]:
        x, axis = _along(x, along)
        if len(condition.shape) != 1:
            raise ModelError("the condition must have one axis")
        # As in ONNX Runtime, a condition that is longer than the axis is cut.
        condition = builder.index(condition, slice(x.shape[axis]))
        return [indexing.count_set(condition), x, condition]

    def finish(count: int, x: Value, condition: Value) -> Value:
        positions = indexing.set_positions(condition, count)
        return call("gather", x, positions, axis=axis_of(along or 0, x))

    return SizedByData(measure, finish, 2)


@operator("Unique", moves_data=True)
def unique(node: NodeInfo) -> SizedByData:
    along, by_value = node.get("axis"), node.flag("sorted")
    node.output_dtypes.update(dict.fromkeys((1, 2, 3), dtypes.int64))

    def measure(x: Value) -> list[Value]:
        x, axis = _along(x, along)
        order, is_new = ordering.sort_slices(x, axis)
        return [indexing.count_set(is_new), x, order, is_new]

    def finish(count: int, x: Value, order: Value, is_new: Value) -> list[Value]:
        found = ordering.distinct(order, is_new, count, by_value)
        return [call("gather", x, found.first, axis=axis_of(along or 0, x)), *found]

    return SizedByData(measure, finish, 3)


@operator("NonMaxSuppression")
def non_max_suppression(node: NodeInfo) -> SizedByData:
    centred = node.flag("center_point_box")
    fixed_limit, fixed_iou = node.constant(2), node.constant(3)
    node.output_dtypes[0] = dtypes.int64
    if fixed_iou is not None and not ((fixed_iou >= 0) & (fixed_iou <= 1)).all():
        node.refuse(f"iou_threshold={fixed_iou}, which is not between 0 and 1,")

    def measure(
        boxes: Value,
        scores: Value,
        limit: Value | None = None,
        iou: Value | None = None,
        score: Value | None = None,
    ) -> list[Value]:
        most = 0 if limit is None else prod(scores.shape[2:])
        if fixed_limit is not None and fixed_limit.size == 1:
            most = minimum(most, maximum(0, fixed_limit.item()))
        iou = np.zeros((), scores.dtype) if iou is None else iou
        kept = call("suppress_boxes", boxes, scores, iou, score, limit, most=most, centred=centred)
        return [indexing.count_set(apply("greater_equal", kept, 0)), kept]

    def finish(count: int, kept: Value) -> Value:
        places = indexing.set_positions(apply("greater_equal", kept, 0), count)
        boxes = builder.cast(
            call("gather", reshape(kept, [prod(kept.shape)]), places), dtypes.int64
        )
        lists = apply("floor_divide", places, kept.shape[2])
        images, classes = (
            apply(row, lists, kept.shape[1]) for row in ("floor_divide", "remainder")
        )
        return builder.concatenate(
            [composites.along_axis(x, 0, 2) for x in (images, classes, boxes)], 1
        )

    return SizedByData(measure, finish, 1)
