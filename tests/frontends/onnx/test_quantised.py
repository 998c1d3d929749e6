"""Quantised models: which kernels they reach, their results, and what is refused."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import quantised_graphs as graphs
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_graphs import assert_agrees, model_of, node, normal, one_node, parsed
from quantised_graphs import Qdq, bytes_of, vision_network
from sampling import sweep

import kernelwise as kw

from support import assert_same

pytestmark = pytest.mark.usefixtures("simd")


def run(proto, x):
    """The results, the reference's, and the steps."""
    model = kw.load_onnx(proto)
    expected = ReferenceEvaluator(proto).run(None, {"x": x})
    return model.run(None, {"x": x}), expected, kw.explain(model, x=x).steps


def assert_within_a_step(result, expected, step):
    """A value that is nearly a tie may round either way, and so move the next layer's."""
    apart = abs(result - expected) / step
    assert result.shape == expected.shape and apart.max() < 2.01 and apart.mean() < 0.02


@pytest.mark.parametrize("activations", ["u1", "i1"])
@pytest.mark.parametrize("weights", ["u1", "i1"])
@pytest.mark.parametrize("per_channel", [False, True])
@sweep(1 / 2)
def test_a_network_runs_on_integer_kernels_with_narrow_activations(
    activations, weights, per_channel
):
    x = normal(2, 3, 17, 14)
    proto = vision_network(Qdq(activations, weights, per_channel), x)
    (scores, joined), expected, steps = run(proto, x)
    assert_within_a_step(joined, expected[1], 0.0713)
    assert_agrees(scores, expected[0], 0.02)
    assert not {"conv", "linear", "matmul"} & {step.op for step in steps}
    layers = [x for x in steps if x.op in ("integer_conv", "max_pool")]
    # A uint8 weight's zero point takes one more layer, of ones.
    written = [step.problem.output.dtype.name for step in layers]
    assert written.count("uint8") == 6 and len(written) == (11 if weights == "u1" else 6)


def test_few_programs_serve_every_image_size():
    model = kw.load_onnx(proto := vision_network(Qdq(), ["n", 3, "h", "w"]))
    before = kw.stats().programs_chosen
    for shape in [(2, 20, 21), (3, 9, 30), (2, 33, 12), (4, 16, 16), (2, 11, 47)]:
        feed = {"x": normal(shape[0], 3, *shape[1:])}
        expected = ReferenceEvaluator(proto).run(None, feed)[1]
        assert_within_a_step(model.run(None, feed)[1], expected, 0.0713)
    assert kw.stats().programs_chosen - before <= 2


def test_pooling_keeps_the_integer_kernels_order_and_results_have_c_order():
    x = normal(2, 3, 17, 14)
    model = kw.load_onnx(vision_network(Qdq(), x))
    assert not kw.explain(model, x).conversions and model(x)[1].flags.c_contiguous


def test_tuning_validates_every_candidate_and_keeps_the_bits():
    x = normal(1, 3, 9, 9)
    model = kw.load_onnx(vision_network(Qdq(per_channel=True), x))
    before = model(x)[1]
    with kw.config(validate=True, budget=2, data_hints={"test": "quantised"}):
        kw.tune(model, x)
        assert_same(model(x)[1], before)
    assert not any(op.failures for name, op in kw.stats().ops.items() if "integer" in name)


def test_a_loop_and_a_branch_multiply_by_quantised_weights():
    draw, x = np.random.default_rng(0), normal(3, 8)
    proto = parsed("""g (float[3, 8] x, int64 trips, bool c) => (y) <float s = {0.01}> {
        w = DequantizeLinear(codes, s)
        y = Loop(trips, "", x) <body = b (int64 n, bool go, float[3, 8] a) => (bool more, z) {
            more = Identity(go)
            z = If(c) <then_branch = t () =>
                (p) { v = DequantizeLinear(codes, s)  p = MatMul(a, v) },
                       else_branch = e () => (p) { p = MatMul(a, w) }>
        }>}""")
    proto.graph.initializer.append(
        numpy_helper.from_array(w := bytes_of(draw, "i1", 8, 8), "codes")
    )
    model, weight = kw.load_onnx(proto), w * np.float32(0.01)
    assert_agrees(model(x, 2, True), x @ weight @ weight)
    assert_agrees(model(x, 1, False), x @ weight)
    assert "quantised_linear" in [step.op for step in kw.explain(model, x, 2, True).steps]


