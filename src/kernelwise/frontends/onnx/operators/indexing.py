"""Ops that cut, join, pick from and pad tensors."""

from collections.abc import Callable
from math import prod

import numpy as np

from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import is_symbolic, maximum, minimum
from kernelwise.core.errors import BoundsError, ModelError
from kernelwise.frontends.onnx.operators.arguments import axes_of, axis_of, integers
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator, register
from kernelwise.graph.ir import builder, composites, indexing, limits, size_arrays
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply
from kernelwise.graph.ir.nodes import SizeArray


def _within(start: int, stop: int, step: int, extent: int) -> slice:
    """Unlike Python, ONNX starts a backward slice that is before the beginning at the beginning."""
    if not step:
        raise ModelError("a step is 0")
    return slice(max(start, -extent), stop, max(-extent - 1, min(step, extent + 1)))


def _slice(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    first, last = integers(starts), integers(ends)
    chosen = axes_of(range(len(first)) if axes is None else integers(axes), len(x.shape))
    strides = [1] * len(first) if steps is None else integers(steps)
    if not len(first) == len(last) == len(chosen) == len(strides):
        raise ModelError("starts, ends, axes and steps differ in length")
    parts = zip(chosen, first, last, strides, strict=True)
    return composites.slice_axes(
        x, {axis: _within(start, stop, step, x.shape[axis]) for axis, start, stop, step in parts}
    )


_SLICE_BOUNDS = ("starts", "ends", "axes")
register("Slice", _slice, static_inputs=(1, 2, 3, 4), old_attributes=_SLICE_BOUNDS, moves_data=True)


@operator("Split", static_inputs=(1,), old_attributes=("split",), moves_data=True)
def split(node: NodeInfo) -> Converter:
    along, count = node.get("axis"), len(node.used)
    node.choice("num_outputs", count)

    def convert(x: Value, lengths: Value | None = None) -> list[Value]:
        axis = axis_of(along, x)
        extent, most = x.shape[axis], ceil_div(x.shape[axis], count)
        sizes = [] if lengths is None else integers(lengths)
        sizes = sizes or [*[most] * (count - 1), extent - most * (count - 1)]
        if len(sizes) != count or sum(sizes) != extent or any(n < 0 for n in sizes):
            raise ModelError(f"an axis of {extent} cannot be split into {count} parts as {sizes}")
        return composites.split(x, axis, sizes)

    return convert


@operator("Concat", moves_data=True, folds_sizes=True)
def concat(node: NodeInfo) -> Converter:
    axis = node.get("axis")
    return lambda *parts: builder.concatenate(parts, axis)


def _require_within(extent: int, *indices: int) -> None:
    for index in indices:
        if not -extent <= index < extent:
            raise BoundsError(f"index {index} is out of bounds for an axis of {extent}")


def gather_along(along: int, label: str) -> Callable[[Value, Value], Value]:
    def convert(x: Value, indices: Value) -> Value:
        axis = axis_of(along, x)
        extent, flat = x.shape[axis], reshape(indices, [prod(indices.shape)])
        if isinstance(flat, np.ndarray | SizeArray) and flat.shape == (1,):
            (index,) = integers(flat)
            _require_within(extent, index)
            picked = builder.index(x, (*[slice(None)] * axis, index))
        elif isinstance(flat, np.ndarray):
            flat = flat.astype(np.int64)
            _require_within(extent, *([flat.min().item(), flat.max().item()] if flat.size else []))
            if (from_end := flat < 0).any():
                flat = apply("add", flat, apply("multiply", from_end.astype(np.int64), extent))
            picked = composites.take(x, axis, flat)
        else:
            flat = indexing.checked(flat, extent)
            picked = composites.call("gather", x, flat, axis=axis, label=label)
        return reshape(picked, composites.replace_axis(x.shape, axis, *indices.shape))

    return convert


@operator("Gather", moves_data=True)
def gather(node: NodeInfo) -> Converter:
    return gather_along(node.get("axis"), node.label)


def _padded_indices(positions: Value, extent: int, mode: str) -> Value:
    """The element that the padding mode puts at each position, inside the axis or beyond it."""
    if not extent:
        raise ModelError(f"an empty axis cannot be padded in the mode {mode!r}")
    last, period = map(size_arrays.from_formulas, (extent - 1, maximum(1, 2 * extent - 2)))
    if mode == "edge":
        return apply("clamp", positions, 0, last)
    if mode == "wrap":
        return apply("remainder", positions, size_arrays.from_formulas(extent))
    phase = apply("remainder", positions, period)
    return apply("minimum", phase, apply("subtract", period, phase))


@operator("Pad", static_inputs=(1, 3), old_attributes=("pads", "value"), moves_data=True)
def pad(node: NodeInfo) -> Converter:
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")

    def convert(
        x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None
    ) -> Value:
        rank, widths = len(x.shape), integers(pads)
        chosen = range(rank) if axes is None else axes_of(integers(axes), rank)
        if len(widths) != 2 * len(chosen):
            raise ModelError(f"pads {widths} must have two numbers for each of {len(chosen)} axes")
        fill = None if fill is None or 0 in fill.shape else reshape(fill, ())
        pairs = dict(zip(chosen, zip(widths, widths[len(chosen) :], strict=False), strict=True))
        if mode == "constant" and is_symbolic(*widths):
            shape = [n + sum(pairs.get(axis, ())) for axis, n in enumerate(x.shape)]
            limits.require_size(shape, x.dtype)
            changed = {a: pair for a, pair in pairs.items() if is_symbolic(pair) or any(pair)}
            return composites.pad_any_widths(x, changed, fill)
        for axis, (before, after) in pairs.items():
            extent = x.shape[axis]
            total = extent + before + after
            limits.require_size(composites.replace_axis(x.shape, axis, total), x.dtype)
            start = min(extent, max(0, -before))
            x = composites.slice_axes(x, {axis: slice(start, max(start, extent + min(0, after)))})
            before = minimum(total, maximum(0, before))
            after = total - before - x.shape[axis]
            if mode == "constant":
                x = composites.pad(x, axis, before, after, fill)
            elif is_symbolic(before, after) or before or after:
                positions = composites.arange(total, -before)
                x = composites.take(x, axis, _padded_indices(positions, x.shape[axis], mode))
        return x

    return convert
