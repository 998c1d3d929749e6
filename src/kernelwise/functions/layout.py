"""Copies into C order, with the axes kept or rearranged."""

from collections.abc import Sequence

from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.errors import NoKernelError
from kernelwise.functions.declare import Array, builtin


@builtin
def copy(x: Array, out: Array = None) -> Array:
    """A C-contiguous copy of any view."""


@builtin
def permute(x: Array, axes: Sequence[int] | None, out: Array = None) -> Array:
    """`x.transpose(axes)`, as a new C-contiguous array."""


@builtin
def convert_layout(
    x: Array,
    source: str | Layout,
    target: str | Layout,
    out: Array = None,
    *,
    channels: int | None = None,
) -> Array:
    """x, which has the layout `source`, as a C-contiguous array in the layout `target`.

    If it already is one, the result is x itself. A last block of channels is padded with zeros;
    `channels` says how many are real, and drops the padding when leaving a blocked layout.
    """


def conversion_cost(x: Array, source: str | Layout, target: str | Layout) -> float:
    """The seconds that `convert_layout` takes here: as measured if it has been, else predicted.

    It is 0.0 for the same layout.
    """
    from kernelwise.dispatch.explain import explain

    steps = explain(convert_layout, x, source, target).steps
    if Layout(source) == Layout(target):
        return 0.0
    if not steps or steps[0].seconds is None:
        raise NoKernelError("conversion_cost: NumPy converts this input, at a cost that is unknown")
    return steps[0].seconds
