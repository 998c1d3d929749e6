"""A model of narrow floats computes in float32 between its inputs and outputs."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto
from onnx_graphs import model_of, node, normal

import kernelwise as kw

from support import assert_same, bfloat16

pytestmark = pytest.mark.usefixtures("simd")
HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
X = np.float16([[300]])


def results(nodes, x, weights=None, **options):
    """With x as an input, as a weight that is folded at load, and after pickling."""
    weights = weights or {}
    fed = kw.load_onnx(model_of(nodes, {"x": x}, weights, **options))
    folded = kw.load_onnx(model_of(nodes, {}, {"x": x, **weights}, **options))
    yield from (fed(x), folded())
    yield pickle.loads(pickle.dumps(fed))(x)
    yield pickle.loads(pickle.dumps(folded))()


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_layer_norm_that_is_spelt_out(dtype):
    nodes = [
        node("ReduceMean", ["x"], ["mean"], axes=[-1]),
        node("Sub", ["x", "mean"], ["centred"]),
        node("Pow", ["centred", "two"], ["squares"]),
        node("ReduceMean", ["squares"], ["variance"], axes=[-1]),
        node("Add", ["variance", "eps"], ["shifted"]),
        node("Sqrt", ["shifted"], ["deviation"]),
        node("Div", ["centred", "deviation"], ["y"]),
    ]
    weights = {"two": np.array(2, "f2"), "eps": np.array(1e-5, dtype)}
    for y in results(nodes, np.array([400, 0, 0, 0], dtype), weights, opset=13):
        assert_same(y, (np.array([3, -1, -1, -1]) / 3**0.5).astype(dtype))


def test_gemm_scales_before_it_rounds():
    for y in results([node("Gemm", ["x", "x"], ["y"], alpha=0.125)], X):
        assert_same(y, np.float16([[11248]]))


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ([node("Transpose", ["a"], ["b"])], 300),
        ([node("Concat", ["a", "none"], ["b"], axis=0)], 300),
        ([node("Cast", ["a"], ["b"], to=HALF)], 300),  # which converts nothing
        ([node("CastLike", ["a", "a"], ["b"])], 300),
        ([node("Cast", ["a"], ["c"], to=FLOAT), node("Cast", ["c"], ["b"], to=HALF)], np.inf),
        ([node("Cast", ["a"], ["c"], to=FLOAT), node("CastLike", ["c", "a"], ["b"])], np.inf),
    ],
)
def test_only_a_cast_to_another_type_rounds(between, expected):
    nodes = [node("Mul", ["x", "x"], ["a"]), *between, node("Sqrt", ["b"], ["y"])]
    for y in results(nodes, X, {"none": np.zeros((0, 1), "f2")}):
        assert_same(y, np.float16([[expected]]))


def test_a_round_trip_through_float16_rounds():
    nodes = [node("Cast", ["x"], ["half"], to=HALF), node("Cast", ["half"], ["y"], to=FLOAT)]
    for y in results(nodes, np.float32([1.0001, 70_000])):
        assert_same(y, np.float32([1, np.inf]))


def test_an_output_is_rounded_but_its_readers_get_it_whole():
    nodes = [node("Mul", ["x", "x"], ["a"]), node("Sqrt", ["a"], ["y"])]
    for a, y in results(nodes, X, outputs=["a", "y"]):
        assert_same(a, np.float16([[np.inf]]))
        assert_same(y, X)


def test_a_constant_folded_at_load_is_not_rounded():
    nodes = [node("Mul", ["w", "w"], ["square"]), node("Div", ["square", "x"], ["y"])]
    for y in results(nodes, X, {"w": X}):
        assert_same(y, X)


def test_weights_are_widened_once_and_a_table_that_is_only_gathered_never():
    nodes = [node("Gather", ["table", "x"], ["rows"]), node("MatMul", ["rows", "w"], ["y"])]
    table, w = normal(50, 16).astype("f2"), normal(16, 8, seed=1).astype("f2")
    proto = model_of(nodes, {"x": ("int64", ["n"])}, {"table": table, "w": w})
    model, x = kw.load_onnx(proto), np.array([3, 49, 0])
    held = {name: array.dtype for name, array in model.loaded.constants.items()}
    assert held == {"table": np.float16, "w": np.float32}
    assert np.float16 == model.get_outputs()[0].dtype == model(x).dtype
    np.testing.assert_allclose(model(x), table[x].astype("f8") @ w, rtol=2**-10)
