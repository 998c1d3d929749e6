"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.shapes import Shape, dense_strides
from kernelwise.core.arrays.sizes import maximum, same
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.limits import MAX_SUMMED_TAPS
from kernelwise.frontends.onnx.operators.arguments import integers, known
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.operators.reductions import absolute_power, root
from kernelwise.graph.ir import builder, composites, indexing, limits
from kernelwise.graph.ir.builder import Value
from kernelwise.graph.ir.composites import along_axis, apply, call
from kernelwise.ops import windows
from kernelwise.ops.windows import WindowAxis, window_options

_MAX_RANK = 3
_MAX_NUMBER = 2**31 - 1  # in a window's geometry, so that no product of two overflows


class Window(NamedTuple):
    """The attributes that these ops share. A list that is not given is None."""

    size: list[int] | None
    strides: list[int] | None
    dilations: list[int] | None
    pads: list[int] | None
    auto_pad: str

    @staticmethod
    def read(
        node: NodeInfo, pools: bool = False, any_rank: bool = False, weight_at: int = 1
    ) -> Window:
        lists = {name: node.at_least(name, 1) for name in ("kernel_shape", "strides", "dilations")}
        lists["pads"] = node.at_least("pads", 0)
        for name, numbers in lists.items():
            if max(numbers or [0]) > _MAX_NUMBER:
                node.refuse(f"{name}={numbers}, beyond the limit of {_MAX_NUMBER},")
        auto_pad = node.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "")
        size, strides, dilations, pads = (numbers or None for numbers in lists.values())
        window = Window(size, strides, dilations, pads, auto_pad or "NOTSET")
        if window.auto_pad != "NOTSET" and any(window.pads or ()):
            if not pools:
                node.refuse("pads together with auto_pad")
            window = window._replace(pads=None)  # as ONNX Runtime has it
        weight = node.constant(weight_at)
        rank = len(window.size or ()) if weight is None else weight.ndim - 2
        if rank > _MAX_RANK and not any_rank:
            node.refuse(f"a window of {rank} axes")
        return window

    def window_axes(self, x: Value, size: Sequence[int]) -> list[WindowAxis]:
        """A slide for each spatial axis, with the stated padding and no output extent yet."""
        rank = len(size)
        if not rank:
            raise ModelError("its window has no axes")
        if len(x.shape) != rank + 2:
            raise ModelError(f"its input needs a batch, channels and {rank} spatial axes")
        if list(size) != (self.size or list(size)):
            raise ModelError(f"kernel_shape is {self.size} but the weight's is {list(size)}")
        strides, dilations = self.strides or [1] * rank, self.dilations or [1] * rank
        pads = self.pads or [0] * (2 * rank)
        if not len(strides) == len(dilations) == rank or len(pads) != 2 * rank:
            raise ModelError(f"strides, dilations or pads do not suit {rank} spatial axes")
        fields = zip(x.shape[2:], size, strides, dilations, pads, pads[rank:], strict=False)
        return [WindowAxis(extent, 0, *rest) for extent, *rest in fields]

    def split_padding(self, slide: WindowAxis, total: int) -> WindowAxis:
        """The slide with this much padding. If that is less than none, it comes off the end."""
        before = maximum(0, total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2)
        return slide._replace(before=before, after=total - before)

    def padded(self, x: Value, size: Sequence[int]) -> list[WindowAxis]:
        window_axes = self.window_axes(x, size)
        if self.auto_pad.startswith("SAME"):
            needed = [s.span(ceil_div(s.extent, s.stride)) - s.extent for s in window_axes]
            window_axes = [
                self.split_padding(s, maximum(0, n))
                for s, n in zip(window_axes, needed, strict=True)
            ]
        # Kernels pad a part of the input at a time, but their references pad all of it.
        limits.require_size(
            [x.shape[1], *(s.before + s.extent + s.after for s in window_axes)], x.dtype
        )
        return window_axes


