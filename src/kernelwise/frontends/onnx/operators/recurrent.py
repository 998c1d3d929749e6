"""LSTM, GRU and RNN: one product for the inputs of all steps, and then the time loop."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.operators.declare import Converter, NodeInfo, operator
from kernelwise.frontends.onnx.operators.signatures import require_shape
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.builder import Value, reshape, transpose
from kernelwise.graph.ir.composites import apply, call, slice_axes
from kernelwise.ops.cells import ACTIVATIONS, Activation
from kernelwise.ops.recurrent import DIRECTIONS, RECURRENT_OPS, Recurrent

# The defaults of the alpha and the beta that an activation takes. ONNX and ONNX Runtime disagree on
# those that are None.
_PARAMETERS: dict[str, tuple[float | None, ...]] = {
    "affine": (None, None),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (None, None),
    "thresholdedrelu": (None,),
}


def _activations(node: NodeInfo, op: Recurrent, directions: int) -> Iterator[Activation]:
    """Each activation that takes an alpha or a beta takes the next of its list."""
    names = [name.lower() for name in node.get("activations") or op.activations * directions]
    if op.name == "rnn" and len(names) == 2:  # its default is that of two directions
        names = names[:directions]
    if len(names) != len(op.activations) * directions:
        node.refuse(f"a list of {len(names)} activations for {directions} direction(s)")
    lists = [iter(node.get(f"activation_{kind}", ())) for kind in ("alpha", "beta")]
    for name in names:
        given: list[Any] = [*map(next, lists, _PARAMETERS.get(name, ()))]
        if name not in ACTIVATIONS:
            node.refuse(f"the activation {name}")
        elif None in given:
            node.refuse(f"the activation {name} without its parameters")
        alpha, beta, *_ = *given, 0.0, 0.0
        yield name, alpha, beta


def _biases(b: Value, width: int, apart: int) -> tuple[Value, Value | None]:
    """The sum of the input's and the recurrent bias, without the last `apart` of the latter."""

    def part(start: int, stop: int) -> Value:
        return slice_axes(b, {1: slice(start, stop)})

    joined = width - apart
    total = apply("add", part(0, joined), part(width, width + joined))
    if not apart:
        return total, None
    return builder.concatenate([total, part(joined, width)], 1), part(width + joined, 2 * width)


def _recurrent(op: Recurrent, node: NodeInfo) -> Converter:
    direction, batch_first = node.choice("direction", *DIRECTIONS), node.flag("layout")
    directions, stated_hidden = len(DIRECTIONS[direction]), node.at_least("hidden_size", 1)
    options = {"direction": direction, "clip": node.at_least("clip", 0)}
    options["activations"] = tuple(_activations(node, op, directions))
    if op.name == "lstm":
        options["input_forget"] = node.flag("input_forget")
    if op.name == "gru":
        options["resets_first"] = not node.get("linear_before_reset")
    label = node.label

    def swapped(value: Value) -> Value:
        return transpose(value, (1, 0, *range(2, len(value.shape)))) if batch_first else value

    def convert(
        x: Value,
        w: Value,
        r: Value,
        b: Value | None = None,
        lengths: Value | None = None,
        h: Value | None = None,
        c: Value | None = None,
        vectors: Value | None = None,
    ) -> list[Value]:
        if len(x.shape) != 3 or len(r.shape) != 3:
            raise ModelError("X and R must each have 3 axes")
        batch, features, hidden = x.shape[not batch_first], x.shape[2], stated_hidden or r.shape[2]
        width = op.gates * hidden
        state = (batch, directions, hidden) if batch_first else (directions, batch, hidden)
        require_shape("W", w, directions, width, features)
        require_shape("R", r, directions, width, hidden)
        require_shape("B", b, directions, 2 * width)
        require_shape("sequence_lens", lengths, batch)
        require_shape("initial_h", h, *state)
        require_shape("initial_c", c, *state)
        require_shape("P", vectors, directions, 3 * hidden)
        if b is not None:
            b, rest = _biases(b, width, hidden if options.get("resets_first") is False else 0)
            b, vectors = reshape(b, [directions * width]), vectors if rest is None else rest
        projected = call("linear", x, reshape(w, [directions * width, features]), b)
        projected = swapped(reshape(projected, [*x.shape[:2], directions, width]))
        if lengths is not None:
            lengths = apply("where", apply("greater", lengths, projected.shape[0]), -1, lengths)
        h, c = (None if each is None else swapped(each) for each in (h, c))
        given = {"x": projected, "weight": r, "lengths": lengths, "h": h, "c": c}
        operands = {n: x for n, x in (given | {"vectors": vectors}).items() if x is not None}
        y, *finals = builder.call(op, operands, options, None if lengths is None else label)
        return [swapped(y) if batch_first else transpose(y, (0, 2, 1, 3)), *map(swapped, finals)]

    return convert


for _op in RECURRENT_OPS:
    operator(_op.name.upper())(partial(_recurrent, _op))
