"""integer_linear and integer_conv: exact int32 sums of uint8 activations times int8 weights.

Only graphs use them. `zero` is the activation that stands for 0, and so is what padding holds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays.dtypes import int8, int32, uint8
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.arrays.sizes import pin
from kernelwise.core.errors import DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops import windows
from kernelwise.ops.definition import ProblemKey, Sample
from kernelwise.ops.epilogue import Epilogue
from kernelwise.ops.products import SumOfProducts, rows_as_batch
from kernelwise.ops.windows import WindowAxis

STEP = 4
"""Kernels multiply this many channels at once, so a group's inputs must be a multiple of it."""
MAX_DEPTHWISE_TAPS = 64
"""The depthwise kernel has code for each tap."""

_DTYPES = {"x": uint8, "weight": int8, "zero": uint8}


class IntegerProduct(NamedTuple):
    """x is (images, *pixels, channels). A linear layer has no window, and an image for each row."""

    dtype: np.dtype
    images: int
    window_axes: tuple[WindowAxis, ...]
    groups: int
    inputs: int  # channels in each group
    outputs: int
    epilogue: Epilogue
    weight: np.ndarray | None = None  # its values, if they never change

    @property
    def taps(self) -> int:
        return prod(slide.window for slide in self.window_axes)

    @property
    def depth(self) -> int:
        return self.inputs * self.taps

    @property
    def rows(self) -> int:
        """The result's pixels, in all images."""
        return self.images * prod(slide.out for slide in self.window_axes)


class IntegerLinear(SumOfProducts):
    name = "integer_linear"
    kind = "fully_connected"
    operands = ("x", "weight", "zero")
    same_bits = reads_contiguous = True
    sums_float_products = False
    batch_axes = rows_as_batch

    def geometry(self, problem: Problem) -> tuple[Shape, tuple[WindowAxis, ...], int]:
        """The axes of x that count images, the window's axes, and the number of groups."""
        return problem.inputs[0].shape[:-1], (), 1

    def set_output_and_detail(self, problem: Problem[IntegerProduct], out: Operand | None) -> None:
        x, weight, zero = problem.inputs
        if [each.dtype for each in problem.inputs] != [*_DTYPES.values()] or zero.shape:
            raise DTypeError(f"{self.name}: {problem.inputs} must be uint8, int8 and one uint8")
        leading, slides, groups = self.geometry(problem)
        fits = x.ndim > 0 and weight.ndim == 2 + len(slides) and groups > 0
        if not fits or weight.shape[0] % groups or x.shape[-1] != weight.shape[1] * groups:
            raise ShapeError(f"{self.name}: {x} does not suit the weight {weight}")
        outputs, inputs = pin(weight.shape[:2])
        self.set_output_shape(problem, (*leading, *(slide.out for slide in slides), outputs), out)
        problem.output = out or Operand(int32, problem.output.shape)
        epilogue = Epilogue.rounding(int32, int32).into(self.name, out)
        problem.detail = IntegerProduct(
            int32, prod(leading), slides, groups, inputs, outputs // groups, epilogue
        )

    def epilogue_lanes(self, problem: Problem[IntegerProduct]) -> float:
        return problem.output.shape[-1]

    def profile(self, problem: Problem[IntegerProduct]) -> ProblemKey:
        """Channel counts decide which tiles fit, so they count exactly."""
        pattern, _ = super().profile(problem)
        return ProblemKey((*pattern, problem.inputs[1].shape), problem.inputs[0].shape)

    def before_epilogue(self, problem: Problem[IntegerProduct], inputs: Sequence[Any]) -> Any:
        """float64 holds these sums exactly, and its products are far faster than integers'."""
        x, weight, zero = (np.asarray(each, np.float64) for each in inputs[:3])
        return self.sums(problem, x - zero, weight).astype(np.int64)

    def sums(self, problem: Problem[IntegerProduct], a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray(a @ b.T)

    def samples(self) -> Iterator[Sample]:
        sizes = [(1, 4, 1), (3, 8, 5), (7, 36, 17), (16, 64, 64), (13, 300, 49), (331, 68, 131)]
        for rows, inputs, outputs in sizes:
            yield Sample(
                {"x": (rows, inputs), "weight": (outputs, inputs), "zero": ()}, {}, _DTYPES
            )


class IntegerConv(IntegerLinear):
    name = "integer_conv"
    kind = "convolution"
    batch_axes = SumOfProducts.batch_axes

    def geometry(self, problem: Problem) -> tuple[Shape, tuple[WindowAxis, ...], int]:
        (x, weight, _), options = problem.inputs, problem.options
        if not 3 <= x.ndim == weight.ndim <= 5 or 0 in weight.shape[2:]:
            raise ShapeError(f"{self.name}: {x} and {weight} need the same 1 to 3 spatial axes")
        steps = (options[name] for name in ("stride", "dilation", "padding"))
        slides = windows.window_axes("conv", x.shape[1:-1], weight.shape[2:], *steps)
        return x.shape[:1], slides, options["groups"]

    def sums(self, problem: Problem[IntegerProduct], a: np.ndarray, b: np.ndarray) -> np.ndarray:
        detail = problem.detail
        total = np.zeros((detail.groups, detail.rows, detail.outputs))
        for tap, seen in windows.taps(np.moveaxis(a, -1, 1), detail.window_axes, 0):
            mix = b[windows.spatial(tap)].reshape(detail.groups, detail.outputs, detail.inputs)
            pixels = np.moveaxis(seen, 1, -1).reshape(detail.rows, detail.groups, detail.inputs)
            total += pixels.swapaxes(0, 1) @ mix.mT
        return total.swapaxes(0, 1).reshape(problem.output.shape)

    def samples(self) -> Iterator[Sample]:
        for extents, window, inputs, outputs, groups, options in _SAMPLES:
            x, weight = (2, *extents, inputs * groups), (outputs * groups, inputs, *window)
            given = {"x": x, "weight": weight, "zero": ()}
            yield Sample(given, options | {"groups": groups}, _DTYPES)


# extents, window, input and output channels in a group, groups, options
_SAMPLES: list[tuple[Shape, Shape, int, int, int, dict[str, Any]]] = [
    ((33,), (5,), 4, 17, 2, {"dilation": (2,), "padding": ((3, 1),)}),
    ((7, 9), (1, 1), 20, 67, 1, {}),
    ((9, 11), (3, 3), 16, 70, 1, {"padding": ((1, 1),)}),
    ((15, 18), (3, 3), 4, 26, 1, {"stride": (2,)}),
    ((4, 5, 6), (2, 3, 2), 8, 9, 1, {"stride": (1, 2, 1), "padding": ((1, 0),)}),
    ((9, 11), (3, 3), 1, 1, 37, {"padding": ((1, 1),)}),
    ((12, 7), (5, 2), 1, 1, 16, {"stride": (2,), "dilation": (1, 2), "padding": ((2, 1),)}),
    ((21,), (4,), 1, 1, 3, {"padding": ((3, 0),)}),
]