@operator("Conv")
def conv(node: NodeInfo) -> Converter:
    window, groups = Window.read(node), node.at_least("group", 1)

    def convert(x: Value, weight: Value, bias: Value | None = None) -> Value:
        window_axes = window.padded(x, weight.shape[2:])
        return call("conv", x, weight, bias, groups=groups, **window_options(window_axes))

    return convert


@operator("ConvTranspose")
def conv_transpose(node: NodeInfo) -> Converter:
    window, groups = Window.read(node), node.at_least("group", 1)
    output_padding, output_shape = (node.at_least(n, 0) for n in ("output_padding", "output_shape"))

    def trimmed(slide: WindowAxis, extra: int, wanted: int | None) -> WindowAxis:
        """`after` is negative where the output goes on beyond the last window."""
        if wanted is None and window.auto_pad.startswith("SAME"):
            wanted = slide.extent * slide.stride
        if wanted is not None:
            slide = window.split_padding(slide, slide.span(slide.extent) + extra - wanted)
        return slide._replace(after=slide.after - extra)

    def convert(x: Value, weight: Value, bias: Value | None = None) -> Value:
        window_axes = window.window_axes(x, weight.shape[2:])
        rank = len(window_axes)
        extras, extents = output_padding or [0] * rank, (output_shape or [None] * rank)[-rank:]
        if not len(extras) == len(extents) == rank:
            raise ModelError(f"output_padding or output_shape does not suit {rank} spatial axes")
        window_axes = list(map(trimmed, window_axes, extras, extents))
        beyond = tuple(max(0, -s.after) for s in window_axes)
        options = window_options([s._replace(after=max(0, s.after)) for s in window_axes])
        transposed = partial(call, "conv_transpose", x, weight, groups=groups, **options)
        if all(n < max(s.stride, s.dilation) for n, s in zip(beyond, window_axes, strict=True)):
            return transposed(bias, output_padding=beyond)
        result = transposed()
        for axis, count in enumerate(beyond, start=2):
            result = composites.pad(result, axis, 0, count)
        if bias is None:
            return result
        return apply("add", result, along_axis(bias, 1, rank + 2))

    return convert


def _pooling(node: NodeInfo) -> tuple[Window, tuple[int, ...], bool]:
    window = Window.read(node, pools=True)
    # With auto_pad, the two ways of rounding give the same extents.
    ceil_mode = node.flag("ceil_mode") and window.auto_pad == "NOTSET"
    size, pads = tuple(window.size or ()), window.pads or ()
    reaches = [(n - 1) * d + 1 for n, d in zip(size, window.dilations or [1] * 3, strict=False)]
    if any(pad >= reach for pad, reach in zip(pads, reaches * 2, strict=False)):
        node.refuse(f"pads={pads}, which hold a whole window,")
    return window, size, ceil_mode


