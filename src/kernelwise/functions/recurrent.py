"""Recurrent layers, which only models use.

`x` is the projected input with its biases, as (steps, batch, directions, gates * hidden). `weight`
is (directions, gates * hidden, hidden), and the states `h` and `c` are (directions, batch, hidden).
`fault` is the text of the error for a negative length.
"""

from kernelwise.functions.declare import Array, builtin
from kernelwise.ops.cells import Activation

_FAULT = "a sequence's length is negative"


@builtin
def rnn(
    x: Array,
    weight: Array,
    lengths: Array = None,
    h: Array = None,
    direction: str = "forward",
    activations: tuple[Activation, ...] | None = None,
    clip: float | None = None,
    fault: str = _FAULT,
) -> Array:
    """A plain recurrent layer."""


@builtin
def gru(
    x: Array,
    weight: Array,
    lengths: Array = None,
    h: Array = None,
    vectors: Array = None,
    direction: str = "forward",
    activations: tuple[Activation, ...] | None = None,
    clip: float | None = None,
    resets_first: bool = False,
    fault: str = _FAULT,
) -> Array:
    """The reset gate scales h before its product, or else the product plus the bias `vectors`."""


@builtin
def lstm(
    x: Array,
    weight: Array,
    lengths: Array = None,
    h: Array = None,
    c: Array = None,
    vectors: Array = None,
    direction: str = "forward",
    activations: tuple[Activation, ...] | None = None,
    clip: float | None = None,
    input_forget: bool = False,
    fault: str = _FAULT,
) -> Array:
    """`vectors` are the peepholes of the input, output and forget gates."""
