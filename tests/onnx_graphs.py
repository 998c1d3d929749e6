"""Small ONNX models, written out for the tests."""

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper, parser

node = helper.make_node


def declared(name, like):
    """`like` is an array, a float32 shape, or a dtype and a shape."""
    if isinstance(like, np.ndarray):
        like = (like.dtype, like.shape)
    dtype, shape = like if isinstance(like, tuple) else (np.float32, like)
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, code, shape)


def model_of(nodes, inputs, weights=None, outputs=("y",), opset=18):
    graph = helper.make_graph(
        nodes,
        "graph",
        [declared(name, like) for name, like in inputs.items()],
        [ValueInfoProto(name=each) if isinstance(each, str) else each for each in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def parsed(text, opset=18):
    """A graph, and then any functions, in ONNX's text form."""
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]> {text}')


def one_node(op, x, *weights, opset=18, outputs=("y",), **attributes):
    """The op on the input `x` and on weights, of which None is left out."""
    names = ["" if weight is None else f"w{index}" for index, weight in enumerate(weights)]
    named = {name: weight for name, weight in zip(names, weights, strict=True) if name}
    nodes = [node(op, ["x", *names], outputs, **attributes)]
    return model_of(nodes, {"x": x}, named, outputs, opset)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def small_network(batch="batch", width="width"):
    """A convolution and hard-swish, then shape arithmetic that feeds a Reshape, as exporters do."""
    nodes = [
        node("Conv", ["x", "weight", "bias"], ["conv"], pads=[1, 1, 1, 1], strides=[2, 1]),
        node("Add", ["conv", "three"], ["shifted"]),
        node("Clip", ["shifted", "zero", "six"], ["clipped"]),
        node("Mul", ["conv", "clipped"], ["scaled"]),
        node("Div", ["scaled", "six"], ["swish"]),
        node("Shape", ["swish"], ["shape"]),
        node("Slice", ["shape", "first", "second"], ["count"]),
        node("Concat", ["count", "rest"], ["flat_shape"], axis=0),
        node("Reshape", ["swish", "flat_shape"], ["flat"]),
        node("Transpose", ["flat"], ["columns"], perm=[0, 2, 1]),
        node("MatMul", ["columns", "classes"], ["scores"]),
        node("Softmax", ["scores"], ["y"]),
    ]
    weights = {"weight": normal(20, 3, 3, 3), "bias": normal(20), "classes": normal(80, 5) / 9}
    weights |= {"zero": np.float32(0), "three": np.float32(3), "six": np.float32(6)}
    weights |= {"first": [0], "second": [1], "rest": [80, -1]}
    outputs = [declared("y", [batch, width, 5])]
    return model_of(nodes, {"x": [batch, 3, 8, width]}, weights, outputs)


def assert_agrees(result, expected, bound=1e-4):
    """Within a part of the output's scale."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    scale = np.abs(expected.astype("f8")).max(initial=0) if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(result.astype("f8"), expected, rtol=0, atol=bound * scale)
