"""Recurrent layers and spectra with random attributes and opsets, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx_graphs import assert_agrees, normal, one_node
from recurrent_models import arrays_for, recurrent_model

import kernelwise as kw

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)

DRAWS = 16
# How many of alpha and beta each takes.
ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "Elu": 1}
ACTIVATIONS |= {
    "LeakyRelu": 1,
    "ThresholdedRelu": 1,
    "Affine": 2,
    "ScaledTanh": 2,
    "HardSigmoid": 2,
}


def compare(model, feed):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    with kw.config(kernel="simd*"):
        results = kw.load_onnx(model).run(None, feed)
    for result, right in zip(results, expected, strict=True):
        assert_agrees(result, right)


def activations(draw, op, directions):
    """ONNX Runtime's RNN departs from ONNX: it reads an alpha and a beta for every direction."""
    count = {"RNN": 1, "GRU": 2, "LSTM": 3}[op]
    names = draw.choice([*ACTIVATIONS], count * directions).tolist()
    attributes = {"activations": names[:1] * directions if op == "RNN" else names}
    for least, kind in enumerate(("alpha", "beta"), start=1):
        if wanted := sum(op == "RNN" or ACTIVATIONS[name] >= least for name in names):
            attributes[f"activation_{kind}"] = draw.uniform(0.2, 0.9, wanted).tolist()
    return attributes


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers(op, seed):
    draw = np.random.default_rng([seed, len(op), ord(op[0])])
    direction = str(draw.choice(["forward", "reverse", "bidirectional"]))
    sizes = draw.integers(1, [6, 10, 40]).tolist()
    arrays = arrays_for(op, *sizes, direction, seed=seed)
    arrays = {name: x for name, x in arrays.items() if name in "XWR" or draw.integers(3)}
    attributes = {"direction": direction, "opset": int(draw.choice([7, 14, 22]))}
    attributes |= {"clip": 0.8} if draw.integers(2) else {}
    attributes |= activations(draw, op, len(arrays["R"])) if seed % 4 else {}
    flag = {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(op)
    attributes |= {flag: int(draw.integers(2))} if flag else {}
    feed = {name: x for name, x in arrays.items() if name == "X" or draw.integers(2)}
    compare(recurrent_model(op, arrays, dict.fromkeys(feed), **attributes), feed)


@pytest.mark.parametrize("seed", range(DRAWS))
def test_dft(seed):
    draw = np.random.default_rng(seed)
    inverse, onesided, complex_, newer = draw.integers(2, size=4).tolist()
    x = normal(2, *draw.integers(3, 20, 2), 1 + (inverse if onesided else complex_))
    axis = int(draw.choice([1, 2, -2, -3]))
    length = np.int64(draw.integers(2, 25)) if draw.integers(2) else None
    inputs, attributes = ([length, np.int64(axis)], {}) if newer else ([length], {"axis": axis})
    attributes |= {"inverse": inverse, "onesided": onesided, "opset": 20 if newer else 17}
    compare(one_node("DFT", x, *inputs, **attributes), {"x": x})


@pytest.mark.parametrize("seed", range(DRAWS))
def test_stft(seed):
    draw = np.random.default_rng(seed)
    step, length = draw.integers(1, [9, 33])
    x, given = normal(2, int(draw.integers(33, 99)), 1), draw.integers(1, 4)
    inputs = step, normal(length) if given & 1 else None, length if given & 2 else None
    compare(one_node("STFT", x, *inputs, onesided=int(draw.integers(2))), {"x": x})


@pytest.mark.parametrize("seed", range(DRAWS))
def test_mel_weight_matrix(seed):
    draw = np.random.default_rng(seed)
    filters, length = draw.integers([1, 16], [81, 513])
    edges = draw.uniform([0, 4000], [300, 7900]).astype("f4")
    x = np.array(filters)
    compare(one_node("MelWeightMatrix", x, length, np.int64(16000), *edges), {"x": x})
