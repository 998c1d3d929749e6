"""Ops that interpolate an image at given points."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from kernelwise.core.errors import ArgumentError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.definition import Sample, Work, coarsest
from kernelwise.ops.gather import within_axis
from kernelwise.ops.internal import InternalOp

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
PADDINGS = ("zeros", "border", "reflection")
_CUBIC = -0.75  # the parameter of Keys's kernel, as in PyTorch


def tap_weights(mode: str, t: Any) -> list[Any]:
    """The weights for a point that lies `t` beyond a pixel, an array or a kernel's value."""
    if mode == "linear":
        return [1 - t, t]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((_CUBIC * d - 5 * _CUBIC) * d + 8 * _CUBIC) * d - 4 * _CUBIC for d in (t + 1, 2 - t)]
    return [far[0], *near, far[1]]


def _largest_finite(x: np.ndarray) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _taps(along: np.ndarray, extent: int, options: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Along one axis, each tap's pixel, its weight, and whether it counts."""
    mode, aligned, padding = options["mode"], options["align_corners"], options["padding"]
    at = (along + 1) / 2 * (extent - 1) if aligned else ((along + 1) * extent - 1) / 2
    first, weights = np.rint(at), [np.ones_like(at)]
    if mode != "nearest":
        first = np.floor(at)
        weights = tap_weights(mode, np.nan_to_num(at - first))
    for step, weight in enumerate(weights, start=-(mode == "cubic")):
        pixel = first + step
        inside = (pixel >= 0) & (pixel <= extent - 1) | (padding != "zeros")
        if padding == "reflection":
            period = max(1, 2 * (extent - aligned))
            pixel = pixel - np.floor(pixel / period) * period
            pixel = np.minimum(pixel, period - (not aligned) - pixel)
        yield np.nan_to_num(pixel).clip(0, extent - 1).astype(np.intp), weight, inside


class GridSample(InternalOp):
    """As PyTorch's `grid_sample`, in any mode on one to three spatial axes."""

    name = "grid_sample"
    operands = ("x", "grid")
    same_bits = False

    def describe(self, problem: Problem[None], out: Operand | None) -> None:
        x, grid = problem.inputs
        self.choice(problem, "mode", tuple(TAPS))
        self.choice(problem, "padding", PADDINGS)
        self.require_floats(x, grid)
        fits = 3 <= x.ndim == grid.ndim <= 5
        if not fits or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
            raise ShapeError(f"grid_sample: the grid ({grid}) does not suit x ({x})")
        if not 0 < prod(x.shape[2:]) < 2**31:
            raise ShapeError(f"grid_sample: a channel of {x} must have 1 to 2**31 - 1 pixels")
        self.set_output(problem, out, Operand(x.dtype, (*x.shape[:2], *grid.shape[1:-1])))

    def reference(self, problem: Problem[None], inputs: Sequence[Any]) -> np.ndarray:
        x, grid = inputs
        axes = [_taps(grid[..., -1 - a], n, problem.options) for a, n in enumerate(x.shape[2:])]
        images = np.arange(len(x)).reshape(-1, *[1] * len(axes))
        pixels, total = np.moveaxis(x, 1, -1), np.zeros((*grid.shape[:-1], x.shape[1]))
        for taps in product(*axes):
            places, weights, inside = zip(*taps, strict=True)
            term = pixels[(images, *places)] * reduce(np.multiply, weights)[..., None]
            total += np.where(reduce(np.logical_and, inside)[..., None], term, 0)
        return np.moveaxis(total, -1, 1).astype(x.dtype)

    def allowed_error(self, problem: Problem, inputs: Sequence[Any], expected: np.ndarray) -> Any:
        terms = TAPS[problem.options["mode"]] ** (expected.ndim - 2)
        return (terms - 1) * 2 * coarsest(expected.dtype)[0] * _largest_finite(inputs[0])

    def work(self, problem: Problem[None]) -> Work:
        terms = TAPS[problem.options["mode"]] ** (problem.output.ndim - 2)
        return Work(2 * terms * problem.output.size, super().work(problem).bytes)

    def samples(self) -> Iterator[Sample]:
        for n in (1, 2, 7, 17, 130):
            yield Sample({"x": (2, 3, 5, n), "grid": (2, n, 3, 2)})
        flat = {"x": (2, 3, 5, 6), "grid": (2, 7, 9, 2)}
        yield Sample(flat, {"mode": "cubic", "padding": "reflection"})
        yield Sample(flat, {"mode": "nearest", "padding": "border"})
        options = {"padding": "reflection", "align_corners": True}
        yield Sample({"x": (1, 2, 3, 4, 5), "grid": (1, 2, 5, 4, 3)}, options)


def _bin_taps(start: Any, length: Any, bins: int, ratio: int, extent: int) -> list[Any]:
    """For each bin and sample along an axis: two pixels with their weights, and if it counts."""
    size, number = length / bins, start.dtype.type
    count = ratio or max(0, int(np.ceil(np.nan_to_num(size))))
    offsets = (np.arange(count, dtype=number) + 0.5) * size / count
    at = (start + np.arange(bins, dtype=number) * size)[:, None] + offsets
    inside, at = (at >= -1) & (at <= extent), np.nan_to_num(at).clip(0, extent - 1)
    low, fraction = at.astype(np.intp), at - np.floor(at)
    return [(low, 1 - fraction), (np.minimum(low + 1, extent - 1), fraction), inside]


class RoiAlign(InternalOp):
    """ONNX's RoiAlign with the channels last, in x and in the result.

    `images` says which image each region is in, and follows the rules of `gather`'s indices.
    """

    name = "roi_align"
    operands = ("x", "regions", "images")
    same_bits = False

    def describe(self, problem: Problem[None], out: Operand | None) -> None:
        (x, regions, images), options = problem.inputs, problem.options
        self.choice(problem, "mode", ("avg", "max"))
        self.require_floats(x, regions)
        self.require_real(images)
        if x.ndim != 4 or images.ndim != 1 or regions.shape != (images.size, 4):
            raise ShapeError(
                f"roi_align: {x} needs four axes, and {regions} a row for each {images}"
            )
        if images.size and not prod(x.shape[:3]):
            raise ShapeError(f"roi_align: {x} has no pixels")
        if min(options["size"]) < 1 or options["samples"] < 0:
            raise ArgumentError("roi_align: size must be positive, and samples not negative")
        self.set_output(problem, out, Operand(x.dtype, (images.size, *options["size"], x.shape[3])))

    def reference(self, problem: Problem[None], inputs: Sequence[Any]) -> np.ndarray:
        (x, regions, images), options = inputs, problem.options
        result = np.zeros(problem.output.shape, x.dtype)
        corners = regions[:, ::-1] * x.dtype.type(options["scale"]) - 0.5 * options["half_pixel"]
        starts, lengths = corners[:, 2:], corners[:, :2] - corners[:, 2:]
        lengths = lengths if options["half_pixel"] else np.maximum(lengths, 1)
        for n, image in enumerate(within_axis(self.name, images, len(x))):
            (*rows, in_height), (*columns, in_width) = map(
                _bin_taps,
                starts[n],
                lengths[n],
                options["size"],
                [options["samples"]] * 2,
                x.shape[1:],
            )
            inside = np.logical_and.outer(in_height, in_width)[..., None]
            terms = [
                np.where(
                    inside, x[image][row][:, :, column] * np.multiply.outer(a, b)[..., None], 0
                )
                for (row, a), (column, b) in product(rows, columns)
            ]
            if inside.size and options["mode"] == "max":
                result[n] = np.max(terms, (0, 2, 4))
            elif inside.size:
                result[n] = 4 * np.mean(terms, (0, 2, 4), np.float64)
        return result

    def allowed_error(self, problem: Problem, inputs: Sequence[Any], expected: np.ndarray) -> Any:
        x, options = inputs[0], problem.options
        # Samples are at least half a pixel apart, unless their number is given.
        samples = options["samples"] ** 2 or 4 * (x.shape[1] + 2) * (x.shape[2] + 2)
        return (samples + 4) * coarsest(x.dtype)[0] * _largest_finite(x)

    def work(self, problem: Problem[None]) -> Work:
        samples = (problem.options["samples"] or 2) ** 2
        return Work(samples * problem.output.size, (1 + samples) * problem.output.nbytes)

    def samples(self) -> Iterator[Sample]:
        for channels in (1, 7, 16, 35):
            shapes = {"x": (2, 9, 6, channels), "regions": (11, 4), "images": (11,)}
            yield Sample(shapes, {"size": (2, 3), "scale": 5.0})
            options = {"size": (3, 2), "scale": 4.0, "samples": 2, "half_pixel": False}
            yield Sample(shapes, options | {"mode": "max"})
