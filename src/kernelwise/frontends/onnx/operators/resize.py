"""Resize and Upsample, one axis at a time: each output is a weighted sum of a few slices."""

from __future__ import annotations

from functools import partial, reduce
from math import ceil, floor, isfinite, prod
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.sizes import always_equal, example, is_symbolic, pin
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators import coordinates
from kernelwise.frontends.onnx.operators.arguments import axes_of, numbers
from kernelwise.frontends.onnx.operators.coordinates import AxisResize, SourcePositions
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.operators.reductions import total
from kernelwise.graph.ir import builder, composites, limits, size_arrays
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import along_axis, apply, take

_MAX_FUSED_TAPS = 4  # more are gathered together and reduced


def _horner(x: Value, leading: float, *others: float) -> Value:
    total = apply("multiply", x, leading)
    for coefficient in others[:-1]:
        total = apply("multiply", apply("add", total, coefficient), x)
    return apply("add", total, others[-1])


def _cubic(distance: Value, a: float) -> Value:
    """Keys's cubic convolution filter. Its factors are exactly 0 at whole distances."""
    edge = apply("subtract", distance, 1)
    near = apply("multiply", edge, _horner(distance, a + 2, -1, -1))
    beyond = apply("minimum", apply("subtract", distance, 2), 0)
    far = apply("multiply", apply("multiply", edge, a), apply("multiply", beyond, beyond))
    return apply("where", apply("less_equal", distance, 1), near, far)


class Resampling(NamedTuple):
    mode: str
    transformation: str
    rounding: str | None  # None before opset 11: down when enlarging, and up when shrinking
    cubic_a: float
    excludes_outside: bool
    antialias: bool
    extrapolation: float

    @staticmethod
    def read(node: NodeInfo) -> Resampling:
        return Resampling(
            node.choice("mode", "nearest", "linear", "cubic"),
            node.choice("coordinate_transformation_mode", *coordinates.TRANSFORMATIONS),
            node.choice("nearest_mode", *coordinates.ROUNDINGS) if node.version >= 11 else None,
            node.get("cubic_coeff_a", -0.75),
            node.flag("exclude_outside"),
            node.flag("antialias"),
            node.get("extrapolation_value", 0.0),
        )

    def _nearest(self, s: AxisResize) -> Value:
        rounding = self.rounding or ("ceil" if s.up < s.down else "floor")
        return SourcePositions.of(self.transformation, s).nearest(rounding)

    def _repeat_count(self, s: AxisResize) -> int:
        """The whole factor by which a nearest resize repeats each element, or 0 if it does not."""
        factor = example(s.out) // example(s.extent)
        # A guard on a chance factor would take a program for each parity of each such axis.
        if not factor or not always_equal(s.out, factor * s.extent):
            return 0
        # These positions are the same within each element, so a short axis shows what all do.
        if self.transformation in coordinates.PERIODIC and always_equal(s.up, factor * s.down):
            s = s._replace(extent=3, out=3 * factor, up=factor, down=1)
        return composites.repeat_count(self._nearest(s), s.extent)

    def _taps(self, s: AxisResize) -> tuple[Value, Value]:
        """The indices and their weights, with a row for each tap and a column for each output."""
        narrowing = s.up / s.down if self.antialias and s.up < s.down else 1
        reach = ceil((1 if self.mode == "linear" else 2) / narrowing)
        limits.require_foldable([2 * reach, s.out], dtypes.float64)
        sources = SourcePositions.of(self.transformation, s)
        offsets = np.arange(1 - reach, reach + 1)[:, None]
        indices = apply("add", sources.whole, offsets)
        distance = apply("abs", apply("subtract", offsets.astype(np.float64), sources.fraction))
        distance = apply("multiply", distance, narrowing)
        if self.mode == "linear":
            weights = apply("maximum", apply("subtract", 1, distance), 0)
        else:
            weights = _cubic(distance, self.cubic_a)
        if self.excludes_outside:
            weights = apply("where", apply("equal", indices, sources.clipped(indices)), weights, 0)
        sums = total(weights, (0,))
        sums = apply("where", apply("equal", sums, 0), 1, sums)
        return sources.clipped(indices), apply("divide", weights, sums)

    def _interpolated(self, x: Value, s: AxisResize) -> Value:
        indices, weights = self._taps(s)
        weights, rank = builder.cast(weights, x.dtype), len(x.shape)
        if indices.shape[0] <= _MAX_FUSED_TAPS:
            rows = [
                [builder.index(each, n) for each in (indices, weights)]
                for n in range(indices.shape[0])
            ]
            terms = (
                apply("multiply", take(x, s.axis, tap), along_axis(weight, s.axis, rank))
                for tap, weight in rows
            )
            return reduce(partial(apply, "add"), terms)
        picked = take(x, s.axis, builder.reshape(indices, [-1]))
        taps = builder.reshape(picked, composites.replace_axis(x.shape, s.axis, *indices.shape))
        sums = total(apply("multiply", taps, along_axis(weights, s.axis, rank)), (s.axis,))
        return builder.reshape(sums, composites.replace_axis(x.shape, s.axis, s.out))

    def resample(self, x: Value, resizes: list[AxisResize]) -> Value:
        """The resizes are in the order of their axes."""
        dtype, shape = x.dtype, list(x.shape)
        for s in resizes:
            shape[s.axis] = s.out
            limits.require_foldable([s.out], dtypes.int64)
            if s.out and not s.extent:
                raise ModelError(f"axis {s.axis} has no elements to resize")
        limits.require_shape(shape)
        if 0 in shape:
            return builder.broadcast(np.zeros((), dtype), shape)
        if self.mode == "nearest":
            # Axes that grow by a whole factor do so together, in one sweep.
            factors = {s.axis: n for s in resizes if (n := self._repeat_count(s))}
            for s in reversed(resizes):
                x = x if s.axis in factors else take(x, s.axis, self._nearest(s))
            x = composites.repeat(x, factors) if factors else x
        else:
            x = composites.as_float(x)
            # Picking along the last axis is the slowest, so it is done when there is least to do.
            shrinking = [s for s in resizes if example(s.out) <= example(s.extent)]
            growing = [s for s in resizes if example(s.out) > example(s.extent)]
            for s in shrinking + growing[::-1]:
                x = self._interpolated(x, s)
            x = x if dtypes.is_float(dtype) else apply("rint", x)
        for s in resizes if self.transformation == "tf_crop_and_resize" else ():
            inside = SourcePositions.of(self.transformation, s).inside()
            x = apply("where", along_axis(inside, s.axis, len(shape)), x, self.extrapolation)
        return x