def _with_output_extents(window_axes: Sequence[WindowAxis], ceil_mode: bool) -> list[WindowAxis]:
    """The window axes of a pooling op, with their output extents.

    ONNX Runtime's division rounds towards zero. So a window that overhangs the padded input by
    less than a stride gives one output, and by less than two strides none.
    """
    result = []
    for s in window_axes:
        if (overhang := s.reach - s.before - s.extent - s.after) >= 2 * s.stride or not s.extent:
            raise ModelError(
                f"a window that reaches over {s.reach} does not fit an axis of {s.extent}"
            )
        if overhang > 0:
            result.append(s._replace(out=1 - overhang // s.stride))
        else:
            padding = [(s.before, s.after)]
            result += windows.window_axes(
                "it", [s.extent], [s.window], s.stride, s.dilation, padding, ceil_mode
            )
    return result


def _padded_to_fit(s: WindowAxis) -> WindowAxis:
    return s._replace(after=max(s.after, s.reach - s.before - s.extent))


def _empty(x: Value, window_axes: Sequence[WindowAxis]) -> Value:
    return builder.broadcast(np.zeros((), x.dtype), (*x.shape[:2], *(s.out for s in window_axes)))


@operator("MaxPool")
def max_pool(node: NodeInfo) -> Converter:
    window, size, ceil_mode = _pooling(node)
    column_major, with_indices = node.flag("storage_order"), any(node.used[1:])
    node.output_dtypes[1] = dtypes.int64

    def convert(x: Value) -> list[Value]:
        window_axes = _with_output_extents(window.padded(x, size), ceil_mode)
        if all(s.out for s in window_axes):
            options = window_options([*map(_padded_to_fit, window_axes)])
            pooled = call("max_pool", x, size=size, ceil_mode=ceil_mode, **options)
        else:
            pooled = _empty(x, window_axes)
        if not with_indices:
            return [pooled]
        slides = tuple((s.out, s.window, s.stride, s.dilation, s.before) for s in window_axes)
        return [pooled, call("max_pool_indices", x, windows=slides, column_major=column_major)]

    return convert


@operator("MaxUnpool", static_inputs=(2,), moves_data=True)
def max_unpool(node: NodeInfo) -> Converter:
    window, label = Window.read(node, any_rank=True), node.label

    def convert(x: Value, indices: Value, output_shape: Value | None = None) -> Value:
        window_axes = window.window_axes(x, window.size or ())
        shape = (*x.shape[:2], *(s.span(s.extent) - s.before - s.after for s in window_axes))
        if output_shape is not None:
            shape = tuple(integers(output_shape))
        limits.require_size(shape, x.dtype)
        offsets = indexing.marked(indices, indexing.between(indices, 0, prod(shape)))
        zeros = composites.filled(0, shape, x)
        return indexing.scatter_slices(zeros, len(shape), offsets, x, label=label)

    return convert


def _side_by_side(columns: Value, leading: Shape, blocks: Sequence[WindowAxis]) -> Value:
    """The padded image, for blocks that cover each of its elements once. It is a transposition."""
    rank = len(blocks)
    apart = builder.reshape(
        columns, (*leading, *(s.window for s in blocks), *(s.out for s in blocks))
    )
    order = [0, 1, *(axis for n in range(2, 2 + rank) for axis in (n + rank, n))]
    extents = (s.out * s.window for s in blocks)
    return builder.reshape(builder.transpose(apart, order), (*leading, *extents))


def _added_up(columns: Value, leading: Shape, blocks: Sequence[WindowAxis]) -> Value:
    """The padded image, with each column's taps added to it."""
    padded, rank = tuple(s.before + s.extent + s.after for s in blocks), len(blocks)
    offsets: Value = np.zeros((), np.int64)
    for axis, (s, step) in enumerate(zip(blocks, dense_strides(padded, 1), strict=True)):
        taps = along_axis(composites.arange(s.window, 0, s.dilation * step), axis, 2 * rank)
        starts = along_axis(composites.arange(s.out, 0, s.stride * step), axis, rank)
        offsets = apply("add", apply("add", offsets, taps), starts)
    terms = builder.reshape(columns, (*leading, prod(offsets.shape)))
    image = composites.filled(0, (*leading, *padded), columns)
    flat = builder.reshape(offsets, terms.shape[2:])
    return call("scatter", image, flat, terms, axis=2, span=rank, reduction="add")


@operator("Col2Im", static_inputs=(1, 2))
def col_to_im(node: NodeInfo) -> Converter:
    window = Window.read(node, any_rank=True)

    def convert(columns: Value, image_shape: Value, block_shape: Value) -> Value:
        extents, block = integers(image_shape), known(block_shape).ravel().tolist()
        if len(columns.shape) != 3 or min(block, default=0) < 1 or columns.shape[1] % prod(block):
            raise ModelError(f"its input must be (batch, channels * {prod(block)}, blocks)")
        leading = columns.shape[0], columns.shape[1] // prod(block)
        slides = window.padded(composites.filled(0, (*leading, *extents), columns), block)
        counts = [(s.before + s.extent + s.after - s.reach) // s.stride + 1 for s in slides]
        if any(n < 1 for n in counts) or prod(counts) != columns.shape[2]:
            raise ModelError(f"the image holds {counts} blocks, and not {columns.shape[2]}")
        blocks = [s._replace(out=n) for s, n in zip(slides, counts, strict=True)]
        adjacent = all(s.window == s.reach == s.stride for s in blocks)
        tiles = adjacent and all(same(s.span(s.out), s.before + s.extent + s.after) for s in blocks)
        image = (_side_by_side if tiles else _added_up)(columns, leading, blocks)
        inside = {
            axis: slice(s.before, s.before + s.extent) for axis, s in enumerate(slides, start=2)
        }
        return composites.slice_axes(image, inside)

    return convert


def window_sums(x: Value, axis: int, slide: WindowAxis) -> Value:
    """Sum each window along one axis, as slices that fuse into one sweep. Padding is 0."""
    if slide.window > MAX_SUMMED_TAPS:
        raise ModelError(f"a window of {slide.window} is beyond the limit of {MAX_SUMMED_TAPS}")
    after = max(0, slide.span(slide.out) - slide.before - slide.extent)
    x = composites.pad(x, axis, slide.before, after)
    parts = (slide.tap_slice(tap, slide.out) for tap in range(slide.window))
    taps = (composites.slice_axes(x, {axis: part}) for part in parts)
    return reduce(partial(apply, "add"), taps)


def _taps_before(position: int, s: WindowAxis) -> Value:
    """For each window, how many of its taps lie before this position of the input."""
    distances = composites.arange(s.out, position + s.before + s.dilation - 1, -s.stride)
    return apply("clamp", apply("floor_divide", distances, s.dilation), 0, s.window)


def _average_of_slices(x: Value, window_axes: Sequence[WindowAxis], count_padding: bool) -> Value:
    for axis, s in enumerate(window_axes, start=2):
        low, high = (-s.before, s.extent + s.after) if count_padding else (0, s.extent)
        taps = apply("subtract", _taps_before(high, s), _taps_before(low, s))
        counts = builder.cast(apply("maximum", taps, 1), x.dtype)
        x = apply("divide", window_sums(x, axis, s), along_axis(counts, axis, len(x.shape)))
    return x


@operator("AveragePool")
def average_pool(node: NodeInfo) -> Converter:
    window, size, ceil_mode = _pooling(node)
    count_padding = node.flag("count_include_pad")
    if count_padding and ceil_mode and max(window.dilations or [1]) > 1:
        # ONNX's cases count the part of a last window beyond the padding; ONNX Runtime does not.
        node.refuse("dilations together with count_include_pad and ceil_mode")

    # Only here does ONNX Runtime count the part of a window that overhangs the padding.
    counts_overhang = count_padding and not ceil_mode and node.version < 19

    def convert(x: Value) -> Value:
        window_axes = _with_output_extents(window.padded(x, size), ceil_mode)
        if not all(s.out for s in window_axes):
            return _empty(x, window_axes)
        if counts_overhang or not count_padding:
            window_axes = [*map(_padded_to_fit, window_axes)]
        if any(s.dilation > 1 or s != _padded_to_fit(s) for s in window_axes):
            return _average_of_slices(x, window_axes, count_padding)
        options = window_options(window_axes)
        options |= {"ceil_mode": ceil_mode, "count_include_pad": count_padding}
        del options["dilation"]
        return call("avg_pool", x, size=size, **options)

    return convert


@operator("LpPool")
def lp_pool(node: NodeInfo) -> Converter:
    (window, size, ceil_mode), p = _pooling(node), node.at_least("p", 1)

    def convert(x: Value) -> Value:
        slides = _with_output_extents(window.padded(x, size), ceil_mode)
        if not all(s.out for s in slides):
            return _empty(x, slides)
        x = absolute_power(x, p)
        if any(s.dilation > 1 for s in slides):
            for axis, slide in enumerate(slides, start=2):
                x = window_sums(x, axis, slide)
            return root(x, p)
        # The padding covers the last window, so that every average has the same divisor.
        padding = tuple((s.before, maximum(0, s.span(s.out) - s.before - s.extent)) for s in slides)
        stride = tuple(s.stride for s in slides)
        averages = call("avg_pool", x, size=size, stride=stride, padding=padding)
        return root(apply("multiply", averages, prod(size)), p)

    return convert
