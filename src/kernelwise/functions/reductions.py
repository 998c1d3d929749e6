"""Reductions over any axes, as in NumPy. Results are bit-identical at any thread count."""

from collections.abc import Sequence
from typing import TypeAlias

from kernelwise.functions.declare import Array, builtin

Axes: TypeAlias = int | Sequence[int] | None


@builtin
def sum(x: Array, axis: Axes = None, out: Array = None, *, keepdims: bool = False) -> Array:
    """The sum, accurate along every axis. Integers sum in 64 bits."""


@builtin
def mean(x: Array, axis: Axes = None, out: Array = None, *, keepdims: bool = False) -> Array:
    """The mean, accurate along every axis. Integers give float64."""


@builtin
def max(x: Array, axis: Axes = None, out: Array = None, *, keepdims: bool = False) -> Array:
    """The largest element, or NaN if any element is NaN."""


@builtin
def min(x: Array, axis: Axes = None, out: Array = None, *, keepdims: bool = False) -> Array:
    """The smallest element, or NaN if any element is NaN."""


@builtin
def prod(x: Array, axis: Axes = None, out: Array = None, *, keepdims: bool = False) -> Array:
    """The product, in 64 bits for floats as well as for integers. Only models use it."""
