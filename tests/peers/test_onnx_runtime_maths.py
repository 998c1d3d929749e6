"""Maths, activations, reductions, norms and grids with random attributes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_graphs import normal, one_node
from peers.test_onnx_runtime import compare, numbers, window

DRAWS = 10
X = normal(2, 4, 5, 6)
WHOLE = np.int32([[-7, 7, -7, 7, 0, 6], [9, -9, 1, -1, 5, -6]])


def pick(draw, *choices):
    return choices[draw.integers(len(choices))]


def some_axes(draw, rank=4):
    axes = draw.permutation(rank)[: draw.integers(1, rank + 1)]
    return (axes - rank * draw.integers(2, size=len(axes))).tolist()


def activation(draw):
    op, *names = pick(
        draw,
        *(["Elu", "alpha"], ["Selu", "alpha", "gamma"], ["Celu", "alpha"]),
        *(["ThresholdedRelu", "alpha"], ["Shrink", "bias", "lambd"]),
    )
    return one_node(op, X, opset=13, **{name: draw.uniform(0.1, 2) for name in names}), X


def reduction(draw):
    op = "Reduce" + pick(draw, "Prod", "L1", "SumSquare", "LogSum", "LogSumExp")
    x, axes, keepdims = (
        np.abs(X) + 0.5 if op in ("ReduceLogSum", "ReduceProd") else X,
        some_axes(draw),
        pick(draw, 0, 1),
    )
    if draw.integers(2):
        return one_node(op, x, axes, keepdims=keepdims), x
    return one_node(op, x, axes=axes, keepdims=keepdims, opset=pick(draw, 11, 13)), x


def log_softmax(draw):
    axis, opset = int(draw.integers(-4, 4)), pick(draw, 11, 13)
    return one_node("LogSoftmax", X, axis=axis, opset=opset), 30 * X


def lp_normalization(draw):
    x = X * (normal(2, 1, 5, 1) > 0)
    return one_node("LpNormalization", x, axis=int(draw.integers(-4, 4)), p=pick(draw, 1, 2)), x


def mean_variance_normalization(draw):
    axes = sorted({3, *numbers(draw, 0, 3, 2)})
    return one_node("MeanVarianceNormalization", X, axes=axes, opset=pick(draw, 9, 13)), X + 2


def group_normalization(draw):
    x = normal(2, 6, *numbers(draw, 2, 7, pick(draw, 1, 2, 3)))
    options = {"num_groups": pick(draw, 1, 2, 3, 6), "epsilon": 0.01, "opset": 21}
    return one_node("GroupNormalization", x, normal(6), normal(6, seed=1), **options), x


def rms_normalization(draw):
    axis = int(draw.integers(-4, 4))
    scale = normal(*pick(draw, X.shape[axis:], X.shape[-1:]))
    return one_node("RMSNormalization", X, scale, axis=axis, epsilon=0.1, opset=23), X


def lp_pool(draw):
    x, attributes = window(draw)
    return one_node("LpPool", x, p=pick(draw, 1, 2, 3), ceil_mode=pick(draw, 0, 1), **attributes), x


def trilu(draw):
    x, k = normal(2, *numbers(draw, 1, 9, 2)), np.int64(draw.integers(-9, 10))
    return one_node("Trilu", x, pick(draw, k, k, None), upper=pick(draw, 0, 1)), x


def eye_like(draw):
    x, dtype = normal(*numbers(draw, 1, 9, 2)), pick(draw, TensorProto.INT64, TensorProto.DOUBLE)
    return one_node("EyeLike", x, k=int(draw.integers(-9, 10)), dtype=dtype), x


def center_crop_pad(draw):
    axes = some_axes(draw)
    return one_node("CenterCropPad", X, numbers(draw, 1, 9, len(axes)), axes=axes), X


def affine_grid(draw):
    theta = normal(2, rank := pick(draw, 2, 3), rank + 1)
    size = [2, 3, *numbers(draw, 2, 9, rank)]
    return one_node("AffineGrid", theta, size, align_corners=pick(draw, 0, 1), opset=20), theta


MAKERS = [activation, reduction, log_softmax, lp_normalization, mean_variance_normalization]
MAKERS += [group_normalization, rms_normalization, lp_pool]
MAKERS += [trilu, eye_like, center_crop_pad, affine_grid]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("seed", range(DRAWS))
def test_random_attributes(make, seed):
    compare(*make(np.random.default_rng(seed)))


INFINITE = np.float32([np.inf, -np.inf, np.nan, 1])
NODES = [
    *((op, 1e4 * X, [], {}) for op in ("Sin", "Cos", "Atan", "Asinh", "Softplus", "Softsign")),
    *((op, X / 5, [], {}) for op in ("Tan", "Asin", "Acos", "Sinh", "Cosh", "Atanh", "Sign")),
    *((op, WHOLE, [], {"axes": [1]}) for op in ("ReduceProd", "ReduceL1", "ReduceSumSquare")),
    ("Acosh", np.abs(X) + 1, [], {}),
    (
        "BitShift",
        np.uint8([1, 77, 255]),
        [np.uint8([[1], [7]])],
        {"direction": "LEFT", "opset": 11},
    ),
    ("Einsum", X, [normal(5, 3, 6)], {"equation": "...ij,ikj", "opset": 12}),
    ("Einsum", WHOLE, [WHOLE, WHOLE[0]], {"equation": "ij,kj,j->ki", "opset": 12}),
    ("GlobalLpPool", X, [], {"p": 3}),
    ("IsInf", INFINITE, [], {"detect_positive": 0, "opset": 10}),
    ("IsInf", INFINITE, [], {"detect_positive": 0, "detect_negative": 0, "opset": 10}),
    ("LogSoftmax", X, [], {}),
    ("LpPool", X, [], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 2]}),
    ("Mean", X, [normal(6), normal(5, 1)], {}),
    ("Mish", 20 * X, [], {"opset": 18}),
    ("Mod", WHOLE, [np.int32([2, 2, -2, -2, 3, -4])], {"fmod": 1, "opset": 10}),
    ("Mod", 100 * X, [normal(6)], {"fmod": 1, "opset": 10}),
    ("Shrink", WHOLE, [], {"bias": 1.5, "lambd": 5.5}),
    ("SimplifiedLayerNormalization", X, [normal(6)], {"opset": 14}),
    ("SpaceToDepth", normal(2, 3, 6, 9), [], {"blocksize": 3}),
    ("Xor", X > 0, [normal(6) > 0], {}),
]


@pytest.mark.parametrize(("op", "x", "weights", "attributes"), NODES, ids=[n[0] for n in NODES])
def test_older_opsets(op, x, weights, attributes):
    compare(one_node(op, x, *weights, **{"opset": 9} | attributes), x)
