"""LSTM, GRU and RNN on their generated kernel, against ONNX's equations in float64."""

from itertools import combinations

import numpy as np
import pytest
from onnx_graphs import assert_agrees
from recurrent_models import arrays_for, expected_results, outputs_of, recurrent_model
from sampling import sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw

LAYERS = {
    "RNN": ("RNN", {}),
    "GRU": ("GRU", {}),
    "GRU linear": ("GRU", {"linear_before_reset": 1}),
    "LSTM": ("LSTM", {}),
}
STATES = ("initial_h", "initial_c")


@pytest.fixture(autouse=True)
def generated_kernels():
    with kw.config(kernel="simd*"):
        yield


def assert_all_agree(results, expected):
    for result, right in zip(results, expected, strict=True):
        assert_agrees(result, right, 1e-13 if right.dtype == "f8" else 1e-5)


def run(op, arrays, fed=("X",), **attributes):
    model = kw.load_onnx(recurrent_model(op, arrays, dict.fromkeys(fed), **attributes))
    return model.run(None, {name: guarded(arrays[name], n) for n, name in enumerate(fed)})


@sweep(1 / 8, per=lambda layer, **_: layer)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("hidden", [1, 2, 3, 7, 15, 16, 17, 33, 48, 100])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_operand_as_an_input(layer, hidden, dtype):
    (op, attributes), direction = LAYERS[layer], ["forward", "reverse", "bidirectional"][hidden % 3]
    arrays = arrays_for(op, 4, 1 + hidden % 9, hidden, direction, dtype=dtype)
    results = run(op, arrays, arrays, direction=direction, **attributes)
    assert_all_agree(results, expected_results(op, arrays, direction, **attributes))


@sweep(1 / 4, per=lambda layer, **_: layer == "LSTM")
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("first", "threads"), [((2, 2), 3), ((40, 50), 2), ((3, 9), 1)])
def test_one_program_serves_every_length_and_batch(layer, first, threads):
    (op, attributes), direction = LAYERS[layer], "bidirectional" if threads < 3 else "reverse"
    shapes = {"X": ["steps", "batch", 5], "sequence_lens": ["batch"]}
    shapes |= dict.fromkeys(STATES, (1 + (threads < 3), "batch", 21))
    arrays = arrays_for(op, *first, 21, direction)
    fed = {name: shape for name, shape in shapes.items() if name in arrays}
    model = kw.load_onnx(recurrent_model(op, arrays, fed, direction=direction, **attributes))
    sizes = [first, *((3, n) for n in range(2, 15)), *random_sizes(4, 2, choices=(2, 23, 49, 97))]
    # With two directions, a second program copies the model's output Y into C order.
    with kw.config(threads=threads), general_programs(len(arrays["R"])):
        for number, size in enumerate(sizes):
            arrays = arrays_for(op, *size, 21, direction)
            results = model.run(None, {name: guarded(arrays[name], number) for name in fed})
            assert_all_agree(results, expected_results(op, arrays, direction, **attributes))


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0), (1, 1)])
def test_the_smallest_sizes(steps, batch):
    arrays = arrays_for("LSTM", steps, batch, 8)
    del arrays["sequence_lens"]
    assert_all_agree(run("LSTM", arrays, ("X", *STATES)), expected_results("LSTM", arrays))


@sweep(1 / 3)
@pytest.mark.parametrize(
    "outputs", [each for n in (1, 2) for each in combinations(outputs_of("LSTM"), n)]
)
def test_a_subset_of_the_outputs(outputs):
    arrays = {name: x for name, x in arrays_for("LSTM", 3, 2, 8).items() if name in "XWR"}
    expected = dict(zip(outputs_of("LSTM"), expected_results("LSTM", arrays), strict=True))
    assert_all_agree(run("LSTM", arrays, outputs=outputs), [expected[name] for name in outputs])


def test_the_batch_may_come_first():
    arrays = arrays_for("LSTM", 4, 3, 8, "bidirectional")
    y, *finals = expected_results("LSTM", arrays, "bidirectional")
    arrays |= {name: arrays[name].swapaxes(0, 1) for name in ("X", *STATES)}
    results = run("LSTM", arrays, ("X", "initial_c"), layout=1, direction="bidirectional")
    assert_all_agree(results, [y.transpose(2, 0, 1, 3), *(x.swapaxes(0, 1) for x in finals)])


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_of_constants_is_computed_at_load(layer):
    op, attributes = LAYERS[layer]
    arrays = arrays_for(op, 4, 6, 3, "bidirectional")
    results = run(op, arrays, (), direction="bidirectional", **attributes)
    assert_all_agree(results, expected_results(op, arrays, "bidirectional", **attributes))


def test_float16_is_computed_in_float32():
    arrays = arrays_for("GRU", 4, 3, 8, dtype="f2")
    for result, right in zip(run("GRU", arrays), expected_results("GRU", arrays), strict=True):
        assert_agrees(result, right, 1e-3)


def test_nan_stays_in_its_row():
    arrays = arrays_for("LSTM", 4, 3, 8)
    del arrays["sequence_lens"]
    arrays["X"][1, 1, 0] = np.nan
    y = run("LSTM", arrays)[0]
    np.testing.assert_allclose(y, expected_results("LSTM", arrays)[0], atol=1e-5)
    assert np.isnan(y).sum() == 3 * 8


@pytest.mark.parametrize("length", [-1, 5, 2**31 - 1])
@pytest.mark.parametrize("fed", [("X", "sequence_lens"), ("X",), ()])
def test_a_bad_length_names_the_node(length, fed):
    arrays = arrays_for("RNN", 4, 3, 8) | {"sequence_lens": np.int32([4, length, 0])}
    with pytest.raises(kw.ModelError, match=r"'layer'.*sequence_lens must be from 0"):
        run("RNN", arrays, fed)


@pytest.mark.parametrize("name", ["W", "R", "B", "sequence_lens", *STATES, "P"])
def test_a_bad_shape_names_the_input(name):
    arrays = arrays_for("LSTM", 4, 3, 8)
    arrays[name] = np.concatenate([arrays[name]] * 2)
    with pytest.raises(kw.ModelError, match=f"'layer'.*: {name} has shape .* but must have"):
        run("LSTM", arrays)


@pytest.mark.parametrize(
    ("attributes", "fault"),
    [
        ({"direction": "sideways"}, "direction='sideways'"),
        ({"activations": ["Tanh"]}, "a list of 1 activations"),
        ({"activations": ["Tanh", "Swish"]}, "the activation swish"),
        ({"activations": ["Tanh", "Affine"]}, "affine without its parameters"),
        ({"clip": -1.0}, "clip=-1"),
    ],
)
def test_a_bad_attribute_is_refused(attributes, fault):
    with pytest.raises(kw.ModelError, match=fault):
        run("GRU", arrays_for("GRU", 4, 3, 8), **attributes)
