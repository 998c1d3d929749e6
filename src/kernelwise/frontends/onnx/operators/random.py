"""Random ops. An element is a hash of the run's key and its position, so drawing it fuses.

The generator is SplitMix64 (Steele, Lea and Flood, 2014), whose state is a counter.
"""

from collections.abc import Callable
from functools import partial
from math import isfinite, pi, prod
from typing import TypeAlias

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.element_types import dtype_of
from kernelwise.frontends.onnx.operators.declare import NodeInfo, Random, operator
from kernelwise.frontends.onnx.operators.reductions import total
from kernelwise.graph.ir import builder, composites, limits
from kernelwise.graph.ir.builder import Value, cast, elementwise, reshape
from kernelwise.graph.ir.composites import apply, call

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None))

Distribution: TypeAlias = Callable[[Value, Shape], Value]
"""Takes a key and a shape."""


def _hashed(counters: Value) -> Value:
    bits = elementwise("multiply", counters, _INCREMENT)
    for shift, factor in _ROUNDS:
        bits = apply("bitwise_xor", bits, apply("right_shift", bits, shift))
        bits = elementwise("multiply", bits, np.uint64(factor)) if factor else bits
    return bits


def random_bits(key: Value, shape: Shape) -> Value:
    """The key is hashed first, so that the streams of neighbouring keys do not overlap."""
    limits.require_shape(shape)
    *outer, last = shape or (1,)
    start = builder.broadcast(cast(_hashed(key), dtypes.int64), [last])
    counters = call("add_index", start)
    for axis, extent in enumerate(outer):
        offsets = composites.arange(extent, step=prod(shape[axis + 1 :]))
        counters = apply("add", counters, composites.along_axis(offsets, axis, len(shape)))
    return _hashed(cast(reshape(counters, shape), dtypes.uint64))


def _fraction(bits: Value, dtype: np.dtype, count: int | None = None) -> Value:
    """The top `count` bits as a number from 0 up to 1. By default, all that the dtype holds."""
    count = count or np.finfo(dtype).nmant + 1
    top = cast(apply("right_shift", bits, 64 - count), dtypes.int32 if count < 32 else dtypes.int64)
    return apply("multiply", cast(top, dtype), 2.0**-count)


def _uniform(node: NodeInfo, dtype: np.dtype) -> Distribution:
    low, high, working = node.get("low"), node.get("high"), dtypes.working_dtype(dtype)
    if not (isfinite(high - low) and low <= high):
        node.refuse(f"the range from {low} to {high}")
    # Rounding must not reach the upper bound, which is excluded.
    bottom, top = np.array([low, high]).astype(dtype)
    below = float(top if float(top) < high else np.nextafter(top, bottom))

    def draw(key: Value, shape: Shape) -> Value:
        fraction = _fraction(random_bits(key, shape), working)
        ends = (
            apply("multiply", apply("subtract", 1, fraction), low),
            apply("multiply", fraction, high),
        )
        return apply("clamp", apply("add", *ends), low, max(low, below))

    return draw


def _normal(node: NodeInfo, dtype: np.dtype) -> Distribution:
    mean, scale, working = node.get("mean"), node.get("scale"), dtypes.working_dtype(dtype)

    def draw(key: Value, shape: Shape) -> Value:
        """The Box-Muller transform. For float32, one hash has enough bits for both fractions."""
        bits, narrow = random_bits(key, shape), working == dtypes.float32
        count = 31 if narrow else 63
        tail = apply("add", _fraction(bits, working, count), 2.0 ** -(count + 1))
        radius = apply("sqrt", apply("multiply", apply("log", tail), -2))
        turn = _fraction(apply("left_shift", bits, 32) if narrow else _hashed(bits), working)
        standard = apply("multiply", radius, apply("cos", apply("multiply", turn, 2 * pi)))
        return apply("add", apply("multiply", standard, scale), mean)

    return draw


def _output_dtype(node: NodeInfo, allowed: Callable[[np.dtype], bool]) -> np.dtype:
    """The attribute `dtype`, or else the input's, which is unknown only after a fault."""
    code = node.get("dtype")
    dtype = (node.dtypes[0] or dtypes.float32) if code is None else dtype_of(code)
    if not allowed(dtype):
        raise ModelError(f"a result of {dtype} is not supported")
    node.output_dtypes[0] = dtype
    return dtype


def _of_shape(read: Callable[[NodeInfo, np.dtype], Distribution], node: NodeInfo) -> Random:
    draw, shape = read(node, _output_dtype(node, dtypes.is_float)), node.at_least("shape", 0)
    return Random(lambda key: draw(key, tuple(shape)), node.get("seed"))


def _like(read: Callable[[NodeInfo, np.dtype], Distribution], node: NodeInfo) -> Random:
    draw = read(node, _output_dtype(node, dtypes.is_float))
    return Random(lambda key, x: draw(key, x.shape), node.get("seed"))


for _name, _read in {"RandomUniform": _uniform, "RandomNormal": _normal}.items():
    operator(_name)(partial(_of_shape, _read))
    operator(f"{_name}Like", unread_inputs=(0,))(partial(_like, _read))


@operator("Bernoulli")
def bernoulli(node: NodeInfo) -> Random:
    """It compares in float64, so that a tiny probability is not rounded up to a float32's step."""
    _output_dtype(node, lambda dtype: True)

    def convert(key: Value, p: Value) -> Value:
        fraction = _fraction(random_bits(key, p.shape), dtypes.float64)
        return apply("less", fraction, cast(p, dtypes.float64))

    return Random(convert, node.get("seed"))


@operator("Multinomial")
def multinomial(node: NodeInfo) -> Random:
    _output_dtype(node, (dtypes.int32, dtypes.int64).__contains__)
    samples = node.at_least("sample_size", 1)

    def convert(key: Value, logits: Value) -> Value:
        """A draw's class is the number of cumulative probabilities that it reaches."""
        if len(logits.shape) != 2 or not logits.shape[1]:
            raise ModelError("its input must be (batch, classes), with at least one class")
        batch, classes = logits.shape
        sums = call("accumulate", call("softmax", cast(logits, dtypes.float64), axis=-1), axis=1)
        sums = reshape(sums, [batch, 1, classes])
        fraction = _fraction(random_bits(key, (batch, samples, 1)), dtypes.float64)
        draws = apply("multiply", fraction, composites.slice_axes(sums, {2: slice(-1, None)}))
        reached = cast(apply("less_equal", sums, draws), dtypes.int64)
        return reshape(total(reached, (2,)), [batch, samples])

    return Random(convert, node.get("seed"))
