"""Models of one recurrent node, and ONNX's equations for them in float64, row by row."""

import numpy as np
from onnx_graphs import model_of, node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def inputs_of(op):
    return INPUTS if op == "LSTM" else INPUTS[:6]


def outputs_of(op):
    return ("Y", "Y_h", "Y_c") if op == "LSTM" else ("Y", "Y_h")


def arrays_for(op, steps, batch, hidden, direction="forward", features=5, dtype="f4", seed=0):
    """Every input of the op, for layout 0. The weights do not depend on the steps or the batch."""
    draw, count = np.random.default_rng(seed), 2 if direction == "bidirectional" else 1
    width = GATES[op] * hidden
    shapes = {"W": (count, width, features), "R": (count, width, hidden), "B": (count, 2 * width)}
    shapes |= {"P": (count, 3 * hidden), "X": (steps, batch, features)}
    shapes |= dict.fromkeys(("initial_h", "initial_c"), (count, batch, hidden))
    arrays = {name: draw.uniform(-1, 1, shape).astype(dtype) for name, shape in shapes.items()}
    arrays["R"] /= hidden**0.5
    arrays["sequence_lens"] = draw.integers(0, steps + 1, batch).astype("i4")
    return {name: arrays[name] for name in inputs_of(op)}


def recurrent_model(op, arrays, fed, outputs=None, opset=14, **attributes):
    """`fed` maps the inputs to their declared shapes or to None. The other arrays are weights."""
    outputs = outputs or outputs_of(op)
    names = [name * (name in arrays) for name in inputs_of(op)]
    results = [name * (name in outputs) for name in outputs_of(op)]
    layer = node(op, names, results, "layer", hidden_size=arrays["R"].shape[2], **attributes)
    inputs = {name: (arrays[name].dtype, fed[name] or arrays[name].shape) for name in fed}
    weights = {name: array for name, array in arrays.items() if name not in fed}
    return model_of([layer], inputs, weights, outputs, opset)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _step(op, x, h, c, r, bias, peepholes, linear_before_reset):
    if op == "RNN":
        return np.tanh(x + r @ h + bias), c
    x, r, bias = (np.split(each, GATES[op]) for each in (x, r, bias))
    sums = [x[n] + r[n] @ h + bias[n] for n in range(GATES[op])]
    if op == "LSTM":
        p = np.split(peepholes, 3)
        c = sigmoid(sums[2] + p[2] * c) * c + sigmoid(sums[0] + p[0] * c) * np.tanh(sums[3])
        return sigmoid(sums[1] + p[1] * c) * np.tanh(c), c
    z, reset = sigmoid(sums[0]), sigmoid(sums[1])
    scaled = reset * (r[2] @ h + bias[2]) if linear_before_reset else r[2] @ (reset * h) + bias[2]
    return (1 - z) * np.tanh(x[2] + scaled) + z * h, c


def expected_results(op, arrays, direction="forward", linear_before_reset=0):
    """With the default activations."""
    given = {name: array.astype("f8") for name, array in arrays.items()}
    (steps, batch, _), (count, width, hidden) = given["X"].shape, given["R"].shape
    y, (last_h, last_c) = (
        np.zeros((steps, count, batch, hidden)),
        np.zeros((2, count, batch, hidden)),
    )
    biases = given.get("B", np.zeros((count, 2 * width)))
    peepholes = given.get("P", np.zeros((count, 3 * hidden)))
    for d, row in np.ndindex(count, batch):
        h, c = (given.get(name, 0 * last_h)[d, row] for name in ("initial_h", "initial_c"))
        times = range(arrays["sequence_lens"][row] if "sequence_lens" in arrays else steps)
        for time in reversed(times) if d or direction == "reverse" else times:
            x = given["W"][d] @ given["X"][time, row] + biases[d, :width]
            weights = given["R"][d], biases[d, width:], peepholes[d]
            h, c = _step(op, x, h, c, *weights, linear_before_reset)
            y[time, d, row], last_h[d, row], last_c[d, row] = h, h, c
    results = (y, last_h, last_c)[: len(outputs_of(op))]
    return [result.astype(arrays["X"].dtype) for result in results]
