"""Exact arithmetic that follows NumPy where the bare instruction differs: NaN, bools, shifts."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from kernelwise.codegen.language.values import Number, Value
from kernelwise.core.arrays.dtypes import SIGNED, boolean, int32, uint8
from kernelwise.ops.numpy_forms import ROUNDER

_Factor = TypeVar("_Factor")


def where(condition: Value, a: Number, b: Number) -> Value:
    return condition.k.where(condition, a, b)


def add(a: Value, b: Value) -> Value:
    return a | b if a.dtype == boolean else a + b


def multiply(a: Value, b: Value) -> Value:
    return a & b if a.dtype == boolean else a * b


def _never_nan(b: Number) -> bool:
    """Whether `b` is a constant other than NaN. The bare instruction then propagates `a`'s NaN."""
    known = b.known if isinstance(b, Value) else b
    return known is not None and bool(known == known)


def minimum(a: Value, b: Number) -> Value:
    """The result is NaN if either operand is. A tie gives `b`, unless `b` is a constant."""
    if not a.is_float or _never_nan(b):
        return a.k.min(b, a)
    return where(a != a, a, a.k.min(a, b))


def maximum(a: Value, b: Number) -> Value:
    """The result is NaN if either operand is. A tie gives `b`, unless `b` is a constant."""
    if not a.is_float or _never_nan(b):
        return a.k.max(b, a)
    return where(a != a, a, a.k.max(a, b))


def fmin(a: Value, b: Value) -> Value:
    """The result is NaN only if both operands are."""
    return where(b != b, a, a.k.min(a, b)) if a.is_float else a.k.min(a, b)


def fmax(a: Value, b: Value) -> Value:
    """The result is NaN only if both operands are."""
    return where(b != b, a, a.k.max(a, b)) if a.is_float else a.k.max(a, b)


def clamp(x: Value, low: float, high: float) -> Value:
    """The bounds must not be NaN. A NaN in `x` stays NaN."""
    return x.k.min(high, x.k.max(low, x))


def relu(x: Value) -> Value:
    return x.k.max(0, x)


def sqrt(x: Value) -> Value:
    return x.k.intrinsic("sqrt", x)


def floor(x: Value) -> Value:
    return x.k.intrinsic("floor", x) if x.is_float else x


def ceil(x: Value) -> Value:
    return x.k.intrinsic("ceil", x) if x.is_float else x


def trunc(x: Value) -> Value:
    return x.k.intrinsic("trunc", x) if x.is_float else x


def rint(x: Value) -> Value:
    return x.k.intrinsic("roundeven", x) if x.is_float else x


def quantise(ratio: Value, origin: Value) -> Value:
    k = ratio.k
    whole = (k.max(ratio, -256) + ROUNDER).view(int32) - origin.view(int32)
    return k.min(k.max(whole, 0), 255).convert(uint8)


def copysign(magnitude: Number, sign: Value) -> Value:
    return sign.k.intrinsic("copysign", magnitude, sign)


def sign(x: Value) -> Value:
    """NaN stays NaN, and -0.0 gives 0.0."""
    k = x.k
    rest = abs(x) if x.is_float else k.constant(0, x.dtype)
    return where(x > 0, 1, where(x < 0, -1, rest))


def isinf(x: Value) -> Value:
    return abs(x) == float("inf") if x.is_float else x.k.constant(False, boolean, x.lanes)


def isnan(x: Value) -> Value:
    return x != x


def isfinite(x: Value) -> Value:
    return abs(x) < math.inf if x.is_float else x.k.constant(True, boolean, x.lanes)


def signbit(x: Value) -> Value:
    return x.view(SIGNED[x.dtype.itemsize]) < 0


def heaviside(x: Value, at_zero: Value) -> Value:
    return where(x > 0, 1, where(x < 0, 0, where(x == 0, at_zero, x)))


def reciprocal(x: Value) -> Value:
    """An integer's is rounded towards zero, and that of the integer 0 is 0."""
    return 1 / x if x.is_float else where(abs(x) == 1, x, 0)


def deg2rad(x: Value) -> Value:
    return x * float(x.dtype.type(math.pi) / 180)


def rad2deg(x: Value) -> Value:
    # NumPy rounds pi to the dtype before it divides.
    return x * float(180 / x.dtype.type(math.pi))


def _shift_fits(a: Value, count: Value) -> Value:
    return count.bits < 8 * a.dtype.itemsize


def left_shift(a: Value, count: Value) -> Value:
    return where(_shift_fits(a, count), a << count, 0)


def right_shift(a: Value, count: Value) -> Value:
    if a.dtype.kind == "u":
        return where(_shift_fits(a, count), a >> count, 0)
    return a >> where(_shift_fits(a, count), count, 8 * a.dtype.itemsize - 1)


def repeated_product(
    base: _Factor, count: int, times: Callable[[Any, Any], Any] = operator.mul
) -> _Factor:
    """The base to a positive power, by a squaring for each bit of `count` after the first."""
    product = base
    for bit in f"{count:b}"[1:]:
        product = times(product, product)
        if bit == "1":
            product = times(product, base)
    return product


def integer_power(base: Value, exponent: Value) -> Value:
    """Exponentiation by squaring, which wraps on overflow. The exponent must not be negative."""
    k = base.k
    lanes = max(base.lanes, exponent.lanes)
    if exponent.known is not None and exponent.known >= 0:
        count = int(exponent.known)
        return (repeated_product(base, count) if count else k.constant(1, base.dtype)).spread(lanes)
    result = k.variable(k.constant(1, base.dtype, lanes))
    square, remaining = k.variable(base.spread(lanes)), k.variable(exponent.bits)
    for _ in k.loop_while(lambda: (remaining.value != 0).any()):
        result.value = where((remaining.value & 1) != 0, result.value * square.value, result.value)
        square.value *= square.value
        remaining.value >>= 1
    return result.value
