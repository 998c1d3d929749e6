"""The kernel for roi_align. Its vectors run across the channels, and a unit is one row of bins."""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from kernelwise.backends.cpu.common import loops
from kernelwise.backends.cpu.index.bounds import bounds_check, within
from kernelwise.backends.cpu.index.dense_plan import DensePlan, dense_kernel
from kernelwise.backends.cpu.index.lanes import each_once
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Pointer, Value
from kernelwise.codegen.maths import arithmetic, casts
from kernelwise.core.arrays.dtypes import float64, int64
from kernelwise.core.kernels.problem import Problem
from kernelwise.runtime.parameters import Dynamic, Number


class _Style(NamedTuple):
    dtype: np.dtype
    index_dtype: np.dtype
    largest: bool
    half_pixel: bool
    adaptive: bool  # the number of samples follows a bin's size


class _Sizes(NamedTuple):
    shape: Dynamic[tuple[Any, ...]]  # of x
    bins: Dynamic[tuple[Any, ...]]
    samples: Number
    scale: Number  # the bits of a float64


class _Bin(NamedTuple):
    """A bin along one axis of `extent` pixels."""

    start: Value
    size: Value
    samples: Value  # a whole number, as a float
    extent: Value

    def taps(self, adaptive: bool) -> Iterator[list[tuple[Value, Value]]]:
        """Loop over the samples that lie on the image. Each is two pixels with their weights."""
        k, dtype = self.start.k, self.start.dtype
        first, stop = k.index(0), casts.cast(self.samples, dtype, int64)
        if adaptive:
            # Samples are over half a pixel apart, so a huge region takes no longer than the image.
            skipped = (-1 - self.start) * self.samples / self.size - 2
            first = k.min(k.max(skipped, 0), 2**62).convert(int64)
            stop = k.min(stop, first + 2 * self.extent + 8)
        for sample in k.range(first, stop):
            at = self.start + (sample.convert(dtype) + 0.5) * self.size / self.samples
            length = self.extent.convert(dtype)
            with k.when((at >= -1) & (at <= length)):
                at = k.min(k.max(at, 0), length - 1)
                low, fraction = at.convert(int64), at - arithmetic.floor(at)
                last = self.extent - 1
                yield [(k.min(low, last), 1 - fraction), (k.min(low + 1, last), fraction)]


def _bin(style: _Style, sizes: _Sizes, region: Pointer, axis: int, number: Value) -> _Bin:
    k, scale = region.k, sizes.scale.view(float64).convert(style.dtype)
    start, stop = (region.scalar(n - axis) * scale - 0.5 * style.half_pixel for n in (1, 3))
    length = stop - start if style.half_pixel else arithmetic.maximum(stop - start, 1)
    size = length / sizes.bins[axis].convert(style.dtype)
    samples = sizes.samples.convert(style.dtype)
    if style.adaptive:
        samples = k.max(-arithmetic.floor(-size), 0)
    return _Bin(start + number.convert(style.dtype) * size, size, samples, sizes.shape[1 + axis])


def _pool_bin(
    k: KernelBuilder, style: _Style, image: Pointer, bins: list[_Bin], out: Pointer, channels: Value
) -> None:
    (down, across), width = bins, k.lanes(style.dtype)
    for at, lanes in each_once(k, 0, channels, width):
        out.store(at, k.constant(-np.inf if style.largest else 0, style.dtype, lanes))
    taken = k.variable(0)
    for rows in down.taps(style.adaptive):
        for columns in across.taps(style.adaptive):
            taken.value += 1
            taps = [
                (image + (row * across.extent + column) * channels, a * b)
                for (row, a), (column, b) in product(rows, columns)
            ]
            for at, lanes in each_once(k, 0, channels, width):
                terms = [pixel.load(at, lanes) * weight for pixel, weight in taps]
                combine: Any = arithmetic.maximum if style.largest else arithmetic.add
                out.store(at, combine(out.load(at, lanes), reduce(combine, terms)))
    # A sample beyond the image counts as 0, and so does a bin with no samples.
    count = k.max(down.samples * across.samples, 1)
    floor = k.where(taken.value.convert(style.dtype) < count, k.constant(0, style.dtype), -np.inf)
    for at, lanes in each_once(k, 0, channels, width):
        total = out.load(at, lanes)
        out.store(at, arithmetic.maximum(total, floor) if style.largest else total / count)


def _roi_align(k: KernelBuilder, style: _Style, sizes: _Sizes) -> None:
    x, regions, out = (k.array(index, style.dtype) for index in (0, 1, 3))
    indices = k.array(2, casts.carrier(style.index_dtype))
    (images, height, width, channels), (rows, columns) = sizes.shape, sizes.bins
    for number, row in loops.each_unit(k, [k.end, rows]):
        index = within(casts.cast(indices.scalar(number), style.index_dtype, int64), images - 1)
        image, region = x + index * height * width * channels, regions + number * 4
        down = _bin(style, sizes, region, 0, row)
        for column in k.range(columns):
            place = out + ((number * rows + row) * columns + column) * channels
            _pool_bin(
                k, style, image, [down, _bin(style, sizes, region, 1, column)], place, channels
            )


@dense_kernel("roi_align")
def simd_roi_align(problem: Problem[None], plan: DensePlan) -> None:
    (x, _, images), options = problem.inputs, problem.options
    largest, samples = options["mode"] == "max", options["samples"]
    style = _Style(x.dtype, images.dtype, largest, bool(options["half_pixel"]), not samples)
    scale = int(np.float64(options["scale"]).view(np.int64))
    plan.launches += bounds_check(problem, 2)
    sizes = _Sizes(x.shape, options["size"], samples, scale)
    plan.launch(_roi_align, style, sizes, images.size * options["size"][0])
