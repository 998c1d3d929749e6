"""Recurrent layers, which only models use.

`x` is the projected input with its biases, as (steps, batch, directions, gates * hidden). `weight`
is (directions, gates * hidden, hidden), and the states `h` and `c` are (directions, batch, hidden).
"""

from kernelwise.functions.declare import Array, builtin
from kernelwise.ops.cells import Activation


@builtin
def rnn(
    x: Array,
    weight: Array,
    lengths: Array = None,
    h: Array = None,
    direction: str = "forward",
    activations: tuple[Activation, ...] | None = None,
    clip: float | None = None,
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
) -> Array:
    """`vectors` are the peepholes of the input, output and forget gates."""
