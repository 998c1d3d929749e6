"""suppress_boxes: the non-maximum suppression that follows an object detector."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import Sample, Work
from kernelwise.ops.internal import InternalOp


def _corners(boxes: np.ndarray, centred: bool) -> tuple[np.ndarray, np.ndarray]:
    a, b = boxes[..., :2], boxes[..., 2:]
    return (a - b / 2, a + b / 2) if centred else (np.minimum(a, b), np.maximum(a, b))


def _overlaps(low: np.ndarray, high: np.ndarray, box: int, threshold: Any) -> np.ndarray:
    """Which boxes have an intersection over union with this one that exceeds the threshold."""
    sides = np.minimum(high, high[box]) - np.maximum(low, low[box])
    shared, areas = sides.prod(1), (high - low).prod(1)
    union = areas + areas[box] - shared
    return np.asarray((sides > 0).all(1) & (shared > 0) & (shared / union > threshold))


class SuppressBoxes(InternalOp):
    """For each image and class, the indices of the boxes that are kept, best first, and then -1.

    `boxes` is (images, boxes, 4) and `scores` is (images, classes, boxes). The other operands have
    one element. At most `most` boxes are kept, and at most `limit`. Equal scores go by index.
    """

    name = "suppress_boxes"
    operands = ("boxes", "scores", "iou_threshold", "score_threshold", "limit")

    def describe(self, problem: Problem[None], out: Operand | None) -> None:
        (boxes, scores, *numbers), most = problem.inputs, problem.options["most"]
        named = zip(problem.names, problem.inputs, strict=True)
        self.require_floats(*(x for name, x in named if name != "limit"))
        self.require_real(*numbers)
        if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ShapeError(
                f"suppress_boxes: {boxes} and {scores} must be (images, boxes, 4) and "
                "(images, classes, boxes)"
            )
        if any(x.size != 1 for x in numbers) or most < 0:
            raise ShapeError("suppress_boxes: a threshold or limit must be one number")
        self.set_output(problem, out, Operand(dtypes.int32, (*scores.shape[:2], most)))

    def reference(self, problem: Problem[None], inputs: Sequence[Any]) -> np.ndarray:
        boxes, scores, *numbers = inputs
        given = {n: np.ravel(x)[0] for n, x in zip(problem.names[2:], numbers, strict=True)}
        result = np.full(problem.output.shape, -1, np.int32)
        limit = min(given.get("limit", np.inf), result.shape[2])
        for image, kind in np.ndindex(result.shape[:2]):
            own, count = scores[image, kind], 0
            waiting = np.argsort(-own, kind="stable")
            if "score_threshold" in given:
                waiting = waiting[own[waiting] > given["score_threshold"]]
            while len(waiting) and count + 1 <= limit:
                result[image, kind, count], count = waiting[0], count + 1
                corners = _corners(boxes[image, waiting], problem.options["centred"])
                waiting = waiting[1:][~_overlaps(*corners, 0, given["iou_threshold"])[1:]]
        return result

    def work(self, problem: Problem[None]) -> Work:
        return Work(4 * problem.inputs[1].size, super().work(problem).bytes)

    def samples(self) -> Iterator[Sample]:
        for n in (0, 1, 7, 17, 65, 300):
            shapes = {"boxes": (2, n, 4), "scores": (2, 3, n), "iou_threshold": ()}
            yield Sample(shapes, {"most": n})
            yield Sample(shapes | {"score_threshold": (1,)}, {"most": 20, "centred": True})
        crowded = {"boxes": (1, 2000, 4), "scores": (1, 2, 2000), "iou_threshold": ()}
        yield from (Sample(crowded, {"most": most}) for most in (3, 40))
        yield Sample(shapes | {"limit": ()}, {"most": 5})
