"""What the maths functions are made of: polynomials, and arithmetic that keeps its errors."""

from collections.abc import Callable, Sequence

import numpy as np

from kernelwise.codegen.language.values import Value


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.k.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.fma(total, x, coefficient)
    return total


def long_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """As `polynomial`, but four chains share the higher terms, so that their latencies overlap.

    The first three terms decide the rounding error, and so keep Horner's order.
    """
    k, square = x.k, x * x
    fourth = square * square
    a, b, c, d = (polynomial(fourth, coefficients[start::4]) for start in range(3, 7))
    total = k.fma(k.fma(d, x, c), square, k.fma(b, x, a))
    for coefficient in reversed(coefficients[:3]):
        total = k.fma(total, x, coefficient)
    return total


def exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product and its error."""
    product = a * b
    if a.k.isa.fma:
        return product, a.k.fma(a, b, -product)

    def halves(x: Value) -> tuple[Value, Value]:  # Dekker's split
        scaled = x * (2.0 ** (np.finfo(x.dtype).nmant // 2 + 1) + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum and its error."""
    total = larger + smaller
    return total, smaller - (total - larger)


def unordered_exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """As `exact_sum`, whichever operand is the larger."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def rounding_offset(dtype: np.dtype) -> float:
    """Added to a number, this leaves the nearest integer in the sum's low bits."""
    return 1.5 * 2.0 ** np.finfo(dtype).nmant


def with_rare_lanes(usual: Value, rare: Value, compute: Callable[[], Value]) -> Value:
    """As `where(rare, compute(), usual)`, but `compute` runs only if a lane needs it."""
    k = usual.k
    result = k.variable(usual.spread(max(usual.lanes, rare.lanes)))
    with k.when(rare.any(), rarely=True):
        result.value = k.where(rare, compute(), usual)
    return result.value
