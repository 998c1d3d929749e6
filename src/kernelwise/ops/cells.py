"""The arithmetic of one step of a recurrent layer, after its matrix products.

Kernels and references share it. `m` is the kernel language's maths, or the same names on NumPy.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Activation: TypeAlias = tuple[str, float, float]
"""A name in `ACTIVATIONS`, with its alpha and beta."""

ACTIVATIONS: dict[str, Callable[[Any, Any, float, float], Any]] = {
    "affine": lambda m, x, a, b: x * a + b,
    "elu": lambda m, x, a, b: m.where(x < 0, (m.exp(x) - 1) * a, x),
    "hardsigmoid": lambda m, x, a, b: m.clamp(x * a + b, 0, 1),
    "leakyrelu": lambda m, x, a, b: m.where(x < 0, x * a, x),
    "relu": lambda m, x, a, b: m.relu(x),
    "scaledtanh": lambda m, x, a, b: m.tanh(x * b) * a,
    "sigmoid": lambda m, x, a, b: m.sigmoid(x),
    "softplus": lambda m, x, a, b: m.relu(x) + m.log(m.exp(-abs(x)) + 1),
    "softsign": lambda m, x, a, b: x / (abs(x) + 1),
    "tanh": lambda m, x, a, b: m.tanh(x),
    "thresholdedrelu": lambda m, x, a, b: m.where(x <= a, 0, x),
}


class Cell(NamedTuple):
    """The options of one direction of a layer."""

    activations: tuple[Activation, ...]
    clip: float | None = None  # bounds what a gate's activation is given
    input_forget: bool = False  # an LSTM's forget gate is 1 minus its input gate

    def activate(self, m: Any, which: int, x: Any) -> Any:
        name, alpha, beta = self.activations[which]
        return ACTIVATIONS[name](m, x, alpha, beta)

    def gate(self, m: Any, which: int, x: Any) -> Any:
        return self.activate(
            m, which, x if self.clip is None else m.clamp(x, -self.clip, self.clip)
        )


class Terms(NamedTuple):
    """What a stage reads. `x`, `sums` and `vectors` have an item for each gate that they serve."""

    x: Sequence[Any]  # the projected input
    sums: Sequence[Any]  # the stage's own product
    vectors: Sequence[Any]  # an LSTM's peepholes, or the bias that a GRU's reset gate scales
    values: Mapping[str, Any]  # the states before the step, and the results of an earlier stage


class Stage(NamedTuple):
    """A product with the recurrent weights of some gates, and the arithmetic that follows it."""

    factor: str  # the value that is multiplied
    gates: range
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    compute: Callable[[Any, Cell, Terms], tuple[Any, ...]]


def _rnn(m: Any, cell: Cell, t: Terms) -> tuple[Any, ...]:
    return (cell.gate(m, 0, t.x[0] + t.sums[0]),)


def _lstm(m: Any, cell: Cell, t: Terms) -> tuple[Any, ...]:
    """The gates are in ONNX's order: input, output, forget, cell."""

    def gate(number: int, c: Any) -> Any:
        total = t.x[number] + t.sums[number]
        return cell.gate(m, 0, total + t.vectors[number] * c if t.vectors else total)

    c = t.values["c"]
    admit = gate(0, c)
    keep = 1 - admit if cell.input_forget else gate(2, c)
    c = keep * c + admit * cell.gate(m, 1, t.x[3] + t.sums[3])
    return gate(1, c) * cell.activate(m, 2, c), c


def _update_and_reset(m: Any, cell: Cell, t: Terms) -> list[Any]:
    return [cell.gate(m, 0, t.x[number] + t.sums[number]) for number in range(2)]


def _blend(update: Any, new: Any, old: Any) -> tuple[Any, ...]:
    return ((1 - update) * new + update * old,)


def _gru_reset_after(m: Any, cell: Cell, t: Terms) -> tuple[Any, ...]:
    update, reset = _update_and_reset(m, cell, t)
    recurrent = t.sums[2] + t.vectors[0] if t.vectors else t.sums[2]
    return _blend(update, cell.gate(m, 1, t.x[2] + reset * recurrent), t.values["h"])


def _gru_gates(m: Any, cell: Cell, t: Terms) -> tuple[Any, ...]:
    update, reset = _update_and_reset(m, cell, t)
    return update, reset * t.values["h"]


def _gru_state(m: Any, cell: Cell, t: Terms) -> tuple[Any, ...]:
    return _blend(t.values["update"], cell.gate(m, 1, t.x[0] + t.sums[0]), t.values["h"])


RNN = (Stage("h", range(1), (), ("h",), _rnn),)
LSTM = (Stage("h", range(4), ("c",), ("h", "c"), _lstm),)
GRU_RESET_AFTER = (Stage("h", range(3), ("h",), ("h",), _gru_reset_after),)
GRU_RESET_BEFORE = (
    Stage("h", range(2), ("h",), ("update", "reset"), _gru_gates),
    Stage("reset", range(2, 3), ("h", "update"), ("h",), _gru_state),
)
