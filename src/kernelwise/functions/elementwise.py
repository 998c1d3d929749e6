"""Elementwise ops. Promotion, broadcasting, the result's memory order and `out` are as in NumPy."""

from typing import Any

from kernelwise.functions.declare import Array, builtin


@builtin
def add(a: Array, b: Array, out: Array = None) -> Array:
    """a + b."""


@builtin
def subtract(a: Array, b: Array, out: Array = None) -> Array:
    """a - b."""


@builtin
def multiply(a: Array, b: Array, out: Array = None) -> Array:
    """a * b."""


@builtin
def divide(a: Array, b: Array, out: Array = None) -> Array:
    """a / b. Integers give floats."""


@builtin
def power(a: Array, b: Array, out: Array = None) -> Array:
    """a ** b: within 4 ulp for floats. Integers wrap, and take no negative exponent."""


@builtin
def minimum(a: Array, b: Array, out: Array = None) -> Array:
    """The smaller of a and b, or NaN if either is."""


@builtin
def maximum(a: Array, b: Array, out: Array = None) -> Array:
    """The larger of a and b, or NaN if either is."""


@builtin
def clamp(x: Array, lo: Array = None, hi: Array = None, out: Array = None) -> Array:
    """minimum(maximum(x, lo), hi), as `np.clip`. A bound of None is no bound."""


@builtin
def where(condition: Array, a: Array, b: Array, out: Array = None) -> Array:
    """a where the condition holds, and b elsewhere."""


@builtin
def astype(x: Array, dtype: Any, out: Array = None) -> Array:
    """x in another dtype. Converting a float to an integer saturates, and NaN becomes 0."""


@builtin
def negative(x: Array, out: Array = None) -> Array:
    """-x."""


@builtin
def abs(x: Array, out: Array = None) -> Array:
    """The absolute value."""


@builtin
def sqrt(x: Array, out: Array = None) -> Array:
    """The square root, correctly rounded."""


@builtin
def exp(x: Array, out: Array = None) -> Array:
    """e ** x, within 4 ulp."""


@builtin
def log(x: Array, out: Array = None) -> Array:
    """The natural logarithm, within 4 ulp."""


@builtin
def tanh(x: Array, out: Array = None) -> Array:
    """The hyperbolic tangent, within 4 ulp."""


@builtin
def erf(x: Array, out: Array = None) -> Array:
    """The error function, within 4 ulp."""


@builtin
def floor(x: Array, out: Array = None) -> Array:
    """The largest whole number that is not above x."""


@builtin
def rint(x: Array, out: Array = None) -> Array:
    """The nearest whole number, with ties to even."""


@builtin
def relu(x: Array, out: Array = None) -> Array:
    """x where it is not negative, else 0. NaN stays NaN."""


@builtin
def sigmoid(x: Array, out: Array = None) -> Array:
    """1 / (1 + exp(-x)), within 4 ulp."""


@builtin
def silu(x: Array, out: Array = None) -> Array:
    """x * sigmoid(x)."""


@builtin
def hardswish(x: Array, out: Array = None) -> Array:
    """x * clamp(x + 3, 0, 6) / 6."""


@builtin
def gelu(x: Array, out: Array = None, *, approximate: bool = False) -> Array:
    """x times the normal distribution function of x; if `approximate`, by the tanh formula."""
