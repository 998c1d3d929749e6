"""Ops that only models use."""

from kernelwise.functions.declare import Array, builtin


@builtin
def gather(x: Array, indices: Array, axis: int = 0, out: Array = None) -> Array:
    """The slices of x at a list of indices along an axis."""


@builtin
def add_index(x: Array, out: Array = None) -> Array:
    """`x + arange(len(x))`, for one axis of int64."""
