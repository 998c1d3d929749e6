"""Copies into C order, with the axes kept or rearranged."""

from collections.abc import Sequence

from kernelwise.core.layouts import Layout
from kernelwise.functions.declare import Array, builtin


@builtin
def copy(x: Array, out: Array = None) -> Array:
    """A C-contiguous copy of any view."""


@builtin
def permute(x: Array, axes: Sequence[int] | None, out: Array = None) -> Array:
    """`x.transpose(axes)`, as a new C-contiguous array."""


@builtin
def convert_layout(
    x: Array, source: str | Layout, target: str | Layout, out: Array = None
) -> Array:
    """x, which has the layout `source`, as a C-contiguous array in the layout `target`.

    If it already is one, the result is x itself.
    """
