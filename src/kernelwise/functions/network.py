"""Matrix products, and the layers of neural networks as PyTorch defines them.

`layout=None` is channels first, the result has the layout of x, and weights are in PyTorch's
order. `padding` is a number, one for each axis, a (before, after) pair for each, or "same".
"""

from collections.abc import Sequence
from typing import TypeAlias

from kernelwise.core.arrays.layouts import Layout
from kernelwise.functions.declare import Array, builtin

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | str


@builtin
def matmul(a: Array, b: Array, out: Array = None) -> Array:
    """a @ b, with vectors, batches and broadcasting as in `np.matmul`."""


@builtin
def linear(x: Array, weight: Array, bias: Array = None, out: Array = None) -> Array:
    """x @ weight.T + bias, where weight is (outputs, inputs)."""


@builtin
def conv(
    x: Array,
    weight: Array,
    bias: Array = None,
    out: Array = None,
    *,
    layout: str | Layout | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlation in 1 to 3 dimensions. weight is (outputs, inputs / groups, *window)."""


@builtin
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array = None,
    out: Array = None,
    *,
    layout: str | Layout | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """The transpose of `conv`. weight is (inputs, outputs / groups, *window)."""


@builtin
def max_pool(
    x: Array,
    size: PerAxis,
    out: Array = None,
    *,
    layout: str | Layout | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Array:
    """The largest element of each window, or NaN if it has one. `stride` defaults to `size`."""


@builtin
def avg_pool(
    x: Array,
    size: PerAxis,
    out: Array = None,
    *,
    layout: str | Layout | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window. `stride` defaults to `size`."""


@builtin
def batch_norm(
    x: Array,
    mean: Array,
    var: Array,
    weight: Array = None,
    bias: Array = None,
    out: Array = None,
    *,
    layout: str | Layout | None = None,
    eps: float = 1e-5,
) -> Array:
    """(x - mean) / sqrt(var + eps) * weight + bias. The arrays besides x are per channel."""


@builtin
def layer_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    out: Array = None,
    *,
    axis: PerAxis = -1,
    eps: float = 1e-5,
) -> Array:
    """x with mean 0 and variance 1 along one axis or several, times weight, plus bias."""


@builtin
def rms_norm(
    x: Array, weight: Array = None, out: Array = None, *, axis: PerAxis = -1, eps: float = 1e-6
) -> Array:
    """x / sqrt(mean(x**2) + eps) along one axis or several, times weight."""


@builtin
def softmax(x: Array, axis: PerAxis = -1, out: Array = None) -> Array:
    """exp(x), scaled to sum to 1 along the axis."""


@builtin
def log_softmax(x: Array, axis: PerAxis = -1, out: Array = None) -> Array:
    """The logarithm of `softmax`, accurate near 0 too. Only models use it."""