def test_a_dequantised_matrix_may_decide_a_shape():
    graph, x = Qdq(), normal(2, 8)
    matrix = graph.op("DequantizeLinear", np.int8([[8, 8]]), np.float32(0.5))
    shape = graph.op("Cast", graph.op("Reshape", matrix, [-1]), to=TensorProto.INT64)
    assert_same(kw.load_onnx(graph.model(x, graph.op("Reshape", "x", shape)))(x), x.reshape(4, 4))


def _unfoldable(graph):
    """Each is a layer that has no integer form."""
    x, scales = graph.pair("x"), np.float32([0.01, 0.02, 0.03, 0.04])
    codes = bytes_of(graph.draw, "i1", 4, 4, 1, 1)
    per_input = graph.op("DequantizeLinear", codes, scales, axis=1)
    per_channel = graph.op("DequantizeLinear", graph.op("QuantizeLinear", "x", scales), scales)
    negative = graph.op("MaxPool", graph.pair("x", -0.05), kernel_shape=[2, 2])
    yield from (graph.op("Conv", x, per_input), graph.conv(per_channel, 5, 4, 3), negative)
    yield graph.op("ConvTranspose", x, graph.weight(4, 3, 2, 2))
    yield graph.op("MatMul", x, graph.op("Transpose", x, perm=[0, 1, 3, 2]))
    yield graph.op("MatMul", x, graph.op("DequantizeLinear", codes[..., 0, 0], scales, axis=0))
    yield graph.op("Add", x, graph.weight(4, 4))


def test_what_cannot_be_folded_runs_in_float():
    graph, x = Qdq(), normal(2, 4, 4, 4)
    results, expected, steps = run(graph.model(x, *_unfoldable(graph)), x)
    assert not any(step.op.startswith(("integer", "quantised")) for step in steps)
    for result, right in zip(results, expected, strict=True):
        assert_agrees(result, right, 1e-5)


def test_a_sum_that_could_leave_int32_is_not_folded_into_integers():
    graph, x = Qdq(), np.full((1, 70_000), 255, "f4")
    weight = graph.op("DequantizeLinear", np.full((70_000, 2), 127, "i1"), np.float32(1))
    y = kw.load_onnx(graph.model(x, graph.op("MatMul", graph.pair("x", 1, 0), weight)))(x)
    np.testing.assert_allclose(y, 70_000 * 127 * 255, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["i1", "u1", ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2])
@pytest.mark.parametrize("scales", [(), (21,), (3, 21)])
@sweep(1 / 3)
def test_a_weight_stays_narrow_for_float_activations(dtype, scales):
    graph, x = Qdq(), normal(5, 40)
    codes, zeros = (
        bytes_of(graph.draw, "u1", *shape).astype(dtype) for shape in ((40, 21), scales)
    )
    blocks = {"axis": 0, "block_size": 16} if len(scales) == 2 else {}
    weight = graph.op("DequantizeLinear", codes, graphs.scale(graph.draw, *scales), zeros, **blocks)
    proto = graph.model(x, graph.op("MatMul", "x", weight))
    proto.opset_import[0].version = 25
    (result,), (expected,), (step,) = run(proto, x)
    assert step.op == "quantised_linear"
    assert_agrees(result, expected, 1e-5)


@pytest.mark.parametrize("per_channel", [False, True])
def test_only_the_gathered_rows_of_a_table_are_dequantised(per_channel):
    graph, x = Qdq(per_channel=per_channel), np.int64([[3, 0], [-1, 3]])
    (result,), (expected,), steps = run(
        graph.model(x, graph.op("Gather", graph.weight(50, 8), "x")), x
    )
    assert_same(result, expected)
    assert "int8" in [step.problem.output.dtype.name for step in steps if step.op == "gather"]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_ties_go_to_even_before_the_zero_point_is_added(dtype):
    x, limits = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e9, -1e9, np.inf]) / 4, np.iinfo(dtype)
    y = kw.load_onnx(one_node("QuantizeLinear", x, np.float32(0.25), np.array(3, dtype), opset=21))(
        x
    )
    assert_same(y, np.array([3, 5, 5, 3, 1, limits.max, limits.min, limits.max], dtype))


