"""Resize and Upsample, one axis at a time: each output is a weighted sum of a few slices."""

from __future__ import annotations

from fractions import Fraction
from functools import partial, reduce
from math import ceil, floor, isfinite
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators import coordinates
from kernelwise.frontends.onnx.operators.arguments import axes_of, known
from kernelwise.frontends.onnx.operators.coordinates import AxisResize, SourcePositions
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.operators.reductions import total
from kernelwise.graph.ir import builder, composites, limits
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import along_axis, apply, take

_MAX_FUSED_TAPS = 4  # more are gathered together and reduced


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's cubic convolution filter."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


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

    def _nearest(self, sources: SourcePositions, s: AxisResize) -> np.ndarray:
        return sources.nearest(self.rounding or ("ceil" if s.scale < 1 else "floor"))

    def _taps(self, sources: np.ndarray, s: AxisResize) -> tuple[np.ndarray, np.ndarray]:
        """The indices and their weights, with a row for each tap and a column for each output."""
        narrowing = min(1.0, float(s.scale)) if self.antialias else 1
        reach = ceil((1 if self.mode == "linear" else 2) / narrowing)
        limits.require_foldable([2 * reach, s.out], dtypes.float64)
        sources = sources.clip(-reach, s.extent + reach)
        indices = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        distance = np.abs(indices - sources) * narrowing
        linear = self.mode == "linear"
        weights = np.maximum(0, 1 - distance) if linear else _cubic(distance, self.cubic_a)
        if self.excludes_outside:
            weights *= (indices >= 0) & (indices < s.extent)
        sums = weights.sum(axis=0)
        return indices.clip(0, s.extent - 1), weights / np.where(sums, sums, 1)

    def _interpolated(self, x: Value, sources: np.ndarray, s: AxisResize) -> Value:
        indices, weights = self._taps(sources, s)
        weights, rank = weights.astype(x.dtype), len(x.shape)
        if len(indices) <= _MAX_FUSED_TAPS:
            terms = (
                apply("multiply", take(x, s.axis, tap), along_axis(weight, s.axis, rank))
                for tap, weight in zip(indices, weights, strict=True)
            )
            return reduce(partial(apply, "add"), terms)
        picked = take(x, s.axis, indices.ravel())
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
            return np.empty(shape, dtype)
        sources = {s: SourcePositions.of(self.transformation, s) for s in resizes}
        if self.mode == "nearest":
            x = _take_along_axes(x, {s.axis: self._nearest(at, s) for s, at in sources.items()})
        else:
            x = x if dtypes.is_float(dtype) else builder.cast(x, dtypes.float64)
            # Picking along the last axis is the slowest, so it is done when there is least to do.
            shrinking = [s for s in resizes if s.out <= s.extent]
            for s in shrinking + [s for s in reversed(resizes) if s.out > s.extent]:
                x = self._interpolated(x, sources[s].as_floats(), s)
            x = x if dtypes.is_float(dtype) else apply("rint", x)
        for s, at in sources.items() if self.transformation == "tf_crop_and_resize" else ():
            inside = along_axis(at.inside(), s.axis, len(shape))
            x = apply("where", inside, x, self.extrapolation)
        return x


def _take_along_axes(x: Value, indices: dict[int, np.ndarray]) -> Value:
    """Axes that grow by a whole factor do so together, in one sweep."""
    factors = {}
    for axis, picks in reversed(indices.items()):
        if (factor := composites.repeat_count(picks, x.shape[axis])) > 1:
            factors[axis] = factor
        else:
            x = take(x, axis, picks)
    return composites.repeat(x, factors) if factors else x


def _listed(name: str, value: Value | None, count: int) -> list[Any]:
    """An empty tensor stands for an input that is left out."""
    if value is None or not known(value).size:
        return []
    numbers: list[Any] = known(value).ravel()[: count + 1].tolist()
    if len(numbers) != count or not all(map(isfinite, numbers)):
        raise ModelError(f"{name} must be {count} finite numbers")
    return numbers


def _extents_and_scales(
    extents: list[int], scales: list[float], sizes: list[int], policy: str
) -> tuple[list[int], list[Fraction]]:
    if bool(scales) == bool(sizes):
        raise ModelError("it needs either scales or sizes")
    if scales:
        if min(scales) <= 0:
            raise ModelError(f"scales {scales} must be above 0")
        outs = [floor(np.float32(s) * n) for s, n in zip(scales, extents, strict=True)]
        return outs, [*map(coordinates.simplest_fraction, scales)]
    ratios = [
        Fraction(size, n) if n else Fraction(1) for size, n in zip(sizes, extents, strict=True)
    ]
    if policy == "stretch":
        return sizes, ratios
    scale = (min if policy == "not_larger" else max)(ratios)
    return [floor(scale * n + Fraction(1, 2)) for n in extents], [scale] * len(extents)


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
        bounds = [*map(coordinates.simplest_fraction, region)]
        outs, factors = _extents_and_scales(
            extents, _listed("scales", scales, count), _listed("sizes", sizes, count), policy
        )
        resizes = map(AxisResize, chosen, extents, outs, factors, bounds, bounds[count:])
        changed = [s for s in resizes if s != s.unchanged]
        return resampling.resample(x, sorted(changed))

    return convert if node.version >= 11 else lambda x, scales: convert(x, None, scales)


operator("Upsample", static_inputs=(1,), old_attributes=("scales",))(resize)
