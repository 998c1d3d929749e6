"""A model's constant factors and addends after a convolution go into its weight and bias."""

import numpy as np
import pytest
from onnx_graphs import model_of, node, normal

import kernelwise as kw

X = normal(2, 4, 6, 6)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("shape", "folds"),
    [
        ((), True),
        ((1,), True),
        ((6, 1, 1), True),
        ((1, 6, 1, 1), True),
        ((6,), False),
        ((2, 6, 1, 1), False),
    ],
)
def test_only_a_constant_for_each_channel_is_folded(op, shape, folds, simd):
    weight = normal(6, 2, 3, 3) if op == "Conv" else normal(4, 3, 3, 3)
    weights = {"w": weight, "scale": normal(*shape or (1,), seed=1).reshape(shape)}
    weights["shift"] = weights["scale"] + 2
    nodes = [
        node(op, ["x", "w"], ["sums"], group=2, pads=[1] * 4),
        node("Mul", ["scale", "sums"], ["scaled"]),
        node("Add", ["scaled", "shift"], ["y"]),
    ]
    model = kw.load_onnx(model_of(nodes, {"x": X}, weights))
    sums = (kw.conv if op == "Conv" else kw.conv_transpose)(X, weight, groups=2, padding=1)
    np.testing.assert_allclose(model(X), sums * weights["scale"] + weights["shift"], atol=1e-4)
    fused = [name for step in kw.explain(model, X).steps for name in (step.op, *step.fused)]
    assert {"add", "multiply"}.isdisjoint(fused) == folds


@pytest.mark.parametrize("factor", np.float32([np.inf, np.nan, 2]))
def test_a_second_reader_and_a_factor_that_is_not_finite_keep_their_values(factor, simd):
    weights = {"w": normal(6, 4, 1, 1), "factor": factor}
    nodes = [node("Conv", ["x", "w"], ["sums"]), node("Mul", ["sums", "factor"], ["y"])]
    outputs = ("y", "sums") if factor == 2 else ("y",)
    results = kw.load_onnx(model_of(nodes, {"x": X}, weights, outputs)).run(None, {"x": X})
    sums = kw.conv(X, weights["w"])
    for result, expected in zip(results, (sums * factor, sums), strict=False):
        np.testing.assert_allclose(result, expected, atol=1e-5)
