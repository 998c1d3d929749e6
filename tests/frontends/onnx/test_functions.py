"""A model's own functions, ops that ONNX defines by a body, and steps in onnx.reference."""

import pickle

import numpy as np
import pytest
from onnx_graphs import assert_agrees, normal, one_node, parsed

import kernelwise as kw

FUNCTIONS = """
g (float[n] x, bool flag) => (float[n] y, float[n] z, float[n] same) {
    t = my.Twice<slope = 0.5>(x)
    y, , same = my.Choose(t, flag)
    z = my.Twice(x)
}
<domain: "my", opset_import: ["" : 18]>
Leak <slope> (x, low) => (t) { u = LeakyRelu<alpha: float = @slope>(x)  t = Clip(u, low) }
<domain: "my", opset_import: ["" : 18, "my" : 1]>
Twice <slope: float = 0.25> (x) => (y) {
    t = my.Leak<slope: float = @slope>(x)
    y = my.Leak(t)
}
<domain: "my", opset_import: ["" : 18]>
Choose (x, c) => (y, unread, x) {
    unread = Exp(x)
    y = If(c) <then_branch = a () => (t) { t = Neg(x) }, else_branch = b () => (x) {}>
}"""


def test_functions_nest_and_take_attributes_defaults_and_missing_inputs(simd):
    loaded, x = kw.load_onnx(parsed(FUNCTIONS)), np.float32([-400, 4])
    for model in (loaded, pickle.loads(pickle.dumps(loaded))):
        for flag, sign in [(True, -1), (False, 1)]:
            expected = [[-2 * sign, 4 * sign], [-1, 4], [-2, 4]]
            np.testing.assert_allclose(model(x, flag), expected, rtol=1e-6)


def calling(*bodies, opset=18):
    """F0 has the first body, F1 the second, and so on."""
    header = f'<domain: "my", opset_import: ["" : {opset}, "my" : 1]>'
    functions = [f"{header} F{n} (x) => (y) {{ {body} }}" for n, body in enumerate(bodies)]
    return parsed("g (float[2, 2] x) => (y) { y = my.F0(x) }\n" + "\n".join(functions))


FAULTS = {
    "calls itself": calling("y = my.F1(x)", "y = my.F0(x)"),
    "expand beyond the limit": calling(
        *(f"t = my.F{n + 1}(x)  y = my.F{n + 1}(t)" for n in range(30)), "y = Neg(x)"
    ),
    "nest beyond the limit": calling(*(f"y = my.F{n + 1}(x)" for n in range(400)), "y = Neg(x)"),
    "differs between its function's opset 11 and the model's 18": calling(
        "y = Softmax(x)", opset=11
    ),
    "Guess node 'y in F0 y': the op is not supported": calling("y = Guess(x)"),
    "cannot have 2 inputs": calling("y = my.F1(x, x)", "y = Neg(x)"),
    "has no attribute 'scale'": calling("y = my.F1<scale = 2>(x)", "y = Neg(x)"),
    "nothing defines the output 'y'": calling("t = Neg(x)"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_function_is_refused_at_load(cause):
    with pytest.raises(kw.ModelError, match=cause):
        kw.load_onnx(FAULTS[cause])


def test_an_op_that_onnx_defines_by_a_body_runs_on_kernels(simd):
    model = kw.load_onnx(
        parsed("""g (float[n, 4] scores, int64[n] labels) => (float loss) {
            loss = SoftmaxCrossEntropyLoss(scores, labels) }""")
    )
    scores, labels = normal(5, 4), np.array([0, 3, 1, 1, 2])
    expected = np.log(np.exp(scores).sum(1)) - scores[range(5), labels]
    assert_agrees(model(scores, labels), expected.mean())
    assert model.loaded.flow is None


def counting_words(text):
    attributes = 'mode = "TF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0'
    pool = "ngram_counts = [0], ngram_indexes = [0, 1], pool_int64s = [3, 5]"
    return parsed(text.replace("Count", f"TfIdfVectorizer<{attributes}, {pool}>"))


def test_a_rare_op_is_a_labelled_step_with_a_warning(simd):
    proto = counting_words(
        "g (int64[n] x) => (y) { a = Neg(x)  counts = Count(a)  y = Neg(counts) }"
    )
    with pytest.warns(
        UserWarning, match="TfIdfVectorizer node 'counts' will run in onnx.reference"
    ):
        model = kw.load_onnx(proto)
    assert model.reference_nodes == ("TfIdfVectorizer node 'counts'",)
    assert model([-3, -5, -3, -4]).tolist() == [-2, -1] and model([-5]).tolist() == [0, -1]
    assert "TfIdfVectorizer node 'counts' runs in onnx.reference." in kw.explain(model, [1]).notes


def test_a_rare_op_on_constants_is_computed_at_load(simd):
    text = "g (float[2] x) => (y) <int64[3] w = {5, 3, 5}> { c = Count(w)  y = Add(x, c) }"
    model = kw.load_onnx(counting_words(text))
    assert model([0, 10]).tolist() == [1, 12] and model.loaded.flow is None


def test_an_error_in_a_rare_op_names_the_node():
    with pytest.warns(UserWarning, match="onnx.reference"):
        model = kw.load_onnx(counting_words("g (int64[] x) => (y) { y = Count(x) }"))
    with pytest.raises(kw.ModelError, match=r"TfIdfVectorizer node 'y': onnx\.reference failed"):
        model(np.ones((2, 2, 2), "i8"))
    with pytest.raises(kw.ModelError, match="lacks the attribute"):
        kw.load_onnx(one_node("TfIdfVectorizer", ("i8", [2])))
