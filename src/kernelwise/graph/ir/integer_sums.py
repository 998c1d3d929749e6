"""Exact int32 products and convolutions of 8-bit integers, less their zero points.

A CPU's integer kernels take a constant weight. Any other call is made in a float that is wide
enough to hold every sum.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from kernelwise.core import settings
from kernelwise.core.arrays.devices import HOST
from kernelwise.core.arrays.dtypes import float32, float64, int8, int32, int64, uint8, uint32
from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.core.kernels.memoise import cached_from_constants
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import Value, as_node, cast, reshape
from kernelwise.graph.ir.composites import apply, call, move_axis
from kernelwise.graph.ir.constants import freeze
from kernelwise.graph.ir.nodes import Node
from kernelwise.graph.ir.quantisation import compiled_in, flipped, is_zero
from kernelwise.ops.integer_products import MAX_DEPTHWISE_TAPS, STEP

LARGEST_PRODUCT = 255 * 255
# With no more channels, a tap is too short for the kernel's loop, so a row of taps is joined.
_FEW_CHANNELS = 8


def has_kernels() -> bool:
    """Whether the graph is being built for a device that has the quantised kernels."""
    return settings.current().site is HOST


def _is_layer(x: Value, x_zero: Value, weight: Value, weight_zero: Value) -> bool:
    constant = isinstance(weight, np.ndarray) and isinstance(weight_zero, np.ndarray)
    given = isinstance(x, Node) and x_zero.shape == () and constant and prod(weight.shape) > 0
    return given and has_kernels()


def _in_floats(
    multiply: Callable[[Value, Value], Value], dtype: np.dtype, *pairs: tuple[Value, Value]
) -> Value:
    """Winograd's convolution is not exact, but in float64 its error is far below a half."""
    a, b = (apply("subtract", cast(x, dtype), cast(zero, dtype)) for x, zero in pairs)
    whole = apply("rint", multiply(a, b))
    return cast(whole if dtype == float32 else cast(whole, int64), int32)


def _kernel_weight(weight: np.ndarray, padding: int) -> np.ndarray:
    """As int8, with so many more inputs."""

    def make() -> np.ndarray:
        widths = [(0, padding * (axis == 1)) for axis in range(weight.ndim)]
        signed = np.asarray(flipped(weight, int8))
        return freeze(np.pad(signed, widths) if padding else signed, copy=False)

    if weight.dtype == int8 and not padding:
        return freeze(weight, copy=False)
    return cached_from_constants([weight], (__name__, padding), make)


def _sums(
    multiply: Callable[[np.ndarray], Value],
    weight: np.ndarray,
    weight_zero: np.ndarray,
    padding: int,
    groups: int = 1,
) -> Value:
    """The weight's zero comes off afterwards, times the sum of the activations in each window."""
    sums, zero = multiply(_kernel_weight(weight, padding)), flipped(weight_zero, int8)
    if is_zero(zero):
        return sums
    ones = np.zeros((groups, weight.shape[1] + padding, *weight.shape[2:]), int8)
    ones[:, : weight.shape[1]] = 1
    totals = multiply(freeze(ones))
    if 1 < groups < len(weight):
        totals = composites.repeat(totals, {len(totals.shape) - 1: len(weight) // groups})
    factors = compiled_in(cast(reshape(zero, [-1]), int32))
    return apply("subtract", sums, apply("multiply", totals, factors))


def matmul(a: Value, a_zero: Value, b: Value, b_zero: Value) -> Value:
    """Each zero broadcasts to its matrices. That of `b` is the same down each column."""
    fits = len(b.shape) == 2 and len(b_zero.shape) <= 2 and a.shape[-1:] == b.shape[:1]
    if not (fits and _is_layer(a, a_zero, b, b_zero)):
        depth = min(a.shape[-1:] or (0,), b.shape[-2:-1] or b.shape or (0,), key=is_symbolic)[0]
        is_short = not is_symbolic(depth) and depth * LARGEST_PRODUCT <= 2**24
        dtype = float32 if is_short else float64
        return _in_floats(partial(call, "matmul"), dtype, (a, a_zero), (b, b_zero))
    assert isinstance(b, np.ndarray) and isinstance(b_zero, np.ndarray)
    padding, zero = -len(b) % STEP, flipped(a_zero, uint8)
    x = composites.pad(flipped(a, uint8), len(a.shape) - 1, 0, padding)
    return _sums(lambda weight: call("integer_linear", x, weight, zero), b.T, b_zero, padding)


def _padded_channels(x: Value, groups: int, padding: int) -> Value:
    """A channels-last x with more channels in each group."""
    if not padding:
        return x
    grouped = reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    padded = composites.pad(grouped, len(x.shape), 0, padding)
    return reshape(padded, (*x.shape[:-1], x.shape[-1] + groups * padding))


def _padded_rows(x: Value, zero: Value, before: int, after: int) -> Value:
    """A channels-last x with whole steps of channels, and its last spatial axis padded.

    An image's few channels are put together as words, since storing single bytes is slow.
    """
    axis, channels = len(x.shape) - 2, x.shape[-1]
    if channels >= STEP:
        return composites.pad(_padded_channels(x, 1, -channels % STEP), axis, before, after, zero)
    planes = (cast(builder.index(x, (..., slice(n, n + 1))), uint32) for n in range(channels))
    shifted = (apply("multiply", plane, 256**n) for n, plane in enumerate(planes))
    fill = apply("multiply", cast(zero, uint32), 0x01010101)
    words = composites.pad(reduce(partial(apply, "add"), shifted), axis, before, after, fill)
    return builder.reinterpret(as_node(words), uint8)


def conv(
    x: Value, x_zero: Value, weight: Value, weight_zero: Value, options: Mapping[str, Any]
) -> Value:
    """As `conv` on channels first, with a padding pair for each axis.

    The weight's zero is one number, or has its rank and one for each output.
    """
    groups, rank = options["groups"], len(weight.shape)
    fits = 3 <= rank == len(x.shape) <= 5 and weight.shape[0] % groups == 0
    fits = fits and x.shape[1] == weight.shape[1] * groups
    depthwise = fits and weight.shape[:2] == (groups, 1) and groups > 1
    too_large = depthwise and (rank == 5 or prod(weight.shape[2:]) > MAX_DEPTHWISE_TAPS)
    if not fits or too_large or not _is_layer(x, x_zero, weight, weight_zero):
        convolve = partial(call, "conv", **options)
        return _in_floats(convolve, float64, (x, x_zero), (weight, weight_zero))
    assert isinstance(weight, np.ndarray) and isinstance(weight_zero, np.ndarray)
    x, zero = move_axis(flipped(x, uint8), 1, rank - 1), flipped(x_zero, uint8)
    padding, (*others, last) = 0 if depthwise else -weight.shape[1] % STEP, options["padding"]
    if groups == 1 and weight.shape[1] <= _FEW_CHANNELS:
        x, options = _padded_rows(x, zero, *last), {**options, "padding": (*others, (0, 0))}
    else:
        x = _padded_channels(x, groups, padding)

    def multiply(own: np.ndarray) -> Value:
        return call("integer_conv", x, own, zero, **options)

    return move_axis(_sums(multiply, weight, weight_zero, padding, groups), rank - 1, 1)