@pytest.mark.parametrize("zero", [0, 1, 128, 255])
def test_every_magnitude_of_float_saturates_to_a_byte(zero):
    every = np.arange(2**16, dtype="u2").view(ml_dtypes.bfloat16).astype("f4")
    x = np.concatenate([every, np.arange(-1100, 1100, dtype="f4") / 4])
    y = kw.load_onnx(one_node("QuantizeLinear", x, np.float32(1), np.uint8(zero)))(x)
    with np.errstate(invalid="ignore"):
        assert_same(y, np.nan_to_num(np.rint(x) + zero, nan=0).clip(0, 255).astype("u1"))


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_8_bit_floats_round_as_ml_dtypes_does(name):
    dtype = np.dtype(getattr(ml_dtypes, f"float8_{name}"))
    every = np.arange(2**16, dtype="u2").view(ml_dtypes.bfloat16).astype("f4")
    numbers = np.float32(1), np.zeros((), dtype)
    for saturate, limit in enumerate((np.inf, float(ml_dtypes.finfo(dtype).max))):
        y = kw.load_onnx(one_node("QuantizeLinear", every, *numbers, opset=21, saturate=saturate))(
            every
        )
        with np.errstate(all="ignore"):
            expected = every.clip(-limit, limit).astype(dtype).astype("f4")
        assert_same(kw.load_onnx(one_node("DequantizeLinear", y, *numbers, opset=21))(y), expected)


@pytest.mark.parametrize("x", [np.zeros((2, 3), "f4"), np.zeros((0, 3), "f4")])
def test_a_dynamic_range_that_is_empty_has_a_scale_of_one(x):
    model = kw.load_onnx(one_node("DynamicQuantizeLinear", x, outputs=("y", "scale", "zero")))
    y, scale, zero = model.run(None, {"x": x})
    assert (y.shape, y.any(), scale, zero) == (x.shape, False, 1, 0)


@pytest.mark.parametrize("types", ["u1 u1", "u1 i1", "i1 u1", "i1 i1"])
@pytest.mark.parametrize("constant", [False, True])
def test_matmul_integer_is_exact_with_any_zero_points(types, constant):
    (a_type, b_type), draw = types.split(), np.random.default_rng(0)
    given = {"a": bytes_of(draw, a_type, 2, 5, 999), "b": bytes_of(draw, b_type, 999, 19)}
    given |= {"a_zero": bytes_of(draw, a_type), "b_zero": bytes_of(draw, b_type, 19)}
    given["a"][0], given["b"][:, 0] = np.iinfo(a_type).max, np.iinfo(b_type).min
    a, b, a_zero, b_zero = (x.astype("i4") for x in given.values())
    nodes = [node("MatMulInteger", [*given], ["y"])]
    weights = {name: given.pop(name) for name in ("b", "b_zero") if constant}
    model = kw.load_onnx(model_of(nodes, given, weights))
    assert_same(model(**given), (a - a_zero) @ (b - b_zero))
    assert constant == ("integer_linear" in [step.op for step in kw.explain(model, **given).steps])


@pytest.mark.parametrize(
    ("x", "weight", "groups"),
    [
        ((2, 1, 30), (5, 1, 7), 1),
        ((1, 6, 9, 8), (5, 6, 3, 3), 1),
        ((1, 18, 5, 6), (9, 6, 1, 2), 3),
        ((1, 3, 7, 7), (6, 1, 3, 3), 3),
        ((1, 9, 4, 5, 6), (9, 1, 2, 2, 2), 9),
        ((1, 9, 99), (9, 1, 70), 9),
    ],
)
def test_conv_integer_is_exact(x, weight, groups):
    draw = np.random.default_rng(0)
    x, weight = bytes_of(draw, "i1", *x), bytes_of(draw, "u1", *weight)
    zeros = bytes_of(draw, "i1"), bytes_of(draw, "u1", len(weight))
    options = {"group": groups, "pads": [1, 2] * (x.ndim - 2)}
    centred = x - zeros[0].astype("f8"), (weight.T - zeros[1].astype("f8")).T
    (expected,) = ReferenceEvaluator(one_node("Conv", *centred, **options)).run(
        None, {"x": centred[0]}
    )
    y = kw.load_onnx(one_node("ConvInteger", x, weight, *zeros, **options))(x)
    assert_same(y, expected.astype("i4"))


def test_n_bits_rounds_its_activations_only_at_level_4():
    draw = np.random.default_rng(0)
    x, packed, scales = normal(3, 32), bytes_of(draw, "u1", 5, 1, 16), graphs.scale(draw, 5, 1)
    exact = (
        x @ ((np.stack([packed & 15, packed >> 4], -1).reshape(5, 32) - np.float32(8)) * scales).T
    )
    for level in range(5):
        attributes = {"K": 32, "N": 5, "block_size": 32, "accuracy_level": level}
        y = kw.load_onnx(graphs.case("MatMulNBits", [x, packed, scales], attributes, "f").model())(
            x
        )
        error = abs(y - exact).max() / abs(exact).max()
        assert 1e-4 < error < 0.02 if level == 4 else error < 1e-6


