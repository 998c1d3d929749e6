import numpy as np
import pytest
from onnx_graphs import model_of, node

import kernelwise as kw

from support import assert_same, ordinary

X, WEIGHT = np.rint(ordinary((2, 4, 7, 9))), np.rint(ordinary((5, 4, 3, 3), seed=1))


def padded(x, axis, before, after, fill=0):
    ends = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (before, after)]
    first, last = (np.full(shape, fill, x.dtype) for shape in ends)
    return np.concatenate([first, x, last], axis)


def joins(function, x):
    return any("concatenate" in (step.op, *step.fused) for step in kw.explain(function, x).steps)


@pytest.mark.parametrize(
    ("function", "absorbed"),
    [
        (lambda x: kw.conv(padded(padded(x, 2, 0, 1), 3, 2, 5), WEIGHT, stride=2), True),
        (lambda x: kw.conv(padded(x, 3, 1, 2), WEIGHT, padding=((1, 0), (2, 1))), True),
        (lambda x: kw.conv(padded(x.T, 0, 4, 1), WEIGHT, layout="HWCN", dilation=2), True),
        (lambda x: kw.conv(padded(x, 2, 1, 1, fill=3), WEIGHT), False),
        (lambda x: kw.conv(padded(x, 2, 0, 1), WEIGHT, stride=2, padding="same"), True),
        (lambda x: kw.conv(padded(x[:, 1:], 1, 1, 0), WEIGHT), False),
        (lambda x: kw.conv(np.concatenate([x, padded(x, 2, 1, 0)], 2), WEIGHT), False),
    ],
)
def test_zeros_around_a_convolutions_input_become_its_padding(function, absorbed):
    compiled = kw.jit(function)
    assert_same(compiled(X), function(X), signed_zeros=False)
    assert joins(compiled, X) != absorbed


def test_a_models_pad_does_too():
    nodes = [node("Pad", ["x", "pads"], ["padded"]), node("Conv", ["padded", "weight"], ["y"])]
    weights = {"pads": [0, 0, 0, 1, 0, 0, 1, 2], "weight": WEIGHT}
    model = kw.load_onnx(model_of(nodes, {"x": X}, weights))
    assert_same(model(X), kw.conv(X, WEIGHT, padding=((0, 1), (1, 2))), signed_zeros=False)
    assert not joins(model, X)
