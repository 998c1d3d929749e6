"""What the maths functions are made of: polynomials, and arithmetic that keeps its errors."""

from collections.abc import Callable, Sequence

import numpy as np

from kernelwise.codegen.language.values import Number, Value


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total: Number = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.fma(total, x, coefficient)
    assert isinstance(total, Value)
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