def test_n_bits_takes_the_scale_and_the_zero_of_each_inputs_group():
    draw = np.random.default_rng(0)
    x, packed, zeros = normal(3, 32), bytes_of(draw, "u1", 5, 2, 8), bytes_of(draw, "u1", 5, 1)
    scales, groups = graphs.scale(draw, 5, 2), draw.integers(0, 2, 32, np.int32)
    codes, centres = (np.stack([y & 15, y >> 4], -1).reshape(5, -1) for y in (packed, zeros))
    weight = (np.float32(codes) - centres[:, groups]) * scales[:, groups]
    attributes = {"K": 32, "N": 5, "block_size": 16}
    case = graphs.case("MatMulNBits", [x, packed, scales, zeros, groups], attributes, "f")
    assert_agrees(kw.load_onnx(case.model())(x), x @ weight.T)


def test_a_quantised_mean():
    x = bytes_of(np.random.default_rng(0), "u1", 3, 7, 5)
    inputs = [x, np.array(0.5, "f4"), np.array(9, "u1"), np.array(0.25, "f4"), np.array(20, "u1")]
    case = graphs.case("QLinearReduceMean", inputs, {"axes": [-2], "keepdims": 0}, "u1")
    expected = (np.rint((x.mean(1) - 9) * 2) + 20).clip(0, 255)
    assert_same(kw.load_onnx(case.model())(x), expected.astype("u1"))


@pytest.mark.parametrize("form", ["raw", "field", "external"])
def test_packed_codes_are_read_from_every_form_of_file(form, tmp_path):
    values, x = np.arange(-7, 8).reshape(3, 5), np.array(0.5, "f4")
    proto = model_of(
        [node("DequantizeLinear", ["w", "x"], ["y"])],
        {"x": x},
        {"w": values.astype(ml_dtypes.int4)},
        opset=21,
    )
    if form == "field":
        proto.graph.initializer[0].CopyFrom(
            helper.make_tensor("w", TensorProto.INT4, (3, 5), values.ravel())
        )
    onnx.save(
        proto, tmp_path / "m.onnx", save_as_external_data=form == "external", size_threshold=0
    )
    assert_same(kw.load_onnx(tmp_path / "m.onnx")(x), np.float32(values / 2))


X, BYTES, ONE, NIL = normal(2, 6), np.ones((2, 6), "u1"), np.float32(1), np.uint8(0)
W = np.ones((6, 3), "u1")
N_BITS = {"K": 6, "N": 3, "block_size": 16}


def n_bits(packed=(3, 1, 8), scales=(3,), **attributes):
    inputs = [X, np.ones(packed, "u1"), np.ones(scales, "f4")]
    return graphs.case("MatMulNBits", inputs, N_BITS | attributes, "f").model()


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (
            one_node("QuantizeLinear", X, normal(5)),
            r"the scale has shape \[5\] but must have \[6\]",
        ),
        (one_node("DequantizeLinear", BYTES, normal(6), W[0]), "the zero point has shape"),
        (one_node("DequantizeLinear", BYTES, normal(6), axis=2), "axis"),
        (
            one_node("DequantizeLinear", BYTES, normal(2, 2), opset=21, block_size=2),
            r"the scale has shape \[2, 2\] but must have \[2, 3\]",
        ),
        (one_node("DequantizeLinear", BYTES, ONE, opset=21, block_size=-1), "block_size=-1"),
        (one_node("QuantizeLinear", X, ONE, NIL, opset=21, output_dtype=3), "output_dtype of int8"),
        (one_node("MatMulInteger", BYTES, W, NIL, W[:, 0]), r"b_zero_point has shape \[6\]"),
        (one_node("MatMulInteger", BYTES, W[:4]), "a has 6 columns"),
        (
            one_node("QLinearMatMul", BYTES, ONE, NIL, W, normal(2), NIL, ONE, NIL),
            "b_scale has shape",
        ),
        (one_node("ConvInteger", BYTES[None], W[None]), "x has 2 channels"),
        (n_bits(scales=(4,)), r"scales has shape \[4\] but must have 1 elements for each of 3"),
        (n_bits(packed=(3, 1, 16)), "B has shape"),
        (n_bits(K=7), "A has shape"),
        (n_bits(block_size=24), "block_size=24"),
        (n_bits(bits=3), "bits=3"),
        (one_node("Cast", X, to=TensorProto.INT4, opset=21), "int4 is not supported"),
        (one_node("Transpose", BYTES.astype(ml_dtypes.uint4), opset=21), "uint4 is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_model_is_refused_at_load(proto, message):
    with pytest.raises(kw.ModelError, match=message):
        kw.load_onnx(proto)
