"""Quantising and dequantising. An integer stands for `(x - zero) * scale`.

Where `fold_quantisation` may turn them into integer kernels, they are nodes of their own. Anything
else is arithmetic at once. Activations are held as uint8: an int8 is that with its top bit flipped,
and the flips between two layers cancel.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.dtypes import float32, int8, uint8
from kernelwise.core.arrays.expressions import Expr
from kernelwise.graph.ir import composites, constants
from kernelwise.graph.ir.builder import Value, as_node, cast
from kernelwise.graph.ir.composites import apply
from kernelwise.graph.ir.nodes import Constant, Dequantise, Map, Node, Quantise
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.numpy_forms import ROUNDER

BYTES = (uint8, int8)


def _flip(source: np.dtype, target: np.dtype) -> Expr:
    bits = Expr.input(0, source).view(uint8)
    return Expr("bitwise_xor", uint8, (bits, Expr.constant(0x80, uint8))).view(target)


_FLIPS = {int8: _flip(uint8, int8), uint8: _flip(int8, uint8)}


def flipped(x: Value, dtype: np.dtype) -> Value:
    """x as the other dtype of `BYTES`, and so 128 more or less, unless it is that one."""
    if x.dtype == dtype:
        return x
    if isinstance(x, np.ndarray):
        return interpret(_FLIPS[dtype], [x])
    if isinstance(x, Map) and x.expr is _FLIPS[x.dtype] and x.args[0].shape == x.shape:
        return x.args[0]
    return Map(x.shape, dtype, (x,), None, _FLIPS[dtype])


def known(x: Value) -> Value:
    """A constant as its array, so that arithmetic on it folds."""
    return x.array if isinstance(x, Constant) else x


def compiled_in(x: Value) -> Value:
    """One known number becomes part of the code, and takes none of an epilogue's operands."""
    x = known(x)
    return constants.freeze(x.reshape(())) if isinstance(x, np.ndarray) and x.size == 1 else x


def is_zero(x: Value) -> bool:
    return isinstance(x := known(x), np.ndarray) and not x.any()


class Scaling(NamedTuple):
    """Both have no axes, or x's rank. They broadcast to x, but for an axis that is in blocks."""

    scale: Value
    zero: Value
    axis: int = 0
    block: int = 0  # how many neighbours along `axis` share an element; 0 if there are no blocks

    @staticmethod
    def of(node: Quantise | Dequantise) -> Scaling:
        blocks = (node.axis, node.block) if isinstance(node, Dequantise) else ()
        return Scaling(known(node.args[1]), known(node.args[2]), *blocks)

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.shape == () == self.zero.shape

    @property
    def is_constant(self) -> bool:
        return isinstance(self.scale, np.ndarray) and isinstance(self.zero, np.ndarray)

    def per_element(self, x: Value) -> tuple[Value, Value]:
        """The scale and the zero in float32, in shapes that broadcast to x's."""
        both = [self.scale, self.zero]
        if self.block:
            extent = x.shape[self.axis]
            repeats, part = {self.axis: min(self.block, extent)}, {self.axis: slice(extent)}
            both = [composites.slice_axes(composites.repeat(y, repeats), part) for y in both]
        scale, zero = (compiled_in(cast(y, float32)) for y in both)
        return scale, zero


def rounded(ratio: Value, zero: Value, dtype: np.dtype, bits: int = 0) -> Value:
    """`rint(ratio) + zero`, saturated to an integer dtype or to so many `bits` of it."""
    if dtype == int8 and not bits:
        return flipped(rounded(ratio, flipped(zero, uint8), uint8), int8)
    if dtype == uint8 and not bits:
        origin = apply("subtract", ROUNDER, cast(zero, float32))
        return apply("quantise", ratio, compiled_in(origin))
    whole = apply("rint", ratio)
    if not is_zero(zero):
        whole = apply("add", whole, compiled_in(cast(zero, float32)))
    if bits:
        low = -(1 << bits - 1) if dtype.kind == "i" else 0
        whole = apply("clamp", whole, low, low + (1 << bits) - 1)
    return cast(whole, dtype)


def quotient(x: Value, scale: Value, precision: np.dtype = float32) -> Value:
    """In float32, after a division in `precision`."""
    dtype = dtypes.working_dtype(precision)
    x, scale = (cast(cast(each, precision), dtype) for each in (x, scale))
    return cast(cast(apply("divide", x, scale), precision), float32)


def quantise_now(x: Value, scaling: Scaling, precision: np.dtype = float32, bits: int = 0) -> Value:
    (scale, zero), dtype = scaling.per_element(x), scaling.zero.dtype
    if dtype == int8 and not bits:
        unsigned = scaling._replace(zero=flipped(scaling.zero, uint8))
        return flipped(quantise_now(x, unsigned, precision), int8)
    return rounded(quotient(x, scale, precision), zero, dtype, bits)


def dequantise_now(x: Value, scaling: Scaling) -> Value:
    (scale, zero), x = scaling.per_element(x), cast(x, float32)
    return apply("multiply", x if is_zero(zero) else apply("subtract", x, zero), scale)


def quantise(x: Value, scaling: Scaling) -> Value:
    """The result has the zero's dtype."""
    dtype = scaling.zero.dtype
    if not (isinstance(x, Node) and scaling.is_per_tensor and dtype in BYTES):
        return quantise_now(x, scaling)
    args = cast(x, float32), scaling.scale, flipped(scaling.zero, uint8)
    return flipped(Quantise(x.shape, uint8, tuple(map(as_node, args))), dtype)


def dequantise(x: Value, scaling: Scaling) -> Value:
    """The result is float32. A constant of two axes or more may be a weight, and stays narrow."""
    scale, zero, axis, block = scaling
    if isinstance(x, Node):
        stays = scaling.is_per_tensor
    else:
        stays = x.ndim > 1 and x.size > 0 and scaling.is_constant
    if not stays or x.dtype not in BYTES:
        return dequantise_now(x, scaling)
    if isinstance(x, Node):
        x, zero = flipped(x, uint8), flipped(zero, uint8)
    return Dequantise(x.shape, float32, tuple(map(as_node, (x, scale, zero))), axis, block)
