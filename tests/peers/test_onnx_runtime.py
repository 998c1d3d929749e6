"""Nodes with random attributes, and those of older opsets, against ONNX Runtime."""

import json

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx_graphs import assert_agrees, declared, model_of, node, normal, one_node, small_network
from typer.testing import CliRunner

import kernelwise as kw
from kernelwise.cli import app

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)

DRAWS = 12


def session_of(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


def compare(model, x):
    """Also with x as a weight, when NumPy does the work at load."""
    expected = session_of(model).run(None, {"x": x})
    folded = type(model).FromString(model.SerializeToString())
    folded.graph.initializer.extend(model_of([], {}, {"x": x}).graph.initializer)
    with kw.config(frozen=True):
        results = kw.load_onnx(model).run(None, {"x": x}) + kw.load_onnx(folded).run(None, {})
    for result, right in zip(results, expected * 2, strict=True):
        assert_agrees(result, right)


def numbers(draw, low, high, count):
    return draw.integers(low, high + 1, count).tolist()


def window(draw, dilates=True):
    """An input with several channels, and the attributes of a window that fits it."""
    rank = int(draw.integers(1, 4))
    size, mode = numbers(draw, 1, 3, rank), draw.choice(["", "", "SAME_UPPER", "SAME_LOWER"])
    attributes = {"kernel_shape": size, "strides": [int(draw.integers(1, n + 1)) for n in size]}
    if mode:
        attributes["auto_pad"] = str(mode)
    else:
        attributes["pads"] = [int(draw.integers(0, n)) for n in size * 2]
        attributes["strides"] = numbers(draw, 1, 3, rank)
        attributes |= {"dilations": numbers(draw, 1, 2, rank)} if dilates else {}
    return normal(2, 6, *numbers(draw, 5, 9, rank)), attributes


def conv(draw):
    (x, attributes), groups = window(draw), int(draw.choice([1, 2, 6]))
    weight = normal(groups * int(draw.integers(1, 4)), 6 // groups, *attributes["kernel_shape"])
    return one_node("Conv", x, weight, normal(len(weight)), group=groups, **attributes), x


def conv_transpose(draw):
    (x, attributes), groups = window(draw), int(draw.choice([1, 3]))
    if "pads" in attributes:
        attributes["output_padding"] = [int(draw.integers(0, n)) for n in attributes["strides"]]
    weight = normal(6, 2, *attributes["kernel_shape"])
    return one_node("ConvTranspose", x, weight, normal(2 * groups), group=groups, **attributes), x


def max_pool(draw):
    x, attributes = window(draw)
    return one_node("MaxPool", x, ceil_mode=int(draw.integers(2)), **attributes), x


def average_pool(draw):
    ceil_mode, counts = numbers(draw, 0, 1, 2)
    x, attributes = window(draw, dilates=not (ceil_mode and counts))
    attributes |= {"ceil_mode": ceil_mode, "count_include_pad": counts}
    return one_node("AveragePool", x, opset=19, **attributes), x


def overhanging_pool(draw):
    """A window that is longer than the padded input, by less than two strides."""
    extent, stride = numbers(draw, 1, 4, 2)
    pads, (ceil_mode, counts) = numbers(draw, 0, 1, 2), numbers(draw, 0, 1, 2)
    size = extent + sum(pads) + int(draw.integers(1, 2 * stride))
    attributes = {"kernel_shape": [2, size], "strides": [1, stride], "ceil_mode": ceil_mode}
    attributes |= {"pads": [0, pads[0], 0, pads[1]], "opset": int(draw.choice([13, 19]))}
    op, x = str(draw.choice(["MaxPool", "AveragePool", "AveragePool"])), normal(2, 3, 4, extent)
    attributes |= {"count_include_pad": counts} if op == "AveragePool" else {}
    return one_node(op, x, **attributes), x


def resize(draw):
    x, mode = (
        normal(2, 3, *numbers(draw, 3, 14, 2)),
        str(draw.choice(["nearest", "linear", "cubic"])),
    )
    transformations = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": str(draw.choice(transformations)),
        "nearest_mode": str(draw.choice(roundings)),
    }
    if draw.integers(2):
        given = [np.float32([1, 1, *draw.choice([0.5, 0.7, 1.5, 2, 2, 3, 4], 2)])]
    else:
        given = [None, [2, 3, *numbers(draw, 2, 30, 2)]]
    return one_node("Resize", x, None, *given, **attributes), x


def pad(draw):
    x, mode = normal(2, 5, 6), str(draw.choice(["constant", "reflect", "edge", "wrap"]))
    pads = [0, *numbers(draw, -1, 2, 2), 0, *numbers(draw, -1, 2, 2)]
    return one_node("Pad", x, pads, np.float32(1.5), mode=mode, opset=19), x


def slice_(draw):
    x, bounds = normal(4, 5, 6), [*range(-8, 9), -(2**63), 2**31]
    starts, ends = draw.choice(bounds, (2, 2))
    steps = draw.choice([1, 1, 2, -1, -3], 2)
    return one_node("Slice", x, starts, ends, draw.permutation(3)[:2] - 3, steps), x


def gather(draw):
    x = normal(4, 5, 6)
    indices = draw.integers(-4, 4, numbers(draw, 1, 3, int(draw.integers(3))))
    return one_node("Gather", x, indices, axis=int(draw.integers(-3, 3))), x


MAKERS = [
    conv,
    conv_transpose,
    max_pool,
    average_pool,
    overhanging_pool,
    resize,
    pad,
    slice_,
    gather,
]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("seed", range(DRAWS))
def test_random_attributes(make, seed):
    compare(*make(np.random.default_rng(seed)))


X = normal(2, 4, 5, 6)
WHOLE = np.int32([[-7, 7, -7, 7, 0, 6], [9, -9, 1, -1, 5, -6]])
CHANNELS = [normal(4, seed=seed) for seed in range(3)]
NODES = [
    ("BatchNormalization", X, [*CHANNELS, np.float32([1, 2, 3, 4])], {"momentum": 0.5}),
    ("Clip", X, [], {"min": -0.5, "max": 0.25}),
    ("Clip", X, [], {"max": 0.25}),
    ("Div", WHOLE, [np.int32([2, 2, -2, -2, 3, -3])], {}),
    ("Dropout", X, [], {"ratio": 0.3}),
    ("Flatten", X, [], {"axis": 4}),
    ("Gemm", X[0, 0], [normal(3, 5), normal(6, 1)], {"transA": 1, "transB": 1, "alpha": 0.5}),
    ("LRN", X, [], {"size": 3, "alpha": 0.5}),
    ("Not", X > 0, [], {}),
    ("Pad", X, [], {"pads": [0, 0, 1, 0, 0, 0, 2, 3], "value": 2.0}),
    ("Pow", np.abs(X), [np.float32(1.5)], {}),
    ("PRelu", X, [normal(4, 1, 1)], {}),
    ("ReduceMean", X, [], {"axes": [1, -1], "keepdims": 0}),
    ("ReduceMean", WHOLE, [], {"axes": [0]}),
    ("ReduceSum", X, [], {}),
    ("Resize", X, [np.float32([1, 1, 0.6, 1.7])], {"opset": 10}),
    ("Resize", X, [np.float32([1, 1, 0.6, 1.7])], {"opset": 10, "mode": "linear"}),
    ("Resize", X, [np.float32([]), np.float32([]), [2, 4, 7, 9]], {"opset": 11}),
    ("Slice", X, [], {"starts": [1, -4], "ends": [3, 99], "axes": [1, 3]}),
    ("Softmax", X, [], {}),
    ("Softmax", X, [], {"axis": -2, "opset": 11}),
    ("Split", X, [], {"axis": 2, "split": [2, 3], "outputs": ["y", "z"]}),
    ("Squeeze", X[:1, :, :1], [], {"axes": [2]}),
    ("Squeeze", X[:1, :, :1], [], {}),
    ("Unsqueeze", X, [], {"axes": [0, 5]}),
    ("Upsample", X, [np.float32([1, 1, 2, 3])], {}),
    ("Upsample", X, [], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear", "opset": 7}),
]


@pytest.mark.parametrize(("op", "x", "weights", "attributes"), NODES, ids=[n[0] for n in NODES])
def test_older_opsets(op, x, weights, attributes):
    compare(one_node(op, x, *weights, **{"opset": 9} | attributes), x)


def test_a_network_at_several_sizes():
    model, session = kw.load_onnx(small_network()), session_of(small_network())
    for x in (normal(1, 3, 8, 1), normal(2, 3, 8, 37), normal(3, 3, 8, 64)):
        assert_agrees(model(x), *session.run(None, {"x": x}))


def test_what_a_session_says_of_itself():
    shape = [-1, "?", "width", None, 2]
    inputs = {"x": shape, "w": [2], "count": (np.int64, [])}
    nodes, outputs = [node("Add", ["x", "w"], ["y"])], [declared("y", ["a", "?", "width", "b", 2])]
    proto = model_of(nodes, inputs, {"w": normal(2)}, outputs)
    proto.producer_name, proto.doc_string, proto.domain = "a test", "adds", "org.example"
    helper.set_model_props(proto, {"character": "a\nß\n字"})
    model, session = kw.load_onnx(proto), session_of(proto)
    for method in ("get_inputs", "get_outputs"):
        ours, theirs = (
            [(port.name, port.type, port.shape) for port in getattr(each, method)()]
            for each in (model, session)
        )
        assert ours == theirs
    for name, value in vars(model.get_modelmeta()).items():
        assert value == getattr(session.get_modelmeta(), name), name


def test_run_compare(tmp_path, monkeypatch):
    (path := tmp_path / "m.onnx").write_bytes(small_network(1, 16).SerializeToString())
    done = CliRunner().invoke(app, ["run", str(path), "--compare", "--json"])
    compared = json.loads(done.stdout)["comparison"]
    assert done.exit_code == 0 and compared["agrees"]
    assert compared["speedup"] == compared["onnxruntime_seconds"] / compared["seconds"]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: [normal(1, 16, 5)])
    done = CliRunner().invoke(app, ["run", str(path), "--compare"])
    assert done.exit_code == 1 and "DIFFERS" in done.stdout