def _listed(name: str, value: Value | None, count: int) -> list[Any]:
    """An empty tensor stands for an input that is left out."""
    if value is None or 0 in value.shape:
        return []
    listed = numbers(value) if prod(value.shape) == count else []
    if not listed or not all(is_symbolic(n) or isfinite(n) for n in listed):
        raise ModelError(f"{name} must be {count} finite numbers")
    return listed


def _scaled_extent(extent: int, scale: float) -> int:
    """ONNX Runtime multiplies in float32. A symbolic extent stays so where it can."""
    up, down = float(scale).as_integer_ratio()
    exact = is_symbolic(extent) and extent <= 2**24
    out = size_arrays.floor_as_float(up * extent, down, dtypes.float32) if exact else None
    return floor(np.float32(scale) * pin(extent)) if out is None else out


def _extents_and_scales(
    extents: list[int], scales: list[float], sizes: list[int], policy: str
) -> list[tuple[int, int, int]]:
    """Each axis's new extent, and its scale's numerator and denominator."""
    if bool(scales) == bool(sizes):
        raise ModelError("it needs either scales or sizes")
    if scales:
        if min(scales) <= 0:
            raise ModelError(f"scales {scales} must be above 0")
        return [
            (_scaled_extent(n, scale), *coordinates.simplest_fraction(scale).as_integer_ratio())
            for n, scale in zip(extents, scales, strict=True)
        ]
    ratios = [(size, n) if n else (1, 1) for size, n in zip(sizes, extents, strict=True)]
    if policy == "stretch":
        return [(size, *ratio) for size, ratio in zip(sizes, ratios, strict=True)]
    up, down = ratios[0]
    for size, n in ratios[1:]:
        if (size * down < up * n) == (policy == "not_larger"):
            up, down = size, n
    return [((2 * up * n + down) // (2 * down), up, down) for n in extents]


@operator("Resize", static_inputs=(1, 2, 3))
def resize(node: NodeInfo) -> Converter:
    resampling, axes = Resampling.read(node), node.get("axes")
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    crops = resampling.transformation == "tf_crop_and_resize"

    def convert(
        x: Value, roi: Value | None = None, scales: Value | None = None, sizes: Value | None = None
    ) -> Value:
        chosen = axes_of(axes or range(len(x.shape)), len(x.shape))
        count, extents = len(chosen), [x.shape[axis] for axis in chosen]
        region = (crops and _listed("roi", roi, 2 * count)) or [0] * count + [1] * count
        bounds = [*map(coordinates.simplest_fraction, pin((*region,)))]
        scaled = _extents_and_scales(
            extents,
            [*pin((*_listed("scales", scales, count),))],
            _listed("sizes", sizes, count),
            policy,
        )
        resizes = [
            AxisResize(axis, extents[n], *scaled[n], bounds[n], bounds[count + n])
            for n, axis in sorted(enumerate(chosen), key=lambda pair: pair[1])
        ]
        return resampling.resample(x, [s for s in resizes if not s.changes_nothing])

    return convert if node.version >= 11 else lambda x, scales: convert(x, None, scales)


operator("Upsample", static_inputs=(1,), old_attributes=("scales",))(resize)
